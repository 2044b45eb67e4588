"""Refusals of a model, and of inputs that it cannot take."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from mcbn_jax._base.pytrees import shapes
from mcbn_jax._base.types import Inputs
from mcbn_jax.network import Network


class ModelError(ValueError):
    """A refusal that already names its cause and remedy, and so passes through `explained`."""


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


def missing_row_axis(name: str, rows: Inputs, symptom: str) -> ModelError:
    return ModelError(
        f"The model cannot take {name} of shape {shapes(rows)} as a batch of rows: {symptom} "
        f"{name} needs a leading row axis and the features that params were made for. For a "
        f"single row pass {name}[None]; for rows of one feature, {name}[:, None]."
    )


@contextmanager
def explained(name: str, rows: Inputs) -> Iterator[None]:
    """Says which input the model was traced on when it failed. Frameworks raise all kinds."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        if isinstance(error, TypeError) and re.search(r"\(\) (missing|got|takes) ", str(error)):
            raise ModelError(
                f"The model's call does not fit its arguments: {error}. {name} holds inputs only, "
                "no targets, and a tuple is passed as several arguments. Give any other argument "
                "in both train_kwargs and eval_kwargs."
            ) from error
        raise missing_row_axis(
            name, rows, f"it raised {type(error).__name__}: {error}\n"
        ) from error
