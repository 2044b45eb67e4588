"""Where `params` holds each weight: as PyTorch does, or with a convolution's kernel reordered."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax._base.types import Params, Shape
from mcbn_jax._checks.errors import ModelError
from mcbn_jax.adapters._torch.graph import Graph
from mcbn_jax.adapters._torch.skeleton import Skeleton

# A reordered kernel has a name of its own, since its shape alone may not tell it from PyTorch's.
_SUFFIX = ".reordered"
_OUT_AND_IN_FIRST = (0, 1)
_OUT_AND_IN_LAST = (-1, -2)


class Layout(NamedTuple):
    """The names and shapes in `params`.

    Attributes:
        shapes: Of each weight in PyTorch, by its name there.
        reordered: The kernels that are stored as [*window, in, out], the order they are used in.
    """

    shapes: dict[str, Shape]
    reordered: tuple[str, ...]

    @classmethod
    def of(cls, skeleton: Skeleton, graph: Graph, reorder_kernels: bool) -> Self:
        names = graph.kernels if reorder_kernels else []
        return cls(skeleton.shapes, tuple(name for name in names if name not in skeleton.buffers))

    def params(self, weights: Mapping[str, np.ndarray]) -> dict[str, Array]:
        """From weights as PyTorch holds them."""
        return {
            self._key(name): jnp.asarray(self._stored(name, weight))
            for name, weight in weights.items()
        }

    def weights(self, params: Params) -> dict[str, Array]:
        """The inverse of `params`. XLA cancels it against a convolution's own reordering."""
        return {name: self._weight(params, name) for name in self.shapes}

    def _key(self, name: str) -> str:
        return name + _SUFFIX if name in self.reordered else name

    def _stored(self, name: str, weight: np.ndarray) -> np.ndarray:
        if name not in self.reordered:
            return weight
        return np.moveaxis(weight, _OUT_AND_IN_FIRST, _OUT_AND_IN_LAST)

    def _weight(self, params: Params, name: str) -> Array:
        key, shape = self._key(name), self.shapes[name]
        if name in self.reordered:
            num_out, num_in, *window = shape
            shape = (*window, num_in, num_out)
        found = params.get(key) if isinstance(params, Mapping) else None
        if found is None or getattr(found, "shape", None) != shape:
            raise ModelError(
                f"params has no array {key!r} of shape {shape}. Pass the dict that from_torch "
                "returned with this network."
            )
        if name not in self.reordered:
            return found
        return jnp.moveaxis(found, _OUT_AND_IN_LAST, _OUT_AND_IN_FIRST)
