"""Makes, moves and assembles arrays, and keeps their weak and unreduced types."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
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


def resharded(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Like `jax.device_put`, but it sums over the axes that stop being unreduced."""
    typed, spec = jax.typeof(array).sharding.spec, sharding.spec
    if not (typed.unreduced or typed.reduced or spec.unreduced or spec.reduced):
        result: jax.Array = jax.device_put(array, sharding)
        return result
    if typed == spec._normalized_spec_for_aval(array.ndim) and array.committed:
        return array
    with (
        jax.disable_jit(False),
        jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh),
    ):
        result = jax.reshard(array, sharding)
    return result


def assembled(
    aval: jax.core.ShapedArray,
    sharding: NamedSharding,
    pieces: Mapping[jax.Device, jax.Array],
) -> jax.Array:
    """Returns the array of type `aval` that has the given piece on each device."""
    if is_key(aval):
        data = {device: jax.random.key_data(key) for device, key in pieces.items()}
        some = next(iter(data.values()))
        shape = (*aval.shape, *some.shape[aval.ndim :])
        whole = assembled(jax.core.ShapedArray(shape, some.dtype), sharding, data)
        return jax.random.wrap_key_data(whole, dtype=aval.dtype)
    # Newer releases store unreduced parts along leading dimensions of a plain array.
    (stored,) = aval.lo_ty()
    assert isinstance(stored, jax.core.ShapedArray)
    if extra := stored.ndim - aval.ndim:
        leading, spec = stored.sharding.spec.partitions[:extra], sharding.spec
        sharding = sharding.update(
            spec=jax.P(*leading, *spec.partitions, reduced=spec.reduced)
        )
        pieces = {device: x[(None,) * extra] for device, x in pieces.items()}
    array = jax.make_array_from_single_device_arrays(
        stored.shape, sharding, jax.device_put(list(pieces.values()), list(pieces))
    )
    result: jax.Array = aval.raise_val(as_weak(array) if aval.weak_type else array)
    return result


def as_weak(array: jax.Array) -> jax.Array:
    convert = private.convert_element_type
    result: jax.Array = convert(array, array.dtype, weak_type=True)
    return result
