"""Version 1 of the format. Every later release must read it: tests/data holds such a file."""

import dataclasses
import hashlib
import inspect
import json
import re
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcbn_jax import likelihoods
from mcbn_jax._base.types import Params, PyTree
from mcbn_jax._checks.narrowing import RangeError, narrowed_rows
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._checks.warn import warn
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import check_likelihood
from mcbn_jax.network import LayerStats, Stats
from mcbn_jax.storage._archive import RESAVE, BadFileError

_NAME = "mcbn-jax"
_VERSION = 1
_LIKELIHOODS: dict[str, type[Likelihood]] = {
    name: cls
    for name in likelihoods.__all__
    if not inspect.isabstract(cls := getattr(likelihoods, name))
}
_MEANS = re.compile(r"mean_\d+")


def fingerprint(params: Params) -> str:
    """A hash of the arrays in order, whatever their containers, and without random state.

    Keys and uint32 arrays are left out: they advance as a model is used, and affect no prediction.
    """
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(params):
        dtype = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
        if not jnp.issubdtype(dtype, jax.dtypes.prng_key) and dtype != np.uint32:
            array = np.asarray(leaf)
            digest.update(f"{array.dtype.name}{list(array.shape)}".encode())
            digest.update(array.tobytes())
    return digest.hexdigest()


def _check_values(stats: Stats) -> None:
    for path, layer in stats.items():
        if not (np.isfinite(layer.mean).all() and np.isfinite(layer.var).all()):
            raise ValueError(f"stats of layer {path!r} are non-finite. Draw them again.")
        if (layer.var < 0).any():
            raise ValueError(f"stats of layer {path!r} have a negative variance. Draw them again.")


def encode(stats: Stats, likelihood: Likelihood | None, params: Params) -> dict[str, np.ndarray]:
    stats = jax.tree.map(
        lambda s: np.asarray(s, np.float64 if s.dtype == np.float64 else np.float32),
        as_draws(stats)[0],
    )
    if not all(isinstance(path, str) for path in stats):
        raise TypeError(f"stats must have strings as keys, but has {list(stats)}.")
    _check_values(stats)
    arrays = {
        f"{name}_{i}": part
        for i, layer in enumerate(stats.values())
        for name, part in layer._asdict().items()
    }
    kind = None
    if likelihood is not None:
        check_likelihood(likelihood)
        kind = type(likelihood).__name__
        if kind not in _LIKELIHOODS:
            raise TypeError(f"save cannot store a {kind}. Pass one of {list(_LIKELIHOODS)}.")
        arrays |= {f.name: np.asarray(getattr(likelihood, f.name)) for f in _fields(likelihood)}
        _likelihood(kind, arrays)  # One that came out of `jit` has not been checked yet.
    header = {
        "format": _NAME,
        "version": _VERSION,
        "layers": list(stats),
        "likelihood": kind,
        "fingerprint": None if params is None else fingerprint(params),
    }
    return {"header": np.array(json.dumps(header)), **arrays}


def _fields(likelihood: PyTree) -> tuple[dataclasses.Field[object], ...]:
    """What is stored of a likelihood, or of its class: each field, under its own name."""
    return dataclasses.fields(likelihood)


def _likelihood(kind: str, arrays: dict[str, np.ndarray]) -> Likelihood:
    cls = _LIKELIHOODS[kind]
    values = {}
    for field in _fields(cls):
        stored = arrays[field.name]
        values[field.name] = stored.item() if field.metadata.get("static") else stored
    return cls(**values)


def _header(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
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


def decode(arrays: dict[str, Any], params: Params) -> tuple[Stats, Likelihood | None]:
    header = _header(arrays)
    try:
        layers, kind, saved = header["layers"], header["likelihood"], header["fingerprint"]
        stats = {
            p: LayerStats(arrays[f"mean_{i}"], arrays[f"var_{i}"]) for i, p in enumerate(layers)
        }
        if not stats or len(stats) != sum(bool(_MEANS.fullmatch(name)) for name in arrays):
            raise ValueError("its list of layers does not match its arrays.")
        if any(leaf.dtype not in (np.float32, np.float64) for leaf in jax.tree.leaves(stats)):
            raise ValueError("its statistics are not float32 or float64.")
        _check_values(as_draws(stats)[0])
        likelihood = None if kind is None else _likelihood(kind, arrays)
    except KeyError as error:
        raise BadFileError(f"it is corrupt: {error} is missing or unknown. {RESAVE}") from error
    except RangeError as error:
        raise BadFileError(f"it needs more precision: {error}") from error
    except (TypeError, ValueError) as error:
        raise BadFileError(f"it is corrupt: {error} {RESAVE}") from error
    if params is not None and saved is None:
        warnings.warn(
            "The file was saved without params, so it has no fingerprint to check them against.",
            stacklevel=3,
        )
    elif params is not None and saved != fingerprint(params):
        raise BadFileError(
            "it was saved for other weights: the fingerprint of params differs. Pass the params "
            "that it was drawn with, or draw again with these."
        )
    if any(
        leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in jax.tree.leaves(stats)
    ):
        _warn_of_overflow(stats)
        return stats, likelihood  # Without 64-bit mode a device array would drop digits.
    return jax.device_put(stats), likelihood


def _warn_of_overflow(stats: Stats) -> None:
    """The file opens, since its float64 arrays are intact. It is a prediction that would fail."""
    try:
        narrowed_rows(stats, "stats")
    except RangeError as error:
        warn(str(error))
