"""The order in which a pass meets its layers. A pytree forgets it, since dicts are sorted."""

import jax

from mcbn_jax._base import jax_internals
from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._engine.diagnose import probe
from mcbn_jax._engine.staging import Program, Value, Varies
from mcbn_jax.network import Network, Stats


def layer_order(net: Network, params: Params, stats: Stats, x: Inputs) -> dict[str, int]:
    """The keys of `stats`, by when their values first meet the rows. It computes nothing.

    With each comes the number of values that one row has there, or 0 if they never meet.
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
