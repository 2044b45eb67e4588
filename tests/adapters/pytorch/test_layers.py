"""Which layers are stochastic, frozen or refused, and what `check` finds."""

import random

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mcbn_jax as mcbn
from mcbn_jax.adapters._torch.operators import OPERATORS
from tests.adapters.pytorch.modules import Module, X, in_mode, round_trip
from tests.helpers import close, normal


def checked(module, x=X, **options):
    report = mcbn.check(*mcbn.from_torch(module, x, **options), x)
    assert report.round_trip_error < 1e-5
    return report


def followed_by(layer):
    return Module(lambda s, x: s.last(s.block(x).tanh()), last=layer)


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu_()


class HandWritten(nn.Module):
    def __init__(self, is_frozen):
        super().__init__()
        self.is_frozen = is_frozen
        self.register_buffer("running_mean", torch.ones(3))
        self.register_buffer("running_var", torch.ones(3))

    def forward(self, x):
        mean, var = self.running_mean, self.running_var
        if self.training and not self.is_frozen:
            mean, var = x.mean(0), x.var(0)
            self.running_mean.data.lerp_(mean, 0.1)
        return (x - mean) * var.rsqrt()


def test_every_kind_of_layer_is_stochastic_in_a_module_in_inference_mode():
    module = nn.Sequential(
        nn.BatchNorm3d(2),
        nn.Flatten(3),
        nn.Sequential(Activated(2), nn.SyncBatchNorm(2, affine=False)),
        nn.Flatten(2),
        nn.BatchNorm1d(2, eps=0.1),
    ).eval()
    x = normal(4, 2, 2, 3, 2)
    net, params = mcbn.from_torch(module, x)
    assert mcbn.check(net, params, x).stochastic == ("0", "2/0", "2/1", "4")
    close(round_trip(net, params, x), in_mode(module, True, x))
    narrowed = checked(module, x, layers=["2.1", "4"])
    assert (narrowed.stochastic, narrowed.frozen) == (("2/1", "4"), ("0", "2/0"))


def test_statistics_are_biased_and_do_not_cancel():
    net, params = mcbn.from_torch(nn.Sequential(nn.BatchNorm1d(3)), X)
    far = X + np.float32(1e4)
    close(net.batch_stats(params, far)["0"].var, far.astype(float).var(0), 1e-3)


def test_a_layer_under_two_names_is_one_shared_layer():
    module = Module(lambda s, x: s.again(s.block(x).tanh()))
    module.again = module.norm
    assert checked(module).stochastic == ("norm", "norm#1")


def test_functional_calls_are_named_by_their_buffers():
    def forward(self, x):
        x = F.batch_norm(x, self.a_mean, self.a_var, training=self.training).tanh()
        x = torch.batch_norm(x, None, None, self.b_mean, self.b_var, False, 0.1, 1e-5, False)
        return F.batch_norm(x, self.c_mean, self.c_var, training=True)

    module = Module(forward)
    for name in ("a_mean", "a_var", "b_mean", "b_var", "c_mean", "c_var"):
        module.register_buffer(name, torch.full((3,), 0.5))
    report = checked(module)
    assert (report.stochastic, report.frozen) == (("a_mean", "c_mean"), ("b_mean",))


def test_standardizing_weights_is_no_layer():
    def forward(self, x):
        weight = F.batch_norm(self.dense.weight[None], None, None, training=True)[0]
        return self.norm(F.linear(x, weight))

    report = checked(Module(forward))
    assert (report.stochastic, report.frozen) == (("norm",), ())


def test_a_layer_without_running_statistics_can_only_be_stochastic():
    module = followed_by(nn.BatchNorm1d(3, track_running_stats=False))
    net, params = mcbn.from_torch(module, X)
    assert set(mcbn.check(net, params, X).stochastic) == {"norm", "last"}
    with pytest.raises(ValueError, match="has no running statistics"):
        mcbn.running_stats(net, params, X)
    with pytest.raises(ValueError, match="'last' keeps no running statistics"):
        checked(module, layers=["norm"])


def test_a_hand_written_layer_is_listed_if_frozen_and_refused_if_not():
    assert checked(followed_by(HandWritten(is_frozen=True))).frozen == ("last",)
    live = followed_by(HandWritten(is_frozen=False))
    with pytest.raises(ValueError, match="'last' trains on batch statistics, but cannot be hooked"):
        round_trip(*mcbn.from_torch(live, X), X)
    assert mcbn.check(*mcbn.from_torch(live, X, layers=["norm"]), X).frozen == ("last",)


