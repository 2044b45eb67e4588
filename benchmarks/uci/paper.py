"""The paper's protocol: five 80/20 splits, hyper-parameters and τ by cross-validation.

Within a split's training rows, the first folds choose the hyper-parameters by RMSE, and their
out-of-fold samples fit τ and the scale. The last fold only calibrates the conformal intervals,
around the network that was trained without it. All other scores are of networks trained on all
the training rows.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import mcbn_jax as mcbn
from benchmarks.common import Run
from benchmarks.uci import networks
from benchmarks.uci.data import Data, Part, fold, paper_split
from benchmarks.uci.networks import Setting
from mcbn_jax import metrics


@dataclass(frozen=True)
class Protocol:
    splits: int = 5
    seeds: tuple[int, ...] = (1, 2, 3)
    draws: int = 500
    l2s: tuple[float, ...] = (3e-3, 1e-4, 3e-6)
    batch_sizes: tuple[int, ...] = (32, 128)
    dropout_rates: tuple[float, ...] = (0.05, 0.005)
    epoch_divisors: tuple[int, ...] = (1, 5)
    draw_batch_sizes: tuple[int, ...] = (32, 64, 128, 256, 512)

    def grid(self, data: Data, method: str) -> list[Setting]:
        lengths = [networks.EPOCHS[data.name] // divisor for divisor in self.epoch_divisors]
        if method == "dropout":
            return [Setting(n, dropout=rate) for n in lengths for rate in self.dropout_rates]
        return [Setting(n, size) for n in lengths for size in self.batch_sizes]


QUICK = Protocol(2, (1,), 20, (1e-4,), (32,), (0.05,), (40,), (32,))


class Experiment:
    """One method on one split. Networks are trained on first use, and kept by `run`."""

    def __init__(self, run: Run, protocol: Protocol, data: Data, split: int, method: str) -> None:
        self.run, self.protocol, self.data, self.method = run, protocol, data, method
        self.name = f"{data.name}/paper{split}/{method}"
        self.train_rows, self.test_rows = paper_split(len(data.x), split)
        self.test = Part.of(data, self.train_rows, self.test_rows)
        num_folds = 5 if len(data.x) < 5000 else 2  # One fold of a large set is enough to choose.
        self.folds = [Part.of(data, *fold(self.train_rows, k)) for k in range(num_folds)]

    def _trained(self, setting: Setting, k: int) -> list[Any]:
        l2s = self.protocol.l2s
        train = functools.partial(
            networks.train, self.data, self.folds[k], setting, [0] * len(l2s), l2s
        )
        return list(self.run.step(f"{self.name}/{setting}-fold{k}", train))

    @functools.cached_property
    def choice(self) -> tuple[Setting, float]:
        errors: dict[tuple[Setting, float], float] = {}
        for setting in self.protocol.grid(self.data, self.method):
            for k, part in enumerate(self.folds[:-1]):
                for l2, variables in zip(self.protocol.l2s, self._trained(setting, k), strict=True):
                    outputs = networks.standard_pass(setting.model(self.data), variables, part.x)
                    error = np.mean((part.in_units(outputs) - part.y) ** 2)
                    errors[setting, l2] = errors.get((setting, l2), 0.0) + error
        return min(errors, key=errors.__getitem__)

    def fold_network(self, k: int) -> Any:
        setting, l2 = self.choice
        return self._trained(setting, k)[self.protocol.l2s.index(l2)]

    def final_networks(self) -> list[Any]:
        (setting, l2), seeds = self.choice, self.protocol.seeds
        train = functools.partial(
            networks.train, self.data, self.test, setting, seeds, [l2] * len(seeds)
        )
        return list(self.run.step(f"{self.name}/{setting}-l2{l2:g}-final", train))

    def samples(self, part: Part, variables: Any, seed: int = 0, **changes: Any) -> Any:
        setting = self.choice[0]._replace(**changes)
        return networks.samples(self.data, part, setting, variables, seed, self.protocol.draws)

    def out_of_fold(self, **changes: Any) -> tuple[np.ndarray, np.ndarray]:
        parts = self.folds[:-1]
        samples = [
            self.samples(part, self.fold_network(k), **changes) for k, part in enumerate(parts)
        ]
        return np.concatenate(samples, axis=1), np.concatenate([part.y for part in parts])

    def _tested(self, rows: dict[str, bool], **changes: Any) -> tuple[dict[str, Any], Any]:
        """Test scores as means over the seeds, for rows with or without the scale; and the fits."""
        validation = self.out_of_fold(**changes)
        fits = {row: _fits(*validation, fit_scale) for row, fit_scale in rows.items()}
        by_seed = []
        for seed, variables in zip(self.protocol.seeds, self.final_networks(), strict=True):
            samples = self.samples(self.test, variables, seed, **changes)
            by_seed.append(
                {row: score(samples, self.test.y, *validation, fits[row]) for row in rows}
            )
        return jax.tree.map(lambda *values: float(np.mean(values)), *by_seed), fits

    def scores(self) -> dict[str, Any]:
        result, fits = self._tested({"published": False, "scaled": True})
        return result | {
            "conformal": self._conformal(fits["scaled"]["nll"]),
            "choice": f"{self.choice[0]}-l2{self.choice[1]:g}",
            "scale": float(fits["scaled"]["crps"].variance_scale),
        }

    def rebatched(self) -> dict[str, Any]:
        """The same networks, with the batch size of the draws chosen by out-of-fold CRPS."""
        sizes = [s for s in self.protocol.draw_batch_sizes if s < len(self.folds[0].x_train)]
        validation = {size: self.out_of_fold(batch_size=size) for size in sizes}
        result = {}
        for row, fit_scale in (("published", False), ("scaled", True)):
            losses = [_loss(*validation[size], fit_scale) for size in sizes]
            best = sizes[int(np.argmin(losses))]
            result[row] = self._tested({row: fit_scale}, batch_size=best)[0][row] | {"size": best}
        return result

    def _conformal(self, likelihood: mcbn.Gaussian) -> dict[str, float]:
        last = len(self.folds) - 1
        calibration = self.folds[last]
        test = Part.of(self.data, fold(self.train_rows, last)[0], self.test_rows)
        fitted, tested = (
            mcbn.summarize(self.samples(part, self.fold_network(last)), likelihood)
            for part in (calibration, test)
        )
        interval = mcbn.conformal.interval(
            tested, mcbn.conformal.fit(fitted, calibration.y, level=0.9)
        )
        return {
            "coverage": float(metrics.coverage(interval, test.y)),
            "width": float(metrics.interval_width(interval)),
            "variance": 0.9 * 0.1 * (1 / len(calibration.y) + 1 / len(test.y)),
        }


def _fits(samples: Any, y: Any, fit_scale: bool) -> dict[str, mcbn.Gaussian]:
    """With the scale, a likelihood for each score. The paper fits τ by CRPS for all of them."""
    objectives = ("crps", "nll", "mixture")
    if fit_scale:
        return {name: mcbn.tau.fit(samples, y, objective=name) for name in objectives}
    return dict.fromkeys(objectives, mcbn.tau.fit(samples, y, objective="crps", fit_scale=False))


@jax.jit
def score(samples: Any, y: Any, val_samples: Any, y_val: Any, fits: dict[str, Any]) -> Any:
    """Each score under the likelihood that was fitted for it."""
    by_crps, by_nll = mcbn.summarize(samples, fits["crps"]), mcbn.summarize(samples, fits["nll"])
    baseline = metrics.constant_baseline(by_crps, mcbn.summarize(val_samples, fits["crps"]), y_val)
    mixture = metrics.mixture_log_likelihood(samples, y, fits["mixture"])
    lower, upper = metrics.log_likelihood(baseline, y), metrics.optimal_log_likelihood(by_nll, y)
    return {
        "ncrps": metrics.normalized_crps(by_crps, baseline, y),
        "npll": metrics.normalized_log_likelihood(by_nll, baseline, y),
        "npll_mixture": 100 * (mixture - lower) / (upper - lower),
        "crps": metrics.crps(by_crps, y),
        "pll": metrics.log_likelihood(by_nll, y),
        "pll_mixture": mixture,
        "rmse": metrics.rmse(by_crps, y),
        "coverage": metrics.coverage(by_nll.interval(0.9), y),
    }


def _loss(samples: np.ndarray, y: np.ndarray, fit_scale: bool) -> float:
    """The CRPS after fitting the noise by it."""
    _, info = mcbn.tau.fit(samples, y, objective="crps", fit_scale=fit_scale, full_output=True)
    return float(info.loss)
