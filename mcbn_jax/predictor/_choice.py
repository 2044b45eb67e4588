"""Choosing among the candidates, by their scores on the tuning rows alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax.centering import recenter, running_stats
from mcbn_jax.network import Stats
from mcbn_jax.predictor._candidates import Candidate, Kind, Tuner
from mcbn_jax.predictor._regression import RegressionTuner
from mcbn_jax.predictor._scores import Difference, difference, loses_accuracy
from mcbn_jax.predictor._validation import Rows
from mcbn_jax.thinning import thin

_WORTHWHILE_NLL = 0.001  # A smaller gain for each target is not worth more passes, however sure.
_FEW_DRAWS = 16
_THINNING_ROWS = 256
# Thinning may cost the lesser of these: nats for each target, and a share of the draws' gain.
_NEGLIGIBLE_NLL = 0.01
_NEGLIGIBLE_SHARE = 0.1


class Choice(NamedTuple):
    """The result of tuning.

    Attributes:
        tried: Each candidate before thinning, the standard pass first.
        challenger: The best one other than the standard pass, thinned if that costs nothing.
        is_better: Whether it displaces the standard pass.
    """

    tried: list[Candidate]
    challenger: Candidate
    is_better: bool

    @property
    def standard(self) -> Candidate:
        return self.tried[0]


def choose(
    tuner: Tuner, stats: Stats, training: Rows | None, announce: Callable[[str], None]
) -> Choice:
    """Tries each candidate that applies. `announce` hears of each step before it starts."""
    net, params, _ = tuner.model
    has_running = net.running_stats is not None
    announce(Kind.STANDARD.label)
    center = running_stats(net, params, tuner.rows.x) if has_running else _average(stats)
    standard = tuner.calibrate(Kind.STANDARD, center, None)

    announce(Kind.PLAIN.label)
    rivals = [tuner.calibrate(Kind.PLAIN, stats, standard)]
    if has_running:
        announce(Kind.RECENTERED.label)
        rivals.append(tuner.calibrate(Kind.RECENTERED, recenter(stats, center), standard))
    if training is not None and isinstance(tuner, RegressionTuner) and length(stats) > 1:
        announce(Kind.CONDITIONED.label)
        better = min(rivals, key=lambda rival: rival.scores.mean_nll)
        conditioned = tuner.condition(better.stats, training)
        rivals += [conditioned] if conditioned else []

    winners = [rival for rival in rivals if displaces(rival, standard)]
    best = max(winners or rivals, key=lambda rival: gain(rival, standard).mean)
    if winners and best.kind is not Kind.CONDITIONED and length(stats) > _FEW_DRAWS:
        announce("thinning")
        best = _thinned_if_free(tuner, best, standard)
    return Choice([standard, *rivals], best, bool(winners))


def _average(stats: Stats) -> Stats:
    one_draw = jax.tree.map(lambda leaf: np.asarray(leaf).mean(0, keepdims=True), stats)
    return jax.device_put(one_draw)


def gain(candidate: Candidate, standard: Candidate) -> Difference:
    """How much lower its NLL is, less what fitting more numbers to these rows accounts for."""
    scores = candidate.scores
    found = difference(standard.scores.nll - scores.nll, scores.counts)
    return found._replace(mean=found.mean - candidate.kind.charge(len(scores.counts)))


def displaces(candidate: Candidate, standard: Candidate) -> bool:
    found = gain(candidate, standard)
    is_lower = found.exceeds(1) and found.mean > _WORTHWHILE_NLL
    return is_lower and not loses_accuracy(candidate.scores, standard.scores)


def _thinned_if_free(tuner: Tuner, full: Candidate, standard: Candidate) -> Candidate:
    net, params, keywords = tuner.model
    num_rows = length(tuner.rows)
    spread_out = np.linspace(0, num_rows - 1, min(num_rows, _THINNING_ROWS)).astype(int)
    x = take_rows(tuner.rows.x, spread_out)
    few = thin(net, params, full.stats, x, num_samples=_FEW_DRAWS, **keywords)
    thinned = tuner.calibrate(full.kind, few, standard)
    cost = thinned.scores.mean_nll - full.scores.mean_nll
    allowed = min(_NEGLIGIBLE_NLL, _NEGLIGIBLE_SHARE * gain(full, standard).mean)
    return thinned if cost <= allowed and displaces(thinned, standard) else full
