"""Turns an adapter into the functions of a `Network`."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp

from mcbn_jax._base import jax_internals
from mcbn_jax._base.identity import Identity, Signature, Watched, by_value
from mcbn_jax._base.types import Inputs, Outputs, Params
from mcbn_jax._checks.stats import as_stats, check_layers
from mcbn_jax._data.rows import as_rows
from mcbn_jax._engine.devices import unsynchronized
from mcbn_jax.adapters._adapter import Adapter, Ran, Slots, Tracing, refusal
from mcbn_jax.adapters._plan import Plan, make_plan, still_holds
from mcbn_jax.network import LayerStats, Network, Stats


class Planner(Identity[Adapter, Plan]):
    """An adapter, and the plans that have been made for it."""

    def plan(self, params: Params, batch: Inputs, num_rows: int | None = None) -> Plan:
        """The plan for a batch of this very size, since how a model splits one may depend on it."""
        plans, signature = self.traces(), Signature.of(params, batch, num_rows=num_rows)
        if signature not in plans.found:
            plans.found[signature] = make_plan(self.source, signature)
            plans.first.setdefault(Signature.of(params, batch, num_rows=0), signature)
        return plans.found[signature]

    def any_plan(self, params: Params, x: Inputs) -> Plan:
        """A plan for any number of rows like those of `x`."""
        plans = self.traces()
        first = plans.first.get(Signature.of(params, x, num_rows=0))
        # With no batch at hand, it is made for the fewest rows that have a variance.
        return plans.found[first] if first else self.plan(params, x, num_rows=2)

    def _look(self) -> Hashable:
        return self.source.key, by_value(self.source.built_from)

    def _gives(self, finding: Plan, signature: Signature) -> bool:
        return still_holds(finding, self.source, signature)


@dataclass(frozen=True, repr=False)
class _NetworkFunction(Watched):
    """One of a network's functions. Each runs the model's inference call."""

    planner: Planner

    def __repr__(self) -> str:
        return f"<{type(self.planner.source).__name__} {type(self).__name__.lower()}>"

    def _written(
        self, mode: Literal["capture", "running"], plan: Plan, params: Params, x: Inputs
    ) -> Stats:
        """What the stochastic layers write into empty slots."""
        slots = {
            path: Slots.empty(call.shape, call.dtype, plan.num_calls[path])
            for path, call in plan.stochastic.items()
        }
        ran = self.planner.source.run(params, x, Tracing(mode, jax.random.key(0)), slots)
        return _stats_in(ran.slots, plan)

    def _under(
        self, mode: Literal["replay", "describe"], params: Params, stats: Stats, x: Inputs
    ) -> Ran:
        """The call with `stats` in the slots."""
        plan = self.planner.any_plan(params, x)
        wanted = {
            key: call.shape
            for path, call in plan.stochastic.items()
            for key in plan.stats_keys(path)
        }
        stats = self.planner.source.under_own_keys(as_stats(stats), list(wanted))
        check_layers({key: layer.mean.shape for key, layer in stats.items()}, wanted)
        slots = {
            path: Slots.holding([stats[key] for key in plan.stats_keys(path)], call.dtype)
            for path, call in plan.stochastic.items()
        }
        tracing = Tracing(mode, jax.random.key(0))
        ran = self.planner.source.run(params, x, tracing, slots)
        if sum(map(len, tracing.seen.values())) != plan.num_reports:
            _check_calls(plan, self.planner.plan(params, x))
        return ran


class Capture(_NetworkFunction):
    """`Network.batch_stats`: the stochastic layers use the batch's statistics, and return them."""

    def __call__(self, params: Params, batch: Inputs) -> Stats:
        batch = _on_device(batch, "batch")
        return self._written("capture", self.planner.plan(params, batch), params, batch)


class Running(_NetworkFunction):
    """`Network.running_stats`: the stochastic layers return their running statistics."""

    def __call__(self, params: Params, x: Inputs) -> Stats:
        x = _on_device(x, "x")
        return self._written("running", self.planner.any_plan(params, x), params, x)


class Replay(_NetworkFunction):
    """`Network.apply`: the stochastic layers use given statistics in place of the running ones."""

    checks_its_stats: ClassVar[bool] = True  # So the engine need not trace `batch_stats` for that.

    def __call__(self, params: Params, stats: Stats, x: Inputs) -> Outputs:
        return self._under("replay", params, stats, _on_device(x, "x")).outputs


class Describe(_NetworkFunction):
    """`Network.row_stats`: `Replay` of each row as a batch of its own, with its statistics."""

    def __call__(self, params: Params, stats: Stats, x: Inputs) -> Stats:
        return self.with_outputs(params, stats, x)[1]

    @property
    def replay(self) -> Replay:
        return Replay(self.planner)

    def with_outputs(self, params: Params, stats: Stats, x: Inputs) -> tuple[Outputs, Stats]:
        """The outputs of `replay` too, from the same pass."""
        x = _on_device(x, "x")
        shapes = jax.eval_shape(self.replay, params, stats, x)

        def of_one(row: Inputs) -> tuple[Outputs, Stats]:
            ran = self._under("describe", params, stats, jax.tree.map(lambda leaf: leaf[None], row))
            return ran.outputs, _stats_in(ran.slots, self.planner.any_plan(params, x))

        with unsynchronized(jax_internals.bound_axis_names()):
            outputs, own = jax.vmap(of_one)(x)
        return jax.tree.map(lambda leaf, like: leaf.reshape(like.shape), outputs, shapes), own


def network_of(adapter: Adapter, *, has_running_stats: bool = True) -> Network:
    planner = Planner(adapter)
    running_stats = Running(planner) if has_running_stats else None
    return Network(Capture(planner), Replay(planner), running_stats, Describe(planner))


def _stats_in(slots: dict[str, Slots], plan: Plan) -> Stats:
    return {
        key: LayerStats(slots[path].mean[..., i], slots[path].var[..., i])
        for path in plan.stochastic
        for i, key in enumerate(plan.stats_keys(path))
    }


def _on_device(rows: Inputs, name: str) -> Inputs:
    return jax.tree.map(jnp.asarray, as_rows(rows, name)[0])


def _check_calls(plan: Plan, for_these_rows: Plan) -> None:
    for path in plan.num_calls | for_these_rows.num_calls:
        if plan.num_calls.get(path) != for_these_rows.num_calls.get(path):
            raise refusal(
                path,
                "is called a number of times that depends on the number of rows",
                "Call it on all rows at once",
            )
