"""What every framework's hook on its normalization layer is built from."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike

from mcbn_jax._base.types import Inputs
from mcbn_jax._engine.devices import spread_axes
from mcbn_jax.adapters._slots import Slots
from mcbn_jax.network import LayerStats

_serial = itertools.count()


class LayerCall(NamedTuple):
    """How the model called a layer."""

    live: bool
    masked: bool
    shape: tuple[int, ...]  # Of the stored statistics, with any stacked axes.
    dtype: DTypeLike
    one_pass: bool  # Whether the variance is E[x²] - E[x]², which can cancel.


@dataclass(eq=False)
class Tracing:
    """One trace of the model. Hooks report to it, and it says what they are to do.

    `discover` is the training call, only watched. `capture` and `replay` are the inference call,
    in which stochastic layers write their slots or read them.
    """

    mode: Literal["discover", "capture", "replay"]
    key: Array
    seen: dict[str, list[LayerCall]] = field(default_factory=dict)
    # Hooks are not part of any `jit` cache key. With this name in the model's state, no cached
    # trace can skip a hook, and no hooked trace can serve the user's next training step.
    name: str = field(default_factory=lambda: f"mcbn_slots_{next(_serial)}")

    @property
    def training(self) -> bool:
        return self.mode == "discover"

    def note(self, path: str, call: LayerCall) -> None:
        self.seen.setdefault(path, []).append(call)

    def normalize(
        self,
        slots: Slots,
        capture: Callable[[], tuple[Array, LayerStats]],
        replay: Callable[[LayerStats], Array],
    ) -> tuple[Array, Slots]:
        """One call of a stochastic layer, by whichever of the two functions this trace needs."""
        if self.mode == "replay":
            return replay(slots.read()), slots.advance()
        y, stats = capture()
        return y, slots.write(stats).advance()


def stats_dtype(*dtypes: DTypeLike | None) -> np.dtype:
    return jnp.result_type(jnp.float32, *(dtype for dtype in dtypes if dtype is not None))


@contextmanager
def temporarily(target: object, **attributes: object) -> Iterator[None]:
    """Sets attributes past any guard or tracking of the framework, and puts them back."""
    before = {name: getattr(target, name) for name in attributes}
    try:
        for name, value in attributes.items():
            object.__setattr__(target, name, value)
        yield
    finally:
        for name, value in before.items():
            object.__setattr__(target, name, value)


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
