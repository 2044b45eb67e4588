"""Models composed of one to four parts are exact, or refused.

The oracle is the framework's own training call on the same model with its dropout rates at 0.

By default this runs the most telling models and a few random ones. The environment variable
MCBN_EXAMPLES sets the number of random models for each framework. It also turns on the shrinking
of a failing model, and the tests of every part alone:

    MCBN_EXAMPLES=300 pytest tests/adapters/composed
    MCBN_EXAMPLES=1 pytest tests/adapters/composed -k "alone and linen and ghost_halves"
"""

import itertools
import os
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import mcbn_jax as mcbn
from tests.adapters.composed import equinox_parts, haiku_parts, keras_parts, linen_parts, nnx_parts
from tests.adapters.composed.parts import ARITHMETIC, SUPPORTED, WIDTH
from tests.helpers import KEY, normal, rows_add_up

pytestmark = pytest.mark.usefixtures("rank_promotion")

FRAMEWORKS = {
    "linen": linen_parts,
    "nnx": nnx_parts,
    "haiku": haiku_parts,
    "equinox": equinox_parts,
    "keras": keras_parts,
}
LONG_RUN = "MCBN_EXAMPLES" in os.environ
NUM_EXAMPLES = int(os.environ.get("MCBN_EXAMPLES", "3"))
RATE = 0.4
TOLERANCE = 1e-3  # Relative to the spread of the outputs.

TELLING = {
    "linen": [
        "frozen_by_model_field scan_stacked masked drop_path_by_hand",
        "dropout scale_in_training plain",
        "ghost_chunks",
        "ghost_vmap",
        "bridged_live plain",
        "longer_scan_in_training",
    ],
    "nnx": [
        "frozen_by_model_field shared nested",
        "dropout scale_by_attribute plain",
        "ghost_halves",
        "bridged_live plain",
        "mask_changes_calls",
    ],
    "haiku": [
        "frozen_by_argument scan_carried dropout",
        "plain activation_in_training dropout",
        "ghost_reshape",
        "hand_written plain",
    ],
    "equinox": [
        "frozen_by_attribute chosen_by_isinstance dropout",
        "dropout scale_in_training plain",
        "second_call_in_training",
        "hand_written plain",
    ],
    "keras": [
        "frozen_by_argument nested shared masked",
        "dropout activation_in_training plain",
        "ghost_chunks",
        "hand_written plain",
        "auxiliary_head plain",
    ],
}


@dataclass(frozen=True)
class Recipe:
    """All that decides a model and its batch. Pass a printed one to `verify` to run it again."""

    framework: str
    names: tuple[str, ...]
    num_rows: int = 8
    seed: int = 0

    @property
    def parts(self):
        return [FRAMEWORKS[self.framework].PARTS[name] for name in self.names]

    @property
    def batch(self):
        return normal(self.num_rows, WIDTH)

    def build(self, rate):
        return FRAMEWORKS[self.framework].build(self.parts, rate, self.seed)


def with_a_live_layer(framework, names):
    """MCBN does not apply without one, and NNX and Equinox would take the model for `eval()`ed."""
    known = FRAMEWORKS[framework].PARTS
    if any(known[name].live for name in names):
        return tuple(names)
    return (*names[:3], "plain")


@st.composite
def recipes(draw, framework):
    """Most have one doubtful part at most, since the refusal of one would hide a second."""
    known = FRAMEWORKS[framework].PARTS
    supported = st.sampled_from([name for name in known if known[name].kind is SUPPORTED])
    arithmetic = st.sampled_from([name for name in known if known[name].kind is ARITHMETIC])
    anything = st.sampled_from(list(known))
    others = draw(st.sampled_from([supported, supported, supported, anything]))
    first = draw(st.sampled_from([supported, anything, anything, arithmetic]))
    names = [draw(first), *draw(st.lists(others, max_size=3))]
    names = draw(st.permutations(names))
    num_rows = draw(st.sampled_from([8, 12]))
    seed = draw(st.integers(0, 99))
    return Recipe(framework, with_a_live_layer(framework, names), num_rows, seed)


