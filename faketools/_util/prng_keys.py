"""Recognises typed random keys, which NumPy cannot hold."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


class _HasDtype(Protocol):
    @property
    def dtype(self) -> DTypeLike: ...


def is_key_dtype(dtype: DTypeLike) -> bool:
    # Nearly every dtype is NumPy's, and asking JAX is slow.
    return not isinstance(dtype, np.dtype) and jnp.issubdtype(
        dtype, jax.dtypes.prng_key
    )


def is_key(value: _HasDtype) -> bool:
    return is_key_dtype(value.dtype)
