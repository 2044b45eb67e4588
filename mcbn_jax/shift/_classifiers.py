"""The heads of a model whose probabilities tell something about a shift."""

import jax

from mcbn_jax._base.types import PyTree
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.likelihoods._heads import as_likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.predictions import ClassificationPrediction


def only_classifiers(
    likelihood: Likelihood | LikelihoodTree | None,
) -> Likelihood | LikelihoodTree | None:
    """The same with None for each regression, or None if no classifier is left."""
    if likelihood is None:
        return None
    as_likelihood(likelihood)
    kept = jax.tree.map(
        lambda head: head if isinstance(head, Classification) else None,
        likelihood,
        is_leaf=lambda node: isinstance(node, Likelihood),
    )
    return kept if jax.tree.leaves(kept) else None


def heads_of(predictions: PyTree) -> list[ClassificationPrediction]:
    return jax.tree.leaves(predictions, lambda node: isinstance(node, ClassificationPrediction))
