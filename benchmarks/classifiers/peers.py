"""Other ways to better probabilities. Each is calibrated on the same validation rows as `fit`."""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from scipy import special

import mcbn_jax as mcbn
from benchmarks.classifiers.tasks import as_inputs

_BATCH = 250
_LOG_PRIOR_PRECISIONS = range(-2, 7)

LogProbs: TypeAlias = np.ndarray


class Passes(NamedTuple):
    """One network's logits for some rows, and what its last layer took."""

    logits: np.ndarray
    features: np.ndarray


def last_layer(module: torch.nn.Module) -> torch.nn.Linear:
    return [each for each in module.modules() if isinstance(each, torch.nn.Linear)][-1]


@torch.no_grad()
def passes(module: torch.nn.Module, x: np.ndarray) -> Passes:
    features: list[torch.Tensor] = []
    with last_layer(module).register_forward_pre_hook(lambda _, given: features.append(*given)):
        batches = np.array_split(x, -(-len(x) // _BATCH))
        logits = [module(torch.from_numpy(as_inputs(batch))) for batch in batches]
    return Passes(torch.cat(logits).numpy(), torch.cat(features).numpy())


def tempered(logits: np.ndarray, y_val: np.ndarray) -> LogProbs:
    """Of the rows after the validation rows, from [passes, rows, classes].

    One temperature is fitted to the averaged probabilities, and one to the averaged logits. The
    better on the validation rows counts, since the first alone would handicap an ensemble.
    """

    def fitted(samples: np.ndarray) -> tuple[float, LogProbs]:
        val, others = np.split(samples, [len(y_val)], axis=1)
        likelihood, info = mcbn.calibration.fit_temperature(val, y_val, full_output=True)
        return float(info.loss), np.asarray(mcbn.summarize(others, likelihood).log_probs)

    both = fitted(logits), fitted(logits.mean(0, keepdims=True))
    return min(both, key=lambda pair: pair[0])[1]


def matrix_scaled(logits: np.ndarray, y_val: np.ndarray) -> LogProbs:
    """Structured matrix scaling (Berta et al., 2025), with the defaults of probmetrics."""
    from probmetrics.calibrators import get_calibrator

    val, others = np.split(special.softmax(logits.astype(np.float64), -1), [len(y_val)])
    return np.log(get_calibrator("sms").fit(val, y_val).predict_proba(others))


def laplace(
    head: torch.nn.Linear,
    training: tuple[np.ndarray, np.ndarray],
    features: np.ndarray,
    y_val: np.ndarray,
) -> LogProbs:
    """laplace-torch on the last layer: Kronecker factors, the probit link, and then a temperature.

    The validation rows choose the prior's precision.
    """
    from laplace import Laplace

    model = torch.nn.Sequential(torch.nn.Identity(), head)  # It refuses a single module.
    posterior = Laplace(model, "classification", "last_layer", "kron")
    rows = torch.utils.data.TensorDataset(*map(torch.tensor, training))
    posterior.fit(torch.utils.data.DataLoader(rows, _BATCH))

    def logs(log_precision: int, x: np.ndarray) -> np.ndarray:
        posterior.prior_precision = 10.0**log_precision
        parts = [posterior(part).detach() for part in torch.tensor(x).split(_BATCH // 10)]
        return torch.cat(parts).log().numpy()[None]

    def loss(log_precision: int) -> float:
        val = logs(log_precision, features[: len(y_val)])
        return float(mcbn.calibration.fit_temperature(val, y_val, full_output=True)[1].loss)

    return tempered(logs(min(_LOG_PRIOR_PRECISIONS, key=loss), features), y_val)
