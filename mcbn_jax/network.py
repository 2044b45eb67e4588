"""The one seam between a model and the rest of the library."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
from jaxtyping import Array, Float

from mcbn_jax._base.display import named_tuple
from mcbn_jax._base.identity import Function, Watched
from mcbn_jax._base.types import Inputs, Outputs, Params


class LayerStats(NamedTuple):
    """One layer's batch mean and biased variance, at least float32, without epsilon.

    Both have the shape of the layer's features, behind any axis that `scan` or `vmap` stacks.
    In a set of T draws they have a leading axis of that length.
    """

    mean: Float[Array, "..."]
    var: Float[Array, "..."]

    def __repr__(self) -> str:
        return named_tuple(self)


Stats: TypeAlias = dict[str, LayerStats]
"""The statistics of every stochastic layer.

A key is the layer's path joined by `/`. Later calls of a shared layer add `#1`, `#2`, ...
"""

_BatchStatsFn: TypeAlias = Callable[[Params, Inputs], Stats]
_ApplyFn: TypeAlias = Callable[[Params, Stats, Inputs], Outputs]
_RowStatsFn: TypeAlias = Callable[[Params, Stats, Inputs], Stats]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Network:
    """A model as MCBN sees it: pure functions, each for one draw.

    It holds no arrays, so it is an ordinary argument of a jitted function. One that is built again
    from the same model equals the first, and so compiles nothing, unless the model has changed.

    Attributes:
        batch_stats: `(params, batch) -> Stats`, the statistics of a training-mode pass.
        apply: `(params, stats, x) -> outputs`, the inference pass under those statistics.
        running_stats: `(params, x) -> Stats`, those of the standard pass, if they are known.
        row_stats: `(params, stats, x) -> Stats`, each row's own in that pass, if they are known.
    """

    batch_stats: _BatchStatsFn
    apply: _ApplyFn
    running_stats: _BatchStatsFn | None = None
    row_stats: _RowStatsFn | None = None

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            if function is not None and not isinstance(function, Watched):
                object.__setattr__(self, name, Function(function))

    def __hash__(self) -> int:
        return hash(self.apply)  # Every eager call pays for it, and one function tells enough.


def from_functions(
    batch_stats: _BatchStatsFn,
    apply: _ApplyFn,
    *,
    running_stats: _BatchStatsFn | Callable[[Params], Stats] | None = None,
    row_stats: _RowStatsFn | None = None,
) -> Network:
    """Makes a `Network` from a model written in plain JAX.

    Define the functions once: a new closure is a new network, and compiles again. After changing
    anything that they read, such as a global, call this again.

    Args:
        batch_stats: `(params, batch) -> {name: LayerStats(mean, var)}`. Each layer must see
            activations that were normalized by the same batch.
        apply: `(params, stats, x) -> outputs`. It must treat the rows of `x` independently.
            Both functions get a tuple of inputs as one argument.
        running_stats: `(params, x) -> {name: LayerStats(mean, var)}`, the statistics that the
            model stored in training, for `mcbn.running_stats`. It may leave out `x`.
        row_stats: `(params, stats, x) -> {name: LayerStats(mean, var)}`, for `mcbn.row_stats` and
            `mcbn.neighbors`. It runs as `apply` does, and returns each row's mean and variance at
            each layer's input, with a leading row axis. In a dense layer they are that input and 0.

    Returns:
        The network. `params` is whatever those functions take.

    Examples:
        >>> def batch_stats(params, batch):
        ...     return {"norm": mcbn.LayerStats(batch.mean(0), batch.var(0))}
        >>> def apply(params, stats, x):
        ...     return (x - stats["norm"].mean[None]) / stats["norm"].var[None] ** 0.5
        >>> net = mcbn.from_functions(batch_stats, apply)
        >>> stats = net.batch_stats(None, jnp.array([[0.0], [2.0]]))
        >>> net.apply(None, stats, jnp.array([[2.0]])).item()
        1.0
    """
    optional = {"running_stats": running_stats, "row_stats": row_stats}
    for name, function in {"batch_stats": batch_stats, "apply": apply, **optional}.items():
        if not callable(function) and (function is not None or name not in optional):
            raise TypeError(f"{name} must be a function, but got {type(function).__name__}.")
    running_stats = None if running_stats is None else _with_rows(running_stats)
    return Network(batch_stats, apply, running_stats, row_stats)


@dataclass(frozen=True)
class _IgnoringRows:
    """A class, since a closure would differ from the next one."""

    function: Callable[[Params], Stats]

    def __call__(self, params: Params, x: Inputs) -> Stats:
        return self.function(params)


def _with_rows(function: Callable[..., Stats]) -> _BatchStatsFn:
    try:
        inspect.signature(function).bind("params", "x")
    except TypeError:
        return _IgnoringRows(function)
    return function
