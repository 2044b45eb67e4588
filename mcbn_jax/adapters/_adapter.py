"""What an adapter provides, and the parts that all of them are built from."""

import abc
import enum
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, Int

from mcbn_jax._base import jax_internals
from mcbn_jax._base.types import Inputs, Outputs, Params, PyTree, Shape
from mcbn_jax._checks.errors import ArgumentsError, ModelError
from mcbn_jax._engine.devices import apart_axes
from mcbn_jax.network import LayerStats, Stats

Layers: TypeAlias = Sequence[str] | Callable[[str], bool] | None
Kwargs: TypeAlias = Mapping[str, Any] | None
_serial = itertools.count()
_Layer = TypeVar("_Layer")

# The usual names by which a model is told to train or to infer, and each one's value in training.
FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "use_running_average": False,
    "deterministic": False,
    "inference": False,
}
# Beside another flag, an attribute of this name is how a model freezes a part of itself.
_FREEZES = "use_running_average"


class Reach(enum.IntEnum):
    """How many flags are set. Training takes the least that makes a layer use batch statistics.

    A flag that is left alone may be the one that freezes a backbone. Inference sets them all.
    """

    CALL = enum.auto()  # The call's arguments, or if it has none, the model's own attributes.
    MODEL = enum.auto()  # Both.
    INNER = enum.auto()  # The attributes of inner modules too.


class Slots(NamedTuple):
    """A mean and a variance for each of a layer's K calls, and the number of calls so far.

    Slots travel in the framework's own state, beside the running statistics. So `scan`, `remat` and
    `vmap` lift them as they lift those, and no tracer has to escape a transformation.
    """

    mean: Float[Array, "*features K"]
    var: Float[Array, "*features K"]
    calls: Int[Array, "*features"]

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: DTypeLike, num_calls: int) -> Self:
        zeros = jnp.zeros((*shape, num_calls), dtype)
        return cls(zeros, zeros, jnp.zeros(shape, jnp.int32))

    @classmethod
    def holding(cls, calls: list[LayerStats], dtype: DTypeLike) -> Self:
        mean, var = (jnp.stack(part, axis=-1, dtype=dtype) for part in zip(*calls, strict=True))
        return cls(mean, var, jnp.zeros(mean.shape[:-1], jnp.int32))

    def read(self) -> LayerStats:
        """The statistics for the present call."""
        if self.mean.shape[-1] == 1:
            return LayerStats(self.mean[..., 0], self.var[..., 0])
        call = self.calls.reshape(-1)[0]
        return LayerStats(self.mean[..., call], self.var[..., call])

    def write(self, stats: LayerStats) -> Self:
        mean, var = (part.reshape(self.calls.shape).astype(self.mean.dtype) for part in stats)
        if self.mean.shape[-1] == 1:
            return self._replace(mean=mean[..., None], var=var[..., None])
        call = self.calls.reshape(-1)[0]
        return self._replace(
            mean=self.mean.at[..., call].set(mean), var=self.var.at[..., call].set(var)
        )

    def advance(self) -> Self:
        return self._replace(calls=self.calls + 1)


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
            (`capture`), writes its running statistics to them (`running`), reads them (`replay`),
            or reads them and then writes the batch's statistics (`describe`).
        key: For whatever is random.
        reach: How many of the model's flags to set.
        selects: Whether `layers=` includes a path. Those that it leaves out are frozen.
        marks: Whether to name each layer's input in the program, to be counted there.
        seen: Each layer's reports. A call under `scan` is reported only once.
    """

    mode: Literal["train", "capture", "replay", "running", "describe"]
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
        if self.mode == "describe":
            y = replay(slots.read())
        return y, slots.write(stats).advance()


@dataclass(frozen=True)
class LayerTag:
    """Tells a hooked layer its trace, its path, and the shape of its stored statistics.

    It is static, and equal to no other trace's, so that the framework's `jit` traces anew.
    """

    tracing: Tracing
    path: str
    shape: Shape


class Ran(NamedTuple):
    """The model's outputs, and the slots as its layers left them."""

    outputs: Outputs
    slots: dict[str, Slots]


