"""Stand-in devices, and how a client with one real device comes to list them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import jax
from jax.sharding import Sharding

from faketools._jax.patches.mesh.types import Client, Memory
from faketools._jax.patches.patch import wrapped
from faketools._jax.private import private
from faketools._jax.releases import single_device_sharding

# The clients that belong to a fake mesh, and how many devices and slices each has.
_sizes: weakref.WeakKeyDictionary[Client, tuple[int, int]] = weakref.WeakKeyDictionary()


class _Memory(str):
    """In a list with stand-ins, jaxlib compares a memory with the name of its kind."""

    __slots__ = ()
    kind = property(str)


class StandIn:
    """Looks like a CPU device. What is put on it lives on its client's real device."""

    __slots__ = ("__weakref__", "client", "id", "real", "slice_index")

    platform = device_kind = "cpu"
    process_index = host_id = task_id = 0

    def __init__(self, real: jax.Device, number: int, slice_index: int) -> None:
        self.real = real
        self.client = real.client
        self.id = number
        self.slice_index = slice_index

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """JAX and its libraries check devices with `isinstance`."""
        return type(self.real)

    @property
    def local_hardware_id(self) -> int:
        return self.id

    def __repr__(self) -> str:
        return f"CpuDevice(id={self.id})"

    def __str__(self) -> str:
        return f"cpu:{self.id}"

    def default_memory(self) -> object:
        return self.real.default_memory()

    def addressable_memories(self) -> object:
        return [_Memory(memory.kind) for memory in self.real.addressable_memories()]

    def memory(self, kind: str) -> object:
        return self.real.memory(kind)

    def memory_stats(self) -> object:
        return self.real.memory_stats()


def adopt(client: Client, count: int, slices: int) -> None:
    """Makes `client`, which has one device, the client of a fake mesh for good."""
    _sizes[client] = (count, slices)


def is_adopted(client: Client | None) -> bool:
    return client is not None and client in _sizes


def real_device(device: jax.Device) -> jax.Device:
    return device.real if type(device) is StandIn else device


def any_stand_in(devices: Sequence[jax.Device]) -> bool:
    """Only one of a fake mesh's devices is real, so two are enough to look at."""
    return type(devices[0]) is StandIn or type(devices[len(devices) - 1]) is StandIn


def on_stand_ins(sharding: object) -> bool:
    devices = getattr(sharding, "_internal_device_list", None)
    return devices is not None and any_stand_in(devices)


def buffer_sharding(sharding: Sharding) -> Sharding:
    """Returns where the one buffer of an array with `sharding` lives."""
    if not on_stand_ins(sharding):
        return sharding
    device = real_device(sharding._internal_device_list[0])
    return single_device_sharding(device, memory_kind=sharding.memory_kind)


# Weak, so that a client that nobody uses is freed. A device keeps its identity for as
# long as a mesh or an array refers to it.
_stand_ins: weakref.WeakValueDictionary[tuple[jax.Device, int], StandIn] = (
    weakref.WeakValueDictionary()
)


@functools.lru_cache(maxsize=4)
def _devices_of(real: jax.Device) -> tuple[jax.Device, ...]:
    count, slices = _sizes[real.client]
    per_slice = count // slices
    others = (
        _stand_ins.setdefault((real, i), StandIn(real, i, i // per_slice))
        for i in range(1, count)
    )
    return (real, *cast(Iterator[jax.Device], others))


def _listed(original: Callable[..., list[jax.Device]], client: Client) -> object:
    devices = original(client)
    return list(_devices_of(devices[0])) if client in _sizes else devices


def _counted(original: Callable[..., int], client: Client) -> int:
    return _sizes[client][0] if client in _sizes else original(client)


def _attribute(
    original: Callable[..., object], device: jax.Device, name: str
) -> object:
    if name == "slice_index" and device.client in _sizes:
        return 0
    return original(device, name)


def _memories(original: Callable[..., list[Memory]], device: jax.Device) -> object:
    memories = original(device)
    return [_Memory(m.kind) for m in memories] if device.client in _sizes else memories


def _default_layout(
    original: Callable[..., object],
    client: Client,
    dtype: object,
    shard_shape: Sequence[int],
    device: jax.Device,
) -> object:
    return original(client, dtype, shard_shape, real_device(device))


@contextlib.contextmanager
def stand_ins_listed() -> Iterator[None]:
    """Makes each adopted client answer for all of its devices."""
    client = private("lib", "xla_client").Client
    with (
        wrapped(client, "devices", _listed),
        wrapped(client, "local_devices", _listed),
        wrapped(client, "device_count", _counted),
        wrapped(client, "local_device_count", _counted),
        wrapped(client, "get_default_layout", _default_layout),
        wrapped(jax.Device, "addressable_memories", _memories),
        wrapped(jax.Device, "__getattr__", _attribute),
    ):
        yield
