"""Watching a stream: the p-values of its batches add up to one alarm."""

import os
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from mcbn_jax._base import pytrees
from mcbn_jax._base.display import brief
from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete, shapes, unsharded
from mcbn_jax._base.types import AnyArray, Count, Inputs, Params
from mcbn_jax._checks.checksums import crc
from mcbn_jax._checks.settings import as_count
from mcbn_jax._data.chunks import chunks
from mcbn_jax.network import Network
from mcbn_jax.sampling._batch_stats import are_finite, not_finite
from mcbn_jax.shift._detect import unchecked_detection
from mcbn_jax.shift._monitor import Monitor, check_type, check_weights, has_its_weights, read_rows
from mcbn_jax.storage import _format
from mcbn_jax.storage._archive import BadFileError
from mcbn_jax.storage._codec import build, stored
from mcbn_jax.storage._draws import check_concrete

# Bets on a large shift and on a small one. With a power near 1, a bet would also win on the slight
# bias that every monitor has from its own reference rows, and false alarms would come early.
_POWERS = np.array([0.05, 0.3])
_MOST_EVIDENCE = 1e30


@stored("watch_state")
class _State(NamedTuple):
    """All that a batch changes. `rows` has room for one batch, and the first `num_rows` wait."""

    sums: Float[AnyArray, " 2"]
    alarm: Bool[AnyArray, ""]
    p_value: Float[AnyArray, ""]
    num_batches: Int[AnyArray, ""]
    rows: list[AnyArray]
    num_rows: Int[AnyArray, ""]


