"""Makes this process host 0 of the pod. The other hosts are taken to do as it does."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import multihost_utils

from faketools._jax.patches.backends import Client
from faketools._jax.patches.patch import patched, wrapped
from faketools._jax.patches.pod import array, runs
from faketools._jax.private import private


@contextlib.contextmanager
def as_first_host() -> Iterator[None]:
    client = private("lib", "_jax").CompileOnlyPyClient
    has_libtpu = private("xla_bridge", "get_tpu_library_path")() is not None
    with contextlib.ExitStack() as stack:
        for change in (
            # Only on a TPU host does JAX write kernels in the format of its libtpu.
            patched("cloud_tpu_init", "running_in_cloud_tpu_vm", has_libtpu),
            patched(client, "local_devices", _local_devices),
            patched(client, "local_device_count", lambda c: len(_local_devices(c))),
            patched(client, "live_arrays", _live_arrays),
            # What JAX asks of a client, and a client with hardware affirms.
            mock.patch.object(client, "serialize_with_sdy", True, create=True),
            mock.patch.object(
                client, "supports_cross_host_transfers", True, create=True
            ),
            wrapped(jax.Device, "memory_stats", _memory_stats),
            wrapped("xla_bridge", "backends", _with_pods),
            # These would wait for a coordinator or for hosts that do not exist.
            wrapped(jax.distributed, "initialize", _skip),
            wrapped(multihost_utils, "assert_equal", _skip),
            wrapped(multihost_utils, "broadcast_one_to_all", _own_values),
        ):
            stack.enter_context(change)
        yield


def cpu_client() -> Client:
    """Returns JAX's CPU client. Unlike `jax.devices`, it starts no accelerator."""
    client: Client = (
        private("xla_bridge", "_backends").get("cpu") or _spare_cpu_client()
    )
    return client


@functools.cache
def _spare_cpu_client() -> Client:
    client: Client = private("xla_bridge", "make_cpu_client")()
    return client


def _local_devices(client: Client) -> list[jax.Device]:
    return [device for device in client.devices() if device.process_index == 0]


def _live_arrays(client: Client) -> list[array.PodArray]:
    run = runs.run_on(client)
    return [] if run is None else array.live_arrays(run)


def _memory_stats(original: Callable[..., object], device: jax.Device) -> object:
    run = runs.run_on(device.client)
    return original(device) if run is None else run.memory_stats(device)


def _with_pods(original: Callable[[], dict[str, Client]]) -> dict[str, Client]:
    """Lets `jax.devices("tpu")` and `jax.devices("gpu")` find the pod."""
    clients: list[Any] = [run.client for run in runs.all_runs()]
    return {**original(), **{client._raw_platform: client for client in clients}}


def _skip(original: object, *args: object, **kwargs: object) -> None:
    pass


def _own_values(
    original: Callable[..., object], in_tree: object, is_source: bool | None = None
) -> object:
    if is_source is None or is_source:
        return jax.tree.map(np.asarray, in_tree)
    return original(in_tree, is_source)
