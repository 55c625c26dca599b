"""Where JAX keeps its clients, and so its list of devices."""

import contextlib
import functools
import gc
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

from faketools._jax.cache_scopes import Scope
from faketools._jax.compiled.types import Client
from faketools._jax.config import global_setting
from faketools._jax.hooks.patch import Wrapper, changed, patched, wrapped
from faketools._jax.hooks.settings import start_up_options_accepted
from faketools._jax.names import Names, private
from faketools._util.shared_patch import SharedPatch

# A client costs a few threads for each device, and lives while code compiled for it
# is cached. So clients are reused, and there is a limit to how many are kept.
MAX_KEPT_CLIENTS = 16
MAX_KEPT_DEVICES = 4096


class Backend(NamedTuple):
    """JAX's CPU client, and its default one. None leaves the default as it is."""

    cpu: Client
    default: Client | None


_lock = threading.RLock()
_clients: dict[tuple[Hashable, int], Client] = {}
_thread = threading.local()
_scopes = weakref.WeakKeyDictionary[Client, Scope]()


def make_cpu_client(n_devices: int, **cluster: object) -> Client:
    client: Client = private.make_cpu_client(
        asynchronous=jax.config.read("jax_cpu_enable_async_dispatch"),
        num_devices=n_devices,
        **cluster,
    )
    return client


def pooled_clients(count: int, *roles: Hashable) -> list[Client]:
    """Returns a distinct client with `count` devices for each role."""
    keys = [(role, count) for role in roles]
    with _lock:
        wanted = {*_clients, *keys}
        if len(wanted) > len(_clients) and (
            len(wanted) > MAX_KEPT_CLIENTS
            or sum(count for _, count in wanted) > MAX_KEPT_DEVICES
        ):
            _release_idle_clients()
        for key in keys:
            if key not in _clients:
                _clients[key] = make_cpu_client(count)
        return [_clients[key] for key in keys]


def _release_idle_clients() -> None:
    in_use = [client for backend in BACKEND.settings() for client in backend]
    for key in [key for key, client in _clients.items() if client not in in_use]:
        del _clients[key]
    _clear_caches()
    gc.collect()


def host_client() -> Client:
    """Returns JAX's CPU client. Unlike `jax.devices`, it starts no accelerator."""
    client: Client | None = private.backends.get("cpu")
    return client or _spare_cpu_client()


@functools.cache
def _spare_cpu_client() -> Client:
    client: Client = private.make_default_cpu_client()
    return client


def on_memory_stats(
    subscriber: Wrapper, *, runtime: bool = False
) -> AbstractContextManager[None]:
    """`subscriber(read, device)` answers `device.memory_stats()`."""
    return wrapped(Names.device_memory_stats, subscriber, innermost=runtime)


def on_live_arrays(subscriber: Wrapper) -> AbstractContextManager[None]:
    """`subscriber(read, client)` answers `client.live_arrays()`."""
    return wrapped(Names.live_arrays, subscriber)


def backends_started() -> bool:
    return bool(private.backends_are_initialized())


def _clear_caches() -> None:
    """`jax.clear_caches()`, less what keeps colocated objects alive and listed."""
    module = sys.modules.get("jax.experimental.colocated_python.obj")
    registry = getattr(module, "SINGLETON_INSTANCE_REGISTRY", None)
    instances = getattr(registry, "_storage", None)
    with contextlib.ExitStack() as stack:
        if instances:
            stack.enter_context(patched(Names.clear_colocated_programs, lambda: None))
        jax.clear_caches()
    if registry and instances:
        registry._storage.update(instances)


