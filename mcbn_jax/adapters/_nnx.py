"""Flax NNX: a hook class above `nnx.BatchNorm`, on a copy of the model made inside the trace."""

import inspect
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import ModelError, how_to_adapt, no_batch_norm
from mcbn_jax.adapters._adapter import (
    Adapter,
    Kwargs,
    LayerCall,
    Layers,
    LayerTag,
    Ran,
    Reach,
    Slots,
    StateEntry,
    Tracing,
    arguments,
    attribute_flags,
    bound_axes,
    flags_for,
    names_a_mean_and_a_variance,
    refusal,
    stats_dtype,
    temporarily,
    with_hook,
)
from mcbn_jax.network import LayerStats

_SLOTS = tuple(f"mcbn_{name}" for name in Slots._fields)
_ONLY_BRIDGED = (
    "The model has no batch normalization in NNX itself, and a layer inside nnx.bridge.ToNNX "
    "cannot be hooked. Pass the linen module to `from_linen`, or wrap the model with "
    "`from_functions`."
)


def _modules(model: nnx.Module) -> dict[str, nnx.Module]:
    nodes = nnx.iter_graph(model)
    return {"/".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Module)}


class NNX(Adapter):
    def __init__(
        self, model: nnx.Module, train_kwargs: Kwargs, eval_kwargs: Kwargs, layers: Layers
    ) -> None:
        if not isinstance(model, nnx.Module):
            raise TypeError(
                f"model must be an instance of flax.nnx.Module, but got {type(model).__name__}. "
                f"{how_to_adapt(model)}"
            )
        self.graphdef, state = nnx.split(model)
        self.paths = _StatePaths(state)
        super().__init__(self.graphdef, layers, train_kwargs, eval_kwargs)
        modules = _modules(model)
        for path, module in modules.items():
            names = [name for name, v in vars(module).items() if isinstance(v, nnx.BatchStat)]
            is_hooked = isinstance(module, nnx.BatchNorm)
            if names_a_mean_and_a_variance(names) and not is_hooked and self.selects(path):
                raise refusal(
                    path,
                    "keeps a mean and a variance as BatchStat but is not an nnx.BatchNorm",
                    "Wrap the model with `from_functions`",
                )
        if not any(isinstance(module, nnx.BatchNorm) for module in modules.values()):
            is_bridged = any(isinstance(module, nnx.bridge.ToNNX) for module in modules.values())
            raise ModelError(_ONLY_BRIDGED) if is_bridged else no_batch_norm()

    def state(self, params: Params) -> Iterator[StateEntry]:
        for (*keys, name), value in nnx.to_flat_state(self.paths.arrange(params)):
            if not isinstance(value, nnx.Param | nnx.RngState):
                yield StateEntry("/".join(map(str, keys)), str(name), value)

    def run(self, params: Params, x: Inputs, tracing: Tracing, slots: dict[str, Slots]) -> Ran:
        model = nnx.merge(self.graphdef, self.paths.arrange(params))
        modules = _modules(model)
        norms: dict[str, Any] = {
            path: module for path, module in modules.items() if isinstance(module, nnx.BatchNorm)
        }
        kwargs = _set_mode(model, list(modules.values()), tracing) | self.kwargs[tracing.training]
        for path, layer in norms.items():
            object.__setattr__(layer, "__class__", with_hook(layer.__class__, _Hook))
            layer.mcbn_tag = LayerTag(tracing, path, layer.mean.shape)
            if path in slots:
                for name, value in zip(_SLOTS, slots[path], strict=True):
                    setattr(layer, name, type(layer.mean)(value))

        rngs = inspect.signature(model.__call__).parameters.get("rngs")
        if rngs and "rngs" not in kwargs and (tracing.training or rngs.default is rngs.empty):
            kwargs["rngs"] = nnx.Rngs(tracing.key)
        with self.calling(model.__call__, arguments(x), kwargs):
            outputs = model(*arguments(x), **kwargs)
        return Ran(outputs, {path: _slots_of(norms[path]) for path in slots})


def _set_mode(model: Any, modules: list[nnx.Module], tracing: Tracing) -> dict[str, Any]:
    """Sets the flags that our copy of the model holds, and returns those for its call."""
    norms = [module for module in modules if isinstance(module, nnx.BatchNorm)]
    if all(layer.use_running_average for layer in norms):  # As `.eval()` leaves them.
        for layer in norms:
            layer.use_running_average = False
    flags = flags_for(model.__call__, model, tracing.training, tracing.reach)
    vars(model).update(flags.attributes)
    if tracing.reach >= Reach.INNER:
        for module in modules:
            vars(module).update(attribute_flags(module, tracing.training))
    if not tracing.training:
        model.eval()
    return flags.arguments


