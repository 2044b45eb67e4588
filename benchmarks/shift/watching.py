"""How long `watch` runs before a false alarm, and how soon it catches a shift, over many monitors.

Given a monitor, the p-values of random batches are independent. So each monitor tests thousands of
batches, and streams are drawn from those p-values. Every rule meets the same shifted streams.
"""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import trange

import mcbn_jax as mcbn
from benchmarks.common import Params, Run, version
from benchmarks.images.train import scale
from benchmarks.shift import sensor, tables
from benchmarks.shift.cifar import Experiment
from benchmarks.shift.corruptions import CORRUPTIONS
from benchmarks.uci.data import Data
from mcbn_jax._engine.devices import as_options
from mcbn_jax.shift._fit import refit
from mcbn_jax.shift._watch import raised

Rule: TypeAlias = Callable[[np.ndarray], np.ndarray]
"""From the p-values of [S, T] streams to a statistic, which alarms at some threshold."""


@dataclass(frozen=True)
class Protocol:
    monitors: int = 40
    run_lengths: tuple[int, ...] = (100, 1000)
    usual_batches: int = 6000
    shifted_batches: int = 400
    streams: int = 20  # For each monitor.
    peer_streams: int = 3
    longest: int = 30  # In run lengths. A stream that ends without an alarm counts as this long.
    before_the_shift: int = 50
    after_the_shift: int = 60
    few_rows: int = 128


QUICK = Protocol(
    monitors=1,
    run_lengths=(4,),
    usual_batches=20,
    shifted_batches=20,
    longest=4,
    before_the_shift=1,
    few_rows=30,
)


def _watch(num_reference: int, num_disjoint: int, p_values: np.ndarray) -> np.ndarray:
    def step(sums: jax.Array, p: jax.Array) -> tuple[jax.Array, jax.Array]:
        sums = raised(sums, p, num_reference, num_disjoint)
        return sums, sums.mean()

    return np.asarray(jax.vmap(lambda p: jax.lax.scan(step, jnp.zeros(2), p)[1])(p_values))


def _three_in_a_row(p_values: np.ndarray) -> np.ndarray:
    """The inverse of the level at which the last three would all alarm."""
    padded = np.pad(p_values, [(0, 0), (2, 0)], constant_values=1)
    return 1 / np.lib.stride_tricks.sliding_window_view(padded, 3, axis=1).max(-1)


def _simple_jumper(p_values: np.ndarray) -> np.ndarray:
    """Vovk's conformal test martingale under Shiryaev and Roberts's rule, with its defaults."""
    peer = importlib.import_module("online_cp.martingale")
    found = []
    for stream in p_values.tolist():
        rule = peer.ShiryaevRobertsWrapper(peer.SimpleJumper())
        for p in stream:
            rule.update(p)
        found.append(rule.sr_values[1:])
    return np.array(found)


