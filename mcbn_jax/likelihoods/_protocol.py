"""What the rest of the library asks of a likelihood, and the names by which files know them."""

import abc
import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Generic, Self, TypeAlias, cast, dataclass_transform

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
from mcbn_jax.likelihoods import _fields
from mcbn_jax.likelihoods._evidence import Evidence, Packed
from mcbn_jax.network import Stats
from mcbn_jax.predictions import Prediction

PredictionT = TypeVar("PredictionT", bound=Prediction, covariant=True, default=Prediction)
ResultT = TypeVar("ResultT", covariant=True, default=Prediction)
"""What a likelihood's `finish` returns: a prediction, or any other pytree."""
LikelihoodTree: TypeAlias = Mapping[Any, Any] | tuple[Any, ...] | list[Any]
"""For several heads: a likelihood in the place of each output, or None to skip it."""

# A field may be given as anything array-like, and holds an array after `__post_init__`. So each
# class declares its constructor for type checkers, and this default passes for an array.
ONE = cast(AnyArray, 1.0)

# What holds for a built-in `reduce` and `finish` alone, and is not inherited along with others.
_TIED_TO_THE_FORMULA = ("_influence", "_mixture_log_probs", "_check_prediction")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Likelihood(abc.ABC, Generic[ResultT]):
    """What a model's outputs mean. To add one, subclass it and write `reduce` and `finish`.

    A subclass is a frozen dataclass and a pytree by itself: it needs no `@dataclass`, and JAX
    refuses to register it again. Its fields are traced, so a new value never recompiles. Python's
    integers become floats there, unless the annotation says `int`. Declare what is no number, or
    decides a shape, with `dataclasses.field(metadata={"static": True})`. `__post_init__` may check
    the values. An instance holds nothing but its fields.

    `full_cov=True`, `standard_error`, `metrics.mixture_log_likelihood`, `thin` and the fits rest on
    the built-in formulas, so they refuse a class with its own `reduce` or `finish`.
    For type checkers, `Likelihood[P]` is one whose `finish` returns a P.

    Examples:
        >>> class Exceeds(mcbn.Likelihood):
        ...     limit: float
        ...
        ...     def reduce(self, outputs):
        ...         return mcbn.Mean(outputs > self.limit)
        ...
        ...     def finish(self, share):
        ...         return {"share": share}
        >>> mcbn.summarize([[1.0], [2.0], [3.0], [4.0]], Exceeds(3.5))["share"].item()
        0.25
    """

    # In the private methods `samples` has shape [T, N, ...]: a tile of the draws and rows, or all.

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        if _is_ours(cls):
            _fields.make_pytree(cls)
        else:
            _fields.make_checked_pytree(cls)
        if is_custom(cls):
            for name in _TIED_TO_THE_FORMULA:
                setattr(cls, name, getattr(Likelihood, name))
        _DEFINED[stored_name(cls)].append(cls)

    @abc.abstractmethod
    def reduce(self, outputs: Outputs) -> PyTree:
        """Says what to reduce over the draws.

        It sees one draw at a time, and each row by itself, so no result depends on the tiles.

        Args:
            outputs: What the model returns under one draw, as floats of shape [N, ...].

        Returns:
            A `Mean`, `MeanAndVariance`, `LogMeanExp` or `AllDraws` of values that keep the row
            axis, or a dict, a tuple or any other pytree of those.
        """

    @abc.abstractmethod
    def finish(self, reduced: PyTree) -> ResultT:
        """Makes the prediction, for each row by itself.

        Args:
            reduced: What `reduce` returned, with each reducer's result over all draws in its place.

        Returns:
            A `RegressionPrediction`, a `ClassificationPrediction`, or any other pytree of arrays
            with a leading row axis.
        """

    def _influence(self, samples: Samples, prediction: PyTree) -> dict[str, Array]:
        """Each draw's first-order effect on attributes of the prediction, for `standard_error`."""
        remedy = "Predict under several sets of draws, and compare the predictions."
        raise unsupported(self, "standard_error", remedy)

    def _mixture_log_probs(self, samples: Samples, y: ArrayLike, where: ArrayLike | None) -> Masked:
        """`log E_t[p(y | draw t)]` of each target, for `metrics.mixture_log_likelihood`."""
        remedy = "Take the logsumexp of its log density over the draws of samples, less log T."
        raise unsupported(self, "mixture_log_likelihood", remedy)

    @property
    def _columns(self) -> Columns:
        """The names of the columns that it was fitted on, by which queries are lined up."""
        return ()

    def _for_draws(self, stats: Stats) -> Self:
        """Itself. It refuses draws that it was not fitted for, or under `jit` then predicts NaN."""
        return self

    def _read(self, samples: Samples) -> Samples:
        """The samples, or one draw's outputs, as float arrays. It refuses the wrong structure."""
        return jax.tree.map(
            lambda leaf: as_float(leaf, "samples"), samples, is_leaf=_fields.is_number_list
        )

    def _check_model(self, shapes: Shapes, activation: str | None) -> None:
        """Refuses a model by the shapes of its outputs, or by the activation that it ends in."""

    def _evidence(self, samples: Samples, mask: Array | None = None) -> Evidence | None:
        """What `_check_evidence` needs to know of each row, or None if it checks nothing."""
        return None

    def _check_evidence(self, seen: Evidence) -> None:
        """Refuses outputs by their values, from the evidence of all rows."""

    def _check_prediction(self, prediction: PyTree) -> None:
        """Refuses a prediction whose values show that the model does not fit. It may be traced."""

    def __setattr__(self, name: str, value: object) -> None:
        if name not in getattr(self, "__dataclass_fields__", ()):
            raise dataclasses.FrozenInstanceError(_fields.outside_the_fields(self, name))
        raise dataclasses.FrozenInstanceError(
            f"{type(self).__name__} is frozen, so {name} cannot be assigned. Use "
            "dataclasses.replace, or object.__setattr__ while it is being made."
        )

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"{type(self).__name__} is frozen.")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _values(self) == _values(other)

    def __hash__(self) -> int:
        return hash(_values(self))

    def __repr__(self) -> str:
        return one_line(self)


