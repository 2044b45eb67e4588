"""Reading an NNX state by its paths.

`nnx.merge` goes by position. A checkpoint that is restored without a template has "10" for the
index 10, which sorts ahead of "2", and merging that would permute the weights.
"""

from collections.abc import Hashable, Iterable
from typing import TypeAlias

import jax
from flax import nnx

from mcbn_jax._base.types import Params
from mcbn_jax._checks.errors import ModelError

_Path: TypeAlias = tuple[str, ...]


class Layout:
    """The structure of a model's state, without its arrays."""

    def __init__(self, state: nnx.State) -> None:
        entries, self._structure = jax.tree.flatten_with_path(state)
        # A Variable holds its array as an attribute, which `nnx.to_pure_dict` leaves out.
        self._spellings = [
            (_path(keys), _path(key for key in keys if getattr(key, "name", None) != "value"))
            for keys, _ in entries
        ]

    def arrange(self, params: Params) -> nnx.State:
        """The leaves of `params` in new Variables, each in the place that its path names."""
        if isinstance(params, nnx.FlatState):
            params = nnx.from_flat_state(params)
        given = {_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(params)}
        leaves = []
        for full, pure in self._spellings:
            if full not in given and pure not in given:
                raise _other_state(f"lacks {'/'.join(pure)}")
            leaves.append(given.pop(full if full in given else pure))
        if given:
            raise _other_state(f"also has {'/'.join(next(iter(given)))}")
        return jax.tree.unflatten(self._structure, leaves)


def _path(keys: Iterable[Hashable]) -> _Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _other_state(symptom: str) -> ModelError:
    return ModelError(
        "params is not the whole state of this model, with its batch_stats (BatchStat variables): "
        f"it {symptom}. Pass what `from_nnx` returned, or nnx.state(model)."
    )
