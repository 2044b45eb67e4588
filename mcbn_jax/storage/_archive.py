"""An `.npz` file that is written atomically, and read without trusting what it declares."""

import contextlib
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

Arrays: TypeAlias = dict[str, np.ndarray]
RESAVE = "Copy the file again, or write it anew with `save`."


class BadFileError(ValueError):
    """The cause and the remedy, to which `reading` adds the file's name."""


def _is_special(path: str | os.PathLike[str]) -> bool:
    """Whether it is a pipe, a socket or a device."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """Writes beside `path` and renames. It is a string, since a `Path` forgets a final slash."""
    if os.path.isdir(path) or os.path.basename(path) in ("", os.curdir, os.pardir):
        raise ValueError(f"Cannot save to {path}: it is a folder. Pass the path of a file.")
    if _is_special(path):
        raise ValueError(
            f"Cannot save to {path}: it is a pipe, a socket or a device, which saving would "
            "replace. Pass the path of a regular file."
        )
    target = Path(path).resolve()  # Through a link, as a plain write would go.
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            with contextlib.suppress(OSError):  # Some mounts have no modes, and refuse chmod.
                shutil.copymode(target, partial)
        os.replace(partial, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, path) from error
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], max_bytes: int) -> Arrays:
    if _is_special(path):  # Opening a pipe would wait for a writer.
        raise BadFileError("it is a pipe, a socket or a device. Pass the path of a regular file.")
    with open(path, "rb") as file:
        return _arrays(file, max_bytes)


def _arrays(file: IO[bytes], max_bytes: int) -> Arrays:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            declared = sum(max(m.file_size, _declared_bytes(archive, m)) for m in members)
            if declared > max_bytes:
                raise BadFileError(
                    f"it declares {declared:,} bytes, which is past the limit of {max_bytes:,}. "
                    "If you trust the file, raise max_bytes."
                )
            return {m.filename.removesuffix(".npy"): _array(archive, m) for m in members}
    except (BadFileError, MemoryError):
        raise
    except Exception as error:  # Damage surfaces as a dozen types from zipfile, zlib and NumPy.
        raise BadFileError(
            f"it is truncated or corrupt, or not a file of saved draws ({error}). {RESAVE}"
        ) from error


def _declared_bytes(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("an unknown compression")
    with archive.open(member) as stream:
        version = np.lib.format.read_magic(stream)
        if version != (1, 0):  # Later versions may declare a header of gigabytes.
            raise ValueError(f"an array of .npy version {version}")
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if any(size < 0 for size in shape):
        raise ValueError("a negative size")
    return math.prod(shape) * dtype.itemsize


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as stream:
        array = np.lib.format.read_array(stream, allow_pickle=False)
        if stream.read(1):  # The checksum is verified only at the end of the member.
            raise ValueError("an array is shorter than its data")
    return array
