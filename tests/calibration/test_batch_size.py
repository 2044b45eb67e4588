import jax
import pytest

import mcbn_jax as mcbn
from mcbn_jax.calibration import choose_batch_size
from tests.helpers import KEY, close, normal, problem, same


@pytest.mark.filterwarnings("ignore:The fit reached")
@pytest.mark.parametrize(
    "likelihood", [mcbn.Gaussian(1.0), mcbn.Heteroscedastic(), mcbn.Categorical()]
)
def test_the_chosen_batch_size_scores_best(likelihood):
    net, params, _, _, x = problem(heteroscedastic=isinstance(likelihood, mcbn.Heteroscedastic))
    y = jax.tree.leaves(net.apply(params, net.batch_stats(params, x), x))[0] + normal(60, 3) / 3
    y = y.argmax(-1) if isinstance(likelihood, mcbn.Categorical) else y
    choice = choose_batch_size(
        KEY, net, params, x, x, y, likelihood, batch_sizes=[2, 8], num_samples=11
    )
    assert choice.batch_size == 8 and choice.losses[8] < choice.losses[2]
    same(choice.stats, mcbn.sample_stats(KEY, net, params, x, batch_size=8, num_samples=11))
    prediction = mcbn.predict(net, params, choice.stats, x, choice.likelihood)
    close(mcbn.metrics.nll(prediction, y), choice.losses[8])
