"""Reading the inputs of one model, in whatever form they come.

Some forms have several meanings. A list may be the model's one argument, PyTorch's form of a tuple,
or single rows. The last array of a loader's batch may be an input or the targets. The model settles
it: the first reading that it takes counts, and "as it came" is always the first.
"""

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeAlias

import jax
import numpy as np

from mcbn_jax._base.pytrees import copy_host_arrays, length
from mcbn_jax._base.types import AnyArray, ArrayLike, Inputs, PyTree
from mcbn_jax._data import frames, loaders
from mcbn_jax._data.arrays import as_array
from mcbn_jax._data.frames import Columns, Names
from mcbn_jax._data.rows import (
    as_arrays,
    as_rows,
    as_uncopied_rows,
    columns_of,
    holds_records,
    is_list_of_numbers,
    is_plain,
    lined_up,
    num_arrays,
)

_Reading: TypeAlias = Callable[[PyTree], Inputs]
"""Picks the inputs out of what the user gave."""


class Reply(enum.Enum):
    """What a model says to some inputs."""

    TAKES = enum.auto()
    OTHER_FORM = enum.auto()  # It takes other arguments, so these may include the targets.
    FAILS = enum.auto()  # It takes such arguments, but not these arrays.


class ArgumentNames(NamedTuple):
    """The user's names for some inputs, their targets and their mask."""

    x: str = "x"
    y: str = "y"
    where: str = "where"


TRAINING = ArgumentNames("x_train", "y_train", "where_train")
VALIDATION = ArgumentNames("x_val", "y_val", "where")


class Data(NamedTuple):
    """Rows, any targets, and the names of their columns.

    Attributes:
        x: The inputs. A memory map among them is still on disk.
        columns: The names in `x`, or those that the reader knew.
        y: The targets, which `targets` has yet to check.
        where: Their mask, likewise.
        outputs: The names in `y`, or those that the reader knew.
    """

    x: Inputs
    columns: Columns
    y: PyTree = None
    where: ArrayLike | None = None
    outputs: Names | None = None


@dataclass(frozen=True)
class Reader:
    """Reads inputs for one model. `diagnose.reader_for` makes one from a network.

    Attributes:
        ask: What the model says to rows. It is asked only about forms with several meanings.
        columns: The names by which frames of inputs are lined up.
        outputs: The same for frames of targets.
    """

    ask: Callable[[Inputs], Reply]
    columns: Columns = ()
    outputs: Names | None = None

    @classmethod
    def like(cls, example: Inputs, columns: Columns) -> Self:
        """For a model that takes what is nested as `example` is, and has as many axes."""

        def ask(rows: Inputs) -> Reply:
            is_alike = jax.tree.map(np.ndim, rows) == jax.tree.map(np.ndim, example)
            return Reply.TAKES if is_alike else Reply.OTHER_FORM

        return cls(ask, columns if any(columns) else ())

    def with_columns_of(self, data: Data) -> Self:
        """A reader that lines frames up with those of `data`."""
        return replace(self, columns=data.columns, outputs=data.outputs)

    def rows(self, x: Inputs, name: str) -> Inputs:
        """The rows, ready for a compiled program. A loader is read whole."""
        return as_rows(self.uncopied_rows(x, name), name)[0]

    def uncopied_rows(self, x: Inputs, name: str) -> Inputs:
        """Like `rows`, but arrays are not copied, so a memory map stays on disk."""
        return x if is_plain(x) else self.data(x, name).x

    def data(self, x: Inputs, name: str) -> Data:
        """`uncopied_rows`, with the names of their columns."""
        if loaders.is_loader(x):
            return gathered(self.batches(x, name), name)
        return self._inputs(self._in_the_models_form(x, name), name)

    def labelled(
        self, x: Inputs, y: ArrayLike | None, where: ArrayLike | None, names: ArgumentNames
    ) -> Data:
        """Inputs and their targets: given apart, or with `y=None` by a loader of pairs."""
        if loaders.is_loader(x) or (y is None and isinstance(x, list)):
            check_unaccompanied(y, where, names)
            return gathered(self.batches(x, names.x, labelled=True), names.x)
        if y is None:
            raise TypeError(
                f"{names.y} is None, but {names.x} is no loader of (inputs, targets). Pass the "
                f"targets as {names.y}."
            )
        return self._with_targets(self.data(x, names.x), y, where, names.y)

    def batches(
        self, loader: Iterable[PyTree], name: str, *, labelled: bool = False
    ) -> Iterator[Data]:
        """Copies of a loader's batches, read as the first is, and lined up with it.

        Args:
            loader: Yields inputs, or `(inputs, targets)`, or `(*inputs, targets)`.
            name: The user's name for it.
            labelled: Whether it must yield targets. If not, any that it yields are dropped.
        """
        reader, reading = self, None
        for batch in loader:
            if labelled and (not isinstance(batch, list | tuple) or len(batch) < 2):
                raise TypeError(
                    f"{name} must yield (inputs, targets), since its targets are not given apart, "
                    f"but it yields a {type(batch).__name__} without them."
                )
            reading = reading or self._reading_of_a_batch(batch, name, labelled)
            data = reader._inputs(reading(batch), name)
            data = data._replace(x=as_rows(data.x, name)[0])
            if labelled:
                data = reader._with_targets(data, batch[-1], None, name)
                data = data._replace(y=_targets_of_a_batch(data, name))
            reader = reader.with_columns_of(data)
            yield data

    def holds_batches(self, x: Inputs, name: str) -> bool:
        """Whether it is a loader, or a list of batches that is not itself an input of the model."""
        if not _is_list(x):
            return loaders.is_loader(x)
        if self._reply(x, name) is Reply.TAKES:
            return False
        reading = self._reading_of_a_batch(x[0], name, labelled=False)
        return self._reply(reading(x[0]), name) is Reply.TAKES

    def _inputs(self, x: Inputs, name: str) -> Data:
        x = lined_up(x, self.columns, name)
        both = itertools.zip_longest(self.columns, columns_of(x))
        return Data(as_uncopied_rows(x, name)[0], tuple(known or found for known, found in both))

    def _with_targets(self, data: Data, y: ArrayLike, where: ArrayLike | None, name: str) -> Data:
        outputs = self.outputs or frames.names_of(y)
        y = frames.in_order(y, outputs, name)
        return data._replace(y=y, where=frames.mask_in_order(where, outputs), outputs=outputs)

    def _in_the_models_form(self, x: Inputs, name: str) -> Inputs:
        if not self.columns and frames.as_series(x) is not None:
            values = as_array(x, name)
            readings = (values, values[None], values[:, None])
            return next((each for each in readings if self.ask(each) is Reply.TAKES), values)
        if not _is_list(x) or holds_records(x, self.columns):
            return x
        for reading in (x, _as_arguments(x)):
            if self._reply(reading, name) is Reply.TAKES:
                return reading
        if self.holds_batches(x, name):  # Or sequences, which a dense model takes for batches too.
            raise TypeError(
                f"{name} is a list whose entries could be batches or single rows. For batches pass "
                f"iter({name}), and for rows np.stack({name})."
            )
        entries = [as_arrays(entry, name) for entry in x]
        shapes = {getattr(entry, "shape", None) for entry in entries}
        if len(shapes) > 1 or None in shapes:
            return x
        stacked = as_array(entries, name)
        return stacked if self.ask(stacked) is Reply.TAKES else x

    def _reading_of_a_batch(self, batch: PyTree, name: str, labelled: bool) -> _Reading:
        if not labelled and not _is_sequence(batch):
            return _as_it_came
        readings: list[_Reading] = [] if labelled else [_as_it_came, _as_arguments]
        # A faulty optional input, such as a mask, must not pass for targets and be dropped.
        may_hold_targets = labelled or self._reply(tuple(batch), name) is Reply.OTHER_FORM
        if len(batch) > 1 and may_hold_targets:
            readings += [_without_targets, _arguments_without_targets]
        replies: dict[Reply, _Reading] = {}
        for reading in readings:
            reply = self._reply(reading(batch), name)
            if reply is Reply.TAKES:
                return reading
            replies.setdefault(reply, reading)
        return replies.get(Reply.FAILS, readings[0])  # Its error tells the user most.

    def _reply(self, x: Inputs, name: str) -> Reply:
        if self.columns and num_arrays(x, self.columns) != len(self.columns):
            return Reply.OTHER_FORM
        arrays = as_arrays(lined_up(x, self.columns, name), name)
        lengths = {array.shape[:1] for array in jax.tree.leaves(arrays)}
        return self.ask(arrays) if len(lengths) == 1 and () not in lengths else Reply.FAILS


