"""Fitting a likelihood on all validation rows, and predicting each as if it had been left out."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float

from mcbn_jax._base.display import named_tuple
from mcbn_jax._base.pytrees import is_concrete, length, num_bytes, take_rows
from mcbn_jax._base.types import ArrayLike, Inputs, Params
from mcbn_jax._base.warn import Topic, collecting, warn
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.settings import for_each_output, num_outputs
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._data.reader import TRAINING, VALIDATION
from mcbn_jax._engine.devices import as_options
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.tiling import MIB
from mcbn_jax._fitting import outliers, shares
from mcbn_jax._math.densities import hits
from mcbn_jax.calibration._condition import conditioned_fits
from mcbn_jax.calibration._folds import Fold, check_spread, folds_of, unseen, without
from mcbn_jax.calibration._labelled import (
    NOT_FINITE,
    Model,
    Rows,
    RunOptions,
    as_template,
    check_correlated,
    in_pieces,
)
from mcbn_jax.calibration._temperature import fit_temperature, fit_temperature_streaming
from mcbn_jax.kernel import sample_outputs
from mcbn_jax.kernel._samples import unchecked_summary
from mcbn_jax.likelihoods import Conditioned, Gaussian, Heteroscedastic, Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.network import Network, Stats
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction

# A classifier's outputs under all draws are stored up to the lesser of these.
_MAX_STORED_BYTES = 512 * MIB
_MAX_STORED_BUDGETS = 8
_STREAMED_FOLDS = 2  # Each then costs its own passes.
# Only a missed label speaks against sharpening. The temperature may halve for this many of them.
_MISSES_PER_HALVING = 2
_MAX_ELEMENTS = 2**20  # Of each output of a regression. More pixels would not move two weights.
FEW_MISSES = (
    "Hardly any validation label is misclassified, so they cannot show how sure the model may be. "
    "The temperature was kept from falling as far as they suggest."
)


class CrossFit(NamedTuple):
    """What `cross_fit` found.

    Attributes:
        likelihood: Fitted on all validation rows.
        prediction: Of those rows, each by a likelihood that was fitted without it.
    """

    likelihood: Likelihood
    prediction: Prediction

    def __repr__(self) -> str:
        return named_tuple(self)


def cross_fit(
    net: Network,
    params: Params,
    stats: Stats,
    x_val: Inputs,
    y_val: ArrayLike | None,
    likelihood: Likelihood | type[Likelihood],
    *,
    correlated: bool = False,
    where: ArrayLike | None = None,
    x_train: Inputs = None,
    y_train: ArrayLike | None = None,
    where_train: ArrayLike | None = None,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> CrossFit:
    """Calibrates on all validation rows, and predicts each by a fit that did not see it.

    So the same rows can calibrate a method and judge it. Row i is in fold i mod 5, and the fits
    without each fold share the passes of the fit on all rows. Logits beyond 512 MiB or 8 times
    `memory_budget` are not stored, and get two folds. It is an extension, and runs outside `jit`.

    No fit collapses. A weak prior keeps both the noise and the draws' variance in a regression.
    With m misclassified labels, the temperature is at least 2^(-m/2).

    Args:
        net: The network.
        params: Its parameters.
        stats: The draws, or `running_stats` for the standard pass.
        x_val: Inputs that were not trained on.
        y_val: Their targets in the units of the outputs, or None if `x_val` is a loader of pairs.
        likelihood: The kind to fit, as for `mcbn.fit`.
        correlated: As in `tau.fit`.
        where: Which of `y_val` to use, with its shape or that of its leading axes.
        x_train: For a regression, the rows to condition the draws on, as in `condition`.
        y_train: Their targets, as in `condition`.
        where_train: As in `condition`.
        mesh: As in `predict`.
        memory_budget: As in `predict`.

    Returns:
        The likelihood, and the prediction of `x_val` on the host.

    Examples:
        >>> x, y = x_train, x_train[:, 0]
        >>> noise, unseen = mcbn.calibration.cross_fit(net, params, stats, x, y, mcbn.Gaussian)
        >>> type(noise).__name__, unseen.std.shape
        ('Gaussian', (100, 1))
    """
    check_network(net)
    as_options(mesh, memory_budget)
    model = Model(net, params, RunOptions(mesh=mesh, memory_budget=memory_budget))
    stats, template = as_draws(stats)[0], as_template(likelihood)
    is_classifier = isinstance(template, Classification)
    check_correlated(correlated, template)
    reader, training = reader_for(net, params), None
    if any(each is not None for each in (x_train, y_train, where_train)):
        if is_classifier or x_train is None:
            raise ValueError("Conditioning needs a regression, and x_train beside y_train.")
        training = reader.labelled(x_train, y_train, where_train, TRAINING)
        reader = reader.with_columns_of(training)
    val = reader.labelled(x_val, y_val, where, VALIDATION)
    if not is_concrete(params, stats, val):
        raise TypeError("cross_fit computes on the host. Call it outside jit.")
    rows = Rows.of(val, model.prediction_shapes(stats, val.x, template))
    check_spread(rows.mask, by_output=not is_classifier)

    if isinstance(template, Classification):
        return _temperatures(model, stats, rows, template)
    if training is None:
        fit = _variances(model, stats, rows, template)
    else:
        folds = folds_of(length(rows))
        fitted, *others = conditioned_fits(model, stats, training, val, folds)
        fit = CrossFit(fitted, unseen(_predicting(model, stats, rows), others, folds))
    return fit._replace(likelihood=model.correlated(stats, rows, *fit)) if correlated else fit


def rescaled(model: Model, stats: Stats, rows: Rows, likelihood: Conditioned) -> CrossFit:
    """Without training rows, only one factor for each output's variance can be fitted again."""
    prediction = cast(RegressionPrediction, model.predict(stats, rows.x, likelihood))
    errors = rows.y - prediction.mean.astype(np.float64)
    var = prediction.epistemic_var + prediction.aleatoric_var
    _check_outputs(errors, np.stack([prediction.epistemic_var, var], axis=-1), rows.mask)

    def fit(mask: np.ndarray) -> Conditioned:
        by_output = -1, num_outputs(errors.shape)
        factors = (errors**2 / var).reshape(by_output).mean(0, where=mask.reshape(by_output))
        return likelihood._with_variances_times(factors)

    folds = folds_of(length(rows))
    others = [fit(without(rows.mask, fold)) for fold in folds]
    return CrossFit(fit(rows.mask), unseen(_predicting(model, stats, rows), others, folds))


