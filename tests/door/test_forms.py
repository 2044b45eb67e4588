"""What one function takes, all take: frames of any library, records, mappings and loaders."""

import collections
import datetime
import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import mcbn_jax as mcbn
from mcbn_jax._data import loaders
from mcbn_jax._data.reader import Reader
from tests.helpers import KEY, close, normal, problem, same
from tests.predictor import tiny
from tests.predictor.tiny import LABELS, NET, PARAMS, X_TRAIN, X_VAL, Y_VAL, X, fit

# Flax says so when it is asked whether it takes a list.
pytestmark = pytest.mark.filterwarnings("ignore:shape requires ndarray")

NOISE = mcbn.Gaussian(2.0)
STATS = {"norm": mcbn.LayerStats(normal(6, 3, seed=5) / 4, 1 + normal(6, 3, seed=6) ** 2 / 4)}
Y_TRAIN = tiny.noisier_far_out(X_TRAIN)
LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}
each_library = pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)


def columns(x, order="abc", names="abc"):
    return {name: x[:, names.index(name)] for name in order}


def frame(x, order="abc", names="abc"):
    return pd.DataFrame(columns(x, order, names))


def batches(*arrays, size=16):
    """As PyTorch's DataLoader of a TensorDataset yields them."""
    return ([a[i : i + size] for a in arrays] for i in range(0, len(arrays[0]), size))


def seen_by_the_model(x):
    echo = mcbn.from_functions(lambda *_: {"a": (0.0, 0.0)}, lambda params, stats, x: x)
    return jax.tree.map(lambda leaf: leaf[0], mcbn.sample_outputs(echo, None, STATS, x))


@functools.cache
def on_frames():
    return fit(frame(X_TRAIN), frame(X_VAL, "cab"))


@each_library
@pytest.mark.parametrize(
    ("table", "dtype"),
    [
        ({"a": [1, 2], "b": [3, 2**24 + 1]}, np.int32),
        ({"a": [1, 2], "b": [True, False]}, np.int32),
        ({"a": [True, True], "b": [True, False]}, bool),
        ({"a": [0.5, 2.0], "b": [True, False]}, np.float32),
        ({"a": [1, None], "b": [None, True]}, np.float32),
    ],
)
def test_frames_keep_their_types_and_what_is_missing_is_nan(make, table, dtype):
    found = seen_by_the_model(make(table))
    assert found.dtype == dtype
    same(found, np.array(list(table.values()), float).T)


@each_library
@pytest.mark.parametrize("column", [["x", "y"], [datetime.datetime(2020, 1, 1)] * 2])
def test_text_and_times_are_refused(make, column):
    with pytest.raises(TypeError, match="Encode"):
        seen_by_the_model(make({"a": [0.5, 1.0], "b": column}))


def test_nullable_integers_and_repeated_names():
    found = seen_by_the_model(pd.DataFrame([[1, 2**24 + 1]], columns=["a", "a"], dtype="Int64"))
    assert found.tolist() == [[1, 2**24 + 1]]


def test_any_mapping_is_a_dict():
    found = seen_by_the_model(collections.UserDict(x=X[:2], more=collections.UserDict(ids=[1, 2])))
    same(found, {"x": X[:2], "more": {"ids": np.array([1, 2])}})


REQUESTS = {
    "polars": lambda x: pl.DataFrame(columns(x, "cba") | {"remark": ["unused"] * len(x)}),
    "pyarrow": lambda x: pa.table(columns(x, "bca")),
    "record batch": lambda x: pa.record_batch(columns(x, "bca")),
    "dict of columns": lambda x: {name: v.tolist() for name, v in columns(x, "cba").items()},
    "records": lambda x: frame(x, "cba").to_dict("records"),
    "named tuples": lambda x: list(frame(x, "cba").itertuples()),
    "structured array": lambda x: frame(x, "cba").to_records(),
    "list of rows": list,
    "list of series": lambda x: [row for _, row in frame(x, "bac").iterrows()],
    "batch of a loader": lambda x: [frame(x, "cba")],
    "loader": lambda x: ([frame(part, "cba"), y] for part, y in batches(x, x[:, 0], size=2)),
}
ONE_ROW = {
    "series": lambda x: frame(x, "cba").assign(remark="unused").iloc[0],
    "record": lambda x: frame(x, "cba").iloc[0].to_dict(),
    "named tuple": lambda x: next(frame(x, "cba").itertuples()),
    "list of one row": list,
}


