"""Turns an adapter into a `Network`: capture, and replay."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from mcbn_jax._base.types import Inputs, Outputs, Params
from mcbn_jax._checks.inputs import as_rows
from mcbn_jax._checks.stats import as_stats, check_layers
from mcbn_jax.adapters._base import Adapter
from mcbn_jax.adapters._hooks import Tracing
from mcbn_jax.adapters._plan import Plan, plan_for
from mcbn_jax.adapters._slots import Slots, key_for
from mcbn_jax.network import LayerStats, Network, Stats


def _on_device(rows: Inputs, name: str) -> Inputs:
    return jax.tree.map(jnp.asarray, as_rows(rows, name)[0])


def capture(adapter: Adapter, params: Params, batch: Inputs) -> tuple[Outputs, Stats]:
    """The framework's own batch-mode outputs with dropout off, and the statistics they used."""
    batch = _on_device(batch, "batch")
    plan = plan_for(adapter, params, batch)
    slots = {
        path: Slots.empty(call.shape, call.dtype, plan.num_calls[path])
        for path, call in plan.stochastic.items()
    }
    outputs, slots = adapter.run(params, batch, Tracing("capture", jax.random.key(0)), slots)
    return outputs, {
        key_for(path, i): LayerStats(slots[path].mean[..., i], slots[path].var[..., i])
        for path, count in plan.num_calls.items()
        for i in range(count)
    }


def _check_stats(stats: Stats, plan: Plan) -> None:
    wanted = {
        key_for(path, i): call.shape
        for path, call in plan.stochastic.items()
        for i in range(plan.num_calls[path])
    }
    check_layers({key: layer.mean.shape for key, layer in stats.items()}, wanted)


@dataclass(frozen=True)
class Capture:
    """`Network.batch_stats`. A class, since a closure or a bound method compares by identity."""

    adapter: Adapter

    def __call__(self, params: Params, batch: Inputs) -> Stats:
        return capture(self.adapter, params, batch)[1]

    def __repr__(self) -> str:
        return f"<{type(self.adapter).__name__} capture>"


@dataclass(frozen=True)
class Replay:
    """`Network.apply`."""

    adapter: Adapter

    def __call__(self, params: Params, stats: Stats, x: Inputs) -> Outputs:
        x = _on_device(x, "x")
        plan = plan_for(self.adapter, params, x)
        stats = as_stats(stats)
        _check_stats(stats, plan)
        slots = {
            path: Slots.holding(
                [stats[key_for(path, i)] for i in range(plan.num_calls[path])], call.dtype
            )
            for path, call in plan.stochastic.items()
        }
        return self.adapter.run(params, x, Tracing("replay", jax.random.key(0)), slots).outputs

    def __repr__(self) -> str:
        return f"<{type(self.adapter).__name__} replay>"


def network_of(adapter: Adapter) -> Network:
    return Network(Capture(adapter), Replay(adapter))