def _slots_of(layer: nnx.BatchNorm) -> Slots:
    return Slots(*(getattr(layer, name)[...] for name in _SLOTS))


@jax.custom_jvp
def _with_gradient_of(value: LayerStats, proxy: LayerStats) -> LayerStats:
    return value


_with_gradient_of.defjvp(lambda primals, tangents: (_with_gradient_of(*primals), tangents[1]))


class _Hook(nnx.BatchNorm):
    mcbn_tag: LayerTag

    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Any:
        tracing, path, shape = self.mcbn_tag.tracing, self.mcbn_tag.path, self.mcbn_tag.shape
        call = super().__call__
        frozen = self.use_running_average if use_running_average is None else use_running_average
        dtype = stats_dtype(x.dtype if self.dtype is None else self.dtype)
        report = LayerCall(not frozen, mask is not None, shape, dtype, self.use_fast_variance)
        x = tracing.note(path, report, x)
        axes = bound_axes(self.axis_name) or None
        if not hasattr(self, _SLOTS[0]):
            with temporarily(self, axis_name=axes):
                return call(x, not tracing.stays_live(path, report), mask=mask)

        def capture() -> tuple[Array, LayerStats]:
            mean, var = (nnx.BatchStat(jnp.zeros(self.mean.shape, dtype)) for _ in range(2))
            with temporarily(self, mean=mean, var=var, momentum=0.0, axis_name=axes):
                y = call(x, False, mask=mask)
                # NNX stops the gradient of what it stores, and the prior needs it.
                proxy = self._moments(x.astype(self.dtype or dtype).astype(dtype), mask)
            return y, _with_gradient_of(LayerStats(mean[...], var[...]), proxy)

        def replay(stats: LayerStats) -> Array:
            promote = self.promote_dtype

            def keep_stats(args: Any, **kwargs: Any) -> Any:
                """Spares the statistics the cast to the layer's dtype, as training does."""
                x, _, _, *affine = promote(args, **kwargs)
                return x, *stats, *affine

            with temporarily(self, promote_dtype=keep_stats):
                return call(x, True, mask=mask)

        def running() -> LayerStats:
            return LayerStats(self.mean[...], self.var[...])

        y, slots = tracing.normalize(_slots_of(self), capture, replay, running)
        for name, value in zip(_SLOTS, slots, strict=True):
            getattr(self, name)[...] = value
        return y

    def _moments(self, x: Array, mask: Array | None) -> LayerStats:
        axes = tuple(i for i in range(x.ndim) if i != self.axis % x.ndim)

        def average(values: Array) -> Array:
            mean = values.mean(axes, where=None if mask is None else mask.astype(bool))
            if self.axis_name is None:
                return mean
            return jax.lax.pmean(mean, self.axis_name, axis_index_groups=self.axis_index_groups)

        mean = average(x)
        return LayerStats(mean, average((x - jnp.expand_dims(mean, axes)) ** 2))


class _StatePaths:
    """The structure of a model's state, by which `params` is read path by path.

    `nnx.merge` goes by position. A checkpoint that is restored without a template has "10" for the
    index 10, which sorts ahead of "2", and merging that would permute the weights.
    """

    def __init__(self, state: nnx.State) -> None:
        entries, self._structure = jax.tree.flatten_with_path(state)
        # A Variable holds its array as an attribute, which `nnx.to_pure_dict` leaves out.
        self._spellings = [
            (_path(keys), _path(key for key in keys if getattr(key, "name", None) != "value"))
            for keys, _ in entries
        ]

    def arrange(self, params: Params) -> nnx.State:
        """The leaves of `params` in new Variables, each in the place that its path names."""
        if isinstance(params, nnx.FlatState):
            params = nnx.from_flat_state(params)
        given = {_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(params)}
        leaves = []
        for full, pure in self._spellings:
            if full not in given and pure not in given:
                raise _other_state(f"lacks {'/'.join(pure)}")
            leaves.append(given.pop(full if full in given else pure))
        if given:
            raise _other_state(f"also has {'/'.join(next(iter(given)))}")
        return jax.tree.unflatten(self._structure, leaves)


def _path(keys: Iterable[Hashable]) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _other_state(symptom: str) -> ModelError:
    return ModelError(
        "params is not the whole state of this model, with its batch_stats (BatchStat variables): "
        f"it {symptom}. Pass what `from_nnx` returned, or nnx.state(model)."
    )
