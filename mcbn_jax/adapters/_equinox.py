"""Equinox: a hook class above `eqx.nn.BatchNorm`, on copies, with slots in the `State`."""

import inspect
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax._base.types import Inputs, Outputs, Params, PyTree
from mcbn_jax._checks.errors import ModelError, no_batch_norm
from mcbn_jax.adapters._adapter import (
    Adapter,
    LayerCall,
    Layers,
    LayerTag,
    Ran,
    Reach,
    Remedies,
    Slots,
    StateEntry,
    Tracing,
    altered,
    arguments,
    bound_axes,
    flags_for,
    refusal,
    stats_dtype,
    with_hook,
)
from mcbn_jax.network import LayerStats

_ROWS = "mcbn_rows"
_Keys: TypeAlias = tuple[Hashable, ...]


def _is_norm(node: object) -> bool:
    return isinstance(node, eqx.nn.BatchNorm)


def _is_index(node: object) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def _path(keys: _Keys) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _norms(model: Any) -> dict[str, Any]:
    nodes = jax.tree.leaves_with_path(model, is_leaf=_is_norm)
    return {_path(keys): node for keys, node in nodes if _is_norm(node)}


def _values(params: Params) -> dict[Hashable, PyTree]:
    """The entries of the state, by their markers."""
    if not (isinstance(params, tuple) and isinstance(params[-1], eqx.nn.State)):
        raise ModelError(
            "params has no state (batch_stats). Pass what `from_equinox` returned: the pair "
            "(eqx.filter(model, eqx.is_array), state)."
        )
    values, markers = params[1].tree_flatten()
    return dict(zip(markers, values, strict=True))


def _trains_on_averages(path: str) -> ModelError:
    return refusal(
        path,
        "has mode='ema', which trains on running statistics, so MCBN does not apply",
        "Train it with mode='batch'",
    )


def _state_of(values: dict[Hashable, PyTree]) -> eqx.nn.State:
    """Builds a state whole, since `State.set` can neither add an entry nor change a dtype."""
    return eqx.nn.State.tree_unflatten(tuple(values), tuple(values.values()))


class Equinox(Adapter):
    remedies = Remedies(
        dropout="Use eqx.nn.Dropout, or give the layer an `inference` field that turns it off",
        training="Have the model leave `inference` to the layers, or pass its own on to them",
        arguments="Wrap the model in a module that is called as model(x, state)",
    )

    def __init__(self, model: Any, state: Any, layers: Layers) -> None:
        if not isinstance(model, eqx.Module):
            raise TypeError(f"model must be an equinox.Module, but got {type(model).__name__}.")
        norms = _norms(model)
        if not norms:
            raise no_batch_norm()
        if not isinstance(state, eqx.nn.State):
            raise TypeError(
                f"state must be the model's eqx.nn.State, but got {type(state).__name__}. Build "
                "the model with eqx.nn.make_with_state, and pass the state from training."
            )
        self.static = eqx.filter(model, eqx.is_array, inverse=True)
        super().__init__(jax.tree.flatten(self.static), layers)
        # `inference_mode` erases which layers were frozen: where none is live, all are.
        live = {path: layer for path, layer in norms.items() if not layer.inference} or norms
        for path, layer in live.items():
            if layer.mode == "ema" and self.selects(path):
                raise _trains_on_averages(path)

    def state(self, params: Params) -> Iterator[StateEntry]:
        values = _values(params)
        indices = jax.tree.leaves_with_path(self.static, is_leaf=_is_index)
        for keys, index in indices:
            if _is_index(index) and index.marker in values:
                yield StateEntry(_path(keys[:-1]), _path(keys[-1:]), values[index.marker])

    def run(self, params: Params, x: Inputs, tracing: Tracing, slots: dict[str, Slots]) -> Ran:
        values = _values(params)
        indices = {path: eqx.nn.delete_init_state(eqx.nn.StateIndex(None)) for path in slots}
        values |= {index.marker: slots[path] for path, index in indices.items()}

        def hook(keys: _Keys, layer: Any) -> Any:
            if not _is_norm(layer):
                return layer
            path = _path(keys)
            mean, _ = values[(layer.batch_state_index or layer.ema_state_index).marker]
            hooked = with_hook(layer.__class__, _Hook)
            return altered(
                layer,
                hooked,
                mcbn_tag=LayerTag(tracing, path, mean.shape),
                mcbn_slots=indices.get(path),
                mcbn_has_outer_map=bool(bound_axes(layer.axis_name)),
            )

        model = eqx.combine(params[0], self.static)
        is_in_inference_mode = all(layer.inference for layer in _norms(model).values())
        if is_in_inference_mode or tracing.reach >= Reach.MODEL:
            model = eqx.nn.inference_mode(model, not tracing.training)
        model = jax.tree.map_with_path(hook, model, is_leaf=_is_norm)
        kwargs = flags_for(model.__call__, None, tracing.training, tracing.reach).arguments
        if "key" in inspect.signature(model.__call__).parameters:
            kwargs["key"] = tracing.key

        def one_row(row: Inputs) -> tuple[Outputs, dict[str, Slots]]:
            args = (*arguments(row), _state_of(values))
            with self.calling(model.__call__, args, kwargs):
                outputs, state = model(*args, **kwargs)
            return outputs, {path: state.get(index) for path, index in indices.items()}

        try:
            return Ran(*jax.vmap(one_row, out_axes=(0, None), axis_name=_ROWS)(x))
        except NameError as error:
            # JAX's error for an unbound axis has no `name`. Python's for a variable has one.
            if error.name is not None or isinstance(error, UnboundLocalError):
                raise
            raise ModelError(
                "A layer that is no eqx.nn.BatchNorm reduces over a named axis, as hand-written "
                "batch normalization does, and cannot be hooked. Use eqx.nn.BatchNorm, or wrap the "
                "model with `from_functions`."
            ) from error


