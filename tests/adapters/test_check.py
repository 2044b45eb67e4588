"""`check` compares with the model's real training call, and tests every row."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.adapters.linen_models import X, module
from tests.helpers import KEY, close, problem, randomized

pytestmark = pytest.mark.usefixtures("rank_promotion")


def checked(forward, x=X, **options):
    model = module(forward)
    return mcbn.check(mcbn.from_linen(model), randomized(model, x), x, **options)


class DropPath(nn.Module):
    def __call__(self, h):
        return h * jax.random.bernoulli(self.make_rng("path"), 0.7, (len(h), 1)) / 0.7


def in_a_scan(h):
    def step(layer, h, _):
        return layer(h), None

    layer = nn.Dropout(0.3, deterministic=False)
    return nn.scan(step, split_rngs={"dropout": True}, length=2)(layer, h, None)[0]


NOISE = {
    "none": lambda h: h,
    "dropout": lambda h: nn.Dropout(0.5, deterministic=False)(h),
    "drop-path": lambda h: DropPath()(h),
    "dropout in a scan": in_a_scan,
}


@pytest.mark.parametrize("noise", NOISE)
def test_a_scale_in_training_alone_is_found_through_any_dropout(noise):
    def model(scale):
        def forward(x, train):
            h = jnp.tanh(nn.BatchNorm(not train)(x))
            return nn.Dense(2)(scale * NOISE[noise](h) if train else h)

        return forward

    report = checked(model(1.0))
    assert report.round_trip_error < 1e-5
    assert ("replaced by their means" in repr(report)) == (noise != "none")
    with pytest.raises(ValueError, match="misses the training-mode outputs"):
        checked(model(1.01))


def test_a_difference_is_found_behind_a_large_offset():
    with pytest.raises(ValueError, match="misses the training-mode outputs"):
        checked(lambda x, train: 1000 + (1.1 if train else 1) * nn.BatchNorm(not train)(x))


def test_what_stays_random_is_reported_and_the_rest_compared():
    def forward(x, train):
        layer = nn.BatchNorm(not train)
        h = layer(x)
        jitter = jax.random.uniform(layer.make_rng("dropout"), h.shape) if train else 0
        return {"steady": h, "jittered": h + jitter}

    report = checked(forward)
    assert report.round_trip_error < 1e-5
    assert report.not_compared == (
        "output['jittered'], which is random in training even without dropout",
    )


def test_an_auxiliary_output_of_training_is_ignored():
    def forward(x, train):
        h = nn.BatchNorm(not train)(x)
        return (2 * h, h) if train else h

    assert checked(forward).round_trip_error < 1e-5


def test_expected_takes_the_place_of_the_training_call():
    def forward(x, train):
        h = nn.BatchNorm(not train, use_scale=False, use_bias=False)(x)
        return h if train else jnp.tanh(h)

    with pytest.raises(ValueError, match="expected="):
        checked(forward)
    wanted = np.tanh((X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5))
    assert checked(forward, expected=wanted).round_trip_error < 1e-5


def standardizing(ddof):
    return mcbn.from_functions(
        lambda _, batch: {"a": (batch.mean(0), batch.var(0, ddof=ddof))},
        lambda _, stats, x: (x - stats["a"].mean) / jnp.sqrt(stats["a"].var),
    )


def test_plain_functions_are_compared_only_with_expected():
    wanted = (X - X.mean(0)) / X.std(0)
    assert mcbn.check(standardizing(0), None, X, expected=wanted).round_trip_error < 1e-5
    with pytest.raises(ValueError, match="misses the training-mode outputs"):
        mcbn.check(standardizing(1), None, X, expected=wanted)
    report = mcbn.check(standardizing(1), None, X)
    assert report.round_trip_error is None and "pass expected=" in report.not_compared[0]
    for wrong in (wanted[:, :1], (wanted, {})):
        with pytest.raises(ValueError, match=r"expected must be .* of shape \(6, 4\)"):
            mcbn.check(standardizing(0), None, X, expected=wrong)


def test_a_network_made_from_another_passes():
    net, params, _, _, data = problem(heteroscedastic=True)
    for apply in (lambda *a: 30 * net.apply(*a)[0] + 5, lambda *a: {"one": net.apply(*a)[1]}):
        report = mcbn.check(mcbn.from_functions(net.batch_stats, apply), params, data[:8])
        assert report.stochastic == ("norm_0", "norm_1")


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        (lambda h: jnp.tril(jnp.ones((len(h), len(h)))) @ h, "the other rows"),
        (lambda h: h.at[-1].add(h[-2]), "the other rows"),
        (lambda h: 1000 + h + 1e-2 * h.mean(0), "the other rows"),
        (lambda h: jnp.stack([1e6 * h[:, 0], h[:, 1] - h[:, 1].max()], 1), "the other rows"),
        (lambda h: h + jnp.arange(len(h))[:, None], "its place"),
        (lambda h: h / len(h), "its number of neighbours"),
    ],
    ids=["causal", "the last row alone", "offset", "beside a large output", "place", "count"],
)
def test_rows_that_interact_are_refused(mix, cause):
    with pytest.raises(ValueError, match=f"depends on {cause}"):
        checked(lambda x, train: mix(nn.BatchNorm(not train)(x)))


def test_it_warns_of_cancellation_and_capture_keeps_it():
    x = (1e4 + np.array([[-1.0], [1.0]] * 3)).astype(np.float32)
    model = module(lambda x, train: nn.BatchNorm(not train)(x))
    net, params = mcbn.from_linen(model), model.init(KEY, x)
    with pytest.warns(UserWarning, match="use_fast_variance=False"):
        mcbn.check(net, params, x)
    stats = net.batch_stats(params, x)
    assert stats["BatchNorm_0"].var.item() != 1
    close(net.apply(params, stats, x), model.apply(params, x, True, mutable="batch_stats")[0])


def test_it_finds_ignored_statistics():
    net = mcbn.from_functions(lambda _, b: {"a": (b.mean(0), b.var(0))}, lambda _, stats, x: x)
    with pytest.raises(ValueError, match="do not depend on the statistics"):
        mcbn.check(net, None, X)


def test_a_batch_needs_its_row_axis():
    with pytest.raises(ValueError, match=r"row axis.*batch\[None\]"):
        mcbn.check(*problem().args[:2], problem().x[0])
