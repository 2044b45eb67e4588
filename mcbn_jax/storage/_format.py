"""A file of one `Record`: its header and its arrays. docs/reference/format.md describes them."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcbn_jax._base.types import Params
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.settings import as_count
from mcbn_jax._data.arrays import RangeError
from mcbn_jax.storage import _archive, _old_versions
from mcbn_jax.storage._archive import RESAVE, Arrays, BadFileError
from mcbn_jax.storage._codec import SCALARS, Plain, Record, build, describe

_NAME = "mcbn-jax"
_VERSION = 3
_OPENERS = {
    "draws": "mcbn.load(path)",
    "monitor": "shift.Monitor.load(path, params=params)",
    "predictor": "Predictor.load(path, net, params)",
    "watch": "shift.Watch.load(path, monitor)",
}


def save(
    path: str | os.PathLike[str], value: object, name: str, params: Params, **given: object
) -> None:
    """Writes a value as the record `name`. `given` are the fields that its file leaves out."""
    record = describe(value, name)
    build(record, **given)  # What would not load is not saved.
    write(path, record, params)


def write(path: str | os.PathLike[str], record: Record, params: Params) -> None:
    """Writes a record atomically, with the fingerprint of any `params`."""
    header: dict[str, Any] = {"format": _NAME}
    if _old_versions.fits_version_1(record):
        entries, arrays = _old_versions.as_version_1(record)
        header |= {"version": 1, **entries}
    else:
        arrays = {}
        header |= {"version": _VERSION, "contents": _as_json(record, arrays)}
    header["fingerprint"] = None if params is None else fingerprint(params)
    contents: dict[str, Any] = {"header": np.array(json.dumps(header)), **arrays}
    with _archive.replacing(os.fspath(path)) as file:
        np.savez(file, **contents)


@contextmanager
def reading(
    path: str | os.PathLike[str], name: str, params: Params, max_bytes: int
) -> Iterator[Record]:
    """The file's record of this name, for a block that builds and checks it.

    Whatever is found wrong, here or in the block, becomes "Cannot load <path>: cause. Remedy."
    """
    max_bytes = as_count(max_bytes, "max_bytes")
    given = None if params is None else fingerprint(params)
    cannot = f"Cannot load {os.fspath(path)}:"
    try:
        arrays = _archive.read(path, max_bytes)
        header = _header(arrays)
        if header["version"] < _VERSION:
            record = _old_versions.migrated(header, arrays)
        else:
            record = _from_json(header["contents"], arrays)
        record = _part(record, name)
        _check_weights(header["fingerprint"], given)
        yield record
    except BadFileError as error:
        raise ValueError(f"{cannot} {error}") from error.__cause__
    except RangeError as error:
        raise ValueError(f"{cannot} it needs more precision: {error}") from error
    except KeyError as error:
        raise ValueError(
            f"{cannot} it is corrupt: {error} is missing or unknown. {RESAVE}"
        ) from error
    except (AttributeError, IndexError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{cannot} it is corrupt: {str(error).rstrip('.')}. {RESAVE}") from error


def _header(arrays: Arrays) -> dict[str, Any]:
    try:
        header = json.loads(arrays["header"].item())
        is_ours = header["format"] == _NAME and type(header["version"]) is int
    except (KeyError, TypeError, ValueError, RecursionError):
        is_ours = False
    if not is_ours or header["version"] < 1:
        raise BadFileError("it is not a file of saved draws. Pass one that `save` wrote.")
    if header["version"] > _VERSION:
        raise BadFileError(
            f"it has format version {header['version']}, which is newer than this release's "
            f"{_VERSION}. Upgrade mcbn-jax."
        )
    return dict(header)


def _part(record: Record, name: str) -> Record:
    """The record itself, or its field of that name, such as a predictor's monitor."""
    part = record.fields.get(name) or record
    if part.name != name:
        raise BadFileError(
            f"it is a file of {record.name!r}, and holds no {name}. Open it with "
            f"`{_OPENERS[record.name]}`."
        )
    return part


def fingerprint(params: Params) -> str:
    """A hash of the arrays in order, whatever their containers, and without random state.

    Keys and uint32 arrays are left out: they advance as a model is used, and affect no prediction.
    So are other objects, such as functions, whose bytes would be their addresses.
    """
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(params):
        if hasattr(leaf, "detach"):
            raise TypeError("params holds PyTorch tensors. Pass the dict that from_torch returned.")
        dtype = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
        if not jnp.issubdtype(dtype, jax.dtypes.prng_key) and dtype not in (np.uint32, object):
            array = np.asarray(leaf)
            digest.update(f"{array.dtype.name}{list(array.shape)}".encode())
            digest.update(array.tobytes())
    return digest.hexdigest()


def _check_weights(saved: str | None, given: str | None) -> None:
    if given is not None and saved is None:
        warn("The file was saved without params, so it has no fingerprint to check them against.")
    elif given is not None and saved != given:
        raise BadFileError(
            "it was saved for other weights: the fingerprint of params differs. Pass the params "
            "that it was drawn with, or draw again with these."
        )


def _as_json(value: Plain, arrays: Arrays) -> Any:
    """A value as the header holds it. Its arrays are added to `arrays`."""
    match value:
        case np.ndarray() | np.generic():
            entry = f"array_{len(arrays)}"
            arrays[entry] = np.asarray(value, _storable(value.dtype))
            shape = value.shape if isinstance(value, np.ndarray) else None
            return {"array": entry, "dtype": value.dtype.name, "shape": shape}
        case Record():
            return {"record": value.name, **_as_json(value.fields, arrays)}
        case dict():
            return {"dict": {key: _as_json(child, arrays) for key, child in value.items()}}
        case tuple() | list():
            return {type(value).__name__: [_as_json(child, arrays) for child in value]}
    return value


def _from_json(node: Any, arrays: Arrays) -> Plain:
    match node:
        case {"array": entry, "dtype": str(dtype), "shape": shape}:
            array = arrays[entry]
            if array.shape != tuple(shape or ()) or array.dtype != _storable(jnp.dtype(dtype)):
                raise ValueError(f"its {entry} has the wrong shape or type")
            array = array.astype(dtype, copy=False)
            return array[()] if shape is None else array
        case {"record": str(name), "dict": fields}:
            return Record(name, _from_json({"dict": fields}, arrays))
        case {"dict": dict(children)}:
            return {key: _from_json(child, arrays) for key, child in children.items()}
        case {"tuple": list(children)}:
            return tuple(_from_json(child, arrays) for child in children)
        case {"list": list(children)}:
            return [_from_json(child, arrays) for child in children]
    if type(node) not in SCALARS:
        raise ValueError("its header holds something that is no value")
    return node


def _storable(dtype: np.dtype) -> np.dtype:
    """The type on disk. NumPy's files do not know bfloat16 and its relatives, so those widen."""
    if dtype.kind != "b" and not jnp.issubdtype(dtype, jnp.number):
        raise TypeError(
            f"A file holds arrays of numbers only, not of {dtype}. Encode it as numbers."
        )
    return np.dtype(dtype.name if dtype.type.__module__ == "numpy" else np.float32)
