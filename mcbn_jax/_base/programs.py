"""`jax.jit` for the library's own arithmetic, which can take far longer to compile than to run.

Called eagerly, each JAX operation is a program of its own, and compiles for every new shape. So a
public function checks its arguments on the host, and leaves the rest to one function from here.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import numpy as np

from mcbn_jax._base.jax_internals import is_eager, put_like
from mcbn_jax._base.pytrees import is_in_host_memory
from mcbn_jax._base.types import PyTree

_Function = TypeVar("_Function", bound=Callable[..., PyTree])

# Up to this many values in its arguments, even unoptimized code runs in milliseconds.
_FEW_VALUES = 2**18
_LEVEL = "xla_backend_optimization_level"
_EMITTERS = "xla_cpu_use_fusion_emitters"


def jit(*static_argnums: int) -> Callable[[_Function], _Function]:
    """`jax.jit`, under which type checkers still see the function's signature."""

    def decorate(function: _Function) -> _Function:
        return cast(_Function, jax.jit(function, static_argnums=static_argnums))

    return decorate


def quick_jit(*static_argnums: int, level: int = 0) -> Callable[[_Function], _Function]:
    """`jit` for a long program, which an eager call on few values compiles with less effort.

    It does so on a CPU alone, and JAX accepts the options on the outermost `jit` alone. Floats may
    round differently, so it is not for results that must agree to the bit with another program's.

    Args:
        static_argnums: As in `jax.jit`.
        level: XLA's level of optimization. At 0 the code is a few times slower than usual. At 1 it
            is about as fast, which suits work that does not follow the size of the arguments.
    """

    def decorate(function: _Function) -> _Function:
        usual = jax.jit(function, static_argnums=static_argnums)

        @functools.cache
        def quick() -> jax.stages.Wrapped:
            options = _quick_options(level)
            return jax.jit(function, static_argnums=static_argnums, compiler_options=options)

        @functools.wraps(function)
        def run(*args: PyTree) -> PyTree:
            num_values = sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(args))
            is_quick = num_values <= _FEW_VALUES and is_eager()
            return quick()(*args) if is_quick else usual(*args)

        return cast(_Function, run)

    return decorate


def numpy_if_small(method: _Function) -> _Function:
    """Leaves an eager call to NumPy, if the method's pytree holds few floats and is on a CPU.

    A new shape then compiles nothing. The method must work on NumPy's arrays as on JAX's, and it
    may be under `jit`. Its results are JAX arrays either way, and equal to rounding.
    """
    plain = inspect.unwrap(method)

    @functools.wraps(method)
    def run(tree: PyTree, *args: PyTree) -> PyTree:
        leaves = jax.tree.leaves(tree)
        if not (is_eager() and all(map(_suits_numpy, leaves))):
            return method(tree, *args)

        def for_jax(result: np.ndarray) -> jax.Array:
            dtype = jax.dtypes.canonicalize_dtype(result.dtype)
            return put_like(np.asarray(result, dtype), leaves[0])

        with np.errstate(all="ignore"):
            return jax.tree.map(for_jax, plain(jax.tree.map(np.asarray, tree), *args))

    return cast(_Function, run)


def _suits_numpy(leaf: object) -> bool:
    if not isinstance(leaf, jax.Array) or leaf.dtype not in (np.float32, np.float64):
        return False
    return leaf.size <= _FEW_VALUES and is_in_host_memory(leaf)


def _quick_options(level: int) -> dict[str, int | bool]:
    """Those that this XLA has, and that `XLA_FLAGS` leaves open."""
    if jax.default_backend() != "cpu":
        return {}
    flags = os.environ.get("XLA_FLAGS", "")
    wanted = {_LEVEL: level, _EMITTERS: False}
    return {name: value for name, value in wanted.items() if name not in flags and _exists(name)}


@functools.cache
def _exists(option: str) -> bool:
    """Whether XLA takes it. These options are not stable, and JAX 0.12 has dropped one."""
    value = 0 if option == _LEVEL else False
    try:
        jax.jit(lambda: 0, compiler_options={option: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
