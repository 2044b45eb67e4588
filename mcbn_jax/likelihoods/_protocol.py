"""What the rest of the library asks of a likelihood."""

import abc
from collections.abc import Mapping
from typing import Any, Generic, Self, TypeAlias, cast

import jax
from jaxtyping import Array
from typing_extensions import TypeVar

from mcbn_jax._base.display import one_line
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, ArrayLike, Outputs, PyTree, Samples, Shapes
from mcbn_jax._checks.settings import as_positive
from mcbn_jax._data.arrays import as_float
from mcbn_jax._data.frames import Columns
from mcbn_jax._data.targets import Masked
from mcbn_jax._math.moments import Summary, Valid
from mcbn_jax.likelihoods._evidence import Evidence, Packed
from mcbn_jax.network import Stats
from mcbn_jax.predictions import Prediction

PredictionT = TypeVar("PredictionT", bound=Prediction, covariant=True, default=Prediction)
LikelihoodTree: TypeAlias = Mapping[Any, Any] | tuple[Any, ...] | list[Any]
"""For several heads: a likelihood in the place of each output, or None to skip it."""

# A field may be given as anything array-like, and holds an array after `__post_init__`. So each
# class declares its constructor for type checkers, and this default passes for an array.
ONE = cast(AnyArray, 1.0)


class Likelihood(abc.ABC, Generic[PredictionT]):
    """The base of all likelihoods. `Likelihood[P]` is one whose predictions have the type P.

    It is for annotations and `isinstance`. Its methods are private, and may change.
    """

    # A likelihood is a frozen dataclass under `pytrees.register`. `save` stores its fields, and
    # `load` passes them to its constructor by name, so the constructor checks every value.
    # Throughout, `samples` has shape [T, N, ...]: a tile of the draws and rows, or all of them.

    @abc.abstractmethod
    def _reduce(self, samples: Samples, valid: Valid, full_cov: bool) -> Summary:
        """All that `_finish` needs to know of these draws."""

    @abc.abstractmethod
    def _finish(self, summary: PyTree, num_draws: int) -> PredictionT:
        """The prediction, from the merged summaries of all draws."""

    @abc.abstractmethod
    def _influence(self, samples: Samples, prediction: PyTree) -> dict[str, Array]:
        """Each draw's first-order effect on attributes of the prediction, for `standard_error`."""

    @abc.abstractmethod
    def _mixture_log_probs(self, samples: Samples, y: ArrayLike, where: ArrayLike | None) -> Masked:
        """`log E_t[p(y | draw t)]` of each target, for `metrics.mixture_log_likelihood`."""

    @property
    def _needs_all_draws(self) -> bool:
        """Whether `_reduce` must get all T draws of its rows at once, and in their order."""
        return False

    @property
    def _columns(self) -> Columns:
        """The names of the columns that it was fitted on, by which queries are lined up."""
        return ()

    def _for_draws(self, stats: Stats) -> Self:
        """Itself. It refuses draws that it was not fitted for, or under `jit` then predicts NaN."""
        return self

    def _read(self, samples: Samples) -> Samples:
        """The samples as float arrays. By default they must be a single array."""
        if isinstance(samples, tuple | dict):
            raise self._not_one_array(samples)
        return as_float(samples, "samples")

    def _check_model(self, shapes: Shapes, activation: str | None) -> None:
        """Refuses a model by the shapes of its outputs, or by the activation that it ends in."""
        if not hasattr(shapes, "dtype"):
            raise self._not_one_array(shapes)

    def _evidence(self, samples: Samples, mask: Array | None = None) -> Evidence | None:
        """What `_check_evidence` needs to know of each row, or None if it checks nothing."""
        return None

    def _check_evidence(self, seen: Evidence) -> None:
        """Refuses outputs by their values, from the evidence of all rows."""

    def _check_outputs(self, evidence: Packed | None) -> None:
        """Reads and checks the evidence that a compiled call returned, unless it is traced."""
        if evidence is not None and is_concrete(evidence):
            self._check_evidence(Evidence.read(evidence))

    def _check_prediction(self, prediction: PyTree) -> None:
        """Refuses a prediction whose values show that the model does not fit. It may be traced."""

    def _not_one_array(self, outputs: Outputs) -> TypeError:
        return TypeError(
            f"{type(self).__name__} needs one array of outputs, but got a "
            f"{type(outputs).__name__}. For (mean, variance) use Heteroscedastic() and "
            "`calibration.fit_scales`. For several heads, give `predict` or `summarize` a "
            "pytree of likelihoods with the structure of the outputs, and None for a head to skip. "
            "To fit or score a head, pass its one array from `sample_outputs`."
        )

    def _settle(
        self, name: str, *, per_output: bool, zero: bool = False, infinite: bool = False
    ) -> None:
        """Checks a field and makes it an array: a positive scalar, or what the keywords allow."""
        value = as_positive(getattr(self, name), name, zero=zero, infinite=infinite)
        if value.ndim > (1 if per_output else 0):
            wanted = "a scalar or one value per output" if per_output else "a scalar"
            raise ValueError(f"{name} must be {wanted}, but has shape {value.shape}.")
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return one_line(self)


def check_likelihood(likelihood: object) -> None:
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            "likelihood must be an instance such as Gaussian(tau), Heteroscedastic(), "
            f"Categorical() or Bernoulli(), but got {likelihood!r}."
        )


def as_samples(samples: Samples, likelihood: Likelihood) -> Samples:
    """Stored outputs of shape [T, N, ...], as float arrays."""
    check_likelihood(likelihood)
    if isinstance(samples, Prediction):
        raise TypeError("samples is a prediction. Pass each draw's outputs, from `sample_outputs`.")
    samples = likelihood._read(samples)
    first = jax.tree.leaves(samples)[0]
    if not first.ndim or not len(first):
        raise ValueError(
            f"samples has shape {first.shape} and so no draws. It needs shape [T, N, ...] with T "
            "at least 1, as `sample_outputs` returns."
        )
    return samples
