"""A finished file, and the checksum that compares it with the one behind the results."""

import hashlib
import io
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Output(NamedTuple):
    name: str
    content: bytes
    checksum: str


def checksum(arrays: Mapping[str, np.ndarray]) -> str:
    """Depends on the names, shapes and values alone, not on how a file compresses them."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        little_endian = array.astype(array.dtype.newbyteorder("<"))
        digest.update(f"{name}{array.shape}".encode())
        digest.update(little_endian.tobytes())
    return digest.hexdigest()[:16]


def npz(name: str, arrays: Mapping[str, np.ndarray]) -> Output:
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)  # type: ignore[arg-type]
    return Output(name, content.getvalue(), checksum(arrays))
