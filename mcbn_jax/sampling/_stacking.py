"""Stacking a loader's batches, one for each device, on the host or the device where they are."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete, unsharded
from mcbn_jax._base.types import AnyArray, Inputs, Params, PyTree
from mcbn_jax._engine.devices import placed
from mcbn_jax._engine.options import Options


class Stacker(NamedTuple):
    """Stacks batches for `stats_of_batches`.

    Attributes:
        options: Those of the call.
        devices: Those that hold the weights, or the first device if none does.
    """

    options: Options
    devices: set[jax.Device]

    @classmethod
    def beside(cls, params: Params, options: Options) -> Self:
        arrays = [leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array)]
        devices = {device for leaf in arrays if is_concrete(leaf) for device in leaf.devices()}
        return cls(options, devices or {jax.local_devices()[0]})

    def stacked(self, group: list[Inputs]) -> PyTree:
        """A batch for each device, on a new leading axis. The last is repeated if they are few."""
        padded = group + group[-1:] * (self.options.num_devices - len(group))
        return jax.tree.map(lambda *leaves: self._stack(leaves), *padded)

    def _stack(self, arrays: tuple[AnyArray, ...]) -> AnyArray:
        if not is_concrete(arrays):
            return jnp.stack(arrays)
        if all(map(self._can_stay, arrays)):
            return _stack_on_device(placed(arrays, self.options.mesh))
        return np.stack(arrays)

    def _can_stay(self, array: AnyArray) -> bool:
        """Without a mesh, `jit` would refuse an array that is tied to devices other than these."""
        if not isinstance(array, jax.Array):
            return False
        has_mesh = self.options.mesh is not None
        return has_mesh or not array.committed or array.devices() == self.devices


@jit()
def _stack_on_device(arrays: tuple[AnyArray, ...]) -> jax.Array:
    return jnp.stack(unsharded(arrays))