@pytest.mark.parametrize(("forms", "num_rows"), [(REQUESTS, 3), (ONE_ROW, 1), ({"": list}, 0)])
def test_a_predictor_serves_every_form_of_request(forms, num_rows):
    expected = on_frames().interval(X[:num_rows])
    for form in forms.values():
        same(on_frames().interval(form(X[:num_rows])), expected)


def test_a_dict_of_columns_is_read_by_name_under_jit():
    close(jax.jit(on_frames().predict)(columns(X[:3], "cab")), on_frames().predict(X[:3]))


@pytest.mark.parametrize("form", [dict, pd.Series, lambda record: [record]])
def test_a_record_without_a_column_is_refused(form):
    with pytest.raises(ValueError, match=r"x lacks the columns \['b'\]"):
        on_frames().predict(form({"a": 1.0, "c": 2.0, "d": 3.0}))


def test_a_key_that_also_names_a_column_does_not_make_a_record():
    def inputs(x, order):
        return {"a": x[:, 0], "first": frame(x, order), "second": x}

    reader = Reader(ask=None)
    training = reader.data(inputs(X, "abc"), "x")
    val = reader.with_columns_of(training).data(inputs(X, "cab") | {"second": frame(X)}, "x")
    same(val.x, training.x)
    assert val.columns == (None, ("a", "b", "c"), ("a", "b", "c"))


@pytest.mark.parametrize("label", [0, "a"])
def test_a_series_beside_one_remembered_column(label):
    table = pd.DataFrame({label: [1.0, 2.0, 3.0]})
    reader = Reader.like(np.zeros((1, 1)), ((str(label),),))
    assert reader.rows(table[label], "x").tolist() == [[1], [2], [3]]
    assert reader.rows(table.iloc[1], "x").tolist() == [[2]]


def test_a_predictor_that_was_fitted_on_arrays_takes_a_series():
    same(tiny.fitted().predict(frame(X).iloc[0]), tiny.fitted().predict(X[:1]))


@pytest.mark.parametrize("num_rows", [1, 2, 4])
def test_predict_takes_a_list_of_rows_and_a_series(num_rows):
    net, params, stats, x, _ = problem()
    expected = problem().oracle().mean(0)
    close(mcbn.predict(net, params, stats, list(x[:num_rows]), NOISE).mean, expected[:num_rows])
    close(mcbn.predict(net, params, stats, pd.DataFrame(x).iloc[0], NOISE).mean, expected[:1])


def test_a_list_that_may_hold_batches_or_sequences_is_refused():
    with pytest.raises(TypeError, match=r"iter\(data\).*np.stack\(data\)"):
        mcbn.sample_stats(KEY, NET, PARAMS, [X, X, X], batch_size=2, num_samples=2)


class Masked(nn.Module):
    """It takes a list of two arrays as one argument, or an array and an optional mask."""

    @nn.compact
    def __call__(self, x, mask=None, train=False):
        x = x[0] * x[1] if isinstance(x, list) else x
        return nn.BatchNorm(use_running_average=not train)(x, mask=mask)


@pytest.mark.usefixtures("rank_promotion")
def test_the_model_settles_what_a_batch_holds():
    net, params = mcbn.from_linen(Masked()), Masked().init(KEY, X)

    def mean(batch):
        return mcbn.collect_stats(net, params, [batch])["BatchNorm_0"].mean[0]

    close(mean([X, X]), (X * X).mean(0))
    close(mean((X, X > 0)), X.mean(0, where=X > 0))
    close(mean([X]), X.mean(0))
    with pytest.raises(ValueError, match="rows of batches"):  # It is not taken for targets.
        mean((X, np.ones((100, 7), bool)))


def takers():
    net, params, stats, _, _ = problem()
    draws = {"batch_size": 8, "num_samples": 3}
    return {
        "predict": lambda x: mcbn.predict(net, params, stats, x, NOISE),
        "sample_outputs": lambda x: mcbn.sample_outputs(net, params, stats, x),
        "standard_error": lambda x: mcbn.standard_error(net, params, stats, x, NOISE),
        "sample_stats": lambda x: mcbn.sample_stats(KEY, net, params, x, **draws),
        "running_stats": lambda x: mcbn.running_stats(net, params, x),
        "thin": lambda x: mcbn.thin(net, params, stats, x, num_samples=3),
        "adapt": lambda x: mcbn.shift.adapt(net, params, stats, x, batch_size=8),
    }


