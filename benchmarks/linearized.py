"""What `linearize` saves and what it loses, on trained networks. Run it idle, and again to resume.

It needs what `benchmarks.classifiers` needs, shares its ResNet-8, and times torch-uncertainty too.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.scipy.special import logsumexp
from jaxtyping import Array

import mcbn_jax as mcbn
from benchmarks.classifiers.tasks import QUICK, TASKS, Sources, as_inputs
from benchmarks.classifiers.training import trained
from benchmarks.common import Params, Run, parser
from benchmarks.speed.cells import PEER, Row, ms
from benchmarks.speed.timing import Peer, Timer, race, timer
from benchmarks.speed.workloads import Setup, Workload
from benchmarks.uci.data import Data, Part

KEY = jax.random.key(0)
BATCH_SIZE = 32
CIFAR_ANIMALS, IMAGENET_ANIMALS = range(2, 8), range(398)
FULL, LINEARIZED, STANDARD = "all draws", "linearized", "standard pass"

Model: TypeAlias = tuple[mcbn.Network, Params, mcbn.Stats]


class Problem(NamedTuple):
    """A trained network with its draws.

    Attributes:
        model: As `predict` takes them.
        x_thin: Training rows, for `thin`.
        x: Held-out rows, on which the errors are scored.
        y: Their targets.
        num_timed: How many of them a timed call gets.
        calibrated: Gives any model its likelihood.
    """

    model: Model
    x_thin: np.ndarray
    x: np.ndarray
    y: np.ndarray
    num_timed: int
    calibrated: Callable[[Model], mcbn.Likelihood]


def mlp(sources: Sources) -> Problem:
    data = Data.read(sources.data, "protein")
    order = np.random.default_rng(0).permutation(len(data.x))
    part = Part.of(data, order[:30_000], order[30_000:])
    (x, x_val, _), (y, y_val, _) = (np.split(each, [8192, 10_192]) for each in (part.x, part.y))
    module = mcbn.models.MLP()
    params, _ = mcbn.training.fit(
        KEY, module, part.x_train, part.y_train, batch_size=BATCH_SIZE, num_epochs=20
    )
    net = mcbn.from_linen(module)
    draws = mcbn.sample_stats(KEY, net, params, part.x_train, batch_size=32, num_samples=500)

    def calibrated(model: Model) -> mcbn.Likelihood:
        return mcbn.tau.fit(mcbn.sample_outputs(*model, x_val), (y_val - part.y_mean) / part.y_std)

    y = (y - part.y_mean) / part.y_std
    return Problem((net, params, draws), part.x_train[:512], x, y, len(x), calibrated)


def resnet8(run: Run, sources: Sources) -> Problem:
    name, task = next(iter((QUICK if run.quick else TASKS).items()))
    train, _, test = task.read(sources)
    module = trained(task, train, 0, run.work.with_name("classifiers") / name / "seed0.pt")
    x_train = as_inputs(train.x[:4096])
    net, params = mcbn.from_torch(module, x_train[:2], reorder_kernels=True)
    count = 8 if run.quick else 128
    draws = mcbn.sample_stats(KEY, net, params, x_train, batch_size=BATCH_SIZE, num_samples=count)
    held_out = as_inputs(test.x[:512]), test.y[:512]
    return Problem((net, params, draws), x_train[:128], *held_out, 64, lambda _: mcbn.Categorical())


def resnet18(sources: Sources) -> Problem:
    """It learned ImageNet, so its draws from enlarged CIFAR-10 images are recentered."""
    import timm

    def enlarged(images: np.ndarray) -> np.ndarray:
        small = torch.from_numpy(as_inputs(images))
        return torch.nn.functional.interpolate(small, 224, mode="bicubic").numpy()

    train, _, test = TASKS["ResNet-8, CIFAR-10"].read(sources)
    module = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    x_train = enlarged(train.x[:256])
    net, params = mcbn.from_torch(module, x_train[:2], reorder_kernels=True)
    draws = mcbn.sample_stats(KEY, net, params, x_train, batch_size=BATCH_SIZE, num_samples=32)
    draws = mcbn.recenter(draws, mcbn.running_stats(net, params, x_train))
    held_out = enlarged(test.x[:48]), test.y[:48]
    return Problem((net, params, draws), x_train[:16], *held_out, 8, lambda _: mcbn.Categorical())


def with_one_output(problem: Problem, animals: range) -> Problem:
    """The classifier's log-odds that an image shows an animal."""
    net, params, draws = problem.model

    def apply(params: Params, stats: mcbn.Stats, x: Array) -> Array:
        logits = net.apply(params, stats, x)
        is_animal = np.isin(np.arange(logits.shape[1]), animals)
        return logsumexp(logits[:, is_animal], 1) - logsumexp(logits[:, ~is_animal], 1)

    return problem._replace(
        model=(mcbn.Network(net.batch_stats, apply, net.running_stats), params, draws),
        y=np.isin(problem.y, CIFAR_ANIMALS),
        calibrated=lambda _: mcbn.Bernoulli(),
    )


