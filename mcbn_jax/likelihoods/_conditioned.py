"""The likelihood that `calibration.condition` fits."""

import dataclasses
import math
from dataclasses import field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcbn_jax._base import pytrees
from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete, length
from mcbn_jax._base.types import AnyArray, ArrayLike, Outputs, PyTree, Samples, Shape, Shapes
from mcbn_jax._base.warn import collecting
from mcbn_jax._checks.checksums import are_its_draws
from mcbn_jax._checks.settings import num_outputs
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._data.arrays import as_float
from mcbn_jax._data.frames import Columns
from mcbn_jax._data.targets import Masked, Targets, read_values
from mcbn_jax._math import densities, posterior
from mcbn_jax._math.moments import as_vectors, outer
from mcbn_jax._math.posterior import Features, Posterior, Predicted
from mcbn_jax.likelihoods._correlated import Correlated
from mcbn_jax.likelihoods._protocol import Likelihood
from mcbn_jax.likelihoods._reducers import AllDraws, prediction_of, summary_of
from mcbn_jax.likelihoods._regression import Gaussian, Heteroscedastic, Regression
from mcbn_jax.network import Stats
from mcbn_jax.predictions import RegressionPrediction

_FIT_FIELDS = tuple(each.name for each in dataclasses.fields(Posterior))
_POSITIVE = ("unit", "precisions", "novelty_precisions", "novelty_limits", "novelty_edge")
_VARIANCE_WEIGHTS = ("plain_scales", "scales", "novelty_scale")
_REFIT = "Pass the draws that `calibration.condition` was given, or call it again with these."


