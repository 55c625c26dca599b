"""An array on stand-in devices: one buffer, and the sharding that it would have."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import AbstractMesh, Mesh, Sharding
from numpy.typing import NDArray

from faketools._hardware.devices import on_stand_ins, real_device
from faketools._jax.compiled import layouts
from faketools._jax.compiled.types import ArrayImpl, Shard
from faketools._jax.hooks import array_type, host_sync
from faketools._jax.names import private
from faketools._jax.releases import single_device_sharding
from faketools._jax.tracing import outside_traces
from faketools._jax.types import Aval
from faketools._jax.unknowns import Aspect
from faketools._mesh.transfer_guard import guard_read

COPIES_WERE_FOLDED = (
    "it is computed from an array whose copies differ between devices, as after a "
    "shard_map with check_vma=False, and its value depends on how the compiler shares "
    "the work out. Find that array with assert_replicas_equal, or use fake_devices"
)

# Mesh axes, each as its position in the mesh, its name and its size.
Axes = tuple[tuple[int, Hashable, int], ...]


class Label(NamedTuple):
    """All that an array has besides its buffer. It is part of jit's cache key."""

    sharding: Sharding
    committed: bool
    unknown: frozenset[Aspect] = frozenset()
    # The axes along which devices hold different copies, or unreduced parts.
    spread_axes: Axes = ()


class Origin(NamedTuple):
    """The array that a shard's data was cut from, and the copy that was made."""

    whole: "MeshArray"
    copy: ArrayImpl


class _SharedBuffer:
    """On real devices an array shares its memory with its shards' data.

    So to delete or donate either is to lose the other. Here the data are copies, and
    the loss is passed on when the other's buffer is next needed. Only two kinds of
    array get here: a shard's data, and an array whose shards were used after it.
    """

    def __get__(self, array: "MeshArray | None", _: type) -> object:
        if array is None:
            return self
        if array.origin is None:
            return array.take_back_buffer()
        whole, copy = array.origin
        if whole.buffer.is_deleted():
            copy.delete()
        elif whole.twin_of and (owner := whole.twin_of()) is not None:
            owner.lend_buffer(copy)
        return copy


# By `id`. Making an array is on jit's fast path, so dead entries are only overwritten.
_made: dict[int, weakref.ref["MeshArray"]] = {}
_lending = threading.RLock()  # Orbax reads shards in threads of its own.