def _predicting(model: Model, stats: Stats, rows: Rows) -> Callable[[Likelihood, Fold], Prediction]:
    return lambda likelihood, fold: model.predict(stats, take_rows(rows.x, fold), likelihood)


class _Logits(NamedTuple):
    """How to fit a temperature on some of the labels, and to predict a fold with it."""

    fit: Callable[[np.ndarray], Classification]
    predict: Callable[[Likelihood, Fold], Prediction]
    folds: list[Fold]


def _stored(model: Model, stats: Stats, rows: Rows, template: Classification) -> _Logits:
    net, params, keywords = model

    def by_row(x: Inputs) -> np.ndarray:
        return np.asarray(sample_outputs(net, params, stats, x, **keywords)).swapaxes(0, 1)

    def predict(likelihood: Likelihood, fold: Fold) -> Prediction:
        return take_rows(jax.device_get(unchecked_summary(samples, likelihood)), fold)

    def fit(mask: np.ndarray) -> Classification:
        return fit_temperature(samples, rows.y, template, where=mask)

    samples = in_pieces(by_row, rows.x).swapaxes(0, 1)
    return _Logits(fit, predict, folds_of(length(rows)))


def _streamed(model: Model, stats: Stats, rows: Rows, template: Classification) -> _Logits:
    net, params, keywords = model

    def fit(mask: np.ndarray) -> Classification:
        masked = rows._replace(mask=mask)
        x, y, where = masked if mask is rows.mask else take_rows(masked, masked.has_target)
        return fit_temperature_streaming(
            net, params, stats, x, y, template, where=where, **keywords
        )

    check_spread(rows.mask, by_output=False, count=_STREAMED_FOLDS)
    return _Logits(fit, _predicting(model, stats, rows), folds_of(length(rows), _STREAMED_FOLDS))


