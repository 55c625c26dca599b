"""How a kernel's misuse of memory is made to show."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike


def garbage(dtype: DTypeLike) -> np.ndarray[tuple[()], np.dtype[np.generic]]:
    """Returns what memory holds before it is written. It is negative if it can be."""
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)  # type: ignore[no-untyped-call]
        if jax.config.jax_pallas_poison_buffers:  # A TPU then sets only the top bit.
            return np.array(int(limits.min) or int(limits.max) // 2 + 1, dtype)
        # A limit itself would wrap around to zero when it is counted up or doubled.
        return np.array(int(limits.min or limits.max) * 2 // 3 | 1, dtype)
    return np.array(np.nan, dtype)


def raise_unless(ok: ArrayLike, text: Callable[..., str], *values: ArrayLike) -> None:
    def fail(*known: jax.Array) -> None:
        raise IndexError(text(*map(int, known)))

    lax.cond(ok, lambda: None, lambda: jax.debug.callback(fail, *values))
