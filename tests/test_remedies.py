"""Each remedy that a refusal names exists and works.

A case is a call, with the arguments that are refused as its defaults. Its `remedies` map words of
the message to the keywords that do what those words say.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special

import mcbn_jax as mcbn
from mcbn_jax import calibration, conformal, metrics, prior, shift, tau
from tests.helpers import KEY, draw, normal, problem
from tests.sampling.rows import ROWS, numbered

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:The fit reached"),
    pytest.mark.filterwarnings("ignore:The draws disagree"),  # The running statistics are made up.
]
NOISE = mcbn.Gaussian(1.0)
CLASSES, BINARY = mcbn.Categorical(), mcbn.Bernoulli()
SOFTMAX, SIGMOID = mcbn.Categorical(from_logits=False), mcbn.Bernoulli(from_logits=False)
F, Y, LABELS = 2 * normal(5, 30, 3), normal(30, 3, seed=1), np.arange(30) % 3
X, DATA = normal(7, 4, seed=1), normal(60, 4)
USUAL = normal(160, 4)
NOT_FIRST = np.arange(30) > 0
IN_64_BITS = {"x64": True}


class Case(NamedTuple):
    call: Callable
    remedies: dict[str, dict]


def case(function, remedies, /, **refused):
    return Case(functools.partial(function, **refused), remedies)


def spoiled(array, value=np.nan):
    """With `value` in the first row."""
    return np.concatenate([np.full_like(array[:1], value), array[1:]])


def batched(x):
    return (x[i : i + 32] for i in range(0, len(x), 32))


def watch(x=USUAL, batch_size=8):
    return shift.fit(KEY, *problem().args[:2], x, batch_size=batch_size, num_samples=20)


def run(function, *, last=None, draws=slice(None), **keywords):
    """`function` on the small problem, with `last` applied to the model's outputs."""
    net, params, stats = problem().args[:3]
    if last:
        net = mcbn.from_functions(net.batch_stats, lambda *args: last(problem().net.apply(*args)))
    return function(net, params, draw(stats, draws), **keywords)


def predict(x=X, likelihood=NOISE, **keywords):
    return run(mcbn.predict, x=x, likelihood=likelihood, **keywords)


def stream(batches, **keywords):
    return list(run(mcbn.predict_batches, batches=batches, likelihood=NOISE, **keywords))


def sample(key=KEY, data=DATA, batch_size=8, num_samples=11, **keywords):
    sizes = {"batch_size": batch_size, "num_samples": num_samples}
    return mcbn.sample_stats(key, *problem().args[:2], data, **sizes, **keywords)


def collect(batches, **keywords):
    return mcbn.collect_stats(*problem().args[:2], batches(), **keywords)


def choose(likelihood=NOISE, batch_sizes=(8,), num_samples=11, rows=7, **keywords):
    arguments = KEY, *problem().args[:2], DATA, X[:rows], Y[:rows], likelihood
    sizes = {"batch_sizes": batch_sizes, "num_samples": num_samples}
    return calibration.choose_batch_size(*arguments, **sizes, **keywords).losses


def score(metric, y, likelihood=NOISE, rows=slice(None), samples=F, **keywords):
    return metric(mcbn.summarize(samples[:, rows], likelihood), y[rows], **keywords)


def normalized(make_baseline, metric=metrics.normalized_crps):
    prediction = mcbn.summarize(F + 9, NOISE)
    return metric(prediction, make_baseline(prediction), Y)


def train(y=Y[:7, 0], batch_size=2, rows=slice(None), **keywords):
    model = mcbn.models.MLP(1, (2,))
    options = {"batch_size": batch_size, "num_epochs": 2, "progress": False}
    return mcbn.training.fit(KEY, model, X[rows], y[rows], **options, **keywords)


def save_and_load(path="draws", stats=None, params=None, **keywords):
    mcbn.save(path, stats or problem().stats, params=problem().params)
    return mcbn.load(path, params=params or problem().params, **keywords)


def plotted(plot, **keywords):
    ax = plot(prediction=mcbn.summarize(F, NOISE), **keywords)
    ax.figure.clear()
    return np.array(ax.get_xlim())


