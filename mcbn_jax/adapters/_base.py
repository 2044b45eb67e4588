"""What an adapter must provide, and how adapters compare."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mcbn_jax._base.types import Inputs, Outputs, Params
from mcbn_jax._checks.errors import ModelError
from mcbn_jax.adapters._hooks import Tracing
from mcbn_jax.adapters._slots import Slots

Layers: TypeAlias = Sequence[str] | Callable[[str], bool] | None
Kwargs: TypeAlias = Mapping[str, Any] | None


class _ByIdentity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _frozen(value: object, met: dict[int, int]) -> Hashable:
    """A hashable stand-in that compares by value where it can, and by identity otherwise."""
    if isinstance(value, Mapping):
        return type(value), tuple((key, _frozen(item, met)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(_frozen(item, met) for item in value)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        if hasattr(value, "scope"):  # One linen module in two places is not two equal modules.
            if id(value) in met:
                return "shared", met[id(value)]
            met[id(value)] = len(met)
        fields = (field.name for field in dataclasses.fields(value) if field.name != "parent")
        return type(value), tuple(_frozen(getattr(value, name, None), met) for name in fields)
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value)
    return type(value), value


class Ran(NamedTuple):
    """The model's outputs, and the slots as its layers left them."""

    outputs: Outputs
    slots: dict[str, Slots]


def _is_under(path: str, prefix: str) -> bool:
    """Whole components only: `block_1` is no prefix of `block_10/norm`."""
    return f"{path}/".startswith(f"{prefix.rstrip('/')}/")


class Adapter(abc.ABC):
    """Runs one framework's model with a hook on its normalization layers.

    Args:
        identity: All that decides what the model computes. Adapters compare by it.
        layers: The user's choice of stochastic layers.
    """

    def __init__(self, identity: object, layers: Layers) -> None:
        if layers is not None and not callable(layers):
            layers = (layers,) if isinstance(layers, str) else tuple(layers)
            if not all(isinstance(prefix, str) for prefix in layers):
                raise TypeError(
                    f"layers must be path prefixes such as ['block_2'], or a predicate on the "
                    f"path, but got {layers}."
                )
        self._layers = layers
        self._identity = (type(self), _frozen((identity, layers), {}))
        self._hash = hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Adapter) and self._identity == other._identity)

    def __hash__(self) -> int:
        return self._hash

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

    @abc.abstractmethod
    def run(self, params: Params, x: Inputs, tracing: Tracing, slots: dict[str, Slots]) -> Ran:
        """Traces the model.

        Every layer reports each call to `tracing`. Outside discovery, a layer without slots is
        frozen and must use its running statistics.
        """
