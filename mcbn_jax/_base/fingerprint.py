"""A hash of what a traced function computes."""

import hashlib
import uuid
from collections.abc import Iterable, Iterator, Sequence

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import ArrayType, Body, Constant, Variable, is_tracer


def fingerprint(*bodies: Body) -> str:
    """Equal for the same operations on the same constants, and for nothing else."""
    digest = hashlib.sha256()
    for body in bodies:
        for part in _parts(body):
            digest.update(part if isinstance(part, bytes) else part.encode())
    return digest.hexdigest()


def _parts(body: Body) -> Iterator[str | bytes]:
    numbers: dict[Variable, int] = {}

    def define(variables: Sequence[Variable]) -> str:
        for variable in variables:
            numbers[variable] = len(numbers)
        return str([_describe(variable.aval) for variable in variables])

    def read(operands: Iterable[Variable | Constant]) -> Iterator[str | bytes]:
        for operand in operands:
            if not isinstance(operand, Constant):
                yield f"${numbers[operand]}"
            elif is_tracer(operand.array):
                yield uuid.uuid4().bytes  # Its value is unknown, so it equals no other.
            else:
                yield _describe(operand.aval)
                yield jax_internals.host_bytes(operand.array)

    yield define([*body.constants, *body.inputs])
    yield from read(body.constants.values())
    for equation in body.equations:
        yield equation.settings()
        yield from read(equation.inputs)
        for inner in equation.bodies():
            yield from _parts(inner)
        yield define(equation.outputs)
    yield "return"
    yield from read(body.outputs)


def _describe(array_type: ArrayType) -> str:
    """Without the sharding. An effect's token has neither a dtype nor a shape."""
    return f"{getattr(array_type, 'dtype', '')}{getattr(array_type, 'shape', '')}"
