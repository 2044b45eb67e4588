"""Modules as people write them: hooks, caches, devices, wrappers and a fixed number of rows."""

import copy
import functools
import gc
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import mcbn_jax as mcbn
from tests.adapters.pytorch.modules import Module, X, in_mode, round_trip
from tests.helpers import KEY, close, normal, same

ROWS = torch.tensor(X)


def exact(module, expected, x=X, **options):
    net, params = mcbn.from_torch(module, x[:1], **options)
    close(round_trip(net, params, x), expected)
    report = mcbn.check(net, params, x)
    assert report.round_trip_error < 1e-5 and not report.not_compared
    return net, params


class FrozenBackbone(Module):
    def __init__(self):
        super().__init__(lambda s, x: s.last(s.block(x).tanh()), last=nn.BatchNorm1d(3))

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()


@pytest.mark.parametrize("prepare", [lambda module: None, nn.Module.eval])
def test_a_train_method_decides_which_layers_are_frozen(prepare):
    module, trained = FrozenBackbone(), FrozenBackbone()
    prepare(module)
    trained.train()
    exact(module, trained(ROWS).detach())


def test_an_eval_method_that_merges_weights_must_have_been_called():
    class Merging(Module):
        def train(self, mode=True):
            if mode != self.training:
                self.dense.weight.data += -self.extra if mode else self.extra
            return super().train(mode)

    def forward(self, x):
        return self.norm(self.dense(x) + (x @ self.extra.T if self.training else 0))

    module = Merging(forward, extra=nn.Parameter(torch.eye(3)))
    expected = in_mode(module, True, X)
    with pytest.raises(ValueError, match=r"`eval\(\)` changes its weights. Call it before"):
        mcbn.from_torch(module, X)
    merged = module.eval().dense.weight.detach().clone()
    exact(module, expected)
    same(module.dense.weight.detach(), merged)


def with_feature():
    return Module(lambda s, x: s.block(x) + s.feature)


def by_closure(module):
    return lambda layer, inputs, y: setattr(module, "feature", y)


def by_default(module):
    return lambda layer, inputs, y, owner=module: setattr(owner, "feature", y)


def by_global(module):
    hook = lambda layer, inputs, y: setattr(model, "feature", y)  # noqa: E731
    return types.FunctionType(hook.__code__, {"model": module})


def by_another_closure(module):
    inner = by_closure(module)
    return lambda *arguments: inner(*arguments)


def by_partial(module):
    return functools.partial(lambda name, layer, inputs, y: setattr(module, name, y), "feature")


@pytest.mark.parametrize(
    "hook", [by_closure, by_default, by_global, by_another_closure, by_partial]
)
def test_a_hook_may_leave_a_feature_for_forward_to_read(hook):
    module = with_feature()
    module.dense.register_forward_hook(hook(module))
    expected = module(ROWS).detach()
    module.eval()(ROWS[:1])
    feature = module.feature
    exact(module, expected)
    assert module.feature is feature and not module.training


def test_a_hook_that_a_copy_cannot_follow_is_refused():
    module = with_feature().eval()
    owner = weakref.ref(module)
    module.dense.register_forward_hook(lambda layer, inputs, y: setattr(owner(), "feature", y))
    module(ROWS[:1])
    feature = module.feature
    with pytest.raises(ValueError, match="still writes to the original"):
        mcbn.from_torch(module, X)
    assert module.feature is feature


def test_a_closure_may_call_the_layers():
    module = Module(lambda _, x: module.block(x))
    exact(module, in_mode(Module(Module.block), True, X))
    assert module.norm.num_batches_tracked == 0


def test_objects_may_hold_activations_of_the_last_step():
    def forward(self, x):
        self.log.last = y = self.block(x)
        self.history.append({"y": y})
        return y

    module = Module(forward, log=types.SimpleNamespace(), history=[])
    y = module(ROWS)
    exact(module, y.detach())
    assert module.log.last is y and len(module.history) == 1


def test_check_runs_the_module_itself_and_says_if_it_is_gone():
    class Unlike(Module):
        def __deepcopy__(self, memo):
            new = memo[id(self)] = Module(None)
            vars(new).update(copy.deepcopy(vars(self), memo), scale=2)
            return new

    module = Unlike(lambda s, x: s.block(x) * s.scale, scale=1)
    net, params = mcbn.from_torch(module, X)
    with pytest.raises(ValueError, match="misses the training-mode outputs"):
        mcbn.check(net, params, X)
    del module
    gc.collect()
    (note,) = mcbn.check(net, params, X).not_compared
    assert "a copy stood in" in note


def test_check_uses_the_modes_and_weights_that_the_network_was_made_with():
    module = Module(lambda s, x: s.last(s.block(x)), last=nn.BatchNorm1d(3).eval())
    net, params = mcbn.from_torch(module, X)
    nn.init.zeros_(module.eval().dense.weight)
    assert mcbn.check(net, params, X).round_trip_error < 1e-5
    assert not module.dense.weight.any() and not module.norm.training


def test_remembered_devices_are_ignored():
    def forward(self, x):
        x = x.type("torch.cuda.DoubleTensor").type(torch.cuda.FloatTensor)
        ones = torch.ones(3, device=self.device) * torch.tensor(1.0).cuda()
        return self.block(x.to(self.device).to("cuda:1", torch.float32).to(device=0)) * ones

    exact(Module(forward, device=torch.device("cuda")), in_mode(Module(Module.block), True, X))