def gap(found, expected):
    assert found.shape == expected.shape
    expected = np.asarray(expected)
    return np.abs(np.asarray(found) - expected).max() / expected.std()


def replay(net, params, batch):
    """The outputs under the statistics of this very batch, since a draw takes all of its rows."""
    stats = mcbn.sample_stats(KEY, net, params, batch, batch_size=len(batch), num_samples=1)
    return np.asarray(mcbn.sample_outputs(net, params, stats, batch))[0]


def verify(recipe):
    kinds = {part.kind for part in recipe.parts}
    may_refuse = kinds != {SUPPORTED}
    model = recipe.build(RATE)

    try:
        net, params = model.wrap()
        outputs = replay(net, params, recipe.batch)
    except (ValueError, TypeError) as refusal:
        assert may_refuse, f"{recipe} is supported, but was refused: {refusal}"
        return

    expected = recipe.build(0.0).run(recipe.batch, True)
    error = gap(outputs, expected)
    exact = error < TOLERANCE
    assert exact or ARITHMETIC in kinds, f"{recipe} is off by {error:.2g}, unrefused before check."

    try:
        report = mcbn.check(net, params, recipe.batch)
    except (ValueError, TypeError) as refusal:
        assert may_refuse, f"{recipe} is supported, but check refused it: {refusal}"
        return
    assert exact, f"{recipe} is off by {error:.2g}, and check passed it."

    if "local_stats_in_inference" not in recipe.names:  # It uses no running statistics there.
        standard = mcbn.running_stats(net, params, recipe.batch)
        inferred = mcbn.sample_outputs(net, params, standard, recipe.batch)[0]
        expected = model.run(recipe.batch, False)
        assert gap(inferred, expected) < TOLERANCE, f"{recipe} infers otherwise."
    if not may_refuse and not any("masked" in name for name in recipe.names):
        rows_add_up(net, params, recipe.batch, TOLERANCE)

    stochastic = {key.partition("#")[0] for key in report.stochastic}
    listed = [*sorted(stochastic), *report.frozen]
    num_norms = sum(part.norms for part in recipe.parts)
    assert len(listed) == num_norms, f"{recipe} has {num_norms} layers, but check lists {listed}."


@pytest.mark.parametrize(
    ("framework", "names"),
    [(framework, names) for framework in TELLING for names in TELLING[framework]],
)
def test_a_telling_model_is_exact_or_refused(framework, names):
    verify(Recipe(framework, tuple(names.split())))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_random_model_is_exact_or_refused(framework):
    phases = [Phase.generate, Phase.shrink] if LONG_RUN else [Phase.generate]
    counter = itertools.count(1)

    @settings(max_examples=NUM_EXAMPLES, derandomize=True, phases=phases)
    @given(recipes(framework))
    def holds(recipe):
        if next(counter) % 50 == 0:
            jax.clear_caches()  # Or a long run would keep thousands of programs.
        verify(recipe)

    holds()


@pytest.mark.parametrize(
    ("framework", "name"),
    [(framework, name) for framework in FRAMEWORKS for name in FRAMEWORKS[framework].PARTS],
)
class TestEachPartAlone:
    __test__ = LONG_RUN

    def test_the_framework_runs_it(self, framework, name):
        """An error in a part could otherwise pass for a refusal."""
        recipe = Recipe(framework, with_a_live_layer(framework, [name]), num_rows=12)
        model = recipe.build(RATE)
        twin = recipe.build(0.0)
        assert np.isfinite(model.run(recipe.batch, True)).all()
        assert np.isfinite(twin.run(recipe.batch, True)).all()
        # With dropout off the two are one model, or the oracle would be another model's.
        assert gap(model.run(recipe.batch, False), twin.run(recipe.batch, False)) < TOLERANCE

    def test_it_is_exact_or_refused(self, framework, name):
        verify(Recipe(framework, with_a_live_layer(framework, [name])))
