"""Stand-in devices, and how a CPU client with one real device comes to list them.

A fake adopts a CPU client of its own. That client's real device is device 0, and the
others are `StandIn`s: Python objects that JAX's meshes and shardings accept and that
XLA never sees. While `posing` is on, the client and all its devices answer as the
hardware would. jaxlib's C++ asks no Python, and so goes on seeing one CPU.
"""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
from jax.sharding import Sharding

from faketools._hardware import description, start_up
from faketools._hardware.description import Chip, Hardware
from faketools._hardware.memory import usable_bytes
from faketools._jax.compiled.types import Client, Memory
from faketools._jax.hooks import devices as device_list
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names
from faketools._jax.releases import single_device_sharding
from faketools._jax.types import ModuleContext
from faketools._util.shared_patch import SharedPatch

_RUNTIMES = {"gpu": "cuda 13000", "tpu": "TPU"}


class _Pose(NamedTuple):
    hardware: Hardware
    # Whether this process is host 0 of many, and not the holder of all devices.
    has_hosts: bool


_poses: weakref.WeakKeyDictionary[Client, _Pose] = weakref.WeakKeyDictionary()
# Weak, so that a client that nobody uses is freed. A device keeps its identity for as
# long as a mesh or an array refers to it.
_stand_ins = weakref.WeakValueDictionary[tuple[jax.Device, int], "StandIn"]()


class _Thread(threading.local):
    # What every device says that it is, in this thread alone.
    chip: Chip | None = None
    only_lowers = False


_thread = _Thread()


class _Memory(str):
    """In a list with stand-ins, jaxlib compares a memory with the name of its kind."""

    __slots__ = ()
    kind = property(str)


class StandIn:
    """Looks like a device. What is put on it lives on its client's real device."""

    __slots__ = ("__weakref__", "client", "id", "pose", "process_index", "real")

    def __init__(self, real: jax.Device, number: int, pose: _Pose) -> None:
        self.real, self.client, self.id, self.pose = real, real.client, number, pose
        self.process_index = pose.hardware.host_of(number) if pose.has_hosts else 0

    @property
    def platform(self) -> str:
        return (_thread.chip or self.pose.hardware.chip).platform

    @property
    def device_kind(self) -> str:
        return (_thread.chip or self.pose.hardware.chip).device_kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """JAX and its libraries check devices with `isinstance`."""
        return type(self.real)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # NumPy asks each device of a mesh for several.
            raise AttributeError(name)
        if name in ("host_id", "task_id"):
            return self.process_index
        try:
            return _shown(self.pose.hardware).attributes_of(self.id)[name]
        except KeyError:
            raise AttributeError(f"{self!r} has no attribute {name!r}") from None

    @property
    def local_hardware_id(self) -> int:
        return self.id % self.pose.hardware.per_host if self.pose.has_hosts else self.id

    def __repr__(self) -> str:
        if self.platform != "tpu":
            name = _shown(self.pose.hardware).lowering_platform.title()
            return f"{name}Device(id={self.id})"
        return (
            f"TpuDevice(id={self.id}, process_index={self.process_index}, "
            f"coords=({self._coords_text()}), core_on_chip={self.core_on_chip})"
        )

    def __str__(self) -> str:
        if self.platform != "tpu":
            return f"{_shown(self.pose.hardware).lowering_platform}:{self.id}"
        place = f"({self._coords_text()},{self.core_on_chip})"
        return f"TPU_{self.id}(process={self.process_index},{place})"

    def _coords_text(self) -> str:
        return ",".join(map(str, _shown(self.pose.hardware).coords_of(self.id)))

    def default_memory(self) -> object:
        return self.real.default_memory()

    def addressable_memories(self) -> object:
        return self.real.addressable_memories()

    def memory(self, kind: str) -> object:
        return self.real.memory(kind)

    def memory_stats(self) -> object:
        stats: Callable[[object], object] = jax.Device.memory_stats
        return stats(self)


