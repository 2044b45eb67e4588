"""Python's own arithmetic, with which a graph computes sizes from the number of rows."""

import math
import operator

from jaxtyping import Array

from mcbn_jax.adapters._torch.operators.registry import implements

for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "pow", "getitem"):
    implements(f"python.{_name}")(getattr(operator, _name))
for _name in ("ceil", "floor", "trunc"):
    implements(f"python.{_name}")(getattr(math, _name))
implements("python.sym_float")(float)
implements("python.sym_max")(max)
implements("python.sym_min")(min)


@implements("sym_size.int")
def size(x: Array, dim: int) -> int:
    return x.shape[dim]