@contextlib.contextmanager
def _clients_in_use(cpu: Client, default: Client | None) -> Iterator[None]:
    """Makes `cpu` JAX's CPU backend, and starts no other backend.

    `default`, unless it is None, takes the place of an accelerator as the default.
    """
    ours = {"cpu": cpu}
    with contextlib.ExitStack() as stack:
        if default is not None and default.platform != "cpu":
            ours[default._raw_platform] = default  # For `jax.devices("tpu")`.
            stack.enter_context(_plugins_loaded_on_demand(default._raw_platform))
        stack.callback(_forget_devices)
        stack.enter_context(changed(Names.backends, lambda real: real | ours))
        # `clear_backends()` still clears the caches, but these clients stay.
        stack.enter_context(wrapped(Names.clear_backends, lambda _: None))
        stack.enter_context(wrapped(Names.get_default_device, _ours))
        # A trace may hold the number of devices, and is for these clients alone.
        stack.enter_context(_scopes.setdefault(cpu, Scope()).opened())
        if default is not None:
            stack.enter_context(patched(Names.default_backend, default))
            # A default device that the user has set is one of another client's.
            first = default.devices()[0]
            stack.enter_context(global_setting("jax_default_device", first))
            stack.enter_context(_absl_flags_definable())
        stack.enter_context(start_up_options_accepted())
        _forget_devices()
        if default not in (None, cpu):
            stack.enter_context(_default_by_thread())
        yield


@contextlib.contextmanager
def _plugins_loaded_on_demand(platform: str) -> Iterator[None]:
    """JAX loads all plugins before it lists any device, and CUDA's takes 0.2 s.

    One that is loaded later, as for a compiler, must not find its name taken by a fake.
    """

    def without_platform(clients: dict[str, Client]) -> dict[str, Client]:
        return {name: each for name, each in clients.items() if name != platform}

    def register(original: Wrapper, *args: object, **kwargs: object) -> None:
        with changed(Names.backends, without_platform):
            original(*args, **kwargs)

    with (
        patched(Names.start_backends, lambda: private.backends),
        wrapped(Names.register_backend_factory, register),
    ):
        yield


@contextlib.contextmanager
def also_named(platform: str, client: Client) -> Iterator[None]:
    """Makes `jax.devices(platform)` give `client`'s devices, unless it has some."""
    try:
        with changed(Names.backends, lambda real: {platform: client} | real):
            yield
    finally:
        _forget_devices()


def _ours(chosen: Callable[[], jax.Device]) -> jax.Device:
    """Replaces a default device that the program took from the CPU client before."""
    device, clients = chosen(), private.backends
    in_use = *clients.values(), private.default_backend
    if device.platform != "cpu" or device.client in in_use:
        return device
    devices = clients["cpu"].devices()
    return devices[device.id % len(devices)]


def _absl_flags_definable() -> AbstractContextManager[None]:
    """JAX makes a string flag of its default device, and fails if that is a device."""

    def without_default_device(
        define_flags: Callable[..., None], config: object
    ) -> None:
        with jax.default_device(None):
            define_flags(config)

    return wrapped(Names.config_with_absl, without_default_device)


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


def _is_cached(function: object) -> bool:
    return hasattr(function, "cache_clear")


def _forget_devices() -> None:
    for cached in (
        private.get_backend,
        private.cached_local_devices,
        private.cached_process_count,
    ):
        if cached is not _get_backend:
            cached.cache_clear()
    inspect.unwrap(private.pmap_devices, stop=_is_cached).cache_clear()
    module = sys.modules.get("jax.experimental.colocated_python.serialization")
    if devices_by_id := getattr(module, "_get_cpu_device_map", None):
        devices_by_id.cache_clear()


@contextlib.contextmanager
def _default_by_thread() -> Iterator[None]:
    """JAX's caches would hand one thread's answer to another, so these have none."""
    with (
        patched(Names.local_devices, _local_devices),
        patched(Names.get_backend, _get_backend),
    ):
        yield


def _get_backend(platform: str | Client | None = None) -> object:
    default = getattr(_thread, "default", None)
    return private.get_backend_uncached(platform or default or private.default_backend)


def _local_devices(*args: object, **kwargs: object) -> object:
    return private.cached_local_devices.__wrapped__(*args, **kwargs)


BACKEND: SharedPatch[Backend] = SharedPatch(lambda new: _clients_in_use(*new))
