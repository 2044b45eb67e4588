"""Tells from a graph whether an output has its channels first. No size could tell that."""

import jax
import numpy as np

from mcbn_jax._base.types import Shape
from mcbn_jax.adapters._torch.graph import BATCH_NORM, Graph, OperatorCall, Ref

_RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze.dims"}
_PRODUCTS = {"linear", "mm", "addmm", "bmm"}


def has_channels_first(graph: Graph, output: Ref) -> bool:
    """Whether an output of three or more axes ends in an axis that a convolution slides along.

    It follows the last element of that axis back through the steps. In a convolution's result,
    that element is at another position than the first, or else only in another channel.
    """
    makers = {step.target: step for step in graph.steps}

    def shape_of(value: Ref) -> Shape:
        step = makers.get(value)
        if step is not None and step.operator == BATCH_NORM:
            return shape_of(step.args.x)
        if step is None or not step.results:  # An input, a weight or a size.
            return ()
        return step.results[0].shape

    shape = shape_of(output)
    if len(shape) < 3 or 0 in shape:
        return False
    pending = [(output, (0,) * (len(shape) - 1) + (shape[-1] - 1,))]
    seen = set(pending)
    while pending:
        value, index = pending.pop()
        step = makers[value]
        if step.operator == "convolution":
            if any(index[2:]):
                return True
            continue
        for operand in jax.tree.leaves(step.args):
            if type(operand) is Ref and shape_of(operand) and 0 not in shape_of(operand):
                source = operand, _traced_back(step, index, operand, shape_of(operand))
                if any(source[1]) and source not in seen:
                    seen.add(source)
                    pending.append(source)
    return False


def _traced_back(step: OperatorCall, index: Shape, operand: Ref, shape: Shape) -> Shape:
    """The index in an operand, of that shape, that an index in the result comes from, or ()."""
    if step.operator in _RESHAPES:
        flat = np.ravel_multi_index(index, step.results[0].shape)
        return tuple(map(int, np.unravel_index(flat, shape)))
    if step.operator == "permute":
        return tuple(index[axis] for axis in np.argsort(np.mod(step.args[1], len(index))))
    if step.operator in ("_softmax", "_log_softmax") and index[step.args[1]]:
        return ()  # The module itself takes that axis for the classes, as for a heatmap.
    if len(shape) > len(index):
        return ()
    kept = list(index[-len(shape) :])
    if step.operator in _PRODUCTS and len(shape) > 1:
        is_right = step.operator != "linear" and operand == step.args[-1]
        kept[-2 if is_right else -1] = 0
    return tuple(min(each, size - 1) for each, size in zip(kept, shape, strict=True))
