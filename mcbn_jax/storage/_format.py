"""Versions 1 and 2 of the format. Every later release must read the files in tests/data."""

import hashlib
import json
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcbn_jax._base.types import Params
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._data.arrays import RangeError, narrowed_rows
from mcbn_jax.likelihoods._heads import as_likelihood
from mcbn_jax.network import LayerStats, Stats
from mcbn_jax.storage import _likelihoods
from mcbn_jax.storage._archive import RESAVE, BadFileError
from mcbn_jax.storage._contents import JSON, Attachment, Contents

_NAME = "mcbn-jax"
_VERSION = 2
# A file with one of these and no attachment is written as version 1, which every release opens.
_IN_VERSION_1 = (None, "Bernoulli", "Categorical", "Gaussian", "Heteroscedastic")
_MEANS = re.compile(r"mean_\d+")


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


def _check_values(stats: Stats) -> None:
    for path, layer in stats.items():
        if not (np.isfinite(layer.mean).all() and np.isfinite(layer.var).all()):
            raise ValueError(f"stats of layer {path!r} are non-finite. Draw them again.")
        if (layer.var < 0).any():
            raise ValueError(f"stats of layer {path!r} have a negative variance. Draw them again.")


def encode(contents: Contents, params: Params) -> dict[str, np.ndarray]:
    is_lone_monitor = contents.monitor is not None and contents.predictor is None
    stats = {} if is_lone_monitor else _storable_draws(contents)
    arrays = {
        f"{name}_{i}": part
        for i, layer in enumerate(stats.values())
        for name, part in layer._asdict().items()
    }
    layout, fields = _likelihoods.encode(contents.likelihood)
    arrays |= fields
    owners = {"predictor": contents.predictor, "monitor": contents.monitor}
    attachments = {owner: each for owner, each in owners.items() if each is not None}
    is_version_1 = layout in _IN_VERSION_1 and not attachments
    header: dict[str, JSON] = {
        "format": _NAME,
        "version": 1 if is_version_1 else 2,
        "layers": list(stats),
        "likelihood": layout,
        "fingerprint": None if params is None else fingerprint(params),
    }
    for owner, attachment in attachments.items():
        header[owner] = attachment.header
        arrays |= _attached_arrays(owner, attachment)
    return {"header": np.array(json.dumps(header)), **arrays}


def _storable_draws(contents: Contents) -> dict[str, Any]:
    draws, _ = as_draws(contents.stats)
    stats = jax.tree.map(
        lambda s: np.asarray(s, np.float64 if s.dtype == np.float64 else np.float32),
        draws,
    )
    if not all(isinstance(path, str) for path in stats):
        raise TypeError(f"stats must have strings as keys, but has {list(stats)}.")
    _check_values(stats)
    if contents.likelihood is not None:
        as_likelihood(contents.likelihood)._for_draws(draws)
    return stats


def _attached_arrays(owner: str, attachment: Attachment) -> dict[str, np.ndarray]:
    arrays = {f"{owner}/{name}": np.asarray(array) for name, array in attachment.arrays.items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "biufU":  # It would be pickled, or lose its type.
            raise TypeError(f"save cannot store {name}, of type {array.dtype}. Make it float32.")
    return arrays


def _attachment(
    owner: str, header: dict[str, Any], arrays: dict[str, np.ndarray]
) -> Attachment | None:
    prefix = f"{owner}/"
    own = {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }
    if owner not in header and not own:
        return None
    if not isinstance(header[owner], dict):
        raise ValueError(f"its header describes no {owner}.")
    return Attachment(header[owner], own)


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
        predictor = _attachment("predictor", header, arrays)
        monitor = _attachment("monitor", header, arrays)
        is_lone_monitor = monitor is not None and predictor is None
        num_means = sum(bool(_MEANS.fullmatch(name)) for name in arrays)
        if len(stats) != num_means or bool(stats) == is_lone_monitor:
            raise ValueError("its list of layers does not match its arrays.")
        if any(leaf.dtype not in (np.float32, np.float64) for leaf in jax.tree.leaves(stats)):
            raise ValueError("its statistics are not float32 or float64.")
        if stats:
            _check_values(as_draws(stats)[0])
        likelihood = _likelihoods.decode(_likelihoods.Encoded(layout, arrays))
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
        return Contents(stats, likelihood, predictor, monitor)
    return Contents(jax.device_put(stats), likelihood, predictor, monitor)


def _warn_of_overflow(stats: Stats) -> None:
    """The file opens, since its float64 arrays are intact. It is a prediction that would fail."""
    try:
        narrowed_rows(stats, "stats")
    except RangeError as error:
        warn(str(error))