@stored("watch", without=("monitor",))
@pytrees.register
@dataclass(frozen=True, repr=False, eq=False)
class Watch:
    """What a stream has shown so far. Get one from `watch`, and pass it through `observe`.

    It is an immutable pytree. **It and its file hold the rows that do not yet fill a batch.**

    Attributes:
        monitor: What the stream is compared with.
        run_length: The `evidence` that raises the alarm.
    """

    monitor: Monitor
    run_length: Float[AnyArray, ""]
    _state: _State
    _crc: UInt32[AnyArray, ""]  # Of the monitor's reference scores.

    @property
    def alarm(self) -> Bool[AnyArray, ""]:
        """Whether the evidence has ever reached `run_length`. To go on, start a new watch."""
        return self._state.alarm

    @property
    def evidence(self) -> Float[AnyArray, ""]:
        """For a shift that began at any earlier batch. On usual ones it keeps falling back."""
        return self._state.sums.mean(-1)

    @property
    def p_value(self) -> Float[AnyArray, ""]:
        """That of `detect` for the last whole batch, or 1 before the first."""
        return self._state.p_value

    @property
    def num_batches(self) -> Int[AnyArray, ""]:
        """How many batches were tested."""
        return self._state.num_batches

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all but the monitor as one `.npz` file at exactly `path`, atomically.

        Args:
            path: A regular file, or where one is to be.
        """
        self._save(path, None)

    @staticmethod
    def load(path: str | os.PathLike[str], monitor: Monitor, *, max_bytes: int = 2**31) -> "Watch":
        """Reads what `save` wrote. It runs no code from the file.

        Args:
            path: The file.
            monitor: The one that the watch was started with, loaded or not.
            max_bytes: As in `mcbn.load`.

        Returns:
            The watch, which goes on as the saved one would have.

        Raises:
            ValueError: If the file is damaged or no watch's, or is of another monitor.
        """
        check_type(monitor)
        with _format.reading(path, "watch", None, max_bytes) as record:
            loaded: Watch = build(record, monitor=monitor)
            if not loaded._may_be_of(monitor):
                raise BadFileError(
                    "it was saved for another monitor. Pass that one, or start again with "
                    "`shift.watch(monitor)`."
                )
            state, size = loaded._state, monitor.batch_size
            fits = shapes(state.rows) == [(size, *shape) for shape in monitor._row_shapes]
            if not (fits and 0 <= state.num_rows < size and loaded.run_length > 1):
                raise ValueError("its state does not suit its monitor")
        return loaded

    def _save(self, path: str | os.PathLike[str], params: Params) -> None:
        check_concrete(self)
        _format.save(path, self, "watch", params, monitor=self.monitor)

    def _may_be_of(self, monitor: Monitor) -> bool:
        """Under `jit` there is no telling."""
        if not is_concrete(self._crc, monitor._batches.reference):
            return True
        return bool(jax.device_get(self._crc) == crc(monitor._batches.reference))

    def __repr__(self) -> str:
        if not (isinstance(self.alarm, AnyArray) and is_concrete(self)):
            return "Watch(...)"
        return (
            f"Watch(alarm={brief(self.alarm)}, evidence={brief(self.evidence)}, "
            f"run_length={brief(self.run_length)}, num_batches={brief(self.num_batches)})"
        )


def watch(monitor: Monitor, run_length: int = 1000) -> Watch:
    """Starts to watch a stream of rows for a lasting shift.

    `observe` gathers the rows into batches of `monitor.batch_size`, and `detect` gives each a
    p-value p. The evidence is the statistic of Shiryaev and Roberts, averaged over two powers ε:

        R ← (R + 1) · ε · p^(ε - 1)        with ε = 0.05 and 0.3

    Since p is a rank, each bet is its mean over the step below p. All p up to `2 * batch_size /
    rows`, for the rows given to `fit`, are one step. On usual batches a bet returns 1 on average,
    so R takes at least `run_length` batches on average to reach `run_length`.

    Args:
        monitor: From `fit`.
        run_length: The least mean number of batches before a false alarm. It holds on average over
            monitors, if the rows are independent and drawn as those given to `fit` were.

    Returns:
        A `Watch` that has seen nothing.

    Examples:
        >>> monitor = mcbn.shift.fit(jax.random.key(0), net, params, x_train, batch_size=5)
        >>> watch = mcbn.shift.watch(monitor, run_length=1000)
        >>> watch = mcbn.shift.observe(net, params, watch, x_train[:23] + 10)
        >>> bool(watch.alarm), int(watch.num_batches)
        (True, 4)
    """
    check_type(monitor)
    if not is_concrete(monitor):
        raise TypeError("shift.watch cannot be traced. Call it outside jit, and pass the watch in.")
    why = "It is the mean number of batches between false alarms."
    run_length = as_count(run_length, "run_length", 2, why, maximum=10**12)
    # A monitor from a file of version 2 knows no types. Booleans give way to those of any rows.
    types = monitor._row_types or ["bool"] * len(monitor._row_shapes)
    pairs = zip(monitor._row_shapes, types, strict=True)
    real = monitor._batches.reference.dtype
    state = _State(
        sums=np.zeros(len(_POWERS), real),
        alarm=np.array(False),
        p_value=np.ones((), real),
        num_batches=np.zeros((), np.int32),
        rows=[np.zeros((monitor.batch_size, *shape), jnp.dtype(kind)) for shape, kind in pairs],
        num_rows=np.zeros((), np.int32),
    )
    fields = np.array(run_length, real), state, crc(monitor._batches.reference)
    return Watch(monitor, *jax.device_put(fields))


def observe(net: Network, params: Params, watch: Watch, x: Inputs) -> Watch:
    """Shows a watch the next rows of its stream. How they are cut into requests changes nothing.

    Each whole batch costs what `detect` does, and further rows wait for the next call. One program
    serves requests of every size. It runs under `jit` and `scan`.

    Args:
        net: The network.
        params: The weights that the monitor was fitted with.
        watch: From `watch`, or from the last call.
        x: Any number of rows, in any form that `detect` takes.

    Returns:
        The new watch. Read its `alarm`.

    Raises:
        ValueError: For a row that is not finite, and for other weights. The old watch is still
            good. A traced call raises the alarm instead, and its evidence is NaN.
    """
    check_watch(watch)
    x = read_rows(net, params, watch.monitor, x, "x")
    check_weights(has_its_weights(watch.monitor, params))
    size = watch.monitor.batch_size
    for number, (rows, count, _) in enumerate(chunks(x, size)):
        state, finite_rows = _take(net, params, watch, rows, np.array(count, np.int32))
        if is_concrete(finite_rows) and not np.asarray(finite_rows).all():
            raise not_finite(f"Row {number * size + np.asarray(finite_rows).argmin()} of x")
        watch = replace(watch, _state=state)
    return watch


def check_watch(watch: object) -> None:
    if not isinstance(watch, Watch):
        raise TypeError(
            f"watch must be a Watch, but got {type(watch).__name__}. Start one with "
            "`shift.watch(monitor)`."
        )


@jit(0)
def _take(
    net: Network, params: Params, watch: Watch, x: Inputs, count: Count
) -> tuple[_State, Bool[Array, " M"]]:
    """Adds the first `count` of a batch's worth of rows, and says which of all are finite."""
    state, size = watch._state, watch.monitor.batch_size
    leaves, structure = jax.tree.flatten(unsharded(x))
    total = state.num_rows + count
    places = jnp.arange(2 * size)
    sources = jnp.where(places < state.num_rows, places, places - state.num_rows + size)
    sources = jnp.where(places < total, sources, 2 * size)  # Zeros, so that no old row lingers.
    lined_up = [
        jnp.concatenate(pair).at[sources].get(mode="fill", fill_value=0)
        for pair in zip(state.rows, leaves, strict=True)
    ]
    state = state._replace(rows=[each[:size] for each in lined_up], num_rows=total % size)

    def tested(state: _State) -> _State:
        batch = jax.tree.unflatten(structure, state.rows)
        p_value = unchecked_detection(net, params, watch.monitor, batch).detection.p_value
        num_disjoint = max(watch.monitor._num_batched, len(watch.monitor._rows.reference)) // size
        sums = raised(state.sums, p_value, len(watch.monitor._batches.reference), num_disjoint)
        return state._replace(
            sums=sums,
            alarm=state.alarm | ~(sums.mean() < watch.run_length),
            p_value=p_value.astype(state.p_value.dtype),
            num_batches=state.num_batches + 1,
            rows=[each[size:] for each in lined_up],
        )

    return jax.lax.cond(total >= size, tested, lambda state: state, state), are_finite(x)


def raised(
    sums: Float[AnyArray, " 2"], p_value: Float[Array, ""], num_reference: int, num_disjoint: int
) -> Float[Array, " 2"]:
    """The sums after one more batch, whose p-value is a rank among so many reference scores.

    Those come from batches that overlap, and whose rows fill only `num_disjoint`. One odd row may
    set all the ranks in the lowest such share, so they get one bet.
    """
    num_ranks = num_reference + 1
    rank, lowest = jnp.round(p_value * num_ranks), max(num_ranks // max(num_disjoint, 2), 1)
    below, above = jnp.where(rank <= lowest, 0, rank - 1), jnp.maximum(rank, lowest)
    bets = ((above / num_ranks) ** _POWERS - (below / num_ranks) ** _POWERS) / (above - below)
    return jnp.minimum((sums + 1) * num_ranks * bets, _MOST_EVIDENCE).astype(sums.dtype)