def as_on_gpus(module):
    wrapper = nn.DataParallel(module)
    wrapper.device_ids, wrapper.src_device_obj = [0, 1], torch.device("cuda:0")
    return wrapper


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield torch.distributed.new_group([0])
    torch.distributed.destroy_process_group()


def test_distributed_training_needs_no_other_process(process_group):
    module = Module(Module.block)
    expected = in_mode(module, True, X)
    wrapper = nn.parallel.DistributedDataParallel(module, process_group=process_group)
    nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
    exact(wrapper, expected)
    assert type(wrapper) is nn.parallel.DistributedDataParallel
    assert type(module.norm) is nn.SyncBatchNorm and module.norm.process_group is process_group


@pytest.mark.parametrize(("wrap", "name"), [(as_on_gpus, "module"), (torch.compile, "_orig_mod")])
def test_a_wrapper_only_adds_its_name(wrap, name):
    module = Module(Module.block)
    net, params = exact(wrap(module), in_mode(module, True, X), layers=[f"{name}.norm"])
    assert f"{name}.dense.weight" in params
    assert list(net.batch_stats(params, X)) == [f"{name}/norm"]


@pytest.mark.filterwarnings("ignore::UserWarning")  # So few rows cannot show much.
def test_a_predictor_opens_with_or_without_a_wrapper(tmp_path):
    module, x = Module(Module.block), normal(64, 3)
    networks = [mcbn.from_torch(wrap(module), X) for wrap in (lambda m: m, as_on_gpus)]
    for saved_with, opened_with in (networks, networks[::-1]):
        predictor = mcbn.fit(
            KEY, *saved_with, x, x, x[::-1], mcbn.Gaussian, batch_size=8, num_samples=4
        )
        predictor.save(tmp_path / "predictor")
        opened = mcbn.Predictor.load(tmp_path / "predictor", *opened_with)
        same(opened.predict(X), predictor.predict(X))


def cached_grid(self, x):
    if self.grid is None or self.grid.shape != x.shape:
        self.grid = torch.arange(3.0).expand(x.shape)
    return self.block(x) + self.grid


def grids_by_shape(self, x):
    return self.block(x) + self.grids.setdefault(x.shape, torch.ones(x.shape))


def ghost_batches(self, x):
    return torch.cat([self.block(part) for part in x.chunk(int(np.ceil(x.shape[0] / 8)))])


@pytest.mark.parametrize(
    ("forward", "num_seen"),
    [
        (lambda s, x: s.block(x.reshape(len(x), -1))[:, :1].squeeze(), 1),
        (lambda s, x: s.block(x.repeat(1, 2).view(2 * len(x), 3)).view(-1, 6), 1),
        (cached_grid, 1),
        (cached_grid, 5),
        (grids_by_shape, 5),
        (ghost_batches, 1),
    ],
)
def test_code_may_fix_the_number_of_rows(forward, num_seen):
    module = Module(forward, grid=None, grids={}).eval()
    module(ROWS[:num_seen])
    net, params = exact(module, in_mode(module, True, X))
    x = normal(19, 3)
    outputs = mcbn.sample_outputs(net, params, mcbn.running_stats(net, params, x), x)
    close(outputs[0], in_mode(module, False, x))


def test_python_may_read_a_constant_tensor_of_flags():
    def forward(self, x):
        columns = [x[:, i] if kept else -x[:, i] for i, kept in enumerate(self.kept)]
        return self.block(torch.stack(columns, 1))

    module = Module(forward, kept=torch.tensor([True, False, True]))
    exact(module, in_mode(module, True, X))


def test_a_fixed_number_of_rows_needs_no_running_statistics():
    norm = nn.BatchNorm1d(3, track_running_stats=False)
    module = Module(lambda s, x: s.block(x.view(len(x), 3)), norm=norm)
    exact(module, in_mode(module, True, X))


def test_ghost_batches_in_both_calls_are_refused_where_they_split_the_batch():
    with pytest.raises(ValueError, match="ghost batch"):
        round_trip(*mcbn.from_torch(Module(ghost_batches), X), normal(16, 3))


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda y: y / len(y), "otherwise for 1 row than for 3"),
        (lambda y: y - y.sum(0) / len(y), "otherwise for 1 row than for 3"),
        (lambda y: y if len(y) < 50 else -y, "otherwise for 1 row than for 64"),
        (lambda y: (y, y.sum() / len(y)), "Choose one with output="),
        (lambda y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)), "`torch.cond`"),
        (
            lambda y: nn.utils.rnn.pack_padded_sequence(y, y[:, 0].long(), True, False).data,
            "`pack_padded_sequence`",
        ),
    ],
)
def test_what_joins_the_rows_is_refused_by_its_cause(after, message):
    with pytest.raises(ValueError, match=message):
        mcbn.from_torch(Module(lambda s, x: after(s.block(x))), X)


@pytest.mark.parametrize("kind", [tuple, list])
def test_an_example_with_targets_is_refused(kind):
    with pytest.raises(ValueError, match=r"\(inputs, targets\), pass the inputs alone"):
        mcbn.from_torch(Module(Module.block), kind([ROWS, torch.zeros(8)]))