def client_for(
    hardware: Hardware, *, has_hosts: bool = False, role: Hashable = None
) -> Client:
    """Returns a client for `hardware`. Each `role` reuses one, with its programs."""
    pose = _Pose(hardware, has_hosts)
    [client] = device_list.pooled_clients(1, (pose, role))
    _poses[client] = pose
    return client


@contextlib.contextmanager
def as_jaxs_devices(client: Client) -> Iterator[None]:
    """Makes an adopted client JAX's default. Beside an accelerator, the CPU stays."""
    platform = _poses[client].hardware.lowering_platform
    cpu = client if platform == "cpu" else device_list.host_client()
    with (
        posing(),
        start_up.without_waiting(),
        device_list.BACKEND.on(device_list.Backend(cpu, client)),
    ):
        yield


def hardware_of(client: object) -> Hardware | None:
    """Returns what a client computes for. It is None for real ones and dry runs."""
    pose = None if client is None else _poses.get(cast(Client, client))
    return pose.hardware if pose and not pose.has_hosts else None


def real_device(device: jax.Device) -> jax.Device:
    return device.real if type(device) is StandIn else device


def any_stand_in(devices: Sequence[jax.Device]) -> bool:
    """Whether some stand-in computes. Those of a dry run do not."""
    # Only one of a client's devices is real, so two are enough to look at.
    device = devices[0] if type(devices[0]) is StandIn else devices[len(devices) - 1]
    return type(device) is StandIn and not device.pose.has_hosts


def on_stand_ins(sharding: object) -> bool:
    devices = getattr(sharding, "_internal_device_list", None)
    return devices is not None and any_stand_in(devices)


def buffer_sharding(sharding: Sharding) -> Sharding:
    """Returns where the one buffer of an array with `sharding` lives."""
    if not on_stand_ins(sharding):
        return sharding
    device = real_device(sharding._internal_device_list[0])
    return single_device_sharding(device, memory_kind=sharding.memory_kind)


def posing() -> contextlib.AbstractContextManager[None]:
    """Makes each adopted client, and its real device, answer for its hardware."""
    return _POSING.on(None)


@contextlib.contextmanager
def answering_as(chip: Chip | None) -> Iterator[None]:
    """Makes all devices say in this thread that they are `chip`, or what they were."""
    before, _thread.chip = _thread.chip, chip
    try:
        with posing():
            yield
    finally:
        _thread.chip = before


@contextlib.contextmanager
def never_to_run() -> Iterator[None]:
    """Says that what this thread lowers will not run, so no fake need prepare that."""
    before, _thread.only_lowers = _thread.only_lowers, True
    try:
        yield
    finally:
        _thread.only_lowers = before


def only_lowers() -> bool:
    return _thread.only_lowers


def _shown(hardware: Hardware) -> Hardware:
    if _thread.chip is None:
        return hardware
    return dataclasses.replace(hardware, chip=_thread.chip, shape=(hardware.count, 1))


def _pose_of(client: Client) -> _Pose | None:
    if (pose := _poses.get(client)) or _thread.chip is None:
        return pose
    return _Pose(description.cpus(client.device_count(), 1), has_hosts=False)


@functools.lru_cache(maxsize=4)
def _devices_of(real: jax.Device) -> tuple[jax.Device, ...]:
    pose = _poses[real.client]
    others = (
        _stand_ins.setdefault((real, i), StandIn(real, i, pose))
        for i in range(1, pose.hardware.count)
    )
    # JAX lists devices host by host, and `multihost_utils` relies on that.
    by_host = sorted(others, key=lambda each: each.process_index)
    return (real, *cast(list[jax.Device], by_host))


def _all(original: Callable[..., list[jax.Device]], client: Client) -> object:
    devices = original(client)
    return list(_devices_of(devices[0])) if client in _poses else devices


def _local(original: Callable[..., list[jax.Device]], client: Client) -> object:
    if client not in _poses:
        return original(client)
    return [device for device in client.devices() if device.process_index == 0]


