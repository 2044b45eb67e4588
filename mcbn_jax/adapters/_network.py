"""Turns an adapter into the functions of a `Network`."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from mcbn_jax._base.identity import Identity, Signature, Watched
from mcbn_jax._base.types import Inputs, Outputs, Params
from mcbn_jax._checks.stats import as_stats, check_layers
from mcbn_jax._data.rows import as_rows
from mcbn_jax.adapters._adapter import Adapter, Slots, Tracing, key_for, refusal
from mcbn_jax.adapters._plan import Plan, make_plan, still_holds
from mcbn_jax.network import LayerStats, Network, Stats

# With no batch at hand, a plan is made for this many rows: the fewest that have a variance.
_FEWEST_ROWS = 2


class Planner(Identity[Adapter]):
    """An adapter, and the plans that have been made for it."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self._plans: dict[Signature, Plan] = {}
        # From a signature without its number of rows, to the first with one that was planned for.
        self._first: dict[Signature, Signature] = {}

    def plan(self, params: Params, batch: Inputs, num_rows: int | None = None) -> Plan:
        """The plan for a batch of this very size, since how a model splits one may depend on it."""
        signature = Signature.of(params, batch, num_rows=num_rows)
        if signature not in self._plans:
            self._plans[signature] = make_plan(self.source, signature)
            self._first.setdefault(Signature.of(params, batch, num_rows=0), signature)
        return self._plans[signature]

    def any_plan(self, params: Params, x: Inputs) -> Plan:
        """A plan for any number of rows like those of `x`."""
        first = self._first.get(Signature.of(params, x, num_rows=0))
        return self._plans[first] if first else self.plan(params, x, _FEWEST_ROWS)

    @staticmethod
    def _key(source: Adapter) -> Hashable:
        return source.key

    def _gives_the_same_programs(self, source: Adapter) -> bool:
        signatures = list(self._first.values())
        return all(still_holds(self._plans[each], source, each) for each in signatures)


@dataclass(frozen=True)
class Capture(Watched):
    """`Network.batch_stats`: the inference call, with the stochastic layers in batch mode."""

    model: Planner

    def __call__(self, params: Params, batch: Inputs) -> Stats:
        batch = _on_device(batch, "batch")
        tracing = Tracing("capture", jax.random.key(0))
        return _written(self.model, self.model.plan(params, batch), params, batch, tracing)

    def __repr__(self) -> str:
        return f"<{type(self.model.source).__name__} capture>"


@dataclass(frozen=True)
class Replay(Watched):
    """`Network.apply`: the inference call, with given statistics in place of the running ones."""

    model: Planner
    checks_its_stats: ClassVar[bool] = True  # So the engine need not trace `batch_stats` for that.

    def __call__(self, params: Params, stats: Stats, x: Inputs) -> Outputs:
        x = _on_device(x, "x")
        stats = as_stats(stats)
        plan = self.model.any_plan(params, x)
        _check_stats(stats, plan)
        slots = {
            path: Slots.holding(
                [stats[key_for(path, i)] for i in range(plan.num_calls[path])], call.dtype
            )
            for path, call in plan.stochastic.items()
        }
        tracing = Tracing("replay", jax.random.key(0))
        outputs = self.model.source.run(params, x, tracing, slots).outputs
        if sum(map(len, tracing.seen.values())) != plan.num_reports:
            _check_calls(plan, self.model.plan(params, x))
        return outputs

    def __repr__(self) -> str:
        return f"<{type(self.model.source).__name__} replay>"


@dataclass(frozen=True)
class Running(Watched):
    """`Network.running_stats`: the inference call, with the layers saying what they use."""

    model: Planner

    def __call__(self, params: Params, x: Inputs) -> Stats:
        x = _on_device(x, "x")
        tracing = Tracing("running", jax.random.key(0))
        return _written(self.model, self.model.any_plan(params, x), params, x, tracing)

    def __repr__(self) -> str:
        return f"<{type(self.model.source).__name__} running statistics>"


def network_of(adapter: Adapter) -> Network:
    model = Planner.of(adapter)
    return Network(Capture(model), Replay(model), Running(model))


def _written(model: Planner, plan: Plan, params: Params, x: Inputs, tracing: Tracing) -> Stats:
    """What the stochastic layers write into empty slots."""
    slots = {
        path: Slots.empty(call.shape, call.dtype, plan.num_calls[path])
        for path, call in plan.stochastic.items()
    }
    slots = model.source.run(params, x, tracing, slots).slots
    return {
        key_for(path, i): LayerStats(slots[path].mean[..., i], slots[path].var[..., i])
        for path, count in plan.num_calls.items()
        for i in range(count)
    }


def _on_device(rows: Inputs, name: str) -> Inputs:
    return jax.tree.map(jnp.asarray, as_rows(rows, name)[0])


def _check_stats(stats: Stats, plan: Plan) -> None:
    wanted = {
        key_for(path, i): call.shape
        for path, call in plan.stochastic.items()
        for i in range(plan.num_calls[path])
    }
    check_layers({key: layer.mean.shape for key, layer in stats.items()}, wanted)


def _check_calls(plan: Plan, for_these_rows: Plan) -> None:
    for path in plan.num_calls | for_these_rows.num_calls:
        if plan.num_calls.get(path) != for_these_rows.num_calls.get(path):
            raise refusal(
                path,
                "is called a number of times that depends on the number of rows",
                "Call it on all rows at once",
            )
