"""Refusals of a model, of inputs that it cannot take, and of a missing optional package."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import jax

from mcbn_jax._base.pytrees import shapes
from mcbn_jax._base.types import Inputs
from mcbn_jax._data.loaders import CUT_INTO_BATCHES
from mcbn_jax.network import Network

# No library has a class for shape errors, so they are told by their words.
_SHAPE_WORDS = re.compile(
    r"\b(shapes?|dimensions?|ndim|rank|axis|axes|broadcast\w*|reshape|indices|values to unpack)\b",
    re.IGNORECASE,
)
# Keras sets the cause in bold, and lists the shapes of the arguments after any error.
_KERAS_CAUSE = re.compile("\x1b\\[1m(.*?)\x1b\\[0m", re.DOTALL)


class ModelError(ValueError):
    """A refusal that already names its cause and remedy, and so passes through `explained`."""


class RowAxisError(ModelError):
    """The model does not take the first axis of its input for rows."""


class ArgumentsError(ModelError):
    """The model's signature does not take the arguments that it was called with."""

    def __init__(self, cause: str, remedy: str, name: str = "The input") -> None:
        super().__init__(
            f"The model's call does not fit its arguments: {cause}. {name} holds inputs only, no "
            f"targets, and a tuple is passed as several arguments. {remedy}."
        )
        self.cause = cause
        self.remedy = remedy


def no_batch_norm() -> ModelError:
    return ModelError(
        "The model has no batch normalization, so MCBN has nothing to draw. Use a model that was "
        "trained with BatchNorm layers; wrap a hand-written layer with `from_functions`."
    )


def check_network(net: object) -> None:
    if not isinstance(net, Network):
        raise TypeError(
            f"net must be a Network, but got {type(net).__name__}. Make one with "
            "`net = from_linen(module)` or `net, params = from_nnx(model)`."
        )


def missing_row_axis(name: str, rows: Inputs, symptom: str) -> RowAxisError:
    each = "batch" if name == "batches" else name  # A loader cannot be indexed.
    return RowAxisError(
        f"The model cannot take {name} of shape {shapes(rows)} as a batch of rows: {symptom} "
        f"{name} needs a leading row axis and the features that params were made for. For a "
        f"single row pass {each}[None]; for rows of one feature, {each}[:, None]."
    )


@contextmanager
def explained(name: str, rows: Inputs) -> Iterator[None]:
    """Blames a shape error of the model on `rows`. Any other error passes through, with a note."""
    try:
        yield
    except ArgumentsError as error:
        raise ArgumentsError(error.cause, error.remedy, name) from error.__cause__
    except ModelError:
        raise
    except Exception as error:
        if _is_about_shapes(error):
            symptom = f"it raised {type(error).__name__}: {error}\n"
            raise missing_row_axis(name, rows, symptom) from error
        error.add_note(
            f"mcbn_jax was tracing the model on rows of {name}, of shape {shapes(rows)}, whose "
            "first axis it takes for the rows."
        )
        raise


@contextmanager
def suspecting_rows(batches: object, batch: Inputs) -> Iterator[None]:
    """Adds the remedy to a refusal of a `batch` that may be a single row of `batches`."""
    try:
        yield
    except ModelError as error:
        if hasattr(batches, "shape") or all(leaf.ndim == 1 for leaf in jax.tree.leaves(batch)):
            error.add_note(f"Does batches yield single rows? {CUT_INTO_BATCHES}")
        raise


def _is_about_shapes(error: Exception) -> bool:
    if "Shape" in type(error).__name__:  # Flax's errors are neither TypeErrors nor ValueErrors.
        return True
    is_about_tracing = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
    if is_about_tracing or not isinstance(error, TypeError | ValueError | IndexError):
        return False
    in_keras = _KERAS_CAUSE.search(str(error))
    message = in_keras[1] if in_keras else str(error)
    if re.search("concrete|static|keyword argument", message, re.IGNORECASE):
        return False  # Such a message may mention a shape or an axis in passing.
    return bool(_SHAPE_WORDS.search(message) and re.search(r"\d|\(\)", message))


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional package, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with the `{extra}` extra. In a checkout of "
            f"mcbn-jax, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
