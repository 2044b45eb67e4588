"""Reading what users pass in: arrays in their many forms, rows, counts, keys and statistics."""

import numbers
import operator
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from mcbn_jax._errors import ModelError, no_batch_norm, shapes
from mcbn_jax.network import LayerStats, Stats

AnyArray: TypeAlias = Array | np.ndarray


def is_concrete(*trees: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def as_array(value: Any, name: str) -> AnyArray:
    """A numeric array, left on the host or the device where it lives and not copied if possible."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and not is_concrete(value):
        return jnp.asarray(value)
    if hasattr(value, "detach"):  # A torch tensor. NumPy cannot read its bfloat16.
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    try:
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            value = np.ma.filled(value.astype(float), np.nan)
        array = np.asarray(value)
        if array.dtype == object and value is not None:  # pandas, with mixed or nullable columns
            is_pandas = hasattr(value, "iloc")
            array = value.astype(float).to_numpy() if is_pandas else array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a rectangular array of numbers, but the {type(value).__name__} given "
            f"is not ({error}). Encode or drop what is not numeric, and pad rows to one length."
        ) from error
    if array.dtype.kind in "OUSMm":
        raise TypeError(f"{name} must hold numbers, not {array.dtype}. Encode it as numbers first.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def as_float(value: Any, name: str) -> Array:
    """A JAX array of at least float32."""
    array = jnp.asarray(as_array(value, name))
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _is_list_of_numbers(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, numbers.Number | np.generic | list)


def as_rows(tree: Any, name: str) -> tuple[Any, int]:
    """A pytree of arrays that share a leading row axis, and the number of rows."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_list_of_numbers)
    leaves = [as_array(leaf, name) for leaf in leaves]
    rows = jax.tree.unflatten(structure, leaves)
    lengths = {leaf.shape[:1] for leaf in leaves}
    if not lengths or () in lengths:
        raise ValueError(
            f"{name} needs a leading row axis on every array, but has shape {shapes(rows)}. "
            f"For a single row pass {name}[None]."
        )
    if len(lengths) > 1:
        raise ValueError(
            f"The arrays in {name} have unequal lengths: {shapes(rows)}. Each needs the same "
            "number of rows on its leading axis; broadcast what all rows share."
        )
    return rows, lengths.pop()[0]


def length(tree: Any) -> int:
    """The size of the leading axis that all leaves share."""
    return int(jax.tree.leaves(tree)[0].shape[0])


def as_count(value: Any, name: str, minimum: int = 1, why: str = "") -> int:
    if not is_concrete(value):
        raise TypeError(f"{name} sets a shape, so it cannot be traced. Make it a static argument.")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    count = operator.index(value)
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {count}. {why}".strip())
    return count


def as_key(key: Any) -> PRNGKeyArray:
    dtype = getattr(key, "dtype", None)
    if dtype == jnp.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and key.ndim == 0:
        return key
    raise TypeError(
        f"key must be a single JAX random key, but got a {type(key).__name__} of shape "
        f"{getattr(key, 'shape', ())}. Make one with jax.random.key(seed)."
    )


def as_stats(stats: Any, name: str = "stats") -> Stats:
    """`Stats`, also from the nested dicts that a checkpoint gives back without a template."""
    if isinstance(stats, Mapping) and not stats:
        raise no_batch_norm()
    try:
        layers = {
            path: LayerStats(**layer) if isinstance(layer, Mapping) else LayerStats(*layer)
            for path, layer in stats.items()
        }
        if all(layer.mean.shape == layer.var.shape for layer in layers.values()):
            return layers
    except (AttributeError, TypeError):
        pass
    raise ModelError(
        f"{name} must be a dict from layer paths to LayerStats(mean, var) of one shape, as "
        f"`sample_stats` returns, but got a {type(stats).__name__} that is not. Check the order "
        "of the arguments: net, params, stats."
    )


def as_draws(stats: Any) -> tuple[Stats, int]:
    """A set of draws, and their number."""
    stats = as_stats(stats)
    lengths = {layer.mean.shape[:1] for layer in stats.values()}
    if len(lengths) > 1 or () in lengths:
        raise ValueError(
            "stats needs the same leading axis of draws in every layer, but has shapes "
            f"{ {path: layer.mean.shape for path, layer in stats.items()} }. Make it with "
            "`sample_stats`, and slice it with jax.tree.map."
        )
    if lengths == {(0,)}:
        raise ValueError("stats holds no draws. Draw it again with num_samples of at least 1.")
    return stats, length(stats)


def check_layers(given: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Compares each layer's shape in one draw with what the network needs."""
    if given != wanted:
        key = min(key for key in given | wanted if given.get(key) != wanted.get(key))
        raise ModelError(
            f"stats come from another architecture or another `layers=`: for one draw of layer "
            f"{key!r} they hold {given.get(key, 'nothing')}, and this network needs "
            f"{wanted.get(key, 'nothing')}. Draw them with `sample_stats` from this network. If "
            "they were, see that x has its row axis: for a single row pass x[None]."
        )


def as_positive(value: Any, name: str, *, zero: bool = False, infinite: bool = False) -> AnyArray:
    """A float array of one fixed dtype, so that a new value never recompiles."""
    array, dtype = as_array(value, name), jax.dtypes.canonicalize_dtype(float)
    if is_concrete(array):
        host = np.asarray(array, dtype)
        if not np.all((host >= 0 if zero else host > 0) & (infinite | np.isfinite(host))):
            wanted = ("zero or " if zero else "") + "positive" + ("" if infinite else " and finite")
            raise ValueError(f"{name} must be {wanted}, but got {value}.")
        is_settled = isinstance(array, jax.Array) and array.dtype == dtype and not array.weak_type
        return array if is_settled else host
    array = jnp.asarray(array, dtype)
    return jnp.where(array >= 0 if zero else array > 0, array, jnp.nan)


def check_level(level: Any) -> None:
    if is_concrete(level) and not np.all((np.asarray(level) > 0) & (np.asarray(level) < 1)):
        raise ValueError(f"level must lie between 0 and 1, but got {level}. For 90% pass 0.9.")
