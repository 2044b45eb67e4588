"""Version 3: whatever has fields is stored by them."""

import dataclasses
import json
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float

import mcbn_jax as mcbn
from mcbn_jax.storage import _codec, _format
from tests import stored
from tests.helpers import ROOT, problem, same
from tests.storage.conftest import NOISE, header_of, rewrite

RELEASED = ROOT / "tests" / "data" / "stored_5ec6b78"
# These names are the format. A class or a field may be added, and a new field needs a default.
STORED = {
    "draws": "stats likelihood",
    "layer_stats": "mean var",
    "monitor": "batches rows checksum batch_size layers row_shapes copies columns crc precision "
    "row_types num_batched",
    "watch": "run_length state crc",
    "watch_state": "sums alarm p_value num_batches rows num_rows",
    "batch_test": "metric means reference",
    "pooled_test": "pools reference",
    "row_test": "metric reference fillers entropy",
    "entropy_test": "likelihood stats score_knots entropy_knots",
    "layer_metric": "center scale basis variances residual location spread",
    "layer_pool": "center location spread",
    "predictor": "stats likelihood threshold level units report probe columns monitor "
    "memory center ladder baseline",
    "baseline": "draws batch_size classes",
    "classes": "center scale effects doubt",
    "by_class": "labels covered empty",
    "memory": "likelihood is_corrected indices space lessons reach coefficients draw_checksums "
    "checksum crc num_classes columns",
    "space": "sketch whitening points lengths",
    "sketch": "center factor",
    "whitening": "center basis",
    "reach": "bandwidth usual edges",
    "label_lessons": "labels classes probs",
    "value_lessons": "residuals",
    "network_test": "shapes values tolerance needs_example",
    "units": "scale offset",
    "report": "of_choice of_rejected findings outputs",
    "contest": "scores overall",
    "score_comparison": "value other difference low high",
    "findings": "chosen challenger num_passes num_drawn tuning_nll challenger_nll num_rows "
    "rows_needed level coverage notes outliers by_class",
}


def test_the_stored_names_are_pinned():
    found = {name: " ".join(_codec.stored_fields(each)) for name, each in _codec.REGISTRY.items()}
    assert found == STORED


def save_again(name, folder):
    old, new = RELEASED / f"{name}.npz", folder / f"{name}.npz"
    if "predictor" in name:
        net = stored.PAIR if "heteroscedastic" in name else stored.NET
        mcbn.Predictor.load(old, net, stored.PARAMS).save(new)
    elif "monitor" in name:
        mcbn.shift.Monitor.load(old).save(new, params=stored.PARAMS)
    else:
        mcbn.save(new, *mcbn.load(old))
    return new


@pytest.mark.parametrize("kind", stored.KINDS, ids=lambda kind: kind.name)
def test_each_kind_of_file_gives_the_same_answers_in_version_3(kind, tmp_path):
    assert header_of(save_again(kind.name, tmp_path))["version"] == 3
    np.testing.assert_equal(kind.answered(tmp_path), kind.answered(RELEASED))


def test_a_conditioned_likelihood_and_a_monitor_keep_their_columns(tmp_path):
    path, shuffled = tmp_path / "file", stored.frame(stored.QUERY)[["c", "a", "b"]]
    stats, fit = mcbn.load(RELEASED / "conditioned_draws.npz")
    mcbn.save(path, stats, dataclasses.replace(fit, columns=(("a", "b", "c"),)))
    model = stored.PAIR, stored.PARAMS, stats
    expected = mcbn.predict(*model, stored.QUERY, fit)
    same(mcbn.predict(*model, shuffled, mcbn.load(path)[1]), expected)

    monitor = stored.monitor(stored.frame(stored.VAL))
    monitor.save(path)
    model = stored.NET, stored.PARAMS
    expected = mcbn.shift.detect(*model, monitor, stored.QUERY)
    same(mcbn.shift.detect(*model, mcbn.shift.Monitor.load(path), shuffled), expected)


class Memory(NamedTuple):
    keys: Float[Array, "N F"]
    values: Float[Array, " N"]
    names: tuple[str, ...] = ("unnamed",)


@pytest.fixture
def reopened(monkeypatch, tmp_path):
    """Takes a record through a file, while `Memory` is registered."""
    monkeypatch.setitem(_codec.REGISTRY, "memory", _codec.Registration(Memory))

    def reopen(record):
        _format.write(tmp_path / "file", record, None)
        with _format.reading(tmp_path / "file", "memory", None, 2**20) as found:
            return _codec.build(found)

    return reopen


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e5m2"])
def test_a_new_class_needs_no_saving_code(dtype, reopened):
    memory = Memory(jnp.arange(6.0).reshape(3, 2).astype(dtype), jnp.ones(3), ("é", "b"))
    found = reopened(_codec.describe(memory, "memory"))
    assert type(found) is Memory and found.keys.dtype == dtype and found.names == memory.names
    same(found[:2], memory[:2])


