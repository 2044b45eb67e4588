"""What `from_torch` takes and returns, and what it leaves alone."""

import collections
import copy
import gc
import pickle
import random
import re
import threading
import weakref

import jax
import numpy as np
import pytest
import torch
from torch import nn

import mcbn_jax as mcbn
from mcbn_jax._checks.errors import ArgumentsError
from tests.adapters.pytorch.modules import Module, X, in_mode, round_trip
from tests.helpers import KEY, close, normal, same

IMAGES = normal(8, 2, 6, 6)
Pair = collections.namedtuple("Pair", "first second")


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True))
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(nn.functional.max_pool2d(self.body(x), 2).view(x.size(0), -1))


@pytest.fixture(scope="module")
def convolutional():
    torch.manual_seed(0)
    module = Convolutional().eval()
    return module, *mcbn.from_torch(module, torch.zeros(1, 2, 6, 6))


@pytest.mark.parametrize("num_rows", [0, 1, 2, 7])
def test_any_number_of_rows_from_an_example_of_one(convolutional, num_rows):
    module, net, params = convolutional
    standard = mcbn.running_stats(net, params, IMAGES)
    expected = in_mode(module, False, IMAGES)[:num_rows]
    close(mcbn.sample_outputs(net, params, standard, IMAGES[:num_rows])[0], expected)
    close(net.apply(params, jax.tree.map(lambda s: s[0], standard), IMAGES[:num_rows]), expected)


def test_reordered_kernels_give_the_same_with_no_work_on_them():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.ConvTranspose2d(3, 2, 2), nn.Conv2d(2, 4, 2)
    module, images = nn.Sequential(*layers).eval(), normal(8, 3, 6, 6)
    net, params = mcbn.from_torch(module, images, reorder_kernels=True)
    same(params["3.weight.reordered"], module[3].weight.detach().permute(2, 3, 1, 0))
    same(params["2.weight"], module[2].weight.detach())
    close(round_trip(net, params, images), in_mode(module, True, images))
    mcbn.check(net, params, images)

    def compiled(net, params):
        stats = mcbn.running_stats(net, params, images)
        return jax.jit(mcbn.sample_outputs).lower(net, params, stats, images).compile().as_text()

    plain_net, plain = mcbn.from_torch(module, images)
    computes_the_kernel = re.compile(r"= f32\[2,2,2,4\]\S* (?!parameter)\w")
    assert computes_the_kernel.search(compiled(plain_net, plain))
    assert not computes_the_kernel.search(compiled(net, params))
    assert plain["0.weight"].shape == params["0.weight.reordered"].shape
    with pytest.raises(ValueError, match=r"no array '0\.weight\.reordered'"):
        round_trip(net, plain, images)


def test_one_image_has_statistics_of_its_own(convolutional):
    module, net, params = convolutional
    close(round_trip(net, params, IMAGES[:1]), in_mode(module, True, IMAGES[:1]))


def test_several_devices_give_the_same(convolutional):
    _, net, params = convolutional
    stats = mcbn.sample_stats(KEY, net, params, IMAGES, batch_size=4, num_samples=4)
    mesh = jax.sharding.Mesh(jax.devices(), "devices")
    arguments = (net, params, stats, IMAGES, mcbn.Categorical())
    close(mcbn.predict(*arguments, mesh=mesh), mcbn.predict(*arguments))


def test_gradients_of_params_are_those_of_training_mode(convolutional):
    module, net, params = convolutional
    found = jax.jit(jax.grad(lambda p: (round_trip(net, p, IMAGES) ** 2).sum()))(params)
    trained = copy.deepcopy(module).train()
    trained(torch.tensor(IMAGES)).square().sum().backward()
    for name, weight in trained.named_parameters():
        close(found[name], weight.grad, 1e-3)


def test_rows_unlike_the_example_are_refused(convolutional):
    _, net, params = convolutional
    with pytest.raises(ValueError, match=r"\(2, 8, 8\), but .* \(2, 6, 6\).* call from_torch"):
        mcbn.check(net, params, normal(4, 2, 8, 8))
    with pytest.raises(ArgumentsError, match="nested as"):
        mcbn.check(net, params, (IMAGES, IMAGES))
    with pytest.raises(ValueError, match=r"params has no array 'head.bias' of shape \(3,\)"):
        mcbn.check(net, params | {"head.bias": np.ones(1)}, IMAGES)


def test_a_network_survives_pickling(convolutional):
    assert pickle.loads(pickle.dumps(convolutional[1])) == convolutional[1]


