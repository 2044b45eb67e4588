"""Draw once where the training data is, and serve where it is not. The format is in the manual."""

import os

from mcbn_jax._base.types import Params
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import Stats
from mcbn_jax.storage import _files
from mcbn_jax.storage._contents import Storable

__all__ = ["load", "save"]


def save(
    path: str | os.PathLike[str],
    stats: Stats | Storable,
    likelihood: Likelihood | LikelihoodTree | None = None,
    *,
    params: Params = None,
) -> None:
    """Writes draws, and their likelihood, as one `.npz` file at exactly `path`.

    The write is atomic: a failure or a kill leaves any earlier file whole.

    Args:
        path: A regular file, or where one is to be. No suffix is added.
        stats: The draws. Or a `shift.Monitor`, which `shift.Monitor.load` reads back.
        likelihood: The calibrated likelihood, if there is one. For several heads, a pytree of
            tuples, lists and dicts with strings as keys.
        params: The weights that the draws belong to. Only a fingerprint is stored.

    Examples:
        >>> mcbn.save("draws.npz", stats, mcbn.Gaussian(4.0), params=params)
        >>> stats, noise = mcbn.load("draws.npz", params=params)
        >>> noise
        Gaussian(tau=4, variance_scale=1)
    """
    if not isinstance(stats, Storable):
        _files.write(path, _files.Contents(stats, likelihood), params)
    elif likelihood is None:
        _files.write(path, stats._contents(params), params)
    else:
        raise TypeError(
            "A Monitor holds the likelihood that `shift.fit` was given. Leave out likelihood."
        )


def load(
    path: str | os.PathLike[str], *, params: Params = None, max_bytes: int = 2**31
) -> tuple[Stats, Likelihood | LikelihoodTree | None]:
    """Reads what `save` wrote, as `(stats, likelihood)`. It runs no code from the file.

    Args:
        path: The file.
        params: If given, they must be the weights that the file was saved with.
        max_bytes: A file that declares more is refused before it is read. By default 2 GiB.

    Raises:
        ValueError: If the file is damaged, foreign, newer than this release, too large, of
            other weights, or a `Predictor`'s or a `shift.Monitor`'s.
    """
    contents = _files.read(path, params, max_bytes)
    if contents.predictor is not None:
        raise ValueError(
            f"Cannot load {os.fspath(path)}: it holds a Predictor, whose units and threshold "
            "`load` would lose. Open it with `Predictor.load(path, net, params)`."
        )
    if contents.monitor is not None:
        raise ValueError(
            f"Cannot load {os.fspath(path)}: it holds a Monitor, and no draws. Open it with "
            "`shift.Monitor.load(path, params=params)`."
        )
    return contents.stats, contents.likelihood
