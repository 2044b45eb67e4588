"""`compare`: its result and table, the sums of the scores on the host, and their bootstrap."""

import dataclasses
import html
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray

from mcbn_jax._base import pytrees
from mcbn_jax._base.display import named_tuple, one_line
from mcbn_jax._base.pytrees import is_concrete, take_rows
from mcbn_jax._base.types import AnyArray, ArrayLike
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.settings import as_key, check_level
from mcbn_jax._data import frames
from mcbn_jax._data.targets import aligned, as_mask, check_finite_targets, read_labels
from mcbn_jax._fitting.outliers import Outliers, warn_of
from mcbn_jax._math import densities
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction

_NAMES = ("prediction", "other")
_ORDER = ("nll", "crps", "rmse", "brier", "accuracy")  # `jit` sorts the keys of a dict.
_SHOWN_OUTPUTS = 8
_MAX_GROUPS = 4096  # Grouping adds about 1% of noise to the width of an interval.
_ELEMENTS_AT_ONCE = 2**20
_MAX_LEVEL = 0.9999
_RESAMPLES_AT_ONCE = 250
_ROWS_FOR_SWING = 32
_UNSEEN = 3  # One sample in twenty holds none of a kind of label of which this many are expected.


class ScoreComparison(NamedTuple):
    """One score of two predictions. Each field is a scalar for one output, and [D] for several.

    Attributes:
        value: The score of the prediction.
        other: That of the other one.
        difference: `value - other`. Negative favours the prediction, except for accuracy.
        low: The lower end of the difference's interval.
        high: The upper end.
    """

    value: AnyArray
    other: AnyArray
    difference: AnyArray
    low: AnyArray
    high: AnyArray

    def __repr__(self) -> str:
        return named_tuple(self)


class _Table(NamedTuple):
    """Cells of text. The first `num_labels` columns hold labels, and the others numbers."""

    head: list[str]
    rows: list[list[str]]
    num_labels: int
    caption: str