class StateEntry(NamedTuple):
    """A part of `params` that is no trained weight: the path of its layer, its name, and itself."""

    path: str
    name: str
    value: PyTree


class OwnTraining(NamedTuple):
    """The outputs of a training call that ran outside JAX, and the parts of it that were off."""

    outputs: Outputs
    left_out: tuple[str, ...]


class Remedies(NamedTuple):
    """What refusals advise. The defaults suit the adapters that take `train_kwargs`.

    Attributes:
        dropout: For an inference call that is still random.
        training: For a training call in which no layer uses batch statistics.
        arguments: For a model that needs more arguments than its inputs.
    """

    dropout: str = (
        "Pass eval_kwargs that turn it off, or give the model a `train` or `deterministic` flag"
    )
    training: str = (
        "If the model has its own flag for training, pass train_kwargs and eval_kwargs, such as "
        "train_kwargs={'mode': 'train'}, eval_kwargs={'mode': 'eval'}"
    )
    arguments: str = "Give any other argument in both train_kwargs and eval_kwargs"


class Adapter(abc.ABC):
    """Runs one framework's model with a hook on its normalization layers.

    It never changes the user's model, not even for a moment: the hooks go on a copy.

    Args:
        built_from: What can be seen of the model without tracing it. Adapters that agree in this
            are traced, to learn whether their networks are equal.
        layers: The user's choice of stochastic layers.
        train_kwargs: The user's keywords for the training call.
        eval_kwargs: Those for the inference call.
    """

    remedies: ClassVar[Remedies] = Remedies()
    left_out: tuple[str, ...] = ()
    """Parts of training that the adapter turns off even in the training call, for `check`."""

    def __init__(
        self,
        built_from: object,
        layers: Layers,
        train_kwargs: Kwargs = None,
        eval_kwargs: Kwargs = None,
    ) -> None:
        if layers is not None and not callable(layers):
            layers = (layers,) if isinstance(layers, str) else tuple(layers)
            if not all(isinstance(prefix, str) for prefix in layers):
                raise TypeError(
                    f"layers must be path prefixes such as ['block_2'], or a predicate on the "
                    f"path, but got {layers}."
                )
        self._layers = layers
        self.kwargs = {True: dict(train_kwargs or {}), False: dict(eval_kwargs or {})}
        self.built_from = built_from, layers, self.kwargs
        self.key: Hashable = type(self)  # A subclass may add what can never change.

    @abc.abstractmethod
    def run(self, params: Params, x: Inputs, tracing: Tracing, slots: dict[str, Slots]) -> Ran:
        """Traces the model.

        Every layer reports each call to `tracing.note`. One that has slots leaves its work to
        `tracing.normalize`. Any other uses its running statistics, unless `tracing.stays_live`.
        """

    @abc.abstractmethod
    def state(self, params: Params) -> Iterator[StateEntry]:
        """The model's state, in which to look for normalization layers that no hook has seen.

        Each leaf of `params` is its own position here, in the place of an array.
        """

    def own_training(
        self, params: Params, batch: Inputs, stochastic: Collection[str]
    ) -> OwnTraining | None:
        """For `check`, the training call of a framework that JAX cannot trace. Others use `run`."""
        return None

    def under_own_keys(self, stats: Stats, keys: list[str]) -> Stats:
        """`stats` under these keys, where the framework has other names for the same layers."""
        return stats

    def selects(self, path: str) -> bool:
        if self._layers is None:
            return True
        if callable(self._layers):
            return bool(self._layers(path))
        return any(_is_under(path, prefix) for prefix in self._layers)

    def check_selection(self, live: list[str]) -> None:
        """Refuses a `layers=` that selects nothing, or has a prefix that matches nothing."""
        prefixes = self._layers if isinstance(self._layers, tuple) else ()
        unmatched = [p for p in prefixes if not any(_is_under(path, p) for path in live)]
        if unmatched or not any(map(self.selects, live)):
            raise ModelError(
                f"layers={unmatched or self._layers} matches no layer that uses batch statistics "
                f"in training. Choose among {live}; a prefix matches whole path components."
            )

    def still_random(self, detail: str = "") -> ModelError:
        return ModelError(
            "The model's inference call draws random numbers, as if dropout were still on. "
            f"{self.remedies.dropout}.{detail}"
        )

    @contextmanager
    def calling(
        self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Iterator[None]:
        """Explains a `TypeError` in the block if `function` does not take these arguments."""
        try:
            yield
        except TypeError as error:
            try:
                inspect.signature(function).bind(*args, **kwargs)
            except TypeError as mismatch:
                raise ArgumentsError(str(mismatch), self.remedies.arguments) from error
            raise


def refusal(path: str, cause: str, remedy: str = "") -> ModelError:
    """The error for one layer. Leaving the layer out is always among its remedies."""
    remedy = f"{remedy}, or leave" if remedy else "Leave"
    return ModelError(f"Layer {path!r} {cause}. {remedy} it out with `layers=`.")


def _is_under(path: str, prefix: str) -> bool:
    """Whether `path` starts with whole components: `block_10/norm` is not under `block_1`."""
    return f"{path}/".startswith(f"{prefix.rstrip('/')}/")


class Flags(NamedTuple):
    """The values to pass to a call, and those to set on its module."""

    arguments: dict[str, Any]
    attributes: dict[str, Any]


def attribute_flags(module: object, training: bool) -> dict[str, bool]:
    """The flags that a module holds as attributes, set for training or for inference."""
    held = getattr(module, "__dict__", {})
    return {
        name: value == training for name, value in FLAGS.items() if isinstance(held.get(name), bool)
    }


def flags_for(
    function: Callable[..., object], module: object, training: bool, reach: Reach
) -> Flags:
    """The flags among a function's arguments and its module's attributes, within `reach`."""
    signature = inspect.signature(function).parameters
    arguments = {name: value == training for name, value in FLAGS.items() if name in signature}
    attributes = attribute_flags(module, training)
    if not training or reach > Reach.CALL:
        return Flags(arguments, attributes)
    if arguments:
        attributes = {name: value for name, value in attributes.items() if name in arguments}
    if len(arguments | attributes) > 1:
        if _FREEZES in attributes and _FREEZES in arguments and signature[_FREEZES].default is None:
            del arguments[_FREEZES]  # It only overrides the attribute.
        attributes.pop(_FREEZES, None)
    return Flags(arguments, attributes)


def stats_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which to compute statistics: float32, or a wider one."""
    return jnp.result_type(jnp.float32, dtype)


@contextmanager
def temporarily(target: object, **attributes: object) -> Iterator[None]:
    """Sets attributes of a private copy, past any guard of the framework, and puts them back."""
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
    """A subclass of the user's layer class `cls`, whose `super()` calls reach `hook`."""
    return hook if issubclass(hook, cls) else type(cls)(cls.__name__, (cls, hook), {})


def bound_axes(axis_name: Hashable | Sequence[Hashable]) -> tuple[Hashable, ...]:
    """Those of a layer's axis names that an enclosing map of the user's binds."""
    names = axis_name if isinstance(axis_name, tuple | list) else (axis_name,)

    def is_bound(name: Hashable) -> bool:
        try:
            jax.lax.axis_size(name)
        except NameError:  # JAX has no public list of the bound names.
            return False
        return True

    return tuple(n for n in names if n not in (None, *apart_axes.get()) and is_bound(n))


def arguments(x: Inputs) -> tuple[Inputs, ...]:
    """The model's positional arguments. A plain tuple is several, and a named tuple is one."""
    return x if type(x) is tuple else (x,)


def names_a_mean_and_a_variance(names: Iterable[str]) -> bool:
    joined = " ".join(names)
    return "mean" in joined and "var" in joined
