"""Equinox: a wrapper in the place of each `eqx.nn.BatchNorm`, with slots in the `State`."""

import copy
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax._base.types import Inputs, Outputs, Params
from mcbn_jax._checks.errors import ModelError, no_batch_norm
from mcbn_jax.adapters import _flags
from mcbn_jax.adapters._base import Adapter, Layers, Ran
from mcbn_jax.adapters._hooks import LayerCall, Tracing, arguments, bound_axes, stats_dtype
from mcbn_jax.adapters._plan import refusal
from mcbn_jax.adapters._slots import Slots
from mcbn_jax.network import LayerStats

_ROWS = "mcbn_rows"


def _is_norm(node: object) -> bool:
    return isinstance(node, eqx.nn.BatchNorm)


def _path(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _norms(model: Any) -> dict[str, Any]:
    nodes = jax.tree.leaves_with_path(model, is_leaf=_is_norm)
    return {_path(keys): node for keys, node in nodes if _is_norm(node)}


def _state_of(values: dict[Any, Any]) -> Any:
    """`State.set` can neither add an entry nor change a dtype, so states are built whole."""
    return eqx.nn.State.tree_unflatten(tuple(values), tuple(values.values()))


class Equinox(Adapter):
    def __init__(self, model: Any, state: Any, layers: Layers) -> None:
        if not isinstance(model, eqx.Module):
            raise TypeError(f"model must be an equinox.Module, but got {type(model).__name__}.")
        if not _norms(model):
            raise no_batch_norm()
        if not isinstance(state, eqx.nn.State):
            raise TypeError(
                f"state must be the model's eqx.nn.State, but got {type(state).__name__}. Build "
                "the model with eqx.nn.make_with_state, and pass the state from training."
            )
        self.static = eqx.filter(model, eqx.is_array, inverse=True)
        super().__init__(jax.tree.flatten(self.static), layers)
        for path, layer in self._live(model).items():
            if layer.mode == "ema" and self.selects(path):
                raise refusal(
                    path,
                    "has mode='ema', which trains on running statistics, so MCBN does not apply",
                    "Train it with mode='batch'",
                )
            if type(layer).__call__ is not eqx.nn.BatchNorm.__call__ and self.selects(path):
                raise refusal(
                    path, "overrides BatchNorm.__call__", "Hold a plain BatchNorm inside it"
                )

    @staticmethod
    def _live(model: Any) -> dict[str, Any]:
        """`inference_mode` erases which layers were frozen: where none is live, all are."""
        norms = _norms(model)
        return {path: layer for path, layer in norms.items() if not layer.inference} or norms

    def run(self, params: Params, x: Inputs, tracing: Tracing, slots: dict[str, Slots]) -> Ran:
        if not (isinstance(params, tuple) and isinstance(params[-1], eqx.nn.State)):
            raise ModelError(
                "params has no state (batch_stats). Pass what `from_equinox` returned: the pair "
                "(eqx.filter(model, eqx.is_array), state)."
            )
        model = eqx.combine(params[0], self.static)
        live = self._live(model)
        values = dict(zip(*reversed(params[1].tree_flatten()), strict=True))
        indices = {}

        def wrap(keys: Any, layer: Any) -> Any:
            if not _is_norm(layer):
                return layer
            path, index = _path(keys), None
            if path in slots:
                index = indices[path] = eqx.nn.delete_init_state(eqx.nn.StateIndex(None))
                values[index.marker] = slots[path]
            stored = values[(layer.batch_state_index or layer.ema_state_index).marker]
            return _Wrapper(layer, index, tracing, path, path in live, stored[0].shape)

        model = eqx.nn.inference_mode(model, not tracing.training)
        model = jax.tree.map_with_path(wrap, model, is_leaf=_is_norm)
        kwargs: dict[str, Any] = _flags.call_flags(model.__call__, tracing.training)
        if "key" in _flags.parameters(model.__call__):
            kwargs["key"] = tracing.key

        def one_row(row: Inputs) -> tuple[Outputs, dict[str, Slots]]:
            outputs, state = model(*arguments(row), _state_of(values), **kwargs)
            return outputs, {path: state.get(index) for path, index in indices.items()}

        return Ran(*jax.vmap(one_row, out_axes=(0, None), axis_name=_ROWS)(x))


class _Wrapper(eqx.nn.StatefulLayer):
    layer: Any
    index: Any
    tracing: Tracing = eqx.field(static=True)
    path: str = eqx.field(static=True)
    live: bool = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)

    def __call__(
        self,
        x: Array,
        state: eqx.nn.State,
        *,
        key: Array | None = None,
        inference: bool | None = None,
    ) -> tuple[Array, eqx.nn.State]:
        live = self.live if inference is None else not inference
        self.tracing.note(
            self.path, LayerCall(live, False, self.shape, stats_dtype(x.dtype), False)
        )
        if self.index is None:
            return self.layer(x, state, inference=True)
        slots = state.get(self.index)
        layer = copy.copy(self.layer)
        object.__setattr__(layer, "momentum", 0.0)
        object.__setattr__(layer, "axis_name", (_ROWS, *bound_axes(layer.axis_name)))

        def run(stats: Iterable[Array], inference: bool) -> tuple[Array, LayerStats]:
            # A counter of 0 turns off debiasing. Equinox's statistics have the input's dtype.
            stats = tuple(part.astype(jnp.result_type(x, float)) for part in stats)
            own = {layer.batch_counter.marker: jnp.array(0), layer.batch_state_index.marker: stats}
            y, after = layer(x, _state_of(own), inference=inference)
            return y, LayerStats(*after.get(layer.batch_state_index))

        y, slots = self.tracing.normalize(
            slots,
            capture=lambda: run([jnp.zeros(slots.calls.shape)] * 2, False),
            replay=lambda stats: run(stats, True)[0],
        )
        return y, state.set(self.index, slots)
