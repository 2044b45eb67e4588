"""The peers' tests for drift, from Frouros, as Rabanser et al. (2019) use them.

Each takes all the reference rows, [N, D], and batches, [B, M, D], and gives a p-value to a batch.
"""

import functools
import importlib
from types import ModuleType

import numpy as np
from scipy.spatial import distance


def _frouros(module: str) -> ModuleType:
    return importlib.import_module(f"frouros.{module}")


def kolmogorov_smirnov(reference: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """One test for each column, with Bonferroni's correction."""
    num_columns = reference.shape[1]
    p_values = []
    for column in range(num_columns):
        test = _frouros("detectors.data_drift").KSTest()
        test.fit(X=np.sort(reference[:, column]))
        p_values.append([test.compare(X=batch[:, column])[0].p_value for batch in batches])
    return np.minimum(1, num_columns * np.min(p_values, axis=0))


def mmd_of_subsets(gram: np.ndarray, row_sums: np.ndarray, subsets: np.ndarray) -> np.ndarray:
    """The unbiased squared MMD between each subset of rows, [P, M], and all the other rows.

    `gram` is the kernel's matrix with zeros on its diagonal.
    """
    size = subsets.shape[1]
    others = len(gram) - size
    inside = gram[subsets[:, :, None], subsets[:, None, :]].sum((1, 2))
    across = row_sums[subsets].sum(1) - inside
    outside = row_sums.sum() - inside - 2 * across
    within = inside / (size * (size - 1)) + outside / (others * (others - 1))
    return within - 2 * across / (size * others)


class MMDTest:
    """A permutation test of Frouros's MMD, with a Gaussian kernel as wide as the median distance.

    Frouros's own permutations evaluate the whole kernel again each time, which would allow only a
    few reference rows. These read one matrix of it, so the peer gets as many rows as the monitor.
    """

    def __init__(self, reference: np.ndarray, size: int, permutations: int, seed: int) -> None:
        self.reference = reference
        width = np.median(distance.pdist(reference))
        self.kernel = functools.partial(_frouros("utils.kernels").rbf_kernel, sigma=width)
        self.detector = _frouros("detectors.data_drift").MMD(kernel=self.kernel)
        self.detector.fit(X=reference)
        # The last rows and columns are for the batch under test.
        self.gram = np.pad(self.kernel(reference, reference), (0, size))
        np.fill_diagonal(self.gram, 0)
        self.reference_sums = self.gram.sum(1)[:-size]
        rng = np.random.default_rng(seed)
        subsets = [rng.choice(len(self.gram), size, replace=False) for _ in range(permutations)]
        self.subsets = np.array(subsets)

    def p_value(self, batch: np.ndarray) -> float:
        size = len(batch)
        new = self.kernel(batch, np.concatenate([self.reference, batch]))
        np.fill_diagonal(new[:, -size:], 0)
        self.gram[-size:] = new
        self.gram[:, -size:] = new.T
        row_sums = np.concatenate([self.reference_sums + new.sum(0)[:-size], new.sum(1)])
        permuted = mmd_of_subsets(self.gram, row_sums, self.subsets)
        observed = self.detector.compare(X=batch)[0].distance
        return (1 + np.sum(permuted >= observed)) / (1 + len(permuted))

    def __call__(self, batches: np.ndarray) -> np.ndarray:
        return np.array([self.p_value(batch) for batch in batches])
