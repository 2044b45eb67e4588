"""The frozen bundle that `fit` returns."""

import functools
import itertools
import math
import os
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mcbn_jax import conformal, neighbors, shift
from mcbn_jax._base import pytrees
from mcbn_jax._base.display import brief
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, ArrayLike, Inputs, Params, PyTree
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.limits import MAX_RESULT_BYTES
from mcbn_jax._data.chunks import Padded, resized
from mcbn_jax._data.frames import Columns
from mcbn_jax._data.reader import Reader
from mcbn_jax._engine.devices import Options, as_options
from mcbn_jax.calibration._labelled import RunOptions
from mcbn_jax.conformal._thresholds import RUNGS, is_on_ladder
from mcbn_jax.kernel import sample_functions
from mcbn_jax.kernel._linearize import Linearized, first_order, original
from mcbn_jax.kernel._predict import Launched, as_cov_limit, predict_padded
from mcbn_jax.kernel._warm_up import serve_each_size
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.likelihoods._protocol import PredictionT
from mcbn_jax.neighbors._memory import corrected_padded
from mcbn_jax.network import Network, Stats
from mcbn_jax.predictions import (
    ClassificationPrediction,
    Prediction,
    RegressionPrediction,
    _Rescaled,
)
from mcbn_jax.predictor import _onnx, _renewal, _saving
from mcbn_jax.predictor._job import as_level
from mcbn_jax.predictor._report import STALE, FitReport, Note, in_words
from mcbn_jax.predictor._units import Units
from mcbn_jax.shift._adapt import Baseline
from mcbn_jax.shift._monitor import check_suits
from mcbn_jax.shift._novelty import novelty_padded
from mcbn_jax.shift._watch import check_watch
from mcbn_jax.storage._codec import stored


class _Answer(NamedTuple):
    """One program gives both, so that `predict` and `interval` compile the network only once.

    Attributes:
        prediction: In the targets' units.
        covering: The conformal intervals of a regression, or the label sets of a classifier.
    """

    prediction: Prediction
    covering: PyTree