CASES = {
    "input: not rectangular": case(predict, {"pad rows": {"x": [[1] * 4] * 2}}, x=[[1] * 4, [1]]),
    "input: text": case(predict, {"Encode": {"x": X}}, x=X.astype(str)),
    "input: no row axis": case(
        lambda x: mcbn.sample_outputs(ROWS, None, {"rows": (np.ones((1, 2)),) * 2}, x),
        {"x[None]": {"x": np.float32(1)[None]}},
        x=np.float32(1),
    ),
    "input: unequal lengths": case(
        lambda data: mcbn.sample_stats(
            KEY,
            mcbn.from_functions(lambda _, b: ROWS.batch_stats(None, b[0] * b[1]), ROWS.apply),
            None,
            data,
            batch_size=2,
            num_samples=1,
        ),
        {"broadcast what all rows share": {"data": (X, np.broadcast_to(X[0], X.shape))}},
        data=(X, X[0]),
    ),
    "input: large integers": case(
        predict,
        {".astype(float)": {"x": np.full((1, 4), 5e9)}, "jax_enable_x64": IN_64_BITS},
        x=np.full((1, 4), 5 * 10**9),
    ),
    "input: large floats": case(
        mcbn.summarize,
        {"Rescale samples": {"samples": [[1.0]]}, "jax_enable_x64": IN_64_BITS},
        samples=[[1e40]],
        likelihood=NOISE,
    ),
    "input: blurred": case(
        mcbn.summarize,
        {"Subtract their offset": {"samples": [[0.0], [1.0]]}, "jax_enable_x64": IN_64_BITS},
        samples=[[1e9], [1e9 + 1]],
        likelihood=NOISE,
    ),
    "input: NaN in data": case(
        sample, {"Drop or impute": {"data": DATA[1:8]}}, data=spoiled(DATA[:7]), batch_size=7
    ),
    "setting: key": case(sample, {"jax.random.key(seed)": {"key": jax.random.key(1)}}, key=1),
    "setting: range": case(
        mcbn.Gaussian, {"nearer to 1": {"tau": 1.0}, "jax_enable_x64": IN_64_BITS}, tau=1e50
    ),
    "setting: level": case(
        lambda level: predict().interval(level), {"pass 0.9": {"level": 0.9}}, level=90
    ),
    "setting: per output": case(
        predict,
        {
            "a scalar": {"likelihood": NOISE},
            "one value per output": {"likelihood": mcbn.Gaussian([1, 2, 3])},
        },
        likelihood=mcbn.Gaussian([1, 2]),
    ),
    "targets: NaN": case(
        score,
        {"Drop": {"rows": NOT_FIRST}, "where=": {"where": NOT_FIRST}},
        metric=metrics.rmse,
        y=spoiled(Y),
    ),
    "targets: NaN in log_prob": case(
        score,
        {"Drop": {"rows": NOT_FIRST}},
        metric=mcbn.RegressionPrediction.log_prob,
        y=spoiled(Y),
    ),
    "targets: NaN in training": case(train, {"Drop": {"rows": slice(1, 7)}}, y=spoiled(Y[:7, 0])),
    "targets: void label": case(
        score,
        {"Renumber": {"y": LABELS}, "where=": {"where": NOT_FIRST}},
        metric=metrics.nll,
        y=spoiled(LABELS, 255),
        likelihood=CLASSES,
    ),
    "targets: void label in log_prob": case(
        score,
        {"drop": {"rows": NOT_FIRST}},
        metric=mcbn.ClassificationPrediction.log_prob,
        y=spoiled(LABELS, 255),
        likelihood=CLASSES,
    ),
    "targets: one-hot": case(
        score,
        {"y.argmax(-1)": {"y": LABELS}},
        metric=metrics.nll,
        y=np.eye(3)[LABELS],
        likelihood=CLASSES,
    ),
    "targets: no draws": case(
        tau.fit, {"leading axis of draws": {"samples": F[0][None]}}, samples=F[0], y=Y
    ),
    "targets: tiny units": case(
        tau.fit,
        {"Rescale": {"samples": F, "y": Y}, "jax_enable_x64": IN_64_BITS},
        samples=F.astype(float) * 1e-19,
        y=Y.astype(float) * 1e-19,
    ),
    "likelihood: one logit": case(
        mcbn.summarize,
        {"Bernoulli()": {"likelihood": BINARY}},
        samples=F[..., :1],
        likelihood=CLASSES,
    ),
    "likelihood: a pair": case(
        mcbn.summarize,
        {"Heteroscedastic()": {"likelihood": mcbn.Heteroscedastic()}, "one array": {"samples": F}},
        samples=(F, F**2),
        likelihood=NOISE,
    ),
    "likelihood: no pair": case(
        predict, {"Gaussian(tau)": {"likelihood": NOISE}}, likelihood=mcbn.Heteroscedastic()
    ),
    "likelihood: log-variance": case(
        predict,
        {"exponentiate": {"last": lambda z: (z, jnp.exp(z))}},
        last=lambda z: (z, z),
        likelihood=mcbn.Heteroscedastic(),
    ),
    "likelihood: full_cov": case(
        predict, {"Leave it out": {"full_cov": False}}, likelihood=CLASSES, full_cov=True
    ),
    "logits: ends in a softmax": case(
        predict,
        {"Categorical(from_logits=False)": {"likelihood": SOFTMAX}},
        last=jax.nn.softmax,
        likelihood=CLASSES,
    ),
    "logits: ends in a sigmoid": case(
        predict,
        {"Bernoulli(from_logits=False)": {"likelihood": SIGMOID}},
        last=jax.nn.sigmoid,
        likelihood=CLASSES,
    ),
    "logits: sum to 1": case(
        mcbn.summarize,
        {"Categorical(from_logits=False)": {"likelihood": SOFTMAX}},
        samples=special.softmax(F, -1),
        likelihood=CLASSES,
    ),
    "logits: inside [0, 1]": case(
        mcbn.summarize,
        {
            "Bernoulli(from_logits=False)": {"likelihood": SIGMOID},
            "multiply them by 10": {
                "samples": 10 * special.expit(F),
                "likelihood": mcbn.Bernoulli(10),
            },
        },
        samples=special.expit(F),
        likelihood=BINARY,
    ),
    "probabilities: logits": case(
        predict, {"leave out from_logits=False": {"likelihood": CLASSES}}, likelihood=SOFTMAX
    ),
    "probabilities: other axis": case(
        mcbn.summarize,
        {
            "move it last": {"samples": np.moveaxis(special.softmax(F[:, None], 2), 2, -1)},
            "Bernoulli(from_logits=False)": {"likelihood": SIGMOID},
        },
        samples=special.softmax(F[:, None], 2),
        likelihood=SOFTMAX,
    ),
    "probabilities: saturated": case(
        calibration.fit_temperature,
        {"return its logits": {"samples": 9 * F, "likelihood": BINARY}},
        samples=special.expit(9 * F),
        y=F[0] > 0,
        likelihood=SIGMOID,
    ),
    "size: predict": case(
        predict,
        {
            "Leave out full_cov": {"full_cov": False},
            "fewer rows of x": {"x": X[:2]},
            "raise max_result_bytes": {"max_result_bytes": 252},
        },
        full_cov=True,
        max_result_bytes=99,
    ),
    "size: predict_batches": case(
        stream,
        {
            "Leave out full_cov": {"full_cov": False},
            "smaller batches": {"batches": [X[:2], X[2:4]]},
            "raise max_result_bytes": {"max_result_bytes": 252},
        },
        batches=[X],
        full_cov=True,
        max_result_bytes=99,
    ),
    "size: summarize": case(
        mcbn.summarize,
        {
            "fewer rows of samples": {"samples": F[:, :2]},
            "raise max_result_bytes": {"max_result_bytes": 1080},
        },
        samples=F,
        likelihood=NOISE,
        full_cov=True,
        max_result_bytes=99,
    ),
    "size: choose_batch_size": case(
        choose,
        {
            "fewer rows of x": {"rows": 2},
            "fewer draws": {"num_samples": 3},
            "raise max_result_bytes": {"max_result_bytes": 924},
        },
        max_result_bytes=300,
    ),
    "size: sample_stats": case(
        sample,
        {
            "Lower num_samples": {"num_samples": 2},
            "raise max_result_bytes": {"max_result_bytes": 1408},
        },
        max_result_bytes=1000,
    ),
    "size: one batch": case(
        sample,
        {
            "Lower the batch size": {"batch_size": 2},
            "raise max_result_bytes": {"max_result_bytes": 640},
        },
        num_samples=1,
        max_result_bytes=300,
    ),
    "size: collect_stats": case(
        collect,
        {
            "smaller num_samples": {"num_samples": 2},
            "raise max_result_bytes": {"max_result_bytes": 440},
        },
        batches=lambda: [X] * 5,
        max_result_bytes=200,
    ),
    "size: tile": case(
        lambda **keywords: traced_with_many_draws(mcbn.predict, likelihood=NOISE, **keywords),
        {
            "Leave out tile": {"tile": None},
            "a smaller one": {"tile": (10, 10)},
            "raise memory_budget": {"memory_budget": 2**45},
        },
        tile=(10**6, 10**4),
    ),
    "size: thin": case(
        lambda **keywords: traced_with_many_draws(mcbn.thin, num_samples=2, **keywords),
        {"fewer draws": {"num_draws": 1000}, "raise memory_budget": {"memory_budget": 2**37}},
    ),
    "batches: endless": case(
        collect, {"Pass num_samples": {"num_samples": 3}}, batches=lambda: itertools.cycle([X])
    ),
    "batches: too few": case(
        collect,
        {"Lower num_samples": {"num_samples": 1}, "chain": {"batches": lambda: [X, X]}},
        batches=lambda: [X],
        num_samples=2,
    ),
    "batches: ragged": case(
        collect,
        {"drop each epoch's remainder": {"batches": lambda: [X, X]}},
        batches=lambda: [X, X[:3], X],
    ),
    "batches: rows to collect": case(
        collect, {"Cut the rows": {"batches": lambda: batched(DATA)}}, batches=lambda: DATA
    ),
    "batches: rows to stream": case(
        lambda batches: stream(batches()),
        {"Cut the rows": {"batches": lambda: batched(DATA)}},
        batches=lambda: DATA,
    ),
    "batches: a table": case(
        lambda batches: stream(batches()),
        {"Cut the rows": {"batches": lambda: batched(pd.DataFrame(DATA))}},
        batches=lambda: pd.DataFrame(DATA),
    ),
    "draws: batch too large": case(
        sample,
        {"Lower batch_size": {"batch_size": 7}, "more rows": {"data": DATA}},
        data=DATA[:7],
    ),
    "draws: candidate too large": case(
        choose, {"Leave it out": {"batch_sizes": [8]}}, batch_sizes=[8, 61]
    ),
    "draws: no candidates": case(choose, {"Pass a few": {"batch_sizes": [8, 16]}}, batch_sizes=[]),
    "draws: one": case(
        functools.partial(run, mcbn.standard_error, x=X, likelihood=NOISE),
        {"Draw more": {"draws": slice(2)}},
        draws=slice(1),
    ),
    "draws: small pool": case(
        functools.partial(run, mcbn.thin, x=X, num_samples=4),
        {"larger pool": {"draws": slice(9)}},
        draws=slice(3),
    ),
    "draws: NaN for thin": case(
        functools.partial(run, mcbn.thin, num_samples=4),
        {"Drop the rows": {"x": X[1:]}},
        x=spoiled(X),
    ),
    "fit: NaN outputs": case(
        tau.fit,
        {"where=": {"where": NOT_FIRST}},
        samples=np.stack([spoiled(f) for f in F]),
        y=Y,
    ),
    "fit: a prediction": case(
        lambda samples: tau.fit(samples(), Y[:7]),
        {"`sample_outputs`": {"samples": lambda: run(mcbn.sample_outputs, x=X)}},
        samples=predict,
    ),
    "fit: regression": case(
        lambda fit: fit(F, Y),
        {"`tau.fit`": {"fit": tau.fit}},
        fit=functools.partial(calibration.fit_temperature, likelihood=NOISE),
    ),
    "conformal: NaN": case(
        score,
        {"Drop those rows": {"rows": NOT_FIRST}, "where=": {"where": NOT_FIRST}},
        metric=functools.partial(conformal.fit, level=0.5),
        samples=np.stack([spoiled(f) for f in F]),
        y=Y,
    ),
    "score: no interval": case(
        lambda region: metrics.coverage(region(predict()), Y[:7]),
        {
            "prediction.interval(level)": {"region": lambda p: p.interval(0.9)},
            "`conformal.interval`": {"region": lambda p: conformal.interval(p, 2.0)},
        },
        region=lambda p: p,
    ),
    "score: a better baseline": case(
        normalized,
        {
            "`constant_baseline`": {"make_baseline": lambda p: metrics.constant_baseline(p, p, Y)},
            "`crps`": {"metric": lambda p, b, y: metrics.crps(p, y) - metrics.crps(b, y)},
        },
        make_baseline=lambda _: mcbn.summarize(0 * F, NOISE),
    ),
    "score: a traced mask": case(
        lambda metric: jax.jit(metric)(Y, Y**2, where=NOT_FIRST),
        {"`aurc`": {"metric": metrics.aurc}},
        metric=metrics.risk_coverage,
    ),
    "prior: finite mean": case(
        functools.partial(prior.to_l2, num_data=9, tau=1),
        {"Make it inf": {"prior": prior.Prior(np.inf, 1)}},
        prior=prior.Prior(1, 1),
    ),
    "prior: tiny units": case(
        functools.partial(prior.batch_law, batch_size=2),
        {"Rescale": {"activations": X}, "jax_enable_x64": IN_64_BITS},
        activations=1e-25 * X.astype(float),
    ),
    "training: batch too large": case(train, {"Lower it": {"batch_size": 2}}, batch_size=8),
    "training: divergence": case(
        train, {"lower learning_rate": {"learning_rate": 1e-3}}, learning_rate=1e30
    ),
    "plot: several outputs": case(
        plotted, {"output=": {"output": 1}}, plot=mcbn.plot.bands, x=numbered(30)
    ),
    "shift: few rows": case(
        watch,
        {"Pass more rows": {"x": USUAL}, "batch_size": {"batch_size": 4}},
        x=USUAL[:100],
    ),
    "shift: another batch size": case(
        lambda rows=DATA[:4], batch_size=8, test=shift.detect: test(
            *problem().args[:2], watch(batch_size=batch_size), rows
        ),
        {
            "Pass 8 rows": {"rows": DATA[:8]},
            "another batch_size": {"batch_size": 4},
            "`shift.novelty`": {"test": shift.novelty},
        },
    ),
    "file: a folder": case(save_and_load, {"path of a file": {"path": "out"}}, path="out/"),
    "file: too large": case(save_and_load, {"raise max_bytes": {"max_bytes": 10**6}}, max_bytes=9),
    "file: other weights": case(
        save_and_load, {"Pass the params": {"params": None}}, params={"w": X}
    ),
}


