"""Trying the ways to predict, and keeping the cheapest unless a dearer one is worth its cost."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import jax
import numpy as np

from mcbn_jax import calibration, neighbors
from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._base.warn import Caution, Topic, collecting
from mcbn_jax._checks.errors import Trial
from mcbn_jax._engine.diagnose import probe
from mcbn_jax._math.moments import average
from mcbn_jax.calibration import CrossFit
from mcbn_jax.calibration._cross_fit import rescaled
from mcbn_jax.calibration._folds import Presumption, compare, is_worthwhile
from mcbn_jax.calibration._labelled import Model
from mcbn_jax.centering import recenter, running_stats
from mcbn_jax.kernel._linearize import cost_in_passes, is_linearized, linearize
from mcbn_jax.likelihoods import Bernoulli, Categorical, Conditioned, Likelihood
from mcbn_jax.metrics import Comparison
from mcbn_jax.neighbors._fit import retuned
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
        model: The network, linearized if the kind says so.
        stats: Its draws.
        num_passes: What a prediction costs.
        fit: Its calibration before any neighbors, in the units of the model's outputs.
        memory: Its neighbors, if any.
        prediction: Of unseen rows, in the targets' units.
        comparison: That prediction against the standard pass's.
        cautions: What fitting it warned of. The user hears of it only if it is chosen.
    """

    kind: Kind
    model: Model
    stats: Stats
    num_passes: int
    fit: CrossFit
    memory: neighbors.Memory | None
    prediction: Prediction
    comparison: Comparison
    cautions: list[Caution]

    @property
    def nll(self) -> float:
        return float(self.comparison.overall.value)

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
        wishes, has_running = self.job.wishes, self.job.model.net.running_stats is not None
        best = standard = self.standard_pass(pool)
        if wishes.most_draws > 1:
            best = self._of_draws(pool, standard.stats if has_running else None)
        if not wishes.neighbors:
            return best
        corrected = self._with_neighbors(best)
        if wishes.method is not None:
            return best if corrected.is_idle and corrected.kind is not wishes.method else corrected
        cheaper = [] if best is standard else [self._with_neighbors(standard), best]
        return self._best([*cheaper, corrected])

    def standard_pass(self, pool: Stats) -> Candidate:
        """The first candidate, with which all others are compared."""
        net, params, _ = self.job.model
        has_running = net.running_stats is not None
        center = running_stats(net, params, self.job.val.x) if has_running else average(pool)
        return self._calibrated(Kind.STANDARD, center)

    def recalibrated(
        self,
        kind: Kind,
        model: Model,
        stats: Stats,
        likelihood: Likelihood,
        memory: neighbors.Memory | None,
        num_passes: int,
    ) -> Candidate:
        """An earlier choice, calibrated on these rows. What its training rows taught it stays."""
        rows = self.job.val_in_outputs
        with collecting() as cautions:
            if isinstance(likelihood, Conditioned):
                fit = rescaled(model, stats, rows, likelihood)
            else:
                x, y, mask = rows
                arguments = model.net, model.params, stats, x, y, self.job.template
                fit = calibration.cross_fit(*arguments, where=mask, **model.keywords)
            unseen = fit.prediction
            if memory is not None:
                memory, unseen = retuned(memory, model, stats, rows, fit)
        judged = self._judged(unseen)
        self.tried[kind] = Candidate(kind, model, stats, num_passes, fit, memory, *judged, cautions)
        return self.tried[kind]

    def correlated(self, candidate: Candidate) -> Candidate:
        """With the correlation of its noise between outputs. No score or choice depends on that."""
        self.announce("correlating")
        arguments = candidate.stats, self.job.val, candidate.fit.likelihood, candidate.prediction
        likelihood = candidate.model.correlated(*arguments)
        memory = candidate.memory and replace(candidate.memory, likelihood=likelihood)
        return candidate._replace(fit=candidate.fit._replace(likelihood=likelihood), memory=memory)

    def _of_draws(self, pool: Stats, center: Stats | None) -> Candidate:
        """A few draws, plain and recentered; all of the better kind, conditioned; linearized."""
        _, method, most_draws = self.job.wishes
        few = self._thinned(pool, min(most_draws, _FEW_DRAWS))
        rivals, pools = [self._calibrated(Kind.PLAIN, few)], {Kind.PLAIN: pool}
        to_linearize = Kind.PLAIN
        if center is not None:
            rivals.append(self._calibrated(Kind.RECENTERED, recenter(few, center)))
            pools[Kind.RECENTERED] = recenter(pool, center)
            to_linearize = Kind.RECENTERED if self._displaces(rivals[1], rivals[0]) else Kind.PLAIN
        pools[Kind.CONDITIONED] = pools[to_linearize]
        if method is not None and method.is_linearized:
            return self._linearized(method.draws, pools[method.draws])
        may_condition = self.job.units is not None and self.job.examples is not None
        is_wanted = method is None or method.base is Kind.CONDITIONED
        if may_condition and is_wanted and length(pool) > 1:
            to_linearize = Kind.CONDITIONED
            rivals.append(
                self._calibrated(to_linearize, self._thinned(pools[to_linearize], most_draws))
            )
        if method is not None:
            return self.tried[method.base]
        best = self._best(rivals)
        if not self._may_linearize(best, pool):
            return best
        return self._best([self._linearized(to_linearize, pools[to_linearize]), best])

    def _may_linearize(self, best: Candidate, pool: Stats) -> bool:
        """Whether it could save passes, or make up for draws that `max_passes` forbade."""
        (net, params, _), x, allowed = self.job.model, self.job.val.x, self.job.wishes.most_draws
        to_beat = best.num_passes if allowed >= _FEW_DRAWS else allowed + 1
        if cost_in_passes(net, params, pool, x) >= min(to_beat, _FEW_DRAWS):
            return False
        linear_net, linear_params = linearize(net, params, pool)
        trial = Trial(lambda params, x: probe(linear_net, params, pool, x), linear_params)
        return trial.succeeds(x)  # JAX cannot differentiate every model.

    def _linearized(self, draws: Kind, pool: Stats) -> Candidate:
        (net, params, keywords), allowed = self.job.model, self.job.wishes.most_draws
        num_passes = cost_in_passes(net, params, pool, self.job.val.x)
        if num_passes > allowed:
            raise ValueError(
                f"Linearized draws of this network cost {num_passes} passes, which is more than "
                "max_passes leaves. Raise it, or ask for another method."
            )
        model = Model(*linearize(net, params, pool), keywords)
        return self._calibrated(Kind[f"LINEARIZED_{draws.name}"], pool, model)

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
        elif other.kind.is_linearized and length(rival.stats) < _FEW_DRAWS:
            presumption = Presumption.OFTEN_WINS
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

    def _calibrated(self, kind: Kind, stats: Stats, model: Model | None = None) -> Candidate:
        self.announce(kind.label)
        model, (x, y, mask) = model or self.job.model, self.job.val_in_outputs
        examples = self.job.examples if kind.draws is Kind.CONDITIONED else None
        x_train, y_train, where_train = examples or (None, None, None)
        with collecting() as cautions:
            fit = calibration.cross_fit(
                *(model.net, model.params, stats, x, y, self.job.template),
                where=mask,
                x_train=x_train,
                y_train=y_train,
                where_train=where_train,
                **model.keywords,
            )
        num_passes, judged = length(stats), self._judged(fit.prediction)
        if is_linearized(model.net):
            num_passes = cost_in_passes(model.net, model.params, stats, x)
        self.tried[kind] = Candidate(kind, model, stats, num_passes, fit, None, *judged, cautions)
        return self.tried[kind]

    def _with_neighbors(self, base: Candidate) -> Candidate:
        kind = Kind[f"{base.kind.name}_WITH_NEIGHBORS"]
        self.announce(kind.label)
        assert self.job.examples is not None
        (net, params, keywords), (x, y, mask) = base.model, self.job.val_in_outputs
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
        prediction, comparison = self._judged(unseen)
        self.tried[kind] = base._replace(
            kind=kind,
            num_passes=base.num_passes + (length(base.stats) > 1),  # To find them, beside draws.
            memory=replace(memory, columns=self.job.columns if any(self.job.columns) else ()),
            prediction=prediction,
            comparison=comparison,
            cautions=base.cautions + cautions,
        )
        return self.tried[kind]

    def _judged(self, prediction: Prediction) -> tuple[Prediction, Comparison]:
        """In the targets' units, and against the standard pass."""
        units = self.job.units
        if units is not None and not units.is_identity:
            prediction = jax.device_get(cast(RegressionPrediction, prediction).rescale(*units))
        standard = self.tried[Kind.STANDARD].prediction if self.tried else prediction
        return prediction, compare(prediction, standard, self.job.val)
