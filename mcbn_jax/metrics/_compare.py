"""Whether one prediction scores better than another, beyond the noise of the rows."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mcbn_jax._base.pytrees import is_concrete, take_rows
from mcbn_jax._base.types import ArrayLike
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.settings import as_key, check_level
from mcbn_jax._data.targets import aligned, as_mask, check_finite, read_labels
from mcbn_jax.metrics._bootstrap import MAX_LEVEL, Sums, compare_means
from mcbn_jax.metrics._comparison import Comparison, ScoreComparison
from mcbn_jax.metrics._host_scores import element_scores
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction

_MAX_GROUPS = 4096  # Grouping adds about 1% of noise to the width of an interval.
_ENOUGH_ROWS = 10
_ELEMENTS_AT_ONCE = 2**20


class _Rows(NamedTuple):
    """Both predictions, their targets and which of those count, as host arrays."""

    prediction: Prediction
    other: Prediction
    y: np.ndarray
    mask: np.ndarray


def compare(
    prediction: Prediction,
    other: Prediction,
    y: ArrayLike,
    *,
    where: ArrayLike | None = None,
    level: float = 0.95,
    key: PRNGKeyArray | None = None,
) -> Comparison:
    """Both predictions' scores for each output, with paired bootstrap intervals of the difference.

    Regression gets `nll`, `crps` and `rmse`, and classification `nll`, `brier` and `accuracy`.
    The outputs lie on the last axis; a `Categorical` prediction has one. The intervals are
    percentiles of at least 2,000 resamples of whole rows, so the pixels of an image stay together.
    Beyond 4,096 rows, that many random groups of rows are resampled, which bounds the work.

    If one score is infinite, so are the difference and its interval; if both are, those are NaN.
    An output that `where` keeps in fewer than two rows has an interval of NaN.
    It computes in float64 on the host, and so does not work under `jit`. Its result passes through.

    Args:
        prediction: The prediction to judge.
        other: One of the same kind and shape to judge it against.
        y: The targets of both.
        where: Which elements count.
        level: The confidence level of each interval on its own, up to 0.9999.
        key: Chooses the resamples. Without one they are the same in every call.

    Examples:
        >>> y = jnp.linspace(-2, 2, 100)
        >>> wide = mcbn.summarize(jnp.zeros((1, 100)), mcbn.Gaussian(tau=1.0))
        >>> narrow = mcbn.summarize(jnp.zeros((1, 100)), mcbn.Gaussian(tau=4.0))
        >>> nll = mcbn.metrics.compare(wide, narrow, y)["nll"]
        >>> print(f"{nll.difference:.2f}", nll.high < 0)
        -1.35 True
    """
    if not is_concrete(prediction, other, y, where, level, key):
        raise TypeError(
            "compare computes on the host, so it cannot be traced. Return the predictions from "
            "jit, and compare them outside it."
        )
    level = _as_level(level)
    _check_alike(prediction, other)
    with jax.ensure_compile_time_eval():
        seed = [0] if key is None else np.asarray(jax.random.key_data(as_key(key))).tolist()
        rows = _as_rows(prediction, other, y, where)
    kept = _kept_rows(rows.mask)
    if len(kept) > _MAX_GROUPS:  # Neighbours may be alike, so they must not share a group.
        kept = np.random.default_rng([*seed, 1]).permutation(kept)
    names, sums = _sums(rows, kept)
    columns = compare_means(sums, level, seed)

    def score(number: int) -> ScoreComparison:
        by_score = (np.reshape(part[:-1], (len(names), -1)) for part in columns)
        return ScoreComparison(*(part[number].squeeze()[()] for part in by_score))

    scores = {name: score(number) for number, name in enumerate(names)}
    return Comparison(scores, take_rows(columns, -1), len(kept), level)


def _as_level(level: float) -> float:
    if np.ndim(level):
        raise ValueError(f"level must be one number, but has shape {np.shape(level)}.")
    check_level(level)
    if level > MAX_LEVEL:
        raise ValueError(f"level must be at most {MAX_LEVEL} for a bootstrap, but got {level}.")
    return float(level)


def _description(prediction: object, name: str) -> str:
    if isinstance(prediction, RegressionPrediction):
        return f"a regression of shape {prediction.mean.shape}"
    if isinstance(prediction, ClassificationPrediction):
        kind = "Categorical" if prediction.log_complement is None else "Bernoulli"
        return f"a {kind} prediction of shape {prediction.log_probs.shape}"
    raise TypeError(
        f"{name} must be a prediction, but got {type(prediction).__name__}. Make one with "
        "`predict` or `summarize`, and compare several heads one at a time."
    )


def _check_alike(prediction: Prediction, other: Prediction) -> None:
    first, second = _description(prediction, "prediction"), _description(other, "other")
    if first != second:
        raise ValueError(
            f"prediction is {first}, but other is {second}. Pass two predictions of the same "
            "rows and outputs."
        )


def _as_rows(
    prediction: Prediction, other: Prediction, y: ArrayLike, where: ArrayLike | None
) -> _Rows:
    """The last axis of the targets and the mask is that of the outputs, even if there is one."""
    y = np.asarray(y) if isinstance(y, jax.Array) else y
    if isinstance(prediction, RegressionPrediction):
        shape, has_outputs = prediction.mean.shape, True
        values, mask = np.asarray(aligned(y, shape, "y"), float), as_mask(where, shape)
        check_finite(values, mask, "y")
        values = np.where(mask, values, 0)
    else:
        shape, has_outputs = prediction._label_shape, prediction.log_complement is not None
        labels = read_labels(y, shape, prediction._num_classes, where)
        mask = as_mask(labels.where, shape)
        values = np.where(mask, labels.y.reshape(shape), 0).astype(int)
    rank = len(shape)

    def on_host(leaf: ArrayLike) -> np.ndarray:
        array = np.asarray(leaf)
        return array if has_outputs and rank > 1 else np.expand_dims(array, rank)

    parts = _without_cov(prediction), _without_cov(other), values, mask
    return _Rows(*jax.tree.map(on_host, parts))


def _without_cov(prediction: Prediction) -> Prediction:
    if isinstance(prediction, ClassificationPrediction):
        return prediction
    return RegressionPrediction(prediction.mean, prediction.epistemic_var, prediction.aleatoric_var)


def _kept_rows(mask: np.ndarray) -> np.ndarray:
    """The numbers of the rows in which any element counts."""
    by_output = np.atleast_2d(mask.any(tuple(range(1, mask.ndim - 1))))
    kept = np.flatnonzero(by_output.any(1))
    if len(kept) < 2:
        raise ValueError(
            f"compare resamples rows, and y has {len(kept)} that count. Pass at least 2, and for "
            "intervals to rely on, some dozens."
        )
    fewest = by_output.sum(0).min()
    if fewest < _ENOUGH_ROWS:
        warn(
            f"An output has only {fewest} row(s) that count, so its intervals are too narrow or "
            "NaN. Pass some dozens of rows."
        )
    return kept


def _sums(rows: _Rows, kept: np.ndarray) -> tuple[list[str], Sums]:
    """The scores' names, and their sums in each group of rows. `kept` is dealt out like cards.

    There is a column for each score and output, and a last one for the NLL of all outputs.
    """
    num_groups = min(len(kept), _MAX_GROUPS)
    row_size = jax.tree.leaves(rows.prediction)[0][0].size
    step = min(max(1, _ELEMENTS_AT_ONCE // row_size), num_groups)
    no_rows = take_rows(rows, slice(0))
    names = list(element_scores(no_rows.prediction, no_rows.y))
    num_outputs = rows.y.shape[-1]
    is_root = np.append(np.repeat([name == "rmse" for name in names], num_outputs), False)
    value, other, count = np.zeros((3, num_groups, len(is_root)))
    for start in range(0, len(kept), step):
        numbers = kept[start : start + step]
        part = take_rows(rows, numbers)
        groups = np.arange(start, start + len(numbers)) % num_groups
        of_prediction = _checked_scores(part.prediction, part, numbers, "prediction")
        of_other = _checked_scores(part.other, part, numbers, "other")
        with np.errstate(invalid="ignore"):  # Point masses can score both inf and -inf.
            value[groups] += _columns(of_prediction)
            other[groups] += _columns(of_other)
        count[groups] += _columns(dict.fromkeys(names, part.mask))
    return names, Sums(value, other, count, is_root)


def _checked_scores(
    prediction: Prediction, rows: _Rows, numbers: np.ndarray, name: str
) -> dict[str, np.ndarray]:
    """Each element's scores, which are 0 where it does not count."""
    scores = element_scores(prediction, rows.y)
    scores = {score: np.where(rows.mask, values, 0) for score, values in scores.items()}
    for values in scores.values():
        if np.isnan(values).any():
            row = numbers[np.argwhere(np.isnan(values))[0, 0]]
            raise ValueError(
                f"{name} cannot be scored in row {row}, where it is NaN or has a negative "
                "variance. Drop such rows, or mask them with `where=`."
            )
    return scores


def _columns(scores: dict[str, np.ndarray]) -> np.ndarray:
    """The sums within each row, in the columns of `_sums`."""
    within_a_row = tuple(range(1, scores["nll"].ndim - 1))
    by_output = {name: values.sum(within_a_row) for name, values in scores.items()}
    overall = by_output["nll"].sum(1, keepdims=True)
    return np.concatenate([*by_output.values(), overall], axis=1)
