"""The arrays of a fake pod: a type, a sharding and a layout, and mostly no data."""

import functools
import operator
import threading
import weakref
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
from jax.core import ShapedArray
from jax.experimental.layout import Format, Layout
from jax.sharding import Sharding

from faketools._errors import NoDataError
from faketools._jax import unknowns
from faketools._jax.compiled import buffers
from faketools._jax.hooks import array_type, host_sync
from faketools._jax.names import private
from faketools._jax.releases import single_device_sharding
from faketools._jax.unknowns import Aspect
from faketools._pod import runs
from faketools._pod.account import Account
from faketools._pod.compilers import clients
from faketools._pod.device_memory import Allocation, Devices, Hold
from faketools._pod.known import made_up
from faketools._pod.known.values import Data, DryArray, Value, is_small
from faketools._util.frames import user_location
from faketools._util.text import array_name

_OF_DATA = Aspect.VALUES, Aspect.COPIES
_USE_ANOTHER_FAKE = "Check values under fake_mesh or fake_devices"

_live: weakref.WeakValueDictionary[int, "PodArray"] = weakref.WeakValueDictionary()
# `for_pod` is set while this thread lowers a program for a pod.
lowering = threading.local()


class PodArray(DryArray, made_up.KeepsTheMark):
    """An array on the devices of a dry run."""

    aval: ShapedArray

    def __init__(
        self,
        aval: ShapedArray,
        sharding: Sharding,
        *,
        run: Account,
        committed: bool = True,
        layout: Layout | None = None,
        value: Value | None = None,
        shared: Sequence[Allocation] = (),
    ) -> None:
        """Allocates the shards, on the devices where `shared` does not hold them."""
        self.aval, self._sharding, self.run = aval, sharding, run
        self.is_committed = committed
        shard = tuple(sharding.shard_shape(aval.shape))
        self.layout = layout or _default_layout(
            sharding._device_assignment[0], shard, aval.dtype
        )
        self.shard_bytes = buffers.stored_bytes(shard, aval.dtype, self.layout)
        self.value = value if is_small(aval) else None
        missing = devices_of(sharding)
        self.allocations = tuple(dict.fromkeys(shared))
        for each in self.allocations:
            run.adopt(each)
            missing = frozenset() if each.devices is missing else missing - each.devices
        if missing:
            size = 0 if buffers.in_host_memory(sharding) else self.shard_bytes
            name = f"{array_name(aval.dtype, aval.shape)} "
            name += buffers.sharding_text(sharding)
            for part in self.allocations:  # Shards now go by the name of the whole.
                part.array = name
            self.allocations += (run.allocate(missing, size, name),)
        self._hold = Hold(self.allocations, devices_of(sharding))
        _live[id(self)] = self

    @property
    def committed(self) -> bool:
        return self.is_committed

    @property
    def _committed(self) -> bool:
        # JAX reads this of every argument, before it compiles.
        runs.still_running(self.run.client, "array")
        return self.is_committed

    @property
    def format(self) -> Format:
        return Format(None if self.is_deleted() else self.layout, self._sharding)

    def platform(self) -> str:
        return self.run.hardware.chip.platform

    def on_device_size_in_bytes(self) -> int:
        return self.shard_bytes * self._sharding.num_devices

    def delete(self) -> None:
        for each in self.allocations:
            each.free()

    def is_deleted(self) -> bool:
        return any(each.freed for each in self.allocations)

    def check_alive(self) -> None:
        private.ArrayImpl._check_if_deleted(self)

    def real_buffers(self) -> list[jax.Array]:
        self.check_alive()
        return []

    def block_until_ready(self) -> Self:
        self.check_alive()
        return self

    def is_ready(self) -> bool:
        self.check_alive()
        return True

    def copy_to_host_async(self) -> None:
        self.check_alive()

    def _replace_with(self, other: "PodArray") -> None:
        vars(self).clear()
        vars(self).update(vars(other))

    def _rewrap_with_aval_and_sharding(
        self, aval: ShapedArray, sharding: Sharding
    ) -> "PodArray":
        """Returns an array of the same shards, or of some of them."""
        if aval.shape == self.shape and sharding == self._sharding:
            return self._sharing(aval, sharding, self.value)
        shards = [each.value for each in self._arrays] if self.value else [None]
        devices = self._sharding._addressable_device_assignment
        return self._sharing(aval, sharding, joined(aval, sharding, shards, devices))

    def _sharing(
        self, aval: ShapedArray, sharding: Sharding, value: Value | None
    ) -> "PodArray":
        return PodArray(
            aval,
            sharding,
            run=self.run,
            layout=self.layout,
            value=value,
            shared=self.allocations,
        )

    @property
    def _arrays(self) -> list["PodArray"]:
        if self._sharding.num_devices == 1:
            return [self]
        shape = self._sharding.shard_shape(self.aval.shape)
        aval = ShapedArray(shape, self.dtype, self.aval.weak_type)
        memory = self._sharding.memory_kind
        return [
            self._sharing(
                aval, single_device_sharding(device, memory), self._value_on(device)
            )
            for device in self._sharding._addressable_device_assignment
        ]

    def _value_on(self, device: jax.Device) -> Value | None:
        if getattr(self._sharding, "spec", jax.P()).unreduced:
            return None  # How it is divided into parts is not known.
        if self.value is None or self.is_fully_replicated:
            return self.value
        index = self._sharding.devices_indices_map(self.shape)[device]
        return Value.derived(operator.itemgetter(index), self.value)

    def _fully_replicated_shard(self) -> "PodArray":
        return self._arrays[0]

    def data(self) -> Data | None:
        return None if self.value is None else self.value.get()

    @property
    def _value(self) -> Data:
        """What `float`, `np.asarray`, `print` and every other read come down to."""
        self.check_alive()
        host_sync.note_read(self)
        on_this_host = _all_on_this_host(self._sharding, self.shape)
        if on_this_host and (data := self.data()) is not None:
            return data
        if on_this_host and self.run.read_as is not None:
            return made_up.filled(self.run.read_as, self.shape, self.dtype)
        raise NoDataError(
            f"{user_location(skip_libraries=True)} reads the value of "
            f"{array_name(self.dtype, self.shape)}, which has none: {self.run.label} "
            "compiles programs and does not run them. "
            + (
                "If the value is only logged, pass read_as=0 to fake_pod."
                if on_this_host
                else "On the real pod this would fail too, since the array spans "
                "non-addressable devices. Replicate it, or read addressable_shards."
            )
        )

    def unsafe_buffer_pointer(self) -> int:
        raise NoDataError(f"An array has no buffer under {self.run.label}.")

    def __repr__(self) -> str:
        is_whole = self.is_fully_addressable or self.is_fully_replicated
        if is_whole and not self.is_deleted() and self.data() is not None:
            return str(private.ArrayImpl.__repr__(self))
        state = "deleted" if self.is_deleted() else "no data under fake_pod"
        return f"Array(shape={self.shape}, dtype={self.dtype}, {state})"