class Conditioned(Posterior, Correlated, Likelihood[RegressionPrediction]):
    """Regression by draws that are conditioned on the training data. An extension to the paper.

    `calibration.condition` makes it. It belongs to the draws that it was fitted for, in their
    order: an eager call refuses others, and a traced one gives NaN. `summarize` sees no draws,
    and can check only their number. The fitted arrays have a leading axis of outputs, and hold no
    training row.

    Attributes:
        is_conditioned: For each output, False if validation showed no gain over the plain fit,
            which it then keeps.
        heteroscedastic: Whether the model returns `(mean, variance)`.
        columns: If it was fitted on frames, the names of their columns. `predict` then takes a
            frame's columns by name.
        is_linearized: Whether it was fitted on a network from `linearize`. It suits no other, so
            `predict` then linearizes the network that it is given.
        correlation: As in `Gaussian`.
        correlated_share: As in `Gaussian`.
    """

    draw_checksums: Float[AnyArray, "T 2"]
    heteroscedastic: bool = field(default=False, metadata={"static": True})
    columns: Columns = field(default=(), metadata={"static": True})
    is_linearized: bool = field(default=False, metadata={"static": True})

    def __post_init__(self) -> None:
        """Checks the arrays, which may come from a file, and puts them on the device."""
        for name, shape in self._wanted_shapes().items():
            with collecting():  # That fitted numbers lie close together is no fault of the user's.
                value = as_float(getattr(self, name), name)
            if value.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, but has {value.shape}.")
            if is_concrete(value) and not _is_in_range(name, np.asarray(value)):
                raise ValueError(f"{name} is out of range. Make it with `calibration.condition`.")
            object.__setattr__(
                self, name, value.astype(bool) if name == "is_conditioned" else value
            )
        self._settle_correlation()

    def _wanted_shapes(self) -> dict[str, Shape]:
        if np.ndim(self.weights) != 2:
            raise ValueError(f"weights must have two axes, but has shape {np.shape(self.weights)}.")
        outputs, draws = np.shape(self.weights)
        of_one_output: dict[str, Shape] = {
            "plain_scales": (2,),
            "basis": (draws, draws),
            "precisions": (draws,),
            "weights": (draws,),
            "knots": (posterior.NUM_KNOTS,),
            "noise_weights": (posterior.num_noise_inputs(draws),),
            "noise_limits": (2,),
            "scales": (4,),
            "novelty_precisions": (draws,),
            "novelty_limits": (2,),
        }
        stacked = {name: (outputs, *of_one_output.get(name, ())) for name in _FIT_FIELDS}
        return stacked | {"draw_checksums": (draws, 2)}

    @property
    def _unfitted(self) -> Regression:
        return Heteroscedastic() if self.heteroscedastic else Gaussian(1.0)

    @property
    def _columns(self) -> Columns:
        return self.columns

    def _with_variances_times(self, factors: Float[np.ndarray, " D"]) -> Self:
        weights = {
            name: (np.asarray(getattr(self, name)).T * factors).T for name in _VARIANCE_WEIGHTS
        }
        return dataclasses.replace(self, **weights)

    def _check_count(self, count: int, name: str) -> None:
        if count != len(self.draw_checksums):
            raise ValueError(
                f"{name} holds {count} draws, but this Conditioned was fitted for "
                f"{len(self.draw_checksums)}. {_REFIT}"
            )

    def _for_draws(self, stats: Stats) -> Self:
        self._check_count(as_draws(stats)[1], "stats")
        matches = are_its_draws(self, self.draw_checksums, stats)
        if not is_concrete(matches):
            return pytrees.with_values(self, unit=jnp.where(matches, self.unit, jnp.nan))
        if not matches:
            raise ValueError(
                "stats are not the draws that this Conditioned was fitted for: they were drawn "
                f"again, moved or reordered. {_REFIT}"
            )
        return self

    def _read(self, samples: Samples) -> Samples:
        if isinstance(samples, tuple | list) and self.heteroscedastic:
            return self._unfitted._read(samples)
        if self.heteroscedastic or isinstance(samples, tuple | dict):
            raise self._other_outputs(samples)
        return self._unfitted._read(samples)

    def _other_outputs(self, outputs: Outputs) -> TypeError:
        wanted = "(mean, variance)" if self.heteroscedastic else "one array"
        return TypeError(
            f"This Conditioned was fitted for a model that returns {wanted}, but the outputs "
            f"are a {type(outputs).__name__}. Use it with the network that it was fitted for."
        )

    def _check_model(self, shapes: Shapes, activation: str | None) -> None:
        """Refuses other outputs than those of the fit. `_read` would stack a list of them."""
        if not (self.heteroscedastic or hasattr(shapes, "dtype")):
            raise self._other_outputs(shapes)

    def _check_prediction(self, prediction: RegressionPrediction) -> None:
        if self.heteroscedastic:
            self._unfitted._check_prediction(prediction)

    def reduce(self, outputs: Outputs) -> tuple[AllDraws, PyTree]:
        """Asks for each draw's mean, and for what the draws predict before any fit.

        Args:
            outputs: What the model returns under one draw.

        Returns:
            A reducer of the means, and those of `Gaussian` or `Heteroscedastic`.
        """
        means, noise = self._unfitted.reduce(self._read(outputs))
        return AllDraws(means.values), (means, noise)

    def finish(self, reduced: tuple[Float[Array, "N ... T"], PyTree]) -> RegressionPrediction:
        """Conditions the draws.

        Args:
            reduced: The results of the pair that `reduce` returned.

        Returns:
            A Gaussian for each output.
        """
        means, of_unfitted = reduced
        means = jnp.moveaxis(means, -1, 0)
        self._check_count(len(means), "samples")
        unfitted = self._unfitted.finish(of_unfitted)
        shape = unfitted.mean.shape
        width = num_outputs(shape)
        if width != len(self.unit):
            raise ValueError(
                f"The model has {width} output(s), but this Conditioned was fitted for "
                f"{len(self.unit)}. Use it with the network that it was fitted for."
            )
        fits = Posterior(**{name: getattr(self, name) for name in _FIT_FIELDS})
        predicted = jax.vmap(self._one_output, in_axes=(0, -1, -1, -1), out_axes=-1)(
            fits,
            (means - unfitted.mean[None]).reshape(len(means), -1, width),
            unfitted.mean.reshape(-1, width),
            unfitted.aleatoric_var.reshape(-1, width),
        )
        shift, epistemic, aleatoric = (jnp.reshape(part, shape) for part in predicted)
        cov = covariance(unfitted, epistemic, aleatoric)
        prediction = RegressionPrediction(unfitted.mean + shift, epistemic, aleatoric, cov)
        return self._correlate(prediction)

    def _narrowed(self, deviations: Float[Array, "N D T"]) -> Float[Array, "N D T"]:
        """The draws' deviations times `A^(-1/2)`: their products are the posterior's covariance."""
        along = jnp.einsum("ndt,dtk->ndk", deviations, self.basis, precision="highest")
        factors = jnp.where(self.is_conditioned[:, None], self.precisions**-0.5, 1)
        return jnp.einsum("ndk,dtk->ndt", along * factors[None], self.basis, precision="highest")

    def _one_output(
        self,
        fit: Posterior,
        deviations: Float[Array, "T N"],
        mean: Float[Array, " N"],
        head: Float[Array, " N"],
    ) -> Predicted:
        """In the outputs' own units."""
        rotated = jnp.matmul(deviations.T / fit.unit, fit.basis, precision="highest")
        head = head / fit.unit**2 if self.heteroscedastic else head
        features = Features(mean / fit.unit, rotated / math.sqrt(len(deviations)), head)
        shift, epistemic, aleatoric = posterior.predict(fit, features)
        return Predicted(shift * fit.unit, epistemic * fit.unit**2, aleatoric * fit.unit**2)

    def _influence(self, samples: Samples, prediction: RegressionPrediction) -> dict[str, Array]:
        raise TypeError(
            "standard_error does not apply to a Conditioned, since other draws need another fit. "
            "Call `calibration.condition` on several sets of draws, and compare the predictions."
        )

    def _mixture_log_probs(self, samples: Samples, y: ArrayLike, where: ArrayLike | None) -> Masked:
        """The posterior is one Gaussian, not a mixture over the draws."""
        shape = jax.tree.leaves(samples)[0].shape[1:]
        return self._density(samples, read_values(y, shape, where))

    @jit()
    def _density(self, samples: Samples, targets: Targets) -> Masked:
        prediction = prediction_of(self, summary_of(self, samples, None, False), length(samples))
        y, mask = targets.as_values(prediction.mean.shape)
        error = jnp.where(mask, y - prediction.mean, 0)
        return Masked(densities.normal_log_density(error, jnp.where(mask, prediction.var, 1)), mask)

    __hash__ = object.__hash__  # `are_its_draws` knows it by its identity.

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        flags = self.is_conditioned
        if not isinstance(flags, jax.Array | np.ndarray) or not is_concrete(flags):
            return "Conditioned(...)"
        return (
            f"Conditioned({len(self.draw_checksums)} draws, {np.count_nonzero(flags)} of "
            f"{flags.size} output(s) conditioned)"
        )


def _is_in_range(name: str, values: np.ndarray) -> bool:
    if name in _POSITIVE and (values <= 0).any():
        return False
    if name in _VARIANCE_WEIGHTS and (values < 0).any():
        return False
    return bool(np.isfinite(values).all())


def covariance(unfitted: RegressionPrediction, epistemic: Array, aleatoric: Array) -> Array | None:
    """Each output is fitted alone, so the outputs keep the draws' own correlation."""
    if unfitted.cov is None:
        return None
    spread = unfitted.epistemic_var
    stretch = densities.safe_sqrt(epistemic / jnp.where(spread == 0, 1, spread))
    diagonal = jnp.broadcast_to(jnp.eye(unfitted.cov.shape[-1], dtype=bool), unfitted.cov.shape)
    var = as_vectors(epistemic + aleatoric)[..., None]
    return jnp.where(diagonal, var, outer(stretch) * unfitted.cov)


def conditioned_heads(likelihood: Likelihood) -> list[Conditioned]:
    heads = jax.tree.leaves(likelihood, lambda node: isinstance(node, Conditioned))
    return [head for head in heads if isinstance(head, Conditioned)]
