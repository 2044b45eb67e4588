"""Adapting to unlabelled images, and then scoring other images of the same kind.

Every method is scored by one pass. For `adapt` and for no adaptation, that is under the average of
the draws. Plain replacement and Tent keep the statistics of the unlabelled rows.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

import mcbn_jax as mcbn
from benchmarks.common import Params
from benchmarks.images.train import scale
from benchmarks.shift import tables
from benchmarks.shift.cifar import Experiment, Images, in_calls
from benchmarks.shift.corruptions import CORRUPTIONS, corrupt
from benchmarks.shift.scoring import Quality, average, quality
from benchmarks.shift.tent import tent

UNADAPTED = "unadapted"
# The keywords that each call of `adapt` gets.
ADAPT = {
    "`adapt` with usual rows": ("likelihood", "x_usual"),
    "with the likelihood alone": ("likelihood",),
    "with neither": (),
}


class Kind(NamedTuple):
    """Images of one kind: a pool to adapt to, and others to score."""

    name: str
    pool: np.ndarray
    scored: Images

    @classmethod
    def of(cls, name: str, images: Images, num_scored: int) -> "Kind":
        return cls(name, images.x[num_scored:], images.take(slice(num_scored)))

    def unlabelled(self, size: int, repeat: int) -> np.ndarray:
        """Scaled rows. Repeats of one size share none."""
        rows = self.pool[repeat * size : (repeat + 1) * size]
        assert len(rows) == size
        return scale(rows)


Trial = dict[str, Quality]
"""Each method's result from one set of unlabelled rows."""


class Group(NamedTuple):
    """The trials behind one row of a table."""

    title: str
    size: int
    trials: list[Trial]
    shows_error: bool = False


@functools.partial(jax.jit, static_argnums=0)
def _own_stats(net: mcbn.Network, params: Params, x: jax.Array) -> mcbn.Stats:
    return jax.tree.map(lambda leaf: leaf[None], net.batch_stats(params, x))


class Methods:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.protocol = experiment, experiment.protocol
        self.net, self.params = experiment.net, experiment.params
        self.keywords = {"likelihood": mcbn.Categorical(), "x_usual": scale(experiment.reference.x)}
        self.tent_steps = int(self.step("peers/adaptation/tent-steps", self._best_tent_steps))

    def step(self, name: str, compute: Callable[[], Any]) -> Any:
        return self.experiment.run.step(f"{name}, {self.experiment.name}", compute)

    def _logits(self, params: Params, stats: mcbn.Stats, x: np.ndarray) -> np.ndarray:
        def of_rows(rows: np.ndarray) -> jax.Array:
            return mcbn.sample_outputs(self.net, params, stats, rows)[0]

        return in_calls(of_rows, scale(x), self.protocol.rows_per_call)

    def _after_tent(self, kind: Kind, x: np.ndarray, num_steps: int) -> np.ndarray:
        """With no steps, this is plain replacement."""
        params = tent(self.experiment.model, self.params, x, num_steps)
        return self._logits(params, _own_stats(self.net, params, x), kind.scored.x)

    def _best_tent_steps(self) -> int:
        """By accuracy on reference rows, under the severe corruptions that serve development."""
        protocol, size = self.protocol, self.protocol.severe_sizes[0]
        num_scored = protocol.rows_scored_after_adapting
        x, y = self.experiment.reference.take(slice(num_scored + size))
        hits = dict.fromkeys(protocol.tent_steps, 0)
        for name in tables.HALVES["development half"]:
            kind = Kind.of(name, Images(corrupt(x, name, "severe", protocol.seed), y), num_scored)
            for num_steps in hits:
                logits = self._after_tent(kind, kind.unlabelled(size, 0), num_steps)
                hits[num_steps] += np.sum(logits.argmax(-1) == kind.scored.y)
        return max(hits, key=hits.__getitem__)

    def _unadapted(self, kind: Kind) -> np.ndarray:
        return self.step(
            f"peers/adaptation/{kind.name}",
            lambda: self._logits(self.params, average(self.experiment.draws), kind.scored.x),
        )

    def _after_adapt(self, kind: Kind, x: np.ndarray, keywords: tuple[str, ...]) -> np.ndarray:
        given: dict[str, Any] = {name: self.keywords[name] for name in keywords}
        given["batch_size"] = self.protocol.recipe.batch_size
        with warnings.catch_warnings(action="ignore"):  # Of each shift that it declines.
            stats, adaptation = mcbn.shift.adapt(
                self.net, self.params, self.experiment.draws, x, full_output=True, **given
            )
        if adaptation.num_moved == 0:
            return self._unadapted(kind)
        return self._logits(self.params, average(stats), kind.scored.x)

    def trial(self, kind: Kind, size: int, repeat: int) -> Trial:
        x, name = kind.unlabelled(size, repeat), f"adaptation/{kind.name}-{size}-{repeat}"
        logits = {UNADAPTED: self._unadapted(kind)}
        for method, keywords in ADAPT.items():
            compute = functools.partial(self._after_adapt, kind, x, keywords)
            logits[method] = self.step(f"library/{name}-{len(keywords)}", compute)
        peers = {"replacement": 0, f"Tent (steps: {self.tent_steps})": self.tent_steps}
        for method, num_steps in peers.items():
            compute = functools.partial(self._after_tent, kind, x, num_steps)
            logits[method] = self.step(f"peers/{name}-{num_steps}", compute)
        return {method: quality(values, kind.scored.y) for method, values in logits.items()}

    def trials(self, kind: Kind, size: int, repeats: int) -> list[Trial]:
        return [self.trial(kind, size, repeat) for repeat in range(repeats)]


