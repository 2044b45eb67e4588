"""A model and rows with targets, as the fits that run a network share them."""

from collections.abc import Callable
from typing import NamedTuple, Self, TypedDict, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool

from mcbn_jax._base.pytrees import abstract_rows, length, num_bytes, take_rows
from mcbn_jax._base.types import Inputs, Params, Shape, Shapes
from mcbn_jax._data.arrays import as_array
from mcbn_jax._data.chunks import map_chunks
from mcbn_jax._data.reader import TRAINING, VALIDATION, ArgumentNames, Data
from mcbn_jax._data.targets import as_mask, label_codes, read_labels, read_values
from mcbn_jax._engine.tiling import MIB, ceil_div, tile_size
from mcbn_jax._fitting.correlation import with_correlation
from mcbn_jax.kernel import predict, sample_outputs
from mcbn_jax.likelihoods import (
    Bernoulli,
    Categorical,
    Conditioned,
    Gaussian,
    Heteroscedastic,
    Likelihood,
)
from mcbn_jax.likelihoods._protocol import is_custom
from mcbn_jax.network import Network, Stats
from mcbn_jax.predictions import Prediction, RegressionPrediction

NOT_FINITE = (
    "The model's outputs on the validation rows are not all finite, so nothing can be fitted. "
    "Check params for NaN, or mask those targets with `where=`."
)
_MAX_PIECE_BYTES = 256 * MIB
_MOST_CORRELATED = 2**22  # Of the draws' outputs, from which their own correlation is taken.
_Result = TypeVar("_Result")


class RunOptions(TypedDict):
    """What every call that runs the network is given."""

    mesh: Mesh | None
    memory_budget: int | None


class Model(NamedTuple):
    net: Network
    params: Params
    keywords: RunOptions

    def prediction_shapes(self, stats: Stats, x: Inputs, likelihood: Likelihood) -> Shapes:
        """The shapes of the prediction for two rows like those of `x`. It computes nothing."""
        arguments = self.net, self.params, stats, abstract_rows(x, 2), likelihood
        return jax.eval_shape(predict, *arguments)

    def predict(self, stats: Stats, x: Inputs, likelihood: Likelihood) -> Prediction:
        """On the host."""
        net, params, keywords = self
        return in_pieces(lambda rows: predict(net, params, stats, rows, likelihood, **keywords), x)

    def correlated(
        self,
        stats: Stats,
        rows: "Rows",
        likelihood: Likelihood,
        prediction: Prediction | None = None,
    ) -> Likelihood:
        """A regression's likelihood, with the correlation that its prediction of `rows` lacks."""
        prediction = self.predict(stats, rows.x, likelihood) if prediction is None else prediction
        assert isinstance(prediction, RegressionPrediction)
        count = max(1, _MOST_CORRELATED // (length(stats) * rows.y[0].size))
        some = take_rows(rows.x, slice(None, None, ceil_div(length(rows), count)))
        samples = sample_outputs(self.net, self.params, stats, some, **self.keywords)
        return with_correlation(likelihood, samples, rows.y, rows.mask, prediction)


def check_correlated(correlated: bool, likelihood: Likelihood) -> None:
    if correlated and isinstance(likelihood, Categorical | Bernoulli):
        raise ValueError("correlated is for regression. Leave it out for a classifier.")


def in_pieces(function: Callable[[Inputs], _Result], x: Inputs) -> _Result:
    """`function(x)` on the host, with no more rows on a device at once than it surely holds."""
    row_bytes = num_bytes(x) // length(x) + 1
    return map_chunks(function, x, tile_size(length(x), _MAX_PIECE_BYTES // row_bytes))


class Rows(NamedTuple):
    """Inputs and targets on the host, and which targets count. `mask` has the shape of `y`."""

    x: Inputs
    y: np.ndarray
    mask: Bool[np.ndarray, "N ..."]

    @classmethod
    def of(cls, data: Data, prediction: Shapes, names: ArgumentNames = VALIDATION) -> Self:
        """Checks the targets against a prediction's shapes. One that is left out becomes 0."""
        shape, y, maskable = target_shape(prediction, length(data.x)), data.y, names is not TRAINING
        mask = np.asarray(as_mask(data.where, shape, names.where))
        where = None if data.where is None else mask
        if isinstance(prediction, RegressionPrediction):
            y = np.asarray(as_array(y, names.y))
            read_values(y, shape, where, names.y, maskable=maskable)
        else:
            y = label_codes(y, prediction._num_classes, where, names.y)
            y = np.asarray(as_array(y, names.y))
            read_labels(y, shape, prediction._num_classes, where, names.y, maskable=maskable)
        return cls(jax.tree.map(np.asarray, data.x), np.where(mask, y.reshape(shape), 0), mask)

    @property
    def has_target(self) -> Bool[np.ndarray, " N"]:
        return np.asarray(self.mask.reshape(len(self.mask), -1).any(1))


def target_shaped_field(prediction: Prediction) -> Array:
    """A part of the prediction that has a value for each target."""
    if isinstance(prediction, RegressionPrediction):
        return prediction.mean
    return prediction.expected_entropy


def target_shape(prediction: Shapes, num_rows: int) -> Shape:
    return (num_rows, *target_shaped_field(prediction).shape[1:])


def unfitted(likelihood: object) -> Likelihood:
    """`as_template`, which also takes a `Conditioned`."""
    return likelihood._unfitted if isinstance(likelihood, Conditioned) else as_template(likelihood)


def as_template(likelihood: object) -> Likelihood:
    """An instance of the kind to fit, with neutral values."""
    kind = likelihood if isinstance(likelihood, type) else type(likelihood)
    is_built_in = issubclass(kind, Likelihood) and not is_custom(kind)
    if is_built_in and issubclass(kind, Gaussian):
        return Gaussian(1.0)
    if is_built_in and issubclass(kind, Heteroscedastic):
        return Heteroscedastic()
    if is_built_in and issubclass(kind, Categorical | Bernoulli):
        family = Categorical if issubclass(kind, Categorical) else Bernoulli
        return family(from_logits=getattr(likelihood, "from_logits", True))
    raise TypeError(
        "likelihood must be mcbn.Gaussian, mcbn.Heteroscedastic, mcbn.Categorical or "
        f"mcbn.Bernoulli, as a class or an instance, but got {likelihood!r}. For conditioning pass "
        "one of the first two, and y_train. For several heads fit each by itself, on a network "
        "that returns only that head."
    )
