"""Draw once where the training data is, and serve where it is not. The format is in the manual."""

# On saving, `_codec` turns objects into plain records, `_format` those into a header and arrays,
# and `_archive` those into a file. Loading goes the other way, for old files by `_old_versions`.

import os
from typing import Protocol, runtime_checkable

from mcbn_jax._base.types import Params
from mcbn_jax._checks.stats import check_keys
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._heads import as_likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import Stats
from mcbn_jax.storage import _draws, _format
from mcbn_jax.storage._codec import build

__all__ = ["load", "save"]


@runtime_checkable
class _SavesItself(Protocol):
    """What `save` takes in the place of draws. A `Monitor` or a `Watch`, from a layer above."""

    def _save(self, path: str | os.PathLike[str], params: Params) -> None: ...


def save(
    path: str | os.PathLike[str],
    stats: Stats | _SavesItself,
    likelihood: Likelihood | LikelihoodTree | None = None,
    *,
    params: Params = None,
) -> None:
    """Writes draws, and their likelihood, as one `.npz` file at exactly `path`.

    The write is atomic: a failure or a kill leaves any earlier file whole.

    Args:
        path: A regular file, or where one is to be. No suffix is added.
        stats: The draws. Or a `shift.Monitor` or `shift.Watch`, which its own `load` reads back.
        likelihood: The calibrated likelihood, if there is one. For several heads, a pytree of
            tuples, lists and dicts with strings as keys.
        params: The weights that the draws belong to. Only a fingerprint is stored.

    Examples:
        >>> mcbn.save("draws.npz", stats, mcbn.Gaussian(4.0), params=params)
        >>> stats, noise = mcbn.load("draws.npz", params=params)
        >>> noise
        Gaussian(tau=4, variance_scale=1)
    """
    if not isinstance(stats, _SavesItself):
        check_keys(stats)
        _draws.check_concrete(stats, likelihood, params)
        draws = _draws.StoredDraws(_draws.for_saving(stats, likelihood), likelihood)
        _format.save(path, draws, "draws", params)
    elif likelihood is None:
        stats._save(path, params)
    else:
        raise TypeError(
            "A Monitor holds the likelihood that `shift.fit` was given. Leave out likelihood."
        )


def load(
    path: str | os.PathLike[str], *, params: Params = None, max_bytes: int = 2**31
) -> tuple[Stats, Likelihood | LikelihoodTree | None]:
    """Reads what `save` wrote. It imports and runs no code that the file names.

    Args:
        path: The file.
        params: If given, they must be the weights that the file was saved with.
        max_bytes: A file that declares more is refused before it is read. By default 2 GiB.

    Returns:
        `(stats, likelihood)`. The likelihood is None if none was saved.

    Raises:
        ValueError: If the file is damaged, foreign, newer than this release, too large, of
            other weights, or a `Predictor`'s or a `shift.Monitor`'s. Also if it holds a
            likelihood of your own whose class is not yet defined.
    """
    with _format.reading(path, "draws", params, max_bytes) as record:
        stats, likelihood = build(record)
        if likelihood is not None:
            as_likelihood(likelihood)
        return _draws.after_loading(stats), likelihood
