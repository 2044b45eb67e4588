"""What every framework's hook on its normalization layer is built from."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike

from mcbn_jax._base import jax_internals
from mcbn_jax._base.types import Inputs, Shape
from mcbn_jax._engine.devices import spread_axes
from mcbn_jax.adapters._flags import Reach
from mcbn_jax.adapters._slots import Slots
from mcbn_jax.network import LayerStats

_serial = itertools.count()
_Layer = TypeVar("_Layer")


class LayerCall(NamedTuple):
    """How the model called a layer.

    Attributes:
        live: Whether it asked for batch statistics. If not, the layer is frozen.
        masked: Whether it passed a mask.
        shape: Of the stored statistics, with any stacked axes.
        dtype: In which the statistics are computed.
        one_pass: Whether the variance is `E[x²] - E[x]²`, which can cancel.
    """

    live: bool
    masked: bool
    shape: Shape
    dtype: DTypeLike
    one_pass: bool


def mark_name(path: str, masked: bool) -> str:
    """What a layer's input is named in a traced program."""
    return f"mcbn {'masked' if masked else 'plain'} {path}"


@dataclass(eq=False)
class Tracing:
    """One trace of the model. Hooks report to it, and it says what they are to do.

    Attributes:
        mode: `train` is the model's own training call, which the hooks only watch. The others are
            its inference call. There a stochastic layer writes the batch's statistics to its slots
            (`capture`), writes its running statistics to them (`running`), or reads them
            (`replay`).
        key: For whatever is random.
        reach: How many of the model's flags to set.
        selects: Whether `layers=` includes a path. Those that it leaves out are frozen.
        marks: Whether to name each layer's input in the program, to be counted there.
        seen: Each layer's reports. A call under `scan` is reported only once.
    """

    mode: Literal["train", "capture", "replay", "running"]
    key: Array
    reach: Reach = Reach.INNER
    selects: Callable[[str], bool] = lambda path: True
    marks: bool = False
    seen: dict[str, list[LayerCall]] = field(default_factory=dict)
    # Hooks are not part of any `jit` cache key. With this name in the model's state, no cached
    # trace can skip a hook, and no hooked trace can serve the user's next training step.
    name: str = field(default_factory=lambda: f"mcbn_slots_{next(_serial)}")

    @property
    def training(self) -> bool:
        return self.mode == "train"

    def note(self, path: str, call: LayerCall, x: Array) -> Array:
        """Takes a layer's report, and returns the input to go on with."""
        self.seen.setdefault(path, []).append(call)
        return jax_internals.mark(x, mark_name(path, call.masked)) if self.marks else x

    def stays_live(self, path: str, call: LayerCall) -> bool:
        """Whether a layer without slots is to use batch statistics."""
        return self.training and call.live and self.selects(path)

    def normalize(
        self,
        slots: Slots,
        capture: Callable[[], tuple[Array, LayerStats]],
        replay: Callable[[LayerStats], Array],
        running: Callable[[], LayerStats],
    ) -> tuple[Array, Slots]:
        """One call of a stochastic layer, by whichever of the functions this trace needs."""
        if self.mode == "replay":
            return replay(slots.read()), slots.advance()
        if self.mode == "running":
            stats = running()
            return replay(stats), slots.write(stats).advance()
        y, stats = capture()
        return y, slots.write(stats).advance()


def stats_dtype(*dtypes: DTypeLike | None) -> np.dtype:
    return jnp.result_type(jnp.float32, *(dtype for dtype in dtypes if dtype is not None))


@contextmanager
def temporarily(target: object, **attributes: object) -> Iterator[None]:
    """Sets attributes past any guard of the framework, and puts them back. It is for our copies."""
    before = {name: getattr(target, name) for name in attributes}
    try:
        for name, value in attributes.items():
            object.__setattr__(target, name, value)
        yield
    finally:
        for name, value in before.items():
            object.__setattr__(target, name, value)


def altered(layer: _Layer, cls: type | None = None, **attributes: object) -> _Layer:
    """A shallow copy with other attributes, or of a subclass, past any guard of the framework."""
    new: _Layer = object.__new__(cls or type(layer))
    vars(new).update(vars(layer), **attributes)
    return new


@functools.cache
def with_hook(cls: type, hook: type) -> type:
    """`cls` with `hook` just ahead of the layer they both extend, where `super()` meets it."""
    return hook if issubclass(hook, cls) else type(cls)(cls.__name__, (cls, hook), {})


def bound_axes(axis_name: Hashable | Sequence[Hashable]) -> tuple[Hashable, ...]:
    """Those of a layer's axis names that an enclosing map of the user's binds."""
    names = axis_name if isinstance(axis_name, tuple | list) else (axis_name,)

    def is_bound(name: Hashable) -> bool:
        try:
            jax.lax.axis_size(name)
        except NameError:
            return False
        return True

    return tuple(n for n in names if n not in (None, *spread_axes.get()) and is_bound(n))


def arguments(x: Inputs) -> tuple[Inputs, ...]:
    """A plain tuple is several positional arguments; a named tuple is one."""
    return x if type(x) is tuple else (x,)
