"""Writing and reading a whole file, for `save`, `load` and the methods of those names."""

import os

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import Params
from mcbn_jax._checks.settings import as_count
from mcbn_jax.storage import _archive, _format
from mcbn_jax.storage._contents import JSON, Attachment, Contents

__all__ = ["JSON", "Attachment", "Contents", "read", "write"]


def write(path: str | os.PathLike[str], contents: Contents, params: Params) -> None:
    """Checks the contents and writes them atomically, with the fingerprint of any `params`."""
    if not is_concrete(contents, params):
        raise TypeError("save writes concrete arrays. Call it outside jit.")
    _archive.write(os.fspath(path), _format.encode(contents, params))


def read(path: str | os.PathLike[str], params: Params, max_bytes: int) -> Contents:
    """The checked contents. A refusal is a `ValueError` that starts with "Cannot load <path>:"."""
    max_bytes = as_count(max_bytes, "max_bytes")
    if _archive.is_special(path):  # Opening a pipe would wait for a writer.
        raise ValueError(
            f"Cannot load {os.fspath(path)}: it is a pipe, a socket or a device. Pass the path of "
            "a regular file."
        )
    with open(path, "rb") as file:
        try:
            return _format.decode(_archive.read(file, max_bytes), params)
        except _archive.BadFileError as error:
            raise ValueError(f"Cannot load {os.fspath(path)}: {error}") from error.__cause__
