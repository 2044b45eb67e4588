import jax
import numpy as np
import pytest
from sklearn import metrics as sk

from mcbn_jax import metrics
from tests.helpers import close
from tests.metrics.samples import F, Y


def test_ranking():
    scores, wrong = F[0].ravel(), (Y + F[0]).ravel() > 0
    close(metrics.auroc(scores.round(), wrong), sk.roc_auc_score(wrong, scores.round()))
    risk = np.cumsum(wrong[np.argsort(scores)]) / np.arange(1, 241)
    close(metrics.risk_coverage(scores, wrong), (np.arange(1, 241) / 240, risk))
    close(metrics.aurc(scores, wrong), risk.mean())
    close(
        metrics.risk_coverage([1, 1, 0, 5], [1, 0, 0, 9], where=[1, 1, 1, 0])[1], [0, 0.25, 1 / 3]
    )
    with pytest.raises(ValueError, match="both kinds"):
        metrics.auroc([1.0, 2.0], [True, True])


@pytest.mark.parametrize(
    "scores",
    [
        1 + 1e-9 * np.arange(4),
        1e-60 * np.arange(4),
        1e60 * np.arange(4),
        2**60 + np.arange(4),
        np.uint64(2**63) + np.arange(4, dtype=np.uint64),
        2**30 + np.arange(4, dtype=np.int32),
    ],
)
def test_scores_that_float32_would_tie_keep_their_order(scores):
    close(metrics.auroc(scores, [0, 0, 1, 1]), 1.0)
    close(metrics.auroc(scores[[0, 1, 1, 3]].tolist(), [0, 0, 1, 1]), 0.875)
    close(metrics.risk_coverage(scores[::-1], [1, 1, 0, 0])[1], [0, 0, 1 / 3, 1 / 2])


def test_a_nan_among_float64_scores_shows_unless_masked():
    scores, positive = [0.0, np.nan, 1.0], [0, 0, 1]
    assert np.isnan(metrics.auroc(scores, positive))
    close(metrics.auroc(scores, positive, where=[1, 0, 1]), 1.0)


def test_scores_that_are_sharded_over_an_explicit_axis():
    scores, wrong = F[0].ravel(), (Y + F[0]).ravel() > 0
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))
    sharded = jax.device_put(scores, jax.NamedSharding(mesh, jax.P("rows")))
    close(metrics.auroc(sharded, wrong), sk.roc_auc_score(wrong, scores))
    close(metrics.aurc(sharded, wrong), metrics.aurc(scores, wrong))
