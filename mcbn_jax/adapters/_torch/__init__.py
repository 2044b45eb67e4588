"""PyTorch: the module's inference call is exported once, and then interpreted in JAX.

Its training call is never translated. It is watched in PyTorch, to see which layers use batch
statistics and on what, and it is run there for `check`.
"""

from collections.abc import Collection, Iterator
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import torch
from jaxtyping import Array

from mcbn_jax._base.types import Inputs, Outputs, Params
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
from mcbn_jax.adapters._torch.copies import (
    Skeleton,
    host_state,
    jax_dtype,
    path_of,
    to_numpy,
    to_torch,
    undisturbed,
    weights,
)
from mcbn_jax.adapters._torch.export import check_one_row, export
from mcbn_jax.adapters._torch.graph import NUM_ROWS, Graph, Hook, layer_call, on_own_statistics
from mcbn_jax.adapters._torch.interface import Interface, ParamsFormat
from mcbn_jax.adapters._torch.overflow import guarded
from mcbn_jax.adapters._torch.training import BatchNormCall, TrainingCall
from mcbn_jax.adapters._torch.watching import watch


class Torch(Adapter):
    remedies = Remedies(
        dropout="Have it follow `self.training`, as in F.dropout(x, p, self.training)",
        training="Pass `self.training` to F.batch_norm",
    )

    def __init__(
        self,
        module: torch.nn.Module,
        example: Inputs,
        output: str | int | None,
        layers: Layers,
        reorder_kernels: bool,
    ) -> None:
        super().__init__(None, _with_slashes(layers))
        with undisturbed():
            self._skeleton = Skeleton(module)
        self._interface = Interface.of(module, example, output)
        originals = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        watched = watch(self._skeleton, self._interface, NUM_ROWS, self.selects, originals)
        self._watched = {NUM_ROWS: watched}
        self._graph = self._inference_graph()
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

    @property
    def has_running_stats(self) -> bool:
        layers = [each for each in self._graph.normalizations if each.path is not None]
        return all(layer.running_mean is not None for layer in layers)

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
            return Ran(self._graph.run(params, inputs, hook), hook.slots)
        # With no rows, a shape such as (0, -1) would be ambiguous.
        one_row = [jnp.zeros((1, *array.shape[1:]), array.dtype) for array in inputs]
        outputs = self._graph.run(params, one_row, hook)
        return Ran(jax.tree.map(lambda leaf: leaf[:0] if leaf.ndim else leaf, outputs), hook.slots)

    def own_training(
        self, params: Params, batch: Inputs, stochastic: Collection[str]
    ) -> OwnTraining:
        """Runs a copy that holds `params` in PyTorch, so through none of our operators."""
        params, inputs = self._format.weights(params), self._interface.arrays(batch)

        def tensors() -> list[torch.Tensor]:
            return list(map(to_torch, inputs, self._interface.dtypes))

        def batch_norm(path: str, call: BatchNormCall) -> torch.Tensor:
            is_frozen = path not in stochastic and call.running_mean is not None
            return torch.nn.functional.batch_norm(*call._replace(training=not is_frozen))

        with undisturbed():
            module = self._skeleton.filled(lambda name, old: to_torch(params[name], old.dtype))
            trained = TrainingCall(module, self.selects).run(self._interface, tensors, batch_norm)
        outputs = jax.tree.map(
            lambda leaf: to_numpy(leaf, "an output") if isinstance(leaf, torch.Tensor) else None,
            trained.outputs,
        )
        return trained._replace(outputs=outputs)

    def _inference_graph(self) -> Graph:
        def trace() -> Graph:
            return export(
                self._skeleton.with_zeros(nullcontext()), self._interface, self.still_random
            )

        with undisturbed():
            before = host_state()
            graph = trace()
            # A draw from Python or NumPy would stay in the graph as a constant.
            if host_state() != before and trace().digest() != graph.digest():
                raise self.still_random()
            check_one_row(self._skeleton, self._interface)
        return guarded(graph, list(map(jax_dtype, self._interface.dtypes)))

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


def _with_slashes(layers: Layers) -> Layers:
    """The prefixes as paths, where they are written with dots as PyTorch's names are."""
    if layers is None or callable(layers):
        return layers
    prefixes = [layers] if isinstance(layers, str) else layers
    return [path_of(prefix) if isinstance(prefix, str) else prefix for prefix in prefixes]