def test_a_missing_field_takes_its_default_and_a_field_that_does_not_fit_is_refused(reopened):
    fields = {"keys": np.ones((3, 2)), "values": np.ones(3)}
    assert reopened(_codec.Record("memory", fields)).names == ("unnamed",)
    for wrong, message in [
        (fields | {"values": np.ones(4)}, "corrupt: its memory's values has the wrong shape"),
        (fields | {"keys": np.ones((3, 2), int)}, "corrupt: its memory's keys"),
        (fields | {"names": ("a", 1)}, "corrupt: its memory's names"),
        (fields | {"age": 1}, "has the fields .*'age'.*the code that saved it"),
        ({"keys": fields["keys"]}, "that class takes .*'values'"),
    ]:
        with pytest.raises(ValueError, match=f"Cannot load .*file: .*{message}"):
            reopened(_codec.Record("memory", wrong))


class Scaled(mcbn.Likelihood):
    weights: jax.Array
    offset: float = 0.0
    _offset: float = 0.0
    power: int = 1
    names: tuple = dataclasses.field(default=("mean",), metadata={"static": True})
    limit: float = dataclasses.field(default=np.inf, metadata={"static": True})

    def reduce(self, outputs):
        shifted = outputs * self.weights[None] + self.offset - self._offset
        return mcbn.Mean(jnp.minimum(shifted, self.limit) ** self.power)

    def finish(self, mean):
        return dict.fromkeys(self.names, mean)


class Renamed(mcbn.Gaussian):
    pass


OWN = Scaled(jnp.arange(3.0), 2, 0.5, 2, ("a", "b"), np.float32(3))


@pytest.mark.parametrize(
    "likelihood", [OWN, Scaled([1, 2, 3]), Renamed(2.0), {"a": [OWN, None], "b": NOISE}]
)
def test_a_users_likelihood_comes_back(likelihood, tmp_path):
    mcbn.save(tmp_path / "file", problem().stats, likelihood)
    _, loaded = mcbn.load(tmp_path / "file")
    assert jax.tree.structure(loaded) == jax.tree.structure(likelihood)
    assert repr(loaded) == repr(likelihood)
    same(loaded, likelihood)
    if isinstance(likelihood, mcbn.Likelihood):
        same(mcbn.predict(*problem().args, loaded), mcbn.predict(*problem().args, likelihood))


@pytest.mark.parametrize("name", ["this:Scaled", "tests.storage.test_codec:Memory", "Memory"])
def test_only_a_likelihood_that_is_defined_is_built_and_nothing_is_imported(name, tmp_path):
    mcbn.save(tmp_path / "file", problem().stats, OWN)
    header = json.dumps(header_of(tmp_path / "file")).replace(f"{__name__}:Scaled", name)
    rewrite(tmp_path / "file", json.loads(header))
    with pytest.raises(ValueError, match=r"Cannot load .*Define the class or import its module"):
        mcbn.load(tmp_path / "file")
    assert "this" not in sys.modules


class Squaring(Scaled):
    def __post_init__(self):
        object.__setattr__(self, "offset", self.offset**2)


def test_a_likelihood_that_would_not_come_back_is_not_saved(tmp_path):
    with pytest.raises(TypeError, match="its constructor changes the values"):
        mcbn.save(tmp_path / "file", problem().stats, Squaring([1.0], 2.0))
    with pytest.raises(TypeError, match=r"this function, in draws\.likelihood\.limit"):
        mcbn.save(tmp_path / "file", problem().stats, Scaled([1.0], limit=lambda: 0))
    assert not list(tmp_path.iterdir())


def test_every_damaged_array_is_refused(tmp_path):
    path = tmp_path / "file"
    mcbn.save(path, problem().stats, [OWN, NOISE])
    with np.load(path) as file:
        arrays = {name: file[name] for name in file if name != "header"}
    for name, array in arrays.items():
        for damaged in (None, np.array("text"), array[None], np.ones_like(array, np.int8)):
            rewrite(path, to=tmp_path / "damaged", **{name: damaged})
            with pytest.raises(ValueError, match=f"Cannot load .*damaged: it is corrupt: .*{name}"):
                mcbn.load(tmp_path / "damaged")
