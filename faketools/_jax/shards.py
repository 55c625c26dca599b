"""Moves and assembles arrays on a mesh, also those that are reduced or unreduced."""

from collections.abc import Mapping

import jax
from jax.sharding import NamedSharding

from faketools._jax.names import private
from faketools._util.prng_keys import is_key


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
