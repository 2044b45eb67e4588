"""`novelty`, against the same scores in NumPy and against its promised rates."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from mcbn_jax.shift import novelty
from mcbn_jax.shift._metric import p_values
from mcbn_jax.shift._novelty import knots_of, surprise
from tests.helpers import close, draw
from tests.shift import watched
from tests.shift.watched import DRIFT, NET, PARAMS, monitor, new

KINDS = pytest.mark.parametrize("kind", ["rows", "sequences"])


def test_a_sequence_is_scored_by_its_own_statistics():
    test, x = monitor("sequences")._rows, new("sequences", 500)
    scores = [watched.soft_maximum(watched.layer_scores(test.metric, row[None])) for row in x[:20]]
    expected = [watched.rank(test.reference, score) for score in scores]
    close(novelty(NET, PARAMS, monitor("sequences"), x)[:20], expected, 4e-3)


def test_a_dense_row_is_scored_among_made_up_rows_and_by_its_entropy():
    test, x = monitor()._rows, new("rows", 500)
    batches = [np.r_[row[None], test.fillers[0]] for row in x[:20]]
    scores = np.array([watched.soft_maximum(watched.layer_scores(test.metric, b)) for b in batches])
    logits, _ = watched.forward(np, PARAMS, x[:20], draw(jax.device_get(test.entropy.stats), 0))
    entropy = stats.entropy(special.softmax(logits, axis=1), axis=1)
    scores, entropy = np.float32([scores, entropy])
    both = surprise(test.entropy.score_knots, scores) + surprise(
        test.entropy.entropy_knots, entropy
    )
    expected = [watched.rank(test.reference, score) for score in both]
    close(novelty(NET, PARAMS, monitor(), x)[:20], expected, 4e-3)


def test_the_surprise_of_exponential_scores_is_the_score_even_far_past_those_seen():
    knots = knots_of(stats.expon.ppf(np.linspace(0, 1, 2000, endpoint=False)))
    scores = np.array([0, 0.5, 2, 10, 1000], np.float32)
    close(surprise(knots, scores), scores, 0.01)
    assert np.isfinite(surprise(knots_of(np.ones(20)), scores)).all()


def test_rounding_breaks_no_tie():
    reference = np.array([0, 1, 1, 1], np.float32)
    close(p_values(reference, np.array([-1, 1 + 1e-5, 2], np.float32)), [1, 0.8, 0.2])


@KINDS
def test_usual_rows_have_uniform_p_values_and_odd_ones_small_ones(kind):
    x = new(kind, 500)
    assert stats.kstest(novelty(NET, PARAMS, monitor(kind), x), "uniform").statistic < 0.1
    assert np.mean(novelty(NET, PARAMS, monitor(kind), x + 10 * DRIFT) <= 0.05) > 0.95


@KINDS
def test_a_row_depends_neither_on_the_others_nor_on_the_tiles_nor_on_jit(kind):
    x = new(kind, 500)
    expected = novelty(NET, PARAMS, monitor(kind), x)[:5]
    few = x[:7].copy()
    few[5], few[6] = np.nan, 1e30
    p = jax.jit(lambda m, x: novelty(NET, PARAMS, m, x, memory_budget=1))(monitor(kind), few)
    close(p[:5], expected, 2e-3)
    close(p[5:], [np.nan, 1 / 601])


@KINDS
def test_requests_of_other_sizes_share_a_program(kind, compiles):
    x = new(kind, 500)
    expected = np.asarray(novelty(NET, PARAMS, monitor(kind), x))
    compiles.clear()
    for count in (257, 300, 499):
        close(novelty(NET, PARAMS, monitor(kind), x[:count]), expected[:count], 2e-3)
    assert not compiles


def test_no_rows_and_other_weights():
    assert novelty(NET, PARAMS, monitor(), new("rows", 0)).shape == (0,)
    with pytest.raises(ValueError, match="other weights"):
        novelty(NET, PARAMS | {"first": 2 * PARAMS["first"]}, monitor(), new("rows", 500))
