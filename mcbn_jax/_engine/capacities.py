"""The sizes that requests are padded to: 32 rows, 128, and every power of two from there."""

from collections.abc import Iterator

# Up to here a request is so quick that padding it and cutting the result would show in its time.
MOST_UNPADDED_ROWS = 8
# The small capacities are far apart, since a program is dear and so few added rows are cheap.
_SMALL_CAPACITIES = (32, 128)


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