@pytest.mark.parametrize("name", takers())
def test_a_loader_stands_for_its_rows(name):
    call, x = takers()[name], problem().data
    expected = call(x)
    same(call(batches(x)), expected)
    same(call(batches(x, x[:, 0])), expected)


@pytest.mark.parametrize("with_targets", [False, True])
def test_the_streaming_functions_take_the_batches_of_a_tensor_dataset(with_targets):
    net, params, stats, _, data = problem()
    arrays = (data, data[:, 0]) if with_targets else (data,)
    drawn = mcbn.collect_stats(net, params, batches(*arrays, size=20))
    same(drawn, mcbn.collect_stats(net, params, data.reshape(3, 20, 4)))
    stream = mcbn.predict_batches(net, params, stats, batches(*arrays, size=20), NOISE)
    whole = mcbn.predict(net, params, stats, data, NOISE)
    close(np.concatenate([prediction.mean for prediction in stream]), whole.mean)


def test_later_batches_are_lined_up_with_the_first():
    drawn = mcbn.collect_stats(NET, PARAMS, [frame(X[:50]), frame(X[50:], "cab")])
    close(drawn["norm"].mean, X.reshape(2, 50, 3).mean(1))


def test_an_endless_loader_is_refused_where_it_would_be_read_whole(monkeypatch):
    monkeypatch.setattr(loaders, "MAX_UNCOUNTED_BATCHES", 50)
    with pytest.raises(ValueError, match=r"reads whole.*islice"):
        mcbn.predict(NET, PARAMS, STATS, itertools.repeat(X), NOISE)


def test_condition_takes_columns_by_name_and_remembers_them():
    def condition(*data, **masks):
        return mcbn.calibration.condition(NET, PARAMS, STATS, *data, **masks)

    mask = np.c_[np.ones(400, bool), np.arange(400) < 300]
    plain = condition(X_TRAIN, Y_TRAIN, X_VAL, Y_VAL, where=mask)
    y_train, y_val = frame(Y_TRAIN, "uv", "uv"), frame(Y_VAL, "vu", "uv")
    where = frame(mask, "vu", "uv")
    named = condition(frame(X_TRAIN), y_train, frame(X_VAL, "cba"), y_val, where=where)
    expected = mcbn.predict(NET, PARAMS, STATS, X, plain)
    same(mcbn.predict(NET, PARAMS, STATS, pl.DataFrame(columns(X, "bca")), named), expected)
    same(next(mcbn.predict_batches(NET, PARAMS, STATS, [frame(X, "bca")], named)), expected)

    streamed = condition(batches(X_TRAIN, Y_TRAIN), None, batches(X_VAL, Y_VAL), None)
    same(streamed, condition(X_TRAIN, Y_TRAIN, X_VAL, Y_VAL))


def test_the_query_follows_the_columns_of_the_training_data():
    def predict(data, x):
        keywords = {"batch_size": 16, "num_samples": 16}
        return mcbn.sample_and_predict(KEY, NET, PARAMS, data, x, NOISE, **keywords)

    same(predict(frame(X_TRAIN), frame(X, "cab")), predict(X_TRAIN, X))


def test_a_mask_follows_the_columns_of_its_targets():
    prediction = mcbn.summarize(np.zeros((1, 2, 2)), NOISE)
    y, where = pd.DataFrame({"u": [1, 1], "v": [3, 3]}), pd.DataFrame({"v": [0, 0], "u": [1, 1]})
    assert mcbn.metrics.rmse(prediction, y, where=where) == 1


def test_a_regression_is_fitted_and_conditioned_from_two_loaders():
    endless = itertools.cycle(batches(X_TRAIN, Y_TRAIN, size=50))
    streamed = fit(endless, batches(X_VAL, Y_VAL), None)
    assert "conditioned draws" in streamed.report.tuning_nll
    same(streamed.predict(X), fit(y_train=Y_TRAIN).predict(X))