def traced_with_many_draws(function, num_draws=10**6, **keywords):
    """The number of elements in a result that is traced, but too large to compute here."""
    net, params, stats = problem().args[:3]
    stats = jax.tree.map(lambda s: jax.ShapeDtypeStruct((num_draws, s.shape[1]), s.dtype), stats)
    x = jax.ShapeDtypeStruct((10**4, 4), np.float32)
    result = jax.eval_shape(functools.partial(function, net, params, **keywords), stats, x)
    return [leaf.size for leaf in jax.tree.leaves(result)]


@pytest.mark.parametrize(("call", "remedies"), CASES.values(), ids=CASES)
def test_each_remedy_is_named_and_gives_a_result(call, remedies, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, TypeError, UserWarning)) as refusal:
        call()
    message = "\n".join([str(refusal.value), *getattr(refusal.value, "__notes__", [])])
    for words, change in remedies.items():
        assert words in message
        with jax.enable_x64(change is IN_64_BITS):
            leaves = jax.tree.leaves(call() if change is IN_64_BITS else call(**change))
        assert leaves and all(np.isfinite(np.asarray(leaf)).all() for leaf in leaves)
    keywords_named = set(re.findall(r"`(\w+)=`", message))
    assert keywords_named <= {keyword for change in remedies.values() for keyword in change}
