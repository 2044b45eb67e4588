"""A predictor as an ONNX file: its own program for one row, mapped over any number by jax2onnx."""

import json
import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax._base.pytrees import is_concrete, length
from mcbn_jax._base.types import AnyArray, Inputs
from mcbn_jax._checks.errors import require
from mcbn_jax._data.chunks import resized
from mcbn_jax._data.rows import as_rows
from mcbn_jax._engine.devices import as_options
from mcbn_jax._engine.portable import portable
from mcbn_jax.predictions import RegressionPrediction
from mcbn_jax.sampling._batch_stats import are_finite
from mcbn_jax.storage._archive import replacing

if TYPE_CHECKING:
    from mcbn_jax.predictor._predictor import Predictor

_OF_VALUES = ("mean", "std", "var", "epistemic_var", "aleatoric_var")
_OF_LABELS = ("probs", "log_probs", "labels", "entropy", "mutual_information")
_CHECKED_ROWS = (1, 3)
_TOLERANCE = 0.02  # Of the largest value. It is to catch a wrong conversion, and not rounding.
_OTHERWISE = "Change that step of the model, or serve it by `jax.export`, as the manual shows."


def write(predictor: "Predictor[Any]", path: str | os.PathLike[str], example: Inputs) -> None:
    if not is_concrete(predictor, example):
        raise TypeError("to_onnx writes concrete arrays. Call it outside jit.")
    if not length(example):
        raise ValueError("example has no rows. Pass one or more, such as x_val[:8].")
    jax2onnx, runtime = require("jax2onnx", "onnx"), require("onnxruntime", "onnx")
    rows = jax.device_get(as_rows(resized(example, max(_CHECKED_ROWS)), "example")[0])
    predictor.predict(rows)  # It refuses what the model does not take, in the usual words.
    leaves, structure = jax.tree.flatten(rows)
    predictor = _widened(predictor)
    names = list(_outputs(predictor, rows))

    def of_one_row(*row: Array) -> list[Array]:
        x = jax.tree.unflatten(structure, [leaf[None] for leaf in row])
        return [output[0] for output in _outputs(predictor, x).values()]

    function = jax.vmap(portable(of_one_row, *(leaf[0] for leaf in leaves)))
    with _refusing_by_name(), _quiet("onnx_ir"):
        model = jax2onnx.to_onnx(
            function,
            [jax.ShapeDtypeStruct(("rows", *leaf.shape[1:]), leaf.dtype) for leaf in leaves],
            model_name="mcbn_predictor",
            input_names=_input_names(rows),
            output_names=names,
        )
        for key, value in _facts(predictor).items():
            model.metadata_props.add(key=key, value=json.dumps(value))
        content = model.SerializeToString()
        settings = runtime.SessionOptions()
        settings.log_severity_level = 4
        session = runtime.InferenceSession(content, settings, providers=["CPUExecutionProvider"])
        for count in _CHECKED_ROWS:
            x = jax.device_get(resized(rows, count))
            found = session.run(names, dict(zip(_input_names(x), jax.tree.leaves(x), strict=True)))
            _check_agreement(dict(zip(names, found, strict=True)), predictor.predict(x))
    with replacing(os.fspath(path)) as file:
        file.write(content)


def _widened(predictor: "Predictor[Any]") -> "Predictor[Any]":
    """With its kept rows in float32, since jax2onnx cannot loop over float16."""

    def widen(leaf: AnyArray) -> AnyArray:
        return leaf.astype(np.float32) if leaf.dtype == np.float16 else leaf

    return replace(predictor, memory=jax.tree.map(widen, predictor.memory))


def _outputs(predictor: "Predictor[Any]", x: Inputs) -> dict[str, Array]:
    """All draws are in one tile, so the graph has no loop over them."""
    options = as_options(None, 2**62, (length(predictor.stats), 1))
    prediction, covering = predictor._answer(x, options).trimmed()
    if isinstance(prediction, RegressionPrediction):
        names, covered = _OF_VALUES, dict(zip(("low", "high"), covering, strict=True))
    else:
        names, covered = _OF_LABELS, {"label_sets": covering}
    outputs = {name: getattr(prediction, name) for name in names} | covered
    return {name: _unless_spoiled(output, x) for name, output in outputs.items()}


def _unless_spoiled(output: Array, x: Inputs) -> Array:
    """What JAX gives a row with a NaN. ONNX's maximum would drop the NaN, and answer."""
    blank = {"b": True, "i": -1}.get(output.dtype.kind, np.nan)
    return jnp.where(jnp.expand_dims(are_finite(x), range(1, output.ndim)), output, blank)


def _input_names(x: Inputs) -> list[str]:
    """`x` for one array, a dict's keys, and `x_0`, `x_1`, ... for a tuple."""
    keys = (path for path, _ in jax.tree.leaves_with_path(x))
    paths = (jax.tree_util.keystr(path, simple=True, separator="_") for path in keys)
    return [path if isinstance(x, dict) else f"x_{path}".rstrip("_") for path in paths]


def _facts(predictor: "Predictor[Any]") -> dict[str, object]:
    return {
        "choice": predictor.report.choice,
        "level": predictor._level_as_given,
        "columns": predictor.columns,
        "outputs": predictor.report.outputs,
        "is_stale": predictor.is_stale,
    }


def _check_agreement(found: dict[str, np.ndarray], wanted: object) -> None:
    for name in found.keys() & {"mean", "std", "probs"}:
        values = np.asarray(getattr(wanted, name))
        allowed = _TOLERANCE * np.abs(values).max(initial=0, where=np.isfinite(values))
        if not np.allclose(found[name], values, rtol=0, atol=allowed, equal_nan=True):
            raise ValueError(f"its {name} for the example differs from `predict`'s")


@contextmanager
def _refusing_by_name() -> Iterator[None]:
    """jax2onnx does not always say which operation it failed on, but its frames hold that."""
    try:
        yield
    except Exception as error:  # The converter and the runtime may raise anything.
        frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
        steps = [each["eqn"].primitive.name for each in frames if "eqn" in each]
        cause = f"jax2onnx cannot convert JAX's `{steps[-1]}` here" if steps else str(error)
        raise ValueError(f"Cannot export this predictor to ONNX: {cause}. {_OTHERWISE}") from error


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    """The converter logs a line for each shape that it leaves to the runtime."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
