"""Recognises typed random keys, which NumPy cannot hold."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_key_dtype(dtype: Any) -> bool:
    # Nearly every dtype is NumPy's, and asking JAX is slow.
    return not isinstance(dtype, np.dtype) and jnp.issubdtype(
        dtype, jax.dtypes.prng_key
    )


def is_key(value: Any) -> bool:
    return is_key_dtype(value.dtype)
