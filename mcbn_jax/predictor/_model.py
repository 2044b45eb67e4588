"""Running the network on validation rows, in pieces of one size so that they share programs."""

from collections.abc import Callable
from typing import NamedTuple, TypedDict, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from mcbn_jax._base.pytrees import filled_window, length
from mcbn_jax._base.types import Inputs, Params, Shapes
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.network import Network

_Result = TypeVar("_Result")


class Keywords(TypedDict):
    """What every call that runs the network is given."""

    mesh: Mesh | None
    memory_budget: int | None


class Model(NamedTuple):
    net: Network
    params: Params
    keywords: Keywords

    def rehearse(self, x: Inputs, batch_size: int, likelihood: Likelihood) -> Shapes:
        """The shapes of the prediction for a batch of rows like `x`. It computes nothing."""

        def on_a_batch(params: Params, batch: Inputs) -> Shapes:
            one_draw = jax.tree.map(lambda leaf: leaf[None], self.net.batch_stats(params, batch))
            return predict(self.net, params, one_draw, batch, likelihood)

        def abstract(leaf: np.ndarray) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            return jax.ShapeDtypeStruct((batch_size, *leaf.shape[1:]), dtype)

        return jax.eval_shape(on_a_batch, self.params, jax.tree.map(abstract, x))


def in_pieces(function: Callable[[Inputs], _Result], x: Inputs, size: int) -> _Result:
    """`function(x)` as host arrays, from calls on `size` rows. The last row fills the last call."""
    num_rows = length(x)
    parts = []
    for start in range(0, num_rows, size):
        parts.append(jax.device_get(function(filled_window(x, start, size))))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:num_rows], *parts)
