"""A monitor's entries in a saved file. docs/serving.md describes them."""

import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mcbn_jax._base.types import AnyArray, Params, Shape
from mcbn_jax._checks.settings import as_count
from mcbn_jax.network import LayerStats
from mcbn_jax.shift._metric import LayerMetric, Metric
from mcbn_jax.shift._monitor import (
    KNOT_TAILS,
    BatchTest,
    EntropyTest,
    LayerPool,
    Monitor,
    PooledTest,
    RowTest,
)
from mcbn_jax.storage import _files, _likelihoods
from mcbn_jax.storage._files import JSON, Attachment

_RESAVE = "Copy the file again, or write it anew with `Monitor.save`."
_Arrays = dict[str, np.ndarray]


class Layout(NamedTuple):
    batch_size: int
    layers: tuple[tuple[str, Shape], ...]
    row: tuple[Shape, ...]
    copies: int


def encode(saved: Monitor) -> Attachment:
    layout = Layout(saved._batch_size, saved._layers, saved._row_shapes, saved._copies)
    batches, rows, checksum = saved._batches, saved._rows, saved._checksum
    paths = [path for path, _ in layout.layers]
    if not all(isinstance(path, str) for path in paths):
        raise TypeError(f"save needs strings as the paths of layers, but they are {paths}.")
    by_layer = batches.pools if isinstance(batches, PooledTest) else batches.metric
    header: dict[str, JSON] = {
        **layout._asdict(),
        "pooled": isinstance(batches, PooledTest),
        "row_layers": list(rows.metric),
        "companion_types": [leaf.dtype.name for leaf in rows.fillers],
        "likelihood": None,
    }
    arrays = {
        "checksum": checksum,
        "batches/reference": batches.reference,
        "rows/reference": rows.reference,
        **_by_layer("batches", [by_layer[path] for path in paths]),
        **_by_layer("rows", rows.metric.values()),
        **{f"companions_{i}": _storable(leaf) for i, leaf in enumerate(rows.fillers)},
    }
    if isinstance(batches, BatchTest):
        arrays |= _by_layer("means", [batches.means[path] for path in paths])
    if rows.entropy is not None:
        header["likelihood"], fields = _likelihoods.encode(rows.entropy.likelihood)
        arrays |= fields
        arrays |= _by_layer("entropy", [rows.entropy.stats[path] for path in paths])
        arrays |= {
            "score_knots": rows.entropy.score_knots,
            "entropy_knots": rows.entropy.entropy_knots,
        }
    return Attachment(header, {name: np.asarray(array) for name, array in arrays.items()})


def _by_layer(
    prefix: str, layers: Iterable[LayerMetric | LayerPool | LayerStats]
) -> dict[str, AnyArray]:
    return {
        f"{prefix}/{name}_{i}": array
        for i, layer in enumerate(layers)
        for name, array in layer._asdict().items()
    }


def _storable(leaf: AnyArray) -> np.ndarray:
    """NumPy's files do not know bfloat16 and its relatives."""
    return np.asarray(leaf, None if leaf.dtype.kind in "biuf" else np.float32)


