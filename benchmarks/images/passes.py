"""How much of MCBN's gain in NLL on CIFAR-10 a few passes keep. Run it again to resume.

The logits of one bank of draws are computed once. Each pool is a random half of the bank, and
`thin` reads its logits from a table.
"""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special
from tqdm.auto import tqdm

import mcbn_jax as mcbn
from benchmarks.common import Params, Run, load, parser
from benchmarks.images.train import Recipe, scale, train

# Each network is the trained one, with its logits multiplied by this.
SHARPNESS = {"as trained": 1.0, "overconfident": 1.8}
METHODS = ("random", "thin", "thin with likelihood")


@dataclass(frozen=True)
class Protocol:
    """`thin` sees the first rows of the test file. The scored ones start at its middle."""

    recipe: Recipe
    bank: int = 256
    pools: int = 20
    passes: tuple[int, ...] = (4, 8, 16)
    probes: int = 500
    scored: int = 1250
    rows_per_step: int = 250
    seed: int = 0


FULL = Protocol(Recipe(epochs=15, batch_size=32, learning_rate=0.05))
QUICK = Protocol(Recipe(1, 8, 0.05), 8, 2, (2,), probes=8, scored=8, rows_per_step=8)


class Logits(NamedTuple):
    """The bank's logits [T, N, C] on both kinds of row, and the standard pass's [1, N, C]."""

    probes: np.ndarray
    scored: np.ndarray
    standard: np.ndarray


def _logits(
    run: Run, protocol: Protocol, training: dict[str, np.ndarray], x: np.ndarray, scored: slice
) -> Logits:
    model, x_train = mcbn.models.ResNet(), scale(training["x"])
    net = mcbn.from_linen(model)
    params, _ = train(model, x_train, training["y"], protocol.recipe, run.work / "resnet8.msgpack")

    @functools.cache
    def bank() -> mcbn.Stats:
        key, size = jax.random.key(protocol.seed), protocol.recipe.batch_size
        return mcbn.sample_stats(
            key, net, params, x_train, batch_size=size, num_samples=protocol.bank
        )

    def of_bank(rows: np.ndarray) -> jax.Array:
        return mcbn.sample_outputs(net, params, bank(), rows)

    def in_steps(name: str, function: Callable[[np.ndarray], jax.Array], rows: slice) -> np.ndarray:
        parts = []
        for start in tqdm(range(rows.start, rows.stop, protocol.rows_per_step), desc=name):
            part = x[start : start + protocol.rows_per_step]
            parts.append(run.step(f"{name}-{start}", functools.partial(function, part)))
        return np.concatenate(parts, axis=-2)

    standard = functools.partial(jax.jit(model.apply), params)
    return Logits(
        probes=in_steps("probes", of_bank, slice(0, protocol.probes)),
        scored=in_steps("scored", of_bank, scored),
        standard=in_steps("standard", standard, scored)[None],
    )


def _numbered(table: Params, rows: jax.Array) -> mcbn.Stats:
    return {"draw": mcbn.LayerStats(jnp.zeros(1), jnp.ones(1))}


def _look_up(table: Params, stats: mcbn.Stats, rows: jax.Array) -> jax.Array:
    return table[stats["draw"].mean[0].astype(int), rows]


# Its parameters are stored logits, its inputs are row numbers, and a draw's mean is its number.
_STORED = mcbn.from_functions(_numbered, _look_up)


def choose(method: str, logits: np.ndarray, count: int) -> np.ndarray:
    """The places of `count` draws in a pool, which is in random order."""
    if method == "random":
        return np.arange(count)
    numbers = jnp.arange(len(logits), dtype=jnp.float32)[:, None]
    stats = {"draw": mcbn.LayerStats(numbers, jnp.ones_like(numbers))}
    likelihood = None if method == "thin" else mcbn.Categorical()
    rows = np.arange(logits.shape[1])
    thinned = mcbn.thin(_STORED, logits, stats, rows, num_samples=count, likelihood=likelihood)
    return np.asarray(thinned["draw"].mean[:, 0], int)


def _scores(logits: Logits, y: np.ndarray, protocol: Protocol) -> dict[str, dict[str, str]]:
    """For each way to predict: its NLL, its share of the gain, and its distance from the pool."""
    probs = special.softmax(logits.scored.astype(float), axis=-1)
    rng = np.random.default_rng(protocol.seed)
    pools = [rng.permutation(protocol.bank)[: protocol.bank // 2] for _ in range(protocol.pools)]
    of_pools = np.stack([probs[pool].mean(0) for pool in pools])
    standard = special.softmax(logits.standard.astype(float), axis=-1)

    predictions = {"standard pass": standard, f"whole pool, T = {protocol.bank // 2}": of_pools}
    for count in protocol.passes:
        for method in METHODS:
            chosen = [pool[choose(method, logits.probes[pool], count)] for pool in pools]
            means = [probs[draws].mean(0) for draws in chosen]
            predictions[f"{method}, T = {count}"] = np.stack(means)

    def nll(predicted: np.ndarray) -> np.ndarray:
        return -np.log(predicted[:, np.arange(len(y)), y]).mean(1)

    gain = nll(standard) - nll(of_pools).mean()
    rows = {}
    for name, predicted in predictions.items():
        shares = 100 * (nll(standard) - nll(predicted)) / gain
        divergence = special.rel_entr(of_pools, predicted).sum(-1).mean()
        rows[name] = {
            "NLL": f"{nll(predicted).mean():.4f}",
            "% of the gain": f"{shares.mean():.0f} ± {shares.std():.0f}",
            "KL": f"{1e3 * divergence:.1f}",
        }
    return rows


def main() -> None:
    args = parser(__doc__).parse_args()
    run, protocol = Run("passes", args), QUICK if args.quick else FULL
    training, test = (load(args.data / f"cifar10_{part}.npz") for part in ("train", "test"))
    middle = len(test["y"]) // 2
    scored = slice(middle, middle + protocol.scored)
    logits = _logits(run, protocol, training, scale(test["x"]), scored)

    rows: dict[str, dict[str, str]] = {}
    for network, factor in SHARPNESS.items():
        sharpened = Logits(*(factor * part for part in logits))
        for name, cells in _scores(sharpened, test["y"][scored], protocol).items():
            row = rows.setdefault(name, {"": name})
            row |= {f"{network}: {column}": cell for column, cell in cells.items()}
    run.table("gain", list(rows.values()))
    run.record(protocol=asdict(protocol))


if __name__ == "__main__":
    main()
