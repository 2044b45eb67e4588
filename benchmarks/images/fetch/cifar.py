"""Subsets of CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), with as many images of each class.

The subsets are defined by the images' file names, which only the Python archives hold. Their
pickles are read as plain data: nothing that one names is imported or called.
"""

import io
import pickle
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.images.fetch.output import Output, npz
from benchmarks.images.fetch.source import Files, SourceError, open_source

URL_10 = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
URL_100 = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
PER_CLASS = {"cifar10_train": 2000, "cifar10_test": 500, "cifar100_test": 20}
SEED = 0

_NUMPY_NAMES = {
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
}
_MALFORMED = (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError, ValueError)


class _Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    file_names: np.ndarray


class _Inert:
    """Stands in for NumPy's objects. The last item of an array's state is its bytes."""

    def __init__(self, *arguments: object) -> None:
        self.state: tuple[object, ...] = ()

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        if (module, name) not in _NUMPY_NAMES:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return _Inert


def _unpickler(files: Files, name: str) -> _Unpickler:
    return _Unpickler(io.BytesIO(files.read(name)), encoding="bytes")


def _class_names(files: Files, name: str, key: bytes) -> np.ndarray:
    try:
        meta = _unpickler(files, name).load()
        return np.array([label.decode() for label in meta[key]])
    except _MALFORMED as error:
        raise SourceError(f"{name} is not CIFAR's list of classes ({error!r})") from error


def _batch(files: Files, name: str, key: bytes) -> _Split:
    try:
        batch = _unpickler(files, name).load()
        y = np.array(batch[key], np.int32)
        file_names = np.array(batch[b"filenames"]).reshape(len(y))
        pixels = np.frombuffer(batch[b"data"].state[-1], np.uint8)
        planes = pixels.reshape(len(y), 3, 32, 32)
    except _MALFORMED as error:
        raise SourceError(f"{name} is not a whole CIFAR batch ({error!r})") from error
    return _Split(planes.transpose(0, 2, 3, 1), y, file_names)


def _split(files: Files, names: Sequence[str], key: bytes) -> _Split:
    batches = [_batch(files, name, key) for name in names]
    return _Split(*(np.concatenate(parts) for parts in zip(*batches, strict=True)))


def _shuffled(rows: np.ndarray) -> np.ndarray:
    return np.random.default_rng(SEED).permutation(rows)


def _balanced(split: _Split, class_names: np.ndarray, count: int) -> np.ndarray:
    """Sorts the rows by class and file name, shuffles them, and keeps each class's first."""
    order = _shuffled(np.lexsort((split.file_names, split.y)))
    labels = split.y[order]
    keep = np.zeros(len(order), bool)
    for label, name in enumerate(class_names):
        places = np.flatnonzero(labels == label)
        if len(places) < count:
            raise SourceError(f"it has {len(places)} images of {name} where {count} are needed")
        keep[places[:count]] = True
    return order[keep]


def _subset(name: str, split: _Split, class_names: np.ndarray, reshuffle: bool = False) -> Output:
    rows = _balanced(split, class_names, PER_CLASS[name])
    if reshuffle:
        rows = _shuffled(rows)
    x = np.ascontiguousarray(split.x[rows])
    return npz(f"{name}.npz", {"x": x, "y": split.y[rows], "class_names": class_names})


def build_10(source: str) -> list[Output]:
    with open_source(source, "batches.meta") as files:
        class_names = _class_names(files, "batches.meta", b"label_names")
        train = _split(files, [f"data_batch_{k}" for k in range(1, 6)], b"labels")
        test = _split(files, ["test_batch"], b"labels")
    return [
        _subset("cifar10_train", train, class_names),
        # The benchmark cuts these rows into parts, and the last would hold the classes that
        # filled up last.
        _subset("cifar10_test", test, class_names, reshuffle=True),
    ]


def build_100(source: str) -> list[Output]:
    with open_source(source, "meta") as files:
        class_names = _class_names(files, "meta", b"fine_label_names")
        test = _split(files, ["test"], b"fine_labels")
    return [_subset("cifar100_test", test, class_names)]
