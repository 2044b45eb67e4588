"""What a model's outputs mean. Every number here is traced: a new value never recompiles."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from mcbn_jax._base import pytrees
from mcbn_jax._base.display import one_line
from mcbn_jax._checks.settings import as_positive


def _store(self: Any, name: str, *, per_output: bool = True, **allowed: bool) -> None:
    value = as_positive(getattr(self, name), name, **allowed)
    if value.ndim > per_output:
        wanted = "a scalar or one value per output" if per_output else "a scalar"
        raise ValueError(f"{name} must be {wanted}, but has shape {value.shape}.")
    object.__setattr__(self, name, value)


@pytrees.register
@dataclass(frozen=True)
class Gaussian:
    """Regression with constant noise: `var = variance_scale * Var_t[f_t] + 1 / tau`.

    Attributes:
        tau: The precision of the noise, in units of 1/y². `Gaussian(inf)` is no noise.
        variance_scale: Widens the draws about their mean: draw t becomes
            `mean + sqrt(variance_scale) * (f_t - mean)`. The paper's method has 1.

    Each is a scalar or one value per output. `tau.fit` chooses both.

    Examples:
        >>> mcbn.Gaussian(tau=4.0)
        Gaussian(tau=4, variance_scale=1)
    """

    tau: Any
    variance_scale: Any = 1.0

    def __post_init__(self) -> None:
        _store(self, "tau", infinite=True)
        _store(self, "variance_scale", zero=True)

    __repr__ = one_line


@pytrees.register
@dataclass(frozen=True)
class Heteroscedastic:
    """Regression where the model returns `(mean, variance)`.

    `var = variance_scale * Var_t[mean_t] + noise_scale * E_t[variance_t]`

    Attributes:
        variance_scale: Widens the drawn means about their average.
        noise_scale: Multiplies the variance that the model predicts.

    Each is a scalar or one value per output. `calibration.fit_scales` chooses both.
    """

    variance_scale: Any = 1.0
    noise_scale: Any = 1.0

    def __post_init__(self) -> None:
        _store(self, "variance_scale", zero=True)
        _store(self, "noise_scale", zero=True)

    __repr__ = one_line


@pytrees.register
@dataclass(frozen=True)
class Categorical:
    """One of C classes: `probs = E_t[softmax(logits_t / temperature)]`.

    Attributes:
        temperature: A positive scalar. `calibration.fit_temperature` chooses it.
        from_logits: False for a model that ends in a softmax.
    """

    temperature: Any = 1.0
    _: KW_ONLY
    from_logits: bool = field(default=True, metadata={"static": True})

    def __post_init__(self) -> None:
        _store(self, "temperature", per_output=False)

    __repr__ = one_line


@pytrees.register
@dataclass(frozen=True)
class Bernoulli:
    """Independent binary labels: `probs = E_t[sigmoid(logits_t / temperature)]`.

    Attributes:
        temperature: A positive scalar. `calibration.fit_temperature` chooses it.
        from_logits: False for a model that ends in a sigmoid.
    """

    temperature: Any = 1.0
    _: KW_ONLY
    from_logits: bool = field(default=True, metadata={"static": True})

    def __post_init__(self) -> None:
        _store(self, "temperature", per_output=False)

    __repr__ = one_line


Likelihood: TypeAlias = Gaussian | Heteroscedastic | Categorical | Bernoulli