def check_unaccompanied(y: ArrayLike | None, where: ArrayLike | None, names: ArgumentNames) -> None:
    """Refuses arrays beside a loader, since it may shuffle its rows."""
    for name, value in ((names.y, y), (names.where, where)):
        if value is not None:
            raise ValueError(
                f"{names.x} is a loader, so its rows cannot be lined up with {name}. Pass "
                f"{names.x} as arrays or memory maps, or have it yield (inputs, targets) and pass "
                f"None as {name}."
            )


def _targets_of_a_batch(batch: Data, name: str) -> AnyArray:
    y = as_array(batch.y, f"The targets of {name}")
    if y.shape[:1] != (length(batch.x),):
        raise ValueError(
            f"{name} yields {length(batch.x)} rows with targets of shape {y.shape}. Each batch "
            "needs one for each row, as its last entry."
        )
    return copy_host_arrays(y)


def gathered(
    batches: Iterator[Data],
    name: str,
    join: Callable[[Iterable[PyTree], str], PyTree] = loaders.whole,
) -> Data:
    """A loader's batches as one. `join` says how many to read."""
    first = next(batches, None)
    if first is None:
        raise ValueError(f"{name} yields no batches. Was the iterator used up?")
    x, y = join(((batch.x, batch.y) for batch in itertools.chain([first], batches)), name)
    return first._replace(x=x, y=y)


def _is_list(x: PyTree) -> bool:
    """Whether it is a list that holds arrays, and does not itself stand for one."""
    return isinstance(x, list) and not is_list_of_numbers(x)


def _is_sequence(x: PyTree) -> bool:
    return _is_list(x) or type(x) is tuple


def _as_it_came(batch: PyTree) -> Inputs:
    return batch


def _as_arguments(batch: PyTree) -> Inputs:
    """PyTorch's loaders yield a list for a tuple, and `[x]` for a dataset of one tensor."""
    if not _is_sequence(batch):
        return batch
    return batch[0] if len(batch) == 1 else tuple(batch)


def _without_targets(batch: PyTree) -> Inputs:
    return batch[0] if len(batch) == 2 else batch[:-1]


def _arguments_without_targets(batch: PyTree) -> Inputs:
    return _as_arguments(_without_targets(batch))