@pytrees.register
@dataclass(frozen=True)
class Comparison:
    """Two predictions' scores on the same rows. `comparison["nll"]` is `comparison.scores["nll"]`.

    Attributes:
        scores: By name: `nll`, `crps` and `rmse`, or for labels `nll`, `brier` and `accuracy`.
        overall: The NLL over all outputs together, in scalars.
        num_rows: How many rows have an element that counts.
        level: The confidence level of each interval.
    """

    scores: dict[str, ScoreComparison]
    overall: ScoreComparison
    num_rows: int = field(metadata={"static": True})
    level: float = field(metadata={"static": True})

    def __getitem__(self, name: str) -> ScoreComparison:
        if name not in self.scores:
            raise KeyError(f"There is no score {name!r}. Choose from {sorted(self.scores)}.")
        return self.scores[name]

    def __repr__(self) -> str:
        return self._text() if self._has_numbers() else one_line(self)

    def _repr_html_(self) -> str | None:
        return self._html() if self._has_numbers() else None

    def _has_numbers(self) -> bool:
        """Whether there are values to show, and not tracers or shapes."""
        leaves = jax.tree.leaves(self)
        kinds = jax.Array | np.ndarray | np.number | float
        are_arrays = all(isinstance(leaf, kinds) for leaf in leaves)
        return bool(leaves) and are_arrays and pytrees.is_concrete(leaves)

    def _text(
        self, names: tuple[str, str] = _NAMES, outputs: Sequence[object] | None = None
    ) -> str:
        """An aligned table. `names` labels the two predictions, and `outputs` the outputs."""
        table = self._table(names, outputs)
        lines = [table.head, *table.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

        def aligned(cells: list[str]) -> str:
            padded = (
                cell.ljust(widths[i]) if i < table.num_labels else cell.rjust(widths[i])
                for i, cell in enumerate(cells)
            )
            return "  ".join(padded)

        return "\n".join([*map(aligned, lines), table.caption])

    def _html(
        self, names: tuple[str, str] = _NAMES, outputs: Sequence[object] | None = None
    ) -> str:
        """The table of `_text`, for a notebook."""
        table = self._table(names, outputs)

        def row(cells: list[str], tag: str) -> str:
            parts = []
            for i, cell in enumerate(cells):
                side = "left" if i < table.num_labels else "right"
                parts.append(f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>')
            return f"<tr>{''.join(parts)}</tr>"

        body = "".join(row(cells, "td") for cells in table.rows)
        return (
            f'<table><caption style="caption-side: bottom">{html.escape(table.caption)}</caption>'
            f"<thead>{row(table.head, 'th')}</thead><tbody>{body}</tbody></table>"
        )

    def _table(self, names: tuple[str, str], outputs: Sequence[object] | None) -> _Table:
        num_outputs = np.size(self["nll"].value)
        labels = [str(label) for label in (range(num_outputs) if outputs is None else outputs)]
        if len(labels) != num_outputs:
            raise ValueError(f"outputs has {len(labels)} names for {num_outputs} output(s).")
        head = ["output", "score", *names, "difference", f"{100 * self.level:g}% interval"]
        rows = [["all", "nll", *_cells(self.overall, 0)]] if num_outputs > 1 else []
        for output, label in enumerate(labels[:_SHOWN_OUTPUTS]):
            for name in sorted(self.scores, key=_ORDER.index):
                rows.append([label, name, *_cells(self[name], output)])
        exception = ", except for accuracy" if "accuracy" in self.scores else ""
        caption = f"On {self.num_rows:,} rows. Lower is better{exception}."
        if num_outputs > _SHOWN_OUTPUTS:
            caption += f" The first {_SHOWN_OUTPUTS} of {num_outputs:,} outputs are shown."
        if num_outputs == 1 and outputs is None:
            return _Table(head[1:], [cells[1:] for cells in rows], 1, caption)
        return _Table(head, rows, 2, caption)


def _cells(score: ScoreComparison, output: int) -> list[str]:
    value, other, difference, low, high = (np.asarray(part).flat[output] for part in score)
    return [f"{value:.4g}", f"{other:.4g}", f"{difference:+.3g}", f"[{low:+.3g}, {high:+.3g}]"]


class _Rows(NamedTuple):
    """Both predictions, their targets and which of those count, as host arrays."""

    prediction: Prediction
    other: Prediction
    y: np.ndarray
    mask: np.ndarray


class _GroupSums(NamedTuple):
    """K scores of two predictions, summed within each of the G groups of rows that are resampled.

    Attributes:
        value: The sums for the prediction.
        other: Those for the other one.
        size: How many elements each sum has.
        is_root: Whether a score is the square root of its mean, as RMSE is.
    """

    value: Float[np.ndarray, "G K"]
    other: Float[np.ndarray, "G K"]
    size: Float[np.ndarray, "G K"]
    is_root: Bool[np.ndarray, " K"]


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
    An output that `where` keeps in fewer than two rows has an interval of NaN. It warns where a
    few labels of a kind that the rows lack, such as of a rare class, would reverse a verdict.
    It computes in float64 on the host, and so does not work under `jit`. Its result passes through.

    Args:
        prediction: The prediction to judge.
        other: One of the same kind and shape to judge it against.
        y: The targets of both.
        where: Which elements count.
        level: The confidence level of each interval on its own, up to 0.9999.
        key: Chooses the resamples. Without one they are the same in every call.

    Returns:
        The scores by name, as in `result["nll"].difference`. It prints as a table.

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
    columns = _bootstrap(sums, level, seed)

    def score(number: int) -> ScoreComparison:
        by_score = (np.reshape(part[:-1], (len(names), -1)) for part in columns)
        return ScoreComparison(*(part[number].squeeze()[()] for part in by_score))

    scores = {name: score(number) for number, name in enumerate(names)}
    if isinstance(prediction, ClassificationPrediction):
        _warn_of_unseen_labels(take_rows(rows, kept[:_ROWS_FOR_SWING]), sums, scores["nll"])
    else:
        _warn_of_outliers(rows)
    return Comparison(scores, take_rows(columns, -1), len(kept), level)


def _as_level(level: float) -> float:
    if np.ndim(level):
        raise ValueError(f"level must be one number, but has shape {np.shape(level)}.")
    check_level(level)
    if level > _MAX_LEVEL:
        raise ValueError(f"level must be at most {_MAX_LEVEL} for a bootstrap, but got {level}.")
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
    """Checks the targets, and gives every host array a last axis of outputs, even for one."""
    y = np.asarray(y) if isinstance(y, jax.Array) else y
    if isinstance(prediction, RegressionPrediction):
        shape, has_outputs = prediction.mean.shape, True
        where = frames.mask_in_order(where, frames.names_of(y))
        values, mask = np.asarray(aligned(y, shape, "y"), float), as_mask(where, shape)
        check_finite_targets(values, mask, "y")
        values = np.where(mask, values, 0)
    else:
        shape, has_outputs = prediction._label_shape, prediction.log_complement is not None
        labels = read_labels(y, shape, prediction._num_classes, where)
        mask = as_mask(labels.where, shape)
        values = np.where(mask, labels.y.reshape(shape), 0).astype(int)
    rank = len(shape)

    def with_outputs(array: AnyArray) -> np.ndarray:
        return np.asarray(array) if has_outputs and rank > 1 else np.expand_dims(array, rank)

    parts = _for_scoring(prediction), _for_scoring(other), values, mask
    return _Rows(*jax.tree.map(with_outputs, parts))


def _for_scoring(prediction: Prediction) -> Prediction:
    """On the host, with every field in full shape, and without the covariance."""
    if isinstance(prediction, RegressionPrediction):
        prediction = dataclasses.replace(prediction, cov=None)
    on_host: Prediction = jax.device_get(prediction)
    return on_host._expanded()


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
    if fewest < 10:
        warn(
            f"An output has only {fewest} row(s) that count, so its intervals are too narrow or "
            "NaN. Pass some dozens of rows."
        )
    return kept


def _warn_of_outliers(rows: _Rows) -> None:
    """Warns of rows that both regressions miss by far. One's miss alone is that one's fault."""

    def far_off(prediction: Prediction) -> set[int]:
        assert isinstance(prediction, RegressionPrediction)
        with np.errstate(over="ignore"):
            errors = np.where(rows.mask, rows.y - prediction.mean, 0).astype(np.float32)
        return set(Outliers.of(errors.reshape(len(errors), -1, errors.shape[-1])).rows)

    warn_of(sorted(far_off(rows.prediction) & far_off(rows.other)), "y")


def _warn_of_unseen_labels(some: _Rows, sums: _GroupSums, nll: ScoreComparison) -> None:
    """Warns of a verdict on the NLL that rests on what the rows lack, which no resample can show.

    An output's swing is what one label would gain the loser, if it were of the loser's best class.
    """
    winner = np.atleast_1d(1 * (nll.high < 0) - 1 * (nll.low > 0))  # 0 without a verdict.
    other, own = (
        cast(ClassificationPrediction, each)._by_class for each in (some.other, some.prediction)
    )
    with np.errstate(invalid="ignore"):
        gains = np.nan_to_num(winner[:, None] * (other - own), posinf=0, neginf=0)
        leads = winner * (sums.other - sums.value)[:, : len(winner)]
    best = np.where(some.mask, gains.max(-1), 0).reshape(-1, len(winner))
    swing = best.sum(0, np.float64) / np.maximum(some.mask.reshape(best.shape).sum(0), 1)
    lead, seen_against = leads.sum(0), -np.minimum(leads, 0).sum(0)
    if np.any(np.maximum(lead, seen_against) < _UNSEEN * swing):
        warn(
            f"Hardly any label in y speaks for the prediction with the higher NLL, and {_UNSEEN} "
            "more that did would reverse the result, so the intervals are too sure. Pass more "
            "rows, with some dozens of each rare class."
        )


def _sums(rows: _Rows, kept: np.ndarray) -> tuple[list[str], _GroupSums]:
    """The scores' names, and their sums in each group. The rows `kept` go to the groups in turn.

    There is a column for each score and output, and a last one for the NLL of all outputs.
    """
    num_groups = min(len(kept), _MAX_GROUPS)
    row_size = jax.tree.leaves(rows.prediction)[0][0].size
    step = min(max(1, _ELEMENTS_AT_ONCE // row_size), num_groups)
    no_rows = take_rows(rows, slice(0))
    names = list(_element_scores(no_rows.prediction, no_rows.y))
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
    return names, _GroupSums(value, other, count, is_root)


@np.errstate(all="ignore")  # Masked elements may hold anything.
def _element_scores(prediction: Prediction, y: np.ndarray) -> dict[str, np.ndarray]:
    """Each element's scores in float64, with the shape of `y`. "rmse" holds the squared errors."""
    prediction = jax.tree.map(lambda leaf: leaf.astype(float), prediction)
    if isinstance(prediction, RegressionPrediction):
        error, var = y - prediction.mean, prediction.var
        return {
            "nll": -densities.normal_log_density(error, var),
            "crps": densities.normal_crps(error, var),
            "rmse": error**2,
        }
    log_probs, is_binary = prediction._by_class, prediction.log_complement is not None
    return {
        "nll": -densities.pick(log_probs, y),
        "brier": densities.brier(log_probs, y, is_binary=is_binary),
        "accuracy": densities.hits(log_probs, y),
    }


def _checked_scores(
    prediction: Prediction, rows: _Rows, numbers: np.ndarray, name: str
) -> dict[str, np.ndarray]:
    """Each element's scores, which are 0 where it does not count."""
    scores = _element_scores(prediction, rows.y)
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


def _bootstrap(sums: _GroupSums, level: float, seed: Sequence[int]) -> ScoreComparison:
    """Paired percentile intervals for each of the K scores, all from the same resamples."""
    with np.errstate(invalid="ignore"):  # For 0 / 0 and inf - inf, which are NaN.
        value = _root_where(sums.value.sum(0) / sums.size.sum(0), sums.is_root)
        other = _root_where(sums.other.sum(0) / sums.size.sum(0), sums.is_root)
        difference = value - other
    # One infinite score makes the expected score infinite, whatever a resample leaves out.
    low = np.where(np.isinf(difference), difference, np.nan)
    high = low.copy()
    has_spread = np.count_nonzero(sums.size, axis=0) > 1
    usable = np.flatnonzero(np.isfinite(difference) & has_spread)
    num_resamples = max(2000, math.ceil(20 / (1 - level)))  # At least 20 miss the interval.
    width = 2 * _ELEMENTS_AT_ONCE // max(num_resamples, len(sums.size))
    tail = (1 - level) / 2
    for start in range(0, len(usable), width):
        which = usable[start : start + width]
        part = _GroupSums(*(each[..., which] for each in sums))
        resampled = np.concatenate(list(_differences(part, num_resamples, seed)))
        low[which], high[which] = np.nanquantile(resampled, [tail, 1 - tail], axis=0)
    return ScoreComparison(value, other, difference, low, high)


def _root_where(mean: np.ndarray, is_root: np.ndarray) -> np.ndarray:
    return np.where(is_root, np.sqrt(np.maximum(mean, 0)), mean)


def _differences(sums: _GroupSums, num_resamples: int, seed: Sequence[int]) -> Iterator[np.ndarray]:
    """The difference in each resample, a block at a time. It is NaN where no element counts."""
    generator = np.random.default_rng(seed)
    num_groups = len(sums.size)
    gap = sums.value - sums.other  # It is exactly 0 for equal predictions, and so is the result.
    for _ in range(0, num_resamples, _RESAMPLES_AT_ONCE):
        drawn = generator.integers(num_groups, size=(_RESAMPLES_AT_ONCE, num_groups))
        weights = np.array([np.bincount(each, minlength=num_groups) for each in drawn], float)
        count = weights @ sums.size
        count[count == 0] = np.nan
        other = weights @ sums.other / count
        value = other + weights @ gap / count
        yield _root_where(value, sums.is_root) - _root_where(other, sums.is_root)
