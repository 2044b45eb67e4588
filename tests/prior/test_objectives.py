import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import integrate, stats

import mcbn_jax as mcbn
from mcbn_jax import prior
from tests.helpers import KEY, close, normal, problem

PRIOR = prior.Prior(2.0, 0.5)


def test_the_gaussian_kl_is_the_integral():
    q, p = stats.norm(0.3, 0.5), stats.norm(-1, 2)
    expected = integrate.quad(lambda x: q.pdf(x) * (q.logpdf(x) - p.logpdf(x)), -9, 9)[0]
    close(prior.gaussian_kl(0.3, 0.25, -1.0, 4.0), expected)
    close(prior.gaussian_kl(0.3, 0.25, 0.0, np.inf), -q.entropy())


@pytest.mark.parametrize("flat", [False, True])
def test_kl_over_drawn_statistics(flat):
    def term(draws, variance):
        q = stats.norm(draws.mean(0), draws.std(0))
        cross = (
            0 if variance == np.inf else (np.log(2 * np.pi * variance) + q.moment(2) / variance) / 2
        )
        return np.sum(cross - q.entropy())

    drawn, variance = jax.device_get(problem().stats), np.inf if flat else 2.0
    expected = sum(term(s.mean, variance) + term(np.sqrt(s.var), 0.5) for s in drawn.values())
    close(prior.kl(drawn, prior.Prior(variance, 0.5)), expected)
    close(prior.regularizer(drawn, prior.Prior(variance, 0.5), num_data=60, tau=4), expected / 240)


def test_a_dead_unit_keeps_value_and_gradient_finite():
    dead = {"a": mcbn.LayerStats(jnp.zeros((5, 2)), jnp.zeros((5, 2)))}
    assert all(
        np.isfinite(v).all() for v in jax.tree.leaves(jax.value_and_grad(prior.kl)(dead, PRIOR))
    )


def objectives(params, key):
    net, _, _, _, x = problem()
    drawn = mcbn.sample_stats(key, net, params, x, batch_size=8, num_samples=11)
    errors = net.apply(params, net.batch_stats(params, x[:8]), x[:8]) - normal(8, 3)
    logs = jax.scipy.stats.norm.logpdf(errors, scale=0.5)
    penalty = prior.regularizer(drawn, PRIOR, num_data=60, tau=4.0)
    return (
        prior.negative_elbo(logs, drawn, PRIOR, num_data=60) / (60 * 4),
        prior.training_objective(logs, penalty, tau=4.0),
        0.5 * (errors**2).sum(1).mean() + penalty,
    )


def test_the_two_objectives_gradients_differ_by_n_tau():
    elbo, training, plain = jax.jit(jax.jacrev(objectives))(problem().params, KEY)
    assert np.abs(training["params"]["dense_0"]["kernel"]).max() > 0.01
    close(elbo, training)
    close(training, plain)


def test_the_regularizer_trains_in_an_optax_loop():
    net, params, _, _, x = problem()
    optimizer = optax.adam(0.02)

    def penalty(params, key):
        drawn = mcbn.sample_stats(key, net, params, x, batch_size=8, num_samples=11)
        return prior.regularizer(drawn, PRIOR, num_data=60, tau=1.0)

    def step(state, key):
        value, grads = jax.value_and_grad(penalty)(state[0], key)
        updates, moments = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    values = jax.lax.scan(step, (params, optimizer.init(params)), jax.random.split(KEY, 80))[1]
    assert values[-10:].max() < values[:3].min()
