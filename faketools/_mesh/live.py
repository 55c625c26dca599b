"""Answers `jax.live_arrays()` and `device.memory_stats()` for stand-in devices."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NoReturn

import jax

from faketools._hardware.devices import hardware_of
from faketools._jax.compiled.types import Client
from faketools._jax.hooks.devices import on_live_arrays, on_memory_stats
from faketools._mesh.array import MeshArray, all_mesh_arrays, buffer_of


@contextlib.contextmanager
def counted_by_device() -> Iterator[None]:
    with on_live_arrays(_live_arrays), on_memory_stats(_memory_stats):
        yield


class _Stats(dict[str, int]):
    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(
            f"fake_mesh knows {' and '.join(self)}, but not {key}. For a peak, use "
            "assert_max_memory or fake_pod."
        )


def _on(client: Client) -> list[MeshArray]:
    arrays = all_mesh_arrays()
    return [x for x in arrays if x.sharding._internal_device_list[0].client is client]


def _live_arrays(original: Callable[..., list[jax.Array]], client: Client) -> object:
    """The client lists buffers, each of which would pass for an array on device 0."""
    if hardware_of(client) is None:
        return original(client)
    ours = _on(client)
    hidden = {id(x.buffer) for x in ours}
    hidden |= {id(x.by_device) for x in ours if x.label.spread_axes}
    plain = [x for x in original(client) if id(x) not in hidden]
    return [*plain, *(x for x in ours if not x.twin_of)]


def _memory_stats(
    original: Callable[..., dict[str, int] | None], device: jax.Device
) -> object:
    stats = original(device)
    if stats is None or hardware_of(device.client) is None:
        return stats
    twins = (x for x in _on(device.client) if x.twin_of)
    held: dict[int, int] = {}  # By address, since arrays may share their memory.
    for x in *device.client.live_arrays(), *twins:
        is_shard = type(x) is MeshArray and x.origin is not None  # Its twin counts.
        sharding = x.sharding
        if (
            sharding.memory_kind == "device"
            and device in sharding.device_set
            and not is_shard
        ):
            size = math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize
            held[buffer_of(x).unsafe_buffer_pointer()] = size
    return _Stats(stats, bytes_in_use=sum(held.values()))
