"""What runs in the place of each batch normalization in the graph."""

from jaxtyping import Array

from mcbn_jax._checks.errors import ModelError
from mcbn_jax.adapters._base import refusal
from mcbn_jax.adapters._hooks import LayerCall, Tracing, stats_dtype
from mcbn_jax.adapters._slots import Slots
from mcbn_jax.adapters._torch.graph import Normalization
from mcbn_jax.adapters._torch.operators.normalization import channel_stats, normalize_channels
from mcbn_jax.network import LayerStats


def layer_call(x: Array, live: bool) -> LayerCall:
    return LayerCall(live, False, x.shape[1:2], stats_dtype(x.dtype), one_pass=False)


def on_own_statistics(call: Normalization) -> Array:
    """As the module's inference call does it."""
    return _normalize(call, channel_stats(call.x) if call.live else _running(call))


class Hook:
    """Serves one pass through the graph.

    Attributes:
        slots: As the layers have left them so far.
    """

    def __init__(self, tracing: Tracing, slots: dict[str, Slots]) -> None:
        self._tracing = tracing
        self.slots = dict(slots)

    def __call__(self, call: Normalization) -> Array:
        path = call.path
        if path is None:
            return on_own_statistics(call)
        report = layer_call(call.x, call.live)
        call = call._replace(x=self._tracing.note(path, report, call.x))
        if path not in self.slots:
            return _normalize(call, _running(call))
        if self.slots[path].calls.shape != report.shape:
            raise refusal(
                path,
                "gets different numbers of channels from one call to the next",
                "Use one BatchNorm module for each, called alike in training and inference",
            )

        def capture() -> tuple[Array, LayerStats]:
            stats = channel_stats(call.x)
            return _normalize(call, stats), stats

        y, self.slots[path] = self._tracing.normalize(
            self.slots[path], capture, lambda stats: _normalize(call, stats), lambda: _running(call)
        )
        return y


def _normalize(call: Normalization, stats: LayerStats) -> Array:
    return normalize_channels(call.x, stats, call.weight, call.bias, call.eps)


def _running(call: Normalization) -> LayerStats:
    if call.running_mean is None or call.running_var is None:
        raise ModelError(
            f"Layer {call.path!r} keeps no running statistics, so it cannot be frozen: the rows of "
            "a query would affect one another. Have it in training mode, and in `layers=`."
        )
    return LayerStats(call.running_mean, call.running_var)
