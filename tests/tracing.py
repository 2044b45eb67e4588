"""Reading how a call would run from its traced program, since results do not show it."""

import jax
from jax.extend.core import jaxprs_in_params

import mcbn_jax as mcbn


def untraced(net):
    """The same network under a new identity, so that it shares no cached trace with any other.

    `jit` does not know that a test has changed the platform. It would serve the test an earlier
    trace for the CPU, or serve later tests the trace for an accelerator.
    """
    return mcbn.from_functions(lambda *args: net.batch_stats(*args), lambda *args: net.apply(*args))


def equations(jaxpr):
    """All equations, with those inside loops and calls."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def products(jaxpr):
    return [eqn for eqn in equations(jaxpr) if eqn.primitive.name == "dot_general"]


def loop_lengths(jaxpr):
    """How many steps each loop takes that holds a matrix product, from the outermost in."""
    loops = [eqn for eqn in equations(jaxpr) if eqn.primitive.name == "scan"]
    return [loop.params["length"] for loop in loops if products(loop.params["jaxpr"].jaxpr)]


def jaxpr_of(function, *args):
    # `function` may have been traced for another platform; the wrapper has no trace in the cache.
    return jax.make_jaxpr(lambda *args: function(*args))(*args).jaxpr
