"""The training inputs, as arrays or as a loader, and the draws from them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef
from jaxtyping import PRNGKeyArray

from mcbn_jax._base.pytrees import copy_host_arrays, shapes
from mcbn_jax._base.types import Inputs
from mcbn_jax._data.rows import _is_list_of_numbers, as_unread_rows, is_iterable_of_batches
from mcbn_jax.network import Stats
from mcbn_jax.predictor._columns import Columns, columns_of, lined_up
from mcbn_jax.predictor._model import Model
from mcbn_jax.sampling import collect_stats, sample_stats

DEFAULT_DRAWS = 128


class Training(NamedTuple):
    """`x_train`, read.

    Attributes:
        rows: All rows of arrays, or a loader's first batch.
        batches: All batches of a loader, which have yet to be read. None for arrays.
        columns: The names of its columns, or failing those of the validation inputs'.
    """

    rows: Inputs
    batches: Iterator[Inputs] | None
    columns: Columns


def _structure(x: Inputs) -> PyTreeDef:
    return jax.tree.structure(x, is_leaf=_is_list_of_numbers)


def is_loader(x_train: object, x_val: Inputs) -> bool:
    """A list holds batches, unless it has the form of the validation inputs."""
    if isinstance(x_train, list):
        return _structure(x_train) != _structure(x_val)
    return is_iterable_of_batches(x_train)


def read_arrays(x_train: Inputs, x_val: Inputs, batch_size: int) -> Training:
    _check_form(x_train, x_val, "x_train", "Pass inputs only, and both in one form.")
    rows, num_rows = as_unread_rows(x_train, "x_train")
    if batch_size > num_rows:
        raise ValueError(
            f"batch_size is {batch_size}, but x_train has only {num_rows} rows. Lower batch_size "
            "or pass more rows."
        )
    return Training(rows, None, _columns(x_train, x_val))


def read_loader(loader: Iterable[Inputs], x_val: Inputs, batch_size: int) -> Training:
    """Reads the first batch, and leaves the others to `draw`."""
    batches = (_in_the_form_of(x_val, batch) for batch in loader)
    first = next(batches, None)
    if first is None:
        raise ValueError("x_train yields no batches. Was the iterator used up?")
    columns = _columns(first, x_val)
    rows, num_rows = as_unread_rows(first, "A batch of x_train")
    if num_rows != batch_size:
        raise ValueError(
            f"x_train yields batches of shape {shapes(rows)}, but batch_size is {batch_size}. The "
            "batch size sets the spread, so give both the one used in training. Single rows need "
            "stacking into one array."
        )
    rows = copy_host_arrays(rows)
    others = (lined_up(batch, columns, "A batch of x_train") for batch in batches)
    return Training(rows, itertools.chain([rows], others), columns)


def _in_the_form_of(x_val: Inputs, batch: Any) -> Inputs:
    """PyTorch's loaders yield a list for a tuple, and `[x]` for a dataset of one tensor."""
    if isinstance(batch, list) and _structure(batch) != _structure(x_val):
        batch = batch[0] if len(batch) == 1 and not isinstance(x_val, tuple) else tuple(batch)
    remedy = "If the loader yields targets too, leave them out, as in (x for x, _ in loader)."
    _check_form(batch, x_val, "A batch of x_train", remedy)
    return batch


def _check_form(x: Inputs, x_val: Inputs, name: str, remedy: str) -> None:
    if _structure(x) != _structure(x_val):
        raise ValueError(
            f"{name} has the form {_structure(x)}, but x_val has {_structure(x_val)}. {remedy}"
        )


def _columns(x_train: Inputs, x_val: Inputs) -> Columns:
    pairs = zip(columns_of(x_train), columns_of(x_val), strict=True)
    return tuple(of_training or of_validation for of_training, of_validation in pairs)


def draw(
    key: PRNGKeyArray, model: Model, training: Training, batch_size: int, num_samples: int | None
) -> Stats:
    """Without `num_samples`, a loader may run out before the default number."""
    if training.batches is None:
        return sample_stats(
            key,
            model.net,
            model.params,
            training.rows,
            batch_size=batch_size,
            num_samples=num_samples or DEFAULT_DRAWS,
            **model.keywords,
        )
    batches = training.batches
    if num_samples is None:
        batches = itertools.islice(batches, DEFAULT_DRAWS)
    return collect_stats(
        model.net, model.params, batches, num_samples=num_samples, **model.keywords
    )
