"""What an adapter must provide."""

import abc
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, TypeAlias

from mcbn_jax._base.identity import by_value
from mcbn_jax._base.types import Inputs, Outputs, Params, PyTree
from mcbn_jax._checks.errors import ArgumentsError, ModelError
from mcbn_jax.adapters._hooks import Tracing
from mcbn_jax.adapters._slots import Slots

Layers: TypeAlias = Sequence[str] | Callable[[str], bool] | None
Kwargs: TypeAlias = Mapping[str, Any] | None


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
    """What to tell this framework's users. By default, that of the adapters that take keywords.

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


def refusal(path: str, cause: str, remedy: str = "") -> ModelError:
    remedy = f"{remedy}, or leave" if remedy else "Leave"
    return ModelError(f"Layer {path!r} {cause}. {remedy} it out with `layers=`.")


def is_under(path: str, prefix: str) -> bool:
    """Whole components only: `block_1` is no prefix of `block_10/norm`."""
    return f"{path}/".startswith(f"{prefix.rstrip('/')}/")


class Adapter(abc.ABC):
    """Runs one framework's model with a hook on its normalization layers.

    It never changes the user's model, not even for a moment: the hooks go on a copy.

    Args:
        built_from: What can be seen of the model without tracing it. Adapters that agree in this
            are traced, to learn whether their networks are equal.
        layers: The user's choice of stochastic layers.
    """

    remedies: ClassVar[Remedies] = Remedies()
    left_out: tuple[str, ...] = ()
    """Parts of training that the adapter turns off even in the training call, for `check`."""

    def __init__(self, built_from: object, layers: Layers) -> None:
        if layers is not None and not callable(layers):
            layers = (layers,) if isinstance(layers, str) else tuple(layers)
            if not all(isinstance(prefix, str) for prefix in layers):
                raise TypeError(
                    f"layers must be path prefixes such as ['block_2'], or a predicate on the "
                    f"path, but got {layers}."
                )
        self._layers = layers
        self.key = (type(self), by_value((built_from, layers)))

    @abc.abstractmethod
    def run(self, params: Params, x: Inputs, tracing: Tracing, slots: dict[str, Slots]) -> Ran:
        """Traces the model.

        Every layer reports each call to `tracing.note`. One that has slots leaves its work to
        `tracing.normalize`. Any other uses its running statistics, unless `tracing.stays_live`.
        """

    @abc.abstractmethod
    def state(self, params: Params) -> Iterator[StateEntry]:
        """The model's state, in which to look for normalization layers that no hook has seen.

        The leaves of `params` are not arrays here.
        """

    def own_training(
        self, params: Params, batch: Inputs, stochastic: Collection[str]
    ) -> OwnTraining | None:
        """For `check`, the training call of a framework that JAX cannot trace. Others use `run`."""
        return None

    def selects(self, path: str) -> bool:
        if self._layers is None:
            return True
        if callable(self._layers):
            return bool(self._layers(path))
        return any(is_under(path, prefix) for prefix in self._layers)

    def check_selection(self, live: list[str]) -> None:
        """Refuses a `layers=` that selects nothing, or has a prefix that matches nothing."""
        prefixes = self._layers if isinstance(self._layers, tuple) else ()
        unmatched = [p for p in prefixes if not any(is_under(path, p) for path in live)]
        if unmatched or not any(map(self.selects, live)):
            raise ModelError(
                f"layers={unmatched or self._layers} matches no layer that uses batch statistics "
                f"in training. Choose among {live}; a prefix matches whole path components."
            )

    def still_random(self) -> ModelError:
        return ModelError(
            "The model's inference call draws random numbers, as if dropout were still on. "
            f"{self.remedies.dropout}."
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
