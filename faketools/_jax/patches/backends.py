"""Makes CPU clients and swaps them in for JAX's own."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

import jax

from faketools._jax.cache_scopes import Scope
from faketools._jax.config import global_setting
from faketools._jax.patches.patch import patched, wrapped
from faketools._jax.private import member, private


class Client(Protocol):
    """A backend of JAX, as far as faketools uses it."""

    def devices(self) -> list[jax.Device]: ...


_thread = threading.local()
_scopes = weakref.WeakKeyDictionary[Client, Scope]()


def make_cpu_client(n_devices: int, **cluster: object) -> Client:
    client: Client = private("lib", "xla_client").make_cpu_client(
        asynchronous=jax.config.read("jax_cpu_enable_async_dispatch"),
        num_devices=n_devices,
        **cluster,
    )
    return client


def backends_started() -> bool:
    return bool(private("xla_bridge", "backends_are_initialized")())


def clear_caches() -> None:
    """`jax.clear_caches()`, less the list that live colocated objects must be on."""
    module = sys.modules.get("jax.experimental.colocated_python.obj")
    registry = getattr(module, "SINGLETON_INSTANCE_REGISTRY", None)
    instances = getattr(registry, "_storage", None)
    jax.clear_caches()
    if registry and instances:
        registry._storage.update(instances)


@contextlib.contextmanager
def clients_in_use(cpu: Client, default: Client | None) -> Iterator[None]:
    """Makes `cpu` JAX's CPU backend, and starts no other backend.

    `default`, unless it is None, takes the place of an accelerator as the default.
    """
    backends = {**private("xla_bridge", "_backends"), "cpu": cpu}
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_devices)
        stack.enter_context(patched("xla_bridge", "_backends", backends))
        # `clear_backends()` still clears the caches, but these clients stay.
        stack.enter_context(wrapped("xla_bridge", "_clear_backends", lambda _: None))
        stack.enter_context(wrapped("interpreters.pxla", "get_default_device", _ours))
        # A trace may hold the number of devices, and is for these clients alone.
        stack.enter_context(_scopes.setdefault(cpu, Scope()).opened())
        if default is not None:
            stack.enter_context(patched("xla_bridge", "_default_backend", default))
            # A default device that the user has set is one of another client's.
            first = default.devices()[0]
            stack.enter_context(global_setting("jax_default_device", first))
            stack.enter_context(_absl_flags_definable())
        _forget_devices()
        if default not in (None, cpu):
            stack.enter_context(_default_by_thread())
        yield


def _ours(chosen: Callable[[], jax.Device]) -> jax.Device:
    """Replaces a default device that the program took from the CPU client before."""
    device, clients = chosen(), private("xla_bridge", "_backends")
    in_use = *clients.values(), private("xla_bridge", "_default_backend")
    if device.platform != "cpu" or device.client in in_use:
        return device
    devices = clients["cpu"].devices()
    return devices[device.id % len(devices)]


def _absl_flags_definable() -> AbstractContextManager[None]:
    """JAX makes a string flag of its default device, and fails if that is a device."""
    owner = type(jax.config)
    define_flags = member(owner, "config_with_absl")

    def without_default_device(config: object) -> None:
        with jax.default_device(None):
            define_flags(config)

    return patched(owner, "config_with_absl", without_default_device)


@contextlib.contextmanager
def default_in_this_thread(client: Client) -> Iterator[None]:
    """Hides stand-in accelerators from one thread, which sees `client` instead."""
    before, _thread.default = getattr(_thread, "default", None), client
    try:
        _forget_devices()
        yield
    finally:
        _thread.default = before
        _forget_devices()


def _forget_devices() -> None:
    for name in ("get_backend", "local_devices", "process_count"):
        if (cached := private("xla_bridge", name)) is not _get_backend:
            cached.cache_clear()
    private("pmap", "_get_mesh_devices").cache_clear()
    module = sys.modules.get("jax.experimental.colocated_python.serialization")
    if devices_by_id := getattr(module, "_get_cpu_device_map", None):
        devices_by_id.cache_clear()


@contextlib.contextmanager
def _default_by_thread() -> Iterator[None]:
    """JAX's caches would hand one thread's answer to another, so these have none."""
    with (
        patched(jax, "local_devices", _local_devices),
        patched("xla_bridge", "get_backend", _get_backend),
    ):
        yield


def _get_backend(platform: str | Client | None = None) -> object:
    default = getattr(_thread, "default", None)
    return private("xla_bridge", "_get_backend_uncached")(
        platform or default or private("xla_bridge", "_default_backend")
    )


def _local_devices(*args: object, **kwargs: object) -> object:
    return private("xla_bridge", "local_devices").__wrapped__(*args, **kwargs)
