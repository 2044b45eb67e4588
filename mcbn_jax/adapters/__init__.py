"""Networks from each framework's models. A framework is imported when its adapter is used.

Every adapter keeps one contract: `apply(params, batch_stats(params, b), b)` is the framework's own
training-mode output on `b` with dropout off, and the user's model is left as it was.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax

from mcbn_jax._base.pytrees import copy_host_arrays, is_concrete
from mcbn_jax._base.types import Inputs, Outputs, Params
from mcbn_jax._checks.errors import require
from mcbn_jax.adapters._adapter import Kwargs, Layers
from mcbn_jax.adapters._network import network_of
from mcbn_jax.network import Network

if TYPE_CHECKING:
    import equinox as eqx
    import flax.linen as nn
    import haiku as hk
    import keras
    import torch
    from flax import nnx


def from_linen(
    module: "nn.Module",
    *,
    method: str | Callable[..., Outputs] | None = None,
    train_kwargs: Kwargs = None,
    eval_kwargs: Kwargs = None,
    layers: Layers = None,
) -> Network:
    """Makes a `Network` from a linen module. Its `params` are the whole variables dict.

    The flags `train`, `training`, `is_training`, `use_running_average`, `deterministic` and
    `inference` are found among the call's arguments and the module's attributes.

    Args:
        module: The unbound module.
        method: As in `module.apply`.
        train_kwargs: Further keywords of the training call, which shows what layers are live.
        eval_kwargs: Further keywords of the inference call, which must turn off dropout.
        layers: Which layers are stochastic: path prefixes, or a predicate on the path. The rest
            keep their running statistics. By default, all that used batch statistics in training.

    Returns:
        The network. Pass it the variables from training as `params`, with their `batch_stats`.

    Examples:
        >>> model = mcbn.models.MLP()
        >>> params = model.init(jax.random.key(0), jnp.ones((2, 3)))
        >>> net = mcbn.from_linen(model, layers=["norm_1"])
        >>> list(net.batch_stats(params, jnp.eye(3)))
        ['norm_1']
    """
    from mcbn_jax.adapters._linen import Linen

    return network_of(Linen(module, method, train_kwargs, eval_kwargs, layers))


def from_nnx(
    model: "nnx.Module",
    *,
    train_kwargs: Kwargs = None,
    eval_kwargs: Kwargs = None,
    layers: Layers = None,
) -> tuple[Network, Params]:
    """Makes `(net, params)` from an NNX module, also inside `nnx.jit`.

    Where no layer is in training mode, as after `model.eval()`, all are taken to be stochastic.
    Where some are, the others stay frozen.

    Args:
        model: The module. It is left as it was.
        train_kwargs: As in `from_linen`.
        eval_kwargs: As in `from_linen`.
        layers: As in `from_linen`.

    Returns:
        The network, and a snapshot of `nnx.state(model)` as its `params`.

    Examples:
        >>> from flax import nnx
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
        >>> net, params = mcbn.from_nnx(model)
        >>> list(net.batch_stats(params, jnp.eye(3)))
        ['layers/1']
    """
    from flax import nnx

    from mcbn_jax.adapters._nnx import NNX

    return network_of(NNX(model, train_kwargs, eval_kwargs, layers)), _snapshot(nnx.state(model))


def from_haiku(
    transformed: "hk.TransformedWithState",
    *,
    train_kwargs: Kwargs = None,
    eval_kwargs: Kwargs = None,
    layers: Layers = None,
) -> Network:
    """Makes a `Network` from `hk.transform_with_state`. Its `params` are `(params, state)`.

    Needs the `haiku` extra.

    Args:
        transformed: The transformed function.
        train_kwargs: As in `from_linen`.
        eval_kwargs: As in `from_linen`.
        layers: As in `from_linen`. Paths are Haiku's module names without their `~` components.

    Returns:
        The network.

    Examples:
        >>> import haiku as hk
        >>> @hk.transform_with_state
        ... def model(x, is_training):
        ...     return hk.BatchNorm(True, True, 0.9)(hk.Linear(4)(x), is_training)
        >>> params = model.init(jax.random.key(0), jnp.eye(3), is_training=True)
        >>> list(mcbn.from_haiku(model).batch_stats(params, jnp.eye(3)))
        ['batch_norm']
    """
    require("haiku", "haiku")
    from mcbn_jax.adapters._haiku import Haiku

    return network_of(Haiku(transformed, train_kwargs, eval_kwargs, layers))


def from_equinox(
    model: "eqx.Module", state: "eqx.nn.State", *, layers: Layers = None
) -> tuple[Network, Params]:
    """Makes `(net, params)` from an Equinox model whose layers have `mode="batch"`.

    Frozen layers follow the rule of `from_nnx`. Needs the `equinox` extra.

    Args:
        model: It is called on one row, as `model(x, state)`, and returns `(outputs, state)`.
        state: Its state after training.
        layers: As in `from_linen`.

    Returns:
        The network, and `(eqx.filter(model, eqx.is_array), state)` as its `params`.

    Examples:
        >>> import equinox as eqx
        >>> linear = eqx.nn.Linear(3, 4, key=jax.random.key(0))
        >>> norm = eqx.nn.BatchNorm(4, "batch", mode="batch")
        >>> model, state = eqx.nn.make_with_state(eqx.nn.Sequential)([linear, norm])
        >>> net, params = mcbn.from_equinox(model, state)
        >>> list(net.batch_stats(params, jnp.eye(3)))
        ['layers/1']
    """
    equinox = require("equinox", "equinox")
    from mcbn_jax.adapters._equinox import Equinox

    net = network_of(Equinox(model, state, layers))
    return net, _snapshot((equinox.filter(model, equinox.is_array), state))


def from_keras(model: "keras.Layer", *, layers: Layers = None) -> tuple[Network, Params]:
    """Makes `(net, params)` from a Keras 3 model on the JAX backend.

    If the model ends in a softmax, predict with `Categorical(from_logits=False)`. Needs the `keras`
    extra.

    Args:
        model: The model, with its weights. Layers with `trainable=False` stay frozen.
        layers: As in `from_linen`.

    Returns:
        The network, and as its `params` two lists: copies of the trainable and of the non-trainable
        values.

    Examples:
        >>> import keras  # With KERAS_BACKEND=jax.
        >>> norm = keras.layers.BatchNormalization(name="norm")
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), norm])
        >>> net, params = mcbn.from_keras(model)
        >>> list(net.batch_stats(params, jnp.eye(3)))
        ['norm']
    """
    if "keras" not in sys.modules:
        raise TypeError(f"model must be a Keras 3 model, but got {type(model).__name__}.")
    backend = sys.modules["keras"].backend.backend()
    if backend != "jax":
        raise ValueError(
            f"Keras is running on its {backend} backend, and MCBN needs to trace the model with "
            "JAX. Set KERAS_BACKEND=jax before importing keras, and load the model again."
        )
    from mcbn_jax.adapters._keras import Keras

    adapter = Keras(model, layers)
    return network_of(adapter), adapter.params()


def from_torch(
    module: "torch.nn.Module",
    example: Inputs,
    *,
    class_axis: int | None = None,
    layers: Layers = None,
    output: str | int | None = None,
    reorder_kernels: bool = False,
) -> tuple[Network, Params]:
    """Makes `(net, params)` from a PyTorch module. The network runs in JAX, on any number of rows.

    Frozen layers follow the rule of `from_nnx`. Needs the `torch` extra.

    Args:
        module: The module, in either mode and on any device. It is left as it was.
        example: Some rows in the module's own layout, of which only the shapes and dtypes are used.
            A tuple is passed as several arguments, and a dict as keywords.
        class_axis: Where the module's outputs have their classes: 1 for a segmentation network's
            `[N, C, H, W]`. It is moved last, where likelihoods read it, in each output that has it.
        layers: As in `from_linen`. A prefix may be written with dots, as `"layer4.1"`.
        output: The key or the position of the one output to keep, such as `"logits"` for a Hugging
            Face model. By default, all are kept.
        reorder_kernels: Whether `params` holds the convolutions' kernels in the order that JAX
            computes in, under names that end in `.reordered`. Otherwise every call reorders them,
            which shows in the time of a large model on a few rows.

    Returns:
        The network, and as its `params` a dict of copies of the floating-point parameters and
        buffers, under PyTorch's names.

    Examples:
        >>> import torch
        >>> module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        >>> net, params = mcbn.from_torch(module, torch.zeros(1, 3))
        >>> list(net.batch_stats(params, jnp.eye(3)))
        ['1']
    """
    require("torch", "torch")
    from mcbn_jax.adapters._torch import Torch

    adapter = Torch(module, example, output, layers, reorder_kernels, class_axis)
    return adapter.network(), adapter.snapshot(module)


def _snapshot(state: Params) -> Params:
    """Copies of the arrays, in new containers.

    The user's next training step may donate the arrays. It also changes NNX's Variables, and
    invalidates Equinox's `State`.
    """

    def copy(leaf: object) -> object:
        is_on_a_device = isinstance(leaf, jax.Array) and is_concrete(leaf)
        return jax.device_put(leaf, may_alias=False) if is_on_a_device else leaf

    return jax.tree.map(copy, copy_host_arrays(state))
