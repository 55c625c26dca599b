"""Makes CPU clients and swaps them in for JAX's own."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax

from faketools._jax.config import global_setting
from faketools._jax.patches.patch import patched
from faketools._jax.private import member, private

_thread = threading.local()


def make_cpu_client(n_devices: int, **cluster: Any) -> Any:
    return private("lib", "xla_client").make_cpu_client(
        asynchronous=jax.config.read("jax_cpu_enable_async_dispatch"),
        num_devices=n_devices,
        **cluster,
    )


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
def clients_in_use(cpu: Any, default: Any) -> Iterator[None]:
    """Makes `cpu` JAX's CPU backend, and starts no other backend.

    `default`, unless it is None, takes the place of an accelerator as the default.
    """
    backends = {**private("xla_bridge", "_backends"), "cpu": cpu}
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_devices)
        stack.enter_context(patched("xla_bridge", "_backends", backends))
        if default is not None:
            stack.enter_context(patched("xla_bridge", "_default_backend", default))
            # The default device is part of jit's cache key, so code compiled for
            # either client stays compiled and never runs on the other.
            first = default.devices()[0]
            stack.enter_context(global_setting("jax_default_device", first))
            stack.enter_context(_absl_flags_definable())
        _forget_devices()
        if default not in (None, cpu):
            stack.enter_context(_default_by_thread())
        yield


def _absl_flags_definable() -> AbstractContextManager[None]:
    """JAX makes a string flag of its default device, and fails if that is a device."""
    owner = type(jax.config)
    define_flags = member(owner, "config_with_absl")

    def without_default_device(config: Any) -> None:
        with jax.default_device(None):
            define_flags(config)

    return patched(owner, "config_with_absl", without_default_device)


@contextlib.contextmanager
def default_in_this_thread(client: Any) -> Iterator[None]:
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


def _get_backend(platform: Any = None) -> Any:
    default = getattr(_thread, "default", None)
    return private("xla_bridge", "_get_backend_uncached")(
        platform or default or private("xla_bridge", "_default_backend")
    )


def _local_devices(*args: Any, **kwargs: Any) -> Any:
    return private("xla_bridge", "local_devices").__wrapped__(*args, **kwargs)