def test_a_classifier_is_fitted_from_two_loaders():
    labels = tiny.truth(X_TRAIN).argmax(-1)
    streamed = fit(batches(X_TRAIN, labels), list(batches(X_VAL, LABELS)), None, mcbn.Categorical)
    expected = fit(batches(X_TRAIN), X_VAL, LABELS, mcbn.Categorical)
    assert streamed.report.tuning_nll == expected.report.tuning_nll
    same(streamed.predict(X), expected.predict(X))


PETS, ORDER = ["cat", "dog", "dog"], ["dog", "cat"]
CATEGORICALS = {
    "pandas": pd.Categorical(PETS, ORDER),
    "series": pd.Series(pd.Categorical(PETS, ORDER)),
    "frame": pd.DataFrame({"pet": pd.Categorical(PETS, ORDER)}),
    "polars": pl.Series(PETS, dtype=pl.Enum(ORDER)),
    "pyarrow": pa.chunked_array([pa.DictionaryArray.from_arrays([1, 0, 0], ORDER)]),
    "one pyarrow array": pa.array(pd.Categorical(PETS, ORDER)),
    "other numbers": pd.Categorical([20, 10, 10]),
    "labels": pd.Categorical([1, 0, 0], [1, 0]),
}


@pytest.mark.parametrize("y", CATEGORICALS.values(), ids=CATEGORICALS)
def test_categorical_labels_are_their_codes(y):
    probs = np.array([[0.9, 0.1], [0.7, 0.3], [0.6, 0.4]])
    prediction = mcbn.summarize(np.log(probs)[None], mcbn.Categorical())
    close(prediction.log_prob(y), np.log([0.1, 0.7, 0.6]))


def test_categories_that_are_labels_stand_for_themselves():
    logits = normal(1, 12, 12) - 5
    prediction, y = mcbn.summarize(logits, mcbn.Categorical()), np.arange(12)
    same(prediction.log_prob(pd.Series(y).astype(str).astype("category")), prediction.log_prob(y))
    void, where = pd.Categorical(y - 1), y > 0
    nll = functools.partial(mcbn.metrics.nll, prediction, where=where)
    assert nll(void) == nll(y - 1)


def test_categories_must_name_every_class():
    prediction = mcbn.summarize(-np.ones((1, 3, 3)), mcbn.Categorical())
    with pytest.raises(ValueError, match="the model has 3 classes"):
        prediction.log_prob(CATEGORICALS["pandas"])


def test_fit_takes_categorical_labels():
    y = pd.Series(pd.Categorical.from_codes(LABELS, ["z", "a"]))
    same(fit(y_val=y, likelihood=mcbn.Categorical).predict(X), tiny.classifier().predict(X))


def aligned_copy(array):
    """At an address from which XLA reads without a copy."""
    room = np.empty(array.nbytes + 64, np.uint8)
    buffer = room[-room.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    buffer[:] = array
    return buffer


@jax.jit
def slow(x):
    return jax.lax.fori_loop(0, 30, lambda _, y: jnp.tanh(y @ y), x)


MANY, WEIGHTS = normal(4096, 3), jax.device_put(PARAMS)
ON_DEVICE = jax.device_put(STATS)
READERS = {
    "inputs": (MANY, lambda x: mcbn.predict(NET, WEIGHTS, ON_DEVICE, x, NOISE)),
    "outputs": (MANY, lambda x: mcbn.sample_outputs(NET, WEIGHTS, ON_DEVICE, x)),
    "weights": (PARAMS["w"], lambda w: mcbn.predict(NET, {"w": w}, ON_DEVICE, MANY, NOISE)),
    "errors": (PARAMS["w"], lambda w: mcbn.standard_error(NET, {"w": w}, ON_DEVICE, X[:4], NOISE)),
    "samples": (MANY, lambda samples: mcbn.summarize(samples, NOISE)),
    "draws": (MANY, lambda mean: mcbn.recenter({"norm": (mean, mean**2)}, ON_DEVICE)),
    "targets": (MANY[0], lambda y: mcbn.metrics.nll(mcbn.summarize(MANY, NOISE), y)),
}


@pytest.mark.parametrize("name", READERS)
def test_a_buffer_may_be_refilled_as_soon_as_the_call_returns(name):
    values, call = READERS[name]
    expected = jax.block_until_ready(call(values))
    for _ in range(3):
        buffer = aligned_copy(values)
        slow(jnp.ones((200, 200)))  # The call's program then waits in the device's queue.
        result = call(buffer)
        buffer[:] = 0
        same(result, expected)
