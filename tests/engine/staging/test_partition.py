import jax
import jax.numpy as jnp

from mcbn_jax._engine.staging import partition, undivided
from tests.engine.staging.programs import function, names, program_of


def stages(parts):
    return {name: names(stage.steps) for name, stage in parts._asdict().items()}


def test_each_step_runs_as_seldom_as_it_can_and_an_unused_one_never():
    assert stages(partition(program_of(function))) == {
        "once": ["exp"],
        "per_draw": ["sin"],
        "per_row": ["add", "tanh"],
        "per_pair": ["mul"],
    }


def test_a_broadcast_is_left_to_its_reader():
    (stored,) = partition(program_of(function)).per_draw.outputs
    assert stored.type.shape == (3,)


def test_nothing_larger_than_a_statistic_is_stored_for_each_draw():
    def folded(stats, x):
        return x @ (jnp.ones((3, 3)) * jnp.sin(stats)[None])

    found = stages(partition(program_of(folded)))
    assert (found["per_draw"], found["per_pair"]) == (["sin"], ["mul", "dot_general"])


def test_with_an_effect_every_step_stays_in_the_inner_loop():
    def noisy(stats, x):
        jax.debug.callback(lambda _: None, stats)
        return function(stats, x)

    program = program_of(noisy)
    assert partition(program).per_pair.steps == program.steps == undivided(program).per_pair.steps
