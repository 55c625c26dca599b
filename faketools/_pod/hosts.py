"""Makes this process host 0 of the pod. The other hosts are taken to do as it does."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax

from faketools._hardware import start_up
from faketools._jax.compiled.types import Client
from faketools._jax.hooks.devices import on_live_arrays, on_memory_stats
from faketools._jax.hooks.patch import patched, wrapped
from faketools._jax.names import Names
from faketools._pod import array, between_hosts, runs

# What JAX asks of a client, and a client with hardware affirms.
_ABILITIES = "serialize_with_sdy", "supports_cross_host_transfers"


@contextlib.contextmanager
def as_first_host() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for change in (
            patched(Names.compiler_local_devices, _local_devices),
            patched(
                Names.compiler_local_device_count, lambda c: len(_local_devices(c))
            ),
            wrapped(Names.compiler_live_arrays, _live_arrays),
            wrapped(Names.client_attribute, _attribute),
            wrapped(Names.kind_of_devices, _device_kind),
            on_memory_stats(_memory_stats),
            on_live_arrays(_live_arrays),
            # These would wait for a coordinator or for hosts that do not exist.
            start_up.without_waiting(),
            between_hosts.answered_by_this_host(),
        ):
            stack.enter_context(change)
        yield


def _local_devices(client: Client) -> list[jax.Device]:
    return [device for device in client.devices() if device.process_index == 0]


def _attribute(original: Callable[..., object], client: Client, name: str) -> object:
    return (
        True if name in _ABILITIES and runs.run_on(client) else original(client, name)
    )


def _device_kind(original: Callable[..., str], devices: Sequence[jax.Device]) -> str:
    first = devices[0] if len(devices) else None
    return (
        first.device_kind if first and runs.run_on(first.client) else original(devices)
    )


def _live_arrays(original: Callable[..., object], client: Client) -> object:
    run = runs.run_on(client)
    return original(client) if run is None else array.live_arrays(run)


def _memory_stats(original: Callable[..., object], device: jax.Device) -> object:
    if (run := runs.run_on(device.client)) is None:
        return original(device)
    if device.process_index:
        raise jax.errors.JaxRuntimeError(
            f"INVALID_ARGUMENT: {device} is another host's, so its memory_stats() "
            "cannot be read. Use jax.local_devices()."
        )
    return run.memory_stats(device)
