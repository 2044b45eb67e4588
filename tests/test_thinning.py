import itertools

import jax
import numpy as np
import pytest
from scipy import special

import mcbn_jax as mcbn
from tests.helpers import MIB, abstract, draw, normal, pool, problem, same, temporary_bytes

CLASSES = mcbn.Categorical()
# Its parameters are stored outputs, its inputs are row numbers, and a draw's mean is its number.
STORED = mcbn.from_functions(
    lambda table, rows: {"draw": (np.zeros(1), np.ones(1))},
    lambda table, stats, rows: table[stats["draw"].mean[0].astype(int), rows],
)


@pytest.mark.parametrize("heteroscedastic", [False, True])
def test_thinned_draws_beat_twice_as_many_random_ones_on_new_inputs(heteroscedastic):
    net, params, stats = pool(640, heteroscedastic=heteroscedastic)
    thinned = mcbn.thin(net, params, stats, normal(200, 4, seed=5), num_samples=16)
    members = [
        np.flatnonzero((stats["norm_1"].var == row[None]).all(1)).item()
        for row in thinned["norm_1"].var
    ]
    assert len(set(members)) == 16
    same(thinned, draw(stats, np.array(members)))
    f = np.asarray(
        jax.tree.leaves(mcbn.sample_outputs(net, params, stats, normal(100, 4, seed=6)))[0]
    )

    def error(chosen):
        return np.sqrt(np.mean((chosen.std(0) - f.std(0)) ** 2))

    assert error(f[members]) < np.median([error(part) for part in np.split(f, 20)])


def test_thinning_edge_cases():
    net, params, stats, x, _ = problem()
    same(jax.jit(lambda x: mcbn.thin(net, params, stats, x, num_samples=11))(x), stats)
    equal = draw(stats, np.zeros(11, int))
    same(mcbn.thin(net, params, equal, normal(5000, 4), num_samples=2), draw(equal, slice(2)))
    for rows, count, match in [
        (x, 12, "only 11 draws"),
        (x[:0], 2, "x has no rows"),
        (x * np.nan, 2, "NaN"),
    ]:
        with pytest.raises(ValueError, match=match):
            mcbn.thin(net, params, stats, rows, num_samples=count)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="other platforms have a larger budget")
@pytest.mark.optimized
def test_thinning_dense_outputs_in_bounded_memory():
    args = abstract(mcbn.models.EncoderDecoder(11, (4, 4)), (90, 120, 3), 640, 50)
    assert (
        temporary_bytes(lambda *args: mcbn.thin(*args, num_samples=16), *args) < 96 * MIB
    )  # Of 14 GiB.


def logits_of(num_draws, *shape):
    """`net, params, stats` of draws that differ through three common causes."""
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(num_draws, 3)) @ rng.normal(size=(3, np.prod(shape)))
    table = (3 * normal(*shape) + 0.5 * causes.reshape(num_draws, *shape)).astype(np.float32)
    numbers = np.arange(num_draws, dtype=np.float32)[:, None]
    return STORED, table, {"draw": mcbn.LayerStats(numbers, numbers + 1)}


def places(thinned):
    return np.asarray(thinned["draw"].mean[:, 0], int)


@pytest.mark.parametrize(
    ("likelihood", "shape"),
    [
        (mcbn.Categorical(), (3,)),
        (mcbn.Categorical(0.5), (100,)),
        (mcbn.Categorical(), (30, 4)),
        (mcbn.Bernoulli(), ()),
    ],
    ids=["few classes", "many classes", "dense", "binary"],
)
def test_a_likelihood_keeps_the_log_loss_of_new_rows(likelihood, shape):
    net, table, stats = logits_of(120, 200, *shape)
    chosen = places(
        mcbn.thin(net, table, stats, np.arange(100), num_samples=4, likelihood=likelihood)
    )
    assert len(set(chosen)) == 4 and list(chosen) == sorted(chosen)

    logits = table[:, 100:].astype(float) / float(likelihood.temperature)
    if not shape:
        logits = np.stack([0 * logits, logits], -1)
    probs = special.softmax(logits, -1)

    def divergence(draws):
        return special.rel_entr(probs.mean(0), probs[draws].mean(0)).sum()

    assert divergence(chosen) < np.median([*map(divergence, np.arange(120).reshape(10, 12))])


def test_a_pair_is_the_best_of_all_pairs_at_its_temperature():
    net, table, stats = logits_of(8, 20, 3)

    def loss(pair, temperature):
        probs = special.softmax(table.astype(float) / temperature, -1)
        errors = np.log(probs[list(pair)].mean(0) / probs.mean(0))
        weights = np.sqrt(probs.mean(0))
        weights /= weights.sum(-1, keepdims=True)
        return np.average(errors**2, weights=weights) + 30 * np.average(errors, None, weights) ** 2

    for temperature in (0.2, 5.0):
        likelihood = mcbn.Categorical(temperature)
        thinned = mcbn.thin(net, table, stats, np.arange(20), num_samples=2, likelihood=likelihood)
        pairs = itertools.combinations(range(8), 2)
        assert tuple(places(thinned)) == min(pairs, key=lambda pair: loss(pair, temperature))


def test_thinning_a_classifier_in_edge_cases():
    net, table, stats = logits_of(8, 20, 10)

    def thin(table, likelihood=CLASSES, **options):
        rows = np.arange(20)
        return mcbn.thin(net, table, stats, rows, num_samples=2, likelihood=likelihood, **options)

    expected = thin(table)
    same(jax.jit(thin)(table, CLASSES), expected)
    same(thin(table, mesh=jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))), expected)
    probs = special.softmax(table, -1)
    same(thin(probs, mcbn.Categorical(from_logits=False)), expected)
    is_masked = np.arange(10) >= 3
    same(thin(np.where(is_masked, -np.inf, table)), thin(table[..., :3]))

    with pytest.raises(ValueError, match="from_logits=False"):
        thin(probs)
    with pytest.raises(ValueError, match="NaN"):
        thin(np.where(np.arange(8)[:, None, None] == 5, np.nan, table))
    with pytest.raises(TypeError, match="leave it out"):
        thin(table, mcbn.Gaussian(1.0))
