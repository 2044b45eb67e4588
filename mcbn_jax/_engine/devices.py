"""Where and how passes run: the options, and spreading a leading axis over any mesh."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from mcbn_jax._base.jax_internals import is_tracer
from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._checks.settings import as_count
from mcbn_jax._engine.tiling import Tile, budget_for
from mcbn_jax._math.moments import Valid

_Tree = TypeVar("_Tree")
_Split = TypeVar("_Split")
_Whole = TypeVar("_Whole")

apart_axes: ContextVar[tuple[Hashable, ...]] = ContextVar("mcbn_apart_axes", default=())
"""The named axes over which no layer may synchronize, since that would mix draws or rows."""


@contextmanager
def unsynchronized(axes: tuple[Hashable, ...]) -> Iterator[None]:
    token = apart_axes.set(axes)
    try:
        yield
    finally:
        apart_axes.reset(token)


def check_mesh(mesh: object) -> None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, but got {type(mesh).__name__}. For all devices "
            "pass jax.make_mesh((jax.device_count(),), ('devices',))."
        )


def platform_of(mesh: Mesh | None) -> str:
    return jax.default_backend() if mesh is None else str(mesh.devices.flat[0].platform)


def placed(tree: _Tree, mesh: Mesh | None) -> _Tree:
    """Copies to the mesh any array that is tied to other devices, which `jit` would refuse."""
    if mesh is None:
        return tree

    def place(leaf: Array) -> Array:
        if is_tracer(leaf) or not getattr(leaf, "committed", False):
            return leaf
        if getattr(leaf.sharding, "mesh", None) == mesh:
            return leaf
        return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec()))

    return jax.tree.map(place, tree)


def padding(total: int, mesh: Mesh) -> int:
    """How many entries must be added to give every device equally many."""
    return -total % mesh.size


def spread(
    function: Callable[[_Split, Valid, _Whole], _Tree], mesh: Mesh, split: _Split, whole: _Whole
) -> _Tree:
    """Stacks `function(part, valid, whole)` of each device's part of `split`, on every device.

    The last entry is repeated to fill the parts evenly, and `valid` is False for the repeats.
    """
    total = length(split)
    added = padding(total, mesh)
    valid = jnp.arange(total + added) < total if added else None
    split = jax.tree.map(
        lambda leaf: jnp.pad(leaf, [(0, added)] + [(0, 0)] * (leaf.ndim - 1), "edge"), split
    )
    if mesh.explicit_axes:
        sharding = NamedSharding(mesh, PartitionSpec(mesh.explicit_axes))
        split, valid = jax.sharding.reshard((split, valid), sharding)
    axes = (*mesh.explicit_axes, *mesh.auto_axes)

    def on_device(part: _Split, valid: Valid, whole: _Whole) -> _Tree:
        with unsynchronized(mesh.axis_names):
            return jax.lax.all_gather(function(part, valid, whole), axes)

    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(PartitionSpec(axes), PartitionSpec(axes), PartitionSpec()),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(split, valid, whole)


def join(stacked: _Tree, total: int, axis: int) -> _Tree:
    """Lays the devices' results from `spread` end to end along `axis`, without the repeats."""

    def join_one(parts: Array) -> Array:
        padded = jax.lax.collapse(jnp.moveaxis(parts, 0, axis), axis, axis + 2)
        return jax.lax.slice_in_dim(padded, 0, total, axis=axis)

    return jax.tree.map(join_one, stacked)


def spread_map(
    function: Callable[[_Split, _Whole], _Tree],
    mesh: Mesh | None,
    split: _Split,
    whole: _Whole,
    out_axis: int = 0,
) -> _Tree:
    """`function(split, whole)`, for a function that maps the leading axis to `out_axis`."""
    if mesh is None:
        return function(split, whole)
    stacked = spread(lambda part, _, whole: function(part, whole), mesh, split, whole)
    return join(stacked, length(split), out_axis)


def deal_map(
    function: Callable[[_Split, _Whole], _Tree],
    mesh: Mesh,
    split: _Split,
    whole: _Whole,
    out_axis: int,
) -> _Tree:
    """Like `spread_map`, but of D devices the first gets the entries 0, D, 2D and so on."""
    total = length(split)
    hands = np.arange(total + padding(total, mesh)).reshape(-1, mesh.size).T
    dealt = take_rows(split, np.minimum(hands.ravel(), total - 1))
    stacked = spread(lambda part, _, whole: function(part, whole), mesh, dealt, whole)
    by_round = jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, out_axis + 1), stacked)
    return join(by_round, total, out_axis)


class Options(NamedTuple):
    """`mesh`, `memory_budget` and `tile`, as `predict` documents them. It is a static argument."""

    mesh: Mesh | None
    memory_budget: int | None
    tile: Tile | None

    @property
    def platform(self) -> str:
        return platform_of(self.mesh)

    @property
    def budget(self) -> int:
        """Bytes of temporary memory on each device."""
        return budget_for(self.memory_budget, self.platform)

    @property
    def num_devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size


def as_options(
    mesh: Mesh | None, memory_budget: int | None, tile: tuple[int, int] | None = None
) -> Options:
    check_mesh(mesh)
    if memory_budget is not None:
        memory_budget = as_count(memory_budget, "memory_budget", why="It is in bytes.")
    if tile is None:
        return Options(mesh, memory_budget, None)
    if not isinstance(tile, tuple | list) or len(tile) != 2:
        raise TypeError(f"tile must be a pair (draws, rows), but got {tile!r}.")
    return Options(mesh, memory_budget, Tile(as_count(tile[0], "tile"), as_count(tile[1], "tile")))
