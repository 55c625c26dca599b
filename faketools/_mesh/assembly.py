"""Makes an array on stand-in devices from one piece for each device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import NDArray

from faketools._hardware.devices import buffer_sharding, hardware_of, on_stand_ins
from faketools._jax.hooks.array_type import on_assembly
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names, private
from faketools._jax.releases import partitions
from faketools._jax.unknowns import Aspect
from faketools._mesh.array import (
    Axes,
    Label,
    MeshArray,
    all_axes,
    buffer_of,
    from_host,
    mark_unknown,
    special_layout,
    unknown_about,
)


@contextlib.contextmanager
def assembly_on_stand_ins() -> Iterator[None]:
    with (
        wrapped(Names.batched_device_put, _batched_device_put),
        wrapped(Names.keys_from_shards, _keys_from_single_device_arrays),
        on_assembly(_is_ours, _from_single_device_arrays),
    ):
        yield


def _is_ours(sharding: Sharding) -> bool:
    """On the one real device too, a piece may be the data of a shard."""
    return hardware_of(sharding._internal_device_list[0].client) is not None


def _batched_device_put(
    original: Callable[..., object],
    aval: jax.core.ShapedArray,
    sharding: Sharding,
    xs: Sequence[jax.Array],
    devices: Sequence[jax.Device],
    committed: bool = True,
    **options: object,
) -> object:
    if not on_stand_ins(sharding):
        buffers: list[object] = [buffer_of(x) for x in xs]
        if _is_ours(sharding):
            # A CPU may go on using a NumPy array's memory. A shard or a chip does not.
            buffers = [x.copy("K") if isinstance(x, np.ndarray) else x for x in buffers]
        return original(aval, sharding, buffers, devices, committed, **options)
    return _assemble(aval, Label(sharding, committed), xs, devices)


def _assemble(
    aval: jax.core.ShapedArray,
    label: Label,
    pieces: Sequence[jax.Array],
    devices: Sequence[jax.Device],
) -> jax.Array:
    """Joins one piece for each device. Its value is that of the first copies."""
    if source := _array_of(pieces, devices, aval, label.sharding):
        return MeshArray(source[0].buffer, label)
    indices = label.sharding.devices_indices_map(aval.shape)
    whole = np.empty(aval.shape, aval.dtype)
    # To read a piece itself would count as the program's host sync.
    piece_on = dict(zip(devices, map(buffer_of, pieces), strict=True))
    first_at: dict[tuple[int | None, ...], jax.Array] = {}
    differing = {}
    with jax.transfer_guard_device_to_host("allow"):  # Real devices would move nothing.
        for device, index in indices.items():
            piece = piece_on[device]
            corner = tuple(each.start for each in index)
            if corner not in first_at:
                first_at[corner] = whole[index] = piece
            elif piece is not first_at[corner]:
                copy = np.array(piece, aval.dtype)
                if copy.tobytes() != whole[index].tobytes():
                    differing[device] = copy
    label = label._replace(unknown=unknown_about(*pieces) - {Aspect.SHARDING})
    are_in_place = all(
        isinstance(piece, jax.Array) and piece.sharding.device_set == {device}
        for piece, device in zip(pieces, devices, strict=True)
    )
    with jax.transfer_guard("allow") if are_in_place else contextlib.nullcontext():
        array = from_host(whole, aval.weak_type, label, special_layout(pieces[0]))
        if differing:
            _keep_copies(cast(MeshArray, array), whole, differing)
    return array


def _array_of(
    pieces: Sequence[jax.Array],
    devices: Sequence[jax.Device],
    aval: jax.core.ShapedArray,
    sharding: Sharding,
) -> list[MeshArray]:
    """Returns the array, if any, whose very shards these are. They share its memory."""
    origins = [x.origin if type(x) is MeshArray else None for x in pieces]
    if not origins[0] or not on_stand_ins(sharding):
        return []
    whole = origins[0].whole
    is_same = (
        all(each and each.whole is whole for each in origins)
        and not any(x.is_deleted() for x in pieces)
        and whole.is_one_buffer
        and (whole.shape, whole.weak_type) == (aval.shape, aval.weak_type)
        and whole.sharding.is_equivalent_to(sharding, whole.ndim)
        and all(x.device == d for x, d in zip(pieces, devices, strict=True))
    )
    return [whole] if is_same else []


def spread_over(array: MeshArray, axes: Axes, by_device: jax.Array) -> None:
    """Notes that what devices hold is not the same along `axes`."""
    sharding = array.sharding
    if not isinstance(sharding, jax.NamedSharding) or not (
        set(axes) <= set(all_axes(sharding.mesh))
    ):
        mark_unknown(array, frozenset({Aspect.COPIES}))
    if Aspect.COPIES in array.label.unknown:
        return
    array.by_device = buffer_of(by_device)
    array.label = array.label._replace(spread_axes=axes)
    if any(name in _split_over(sharding) for _, name, _ in axes):
        # Along such an axis each device has the shard of its own copy.
        aval = jax.core.ShapedArray(array.shape, array.dtype, array.weak_type)
        label = array.label._replace(spread_axes=())
        joined = _assemble(aval, label, array._arrays, sharding._device_assignment)
        unknown = array.label.unknown
        vars(array).clear()
        vars(array).update(vars(joined))
        mark_unknown(array, unknown)


def _split_over(sharding: Sharding) -> list[object]:
    return jax.tree.leaves(partitions(cast(jax.NamedSharding, sharding).spec))


def _keep_copies(
    array: MeshArray,
    first: NDArray[np.generic],
    others: dict[jax.Device, NDArray[np.generic]],
) -> None:
    sharding = array.sharding
    if not isinstance(sharding, jax.NamedSharding):
        mark_unknown(array, frozenset({Aspect.COPIES}))
        return
    axes = tuple(
        (position, name, size)
        for position, name, size in all_axes(sharding.mesh)
        if size > 1 and name not in _split_over(sharding)
    )
    by_device = np.broadcast_to(first, (*(a[2] for a in axes), *first.shape)).copy()
    indices = sharding.devices_indices_map(first.shape)
    for position, device in np.ndenumerate(sharding.mesh.devices):
        if device in others:
            coordinates = (position[axis[0]] for axis in axes)
            by_device[*coordinates, *indices[device]] = others[device]
    where = Label(buffer_sharding(sharding), True)
    spread_over(array, axes, from_host(by_device, array.weak_type, where))


def _from_single_device_arrays(
    aval: jax.core.ShapedArray,
    sharding: Sharding,
    pieces: list[jax.Array],
    committed: bool,
) -> jax.Array:
    label = Label(sharding, committed)
    array = _assemble(aval, label, pieces, sharding._device_assignment)
    if type(array) is MeshArray:
        # Real pieces are not copied, so to donate the array deletes them.
        whole = array.twin()
        for piece in pieces:
            if type(piece) is MeshArray and piece.origin is None:
                piece.become_shard_of(whole)
    return array


def _keys_from_single_device_arrays(
    original: Callable[..., jax.Array],
    aval: jax.core.ShapedArray,
    sharding: Sharding,
    arrays: Sequence[jax.Array],
    committed: bool,
) -> object:
    if not on_stand_ins(sharding):
        return original(aval, sharding, arrays, committed)
    data = jax.make_array_from_single_device_arrays(
        private.physical_aval(aval).shape,
        private.physical_sharding(aval, sharding),
        [jax.random.key_data(each) for each in arrays],
    )
    return jax.random.wrap_key_data(data, dtype=aval.dtype)