class MeshArray(array_type.StandInArray):
    """The methods that are not defined here are those of JAX's own arrays."""

    __module__ = "faketools"

    # The whole value for each coordinate on the label's `spread_axes`.
    by_device: ArrayImpl
    # Called when JAX is about to compute with an array.
    before_use: ClassVar[Callable[["MeshArray"], None]]
    _npy_value: NDArray[np.generic] | None = None
    origin: Origin | None = None
    twin_of: "weakref.ref[MeshArray] | None" = None
    buffer: ArrayImpl = cast(ArrayImpl, _SharedBuffer())
    # The buffer, and by `id` those of the shards that were used since it last was.
    _lent: tuple[ArrayImpl, dict[int, ArrayImpl]]

    def __init__(self, buffer: ArrayImpl, label: Label) -> None:
        self.buffer = buffer
        self.label = label
        _made[id(self)] = weakref.ref(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """JAX reads an array's sharding only if `isinstance` finds its own type."""
        return type(self.buffer)

    @property
    def aval(self) -> Aval:
        MeshArray.before_use(self)
        hidden = jax.config.jax_remove_size_one_mesh_axis_from_type
        return _placed(self.buffer.aval, self.label.sharding, hidden)

    @property
    def format(self) -> Format:
        MeshArray.before_use(self)  # This is all that JAX reads of a Ref's array.
        return Format(self.buffer.format.layout, self.label.sharding)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffer.shape

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return cast(np.dtype[np.generic], self.buffer.dtype)

    @property
    def is_one_buffer(self) -> bool:
        return not self.label.spread_axes and Aspect.COPIES not in self.label.unknown

    @property
    def _sharding(self) -> Sharding:
        return self.label.sharding

    @property
    def _committed(self) -> bool:
        return self.label.committed

    @property
    def _value(self) -> NDArray[np.generic]:
        host_sync.note_read(self)
        self._check_if_deleted()
        if is_unreduced(self.sharding):
            raise NotImplementedError("An unreduced array has no one value to fetch.")
        self.check_is_known()
        guard_read(self)
        if self.is_fully_replicated:
            return cast(NDArray[np.generic], self.buffer._value)
        if self._npy_value is None:
            # Real shards are gathered into a copy. A view would prevent donation.
            self._npy_value = np.array(self.buffer._value)
            self._npy_value.flags.writeable = False
        return self._npy_value

    @property
    def _arrays(self) -> list[jax.Array]:
        return [shard.data for shard in self.addressable_shards]

    @property
    def addressable_shards(self) -> list[Shard]:
        self._check_if_deleted()
        if "_shards" not in vars(self):
            whole, shard = self.twin(), _shard_type()
            self._shards = [
                shard(device, self.sharding, self.shape, whole=whole)
                for device in self.sharding._device_assignment
            ]
        return self._shards

    def twin(self) -> "MeshArray":
        """Returns what the shards refer to, so that they and this form no cycle."""
        twin = MeshArray(self.buffer, self.label)
        twin.twin_of = weakref.ref(self)
        if self.label.spread_axes:
            twin.by_device = self.by_device
        return twin

    def become_shard_of(self, whole: "MeshArray") -> None:
        self.origin = Origin(whole, self.buffer)
        del self.buffer

    def lend_buffer(self, shard: ArrayImpl) -> None:
        """Notes that a shard's buffer is in use, and so may be gone afterwards."""
        with _lending:
            if self.origin is None:
                if "buffer" in vars(self):
                    self._lent = self.buffer, {}
                    del self.buffer
                self._lent[1][id(shard)] = shard

    def take_back_buffer(self) -> ArrayImpl:
        with _lending:
            if "buffer" not in vars(self):
                buffer, shards = vars(self).pop("_lent")
                if any(shard.is_deleted() for shard in shards.values()):
                    # The other shards live on, in the twin's buffer.
                    nothing = np.empty(buffer.shape, buffer.dtype)
                    label = Label(buffer.sharding, buffer.committed)
                    buffer = buffer_of(from_host(nothing, buffer.weak_type, label))
                    buffer.delete()
                self.buffer = buffer
            return self.buffer

    def addressable_data(self, index: int) -> "MeshArray":
        return cast(MeshArray, self.addressable_shards[index].data)

    def real_buffers(self) -> list[jax.Array]:
        return [self.buffer]

    def block_until_ready(self) -> "MeshArray":
        self.buffer.block_until_ready()
        return self

    def copy_to_host_async(self) -> None:
        self._check_if_deleted()
        guard_read(self)

    def on_device_size_in_bytes(self) -> int:
        elements = math.prod(self.sharding.shard_shape(self.shape))
        return elements * self.dtype.itemsize * self.sharding.num_devices

    def unsafe_buffer_pointer(self) -> int:
        if self.sharding.num_devices > 1:
            raise jax.errors.JaxRuntimeError("A sharded array has no one pointer.")
        return cast(int, self.buffer.unsafe_buffer_pointer())

    def __dlpack__(self, **options: Any) -> object:
        return self._only_buffer().__dlpack__(**options)

    def __dlpack_device__(self) -> object:
        return self._only_buffer().__dlpack_device__()

    def check_is_known(self) -> None:
        if Aspect.COPIES in self.label.unknown:
            raise NotImplementedError(
                f"fake_mesh does not know this array's value: {COPIES_WERE_FOLDED}."
            )

    def _only_buffer(self) -> ArrayImpl:
        if self.sharding.num_devices > 1:
            raise BufferError("Only an array on one device can be shared by DLPack.")
        return self.buffer

    def _check_if_deleted(self) -> None:
        if self.buffer.is_deleted():
            raise RuntimeError(
                f"Array has been deleted with shape={self.aval.str_short()}."
            )

    def _replace_with(self, other: jax.Array) -> None:
        """Gives the array of a Ref its next value."""
        buffer, label = buffer_of(other), label_of(other)
        vars(self).clear()
        self.buffer, self.label = buffer, label


_FROM_THE_BUFFER = (
    "delete",
    "is_deleted",
    "is_ready",
    "platform",
    "traceback",
)


def all_mesh_arrays() -> list[MeshArray]:
    """Returns those that are alive and not deleted, of every fake."""
    found = (reference() for reference in list(_made.values()))
    # Another thread may be giving a Ref its next value.
    whole = (x for x in found if x is not None and "label" in vars(x))
    return [x for x in whole if not x.buffer.is_deleted()]


def buffer_of(value: jax.Array) -> ArrayImpl:
    return value.buffer if type(value) is MeshArray else cast(ArrayImpl, value)


def label_of(array: jax.Array) -> Label:
    if type(array) is MeshArray:
        return array.label
    return Label(array.sharding, array.committed)


def mesh_array_in(value: object) -> MeshArray | None:
    """Returns `value` if it is a `MeshArray`, or the one inside a Ref or a key."""
    if type(value) is MeshArray:
        return value
    if type(value) is jax.Ref:
        return mesh_array_in(getattr(value._refs, "_buf", None))
    if type(value).__name__ == "PRNGKeyArray":
        return mesh_array_in(cast(Any, value)._base_array)
    return None


def all_axes(mesh: Mesh | AbstractMesh) -> Axes:
    return tuple((i, name, size) for i, (name, size) in enumerate(mesh.shape.items()))


def unknown_about(*values: object) -> frozenset[Aspect]:
    """Returns what is unknown about anything that is computed from `values`."""
    arrays = (array for array in map(mesh_array_in, values) if array is not None)
    return frozenset().union(*(array.label.unknown for array in arrays))


def mark_unknown(value: object, aspects: frozenset[Aspect]) -> None:
    if aspects and (array := mesh_array_in(value)) is not None:
        array.label = array.label._replace(unknown=array.label.unknown | aspects)


def from_host(
    value: NDArray[np.generic],
    weak_type: bool,
    label: Label,
    layout: Layout | None = None,
) -> jax.Array:
    """Returns an array that may share the memory of `value`."""
    device = real_device(label.sharding._internal_device_list[0])
    where = single_device_sharding(device, memory_kind=label.sharding.memory_kind)
    aval = jax.core.ShapedArray(value.shape, value.dtype, weak_type)
    put = private.put_shards
    buffer = put(aval, where, [value], [device], label.committed, enable_x64=True)
    if layout is not None:
        with outside_traces():
            buffer = layouts.laid_out(buffer, layout)
    return MeshArray(buffer, label) if on_stand_ins(label.sharding) else buffer


def special_layout(value: object) -> Layout | None:
    """Returns the layout of an array, unless it is the default."""
    layout = layouts.stored_layout(value)
    return None if layout is None or layouts.is_plain(layout) else layout


def is_unreduced(sharding: Sharding) -> bool:
    return isinstance(sharding, jax.NamedSharding) and bool(sharding.spec.unreduced)


@functools.lru_cache(maxsize=4096)
def _placed(aval: Aval, sharding: Sharding, _hides_axes_of_size_one: bool) -> Aval:
    return cast(Aval, private.update_aval_with_sharding(aval, sharding))


def _data_of(shard: Shard, whole: MeshArray) -> jax.Array:
    whole._check_if_deleted()
    sharding: Any = whole.sharding
    whole.check_is_known()
    alone = single_device_sharding(shard.device, memory_kind=sharding.memory_kind)
    if is_unreduced(sharding):
        sharding = sharding.update(spec=sharding.spec.partitions)
    index = sharding.devices_indices_map(whole.shape)[shard.device]
    with jax.transfer_guard("allow"):  # Real devices would move nothing.
        if axes := whole.label.spread_axes:
            position = _coordinates(sharding.mesh)[shard.device]
            value = whole.by_device._value[tuple(position[axis[0]] for axis in axes)]
        else:
            value = whole.buffer._value
        piece = np.array(value[index])
        if _has_no_part(shard.device, whole):
            piece[...] = 0
        label = Label(alone, whole.committed)
        data = from_host(piece, whole.weak_type, label, special_layout(whole.buffer))
    array = MeshArray(buffer_of(data), label)
    array.become_shard_of(whole)
    return array


def _has_no_part(device: jax.Device, whole: MeshArray) -> bool:
    """Where `out_shardings` made a value unreduced, the first device has all of it."""
    sharding: Any = whole.sharding
    if not is_unreduced(sharding):
        return False
    position = _coordinates(sharding.mesh)[device]
    unspread = set(all_axes(sharding.mesh)) - set(whole.label.spread_axes)
    return any(
        position[i] for i, name, _ in unspread if name in sharding.spec.unreduced
    )


@functools.lru_cache(maxsize=4)
def _coordinates(mesh: Mesh) -> dict[jax.Device, tuple[int, ...]]:
    return {device: position for position, device in np.ndenumerate(mesh.devices)}


@functools.cache
def _shard_type() -> type:
    class LazyShard(private.Shard):  # type: ignore[misc, name-defined]
        """Cuts its data out of the whole array when asked, since few are ever read."""

        def __init__(
            self,
            device: jax.Device,
            sharding: Sharding,
            global_shape: Sequence[int],
            data: jax.Array | None = None,
            whole: MeshArray | None = None,
        ) -> None:
            super().__init__(device, sharding, global_shape, data)
            if whole is not None:
                self._whole = whole
                del self._data

        @functools.cached_property
        def _data(self) -> jax.Array:
            return _data_of(self, self._whole)

    return LazyShard


@functools.cache
def register_array_type(before_use: Callable[[MeshArray], None]) -> None:
    for name in _FROM_THE_BUFFER:
        setattr(MeshArray, name, _from_the_buffer(name))
    MeshArray.before_use = before_use
    array_type.register(MeshArray)
    # This lets jit's fast path, which is C++, pass the buffer on and label results.
    private.dispatch_registry.register_node(
        MeshArray,
        lambda array: ((array.buffer,), array.label),
        _unflatten,
    )


def _unflatten(label: Label, buffers: Sequence[Any]) -> object:
    """`jax.device_get` of a key comes here with a NumPy array."""
    [buffer] = buffers
    return buffer if isinstance(buffer, np.ndarray) else MeshArray(buffer, label)


def _from_the_buffer(name: str) -> property:
    return property(lambda array: getattr(array.buffer, name))
