"""Puts values on stand-in devices, and labels the buffers that programs return."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from numpy.typing import NDArray

from faketools._jax.patches.mesh.array import (
    Label,
    MeshArray,
    all_axes,
    buffer_of,
    from_host,
    mark_unknown,
    mesh_array_in,
    unknown_about,
)
from faketools._jax.patches.mesh.devices import (
    StandIn,
    buffer_sharding,
    on_stand_ins,
)
from faketools._jax.patches.mesh.types import Transfer
from faketools._jax.patches.patch import patched_item, wrapped
from faketools._jax.private import member, private
from faketools._jax.releases import single_device_sharding
from faketools._jax.types import Aval
from faketools._jax.unknowns import Aspect

_PXLA = "interpreters.pxla"


def _shard_args(
    original: Callable[..., list[object]],
    shardings: Sequence[Sharding],
    layouts: Sequence[object],
    copy_semantics: Sequence[object],
    args: Sequence[object],
    canonicalize: bool = True,
) -> list[object]:
    """Returns bare buffers: they go to an executable or to a result handler."""
    # Keys and Refs come back here with the array inside them.
    shardings = [
        s if type(x).__name__ in ("Ref", "PRNGKeyArray") else buffer_sharding(s)
        for s, x in zip(shardings, args, strict=True)
    ]
    return original(shardings, layouts, copy_semantics, args, canonicalize)


def shard_buffers(
    arrays: Sequence[MeshArray],
    shardings: Sequence[Sharding],
    layouts: Sequence[object],
    copy_semantics: Sequence[object],
) -> object:
    buffers = [array.buffer for array in arrays]
    return private(_PXLA, "shard_args")(shardings, layouts, copy_semantics, buffers)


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
    if isinstance(result, private("dispatch", "_DeferredShardArg")):
        return _carry_out(result, keeps_sharding=device is None)
    return result


def _reorder(
    original: Callable[..., object], x: jax.Array, sharding: Sharding, copy: object
) -> object:
    """The order of the devices means nothing to the one buffer."""
    if not on_stand_ins(sharding):
        return original(x, sharding, copy)
    aval = private("dispatch", "update_dp_aval")(jax.typeof(x), sharding)
    move = private("dispatch", "_DeferredShardArg")(x, sharding, aval, True, copy)
    with jax.transfer_guard_device_to_device("allow"):  # Real devices run a program.
        return _carry_out(move, keeps_sharding=False)


def _carry_out(move: Transfer, *, keeps_sharding: bool) -> object:
    """Makes a transfer that JAX has planned, and passes on what is unknown."""
    source, copy = move.x, move.copy_semantics
    stays = getattr(source, "sharding", None) == move.s
    if isinstance(source, jax.Array) and not stays:
        # Other devices get their own memory, which outlives a donation of this one.
        copy = private("lib", "xla_client").ArrayCopySemantics.ALWAYS_COPY
    [buffer] = private(_PXLA, "shard_args")([move.s], [None], [copy], [source])
    result = move.result_handler(buffer)
    unknown = unknown_about(source, spread_kept=stays)
    mark_unknown(result, unknown if keeps_sharding else unknown - {Aspect.SHARDING})
    before, after = mesh_array_in(source), mesh_array_in(result)
    if stays and before is not None and after is not None and before.label.spread_axes:
        after.spread_over(before.label.spread_axes, before.by_device)
    return result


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
        buffers = [buffer_of(x) for x in xs]
        return original(aval, sharding, buffers, devices, committed, **options)
    return _assemble(aval, Label(sharding, committed), xs, devices)


def _assemble(
    aval: jax.core.ShapedArray,
    label: Label,
    pieces: Sequence[jax.Array],
    devices: Sequence[jax.Device],
) -> jax.Array:
    """Joins one piece for each device. Its value is that of the first copies."""
    indices = label.sharding.devices_indices_map(aval.shape)
    whole = np.empty(aval.shape, aval.dtype)
    piece_on = dict(zip(devices, pieces, strict=True))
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
    array = from_host(whole, aval.weak_type, label)
    if differing:
        _keep_copies(cast(MeshArray, array), whole, differing)
    return array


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
        if size > 1 and name not in jax.tree.leaves(tuple(sharding.spec.partitions))
    )
    by_device = np.broadcast_to(first, (*(a[2] for a in axes), *first.shape)).copy()
    indices = sharding.devices_indices_map(first.shape)
    for position, device in np.ndenumerate(sharding.mesh.devices):
        if device in others:
            coordinates = (position[axis[0]] for axis in axes)
            by_device[*coordinates, *indices[device]] = others[device]
    where = Label(buffer_sharding(sharding), True)
    array.spread_over(axes, from_host(by_device, array.weak_type, where))


def _from_single_device_arrays(
    original: Callable[..., jax.Array],
    shape: tuple[int, ...],
    sharding: Sharding,
    arrays: Sequence[jax.Array],
    *,
    dtype: jax.typing.DTypeLike | None = None,
) -> jax.Array:
    if not on_stand_ins(sharding):
        return original(shape, sharding, arrays, dtype=dtype)
    name = "make_array_from_single_device_arrays"
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"{name} takes a list or a tuple, not {type(arrays)}.")
    if any(isinstance(each, jax.core.Tracer) for each in arrays):
        raise ValueError(f"{name} takes concrete arrays, not tracers.")
    dtype = private("array", "_get_and_check_dtype")(arrays, dtype, name)
    aval = jax.core.ShapedArray(shape, dtype)
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        return original(shape, sharding, arrays, dtype=dtype)
    check = member(private("lib", "xla_client").ArrayImpl, "_check_and_rearrange")
    if not isinstance(check, staticmethod):  # Older JAX takes a `self`, and ignores it.
        check = functools.partial(check, None)
    ordered = check(arrays, sharding, aval)
    return _assemble(aval, Label(sharding, True), ordered, sharding._device_assignment)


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
        private("core", "physical_aval")(aval).shape,
        private("sharding_impls", "physical_sharding")(aval, sharding),
        [jax.random.key_data(each) for each in arrays],
    )
    return jax.random.wrap_key_data(data, dtype=aval.dtype)


def _for_buffers(
    original: Callable[..., object], arrays: Sequence[jax.Array]
) -> object:
    return original([buffer_of(each) for each in arrays])


@contextlib.contextmanager
def placement_on_stand_ins() -> Iterator[None]:
    """Patches each place where JAX would hand a stand-in or a `MeshArray` to C++."""
    handlers = private(_PXLA, "global_result_handlers")
    token = private("core", "AbstractToken")
    make_array = "make_array_from_single_device_arrays"
    key_rules = private("random.prng", "KeyTyRules")
    with contextlib.ExitStack() as stack:
        for owner, name, wrapper in (
            (_PXLA, "shard_args", _shard_args),
            (_PXLA, "batched_device_put", _batched_device_put),
            ("dispatch", "_device_put_sharding_impl", _device_put),
            ("dispatch", "_different_device_order_reshard", _reorder),
            ("array", make_array, _from_single_device_arrays),
            (jax, make_array, _from_single_device_arrays),
            (key_rules, "make_sharded_array", _keys_from_single_device_arrays),
            (private("lib", "xla_client"), "batched_block_until_ready", _for_buffers),
        ):
            stack.enter_context(wrapped(owner, name, wrapper))
        if hasattr(jaxlib := private("lib", "_jax"), "batched_copy_to_host_async"):
            stack.enter_context(
                wrapped(jaxlib, "batched_copy_to_host_async", _for_buffers)
            )
        for kind, handler in (
            (jax.core.ShapedArray, _result_handler),
            (token, _token_handler),
        ):
            replacement = functools.partial(handler, handlers[kind])
            stack.enter_context(patched_item(handlers, kind, replacement))
        yield
