import jax

from mcbn_jax._engine.staging import Varies
from tests.engine.staging.programs import function, names, program_of


def test_calls_are_inlined_in_order():
    assert names(program_of(function).steps) == ["exp", "sin", "add", "tanh", "cosh", "mul"]


def test_each_value_knows_what_it_varies_by():
    varies = {step.name: step.outputs[0].varies for step in program_of(function).steps}
    assert varies["exp"] == Varies.NEVER
    assert varies["sin"] == Varies.BY_DRAW
    assert varies["tanh"] == Varies.BY_ROW
    assert varies["mul"] == Varies.BY_BOTH


def test_the_result_keeps_its_pytree_and_points_to_its_step():
    program = program_of(function)
    assert program.shapes["y"].shape == (2, 3)
    assert [value.step.name for value in program.outputs] == ["mul"]


def test_a_loop_stays_one_step():
    def looping(stats, x):
        return jax.lax.scan(lambda total, row: (total + row, None), stats, x)[0]

    (step,) = program_of(looping).steps
    assert step.name == "scan"
    assert [inner.name for inner in step.equation.nested()] == ["add"]
