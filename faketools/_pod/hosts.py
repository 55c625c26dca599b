"""Makes this process host 0 of the pod. The other hosts are taken to do as it does."""

import contextlib
from collections.abc import Callable, Iterator

import jax
import numpy as np

from faketools._hardware import start_up
from faketools._jax.compiled.types import Client
from faketools._jax.hooks.devices import on_memory_stats
from faketools._jax.hooks.patch import changed, patched, wrapped
from faketools._jax.names import Names
from faketools._pod import array, runs


@contextlib.contextmanager
def as_first_host() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for change in (
            patched(Names.compiler_local_devices, _local_devices),
            patched(
                Names.compiler_local_device_count, lambda c: len(_local_devices(c))
            ),
            patched(Names.compiler_live_arrays, _live_arrays),
            # What JAX asks of a client, and a client with hardware affirms.
            changed(Names.compiler_takes_shardy, lambda _: True, is_new=True),
            changed(Names.compiler_crosses_hosts, lambda _: True, is_new=True),
            on_memory_stats(_memory_stats),
            # These would wait for a coordinator or for hosts that do not exist.
            start_up.without_waiting(),
            wrapped(Names.hosts_assert_equal, _skip),
            wrapped(Names.broadcast_one_to_all, _own_values),
        ):
            stack.enter_context(change)
        yield


def _local_devices(client: Client) -> list[jax.Device]:
    return [device for device in client.devices() if device.process_index == 0]


def _live_arrays(client: Client) -> list[array.PodArray]:
    run = runs.run_on(client)
    return [] if run is None else array.live_arrays(run)


def _memory_stats(original: Callable[..., object], device: jax.Device) -> object:
    run = runs.run_on(device.client)
    return original(device) if run is None else run.memory_stats(device)


def _skip(original: object, *args: object, **kwargs: object) -> None:
    pass


def _own_values(
    original: Callable[..., object], in_tree: object, is_source: bool | None = None
) -> object:
    if is_source is None or is_source:
        return jax.tree.map(np.asarray, in_tree)
    return original(in_tree, is_source)
