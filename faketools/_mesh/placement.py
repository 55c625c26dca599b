"""Puts values on stand-in devices, and labels the buffers that programs return."""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from faketools._hardware.devices import (
    StandIn,
    buffer_sharding,
    hardware_of,
    on_stand_ins,
)
from faketools._jax.compiled.buffers import in_host_memory
from faketools._jax.compiled.types import Transfer
from faketools._jax.hooks import transfers
from faketools._jax.hooks.patch import Wrapper, around, item_changed, wrapped
from faketools._jax.names import Names, private
from faketools._jax.releases import single_device_sharding
from faketools._jax.types import Aval
from faketools._jax.unknowns import Aspect
from faketools._mesh.array import (
    COPIES_WERE_FOLDED,
    Label,
    MeshArray,
    buffer_of,
    from_host,
    is_unreduced,
    mark_unknown,
    mesh_array_in,
    special_layout,
    unknown_about,
)
from faketools._mesh.assembly import spread_over
from faketools._mesh.transfer_guard import guard_resharding


def _shard_args(
    original: Callable[..., list[object]],
    shardings: Sequence[Sharding],
    layouts: Sequence[object],
    copy_semantics: Sequence[object],
    args: Sequence[object],
    canonicalize: bool = True,
) -> list[object]:
    """Returns bare buffers: they go to an executable or to a result handler."""
    # Where real devices would move data, a copy lets the transfer guard notice.
    is_guarded = jax.config.jax_transfer_guard_device_to_device not in (None, "allow")
    copy_semantics = [
        _always_copy()
        if changes_devices(x, s) and (is_guarded or not _keeps_a_shard(x, s))
        else copy
        for x, s, copy in zip(args, shardings, copy_semantics, strict=True)
    ]
    # Keys and Refs come back here with the array inside them.
    shardings = [
        s if type(x).__name__ in ("Ref", "PRNGKeyArray") else buffer_sharding(s)
        for s, x in zip(shardings, args, strict=True)
    ]
    args = list(map(_able_to_move, args, shardings, copy_semantics))
    return original(shardings, layouts, copy_semantics, args, canonicalize)


def _able_to_move(x: Any, target: Sharding, copy: object) -> object:
    """An accelerator can copy what a program has left in host memory. A CPU cannot."""
    if type(x) is not private.ArrayImpl or not in_host_memory(x.sharding):
        return x
    stays = target.memory_kind == x.sharding.memory_kind and copy != _always_copy()
    if stays or hardware_of(x.sharding._internal_device_list[0].client) is None:
        return x
    with jax.transfer_guard("allow"):
        label = Label(x.sharding, x.committed)
        return from_host(np.array(x._value), x.weak_type, label, special_layout(x))


def _always_copy() -> object:
    return private.ArrayCopySemantics.ALWAYS_COPY


def changes_devices(value: object, target: Sharding) -> bool:
    return (
        on_stand_ins(target)
        and isinstance(value, jax.Array)
        and value.sharding._internal_device_list != target._internal_device_list
    )


def _keeps_a_shard(array: Any, target: Sharding) -> bool:
    """Whether some device keeps its buffer, so that donating one array deletes both."""
    source, shape = array.sharding, array.shape
    if source.memory_kind != target.memory_kind or (
        source.shard_shape(shape) != target.shard_shape(shape)
    ):
        return False
    if source.is_fully_replicated:
        return not source.device_set.isdisjoint(target.device_set)
    wanted = target.devices_indices_map(shape)
    return any(wanted.get(d) == i for d, i in source.devices_indices_map(shape).items())


def shard_buffers(
    arrays: Sequence[MeshArray],
    shardings: Sequence[Sharding],
    layouts: Sequence[object],
    copy_semantics: Sequence[object],
) -> object:
    buffers = [array.buffer for array in arrays]
    return private.shard_args(shardings, layouts, copy_semantics, buffers)


def _result_handler(
    original: Callable[..., Any],
    aval: jax.core.ShapedArray,
    sharding: Sharding,
    committed: bool,
) -> object:
    if not on_stand_ins(sharding) or aval.dtype == jax.dtypes.float0:
        return original(aval, buffer_sharding(sharding), committed)
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        # JAX comes back here for the keys' data.
        return original(aval, sharding, committed)
    plain = jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type)
    label = Label(sharding, committed)
    handler = original(plain, buffer_sharding(sharding), True)
    return handler.wrap(lambda buffer: MeshArray(buffer, label))


def _token_handler(
    original: Callable[..., object], aval: object, sharding: Sharding, committed: bool
) -> object:
    return original(aval, buffer_sharding(sharding), committed)


