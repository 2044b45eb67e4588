"""A predictor's file: its fields without the network, and a test that tells that network."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.settings import as_positive, check_level
from mcbn_jax._data.rows import as_uncopied_rows
from mcbn_jax._math.moments import average
from mcbn_jax.conformal._thresholds import RUNGS
from mcbn_jax.kernel import sample_outputs
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.metrics import ScoreComparison
from mcbn_jax.neighbors._space import Looking, with_features
from mcbn_jax.network import Network, Stats
from mcbn_jax.predictor._report import ByClass, Contest, Findings, FitReport, Note
from mcbn_jax.predictor._units import Units, as_units
from mcbn_jax.shift._monitor import check_weights, has_its_weights
from mcbn_jax.storage import _draws, _format
from mcbn_jax.storage._archive import BadFileError
from mcbn_jax.storage._codec import build, describe, stored

if TYPE_CHECKING:
    from mcbn_jax.predictor._predictor import Predictor

_DRAWS = 2
_MAX_VALUES = 4096  # Of each array of outputs.
_STRIDE = 2654435761  # A prime, so that its multiples spread over an array of any shape.
# As shares of the largest output. They allow for the rounding of other hardware.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 3e-2

_sample_outputs = jax.jit(sample_outputs, static_argnums=0)


@stored("network_test")
class NetworkTest(NamedTuple):
    """What a network gave for the probe, and how nearly another must agree.

    Attributes:
        shapes: The shape of each array of outputs, for one row.
        values: Some of each array's values.
        tolerance: The largest difference allowed, as a share of the largest output.
        needs_example: Whether the probe is in containers that a file cannot describe.
    """

    shapes: list[list[int]]
    values: list[Float[np.ndarray, " _"]]
    tolerance: float
    needs_example: bool

    @classmethod
    def of(cls, net: Network, params: Params, stats: Stats, probe: Inputs) -> Self:
        shapes, values = _respond(net, params, stats, probe)
        if not any(np.isfinite(each).any() for each in values):
            warn(
                "The network gives no finite output for the made-up rows in the file, so "
                "`Predictor.load` will check its weights, but hardly what it computes."
            )
        tolerance = _default_tolerance(net, params, stats, probe)
        return cls(shapes, values, tolerance, not _is_plainly_nested(probe))

    def check(
        self, net: Network, params: Params, stats: Stats, probe: Inputs, tolerance: float | None
    ) -> None:
        """Refuses a network that computes something else. `tolerance` overrules the stored one."""
        if tolerance is None:
            tolerance = float(as_positive(self.tolerance, "tolerance"))
        cause = "it was saved for a network that computes something else"
        remedy = "Pass the network that it was fitted with, or fit again with this one."
        try:
            shapes, values = _respond(net, params, stats, probe)
        except Exception as error:  # A model may raise anything.
            raise BadFileError(
                f"{cause}: this one cannot run on its draws and inputs ({error}). {remedy}"
            ) from error
        if shapes != self.shapes:
            raise BadFileError(
                f"{cause}: a row's outputs have the shapes {shapes}, and had {self.shapes}. "
                f"{remedy}"
            )
        if list(map(len, values)) != list(map(len, self.values)):
            raise ValueError("its outputs do not match its inputs")
        gap = max(map(_gap, values, self.values))
        if gap > tolerance:
            raise BadFileError(
                f"{cause}: on made-up rows the outputs differ by {gap:.2g} of their size, and "
                f"{tolerance:.2g} is allowed. Look for another activation or epsilon. "
                f"{remedy} If only the hardware or the precision differs, raise `tolerance=`."
            )


def _is_plainly_nested(tree: Inputs) -> bool:
    if type(tree) in (tuple, list):
        return all(map(_is_plainly_nested, tree))
    if type(tree) is dict:
        return all(isinstance(key, str) and _is_plainly_nested(tree[key]) for key in tree)
    return tree is None or isinstance(tree, np.ndarray | jax.Array)


def _first_draws(stats: Stats) -> Stats:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[:_DRAWS], stats)


def _respond(
    net: Network, params: Params, stats: Stats, rows: Inputs
) -> tuple[list[list[int]], list[np.ndarray]]:
    """The `shapes` and the `values` of a `NetworkTest`."""
    with jax.default_matmul_precision("highest"):
        outputs = jax.tree.leaves(_sample_outputs(net, params, _first_draws(stats), rows))
    return [list(leaf.shape[2:]) for leaf in outputs], list(map(_some_values, outputs))


def _some_values(outputs: jax.Array) -> Float[np.ndarray, " n"]:
    flat = np.asarray(outputs).reshape(-1)
    if len(flat) > _MAX_VALUES:
        flat = flat[np.arange(_MAX_VALUES, dtype=np.int64) * _STRIDE % len(flat)]
    return flat.astype(np.float64)


def _default_tolerance(net: Network, params: Params, stats: Stats, rows: Inputs) -> float:
    """Loose if any step is in half precision, whatever the types of weights and outputs."""
    with jax.default_matmul_precision("highest"):
        program = _sample_outputs.lower(net, params, _first_draws(stats), rows).as_text()
    return _HALF_PRECISION_TOLERANCE if "f16>" in program else _TOLERANCE


def _gap(found: np.ndarray, saved: np.ndarray) -> float:
    """The largest difference, as a share of the largest output."""
    is_finite = np.isfinite(saved)
    others_agree = np.array_equal(found[~is_finite], saved[~is_finite], equal_nan=True)
    if not others_agree or not np.isfinite(found[is_finite]).all():
        return np.inf
    found, saved = found[is_finite], saved[is_finite]
    size = max(np.abs(saved).max(initial=0), np.abs(found).max(initial=0))
    return float(np.abs(found - saved).max() / size) if size else 0.0


stored("units")(Units)
stored("report")(FitReport)
stored("findings")(Findings)
stored("by_class")(ByClass)
stored("contest")(Contest)
stored("score_comparison")(ScoreComparison)


def save(path: str | os.PathLike[str], predictor: "Predictor[Any]") -> None:
    _draws.check_concrete(predictor)
    net, params, probe = predictor.net, predictor.params, predictor._probe
    if predictor.monitor is not None:
        check_weights(has_its_weights(predictor.monitor, params))
    if predictor.memory is not None:
        predictor.memory._belongs_to(predictor._model[1], predictor.stats)
    stats = _draws.for_saving(predictor.stats, predictor.likelihood)
    predictor = _checked(replace(predictor, stats=stats))
    test = NetworkTest.of(*_relied_on(predictor), predictor.stats, probe)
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
        test.check(*_relied_on(predictor), predictor.stats, probe, tolerance)
    return replace(predictor, _probe=probe)


def _relied_on(predictor: "Predictor[Any]") -> tuple[Network, Params]:
    """All that it asks of the network: the outputs, and for a memory the features too."""
    net, params = predictor._model
    if predictor.memory is None:
        return net, params
    if net.row_stats is None:
        raise BadFileError("it has neighbors, which need a network with `row_stats=`. Pass that.")
    looking = Looking(params, average(predictor.stats), Partial(jnp.asarray))
    return with_features(net, is_one_pass=False), looking


def _checked(predictor: "Predictor[Any]") -> "Predictor[Any]":
    """The predictor with its fields checked against each other and in JAX's types."""
    report, units = predictor.report, predictor.units
    repr(report)  # This fails on scores of the wrong shape or type.
    if isinstance(predictor.likelihood, Classification) != (units is None):
        raise ValueError("its units do not match its likelihood")
    count = 1 if units is None else np.size(report.comparison["nll"].value)
    threshold = as_positive(predictor.threshold, "threshold", zero=True, infinite=True)
    by_output = (count,) if count > 1 else ()
    of_fit = () if Note.JOINT in report._notes else by_output
    by_class, ladder = report.class_coverage, predictor._ladder
    allowed = {(), by_output, by_output if by_class is None else by_class.shape}
    if ladder is not None and (len(ladder) != RUNGS - 1 or not (np.asarray(ladder) >= 0).all()):
        raise ValueError("its thresholds for other levels are out of range")
    shapes = {threshold.shape, by_output if ladder is None else ladder.shape[1:]}
    if not shapes <= allowed or report.coverage.shape != of_fit:
        raise ValueError("its threshold or its coverage has the wrong shape")
    if len(predictor.columns) != len(jax.tree.leaves(predictor._probe)):
        raise ValueError("its columns do not match its inputs")
    check_level(predictor.level)
    baseline = predictor._baseline
    if baseline is not None:
        baseline = baseline._replace(draws=_draws.after_loading(baseline.draws))
    return replace(
        predictor,
        stats=_draws.after_loading(predictor.stats),
        threshold=threshold,
        level=as_positive(predictor.level, "level"),
        units=None if units is None else as_units(*units, count).for_jax(),
        _baseline=baseline,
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
