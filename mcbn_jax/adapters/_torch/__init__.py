"""PyTorch: the module's inference call is exported once, and then interpreted in JAX.

Its training call is never translated. It is watched in PyTorch, to see which layers use batch
statistics and on what, and it is run there for `check`.
"""

import functools
import re
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext

import jax
import jax.numpy as jnp
import torch
from jaxtyping import Array

from mcbn_jax._base import jax_internals
from mcbn_jax._base.types import Inputs, Outputs, Params
from mcbn_jax._base.warn import warn
from mcbn_jax.adapters._adapter import (
    Adapter,
    Layers,
    OwnTraining,
    Ran,
    Remedies,
    Slots,
    StateEntry,
    Tracing,
)
from mcbn_jax.adapters._network import network_of
from mcbn_jax.adapters._torch.copies import (
    Skeleton,
    guarding,
    host_state,
    jax_dtype,
    path_of,
    to_numpy,
    to_torch,
    undisturbed,
    weights,
)
from mcbn_jax.adapters._torch.export import export
from mcbn_jax.adapters._torch.graph import NUM_ROWS, Graph, Hook, layer_call, on_own_statistics
from mcbn_jax.adapters._torch.interface import Interface, ParamsFormat
from mcbn_jax.adapters._torch.layout import has_channels_first
from mcbn_jax.adapters._torch.overflow import guarded
from mcbn_jax.adapters._torch.training import BatchNormCall, TrainingCall
from mcbn_jax.adapters._torch.watching import watch
from mcbn_jax.likelihoods._classification import CHANNELS_FIRST
from mcbn_jax.network import Network, Stats