def _device_put(
    original: Callable[..., object], x: object, aval: Aval, device: object, copy: object
) -> object:
    target = device
    if isinstance(device, jax.Device):
        target = single_device_sharding(device)
    if not (
        on_stand_ins(getattr(x, "sharding", None))
        or on_stand_ins(target)
        or type(jax.config.jax_default_device) is StandIn
    ):
        return original(x, aval, device, copy)
    result = original(x, aval, target, copy)
    if isinstance(result, private.Transfer):
        return _carry_out(result, keeps_sharding=device is None)
    return result


def _reorder(
    original: Callable[..., object], x: jax.Array, sharding: Sharding, copy: enum.Enum
) -> object:
    """The order of the devices means nothing to the one buffer."""
    if not on_stand_ins(sharding):
        return original(x, sharding, copy)
    aval = private.update_dp_aval(jax.typeof(x), sharding)
    move = private.Transfer(x, sharding, aval, True, copy)
    with jax.transfer_guard_device_to_device("allow"):  # Real devices run a program.
        result = _carry_out(move, keeps_sharding=False, by_a_program=True)
    # That program reuses a donated array if its shards keep their size.
    before, after = (math.prod(s.shard_shape(x.shape)) for s in (x.sharding, sharding))
    if copy.name == "DONATE_INPUT" and before == after:
        x.delete()
    return result


def _carry_out(
    move: Transfer, *, keeps_sharding: bool, by_a_program: bool = False
) -> object:
    """Makes a transfer that JAX has planned, and passes on what is unknown."""
    source, copy = move.x, move.copy_semantics
    stays = getattr(source, "sharding", None) == move.s
    if isinstance(source, jax.Array) and not stays:
        may_share = copy == private.ArrayCopySemantics.REUSE_INPUT
        if by_a_program or not (may_share and _keeps_a_shard(source, move.s)):
            copy = _always_copy()  # It outlives a donation of the source.
    before, unknown = mesh_array_in(source), unknown_about(source)
    if type(source) is MeshArray and not by_a_program:
        guard_resharding(source, move.s)
    if before is not None and not on_stand_ins(move.s):
        before.check_is_known()  # An array on a real device cannot carry the mark.
    if before is not None and before.label.spread_axes and not stays:
        if is_unreduced(before.sharding) or source is not before:
            if not on_stand_ins(move.s):
                raise NotImplementedError(f"It cannot be moved: {COPIES_WERE_FOLDED}.")
            unknown |= {Aspect.COPIES}
        elif not by_a_program or before.is_fully_replicated:
            return _with_copies_moved(before, move, by_a_program)
        else:
            unknown |= {Aspect.COPIES}
    data = _in_layout_for(source, move.s) if type(source) is MeshArray else source
    [buffer] = private.shard_args([move.s], [None], [copy], [data])
    result = move.result_handler(buffer)
    mark_unknown(result, unknown if keeps_sharding else unknown - {Aspect.SHARDING})
    after = mesh_array_in(result)
    if stays and before is not None and after is not None and before.label.spread_axes:
        spread_over(after, before.label.spread_axes, before.by_device)
    return result


def _with_copies_moved(array: MeshArray, move: Transfer, by_a_program: bool) -> object:
    """Gives each device the copy that JAX would send it, where copies differ."""
    wanted = move.s.devices_indices_map(array.shape)
    shards = array.addressable_shards
    if by_a_program:  # Every device has all that it needs.
        own = {shard.device: buffer_of(shard.data)._value for shard in shards}
        pieces = [own[device][index] for device, index in wanted.items()]
    elif [shard.index for shard in shards] == list(wanted.values()):
        pieces = [shard.data for shard in shards]
    else:
        moved = private.reshard_on_the_host(
            array, list(wanted), wanted.values(), move.s
        )
        return moved if type(moved) is MeshArray else move.result_handler(moved)
    return private.batched_device_put(move.aval, move.s, pieces, list(wanted))


def _in_layout_for(array: MeshArray, target: Sharding) -> object:
    """Shards that are copied whole keep their layout. Others get the default."""
    same = target.shard_shape(array.shape) == array.sharding.shard_shape(array.shape)
    if same or special_layout(array.buffer) is None:
        return array
    label = Label(array.buffer.sharding, True)
    return from_host(np.array(array.buffer._value, order="C"), array.weak_type, label)


@contextlib.contextmanager
def placement_on_stand_ins() -> Iterator[None]:
    """Patches each place where JAX would hand a stand-in or a `MeshArray` to C++."""
    with (
        transfers.on_arguments(_shard_args),
        transfers.on_device_put(_device_put, runtime=True),
        transfers.laid_out_by_a_program(lambda sharding, _: on_stand_ins(sharding)),
        wrapped(Names.reorder_devices, _reorder),
        _results_handled(jax.core.ShapedArray, _result_handler),
        _results_handled(private.AbstractToken, _token_handler),
    ):
        yield


def _results_handled(
    kind: type, handler: Wrapper
) -> contextlib.AbstractContextManager[None]:
    handlers = private.global_result_handlers
    return item_changed(handlers, kind, functools.partial(around, handler))
