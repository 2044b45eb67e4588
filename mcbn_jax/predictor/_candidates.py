"""The ways to predict that `fit` chooses among, each calibrated on the tuning rows."""

import abc
import enum
from dataclasses import dataclass
from typing import NamedTuple

from mcbn_jax._base.types import Inputs
from mcbn_jax._base.warn import Caution
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.network import Stats
from mcbn_jax.predictions import Prediction
from mcbn_jax.predictor._model import Model, in_pieces
from mcbn_jax.predictor._scores import Scores
from mcbn_jax.predictor._validation import Rows

_CONDITIONING_PARAMETERS = 3  # It fits about this many more numbers than the other candidates.
NOT_FINITE = (
    "The model's outputs on x_val are not all finite, so nothing can be fitted. Check params for "
    "NaN, or mask those targets with `where=`."
)


class Kind(enum.IntEnum):
    """Saved files hold these numbers."""

    STANDARD = 0
    PLAIN = 1
    RECENTERED = 2
    CONDITIONED = 3

    @property
    def label(self) -> str:
        return "standard pass" if self is Kind.STANDARD else f"{self.name.lower()} draws"

    def charge(self, num_rows: int) -> float:
        """How far its mean NLL on the tuning rows flatters it, as in Akaike's criterion."""
        return _CONDITIONING_PARAMETERS / num_rows if self is Kind.CONDITIONED else 0.0


class Candidate(NamedTuple):
    """A calibrated way to predict.

    Attributes:
        kind: Which one it is.
        stats: Its draws.
        likelihood: Its likelihood, in the units of the model's outputs.
        scores: Its scores on the tuning rows, in the targets' units.
        cautions: What calibrating it warned of. The user hears of it only if it is chosen.
        is_restrained: Whether its temperature was kept from falling as far as the rows suggest.
    """

    kind: Kind
    stats: Stats
    likelihood: Likelihood
    scores: Scores
    cautions: tuple[Caution, ...] = ()
    is_restrained: bool = False


@dataclass(frozen=True)
class Tuner(abc.ABC):
    """Calibrates candidates. There is a subclass for each task.

    Attributes:
        model: The network.
        rows: The tuning rows.
        piece: How many rows each call of the network takes.
    """

    model: Model
    rows: Rows
    piece: int

    @abc.abstractmethod
    def calibrate(self, kind: Kind, stats: Stats, standard: Candidate | None) -> Candidate:
        """The candidate with these draws. `standard` is None while that one is calibrated."""

    def predict(self, stats: Stats, likelihood: Likelihood, x: Inputs) -> Prediction:
        """On the host, and in the units of the model's outputs."""
        net, params, keywords = self.model
        return in_pieces(
            lambda rows: predict(net, params, stats, rows, likelihood, **keywords), x, self.piece
        )
