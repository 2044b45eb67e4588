"""Refusals of a model, of inputs that it cannot take, and of a missing optional package."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mcbn_jax._base.pytrees import abstract_rows, length, shapes
from mcbn_jax._base.types import Inputs, Params, Shapes
from mcbn_jax._data.loaders import CUT_INTO_BATCHES
from mcbn_jax.network import Network

# By the package that defines a model's class, or one of its bases.
_ADAPTERS = {
    "flax.linen": "net = from_linen(module)",
    "flax.nnx": "net, params = from_nnx(model)",
    "haiku": "net = from_haiku(transformed)",
    "equinox": "net, params = from_equinox(model, state)",
    "keras": "net, params = from_keras(model)",
    "torch": "net, params = from_torch(module, example)",
}


class ModelError(ValueError):
    """A refusal of ours, which names its cause and remedy."""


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
        raise TypeError(f"net must be a Network, but got {type(net).__name__}. {how_to_adapt(net)}")


def how_to_adapt(model: object) -> str:
    """A sentence that names the adapter for the model's framework."""
    for cls in type(model).__mro__:
        for package, call in _ADAPTERS.items():
            if f"{cls.__module__}.".startswith(f"{package}."):
                return f"For this model use `{call}`."
    return (
        "Make a network with your framework's adapter, as in `net = from_linen(module)` or "
        "`net, params = from_torch(module, example)`, or with `from_functions`."
    )


class Trial(NamedTuple):
    """A piece of work, `run(params, rows)`, to repeat on other shapes once it has failed."""

    run: Callable[[Params, Inputs], object]
    params: Params

    def succeeds(self, rows: Inputs, change: Callable[[Params], Params] = lambda p: p) -> bool:
        """Whether it can be traced on such rows. A model has no other way to say what it takes."""

        def trace(rows: Inputs) -> None:
            self.run(change(self.params), rows)

        try:
            jax.eval_shape(trace, rows)
        except Exception:
            return False
        return True


@contextmanager
def explained(name: str, rows: Inputs, trial: Trial | None = None) -> Iterator[None]:
    """Lets an error of the model through with a note, unless `rows` prove to lack an axis.

    Args:
        name: The user's name for the rows.
        rows: Those that the model is traced on in the block.
        trial: What the block does. If it succeeds once the rows have one more axis, the error
            becomes a `ModelError` that says where to put it.
    """
    try:
        yield
    except ArgumentsError as error:
        raise ArgumentsError(error.cause, error.remedy, name) from error.__cause__
    except Exception as error:
        if trial and (remedies := _axis_remedies(name, rows, trial)):
            raise ModelError(
                f"The model cannot take {name} of shape {shapes(rows)} as a batch of rows. "
                f"{type(error).__name__}: {error}\n{name} needs a leading row axis, and behind it "
                f"the axes that the model was made for. Pass {' or '.join(remedies)}, after "
                "np.asarray if it is a list or a frame."
            ) from error
        if trial and trial.succeeds(abstract_rows(rows, length(rows)), _first_member):
            error.add_note(
                "Every array of params has one axis too many, as in a stacked ensemble. Pass one "
                "member, as in jax.tree.map(lambda a: a[0], params), or jax.vmap over them."
            )
        elif not isinstance(error, ModelError):
            error.add_note(
                f"mcbn_jax was tracing the model on some rows of {name}, of shape {shapes(rows)}, "
                "whose first axis it takes for the rows."
            )
        raise


def _first_member(params: Params) -> Params:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[0], params)


def _axis_remedies(name: str, rows: Inputs, trial: Trial) -> list[str]:
    """Each way to add an axis to `rows` with which the trial succeeds."""
    each = "batch" if name == "batches" else name  # A loader cannot be indexed.
    if not hasattr(rows, "shape"):
        each = f"each array of {each} as array"
    ways = {0: "[None] for a single row", 1: "[:, None] for rows of one feature"}
    if any(len(leaf.shape) > 1 for leaf in jax.tree.leaves(rows)):
        ways[-1] = "[..., None] for rows of one channel"
    return [each + way for axis, way in ways.items() if trial.succeeds(with_new_axis(rows, axis))]


def with_new_axis(rows: Inputs, axis: int) -> Shapes:
    """The shapes of two rows like those of `np.expand_dims(rows, axis)`."""

    def expanded(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        at = axis % (len(leaf.shape) + 1)
        return jax.ShapeDtypeStruct((*leaf.shape[:at], 1, *leaf.shape[at:]), leaf.dtype)

    return abstract_rows(jax.tree.map(expanded, rows), 2)


@contextmanager
def suspecting_rows(batches: object, batch: Inputs) -> Iterator[None]:
    """Adds the remedy to a refusal of a `batch` that may be a single row of `batches`."""
    try:
        yield
    except ModelError as error:
        if hasattr(batches, "shape") or all(leaf.ndim == 1 for leaf in jax.tree.leaves(batch)):
            error.add_note(f"Does batches yield single rows? {CUT_INTO_BATCHES}")
        raise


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
