import jax
import jax.numpy as jnp

from mcbn_jax._fitting.newton import minimize
from tests.helpers import close


@jax.jit
def best(squares):
    """Each log variance has its minimum at the log of its squared error."""
    reach = jnp.full(2, 5.0)

    def loss(point, squares):
        return (point + squares * jnp.exp(-point)).sum()

    return minimize(loss, squares, jnp.array([[4.0, 4.0], [-4.0, 0.0]]), -reach, reach)


def test_it_finds_the_minimum_or_the_bound():
    close(best(jnp.array([3.0, 0.0])), [jnp.log(3.0), -5.0])


def test_the_minimum_is_differentiable_in_the_data():
    close(jax.jacobian(best)(jnp.array([4.0, 0.0])), [[0.25, 0.0], [0.0, 0.0]])


def test_it_has_a_forward_derivative_too():
    squares = jnp.array([4.0, 2.0])
    close(jax.jacfwd(best)(squares), jnp.diag(1 / squares))
