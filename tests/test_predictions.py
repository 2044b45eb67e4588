import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import normal, problem, same

F = 2 * normal(9, 5, 3)


def test_targets_never_broadcast():
    """Outputs [N, 1] against targets [N] would silently score all N² pairs."""
    column, y = mcbn.summarize(F[..., :1], mcbn.Gaussian(1.0)), normal(5)
    same(column.log_prob(y), column.log_prob(y[:, None]))
    same(
        mcbn.summarize(F[..., 0], mcbn.Gaussian(1.0)).log_prob(y[:, None]), column.log_prob(y)[:, 0]
    )
    with pytest.raises(ValueError, match=r"y has shape \(3,\)"):
        mcbn.summarize(F, mcbn.Gaussian(1.0)).log_prob(np.zeros(3))


def test_nan_gives_no_label():
    same(mcbn.summarize([[[np.nan, 1.0], [3.0, 2.0]]], mcbn.Categorical()).labels, [-1, 0])
    prediction = mcbn.summarize(F, mcbn.Categorical())
    assert np.isnan(jax.jit(prediction.log_prob)(jnp.array([-1, 3, 0, 1, 2]))).sum() == 2


def test_results_are_immutable_and_readable():
    prediction = mcbn.summarize([[1.0, 2.0]], mcbn.Gaussian(4.0))
    with pytest.raises(dataclasses.FrozenInstanceError):
        prediction.mean = 0
    assert "  std            (2,)  [0.5, 0.5]" in repr(prediction).splitlines()
    assert "mutual_information" in repr(mcbn.summarize(F, mcbn.Categorical()))
    assert repr(problem().stats["norm_0"]).startswith("LayerStats(shape=(11, 6), mean=[")
    assert "ShapeDtypeStruct" in repr(jax.eval_shape(lambda: prediction))
    assert repr(mcbn.Bernoulli(from_logits=False)) == "Bernoulli(temperature=1, from_logits=False)"