def test_the_module_and_the_generators_are_left_as_they_were():
    def forward(self, x):
        noise = random.random() * torch.rand(3) if self.training else 0
        return self.frozen(self.block(x)) + noise

    module = Module(forward, frozen=nn.BatchNorm1d(3).eval())
    module.dense.register_forward_hook(lambda layer, inputs, y: y.tanh())
    module(torch.tensor(X)).square().sum().backward()

    def state():
        parts = list(module.modules())
        return (
            [each.numpy().copy() for each in module.state_dict().values()],
            [(each.grad.numpy().copy(), each.requires_grad) for each in module.parameters()],
            [(p.training, len(p._forward_hooks), len(p._forward_pre_hooks)) for p in parts],
            torch.get_rng_state().numpy(),
            np.array(random.getstate()[1]),
            torch.is_grad_enabled(),
        )

    before = state()
    net, params = mcbn.from_torch(module, X)
    mcbn.check(net, params, X)
    same(state(), before)
    standard = mcbn.running_stats(net, params, X)
    close(mcbn.sample_outputs(net, params, standard, X)[0], in_mode(module, False, X))


def test_params_are_copies_with_tied_weights_once_and_no_integers():
    module = Module(lambda s, x: s.other(s.block(x))[:, s.order], other=nn.Linear(3, 3, False))
    module.other.weight = module.dense.weight
    module.register_buffer("order", torch.tensor([2, 0]))
    expected = in_mode(module, True, X)
    net, params = mcbn.from_torch(module, X)
    norm = ["norm.weight", "norm.bias", "norm.running_mean", "norm.running_var"]
    assert list(params) == ["dense.weight", "dense.bias", *norm]
    for tensor in module.state_dict().values():
        tensor.zero_()
    close(round_trip(net, params, X), expected)


def test_the_network_keeps_no_weights_alive():
    def num_large_tensors():
        gc.collect()
        tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
        return sum(each.shape == (1234, 3) and not each.is_meta for each in tensors)

    module = Module(lambda s, x: s.wide(s.block(x)), wide=nn.Linear(3, 1234))
    net, params = mcbn.from_torch(module, X)
    mcbn.check(net, params, X)
    alive = weakref.ref(module)
    assert num_large_tensors() == 1
    del module
    assert num_large_tensors() == 0 and alive() is None


def test_only_a_changed_module_gives_another_network():
    module = Module(lambda s, x: s.last(s.block(x)) * s.scale, last=nn.BatchNorm1d(3))
    module.scale = torch.ones(3)
    first, params = mcbn.from_torch(module, X)
    mcbn.running_stats(first, params, X)
    module(torch.tensor(X))
    assert mcbn.from_torch(module.eval(), X[:1])[0] == first
    module.norm.train()
    assert mcbn.from_torch(module, X)[0] != first
    module.train().scale[0] = 2
    assert mcbn.from_torch(module, X)[0] != first


def test_several_inputs_by_position_and_by_keyword():
    module = Module(lambda s, x, kind: s.block(x + s.table(kind)), table=nn.Embedding(8, 3))
    kind = np.arange(8)
    expected = in_mode(module, True, X, kind)
    for x in ((X.astype(float), kind), {"kind": kind, "x": X}):
        net, params = mcbn.from_torch(module, x)
        close(round_trip(net, params, x), expected)
    assert mcbn.check(net, params, x).round_trip_error < 1e-5
    with pytest.raises(ValueError, match="is float32, where the example had int32"):
        round_trip(net, params, {"kind": kind / 2, "x": X})


def test_nested_outputs_and_choosing_one():
    def forward(self, x):
        y = self.block(x)
        return collections.OrderedDict(pair=Pair(y, [-y, None]), nothing=None, last=(y + 1,))

    module = Module(forward)
    y = in_mode(module, True, X)["pair"].first
    outputs = round_trip(*mcbn.from_torch(module, X), X)
    expected = {"pair": Pair(y, [-y, None]), "last": (y + 1,)}
    assert jax.tree.structure(outputs) == jax.tree.structure(expected)
    close(outputs, expected)
    close(round_trip(*mcbn.from_torch(module, X, output="last"), X), (y + 1,))
    with pytest.raises(ValueError, match=r"output='logits' .* among \['pair', 'last'\]"):
        mcbn.from_torch(module, X, output="logits")


def test_a_hugging_face_model():
    import transformers

    config = transformers.ResNetConfig(
        num_channels=2, embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3
    )
    module = transformers.ResNetForImageClassification(config).eval()
    expected = in_mode(module, True, IMAGES).logits
    outputs = jax.jit(round_trip)(*mcbn.from_torch(module, IMAGES), IMAGES)
    assert type(outputs) is dict and list(outputs) == ["logits"]
    close(outputs["logits"], expected)


