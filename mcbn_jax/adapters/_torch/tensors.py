"""Copying values between PyTorch and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from mcbn_jax._base.types import AnyArray
from mcbn_jax._checks.errors import ModelError
from mcbn_jax._data.arrays import narrowed


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    try:
        return jnp.dtype(name)
    except TypeError:
        raise ModelError(
            f"The module uses {dtype}, which JAX does not have. Pass its floating-point version."
        ) from None


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """JAX narrows 64-bit types, unless `jax_enable_x64` is set."""
    return np.dtype(jax.dtypes.canonicalize_dtype(numpy_dtype(dtype)))


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def to_numpy(tensor: torch.Tensor, name: str) -> np.ndarray:
    """A copy, which later changes to the tensor do not reach. No value of 64 bits may be lost."""
    readable = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    values = narrowed(readable.numpy(force=True), name)
    return np.array(values, jax_dtype(tensor.dtype), order="C")


def to_torch(array: AnyArray, dtype: torch.dtype) -> torch.Tensor:
    readable = np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None)
    return torch.from_numpy(readable).to(dtype)
