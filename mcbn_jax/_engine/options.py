"""`mesh`, `memory_budget` and `tile`: they say how to run, and never what to compute."""

from typing import NamedTuple

from jax.sharding import Mesh

from mcbn_jax._checks.settings import as_count
from mcbn_jax._engine import devices
from mcbn_jax._engine.tiling import Tile, budget_for


class Options(NamedTuple):
    """`mesh`, `memory_budget` and `tile`, as `predict` documents them. It is a static argument."""

    mesh: Mesh | None
    memory_budget: int | None
    tile: Tile | None

    @property
    def platform(self) -> str:
        return devices.platform_of(self.mesh)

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
    devices.check_mesh(mesh)
    if memory_budget is not None:
        memory_budget = as_count(memory_budget, "memory_budget", why="It is in bytes.")
    if tile is None:
        return Options(mesh, memory_budget, None)
    if not isinstance(tile, tuple | list) or len(tile) != 2:
        raise TypeError(f"tile must be a pair (draws, rows), but got {tile!r}.")
    return Options(mesh, memory_budget, Tile(as_count(tile[0], "tile"), as_count(tile[1], "tile")))