class _Hook(eqx.nn.BatchNorm):
    mcbn_tag: LayerTag = eqx.field(static=True, kw_only=True)
    # Whether a map around the whole model binds one of the layer's axis names.
    mcbn_has_outer_map: bool = eqx.field(static=True, kw_only=True)
    mcbn_slots: eqx.nn.StateIndex | None = eqx.field(kw_only=True)

    def __call__(
        self,
        x: Array,
        state: eqx.nn.State,
        *,
        key: Array | None = None,
        inference: bool | None = None,
    ) -> tuple[Array, eqx.nn.State]:
        tracing, path = self.mcbn_tag.tracing, self.mcbn_tag.path
        frozen = self.inference if inference is None else inference
        report = LayerCall(not frozen, False, self.mcbn_tag.shape, stats_dtype(x.dtype), False)
        x = tracing.note(path, report, x)
        if tracing.stays_live(path, report):
            return eqx.nn.BatchNorm.__call__(self._over_rows(), x, state, inference=False)
        if self.mcbn_slots is None:
            return eqx.nn.BatchNorm.__call__(self, x, state, inference=True)
        slots = state.get(self.mcbn_slots)
        layer: Any = altered(self._over_rows(), momentum=0.0)

        def run(stats: Iterable[Array], inference: bool) -> tuple[Array, LayerStats]:
            # A counter of 0 turns off debiasing. Equinox's statistics have the input's dtype.
            stats = tuple(part.astype(jnp.result_type(x, float)) for part in stats)
            own = {layer.batch_counter.marker: jnp.array(0), layer.batch_state_index.marker: stats}
            y, after = eqx.nn.BatchNorm.__call__(layer, x, _state_of(own), inference=inference)
            return y, LayerStats(*after.get(layer.batch_state_index))

        def running() -> LayerStats:
            """The moving averages, corrected as in inference for having started from 0."""
            counter = state.get(layer.batch_counter)
            share = jnp.where(counter == 0, 1, 1 - self.momentum**counter)
            return LayerStats(*(part / share for part in state.get(layer.batch_state_index)))

        y, slots = tracing.normalize(
            slots,
            capture=lambda: run([jnp.zeros(slots.calls.shape)] * 2, False),
            replay=lambda stats: run(stats, True)[0],
            running=running,
        )
        return y, state.set(self.mcbn_slots, slots)

    def _over_rows(self) -> Self:
        """The layer, with our name for the rows' axis in place of the user's."""
        if self.mode == "ema":
            raise _trains_on_averages(self.mcbn_tag.path)
        names = self.axis_name if isinstance(self.axis_name, tuple | list) else (self.axis_name,)
        bound = bound_axes(self.axis_name)
        if len(bound) == len(names) and not self.mcbn_has_outer_map:
            raise refusal(
                self.mcbn_tag.path,
                "averages only over maps inside the model, so it normalizes each row by itself",
            )
        return altered(self, axis_name=(_ROWS, *bound))
