"""Trying the ways to predict, and choosing the cheapest one that no other is worth displacing."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import jax
import numpy as np

from mcbn_jax import calibration, neighbors
from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._base.warn import Caution, Topic, collecting
from mcbn_jax.calibration import CrossFit
from mcbn_jax.calibration._folds import Presumption, compare, is_worthwhile
from mcbn_jax.centering import recenter, running_stats
from mcbn_jax.kernel._row_stats import average
from mcbn_jax.likelihoods import Bernoulli, Categorical, Conditioned
from mcbn_jax.metrics import Comparison
from mcbn_jax.network import Stats
from mcbn_jax.predictions import Prediction, RegressionPrediction
from mcbn_jax.predictor._job import Job
from mcbn_jax.predictor._report import Kind
from mcbn_jax.thinning import thin

_FEW_DRAWS = 16
_THINNING_ROWS = 256


class Candidate(NamedTuple):
    """A calibrated way to predict.

    Attributes:
        kind: Which one it is.
        stats: Its draws.
        fit: Its likelihood and its prediction of unseen rows, in the units of the model's outputs.
        memory: Its neighbors, if any.
        prediction: That prediction in the targets' units.
        comparison: It against the standard pass's.
        cautions: What fitting it warned of. The user hears of it only if it is chosen.
    """

    kind: Kind
    stats: Stats
    fit: CrossFit
    memory: neighbors.Memory | None
    prediction: Prediction
    comparison: Comparison
    cautions: list[Caution]

    @property
    def nll(self) -> float:
        return float(self.comparison.overall.value)

    @property
    def num_passes(self) -> int:
        """Beside draws, finding the neighbors takes a pass of its own."""
        return length(self.stats) + (self.memory is not None and length(self.stats) > 1)

    @property
    def is_idle(self) -> bool:
        """Whether its neighbors, or else its conditioning, found nothing to correct."""
        if self.memory is not None:
            return not np.asarray(self.memory.is_corrected).any()
        likelihood = self.fit.likelihood
        return isinstance(likelihood, Conditioned) and not np.any(likelihood.is_conditioned)


@dataclass
class Trials:
    """The candidates of one `fit`.

    Attributes:
        job: Its arguments.
        announce: Hears of each step before it starts.
        progress: Whether a long step shows its own.
        tried: The candidates so far.
    """

    job: Job
    announce: Callable[[str], None]
    progress: bool
    tried: dict[Kind, Candidate] = field(default_factory=dict)

    def choose(self, pool: Stats) -> Candidate:
        (net, params, _), wishes = self.job.model, self.job.wishes
        has_running = net.running_stats is not None
        center = running_stats(net, params, self.job.val.x) if has_running else average(pool)
        standard = self._calibrated(Kind.STANDARD, center)
        rivals = []
        if wishes.most_draws > 1:
            rivals = self._of_draws(pool, center if has_running else None)
        best = self._best(rivals) if wishes.method is None else self.tried[wishes.method.base]
        if not wishes.neighbors:
            return best
        corrected = self._with_neighbors(best)
        if wishes.method is not None:
            return best if corrected.is_idle and corrected.kind is not wishes.method else corrected
        cheaper = [] if best is standard else [self._with_neighbors(standard), best]
        return self._best([*cheaper, corrected])

    def _of_draws(self, pool: Stats, center: Stats | None) -> list[Candidate]:
        """A few draws, plain and recentered, and then all of the better kind, conditioned."""
        _, method, most_draws = self.job.wishes
        few = self._thinned(pool, min(most_draws, _FEW_DRAWS))
        rivals = [self._calibrated(Kind.PLAIN, few)]
        if center is not None:
            rivals.append(self._calibrated(Kind.RECENTERED, recenter(few, center)))
            pool = recenter(pool, center) if self._displaces(rivals[1], rivals[0]) else pool
        may_condition = self.job.units is not None and self.job.examples is not None
        is_wanted = method is None or method.base is Kind.CONDITIONED
        if may_condition and is_wanted and length(pool) > 1:
            rivals.append(self._calibrated(Kind.CONDITIONED, self._thinned(pool, most_draws)))
        return rivals

    def _best(self, rivals: list[Candidate]) -> Candidate:
        """Each rival costs no less than those before it, and so must be worth more."""
        best = standard = self.tried[Kind.STANDARD]
        for rival in rivals:
            if not rival.is_idle and all(self._displaces(rival, each) for each in (standard, best)):
                best = rival
        return best

    def _displaces(self, rival: Candidate, other: Candidate) -> bool:
        if any(caution.topic is Topic.FEW_MISSES for caution in other.cautions):
            return False  # A rival would win by missing more labels, which lets it be surer.
        if rival.kind.base is other.kind.base:  # They differ by the neighbors alone.
            presumption = Presumption.OFTEN_WINS
        elif self.job.units is None or (rival.kind, other.kind) == (Kind.RECENTERED, Kind.PLAIN):
            presumption = Presumption.TIES
        else:
            presumption = Presumption.WINS
        if other.kind is Kind.STANDARD:
            return is_worthwhile(rival.comparison, presumption)
        return is_worthwhile(compare(rival.prediction, other.prediction, self.job.val), presumption)

    def _thinned(self, pool: Stats, count: int) -> Stats:
        if length(pool) <= count:
            return pool
        self.announce("thinning")
        net, params, keywords = self.job.model
        x = take_rows(self.job.val.x, slice(_THINNING_ROWS))
        likelihood = self.tried[Kind.STANDARD].fit.likelihood
        of_labels = likelihood if isinstance(likelihood, Categorical | Bernoulli) else None
        with collecting():  # Calibrating raises the same cautions.
            return thin(net, params, pool, x, num_samples=count, likelihood=of_labels, **keywords)

    def _calibrated(self, kind: Kind, stats: Stats) -> Candidate:
        self.announce(kind.label)
        (net, params, keywords), (x, y, mask) = self.job.model, self.job.val_in_outputs
        examples = self.job.examples if kind is Kind.CONDITIONED else None
        x_train, y_train, where_train = examples or (None, None, None)
        with collecting() as cautions:
            fit = calibration.cross_fit(
                *(net, params, stats, x, y, self.job.template),
                where=mask,
                x_train=x_train,
                y_train=y_train,
                where_train=where_train,
                **keywords,
            )
        return self._added(kind, stats, fit, None, cautions)

    def _with_neighbors(self, base: Candidate) -> Candidate:
        kind = Kind[f"{base.kind.name}_WITH_NEIGHBORS"]
        self.announce(kind.label)
        assert self.job.examples is not None
        (net, params, keywords), (x, y, mask) = self.job.model, self.job.val_in_outputs
        x_train, y_train, where_train = self.job.examples
        with collecting() as cautions:
            memory, unseen = neighbors.fit(
                *(net, params, base.stats, x_train, y_train, x, y, base.fit),
                where=mask,
                where_train=where_train,
                full_output=True,
                progress=self.progress,
                **keywords,
            )
        memory = replace(memory, columns=self.job.columns if any(self.job.columns) else ())
        fit = base.fit._replace(prediction=unseen)
        return self._added(kind, base.stats, fit, memory, base.cautions + cautions)

    def _added(
        self,
        kind: Kind,
        stats: Stats,
        fit: CrossFit,
        memory: neighbors.Memory | None,
        cautions: list[Caution],
    ) -> Candidate:
        prediction, units = fit.prediction, self.job.units
        if units is not None and not units.is_identity:
            prediction = jax.device_get(cast(RegressionPrediction, prediction).rescale(*units))
        standard = self.tried[Kind.STANDARD].prediction if self.tried else prediction
        comparison = compare(prediction, standard, self.job.val)
        self.tried[kind] = Candidate(kind, stats, fit, memory, prediction, comparison, cautions)
        return self.tried[kind]
