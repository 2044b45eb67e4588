"""Normalization layers that no hook has seen: hand-written ones, and those across a bridge.

They show by what the two calls do with their state. A frozen layer's outputs depend on it in both.
A live layer reads it in training only to update it, and depends on it in inference alone.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import jax

from mcbn_jax._base.types import Shapes
from mcbn_jax._checks.errors import ModelError
from mcbn_jax.adapters._base import Adapter, StateEntry, refusal
from mcbn_jax.adapters._plan.calls import TracedCall


class Unhooked(NamedTuple):
    """The layers that MCBN leaves on their running statistics.

    Attributes:
        frozen: All of them.
        live_in_training: Those that `layers=` leaves out, and that training does not freeze.
    """

    frozen: tuple[str, ...]
    live_in_training: tuple[str, ...]


class _Use(NamedTuple):
    """What a call does with each leaf of `params`."""

    is_read: list[bool]
    is_behind_outputs: list[bool]

    @classmethod
    def of(cls, call: TracedCall) -> Self:
        return cls(call.body.inputs_read()[1:], call.inputs_behind_outputs()[1:])  # Past the key.

    def reads(self, leaves: list[int]) -> bool:
        return any(self.is_read[i] for i in leaves)

    def depends_on(self, leaves: list[int]) -> bool:
        return any(self.is_behind_outputs[i] for i in leaves)


def find_unhooked(
    adapter: Adapter, params: Shapes, training: TracedCall, inference: TracedCall
) -> Unhooked:
    """Refuses any that would have to be stochastic."""
    layers = _state_by_layer(adapter, params, hooked=[*training.seen, *inference.seen])
    if not layers:
        return Unhooked((), ())
    in_training, in_inference = _Use.of(training), _Use.of(inference)
    frozen = []
    live = []
    for path, entries in layers.items():
        leaves = jax.tree.leaves([entry.value for entry in entries])
        has_the_names = names_a_mean_and_a_variance(entry.name for entry in entries)
        signs = [has_the_names, in_training.reads(leaves), in_inference.depends_on(leaves)]
        is_live = sum(signs) >= 2 and not in_training.depends_on(leaves)
        if is_live and adapter.selects(path):
            raise refusal(
                path,
                "trains on batch statistics, but cannot be hooked: it is hand-written, of another "
                "framework, or not held by the model that calls it",
                "Wrap the model with `from_functions`",
            )
        if is_live and in_inference.reads(leaves) and not in_inference.depends_on(leaves):
            raise ModelError(
                f"Layer {path!r} cannot be hooked, and uses batch statistics in the inference call "
                "too, so the rows of a query would affect one another. Have the model put it on "
                "its running statistics there."
            )
        if (is_live or has_the_names) and in_inference.depends_on(leaves):
            frozen.append(path)
            if is_live:
                live.append(path)
    return Unhooked(tuple(frozen), tuple(live))


def names_a_mean_and_a_variance(names: Iterable[str]) -> bool:
    joined = " ".join(names)
    return "mean" in joined and "var" in joined


def _state_by_layer(
    adapter: Adapter, params: Shapes, hooked: list[str]
) -> dict[str, list[StateEntry]]:
    """The state of all other layers, with each array replaced by its position in `params`."""
    leaves, structure = jax.tree.flatten(params)
    layers: dict[str, list[StateEntry]] = {}
    for entry in adapter.state(jax.tree.unflatten(structure, range(len(leaves)))):
        if entry.path not in hooked:
            layers.setdefault(entry.path, []).append(entry)
    return layers