def test_instance_norm_with_running_statistics_is_refused_unless_left_out():
    module = nn.Sequential(nn.BatchNorm1d(2), nn.InstanceNorm1d(2, track_running_stats=True))
    x = normal(4, 2, 5)
    with pytest.raises(ValueError, match="'1' is an instance normalization"):
        mcbn.from_torch(module, x)
    assert checked(module, x, layers=["0"]).frozen == ("1",)


def test_ghost_batches_are_refused_where_they_split_the_batch():
    def forward(self, x):
        return (
            torch.cat([self.norm(part) for part in x.split(4)]) if self.training else self.norm(x)
        )

    net, params = mcbn.from_torch(Module(forward), X)
    with pytest.raises(ValueError, match=r"'norm' is called 2 times on shape \(4, 3\) in training"):
        net.batch_stats(params, X)
    assert mcbn.check(net, params, X[:4]).round_trip_error < 1e-5


def test_an_auxiliary_head_is_refused_unless_left_out():
    def forward(self, x):
        return (self.block(x), self.aux(x)) if self.training else self.block(x)

    module = Module(forward, aux=nn.BatchNorm1d(3)).eval()
    with pytest.raises(ValueError, match="'aux' is called in training, but the inference call"):
        round_trip(*mcbn.from_torch(module, X), X)
    assert checked(module, layers=["norm"]).stochastic == ("norm",)


def test_the_layers_of_an_output_that_is_not_chosen_are_not_drawn():
    module = Module(lambda s, x: (s.aux(x), s.block(x)), aux=nn.BatchNorm1d(3))
    assert checked(module, output=1).stochastic == ("norm",)


def test_a_module_without_layers_is_refused():
    with pytest.raises(ValueError, match="no batch normalization"):
        round_trip(*mcbn.from_torch(nn.Linear(3, 3), X), X)


@pytest.mark.parametrize(
    "noise", [F.dropout, lambda y: y + torch.randn_like(y), lambda y: y * random.random()]
)
def test_a_random_inference_call_is_refused(noise):
    with pytest.raises(ValueError, match="inference call draws random numbers"):
        mcbn.from_torch(Module(lambda s, x: noise(s.block(x))), X)


def test_dropout_is_off_in_the_comparison():
    def forward(self, x):
        x = F.dropout(self.drop(x), 0.5, self.training)
        if self.training:
            x = x * x.new_empty(x.shape[0], 1).bernoulli_(0.8).div_(0.8) + torch.randn_like(x)
        return self.block(x)

    report = checked(Module(forward, drop=nn.AlphaDropout()))
    assert report.not_compared == ("dropout and noise, which were turned off",)


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), random.random])
def test_a_block_that_training_skips_at_random_is_kept(draw):
    class Skipped(nn.Sequential):
        def forward(self, x):
            return x if self.training and draw() < 0.99 else x + super().forward(x)

    report = checked(followed_by(Skipped(nn.BatchNorm1d(3))))
    assert set(report.stochastic) == {"norm", "last/0"}
    assert report.not_compared == ("the training mode of Skipped, which draws random numbers",)


def test_only_the_random_module_is_switched_off():
    report = checked(followed_by(nn.RReLU()))
    assert report.not_compared == ("the training mode of RReLU, which draws random numbers",)


def test_check_finds_what_only_training_computes():
    with pytest.raises(ValueError, match="misses the training-mode outputs"):
        checked(Module(lambda s, x: s.block(x) * (1.1 if s.training else 1)))


def test_check_finds_a_wrong_operator(monkeypatch):
    wrong = OPERATORS["softplus"]._replace(function=lambda x, *options: jax.nn.relu(x))
    monkeypatch.setitem(OPERATORS, "softplus", wrong)
    with pytest.raises(ValueError, match="misses the training-mode outputs"):
        checked(followed_by(nn.Softplus()))


def test_check_uses_the_given_params():
    net, params = mcbn.from_torch(Module(Module.block), X)
    other = jax.tree.map(lambda leaf: leaf * leaf, params)
    assert mcbn.check(net, other, X).round_trip_error < 1e-5


def test_convolutions_run_with_the_channels_last():
    """In any other layout XLA's convolution libraries are not used inside the kernel's loops."""
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 2, 2))
    images = torch.zeros(2, 3, 5, 5).numpy()
    net, params = mcbn.from_torch(module, images)
    stats = mcbn.running_stats(net, params, images)
    text = jax.jit(mcbn.sample_outputs).lower(net, params, stats, images).as_text()
    assert text.count("stablehlo.convolution") == text.count("[b, 0, 1, f]x[0, 1, i, o]") == 2
