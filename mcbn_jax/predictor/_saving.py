"""A predictor's entries in a saved file. docs/predictor.md describes them."""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mcbn_jax._base.types import AnyArray, Inputs, Params
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.settings import as_positive, check_level
from mcbn_jax._data.frames import Columns, Names
from mcbn_jax._data.rows import as_unread_rows
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.metrics import ScoreComparison
from mcbn_jax.network import Network, Stats
from mcbn_jax.predictor import _probe
from mcbn_jax.predictor._candidates import Kind
from mcbn_jax.predictor._probe import Response
from mcbn_jax.predictor._report import Contest, Findings, FitReport
from mcbn_jax.predictor._units import Units, as_units
from mcbn_jax.shift import Monitor
from mcbn_jax.storage import _files
from mcbn_jax.storage._files import JSON, Attachment, Contents

_RESAVE = "Copy the file again, or write it anew with `Predictor.save`."


class Saved(NamedTuple):
    """The fields of a `Predictor`, but for the network and its weights."""

    stats: Stats
    likelihood: Likelihood[Any]
    threshold: AnyArray
    level: AnyArray
    units: Units | None
    report: FitReport
    probe: Inputs
    columns: Columns
    monitor: Monitor | None


class _Expected(NamedTuple):
    """What the network must give for the probe, and how nearly."""

    response: Response
    tolerance: float


class _RefusalError(Exception):
    """The cause and the remedy, to which `load` adds the file's name."""


def save(path: str | os.PathLike[str], net: Network, params: Params, saved: Saved) -> None:
    response = _probe.respond(net, params, saved.stats, saved.probe)
    if not any(np.isfinite(values).any() for values in response.values):
        warn(
            "The network gives no finite output for the made-up rows in the file, so "
            "`Predictor.load` will check its weights, but hardly what it computes."
        )
    rows = jax.tree.leaves(saved.probe)
    header: dict[str, JSON] = {
        "columns": saved.columns,
        "outputs": saved.report.outputs,
        "inputs": _layout(saved.probe),
        "input_types": [leaf.dtype.name for leaf in rows],
        "output_shapes": response.shapes,
        "tolerance": _probe.default_tolerance(net, params, saved.stats, saved.probe),
    }
    arrays = {
        "threshold": saved.threshold,
        "level": saved.level,
        **({} if saved.units is None else saved.units._asdict()),
        **{f"report/{name}": value for name, value in saved.report._findings._asdict().items()},
        **_contest_arrays("comparison", saved.report._of_choice),
        **_contest_arrays("rejected", saved.report._of_rejected),
        **{f"input_{i}": _storable(leaf) for i, leaf in enumerate(rows)},
        **{f"output_{i}": values for i, values in enumerate(response.values)},
    }
    attachment = Attachment(header, {name: np.asarray(array) for name, array in arrays.items()})
    monitor = None if saved.monitor is None else saved.monitor._contents(params).monitor
    _files.write(path, Contents(saved.stats, saved.likelihood, attachment, monitor), params)


def _storable(leaf: AnyArray) -> np.ndarray:
    """NumPy's files do not know bfloat16 and its relatives."""
    return np.asarray(leaf, None if leaf.dtype.kind in "biuf" else np.float32)


def _contest_arrays(prefix: str, contest: Contest | None) -> dict[str, np.ndarray]:
    scores = {} if contest is None else {**contest.scores, "overall": contest.overall}
    return {f"{prefix}/{name}": np.array(score, np.float64) for name, score in scores.items()}


def _layout(tree: Inputs) -> JSON:
    """The inputs' containers, with "array" for each leaf and "custom" for any other class."""
    if type(tree) in (tuple, list):
        return {type(tree).__name__: [_layout(child) for child in tree]}
    if type(tree) is dict and all(isinstance(key, str) for key in tree):
        return {"dict": {key: _layout(child) for key, child in tree.items()}}
    if tree is None:
        return None
    return "array" if isinstance(tree, np.ndarray | jax.Array) else "custom"


def load(
    path: str | os.PathLike[str],
    net: Network,
    params: Params,
    example: Inputs,
    tolerance: float | None,
    max_bytes: int,
) -> Saved:
    check_network(net)
    if tolerance is not None:
        tolerance = float(as_positive(tolerance, "tolerance", zero=True, infinite=True))
    if example is not None:
        example, _ = as_unread_rows(example, "example")
    contents = _files.read(path, params, max_bytes)
    try:
        saved, expected = _decoded(contents, example)
        if tolerance is not None:
            expected = expected._replace(tolerance=tolerance)
        _check_network(net, params, saved, expected)
    except _RefusalError as error:
        raise ValueError(f"Cannot load {os.fspath(path)}: {error}") from error.__cause__
    return saved


def _decoded(contents: Contents, example: Inputs) -> tuple[Saved, _Expected]:
    if contents.predictor is None and contents.monitor is not None:
        raise _RefusalError(
            "it holds a Monitor, and no Predictor. Open it with `shift.Monitor.load(path)`."
        )
    if contents.predictor is None:
        raise _RefusalError("it holds draws, and no Predictor. Open it with `mcbn.load(path)`.")
    try:
        saved = _saved(contents, contents.predictor, example)
        return saved, _expected(contents.predictor)
    except KeyError as error:
        raise _RefusalError(f"it is corrupt: {error} is missing or unknown. {_RESAVE}") from error
    except (AttributeError, IndexError, RecursionError, TypeError, ValueError) as error:
        raise _RefusalError(f"it is corrupt: {str(error).rstrip('.')}. {_RESAVE}") from error