@functools.lru_cache(256)
def _all_on_this_host(sharding: Sharding, shape: tuple[int, ...]) -> bool:
    indices = sharding.devices_indices_map(shape)
    local = {str(indices[device]) for device in sharding.addressable_devices}
    return local.issuperset(map(str, indices.values()))


def joined(
    aval: ShapedArray,
    sharding: Sharding,
    shards: Sequence[Value | None],
    devices: Sequence[jax.Device],
) -> Value | None:
    """Returns the value of an array that has one of `shards` on each local device."""
    known = [each for each in shards if each is not None]
    if not (known and len(known) == len(shards) and is_small(aval)):
        return None
    if sharding.is_fully_replicated and len(set(known)) == 1:
        return known[0]
    indices = sharding.devices_indices_map(aval.shape)

    def join(*pieces: Data) -> Data | None:
        pairs = [
            (indices[d], x)
            for d, x in zip(devices, pieces, strict=True)
            if d in indices
        ]
        whole = np.zeros(aval.shape, aval.dtype)
        for index, piece in pairs:
            whole[index] = piece
        copies_agree = all(whole[i].tobytes() == x.tobytes() for i, x in pairs)
        return whole if copies_agree else None

    is_local = not _all_on_this_host(sharding, aval.shape)
    return Value.derived(join, *known, is_local=is_local)


def devices_of(sharding: Sharding) -> Devices:
    return device_set(sharding._internal_device_list)


device_set = functools.lru_cache(256)(frozenset[jax.Device])
_default_layout = functools.lru_cache(4096)(buffers.default_layout)


def live_arrays(run: Account) -> list[PodArray]:
    return [x for x in list(_live.values()) if x.run is run and not x.is_deleted()]


@functools.cache
def register() -> None:
    array_type.register(PodArray, _as_constant)
    private.host_array_types.add(made_up.MadeUp)
    unknowns.register(_why_unknown)


def _as_constant(array: PodArray, aval: object) -> object:
    """Lowers an array that a function closes over."""
    array.check_alive()
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise RuntimeError(
            "Closing over a jax.Array that spans non-addressable devices is not "
            f"allowed. Pass {array_name(array.dtype, array.shape)} as an argument."
        )
    if (data := array.data()) is not None:
        return private.ir_constant(data)
    if not getattr(lowering, "for_pod", False):
        raise NoDataError(
            f"A program that is not for {array.run.label} closes over one of its "
            f"arrays, {array_name(array.dtype, array.shape)}, which has no value."
        )
    # The barrier makes the compiler keep the memory, and hides that all is zero.
    zeros = private.ir_constant(np.broadcast_to(np.zeros((), array.dtype), array.shape))
    return private.hlo.OptimizationBarrierOp([zeros]).results[0]


def _why_unknown(subject: object, aspect: Aspect) -> str | None:
    """A device stands for the arrays inside the programs that are lowered for it."""
    array = getattr(subject, "_base_array", subject)
    if type(array) is PodArray:
        if aspect is Aspect.LAYOUT and clients.imitates_layouts(array.run.client):
            return "only libtpu knows all of a TPU's layouts. Leave out compiler='cpu'"
        has_copies = aspect is Aspect.COPIES and array.sharding.num_devices > 1
        is_unknown = aspect in _OF_DATA and (has_copies or array.data() is None)
        return _without_data(array.run) if is_unknown else None
    if aspect not in _OF_DATA:
        return None
    if isinstance(subject, jax.Device) and (run := runs.run_on(subject.client)):
        return _without_data(run)
    if made_up.is_made_up(array):
        return f"fake_pod's read_as made it up. {_USE_ANOTHER_FAKE}"
    return None


def _without_data(run: Account) -> str:
    return (
        f"{run.label} compiles programs and does not run them, so it has no data. "
        + _USE_ANOTHER_FAKE
    )