def test_what_is_no_usable_module_is_refused():
    with pytest.raises(TypeError, match=r"must be a torch.nn.Module, but got OrderedDict"):
        mcbn.from_torch(nn.Linear(3, 3).state_dict(), X)
    with pytest.raises(ValueError, match="'weight' has no values yet"):
        mcbn.from_torch(nn.LazyLinear(3), X)
    with pytest.raises(ValueError, match=r"copy.deepcopy raised"):
        mcbn.from_torch(Module(Module.block, lock=threading.Lock()), X)
    with pytest.raises(ValueError, match="example needs a leading row axis"):
        mcbn.from_torch(Module(Module.block), 1.0)
    with pytest.raises(ValueError, match=r"it returns str.* output="):
        mcbn.from_torch(Module(lambda s, x: (s.block(x), "done")), X)
    with pytest.raises(RuntimeError, match=r"(?s)cannot be multiplied.*like those of example"):
        mcbn.from_torch(Module(Module.block), X[:, :2])


def test_a_way_to_the_original_is_refused_before_it_changes_it():
    module = Module(lambda _, x: owner().norm(x))
    owner = weakref.ref(module)
    with pytest.raises(ValueError, match="still uses the original's tensors"):
        mcbn.from_torch(module, X)
    assert module.norm.num_batches_tracked == 0


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda y: y if y.shape[0] < 50 else -y, "Module specializes .* for 64 rows"),
        (lambda y: -y if y.shape[0] % 5 == 0 else y, "Module specializes .* for 5 rows"),
        (lambda y: -y if y.shape[0] == 777 else y, "Module specializes .* for 777 rows"),
        (lambda y: -y if y.shape[0] == 1 else y, "Module specializes .* for 1 row"),
        (lambda y: y if y.sum() > 0 else -y, "torch.export cannot trace"),
        (lambda y: y.lgamma() + y.digamma(), "`lgamma`, in the module's own forward; .*`digamma`"),
        (lambda y: y[y > 0], "`index.Tensor`.* with a boolean mask"),
        (
            lambda y: nn.functional.interpolate(y[:, None], scale_factor=1.1),
            "`upsample_nearest1d.vec`.* with scale_factor=1.1",
        ),
    ],
)
def test_a_call_that_cannot_be_translated_is_refused_at_once(after, message):
    with pytest.raises(ValueError, match=message):
        mcbn.from_torch(Module(lambda s, x: after(s.block(x))), X)


@pytest.mark.parametrize(
    "term",
    [
        lambda x: torch.tensor([2**33 + 5, 1, 2]).float(),
        lambda x: (x.long() < 2**40).float(),
        lambda x: x.double().masked_fill(x < 9, torch.finfo(torch.float64).min).softmax(1).float(),
    ],
)
def test_a_number_that_needs_64_bits_is_refused_without_them(term):
    module = Module(lambda self, x: self.block(x) * term(x)).eval()
    with pytest.raises(ValueError, match="jax_enable_x64"):
        mcbn.from_torch(module, X)
    with jax.enable_x64():
        close(round_trip(*mcbn.from_torch(module, X), X), in_mode(module, True, X))


def test_an_id_that_is_out_of_range_gives_nan():
    module = Module(lambda self, ids: self.block(self.table(ids)), table=nn.Embedding(4, 3)).eval()
    ids = np.array([-1, 3, 4])
    net, params = mcbn.from_torch(module, ids)
    outputs = mcbn.sample_outputs(net, params, mcbn.running_stats(net, params, ids), ids)[0]
    assert np.isnan(outputs[::2]).all()
    close(outputs[1:2], in_mode(module, False, ids[1:2]))


def test_a_vector_of_zeros_has_a_finite_gradient():
    def forward(self, x):
        y = self.block(x)
        return nn.functional.normalize(y * (y > 1), dim=1)

    module, x = Module(forward), np.float32([[-9, -9, -9], *X])
    net, params = mcbn.from_torch(module, x)
    given = torch.tensor(x, requires_grad=True)
    outputs = module(given)
    outputs.sum().backward()
    assert not outputs[0].any()
    close(jax.grad(lambda x: round_trip(net, params, x).sum())(x), given.grad, 1e-3)


def test_interpolating_bytes_is_refused():
    def forward(self, x):
        image = nn.functional.interpolate(x.byte()[:, None, None], size=(1, 6), mode="bilinear")
        return self.block(image.flatten(1)[:, :3].float())

    with pytest.raises(ValueError, match=r"uint8 images.*cast to float"):
        mcbn.from_torch(Module(forward), X)


def test_saving_with_a_state_dict_names_the_remedy(convolutional, tmp_path):
    module, net, params = convolutional
    stats = mcbn.running_stats(net, params, IMAGES)
    with pytest.raises(TypeError, match="the dict that from_torch returned"):
        mcbn.save(tmp_path / "draws", stats, params=module.state_dict())


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_a_mask_of_bytes_is_not_read_as_indices():
    def forward(self, x):
        y = self.block(x)
        y[:, torch.tensor([0, 1, 1], dtype=torch.uint8)] = torch.tensor([5.0, 6.0])
        return y

    with pytest.raises(ValueError, match="a boolean mask"):
        mcbn.from_torch(Module(forward), X)