def _temperatures(model: Model, stats: Stats, rows: Rows, template: Classification) -> CrossFit:
    row_bytes = num_bytes(model.prediction_shapes(stats, rows.x, template).log_probs) // 2
    limit = min(_MAX_STORED_BYTES, _MAX_STORED_BUDGETS * as_options(**model.keywords).budget)
    can_store = length(stats) * length(rows) * row_bytes <= limit
    fit, predict, folds = (_stored if can_store else _streamed)(model, stats, rows, template)
    with collecting() as cautions:
        fitted = fit(rows.mask)
    masks = [without(rows.mask, fold) for fold in folds]
    with collecting():  # The fit on all rows warns for them.
        fits = list(map(fit, masks))
    prediction = cast(ClassificationPrediction, unseen(predict, fits, folds))
    is_missed = hits(prediction._by_class, rows.y.astype(np.intp)) != 1

    def restrained(likelihood: Classification, mask: np.ndarray) -> Classification:
        lowest = np.asarray(0.5 ** ((is_missed & mask).sum() / _MISSES_PER_HALVING))
        is_too_low = float(likelihood.temperature) < lowest
        return dataclasses.replace(template, temperature=lowest) if is_too_low else likelihood

    floored, others = restrained(fitted, rows.mask), list(map(restrained, fits, masks))
    if floored is not fitted:
        cautions = [each for each in cautions if each.topic is not Topic.AT_BOUND]
        warn(FEW_MISSES, Topic.FEW_MISSES)
    outliers.warn_of(outliers.rows_in(cautions, "y"), "y_val")
    for caution in cautions:
        if caution.topic is not Topic.OUTLIERS:
            warn(*caution)
    if any(new is not old for new, old in zip(others, fits, strict=True)):
        return CrossFit(floored, unseen(predict, others, folds))
    return CrossFit(floored, prediction)


def _variances(model: Model, stats: Stats, rows: Rows, template: Likelihood) -> CrossFit:
    """Fits `var = variance_scale * Var_t + noise` for each output."""
    unscaled = cast(RegressionPrediction, model.predict(stats, rows.x, template))
    errors = rows.y - unscaled.mean.astype(np.float64)
    terms = np.stack([unscaled.epistemic_var, unscaled.aleatoric_var], axis=-1)
    _check_outputs(errors, terms, rows.mask)
    count = num_outputs(errors.shape)

    def weights_on(mask: np.ndarray) -> Float[np.ndarray, "D 2"]:
        columns = errors.reshape(-1, count), terms.reshape(-1, count, 2), mask.reshape(-1, count)
        return np.stack([_weights(*(each[:, d] for each in columns)) for d in range(count)])

    def predict(weights: np.ndarray, fold: Fold) -> Prediction:
        scaled = (terms[fold] * weights).astype(terms.dtype)
        return RegressionPrediction(unscaled.mean[fold], *np.moveaxis(scaled, -1, 0))

    folds = folds_of(length(rows))
    prediction = unseen(predict, [weights_on(without(rows.mask, each)) for each in folds], folds)
    variance_scale, noise = map(for_each_output, weights_on(rows.mask).T)
    if isinstance(template, Heteroscedastic):
        return CrossFit(Heteroscedastic(variance_scale, noise), prediction)
    return CrossFit(Gaussian(1 / noise, variance_scale), prediction)


def _weights(
    errors: Float[np.ndarray, " N"], terms: Float[np.ndarray, "N 2"], mask: Bool[np.ndarray, " N"]
) -> Float[np.ndarray, " 2"]:
    """For one output. Draws that do not vary here keep the paper's scale of 1."""
    kept = np.flatnonzero(mask)
    if len(kept) > _MAX_ELEMENTS:
        kept = np.random.default_rng(0).choice(kept, _MAX_ELEMENTS, replace=False)
    weights = shares.fit_shares(errors[kept], terms[kept].T).weights
    return np.where(weights > 0, weights, 1)


def _check_outputs(
    errors: Float[np.ndarray, "N ..."], terms: Float[np.ndarray, "N ... 2"], mask: np.ndarray
) -> None:
    """Refuses what no weights can fit, and warns of outliers."""
    if not (np.isfinite(errors[mask]).all() and np.isfinite(terms[mask]).all()):
        raise ValueError(NOT_FINITE)
    if not (terms[mask][:, 1] > 0).all():
        raise ValueError(
            "The model's variance is 0 for some rows of x_val, which no scale can widen. Add a "
            "small floor to it in the model's call."
        )
    with np.errstate(all="ignore"):  # What is masked may hold anything.
        sizes = np.stack([np.where(mask, errors, 0), np.sqrt(terms[..., 0])]) / np.sqrt(
            terms[..., 1]
        )
    found = outliers.Outliers.of(*sizes.reshape(2, len(errors), -1, num_outputs(errors.shape)))
    outliers.warn_of(found.rows, "y_val")