def _values(likelihood: Any) -> tuple[object, ...]:
    return tuple(getattr(likelihood, field.name) for field in dataclasses.fields(likelihood))


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith(f"{__package__}.")


def is_custom(cls: type) -> bool:
    """Whether its `reduce` or `finish` is a user's, so that no built-in formula is sure to hold."""
    return any(not _is_ours(base) and {"reduce", "finish"} & set(vars(base)) for base in cls.mro())


def unsupported(likelihood: Likelihood[Any], feature: str, remedy: str) -> TypeError:
    """The refusal of a feature that needs a built-in formula."""
    name = type(likelihood).__name__
    return TypeError(f"{feature} does not know {name}'s own reduce and finish. {remedy}")


_BUILT_IN = ("Bernoulli", "Categorical", "Conditioned", "Gaussian", "Heteroscedastic")
_SCRIPTS = ("__main__", "__mp_main__")
# The classes of each stored name, in the order of their definition.
_DEFINED = defaultdict[str, list[type[Likelihood[Any]]]](list)


def stored_name(cls: type[Likelihood[Any]]) -> str:
    """A class's name in a file: "Gaussian" for a built-in, and "module:Class" for any other."""
    if _is_ours(cls) and cls.__name__ in _BUILT_IN:
        return cls.__name__
    return f"{cls.__module__}:{cls.__qualname__}"


def class_named(name: str) -> type[Likelihood[Any]]:
    """The class of a `stored_name`, among those that are defined. It imports nothing.

    A class that was defined again, as in a notebook, is the latest. A script is `__main__` when it
    runs and has its own name when it is imported, so failing an exact match, a class of a script
    matches that of any one module, and the reverse.

    Raises:
        ValueError: If there is no such class, or it could be one of several.
    """
    module, _, qualname = name.rpartition(":")
    found = _usable(name)
    if module and not found:
        pairs = (other.rpartition(":")[::2] for other in _DEFINED)
        modules = [m for m, q in pairs if m and q == qualname and {m, module} & set(_SCRIPTS)]
        found = [cls for other in modules for cls in _usable(f"{other}:{qualname}")]
    if not found:
        raise ValueError(
            f"The likelihood {name!r} is not defined, and loading imports no code. Define the "
            "class or import its module first."
        )
    if len(found) > 1:
        raise ValueError(
            f"The likelihood {name!r} could be any of {list(map(stored_name, found))}. Define it "
            "once, at the top level of a module, and define no other class of its name."
        )
    return found[0]


def _usable(name: str) -> list[type[Likelihood[Any]]]:
    """The classes that a name can mean. Each call of a function makes a different local class."""
    defined = _DEFINED.get(name, [])
    current = defined if "<locals>" in name else defined[-1:]
    is_private = ":" in name and any(map(_is_ours, current))
    return [] if is_private else [cls for cls in current if not inspect.isabstract(cls)]


def settle(
    likelihood: Likelihood,
    name: str,
    *,
    per_output: bool,
    zero: bool = False,
    infinite: bool = False,
) -> None:
    """Checks a field and makes it an array: a positive scalar, or what the keywords allow."""
    value = as_positive(getattr(likelihood, name), name, zero=zero, infinite=infinite)
    if value.ndim > (1 if per_output else 0):
        wanted = "a scalar or one value per output" if per_output else "a scalar"
        raise ValueError(f"{name} must be {wanted}, but has shape {value.shape}.")
    object.__setattr__(likelihood, name, value)


def not_one_array(likelihood: Likelihood, outputs: Outputs) -> TypeError:
    """The refusal of outputs that are several arrays."""
    return TypeError(
        f"{type(likelihood).__name__} needs one array of outputs, but got a "
        f"{type(outputs).__name__}. For (mean, variance) use Heteroscedastic() and "
        "`calibration.fit_scales`. For several heads, give `predict` or `summarize` a "
        "pytree of likelihoods with the structure of the outputs, and None for a head to skip. "
        "To fit or score a head, pass its one array from `sample_outputs`."
    )


def check_outputs(likelihood: Likelihood[Any], evidence: Packed | None) -> None:
    """Reads and checks the evidence that a compiled call returned, unless it is traced."""
    if evidence is not None and is_concrete(evidence):
        likelihood._check_evidence(Evidence.read(evidence))


def check_likelihood(likelihood: object) -> None:
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            "likelihood must be an instance such as Gaussian(tau), Heteroscedastic(), "
            f"Categorical() or Bernoulli(), but got {likelihood!r}."
        )


def as_samples(samples: Samples, likelihood: Likelihood[Any]) -> Samples:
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
