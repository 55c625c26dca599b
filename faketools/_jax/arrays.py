"""Makes arrays from host values without compiling, and keeps their weak type."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from faketools._jax.lookup import member
from faketools._jax.names import private
from faketools._jax.releases import single_device_sharding
from faketools._jax.tracers import concrete_array_type
from faketools._util.prng_keys import is_key


def from_host(
    pieces: Sequence[NDArray[np.generic]],
    shape: tuple[int, ...],
    *,
    weak_type: bool,
    sharding: jax.NamedSharding | None = None,
) -> jax.Array:
    """Puts one piece on each device of `sharding`; the array may share their memory.

    With no sharding, the only piece becomes uncommitted, on the default device.
    """
    aval = jax.core.ShapedArray(shape, pieces[0].dtype, weak_type)
    put: Callable[..., jax.Array] = private.batched_device_put
    if sharding is None:
        device = private.get_default_device()
        alone = single_device_sharding(device)
        return put(aval, alone, pieces, [device], committed=False)
    aval = private.update_aval_with_sharding(aval, sharding)
    return put(aval, sharding, pieces, list(sharding.mesh.devices.flat))


def committed_positions(values: Sequence[Any]) -> list[int]:
    """Says which values are arrays committed to devices. It is on a hot path."""
    plain: Any = concrete_array_type()
    return [
        i
        for i, value in enumerate(values)
        if (
            value._committed
            if type(value) is plain
            else not isinstance(value, jax.core.Tracer)
            and getattr(value, "committed", False)
        )
    ]


def is_split_in_order(array: jax.Array, axis: int, count: int) -> bool:
    """Whether an array's i-th device, of `count`, holds its i-th slice along `axis`."""
    spec = jax.P(*[None] * axis, "devices")
    wanted = jax.NamedSharding(jax.sharding.AbstractMesh((count,), ("devices",)), spec)
    both = (each._to_xla_hlo_sharding(array.ndim) for each in (wanted, array.sharding))
    return bool(private.are_hlo_shardings_equal(*both))


def as_keys(data: jax.Array, dtype: object) -> jax.Array:
    """Wraps key data as keys of `dtype`, which JAX 0.9's `wrap_key_data` lacks."""
    return jax.random.wrap_key_data(data, impl=member(dtype, "_impl"))


def uncommitted_copy(array: jax.Array) -> jax.Array:
    """Gathers `array` on the default device, where it combines with any other."""
    if is_key(array):
        data = uncommitted_copy(jax.random.key_data(array))
        return as_keys(data, array.dtype)
    with jax.transfer_guard("allow"):  # Real devices would move nothing.
        return from_host(
            [np.array(array)], array.shape, weak_type=jax.typeof(array).weak_type
        )


def has_one_buffer(array: object) -> bool:
    """Says whether every shard is a slice of `np.asarray(array)`, so copies are equal.

    It takes key arrays too. False says nothing: the shards must then be read.
    """
    return getattr(getattr(array, "_base_array", array), "is_one_buffer", False) is True