def load(path: str | os.PathLike[str], params: Params, max_bytes: int) -> Monitor:
    entries = _files.read(path, params, max_bytes).monitor
    refusal = f"Cannot load {os.fspath(path)}: it"
    if entries is None:
        raise ValueError(
            f"{refusal} holds no Monitor. Open draws with `mcbn.load`, and a predictor with "
            "`Predictor.load`."
        )
    try:
        return decode(entries)
    except KeyError as error:
        raise ValueError(f"{refusal} is corrupt: {error} is missing. {_RESAVE}") from error
    except (AttributeError, IndexError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{refusal} is corrupt: {str(error).rstrip('.')}. {_RESAVE}") from error


def decode(entries: Attachment) -> Monitor:
    """Checks every shape and value, and lets the caller name the file."""
    header: dict[str, Any] = entries.header
    arrays = entries.arrays
    layout = Layout(
        batch_size=as_count(header["batch_size"], "its batch size", 2),
        layers=tuple((path, _shape(shape)) for path, shape in header["layers"]),
        row=tuple(map(_shape, header["row"])),
        copies=as_count(header["copies"], "its number of copies", maximum=2),
    )
    shapes = dict(layout.layers)
    row_shapes = {path: shapes[path] for path in header["row_layers"]}
    checksum = arrays["checksum"]
    if not row_shapes or checksum.shape or checksum.dtype != np.uint32:
        raise ValueError("its monitor lacks its layers or its checksum")
    if header["pooled"] and row_shapes != shapes:
        raise ValueError("its monitor pools rows in layers that it has no metric for")
    batches = _batch_test(arrays, shapes, header["pooled"])
    rows = RowTest(
        metric=_metric(arrays, "rows", row_shapes),
        reference=_sorted(arrays, "rows/reference"),
        fillers=_companions(arrays, header["companion_types"], layout),
        entropy=_doubt(arrays, header["likelihood"], shapes),
    )
    return jax.device_put(Monitor(batches, rows, checksum, *layout))


def _shape(sizes: Iterable[int]) -> Shape:
    return tuple(as_count(size, "a size in its header", 0) for size in sizes)


def _floats(arrays: _Arrays, name: str, shape: Shape) -> np.ndarray:
    array = arrays[name]
    if array.shape != shape or array.dtype not in (np.float32, np.float64):
        raise ValueError(f"its monitor's {name} has the wrong shape or type")
    if not np.isfinite(array).all():
        raise ValueError(f"its monitor's {name} is not finite")
    return array


def _sorted(arrays: _Arrays, name: str, count: int | None = None) -> np.ndarray:
    array = _floats(arrays, name, (count or max(arrays[name].size, 1),))
    if (np.diff(array) < 0).any():
        raise ValueError(f"its monitor's {name} is not sorted")
    return array


def _batch_test(arrays: _Arrays, shapes: dict[str, Shape], pooled: bool) -> BatchTest | PooledTest:
    reference = _sorted(arrays, "batches/reference")
    if not pooled:
        means = _metric(arrays, "means", shapes, features_per_unit=1)
        return BatchTest(_metric(arrays, "batches", shapes), means, reference)
    pools = {}
    for i, (path, shape) in enumerate(shapes.items()):
        fields = zip(LayerPool._fields, [(2 * math.prod(shape),), (), ()], strict=True)
        pools[path] = LayerPool(*(_floats(arrays, f"batches/{name}_{i}", s) for name, s in fields))
        _check_positive(path, pools[path].spread)
    return PooledTest(pools, reference)


def _check_positive(path: str, *divisors: AnyArray) -> None:
    if any((divisor <= 0).any() for divisor in divisors):
        raise ValueError(f"its monitor has a variance for layer {path!r} that is not positive")


def _metric(
    arrays: _Arrays, prefix: str, shapes: dict[str, Shape], features_per_unit: int = 2
) -> Metric:
    metric = {}
    for i, (path, shape) in enumerate(shapes.items()):
        count, rank = features_per_unit * math.prod(shape), arrays[f"{prefix}/variances_{i}"].size
        wanted = [(count,), (count,), (count, rank), (rank,), (), (), ()]
        fields = zip(LayerMetric._fields, wanted, strict=True)
        layer = LayerMetric(*(_floats(arrays, f"{prefix}/{name}_{i}", s) for name, s in fields))
        _check_positive(path, layer.scale, layer.variances, layer.residual, layer.spread)
        metric[path] = layer
    return metric


def _companions(arrays: _Arrays, types: list[str], layout: Layout) -> list[AnyArray]:
    leaves = [arrays[f"companions_{i}"].astype(jnp.dtype(name)) for i, name in enumerate(types)]
    if leaves and [leaf.shape for leaf in leaves] != [(len(leaves[0]), *s) for s in layout.row]:
        raise ValueError("its monitor's made-up rows have the wrong shape")
    if not all(np.isfinite(leaf).all() for leaf in leaves):
        raise ValueError("its monitor's made-up rows are not finite")
    return list(leaves)


def _doubt(arrays: _Arrays, layout: JSON, shapes: dict[str, Shape]) -> EntropyTest | None:
    likelihood = _likelihoods.decode(_likelihoods.Encoded(layout, arrays))
    if likelihood is None:
        return None
    stats = {}
    for i, (path, shape) in enumerate(shapes.items()):
        parts = [_floats(arrays, f"entropy/{name}_{i}", (1, *shape)) for name in LayerStats._fields]
        stats[path] = LayerStats(*map(jnp.asarray, parts))
    score_knots = _sorted(arrays, "score_knots", len(KNOT_TAILS))
    entropy_knots = _sorted(arrays, "entropy_knots", len(KNOT_TAILS))
    return EntropyTest(likelihood, stats, score_knots, entropy_knots)
