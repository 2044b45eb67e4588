"""Versions 1 and 2 of the format. Every later release must read the files in tests/data."""

import hashlib
import json
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcbn_jax._base.types import Params
from mcbn_jax._checks.narrowing import RangeError, narrowed_rows
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._checks.warn import warn
from mcbn_jax.likelihoods._heads import as_likelihood
from mcbn_jax.network import LayerStats, Stats
from mcbn_jax.storage import _likelihoods
from mcbn_jax.storage._archive import RESAVE, BadFileError
from mcbn_jax.storage._contents import JSON, Attachment, Contents

_NAME = "mcbn-jax"
_VERSION = 2
# A file with one of these and no predictor is written as version 1, which every release opens.
_IN_VERSION_1 = (None, "Bernoulli", "Categorical", "Gaussian", "Heteroscedastic")
_PREDICTOR = "predictor/"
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


def encode(contents: Contents, params: Params) -> dict[str, np.ndarray]:
    draws, _ = as_draws(contents.stats)
    stats = jax.tree.map(
        lambda s: np.asarray(s, np.float64 if s.dtype == np.float64 else np.float32),
        draws,
    )
    if not all(isinstance(path, str) for path in stats):
        raise TypeError(f"stats must have strings as keys, but has {list(stats)}.")
    _check_values(stats)
    arrays = {
        f"{name}_{i}": part
        for i, layer in enumerate(stats.values())
        for name, part in layer._asdict().items()
    }
    if contents.likelihood is not None:
        as_likelihood(contents.likelihood)._for_draws(draws)
    layout, fields = _likelihoods.encode(contents.likelihood)
    arrays |= fields
    is_version_1 = layout in _IN_VERSION_1 and contents.predictor is None
    header: dict[str, JSON] = {
        "format": _NAME,
        "version": 1 if is_version_1 else 2,
        "layers": list(stats),
        "likelihood": layout,
        "fingerprint": None if params is None else fingerprint(params),
    }
    if contents.predictor is not None:
        header["predictor"] = contents.predictor.header
        arrays |= _attached_arrays(contents.predictor)
    return {"header": np.array(json.dumps(header)), **arrays}


def _attached_arrays(predictor: Attachment) -> dict[str, np.ndarray]:
    arrays = {_PREDICTOR + name: np.asarray(array) for name, array in predictor.arrays.items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "biufU":  # It would be pickled, or lose its type.
            raise TypeError(f"save cannot store {name}, of type {array.dtype}. Make it float32.")
    return arrays


def _attachment(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Attachment | None:
    own = {
        name.removeprefix(_PREDICTOR): array
        for name, array in arrays.items()
        if name.startswith(_PREDICTOR)
    }
    if "predictor" not in header and not own:
        return None
    if not isinstance(header["predictor"], dict):
        raise ValueError("its header describes no predictor.")
    return Attachment(header["predictor"], own)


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


def decode(arrays: dict[str, Any], params: Params) -> Contents:
    header = _header(arrays)
    try:
        layers, layout, saved = header["layers"], header["likelihood"], header["fingerprint"]
        stats = {
            p: LayerStats(arrays[f"mean_{i}"], arrays[f"var_{i}"]) for i, p in enumerate(layers)
        }
        if not stats or len(stats) != sum(bool(_MEANS.fullmatch(name)) for name in arrays):
            raise ValueError("its list of layers does not match its arrays.")
        if any(leaf.dtype not in (np.float32, np.float64) for leaf in jax.tree.leaves(stats)):
            raise ValueError("its statistics are not float32 or float64.")
        _check_values(as_draws(stats)[0])
        likelihood = _likelihoods.decode(_likelihoods.Encoded(layout, arrays))
        predictor = _attachment(header, arrays)
    except KeyError as error:
        raise BadFileError(f"it is corrupt: {error} is missing or unknown. {RESAVE}") from error
    except RangeError as error:
        raise BadFileError(f"it needs more precision: {error}") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise BadFileError(f"it is corrupt: {error} {RESAVE}") from error
    if params is not None and saved is None:
        warn("The file was saved without params, so it has no fingerprint to check them against.")
    elif params is not None and saved != fingerprint(params):
        raise BadFileError(
            "it was saved for other weights: the fingerprint of params differs. Pass the params "
            "that it was drawn with, or draw again with these."
        )
    if any(
        leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in jax.tree.leaves(stats)
    ):
        _warn_of_overflow(stats)  # They stay on the host, as a device array would drop digits.
        return Contents(stats, likelihood, predictor)
    return Contents(jax.device_put(stats), likelihood, predictor)


def _warn_of_overflow(stats: Stats) -> None:
    """The file opens, since its float64 arrays are intact. It is a prediction that would fail."""
    try:
        narrowed_rows(stats, "stats")
    except RangeError as error:
        warn(str(error))