def _saved(contents: Contents, attachment: Attachment, example: Inputs) -> Saved:
    header: dict[str, Any] = attachment.header
    arrays = attachment.arrays
    if not isinstance(contents.likelihood, Likelihood):
        raise ValueError("it holds no likelihood")
    is_classifier = isinstance(contents.likelihood, Classification)
    report = _report(arrays, _names(header["outputs"]), is_classifier)
    count = 1 if is_classifier else np.size(report.comparison["nll"].value)
    units = None if is_classifier else as_units(arrays["scale"], arrays["offset"], count).for_jax()
    threshold = as_positive(arrays["threshold"], "threshold", zero=True, infinite=True)
    level = as_positive(arrays["level"], "level")
    check_level(level)
    if level.ndim or {threshold.shape, report.coverage.shape} != {(count,) if count > 1 else ()}:
        raise ValueError("its level, its threshold or its coverage has the wrong shape")
    rows = [arrays[f"input_{i}"].astype(jnp.dtype(t)) for i, t in enumerate(header["input_types"])]
    columns = tuple(map(_names, header["columns"]))
    if len(columns) != len(rows):
        raise ValueError("its columns do not match its inputs")
    probe, _ = as_unread_rows(_inputs(header["inputs"], rows, example), "its probe")
    monitor = None if contents.monitor is None else Monitor._from_entries(contents.monitor)
    return Saved(
        contents.stats,
        contents.likelihood,
        threshold,
        level,
        units,
        report,
        probe,
        columns,
        monitor,
    )


def _names(listed: object) -> Names | None:
    if listed is None:
        return None
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise ValueError("its names are not lists of strings")
    return tuple(listed)


def _report(arrays: dict[str, np.ndarray], outputs: Names | None, is_classifier: bool) -> FitReport:
    names = ("nll", "brier", "accuracy") if is_classifier else ("nll", "crps", "rmse")

    def contest(prefix: str) -> Contest:
        scores = {name: ScoreComparison(*arrays[f"{prefix}/{name}"]) for name in names}
        return Contest(scores, ScoreComparison(*arrays[f"{prefix}/overall"]))

    findings = Findings(*(arrays[f"report/{name}"] for name in Findings._fields))
    findings.check()
    rejected = contest("rejected") if findings.chosen == Kind.STANDARD else None
    report = FitReport(contest("comparison"), rejected, findings, outputs)
    repr(report)  # This fails on scores of the wrong shape or type.
    return report


def _inputs(layout: JSON, rows: list[np.ndarray], example: Inputs) -> Inputs:
    leaves, structure = jax.tree.flatten(_skeleton(layout) if example is None else example)
    if example is not None and len(leaves) != len(rows):
        raise _RefusalError(
            f"its inputs hold {len(rows)} arrays, but example holds {len(leaves)}. Pass "
            "inputs in the form that the predictor was fitted with."
        )
    return jax.tree.unflatten(structure, rows)


def _skeleton(layout: Any) -> Inputs:
    """The reverse of `_layout`, with 0 for each leaf."""
    if layout == "custom":
        raise _RefusalError(
            "its inputs are in a pytree class of your own, which a file cannot describe. Pass any "
            "such inputs as `example=`."
        )
    if layout in (None, "array"):
        return None if layout is None else 0
    ((kind, children),) = layout.items()
    if kind == "dict":
        return {key: _skeleton(child) for key, child in children.items()}
    return {"tuple": tuple, "list": list}[kind](map(_skeleton, children))


def _expected(attachment: Attachment) -> _Expected:
    header: dict[str, Any] = attachment.header
    shapes = header["output_shapes"]
    values = [attachment.arrays[f"output_{i}"].astype(np.float64) for i in range(len(shapes))]
    tolerance = float(as_positive(header["tolerance"], "tolerance"))
    return _Expected(Response(shapes, values), tolerance)


def _check_network(net: Network, params: Params, saved: Saved, expected: _Expected) -> None:
    cause = "it was saved for a network that computes something else"
    remedy = "Pass the network that it was fitted with, or fit again with this one."
    try:
        found = _probe.respond(net, params, saved.stats, saved.probe)
    except Exception as error:  # A model may raise anything.
        raise _RefusalError(
            f"{cause}: this one cannot run on its draws and inputs ({error}). {remedy}"
        ) from error
    if found.shapes != expected.response.shapes:
        raise _RefusalError(
            f"{cause}: a row's outputs have the shapes {found.shapes}, and had "
            f"{expected.response.shapes}. {remedy}"
        )
    if [each.shape for each in found.values] != [each.shape for each in expected.response.values]:
        raise _RefusalError(f"it is corrupt: its outputs do not match its inputs. {_RESAVE}")
    gap = _probe.gap(found, expected.response)
    if gap > expected.tolerance:
        raise _RefusalError(
            f"{cause}: on made-up rows the outputs differ by {gap:.2g} of their size, and "
            f"{expected.tolerance:.2g} is allowed. Look for another activation or epsilon. "
            f"{remedy} If only the hardware or the precision differs, raise `tolerance=`."
        )
