"""Choosing sizes: the rows that a request is padded to, and the tile that is evaluated at once."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from mcbn_jax._checks.limits import check_working_size

MIB = 2**20
_CPU_BUDGET = 64 * MIB
_ACCELERATOR_BUDGET = 1024 * MIB
# A tile much smaller than the weights spends its time reading them, so a large model gets more.
_BUDGET_IN_WEIGHTS = 4
# A tile that the user chose may take this many default budgets: 4 GiB on a CPU, 64 GiB elsewhere.
_BUDGETS_FOR_A_CHOSEN_TILE = 64
# XLA's buffers can take twice a tile's estimated size, and a third share is for `Cost.stored`.
_SHARES_OF_THE_BUDGET = 3
# On a CPU, a dense net is fastest near this many rows; a convolutional one takes all that fit.
_CPU_MAX_ROWS = 8192
# Draws fill a tile up to here: enough for XLA to use every core, and little enough for the cache.
_CPU_WORKING_SET = 5 * MIB
# A product of this many draws with as many rows runs at the processor's full rate.
_MANY_DRAWS = 512
# Starting a tile's operations takes about as long as computing this many bytes of activations.
_CPU_START = 8 * 1024
_ACCELERATOR_START = 16 * MIB
# From about this many bytes of activations on, XLA shares a tile's operations among the cores.
_CPU_SHARED_WORK = 3 * MIB // 2
# Below this many rows, convolutions run at least as fast on many draws of a single row.
_CPU_MANY_ROWS = 32
# A tile's start includes reading the weights: this many bytes, in the time of computing one.
_WEIGHTS_READ_PER_BYTE = 64
# A loop that stops after half of this many steps wastes at most an eighth of its work.
_MOST_STEPS = 16
# Up to here a request is so quick that padding it and cutting the result would show in its time.
MOST_UNPADDED_ROWS = 8
# The small capacities are far apart, since a program is dear and so few added rows are cheap.
_SMALL_CAPACITIES = (32, 128)


class Tile(NamedTuple):
    draws: int
    rows: int

    def bytes(self, cost: "Cost") -> int:
        return self.rows * (self.draws * cost.per_pair + cost.per_row)


class Cost(NamedTuple):
    """Bytes of working memory.

    Attributes:
        per_pair: For each draw of each row.
        per_row: For each row's work that no draw affects, and for its running summary.
        stored: For each row's finished outputs, which need not stay in a cache.
        weights: Of the model. They are no part of the budget, but every tile reads them anew.
        prepared: The part of `per_row` that every tile of draws reads anew.
    """

    per_pair: int
    per_row: int
    stored: int = 0
    weights: int = 0
    prepared: int = 0


def budget_for(memory_budget: int | None, platform: str, weight_bytes: int = 0) -> int:
    if platform != "cpu":
        return memory_budget or _ACCELERATOR_BUDGET
    for_a_large_model = min(_BUDGET_IN_WEIGHTS * weight_bytes, _ACCELERATOR_BUDGET)
    return memory_budget or max(_CPU_BUDGET, for_a_large_model)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def tile_size(total: int, limit: int) -> int:
    """The smallest tile that needs no more steps than one of `limit`: 10 rows, limit 8 -> 5."""
    if total == 0:
        return 0
    num_steps = ceil_div(total, max(1, limit))
    return ceil_div(total, num_steps)


def choose_tile(num_draws: int, num_rows: int, cost: Cost, platform: str, budget: int) -> Tile:
    """A tile within the budget, but never less than one draw of one row."""
    room = budget // _SHARES_OF_THE_BUDGET
    if cost.prepared > cost.per_pair:
        return _with_draws_first(num_draws, num_rows, cost, platform, room)
    # Rows come first. They enlarge the model's own products, where draws add an axis to all else.
    most_rows = room // max(cost.per_pair + cost.per_row, cost.stored)
    if platform == "cpu":
        most_rows = min(most_rows, _CPU_MAX_ROWS)
        room = min(room, max(_CPU_WORKING_SET, cost.weights))
    rows = tile_size(num_rows, most_rows)
    most_draws = (room // rows - cost.per_row) // cost.per_pair
    return Tile(tile_size(num_draws, most_draws), rows)


def _with_draws_first(num_draws: int, num_rows: int, cost: Cost, platform: str, room: int) -> Tile:
    """Where a draw does less than read what was prepared for a row, as after `linearize`."""
    draws = tile_size(num_draws, min(_MANY_DRAWS, (room - cost.per_row) // cost.per_pair))
    most_rows = room // max(draws * cost.per_pair + cost.per_row, cost.stored)
    if platform == "cpu":
        most_rows = min(most_rows, _CPU_MAX_ROWS, _CPU_WORKING_SET // (draws * cost.per_pair))
    return Tile(draws, tile_size(num_rows, most_rows))


def rows_per_step(num_draws: int, span: int, cost: Cost, platform: str) -> int:
    """The most rows in a tile, for a loop that is likely to stop in the second half of `span` rows.

    Each step costs a start, and the last step wastes up to a tile. The sum of the two is least
    where the number of steps is the square root of the whole work, measured in starts.
    """
    start = _CPU_START if platform == "cpu" else _ACCELERATOR_START
    start += cost.weights // _WEIGHTS_READ_PER_BYTE
    work_per_row = num_draws * cost.per_pair + cost.per_row
    num_steps = min(math.isqrt(span * work_per_row // start), _MOST_STEPS)
    rows = ceil_div(span, max(1, num_steps))
    if platform != "cpu":
        return rows
    is_one_row_enough = work_per_row >= max(_CPU_SHARED_WORK, _MOST_STEPS * start)
    if is_one_row_enough and rows < _CPU_MANY_ROWS:
        return 1
    # Smaller tiles would leave cores idle that the same rows in one tile keep busy.
    rows_for_all_cores = next_power_of_two(ceil_div(_CPU_SHARED_WORK, work_per_row))
    return max(rows, rows_for_all_cores) if rows_for_all_cores < span else rows


def check_tile(tile: Tile, cost: Cost, platform: str, budget: int) -> None:
    """Refuses a tile of the user's that is far too large for the memory."""
    if tile == (1, 1):
        return  # There is no smaller one.
    check_working_size(
        tile.bytes(cost),
        _BUDGETS_FOR_A_CHOSEN_TILE * budget_for(None, platform),
        budget,
        f"A tile of {tile.draws:,} draws and {tile.rows:,} rows",
        "Leave out tile, or pass a smaller one",
    )


def next_power_of_two(number: int) -> int:
    """5 -> 8, and 8 -> 8."""
    return 1 << (number - 1).bit_length()


def capacity_for(num_rows: int) -> int:
    """9 -> 32, 100 -> 128, and 129 -> 256."""
    for capacity in _SMALL_CAPACITIES:
        if num_rows <= capacity:
            return capacity
    return next_power_of_two(num_rows)


def rows_below(capacity: int) -> int:
    """The largest request that is not padded to `capacity`, but to less or not at all."""
    if capacity in _SMALL_CAPACITIES:
        return (MOST_UNPADDED_ROWS, *_SMALL_CAPACITIES)[_SMALL_CAPACITIES.index(capacity)]
    return capacity // 2


def size_classes(max_rows: int) -> Iterator[range]:
    """All sizes up to `max_rows`, in ranges that are treated alike. A power of two stands alone."""
    start = 0
    while start <= max_rows:
        power = next_power_of_two(start)
        stop = start + 1 if start <= MOST_UNPADDED_ROWS or start == power else power
        yield range(start, min(stop, max_rows + 1))
        start = stop
