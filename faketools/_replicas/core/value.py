"""A value of all replicas, as it enters or leaves a map."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from faketools._jax import jaxprs, meshes
from faketools._jax.arrays import as_keys
from faketools._jax.types import Aval
from faketools._util.prng_keys import is_key


class Value(NamedTuple):
    array: jax.Array
    # Whether axis 0 is the replica. If not, all replicas share `array`.
    stacked: bool = False

    def per_replica(self, size: int) -> jax.Array:
        return self.array if self.stacked else lax.broadcast(self.array, (size,))

    def of_first(self) -> jax.Array:
        return (
            lax.index_in_dim(self.array, 0, keepdims=False)
            if self.stacked
            else self.array
        )


def zeros(aval: Aval) -> jax.Array:
    """Returns zeros of a replica's type, without its mesh. Keys and tokens work too."""
    if jaxprs.is_token(aval):
        token: jax.Array = lax.create_token()
        return token
    aval = meshes.retyped(aval, meshes.of_array(aval).shape)
    if not is_key(aval):
        return ad.zeros_like_aval(aval)
    data = jax.eval_shape(
        jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    )
    return as_keys(jnp.zeros(data.shape, data.dtype), aval.dtype)


def _is_plain(value: object) -> bool:
    return not isinstance(value, jax.core.Tracer)


def stack(rows: Sequence[jax.Array]) -> jax.Array:
    """`jnp.stack`, by way of NumPy where it can, which compiles nothing."""
    if is_key(first := jax.typeof(rows[0])):
        # `jax.debug_key_reuse` would count stacking a key as using it.
        data = stack([jax.random.key_data(row) for row in rows])
        return as_keys(data, first.dtype)
    if all(map(_is_plain, rows)):
        on_host = np.stack([np.asarray(row, jax.typeof(row).dtype) for row in rows])
        stacked: jax.Array = jax.device_put(on_host)
        return stacked
    return jnp.stack(rows)


def unstack(stacked: jax.Array) -> list[jax.Array]:
    """The inverse of `stack`."""
    if is_key(jax.typeof(stacked)):
        rows = unstack(jax.random.key_data(stacked))
        return [as_keys(row, stacked.dtype) for row in rows]
    if _is_plain(stacked):
        return list(jax.device_put([np.array(row) for row in np.asarray(stacked)]))
    return list(jnp.unstack(stacked))