class Torch(Adapter):
    remedies = Remedies(
        dropout="Have it follow `self.training`, as in F.dropout(x, p, self.training)",
        training="Pass `self.training` to F.batch_norm, and have `train()` reach the layers",
    )

    def __init__(
        self,
        module: torch.nn.Module,
        example: Inputs,
        output: str | int | None,
        layers: Layers,
        reorder_kernels: bool,
        class_axis: int | None,
    ) -> None:
        super().__init__(None, _with_slashes(layers))
        with undisturbed():
            self._skeleton = Skeleton(module)
        self._interface = Interface.of(module, example, output, class_axis)
        with guarding(module) as originals:
            watched = watch(self._skeleton, self._interface, NUM_ROWS, self.selects, originals)
            graph = self._inference_graph(module)
        self._graph = guarded(graph, list(map(jax_dtype, self._interface.dtypes)))
        self._watched = {NUM_ROWS: watched}
        ends_in_space = jax.tree.map(functools.partial(has_channels_first, graph), graph.outputs)
        self._channels_first = jax.tree.map(lambda ends: ends and class_axis is None, ends_in_space)
        if class_axis == 1 and any(jax.tree.leaves(ends_in_space)):
            warn(
                "class_axis=1 names an axis that a convolution slides along, such as the height. "
                "If the module moves its classes last itself, leave out class_axis."
            )
        self._try_operators()
        kernels = self._graph.kernels if reorder_kernels else []
        reordered = tuple(name for name in kernels if name not in self._skeleton.buffers)
        self._format = ParamsFormat(self._skeleton.shapes, reordered)
        # Only now is it known what the network is built from.
        built_from = self._graph.digest(), self._interface, reordered, watched
        self.key = (Torch, (self.key, *built_from))

    def snapshot(self, module: torch.nn.Module) -> dict[str, Array]:
        """The module's weights, as `params`."""
        copies = {name: to_numpy(weight, name) for name, weight in weights(module).items()}
        return self._format.params(copies)

    def network(self) -> Network:
        layers = [each for each in self._graph.normalizations if each.path is not None]
        has_running_stats = all(layer.running_mean is not None for layer in layers)
        return network_of(self, has_running_stats=has_running_stats)

    def under_own_keys(self, stats: Stats, keys: list[str]) -> Stats:
        """Draws may have been made with another wrapper around the module, or with none."""
        given = {_unwrapped(key): layer for key, layer in stats.items()}
        if len(given) == len(stats) and sorted(given) == sorted(map(_unwrapped, keys)):
            return {key: given[_unwrapped(key)] for key in keys}
        return stats

    def state(self, params: Params) -> Iterator[StateEntry]:
        layers = self._graph.normalizations
        hooked = jax.tree.leaves([(layer.running_mean, layer.running_var) for layer in layers])
        hooked_names = {self._graph.weights.get(value) for value in hooked}
        for name in self._skeleton.buffers:
            if name not in hooked_names:
                owner, _, last = name.rpartition(".")
                yield StateEntry(path_of(owner), last, params[name])

    def run(self, params: Params, x: Inputs, tracing: Tracing, slots: dict[str, Slots]) -> Ran:
        params = self._format.weights(params)
        inputs = self._interface.arrays(x)
        num_rows = len(inputs[0])
        if tracing.training:
            return Ran(self._report_training(params, num_rows, tracing), {})
        hook = Hook(tracing, slots)
        if num_rows:
            return Ran(self._marked(self._graph.run(params, inputs, hook)), hook.slots)
        # With no rows, a shape such as (0, -1) would be ambiguous.
        one_row = [jnp.zeros((1, *array.shape[1:]), array.dtype) for array in inputs]
        outputs = self._graph.run(params, one_row, hook)
        return Ran(jax.tree.map(lambda leaf: leaf[:0] if leaf.ndim else leaf, outputs), hook.slots)

    def own_training(
        self, params: Params, batch: Inputs, stochastic: Collection[str]
    ) -> OwnTraining:
        """Runs the user's own module on `params`, so through neither our copy nor our operators."""
        params, inputs = self._format.weights(params), self._interface.arrays(batch)

        def tensors() -> list[torch.Tensor]:
            return list(map(to_torch, inputs, self._interface.dtypes))

        def batch_norm(path: str, call: BatchNormCall) -> torch.Tensor:
            is_frozen = path not in stochastic and call.running_mean is not None
            return torch.nn.functional.batch_norm(*call._replace(training=not is_frozen))

        def value(name: str, old: torch.Tensor) -> torch.Tensor:
            return to_torch(params[name], old.dtype)

        lent: AbstractContextManager[torch.nn.Module]
        notes: tuple[str, ...]
        original = self._skeleton.original
        if original is None:
            lent = nullcontext(self._skeleton.filled(value))
            notes = ("the module itself, which is gone or has other parts; a copy stood in",)
        else:
            lent, notes = self._skeleton.borrowing(original, value), ()
        with undisturbed(), lent as module:
            trained = TrainingCall(module, self.selects).run(self._interface, tensors, batch_norm)
            outputs = jax.tree.map(
                lambda leaf: to_numpy(leaf, "an output") if torch.is_tensor(leaf) else None,
                trained.outputs,
            )
        return OwnTraining(outputs, trained.left_out + notes)

    def _marked(self, outputs: Outputs) -> Outputs:
        """Names the outputs that have their channels first, for `Categorical` to refuse them."""

        def mark(output: Array, is_first: bool) -> Array:
            return jax_internals.mark(output, CHANNELS_FIRST) if is_first else output

        return jax.tree.map(mark, outputs, self._channels_first)

    def _inference_graph(self, module: torch.nn.Module) -> Graph:
        held = weights(module)

        def value(name: str, old: torch.Tensor) -> torch.Tensor:
            return held[name].detach().to("cpu", copy=True)

        def trace() -> Graph:
            return export(self._skeleton, self._interface, value, self.still_random)

        with undisturbed():
            before = host_state()
            graph = trace()
            # A draw from Python or NumPy would stay in the graph as a constant.
            if host_state() != before and trace().digest() != graph.digest():
                raise self.still_random()
        return graph

    def _try_operators(self) -> None:
        """Traces the graph, so that an option that is not covered is refused at once."""

        def run() -> Outputs:
            params = {name: jnp.zeros(shape) for name, shape in self._skeleton.shapes.items()}
            types = zip(self._interface.row_shapes, self._interface.dtypes, strict=True)
            inputs = [jnp.zeros((NUM_ROWS, *shape), jax_dtype(dtype)) for shape, dtype in types]
            return self._graph.run(params, inputs, on_own_statistics)

        jax.eval_shape(run)

    def _report_training(self, params: Params, num_rows: int, tracing: Tracing) -> list[Array]:
        """Traces an outline of the training call: its layers' calls, and its use of the buffers."""
        if num_rows not in self._watched:
            self._watched[num_rows] = watch(self._skeleton, self._interface, num_rows, self.selects)
        watched = self._watched[num_rows]
        for call in watched.calls:
            x = jnp.zeros(call.shape, jax_dtype(call.dtype))
            tracing.note(call.path, layer_call(x, call.live), x)
        read = {name: jnp.sum(params[name]) for name in watched.buffers_read}
        return [read.get(name, params[name]) for name in watched.buffers_behind_outputs]


def _unwrapped(path: str) -> str:
    """Without what `DataParallel`, `DistributedDataParallel` and `torch.compile` add."""
    return re.sub(r"\b(module|_orig_mod)/", "", path)


def _with_slashes(layers: Layers) -> Layers:
    """The prefixes as paths, where they are written with dots as PyTorch's names are."""
    if layers is None or callable(layers):
        return layers
    prefixes = [layers] if isinstance(layers, str) else layers
    return [path_of(prefix) if isinstance(prefix, str) else prefix for prefix in prefixes]
