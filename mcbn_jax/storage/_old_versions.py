"""Versions 1 and 2 of the format, whose entries have fixed names. It knows records, and no classes.

Both are read into the records of version 3, which are then built and checked like any others.
Version 1 is still written where it suffices, since every release opens it.
"""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from mcbn_jax.storage._archive import Arrays
from mcbn_jax.storage._codec import Plain, Record

_Header = dict[str, Any]

_IN_VERSION_1 = {
    "Gaussian": "tau variance_scale",
    "Heteroscedastic": "variance_scale noise_scale",
    "Categorical": "temperature from_logits",
    "Bernoulli": "temperature from_logits",
}
_FIELDS = _IN_VERSION_1 | {
    "Conditioned": "is_conditioned unit plain_scales basis precisions weights knots noise_weights "
    "noise_limits scales novelty_precisions novelty_limits novelty_scale novelty_edge "
    "draw_checksums heteroscedastic",
    "layer_stats": "mean var",
    "layer_metric": "center scale basis variances residual location spread",
    "layer_pool": "center location spread",
    "units": "scale offset",
    "findings": "chosen challenger num_passes num_drawn tuning_nll challenger_nll num_rows "
    "rows_needed level coverage notes",
}
_FLAGS = ("from_logits", "heteroscedastic")


def fits_version_1(record: Record) -> bool:
    """Whether it is draws, alone or with a likelihood of version 1 whose later fields are None."""
    likelihood = record.fields.get("likelihood")
    if not isinstance(likelihood, Record):
        return record.name == "draws" and likelihood is None
    used = [key for key, value in likelihood.fields.items() if value is not None]
    return record.name == "draws" and " ".join(used) == _IN_VERSION_1.get(likelihood.name)


def as_version_1(draws: Record) -> tuple[_Header, Arrays]:
    stats, likelihood = draws.fields["stats"], draws.fields["likelihood"]
    arrays: Arrays = {}
    for i, layer in enumerate(stats.values()):
        arrays |= {f"{key}_{i}": value for key, value in layer.fields.items()}
    if likelihood is not None:
        arrays |= {key: likelihood.fields[key] for key in _FIELDS[likelihood.name].split()}
    return {"layers": list(stats), "likelihood": likelihood and likelihood.name}, arrays


def migrated(header: _Header, arrays: Arrays) -> Record:
    """The contents of a file of version 1 or 2."""
    stats = _by_layer("layer_stats", header["layers"], arrays, "")
    if len(stats) != sum(bool(re.fullmatch(r"mean_\d+", entry)) for entry in arrays):
        raise ValueError("its list of layers does not match its arrays")
    draws = {"stats": stats, "likelihood": _likelihoods(header["likelihood"], arrays)}
    monitor = None
    if "monitor" in header or _under("monitor/", arrays):
        monitor = _monitor(header["monitor"], _under("monitor/", arrays))
    if "predictor" in header or _under("predictor/", arrays):
        own = _predictor(header["predictor"], _under("predictor/", arrays))
        return Record("predictor", {**draws, **own, "monitor": monitor})
    if monitor and stats:
        raise ValueError("it holds draws and a monitor, but no predictor")
    return monitor or Record("draws", draws)


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def _record(name: str, arrays: Arrays, prefix: str = "", suffix: str = "") -> Record:
    found = {key: arrays[prefix + key + suffix] for key in _FIELDS[name].split()}
    return Record(name, found | {key: found[key].item() for key in _FLAGS if key in found})


def _by_layer(name: str, paths: Iterable[str], arrays: Arrays, prefix: str) -> dict[str, Record]:
    return {path: _record(name, arrays, prefix, f"_{i}") for i, path in enumerate(paths)}


def _tuples(value: Any) -> Plain:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _typed(arrays: Arrays, prefix: str, dtypes: list[str]) -> list[np.ndarray]:
    return [arrays[f"{prefix}_{i}"].astype(dtype) for i, dtype in enumerate(dtypes)]


