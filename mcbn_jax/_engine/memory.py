"""An estimate of the memory that traced steps need."""

from collections.abc import Sequence

from mcbn_jax._base.pytrees import num_bytes
from mcbn_jax._engine.staging import Step, Value, Varies

# A step may hold a function of its own. XLA fuses a short one, such as an activation with a custom
# gradient, and stores nothing for it. A longer one is taken for a loop over layers.
_MOST_FUSED_ARRAYS = 8
# A layer in such a loop holds its input and its output.
_ARRAYS_HELD_IN_A_LOOP = 2


def peak_bytes(steps: Sequence[Step], results: Sequence[Value]) -> int:
    """The most that the steps hold at once for their rows. Fusion only lowers it."""
    live = {value for value in results if value.step}
    peak = 0
    for step in reversed(steps):  # Going back, a value lives from its last reader to its maker.
        live |= {value for value in step.inputs if value.step and Varies.BY_ROW in value.varies}
        held = sum(num_bytes(value.type) for value in live)
        peak = max(peak, held + _bytes_inside(step))
        live -= set(step.outputs)
    return peak


def _bytes_inside(step: Step) -> int:
    sizes = [num_bytes(array.aval) for inner in step.equation.nested() for array in inner.outputs]
    return _ARRAYS_HELD_IN_A_LOOP * max(sizes) if len(sizes) > _MOST_FUSED_ARRAYS else 0
