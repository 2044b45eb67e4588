"""A predictor's file: its fields without the network, and a test that tells that network."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.settings import as_positive, check_level
from mcbn_jax._data.rows import as_uncopied_rows
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.metrics import ScoreComparison
from mcbn_jax.network import Network
from mcbn_jax.predictor._probe import NetworkTest
from mcbn_jax.predictor._report import Contest, Findings, FitReport
from mcbn_jax.predictor._units import Units, as_units
from mcbn_jax.shift._monitor import check_weights, has_its_weights
from mcbn_jax.storage import _draws, _format
from mcbn_jax.storage._archive import BadFileError
from mcbn_jax.storage._codec import build, describe, stored

if TYPE_CHECKING:
    from mcbn_jax.predictor._predictor import Predictor

stored("units")(Units)
stored("report")(FitReport)
stored("findings")(Findings)
stored("contest")(Contest)
stored("score_comparison")(ScoreComparison)


def save(path: str | os.PathLike[str], predictor: "Predictor[Any]") -> None:
    _draws.check_concrete(predictor)
    net, params, probe = predictor.net, predictor.params, predictor._probe
    if predictor.monitor is not None:
        check_weights(has_its_weights(predictor.monitor, params))
    stats = _draws.for_saving(predictor.stats, predictor.likelihood)
    predictor = _checked(replace(predictor, stats=stats))
    test = NetworkTest.of(net, params, predictor.stats, probe)
    rows = jax.tree.leaves(probe) if test.needs_example else probe
    record = describe(replace(predictor, _probe=rows), "predictor")
    build(record, net=net, params=params)  # What would not load is not saved.
    record.fields["network_test"] = describe(test, "predictor")
    _format.write(path, record, params)


def load(
    path: str | os.PathLike[str],
    net: Network,
    params: Params,
    example: Inputs,
    tolerance: float | None,
    max_bytes: int,
) -> "Predictor[Any]":
    check_network(net)
    if tolerance is not None:
        tolerance = float(as_positive(tolerance, "tolerance", zero=True, infinite=True))
    if example is not None:
        example, _ = as_uncopied_rows(example, "example")
    with _format.reading(path, "predictor", params, max_bytes) as record:
        test: NetworkTest = build(record.fields.pop("network_test"))
        predictor = _checked(build(record, net=net, params=params))
        probe = _nested_like(example, predictor._probe, test.needs_example)
        test.check(net, params, predictor.stats, probe, tolerance)
    return replace(predictor, _probe=probe)


def _checked(predictor: "Predictor[Any]") -> "Predictor[Any]":
    """The predictor with its fields checked against each other and in JAX's types."""
    report, units = predictor.report, predictor.units
    repr(report)  # This fails on scores of the wrong shape or type.
    if isinstance(predictor.likelihood, Classification) != (units is None):
        raise ValueError("its units do not match its likelihood")
    count = 1 if units is None else np.size(report.comparison["nll"].value)
    threshold = as_positive(predictor.threshold, "threshold", zero=True, infinite=True)
    if {threshold.shape, report.coverage.shape} != {(count,) if count > 1 else ()}:
        raise ValueError("its threshold or its coverage has the wrong shape")
    if len(predictor.columns) != len(jax.tree.leaves(predictor._probe)):
        raise ValueError("its columns do not match its inputs")
    check_level(predictor.level)
    return replace(
        predictor,
        stats=_draws.after_loading(predictor.stats),
        threshold=threshold,
        level=as_positive(predictor.level, "level"),
        units=None if units is None else as_units(*units, count).for_jax(),
    )


def _nested_like(example: Inputs, probe: Inputs, needs_example: bool) -> Inputs:
    """The made-up rows in the containers of `example`, if there is one."""
    if example is None and needs_example:
        raise BadFileError(
            "its inputs are in a pytree class of your own, which a file cannot describe. Pass any "
            "such inputs as `example=`."
        )
    rows = jax.tree.leaves(probe)
    leaves, structure = jax.tree.flatten(probe if example is None else example)
    if len(leaves) != len(rows):
        raise BadFileError(
            f"its inputs hold {len(rows)} arrays, but example holds {len(leaves)}. Pass "
            "inputs in the form that the predictor was fitted with."
        )
    return as_uncopied_rows(jax.tree.unflatten(structure, rows), "its probe")[0]
