"""Cautions for the user: a warning at the user's own line, or a value for a caller who collects."""

import enum
import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_PACKAGE = __name__.partition(".")[0]


class Topic(enum.Enum):
    """What a caution is about, for a caller that acts on it."""

    OTHER = enum.auto()
    AT_BOUND = enum.auto()
    DRAWS_DISAGREE = enum.auto()
    FEW_MISSES = enum.auto()
    OUTLIERS = enum.auto()


class Caution(NamedTuple):
    """Its words and its topic, and any rows of an argument that it is about."""

    message: str
    topic: Topic
    argument: str
    rows: Sequence[int]


_collected: ContextVar[list[Caution] | None] = ContextVar("mcbn_cautions", default=None)


def warn(
    message: str, topic: Topic = Topic.OTHER, argument: str = "", rows: Sequence[int] = ()
) -> None:
    """Warns at the user's line, however deep in the library, unless `collecting` encloses it."""
    collected = _collected.get()
    if collected is not None:
        collected.append(Caution(message, topic, argument, rows))
        return
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == _PACKAGE:
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


@contextmanager
def collecting() -> Iterator[list[Caution]]:
    """Gives the block's cautions as a list, for a caller that knows which concern the user."""
    cautions: list[Caution] = []
    token = _collected.set(cautions)
    try:
        yield cautions
    finally:
        _collected.reset(token)