def _count(original: Callable[..., int], client: Client) -> int:
    return _poses[client].hardware.count if client in _poses else original(client)


def _local_count(original: Callable[..., int], client: Client) -> int:
    if (pose := _poses.get(client)) is None:
        return original(client)
    return pose.hardware.per_host if pose.has_hosts else pose.hardware.count


def _default_layout(
    original: Callable[..., object],
    client: Client,
    dtype: object,
    shard_shape: Sequence[int],
    device: jax.Device,
) -> object:
    return original(client, dtype, shard_shape, real_device(device))


def _platform(original: Callable[[Client], str], client: Client) -> str:
    pose = _pose_of(client)
    return original(client) if pose is None else _shown(pose.hardware).chip.platform


def _lowering_platform(original: Callable[[Client], str], client: Client) -> str:
    """Eager operations must still run, so this is never that of `answering_as`."""
    pose = _poses.get(client)
    return original(client) if pose is None else pose.hardware.lowering_platform


def _version_text(original: Callable[[Client], str], client: Client) -> str:
    """Libraries look for the runtime's name in this."""
    pose = _pose_of(client)
    runtime = _RUNTIMES.get(_shown(pose.hardware).chip.platform) if pose else None
    return f"PJRT C API\n{runtime}\nA stand-in" if runtime else original(client)


def _as_a_stand_in(
    read: Callable[..., object],
    original: Callable[..., object],
    device: jax.Device,
    *args: object,
) -> object:
    """Answers for the real device of an adopted client as a stand-in would."""
    if (pose := _pose_of(device.client)) is None:
        return original(device, *args)
    return read(StandIn(device, device.id, pose), *args)


def _memories(original: Callable[..., list[Memory]], device: jax.Device) -> object:
    memories = original(device)
    if (pose := _poses.get(device.client)) is None:
        return memories
    lacking = "unpinned_host" if pose.hardware.chip.platform == "gpu" else None
    return [_Memory(each.kind) for each in memories if each.kind != lacking]


def _memory_stats(original: Callable[..., object], device: jax.Device) -> object:
    hardware = hardware_of(device.client)
    if hardware is None or hardware.chip.platform == "cpu":
        return original(real_device(device))
    return {"bytes_limit": usable_bytes(hardware.chip)}


def _backend_for_lowering(
    original: Callable[..., object], context: ModuleContext, optional: bool = False
) -> object:
    """A client that poses takes programs for any platform, as for their callbacks."""
    if (context.backend and context.backend in _poses) or _thread.chip:
        return context.backend or jax.devices()[0].client
    return original(context, optional)


def _platform_of_array(original: Callable[[jax.Array], str], array: jax.Array) -> str:
    device = array.sharding._internal_device_list[0]
    return str(device.platform) if _pose_of(device.client) else original(array)


@contextlib.contextmanager
def _answering(_: None) -> Iterator[None]:
    of_device = functools.partial(functools.partial, _as_a_stand_in)
    with contextlib.ExitStack() as stack:
        for place, answer in (
            (Names.client_devices, _all),
            (Names.client_local_devices, _local),
            (Names.client_device_count, _count),
            (Names.client_local_device_count, _local_count),
            (Names.client_default_layout, _default_layout),
            (Names.client_platform, _platform),
            (Names.client_raw_platform, _lowering_platform),
            (Names.client_platform_version, _version_text),
            (Names.device_platform, of_device(lambda d: d.platform)),
            (Names.device_kind, of_device(lambda d: d.device_kind)),
            (Names.device_attribute, of_device(StandIn.__getattr__)),
            (Names.device_repr, of_device(repr)),
            (Names.device_str, of_device(str)),
            (Names.device_memories, _memories),
            (Names.lowering_backend, _backend_for_lowering),
            (Names.array_platform, _platform_of_array),
        ):
            stack.enter_context(wrapped(place, answer, innermost=True))
        stack.enter_context(device_list.on_memory_stats(_memory_stats, runtime=True))
        yield


_POSING: SharedPatch[None] = SharedPatch(_answering)
