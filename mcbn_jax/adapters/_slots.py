"""Where a stochastic layer's statistics sit during one pass of the model.

Slots travel in the framework's own state, beside the running statistics. So `scan`, `remat` and
`vmap` lift them as they lift those, and no tracer has to escape a transformation.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float, Int

from mcbn_jax.network import LayerStats


def key_for(path: str, call: int) -> str:
    return f"{path}#{call}" if call else path


class Slots(NamedTuple):
    """A mean and a variance for each of a layer's K calls, and the number of calls so far."""

    mean: Float[Array, "*features K"]
    var: Float[Array, "*features K"]
    calls: Int[Array, "*features"]

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: DTypeLike, num_calls: int) -> Self:
        zeros = jnp.zeros((*shape, num_calls), dtype)
        return cls(zeros, zeros, jnp.zeros(shape, jnp.int32))

    @classmethod
    def holding(cls, calls: list[LayerStats], dtype: DTypeLike) -> Self:
        mean, var = (jnp.stack(part, axis=-1, dtype=dtype) for part in zip(*calls, strict=True))
        return cls(mean, var, jnp.zeros(mean.shape[:-1], jnp.int32))

    def read(self) -> LayerStats:
        """The statistics for the present call."""
        if self.mean.shape[-1] == 1:
            return LayerStats(self.mean[..., 0], self.var[..., 0])
        call = self.calls.reshape(-1)[0]
        return LayerStats(self.mean[..., call], self.var[..., call])

    def write(self, stats: LayerStats) -> Self:
        mean, var = (part.reshape(self.calls.shape).astype(self.mean.dtype) for part in stats)
        if self.mean.shape[-1] == 1:
            return self._replace(mean=mean[..., None], var=var[..., None])
        call = self.calls.reshape(-1)[0]
        return self._replace(
            mean=self.mean.at[..., call].set(mean), var=self.var.at[..., call].set(var)
        )

    def advance(self) -> Self:
        return self._replace(calls=self.calls + 1)