@stored("predictor", without=("net", "params"))
@pytrees.register
@dataclass(frozen=True, repr=False, eq=False)
class Predictor(Generic[PredictionT]):
    """A network with calibrated uncertainty. Get one from `fit` or `Predictor.load`.

    It is an immutable pytree, so it passes through `jit` as an argument or by closure. As an
    argument, another one recompiles only if its shapes, its kind of choice or its columns differ.

    Attributes:
        net: The network.
        params: Its parameters.
        stats: The chosen draws. The standard pass is a set of one.
        likelihood: The calibrated likelihood, in the units of the model's outputs.
        threshold: The conformal threshold.
        level: The coverage that the threshold was set for.
        units: For a regression, the `scale` and `offset` that take outputs to the targets' units.
        report: What was chosen, and whether it helps.
        columns: For each array of the inputs, the names of its columns or None.
        monitor: What `detect` and `novelty` compare with, if `with_monitor` has set it.
        memory: The training rows that correct a prediction, if the choice is "with neighbors".
        center: The draws' average, if the choice is "linearized". `likelihood` and `memory` are
            then those of the network that `linearize(net, params, stats)` returns.
    """

    net: Network
    params: Params
    stats: Stats
    likelihood: Likelihood[PredictionT]
    threshold: Float[AnyArray, "..."]
    level: Float[AnyArray, ""]
    units: Units | None
    report: FitReport
    _probe: Inputs  # Made-up rows, by which `load` tells this network from another.
    columns: Columns = field(metadata={"static": True})
    monitor: shift.Monitor | None = None
    memory: neighbors.Memory | None = None
    center: Stats | None = None
    # Files of version 2 lack these two: the thresholds for other levels, and what `adapt` needs.
    _ladder: Float[AnyArray, "rungs ..."] | None = None
    _baseline: Baseline | None = None

    @property
    def is_stale(self) -> bool:
        """Whether it has adapted since it was calibrated. `recalibrate` mends that."""
        return Note.STALE in self.report._notes

    def predict(
        self,
        x: Inputs,
        *,
        full_cov: bool = False,
        mesh: Mesh | None = None,
        memory_budget: int | None = None,
        tile: tuple[int, int] | None = None,
        max_result_bytes: int = MAX_RESULT_BYTES,
    ) -> PredictionT:
        """The predictive distribution at `x`, in the targets' units.

        Args:
            x: Rows in any form that `mcbn.predict` takes. After a fit on frames, columns are taken
                by name: from a frame, a dict of columns, one record, or a list of records.
            full_cov: As in `mcbn.predict`.
            mesh: As in `mcbn.predict`.
            memory_budget: As in `mcbn.predict`.
            tile: As in `mcbn.predict`.
            max_result_bytes: As in `mcbn.predict`.

        Returns:
            A `RegressionPrediction` or a `ClassificationPrediction`.
        """
        options = as_options(mesh, memory_budget, tile)
        answer = self._answer(x, options, as_cov_limit(full_cov, max_result_bytes))
        return cast(PredictionT, answer.holding(answer.arrays.prediction).trimmed())

    def interval(
        self: "Predictor[RegressionPrediction]",
        x: Inputs,
        *,
        level: float | None = None,
        mesh: Mesh | None = None,
        memory_budget: int | None = None,
    ) -> tuple[Float[Array, "N ..."], Float[Array, "N ..."]]:
        """Conformal intervals, which hold about a share `level` of the targets.

        Args:
            x: Rows, as for `predict`.
            level: Another coverage than the predictor's, up to 0.999. It is rounded up to three
                decimals, and compiles nothing. Too few validation rows make the intervals infinite.
            mesh: As in `mcbn.predict`.
            memory_budget: As in `mcbn.predict`.

        Returns:
            `(low, high)`, each with the shape of the outputs.
        """
        if self.units is None:
            raise TypeError("interval is for regression. For a classifier call label_sets(x).")
        return self._covering(x, level, as_options(mesh, memory_budget))

    def label_sets(
        self: "Predictor[ClassificationPrediction]",
        x: Inputs,
        *,
        level: float | None = None,
        mesh: Mesh | None = None,
        memory_budget: int | None = None,
    ) -> Bool[Array, "N ... C"]:
        """Conformal sets of labels, which hold about a share `level` of the true ones.

        Args:
            x: Rows, as for `predict`.
            level: As in `interval`.
            mesh: As in `mcbn.predict`.
            memory_budget: As in `mcbn.predict`.

        Returns:
            A mask over the classes, as from `conformal.label_sets`.
        """
        if self.units is not None:
            raise TypeError("label_sets is for classifiers. For a regression call interval(x).")
        return self._covering(x, level, as_options(mesh, memory_budget))

    def sample_functions(
        self: "Predictor[RegressionPrediction]", key: PRNGKeyArray, x: Inputs, *, num_samples: int
    ) -> Float[Array, "S N ..."]:
        """`mcbn.sample_functions` with this predictor's parts, in the targets' units.

        Args:
            key: A random key, which alone sets the functions.
            x: Rows, as for `predict`.
            num_samples: S, the number of functions.

        Returns:
            Their values, with shape [S, N, ...].
        """
        if self.units is None:
            raise TypeError("sample_functions is for regression. For a classifier call predict(x).")
        if self.memory is not None or pytrees.length(self.stats) == 1:
            raise ValueError(
                "Functions come from draws, so the standard pass and neighbors give none. Fit with "
                'method="conditioned draws" or "plain draws", and without neighbors.'
            )
        arguments = key, *self._model, self.stats, self._rows(x, "x"), self.likelihood
        values = sample_functions(*arguments, num_samples=num_samples)
        scale, offset = (jnp.broadcast_to(each, values.shape) for each in self.units)
        return values * scale + offset

    def _covering(self, x: Inputs, level: float | None, options: Options) -> PyTree:
        self._warn_if_stale()
        at_level = self if level is None else replace(self, threshold=self._threshold_for(level))
        answer = at_level._answer(x, options)
        return answer.holding(answer.arrays.covering).trimmed()

    def _warn_if_stale(self) -> None:
        if is_concrete(self.report._findings.notes) and self.is_stale:
            warn(STALE)

    def _threshold_for(self, level: float) -> AnyArray:
        if not is_concrete(level):
            raise TypeError("level cannot be traced. Close over it, or make it a static argument.")
        level = as_level(level)
        if is_concrete(self.level) and np.float32(level) == np.float32(self.level):
            return self.threshold
        if self._ladder is None:
            raise ValueError(
                "This predictor comes from a file of version 2, which holds the threshold for one "
                "level only. Call `recalibrate` on its validation rows."
            )
        own = self._ladder, self.threshold, self.level
        if is_concrete(own) and not is_on_ladder(*jax.device_get(own)):
            raise ValueError(
                "This predictor's threshold was replaced, and serves its own level only. For "
                "another, replace it with that of `conformal.fit(..., level=)`."
            )
        rung = math.ceil(round(level * RUNGS, 3))
        if rung >= RUNGS:
            raise ValueError(f"level can be 0.999 at most, but is {level}. Pass it to `fit`.")
        threshold = self._ladder[max(rung, 1) - 1]
        if is_concrete(threshold) and np.isinf(threshold).any():
            warn(
                f"The validation rows were too few for level={level:g}, so a threshold is infinite "
                "and rules nothing out. Lower it, or call `recalibrate` on more rows."
            )
        return jax.device_put(threshold)

    def adapt(
        self,
        x: Inputs,
        *,
        same_classes: bool = False,
        mesh: Mesh | None = None,
        memory_budget: int | None = None,
    ) -> Self:
        """A copy that follows a shift of the inputs, by `shift.adapt`. It needs no labels.

        It works whatever `fit` chose, and without the training data. Any monitor is fitted again,
        so that `x` is usual to it. With under 20 of its batches it then misses more shifts.

        Args:
            x: Unlabelled new rows, as for `predict`. Some hundreds do well.
            same_classes: Whether you know that a classifier's mix of classes is as usual. By
                default it declines, with a warning, a shift that a new mix may explain.
            mesh: As in `mcbn.predict`.
            memory_budget: As in `mcbn.predict`.

        Returns:
            The adapted predictor, which `is_stale` until `recalibrate`. If nothing moves, this one.
        """
        options = as_options(mesh, memory_budget)
        return _renewal.adapt(self, self._rows(x, "x"), same_classes, options)

    def recalibrate(
        self,
        key: PRNGKeyArray,
        x: Inputs,
        y: ArrayLike | None,
        *,
        where: ArrayLike | None = None,
        mesh: Mesh | None = None,
        memory_budget: int | None = None,
    ) -> Self:
        """A copy whose likelihood, thresholds and report come from new labelled rows.

        The choice and its draws stay. Conditioned draws get one factor for each output's variance.
        The report compares with the model's own standard pass, and so shows what adapting gained.
        A network without running statistics has none: its standard pass has adapted too.

        Args:
            key: A random key, for shuffling the rows.
            x: Rows that the model was not trained on, as `x_val` in `fit`.
            y: Their targets, as `y_val` in `fit`.
            where: As in `fit`.
            mesh: As in `mcbn.predict`.
            memory_budget: As in `mcbn.predict`.

        Returns:
            The calibrated predictor, which is not stale.
        """
        as_options(mesh, memory_budget)
        keywords = RunOptions(mesh=mesh, memory_budget=memory_budget)
        return _renewal.recalibrate(self, key, x, y, where, keywords)

    def nearest(self, x: Inputs, *, k: int = 5) -> neighbors.Nearest:
        """The kept training rows that look most like each row of `x` to the network's layers.

        Args:
            x: Rows, as for `predict`.
            k: How many to find for each row.

        Returns:
            Their `indices` in `x_train` and their `distances`, as from `neighbors.nearest`.
        """
        if self.memory is None:
            raise ValueError(
                "This predictor holds no training rows. To keep them whether or not they gain, fit "
                f'it with method="{self.report.choice} with neighbors".'
            )
        if is_concrete(self.report) and Note.LOADER_ORDER in self.report._notes:
            warn(in_words(Note.LOADER_ORDER, self.report._findings)[0])
        x = self._rows(x, "x")
        return neighbors.nearest(*self._model, self.stats, x, self.memory, k=k)

    def warm_up(
        self,
        x: Inputs,
        *,
        max_rows: int,
        mesh: Mesh | None = None,
        memory_budget: int | None = None,
    ) -> None:
        """Compiles `predict`, and `interval` or `label_sets`, for up to `max_rows` rows.

        With a monitor it compiles `novelty`, `detect` and `observe` too.

        Args:
            x: An example of a request, as in `mcbn.warm_up`.
            max_rows: The rows of the largest request.
            mesh: What the requests will pass.
            memory_budget: What the requests will pass.
        """
        options = as_options(mesh, memory_budget)

        def serve(rows: Inputs) -> list[Padded]:
            answer = self._answer(rows, options, checks_values=False)
            return [answer.holding(part) for part in answer.arrays]

        def watch(monitor: shift.Monitor, rows: Inputs) -> list[Padded]:
            unspread = as_options(None, memory_budget)
            return [novelty_padded(self.net, self.params, monitor, rows, unspread)]

        x = self._rows(x, "x")
        serve_each_size(serve, x, max_rows, mesh)
        if self.monitor is not None:
            serve_each_size(functools.partial(watch, self.monitor), x, max_rows, None)
            self.detect(resized(self._probe, self.monitor.batch_size))
            self.observe(shift.watch(self.monitor), self._probe)

    @property
    def _level_as_given(self) -> float:
        """The level is stored in float32, and 0.9 must not come back as 0.89999998."""
        return float(str(np.asarray(self.level)))

    @property
    def _model(self) -> tuple[Network, Params]:
        """The network that answers."""
        if self.center is None:
            return self.net, self.params
        net, params = original(self.net, self.params)
        return first_order(net), Linearized(params, self.center)

    def _rows(self, x: Inputs, name: str) -> Inputs:
        return Reader.like(self._probe, self.columns).uncopied_rows(x, name)

    def _answer(
        self, x: Inputs, options: Options, cov_limit: int | None = None, checks_values: bool = True
    ) -> Padded[_Answer]:
        arguments = *self._model, self.stats, self._rows(x, "x")
        # `fit` has told logits from probabilities, on more rows than a request may have.
        is_settled = isinstance(self.likelihood, Classification) and self.likelihood.from_logits
        launch = predict_padded
        if self.memory is not None:
            launch = functools.partial(corrected_padded, memory=self.memory)
        launched = launch(
            *arguments,
            self.likelihood,
            options,
            cov_limit,
            derive=_derivation(self.units, self.threshold),
            checks_values=checks_values and not is_settled,
        )
        return launched.holding(
            _answer_of(launched.arrays, self.units, checks_values=checks_values)
        )

    def with_monitor(self, monitor: shift.Monitor | None) -> Self:
        """A copy that holds a monitor, and saves it in the same file.

        Args:
            monitor: From `shift.fit`, for this network, these weights and these columns in this
                order. None removes it.

        Returns:
            The new predictor. Columns that only the monitor knows become its own too.
        """
        if monitor is None:
            return replace(self, monitor=None)
        check_suits(self.net, self.params, monitor, self._probe, self.columns)
        both = itertools.zip_longest(self.columns, monitor.columns)
        return replace(self, monitor=monitor, columns=tuple(own or its for own, its in both))

    def detect(self, batch: Inputs) -> shift.Detection:
        """Tests whether a batch is like the usual inputs.

        Args:
            batch: `monitor.batch_size` rows, as for `predict`.

        Returns:
            What `shift.detect` returns.
        """
        batch = self._rows(batch, "batch")
        return shift.detect(self.net, self.params, self._required_monitor(), batch)

    def novelty(self, x: Inputs, *, memory_budget: int | None = None) -> Float[Array, " N"]:
        """Tests whether each row is like the usual inputs.

        Args:
            x: Rows, as for `predict`.
            memory_budget: As in `mcbn.predict`.

        Returns:
            A p-value for each row, as from `shift.novelty`.
        """
        x = self._rows(x, "x")
        monitor = self._required_monitor()
        return shift.novelty(self.net, self.params, monitor, x, memory_budget=memory_budget)

    def observe(self, watch: shift.Watch, x: Inputs) -> shift.Watch:
        """Shows a watch the next rows of its stream.

        Args:
            watch: From `shift.watch(predictor.monitor)`, or from the last call.
            x: Any number of rows, as for `predict`.

        Returns:
            What `shift.observe` returns.
        """
        check_watch(watch)
        if self.monitor is not None and not watch._may_be_of(self.monitor):
            raise ValueError(
                "watch is of another monitor than this predictor's, which `adapt` renews. Start "
                "again with `shift.watch(predictor.monitor)`."
            )
        return shift.observe(self.net, self.params, watch, self._rows(x, "x"))

    def _required_monitor(self) -> shift.Monitor:
        if self.monitor is None:
            raise ValueError(
                "This predictor has no monitor. Give it one with `predictor = predictor."
                "with_monitor(mcbn.shift.fit(key, net, params, x_usual, batch_size=...))`."
            )
        return self.monitor

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all but the network and its weights as one `.npz` file, at exactly `path`.

        The write is atomic. The file holds no row of the data, unless the predictor has a `memory`:
        then it holds features and targets of training rows, and may reveal those rows.

        Args:
            path: A regular file, or where one is to be.
        """
        _saving.save(path, self)

    def to_onnx(self, path: str | os.PathLike[str], example: Inputs) -> None:
        """Writes the whole predictor, with its weights, as one ONNX file for any number of rows.

        A regression's outputs are `mean`, `std`, `var`, `epistemic_var`, `aleatoric_var`, `low` and
        `high`, in the targets' units. A classifier's are `probs`, `log_probs`, `labels`, `entropy`,
        `mutual_information` and `label_sets`. The input is `x`, or a dict's keys, or for a tuple
        `x_0`, `x_1` and so on. The monitor is left out. It needs the `onnx` extra.

        Args:
            path: A regular file, or where one is to be. The write is atomic.
            example: One row or more, as for `predict`. They set the inputs' shapes and types, and
                ONNX Runtime must agree with `predict` on them.

        Raises:
            ValueError: If the model has an operation that cannot be converted. It names that.
        """
        self._warn_if_stale()
        _onnx.write(self, path, self._rows(example, "example"))

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        net: Network,
        params: Params,
        *,
        example: Inputs = None,
        tolerance: float | None = None,
        max_bytes: int = 2**31,
    ) -> "Predictor[Any]":
        """Reads what `save` wrote. It runs no code from the file.

        Args:
            path: The file.
            net: The network. It must give the saved outputs for a few made-up rows in the file.
            params: The weights that the predictor was fitted with.
            example: Any inputs of the model. Only inputs in custom pytree classes need it.
            tolerance: How far those outputs may differ, as a share of the largest. By default
                1e-4, or 0.03 for a network that computes in half precision.
            max_bytes: As in `mcbn.load`.

        Returns:
            The predictor, which answers as the saved one did.

        Raises:
            ValueError: If the file is damaged or no predictor's, or is of other weights or of a
                network that computes something else.
        """
        return _saving.load(path, net, params, example, tolerance, max_bytes)

    def __repr__(self) -> str:
        if not is_concrete(self):
            return "Predictor(traced)"
        rows = {
            "choice": self.report.choice,
            "verdict": self.report.verdict,
            "passes": self.report.num_passes,
            "likelihood": self.likelihood,
            "level": brief(self.level),
            "threshold": brief(self.threshold),
        }
        if self.is_stale:
            rows["verdict"] = "stale: it has adapted, and awaits `recalibrate`"
        if self.units is not None and not self.units.is_identity:
            rows["units"] = f"outputs * {brief(self.units.scale)} + {brief(self.units.offset)}"
        if self.memory is not None:
            rows["memory"] = self.memory
        if self.monitor is not None:
            rows["monitor"] = f"for batches of {self.monitor.batch_size} rows"
        return "\n".join(["Predictor", *(f"  {name:10}  {value}" for name, value in rows.items())])


class _Derived(NamedTuple):
    """`rescaled` is None if the prediction is in the targets' units already."""

    rescaled: _Rescaled | None
    covering: PyTree


def _derivation(units: Units | None, threshold: AnyArray) -> Partial:
    """The `derive` of `predict_padded`."""
    is_in_units = units is None or (is_concrete(units) and units.is_identity)
    return Partial(_derive, None if is_in_units else units, threshold)


def _derive(units: Units | None, threshold: AnyArray, prediction: Prediction) -> _Derived:
    if isinstance(prediction, ClassificationPrediction):
        return _Derived(None, conformal.label_sets(prediction, threshold))
    if units is None:
        return _Derived(None, conformal.interval(prediction, threshold))
    rescaled = prediction._rescaled(units.scale, units.offset)
    return _Derived(rescaled, conformal.interval(rescaled.prediction, threshold))


def _answer_of(launched: Launched, units: Units | None, *, checks_values: bool) -> _Answer:
    derived: _Derived = launched.derived
    if units is None or derived.rescaled is None:
        return _Answer(launched.prediction, derived.covering)
    if checks_values:
        assert isinstance(launched.prediction, RegressionPrediction)
        launched.prediction._check_rescaled(derived.rescaled, units.scale, units.offset)
    return _Answer(derived.rescaled.prediction, derived.covering)
