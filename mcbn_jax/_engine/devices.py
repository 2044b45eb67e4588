"""Spreading a leading axis over every device of a mesh, whatever its axes and their types."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mcbn_jax._base.pytrees import length

spread_axes: ContextVar[tuple[Any, ...]] = ContextVar("mcbn_spread_axes", default=())
"""The axes that `spread` has bound. A layer that synchronized over one would mix the draws."""


def check_mesh(mesh: Any) -> None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, but got {type(mesh).__name__}. For all devices "
            "pass jax.make_mesh((jax.device_count(),), ('devices',))."
        )


def platform_of(mesh: Mesh | None) -> str:
    return jax.default_backend() if mesh is None else str(mesh.devices.flat[0].platform)


def placed(tree: Any, mesh: Mesh | None) -> Any:
    """Copies to the mesh any array that is tied to other devices, which `jit` would refuse."""
    if mesh is None:
        return tree

    def place(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "committed", False):
            return leaf
        if getattr(leaf.sharding, "mesh", None) == mesh:
            return leaf
        return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(place, tree)


def unsharded(tree: Any) -> Any:
    """Drops shardings over Explicit axes from the arrays' types, since tiles cut across them."""

    def replicate(leaf: Any) -> Any:
        sharding = jax.typeof(leaf).sharding
        if not any(sharding.spec):
            return leaf
        return jax.sharding.reshard(leaf, NamedSharding(sharding.mesh, PartitionSpec()))

    return jax.tree.map(replicate, tree)


def spread(function: Callable[[Any, Any, Any], Any], mesh: Mesh, split: Any, shared: Any) -> Any:
    """Stacks `function(part, valid, shared)` of each device's part of `split`, on every device.

    The last entry is repeated to fill the parts evenly, and `valid` is False for the repeats.
    """
    total = length(split)
    padding = -total % mesh.size
    valid = jnp.arange(total + padding) < total if padding else None
    split = jax.tree.map(
        lambda leaf: jnp.pad(leaf, [(0, padding)] + [(0, 0)] * (leaf.ndim - 1), "edge"), split
    )
    parts = (split, valid)
    if mesh.explicit_axes:
        parts = jax.sharding.reshard(parts, NamedSharding(mesh, PartitionSpec(mesh.explicit_axes)))

    def on_device(parts: Any, shared: Any) -> Any:
        token = spread_axes.set(mesh.axis_names)
        try:
            return jax.lax.all_gather(function(parts[0], parts[1], shared), axes)
        finally:
            spread_axes.reset(token)

    axes = (*mesh.explicit_axes, *mesh.auto_axes)
    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(PartitionSpec(axes), PartitionSpec()),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(parts, shared)


def spread_map(
    function: Callable[[Any, Any], Any],
    mesh: Mesh | None,
    split: Any,
    shared: Any,
    out_axis: int = 0,
) -> Any:
    """`function(split, shared)`, for a function that maps the leading axis to `out_axis`."""
    if mesh is None:
        return function(split, shared)

    def joined(parts: Any) -> Any:
        parts = jnp.moveaxis(parts, 0, out_axis)
        whole = jax.lax.collapse(parts, out_axis, out_axis + 2)
        return jax.lax.slice_in_dim(whole, 0, length(split), axis=out_axis)

    return jax.tree.map(
        joined, spread(lambda part, _, shared: function(part, shared), mesh, split, shared)
    )
