"""What the parts of all frameworks have in common.

A part maps `WIDTH` features to as many. In every framework, a model is

    h = x
    for part in parts:
        h = h + tanh(part(Dense(h)))

The tanh keeps a later layer from normalizing a part's fault away, and the sum keeps features from
collapsing, where rounding would pass for a fault.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

WIDTH = 4


class Kind(enum.Enum):
    """What the library owes to a model with such a part."""

    SUPPORTED = "exact, and never refused"
    STRUCTURE = "exact, or refused without check"
    ARITHMETIC = "exact, or refused by check at the latest"


SUPPORTED, STRUCTURE, ARITHMETIC = Kind


class Part(NamedTuple):
    """A piece of a model.

    Attributes:
        forward: Computes it. Its name is the part's.
        kind: What the library owes to it.
        norms: How many normalization layers it calls. A stack under `scan` or `vmap` is one.
        live: Whether one of those is the framework's own layer, on batch statistics in training.
        make: Makes its layers, where the framework builds them ahead of the call.
    """

    forward: Callable[..., Any]
    kind: Kind
    norms: int
    live: bool
    make: Callable[..., Any] | None


class Parts(dict):
    """One framework's parts, by name."""

    def add(self, kind, make=None, *, norms=1, live=True):
        def register(forward):
            self[forward.__name__] = Part(forward, kind, norms, live and norms > 0, make)
            return forward

        return register


class Call(NamedTuple):
    """What a model tells its parts.

    Attributes:
        train: Whether this is the training call.
        rate: The rate of every kind of dropout.
        mask: The rows that a masked layer counts.
        field: The model's own field that freezes a layer, if it has one.
        key: A random key, where the framework passes them by hand.
    """

    train: bool
    rate: float
    mask: Any = None
    field: bool | None = None
    key: Any = None


class Built(NamedTuple):
    """A model. `wrap()` gives `(net, params)`, and `run(batch, train)` is the framework's call."""

    wrap: Callable[[], tuple[Any, Any]]
    run: Callable[[Any, bool], Any]


def mask_of(x):
    """Made from the model's input, so that no rounding can move a row across the threshold."""
    return x[:, :1] > -0.6


def random_like(leaf, rng):
    """A value unlike any initial one. Only kernels are square, and all else may be a variance."""
    if leaf.dtype == jnp.int32:  # A count of training steps.
        return jax.device_put(np.full(leaf.shape, 100, np.int32))
    if leaf.dtype != jnp.float32:  # The state of a random generator.
        return leaf
    if tuple(leaf.shape[-2:]) == (WIDTH, WIDTH):
        return jax.device_put(rng.normal(0, 0.5, leaf.shape).astype(np.float32))
    return jax.device_put(rng.uniform(0.3, 0.8, leaf.shape).astype(np.float32))


def randomize(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: random_like(leaf, rng), tree)


def drop_rows(key, rate, h):
    """Drop-path as it is usually written by hand."""
    kept = jax.random.bernoulli(key, 1 - rate, (*h.shape[:-1], 1))
    return h * kept / (1 - rate)


def standardize(h, mean, var):
    return (h - mean) * jax.lax.rsqrt(var + 1e-5)


def by_halves(norm, h, train):
    if not train:
        return norm(h)
    half = len(h) // 2
    return jnp.concatenate([norm(h[:half]), norm(h[half:])])


def by_chunks(norm, h, train):
    """Up to four rows are a single chunk, so a trace on a tiny batch sees nothing amiss."""
    if not train:
        return norm(h)
    chunks = [h[start : start + 4] for start in range(0, len(h), 4)]
    return jnp.concatenate([norm(chunk) for chunk in chunks])


def by_reshape(wide_norm, h, train):
    """A layer of twice the width, whose two sets of features are the even and the odd rows."""
    if train:
        pairs = h.reshape(-1, 2 * WIDTH)
        return wide_norm(pairs).reshape(h.shape)
    doubled = jnp.tile(h, (1, 2))
    return wide_norm(doubled)[:, :WIDTH]


def by_members(stacked_norm, h, train):
    """Two layers under `vmap`. Each trains on half of the rows, and inference averages them."""
    if train:
        halves = h.reshape(2, -1, WIDTH)
        return stacked_norm(halves).reshape(h.shape)
    copies = jnp.stack([h, h])
    return stacked_norm(copies).mean(0)


def with_extra_rows(norm, h, train):
    """Training normalizes the rows together with an augmented view of them."""
    if not train:
        return norm(h)
    both = jnp.concatenate([h, h * h])
    return norm(both)[: len(h)]
