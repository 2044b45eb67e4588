"""The order in which a pass meets its layers. A pytree forgets it, since dicts are sorted."""

import jax

from mcbn_jax._base import jax_internals
from mcbn_jax._base.pytrees import take_rows
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._engine.probe import probe
from mcbn_jax._engine.staging.flatten import Program, Value, Varies
from mcbn_jax.network import Network, Stats


def layer_order(net: Network, params: Params, stats: Stats, x: Inputs) -> tuple[str, ...]:
    """The keys of `stats`, by when their values first meet the rows. It computes nothing."""
    found: list[str] = []

    def trace(params: Params, stats: Stats, x: Inputs) -> None:
        paths = [keys[0].key for keys, _ in jax.tree.leaves_with_path(stats)]
        found.extend(_first_uses(probe(net, params, stats, x), paths))

    jax_internals.trace(trace, params, stats, take_rows(x, slice(1)))
    return tuple(dict.fromkeys([*found, *stats]))


def _first_uses(program: Program, paths: list[str]) -> list[str]:
    sources: dict[Value, list[str]] = {
        value: [path] for value, path in zip(program.stats, paths, strict=True)
    }
    met = []
    for step in program.steps:
        read = list(dict.fromkeys(path for value in step.inputs for path in sources.get(value, [])))
        if any(Varies.BY_ROW in value.varies for value in step.inputs):
            met += read
        else:
            sources |= dict.fromkeys(step.outputs, read)
    return met
