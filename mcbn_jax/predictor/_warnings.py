"""Holding warnings back, until it is known whether they concern the user."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Holds the library's warnings back. The list has their messages once the block ends."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield messages
    for each in caught:
        if each.category is UserWarning:
            messages.append(str(each.message))
        else:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
