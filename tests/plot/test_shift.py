import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mcbn_jax import plot
from mcbn_jax.shift import Detection
from tests.helpers import close

P_VALUES = [0.5, 0.05, 0.2, 0.001]
# The order of the pass is not that of the alphabet, into which JAX sorts a dict.
ONE = Detection(p_value=0.5, by_layer={"block": -1.0, "stem": 4.0}, layers=("stem", "block"))
SEVERAL = [dataclasses.replace(ONE, p_value=p) for p in P_VALUES]


def stacked():
    return jax.tree.map(lambda *leaves: jnp.array(leaves), *SEVERAL)


def test_p_values_at_or_below_the_level_are_alarms(ax):
    for given in (SEVERAL, iter(SEVERAL), stacked(), P_VALUES, np.array(P_VALUES)):
        ax.clear()
        curve, alarms, level = plot.p_values(given, level=0.06, ax=ax).lines
        close(curve.get_xydata(), list(enumerate(P_VALUES)))
        close(alarms.get_xydata(), [[1, 0.05], [3, 0.001]])
        assert list(level.get_ydata()) == [0.06, 0.06]
    assert ax.get_yscale() == "log"
    for given in (P_VALUES, stacked()):  # In float32, 0.05 rounds up.
        close(plot.p_values(given).lines[1].get_xdata(), [1, 3])


def test_layers_run_downwards_in_the_order_of_the_pass(ax):
    plot.shift_by_layer(ONE, ax=ax)
    assert [bar.get_width() for bar in ax.patches] == [4, -1]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["stem", "block"]
    assert ax.yaxis_inverted()


def test_a_deep_network_has_every_bar_but_fewer_names(ax):
    layers = tuple(f"norm_{i}" for i in range(100))
    deep = dataclasses.replace(ONE, by_layer=dict.fromkeys(layers, 1.0), layers=layers)
    new = plot.shift_by_layer(deep)
    assert len(new.patches) == 100
    assert tuple(label.get_text() for label in new.get_yticklabels()) == layers[::2]


def test_refusals():
    with pytest.raises(ValueError, match="level must be between 0 and 1"):
        plot.p_values(P_VALUES, level=5)
    with pytest.raises(ValueError, match="one p-value for each batch"):
        plot.p_values([P_VALUES])
    with pytest.raises(ValueError, match="no p-values"):
        plot.p_values([0.5, 3.0])
    with pytest.raises(TypeError, match="one result of"):
        plot.shift_by_layer(SEVERAL)
    with pytest.raises(ValueError, match="several batches"):
        plot.shift_by_layer(stacked())
