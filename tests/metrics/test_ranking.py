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
