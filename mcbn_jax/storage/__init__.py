"""Draw once where the training data is, and serve where it is not. The format is in the manual."""

import os

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import Params
from mcbn_jax._checks.settings import as_count
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.network import Stats
from mcbn_jax.storage import _archive, _format

__all__ = ["load", "save"]


def save(
    path: str | os.PathLike[str],
    stats: Stats,
    likelihood: Likelihood | None = None,
    *,
    params: Params = None,
) -> None:
    """Writes draws, and their likelihood, as one `.npz` file at exactly `path`.

    The write is atomic: a failure or a kill leaves any earlier file whole.

    Args:
        path: A regular file, or where one is to be. No suffix is added.
        stats: The draws.
        likelihood: The calibrated likelihood, if there is one.
        params: The weights that the draws belong to. Only a fingerprint is stored.

    Examples:
        >>> mcbn.save("draws.npz", stats, mcbn.Gaussian(4.0), params=params)
        >>> stats, noise = mcbn.load("draws.npz", params=params)
        >>> noise
        Gaussian(tau=4, variance_scale=1)
    """
    if not is_concrete(stats, likelihood, params):
        raise TypeError("save writes concrete arrays. Call it outside jit.")
    _archive.write(os.fspath(path), _format.encode(stats, likelihood, params))


def load(
    path: str | os.PathLike[str], *, params: Params = None, max_bytes: int = 2**31
) -> tuple[Stats, Likelihood | None]:
    """Reads what `save` wrote, as `(stats, likelihood)`. It runs no code from the file.

    Args:
        path: The file.
        params: If given, they must be the weights that the file was saved with.
        max_bytes: A file that declares more is refused before it is read. By default 2 GiB.

    Raises:
        ValueError: If the file is damaged, foreign, newer than this release, too large, or of
            other weights.
    """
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
