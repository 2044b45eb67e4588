"""Complex numbers and Fourier transforms, into which PyTorch decomposes `stft` and `torch.fft`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax.adapters._torch.operators.elementwise import broadcasting
from mcbn_jax.adapters._torch.operators.registry import Ints, implements

# By PyTorch's `normalization`: no division, by the root of the length, and by the length.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = _FORWARD_NORMS[::-1]

implements("_conj")(jnp.conj)
implements("angle")(jnp.angle)
implements("complex")(broadcasting(jax.lax.complex))


@implements("polar")
@broadcasting
def polar(size: Array, angle: Array) -> Array:
    return jax.lax.complex(size * jnp.cos(angle), size * jnp.sin(angle))


@implements("view_as_real")
def as_pairs(x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1)


@implements("view_as_complex")
def from_pairs(x: Array) -> Array:
    return jax.lax.complex(x[..., 0], x[..., 1])


@implements("_fft_c2c")
def transform(x: Array, dim: Ints, normalization: int, forward: bool) -> Array:
    if forward:
        return jnp.fft.fftn(x, axes=dim, norm=_FORWARD_NORMS[normalization])
    return jnp.fft.ifftn(x, axes=dim, norm=_INVERSE_NORMS[normalization])


@implements("_fft_r2c")
def transform_real(x: Array, dim: Ints, normalization: int, onesided: bool) -> Array:
    function = jnp.fft.rfftn if onesided else jnp.fft.fftn
    return function(x, axes=dim, norm=_FORWARD_NORMS[normalization])


@implements("_fft_c2r")
def invert_to_real(x: Array, dim: Ints, normalization: int, last_dim_size: int) -> Array:
    lengths = [*(x.shape[axis] for axis in dim[:-1]), last_dim_size]
    return jnp.fft.irfftn(x, lengths, dim, _INVERSE_NORMS[normalization])