def measure(run: Run, problem: Problem, peer: Timer | None = None) -> list[Row]:
    """Thinning gets as many draws as take the time of the linearized ones."""
    net, params, draws = problem.model
    x, likelihood = jnp.asarray(problem.x[: problem.num_timed]), problem.calibrated(problem.model)
    models: dict[str, Model] = {
        FULL: problem.model,
        LINEARIZED: (*mcbn.linearize(*problem.model), draws),
        STANDARD: (net, params, mcbn.running_stats(net, params, x)),
    }

    def seconds(names: list[str], rounds: int) -> dict[str, float]:
        calls = {n: functools.partial(mcbn.predict, *models[n], x, likelihood) for n in names}
        jax.block_until_ready([call() for call in calls.values()])
        timers = {name: timer(call) for name, call in calls.items()}
        return race(timers | ({PEER: peer} if peer else {}), 1 if run.quick else rounds)

    first, num_draws = seconds([FULL, LINEARIZED], 1), len(jax.tree.leaves(draws)[0])
    count = int(np.clip(np.ceil(num_draws * first[LINEARIZED] / first[FULL]), 2, num_draws))
    of_labels = likelihood if isinstance(likelihood, mcbn.Categorical | mcbn.Bernoulli) else None
    few = mcbn.thin(*problem.model, problem.x_thin, num_samples=count, likelihood=of_labels)
    models[f"{count} thinned draws"] = net, params, few

    times = seconds(list(models), 5 if problem.num_timed > 8 else 3)
    samples = {name: mcbn.sample_outputs(*model, problem.x) for name, model in models.items()}
    rows = []
    for name in sorted(times, key=lambda name: name == STANDARD):
        row = {"method": name, "ms": ms(times[name])}
        row["times faster"] = f"{times[FULL] / times[name]:.1f}"
        row["standard passes"] = f"{times[name] / times[STANDARD]:.1f}"
        if name in models:
            ratios = np.std(samples[name], 0) / np.std(samples[FULL], 0)
            prediction = mcbn.summarize(samples[name], problem.calibrated(models[name]))
            error = f"{np.sqrt(np.mean((ratios - 1) ** 2)):.1%}"
            row["error of the std"] = "" if name in (FULL, STANDARD) else error
            row["NLL"] = f"{mcbn.metrics.nll(prediction, problem.y):.4f}"
        rows.append(row)
    return rows


def beside_the_peer(run: Run, problem: Problem) -> list[Row]:
    """The peer gets the same architecture with random weights, which take the same time."""
    setup = Setup(Workload("MLP", mcbn.models.MLP(), problem.x.shape, 500, tiles=()))
    arrays = setup.arrays | {"x": setup.x, "batches": setup.batches}
    peer = Peer(Path(sys.executable), arrays, run.work)
    rows = measure(run, problem, peer)
    peer.close()
    return rows


def main() -> None:
    args = parser(__doc__).parse_args()
    run, sources = Run("linearized", args), Sources(args.data, Path())
    warnings.filterwarnings("ignore", "The draws disagree")
    small = functools.cache(lambda: resnet8(run, sources))
    parts: dict[str, Callable[[], list[Row]]] = {
        "ResNet-8, one output, T 128, 64 images": lambda: measure(
            run, with_one_output(small(), CIFAR_ANIMALS)
        ),
        "ResNet-8, ten outputs": lambda: measure(run, small()),
        "MLP, T 500, 8,192 rows": lambda: beside_the_peer(run, mlp(sources)),
        "ResNet-18, one output, T 32, 8 images": lambda: measure(
            run, with_one_output(resnet18(sources), IMAGENET_ANIMALS)
        ),
    }
    columns = "method", "ms", "times faster", "standard passes", "error of the std", "NLL"
    table = [
        {"": "" if i else name} | {column: row.get(column, "") for column in columns}
        for name in list(parts)[: 1 if run.quick else None]
        for i, row in enumerate(run.step(name, parts[name]))
    ]
    run.table("times", table)
    run.record(seed=0)


if __name__ == "__main__":
    main()