def _clean_groups(methods: Methods) -> list[Group]:
    protocol = methods.protocol
    kind = Kind.of("clean", methods.experiment.scored, protocol.rows_scored_after_adapting)
    return [
        Group("clean", size, methods.trials(kind, size, protocol.clean_repeats), shows_error=True)
        for size in tqdm(protocol.clean_sizes, desc="adapting, clean")
    ]


def _corrupted_groups(methods: Methods, level: str, size: int) -> dict[str, Group]:
    protocol, groups = methods.protocol, {}
    for name in tqdm(CORRUPTIONS, desc=f"adapting, {level}, {size} rows"):
        images = methods.experiment.corrupted(name, level)
        kind = Kind.of(f"{level} {name}", images, protocol.rows_scored_after_adapting)
        trials = methods.trials(kind, size, protocol.corrupted_repeats)
        groups[name] = Group(tables.title(name, level), size, trials)
    return groups


def _one_class_groups(methods: Methods) -> list[Group]:
    images, size, groups = methods.experiment.scored, methods.protocol.one_class_size, []
    labels, counts = np.unique(images.y, return_counts=True)
    num_scored = counts.min() - size
    for label in tqdm(labels, desc="adapting, one class"):
        kind = Kind.of(f"clean, class {label} only", images.take(images.y == label), num_scored)
        groups.append(Group(kind.name, size, methods.trials(kind, size, repeats=1)))
    return groups


def _pooled(title: str, groups: Sequence[Group], shows_error: bool = False) -> Group:
    trials = [trial for group in groups for trial in group.trials]
    return Group(title, groups[0].size, trials, shows_error)


def _accuracy_row(group: Group) -> tables.Row:
    """The accuracy without adapting, and each method's change of it in points."""
    before = np.array([trial[UNADAPTED].accuracy for trial in group.trials])
    row = {"data": group.title, "rows": str(group.size), UNADAPTED: f"{before.mean():.1f}"}
    for method in list(group.trials[0])[1:]:
        changes = np.array([trial[method].accuracy for trial in group.trials]) - before
        row[method] = f"{changes.mean():+z.1f}"
        if group.shows_error:
            row[method] += f" ± {changes.std(ddof=1) / np.sqrt(len(changes)):.1f}"
    return row


def _ece_row(group: Group) -> tables.Row:
    errors = tables.mean({method: q.ece for method, q in trial.items()} for trial in group.trials)
    return {"data": group.title, "rows": str(group.size)} | tables.cells(errors, ".1f")


def report(experiment: Experiment) -> None:
    methods, protocol = Methods(experiment), experiment.protocol
    summary, cases = _clean_groups(methods), list[Group]()
    for level, sizes in (("mild", protocol.mild_sizes), ("severe", protocol.severe_sizes)):
        for size in sizes:
            groups = _corrupted_groups(methods, level, size)
            cases += groups.values()
            for half, names in tables.HALVES.items():
                summary.append(_pooled(f"{level}, {half}", [groups[name] for name in names]))
    classes = _one_class_groups(methods)
    summary.append(_pooled("clean, one class only", classes, shows_error=True))
    if experiment.name == "plain":
        experiment.run.table(
            "adaptation_plain", list(map(_accuracy_row, summary + cases + classes))
        )
        return
    experiment.run.table("adaptation_accuracy", list(map(_accuracy_row, summary)))
    experiment.run.table("adaptation_ece", list(map(_ece_row, summary)))
    experiment.run.table("adaptation_cases", list(map(_accuracy_row, cases + classes)))