def _nested(layout: Any, leaf: Callable[[str], Plain]) -> Plain:
    """The containers that a header describes, with `leaf(name)` for each name in them."""
    match layout:
        case None:
            return None
        case str():
            return leaf(layout)
        case {"dict": dict(children)}:
            return {key: _nested(child, leaf) for key, child in children.items()}
        case {"tuple": list(children)}:
            return tuple(_nested(child, leaf) for child in children)
        case {"list": list(children)}:
            return [_nested(child, leaf) for child in children]
    raise ValueError("its header describes no likelihood or inputs")


def _likelihoods(layout: Any, arrays: Arrays) -> Plain:
    if isinstance(layout, str):
        return _record(layout, arrays)
    numbers = itertools.count()
    return _nested(layout, lambda name: _record(name, arrays, f"likelihood_{next(numbers)}/"))


def _monitor(header: _Header, arrays: Arrays) -> Record:
    paths = [path for path, _ in header["layers"]]
    batches: dict[str, Plain] = {"reference": arrays["batches/reference"]}
    if header["pooled"] not in (True, False):
        raise ValueError("its header does not say how batches are scored")
    if header["pooled"]:
        batches["pools"] = _by_layer("layer_pool", paths, arrays, "batches/")
    else:
        batches["metric"] = _by_layer("layer_metric", paths, arrays, "batches/")
        batches["means"] = _by_layer("layer_metric", paths, arrays, "means/")
    rows = {
        "metric": _by_layer("layer_metric", header["row_layers"], arrays, "rows/"),
        "reference": arrays["rows/reference"],
        "fillers": _typed(arrays, "companions", header["companion_types"]),
        "entropy": None if header["likelihood"] is None else _entropy_test(header, arrays, paths),
    }
    fields = {
        "batches": Record("pooled_test" if header["pooled"] else "batch_test", batches),
        "rows": Record("row_test", rows),
        "checksum": arrays["checksum"],
        "batch_size": header["batch_size"],
        "layers": _tuples(header["layers"]),
        "row_shapes": _tuples(header["row"]),
        "copies": header["copies"],
    }
    return Record("monitor", fields)


def _entropy_test(header: _Header, arrays: Arrays, paths: list[str]) -> Record:
    fields = {
        "likelihood": _likelihoods(header["likelihood"], arrays),
        "stats": _by_layer("layer_stats", paths, arrays, "entropy/"),
        "score_knots": arrays["score_knots"],
        "entropy_knots": arrays["entropy_knots"],
    }
    return Record("entropy_test", fields)


def _predictor(header: _Header, arrays: Arrays) -> dict[str, Plain]:
    is_regression = "scale" in arrays
    scores = ("nll", "crps", "rmse") if is_regression else ("nll", "brier", "accuracy")
    findings = _record("findings", arrays, "report/")
    is_standard_pass = findings.fields["chosen"].item() == 0
    report = {
        "of_choice": _contest(arrays, "comparison", scores),
        "of_rejected": _contest(arrays, "rejected", scores) if is_standard_pass else None,
        "findings": findings,
        "outputs": _tuples(header["outputs"]),
    }
    nesting = _nested(header["inputs"], str)
    needs_example = "custom" in jax.tree.leaves(nesting)
    rows = _typed(arrays, "input", header["input_types"])
    network_test = {
        "shapes": header["output_shapes"],
        "values": [arrays[f"output_{i}"] for i in range(len(header["output_shapes"]))],
        "tolerance": header["tolerance"],
        "needs_example": needs_example,
    }
    return {
        "threshold": arrays["threshold"],
        "level": arrays["level"],
        "units": _record("units", arrays) if is_regression else None,
        "report": Record("report", report),
        "probe": rows if needs_example else jax.tree.unflatten(jax.tree.structure(nesting), rows),
        "columns": _tuples(header["columns"]),
        "network_test": Record("network_test", network_test),
    }


def _contest(arrays: Arrays, prefix: str, names: tuple[str, ...]) -> Record:
    def score(name: str) -> Record:
        keys = ("value", "other", "difference", "low", "high")
        return Record("score_comparison", dict(zip(keys, arrays[f"{prefix}/{name}"], strict=True)))

    scores = {name: score(name) for name in names}
    return Record("contest", {"scores": scores, "overall": score("overall")})