def first_alarms(statistics: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """[S, thresholds]: the batches up to and with the first alarm."""
    peaks = np.maximum.accumulate(statistics, axis=1)
    return np.array([np.searchsorted(each, thresholds) + 1 for each in peaks])


def _mean_of_rows(table: mcbn.Stats, rows: jax.Array) -> mcbn.Stats:
    return jax.tree.map(lambda leaf: leaf[rows].mean(0), table)


def _touching_each_layer(table: mcbn.Stats, stats: mcbn.Stats, rows: jax.Array) -> jax.Array:
    gaps = [(table[path].mean[rows] - stats[path].mean[None]).sum(1) for path in table]
    return jnp.stack(gaps, axis=1)


LOOKUP = mcbn.from_functions(_mean_of_rows, _touching_each_layer)
"""A monitor sees of an image only its own statistics. This network looks them up by its number."""


def own_statistics(net: mcbn.Network, params: Params, x: np.ndarray, size: int) -> mcbn.Stats:
    """The `params` of `LOOKUP`."""
    of_rows = jax.jit(jax.vmap(lambda row: net.batch_stats(params, row[None])))
    parts = [of_rows(x[start : start + size]) for start in range(0, len(x), size)]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


@functools.partial(jax.jit, static_argnums=0)
def _p_values(
    net: mcbn.Network, params: Params, monitor: mcbn.shift.Monitor, batches: jax.Array
) -> jax.Array:
    def test(batch: jax.Array) -> jax.Array:
        return mcbn.shift.detect(net, params, monitor, batch).p_value

    return jax.lax.map(test, batches, batch_size=200)


@dataclass
class Source:
    """A network, its usual rows, and any shifted ones."""

    name: str
    net: mcbn.Network
    params: Params
    usual: np.ndarray
    shifted: dict[str, np.ndarray]
    batch_size: int
    num_reference: int

    def p_values(self, protocol: Protocol, num_rows: int) -> dict[str, np.ndarray]:
        """[monitors, batches], for "usual" and each shift. A monitor never tests its own rows."""
        found: dict[str, list[jax.Array]] = {name: [] for name in ["usual", *self.shifted]}
        for seed in trange(protocol.monitors, desc=f"watching, {self.name}, {num_rows} rows"):
            rng = np.random.default_rng(seed)
            own, others = np.split(rng.permutation(self.usual), [num_rows])
            monitor = self._monitor(seed, own)
            for name, rows in ({"usual": others} | self.shifted).items():
                count = protocol.usual_batches if name == "usual" else protocol.shifted_batches
                batches = rng.choice(rows, (count, self.batch_size))
                found[name].append(_p_values(self.net, self.params, monitor, batches))
        return {name: np.array(each) for name, each in found.items()}

    def _monitor(self, seed: int, x: np.ndarray) -> mcbn.shift.Monitor:
        """From too few rows for `fit`, it is made as `Predictor.adapt` makes it."""
        arguments = jax.random.key(seed), self.net, self.params
        fit = functools.partial(
            mcbn.shift.fit, batch_size=self.batch_size, num_samples=self.num_reference
        )
        fewest = max(20 * self.batch_size, 100)
        if len(x) >= fewest:
            return fit(*arguments, x)
        like = fit(*arguments, self.usual[:fewest])
        return refit(self.net, self.params, like, x, as_options(None, None))


def _images(experiment: Experiment) -> Source:
    protocol = experiment.protocol
    sets = {"usual": np.concatenate([experiment.reference.x, experiment.scored.x])}
    sets |= {name: experiment.corrupted(name, "mild").x for name in CORRUPTIONS}
    x = scale(np.concatenate(list(sets.values())))
    table = own_statistics(experiment.net, experiment.params, x, protocol.rows_per_call)
    usual, *shifted = np.split(np.arange(len(x)), np.cumsum([len(each) for each in sets.values()]))
    sizes = protocol.batch_size, protocol.reference_batches
    return Source(
        "ResNet-8", LOOKUP, table, usual, dict(zip(CORRUPTIONS, shifted, strict=False)), *sizes
    )


def _table(split: sensor.Split, name: str) -> Source:
    usual = np.delete(split.x, split.training, axis=0)
    sizes = split.protocol.batch_size, split.protocol.reference_batches
    return Source(f"MLP, {name}", split.net, split.params, usual, {}, *sizes)


def _streams(p_values: np.ndarray, count: int, length: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    return np.concatenate([rng.choice(each, (count, length)) for each in p_values])


def _run_length_row(protocol: Protocol, watch: Rule, p_values: np.ndarray) -> tables.Row:
    row = {"alarms at 0.05, %": f"{100 * np.mean(p_values <= 0.05):.1f}"}
    for stated in protocol.run_lengths:
        streams = _streams(p_values, protocol.streams, protocol.longest * stated)
        lengths = first_alarms(watch(streams), np.array([stated]))
        by_monitor = lengths.reshape(protocol.monitors, -1).mean(1)
        row[f"mean, for {stated:,}"] = f"{by_monitor.mean():,.0f}"
        row[f"median monitor, for {stated:,}"] = f"{np.median(by_monitor):,.0f}"
        row[f"monitors that reach {stated:,}, %"] = f"{100 * np.mean(by_monitor >= stated):.0f}"
    return row


def _delays(
    protocol: Protocol, rule: Rule, count: int, p_values: dict[str, np.ndarray], is_tuned: bool
) -> dict[str, float]:
    """The mean for each shift. A tuned threshold is the least with the wanted mean run length."""
    wanted, usual = protocol.run_lengths[-1], p_values["usual"]
    threshold = np.array([float(wanted)])
    if is_tuned:
        thresholds = np.geomspace(1, 1000 * wanted, 600)
        statistics = rule(_streams(usual, count, 8 * wanted))
        threshold = thresholds[first_alarms(statistics, thresholds).mean(0) >= wanted][:1]
    before, delays = _streams(usual, protocol.streams, protocol.before_the_shift), {}
    for name in CORRUPTIONS:
        after = _streams(p_values[name], protocol.streams, protocol.after_the_shift)
        waits = first_alarms(rule(np.hstack([before, after])), threshold) - before.shape[1]
        delays[name] = float(waits[waits > 0].mean())
    return delays


def _delay_rows(
    run: Run, protocol: Protocol, watch: Rule, found: dict[str, np.ndarray]
) -> list[tables.Row]:
    delays = {
        "`watch`, as stated": _delays(protocol, watch, protocol.streams, found, is_tuned=False),
        "`watch`": _delays(protocol, watch, protocol.streams, found, is_tuned=True),
        "three in a row": _delays(
            protocol, _three_in_a_row, protocol.streams, found, is_tuned=True
        ),
    }
    if version("online-cp"):
        of_peer = functools.partial(_delays, protocol, _simple_jumper, protocol.peer_streams)
        delays["Simple Jumper"] = run.step("library/watching/peer", lambda: of_peer(found, True))
    by_shift = {name: {rule: each[name] for rule, each in delays.items()} for name in CORRUPTIONS}
    return tables.corruption_rows("mild", by_shift, ".1f")


def report(experiment: Experiment, sensors: sensor.Protocol, data: Path) -> None:
    run, protocol = experiment.run, QUICK if experiment.run.quick else Protocol()
    images, name = _images(experiment), sensors.sets[-1]
    table = _table(sensor.Split(run, sensors, Data.read(data, name), 0), name)
    rows = []
    for source, usual in ((images, experiment.protocol), (table, sensors)):
        fewest = max(20 * source.batch_size, 100)
        for count in dict.fromkeys([usual.reference_rows, fewest, protocol.few_rows]):
            compute = functools.partial(source.p_values, protocol, count)
            found = run.step(f"library/watching/{source.name}-{count}", compute)
            about = {"network": source.name, "rows": f"{count:,}"}
            watch = functools.partial(_watch, source.num_reference, count // 2 // source.batch_size)
            rows.append(about | _run_length_row(protocol, watch, found["usual"]))
            if source.shifted:  # Only the monitors with the most rows meet them.
                run.table("watch_delay", _delay_rows(run, protocol, watch, found))
                source.shifted = {}
    run.table("watch_run_length", rows)
