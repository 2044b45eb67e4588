"""What a model's outputs mean. Every number here is traced: a new value never recompiles."""

from mcbn_jax.likelihoods._classification import Bernoulli, Categorical
from mcbn_jax.likelihoods._conditioned import Conditioned
from mcbn_jax.likelihoods._protocol import Likelihood
from mcbn_jax.likelihoods._regression import Gaussian, Heteroscedastic

__all__ = ["Bernoulli", "Categorical", "Conditioned", "Gaussian", "Heteroscedastic", "Likelihood"]
