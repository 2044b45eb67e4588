"""What `shift` asks of a model: its layers' order, one row's statistics, its classifying heads."""

import functools

import jax
import jax.numpy as jnp

from mcbn_jax._base import jax_internals
from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._base.types import AnyArray, Inputs, Params, PyTree
from mcbn_jax._engine import convolutions
from mcbn_jax._engine.diagnose import probe
from mcbn_jax._engine.staging import Program, Value, Varies
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.likelihoods._heads import as_likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree, is_custom, unsupported
from mcbn_jax.network import Network, Stats
from mcbn_jax.predictions import ClassificationPrediction
from mcbn_jax.sampling._batch_stats import stats_of_batch


def layer_order(net: Network, params: Params, stats: Stats, x: Inputs) -> dict[str, int]:
    """The keys of `stats`, by when their values first meet the rows. It computes nothing.

    A pytree forgets that order, since its dicts are sorted. With each key comes the number of
    values that one row has there, or 0 if they never meet.
    """
    found: dict[str, int] = {}

    def trace(params: Params, stats: Stats, x: Inputs) -> None:
        paths = [keys[0].key for keys, _ in jax.tree.leaves_with_path(stats)]
        found.update(_first_uses(probe(net, params, stats, x), paths))

    jax_internals.trace(trace, params, stats, take_rows(x, slice(1)))
    return found | {path: 0 for path in stats if path not in found}


def _first_uses(program: Program, paths: list[str]) -> dict[str, int]:
    sources: dict[Value, list[str]] = {
        value: [path] for value, path in zip(program.stats, paths, strict=True)
    }
    met: dict[str, int] = {}
    for step in program.steps:
        read = list(dict.fromkeys(path for value in step.inputs for path in sources.get(value, [])))
        sizes = [value.type.size for value in step.inputs if Varies.BY_ROW in value.varies]
        if sizes:
            row_size = max(sizes) // length(program.shapes)
            met |= {path: row_size for path in read if path not in met}
        else:
            sources |= dict.fromkeys(step.outputs, read)
    return met


def stats_of_row(
    net: Network, copies: int, params: Params, fillers: list[AnyArray], row: Inputs
) -> Stats:
    """The statistics of a batch of `copies` of one row, and of the filler rows if there are any."""
    leaves, structure = jax.tree.flatten(row)
    batch = [jnp.broadcast_to(leaf, (copies, *leaf.shape)) for leaf in leaves]
    if fillers:
        batch = [jnp.concatenate(pair) for pair in zip(batch, fillers, strict=True)]
    stats_of = functools.partial(stats_of_batch, net, params)
    return convolutions.call(stats_of, jax.tree.unflatten(structure, batch))


def only_classifiers(
    likelihood: Likelihood | LikelihoodTree | None,
) -> Likelihood | LikelihoodTree | None:
    """The likelihoods with None for each regression, or None if no classifier is left."""
    if likelihood is None:
        return None
    as_likelihood(likelihood)

    def if_classifier(head: Likelihood) -> Likelihood | None:
        if is_custom(type(head)):
            raise unsupported(head, "shift", "Pass None in its place, or a built-in likelihood.")
        return head if isinstance(head, Classification) else None

    kept = jax.tree.map(
        if_classifier, likelihood, is_leaf=lambda node: isinstance(node, Likelihood)
    )
    return kept if jax.tree.leaves(kept) else None


def heads_of(predictions: PyTree) -> list[ClassificationPrediction]:
    return jax.tree.leaves(predictions, lambda node: isinstance(node, ClassificationPrediction))
