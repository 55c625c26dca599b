"""Makes this process one host of a CPU cluster that never leaves the machine."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping

import jax

from faketools._jax import cache_marks, cache_scopes
from faketools._jax.hooks.devices import make_cpu_client
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names, private

LOOPBACK = "127.0.0.1"

# The parent notices failures and keeps the time, so the runtime need do neither.
_PATIENCE_SECONDS = 24 * 60 * 60

# Options about the parent's own devices, network and traces. Each is also read from
# the environment, under its name in capitals.
_NOT_CARRIED = (
    "check_vma",
    "eager_constant_folding",
    "jax_backend_target",
    "jax_check_proxy_envs",
    "jax_coordinator_",
    "jax_cpu_collectives_",
    "jax_cross_host_",
    "jax_default_device",
    "jax_disable_jit",
    "jax_distributed_verify_",
    "jax_enable_recoverability",
    "jax_force_dcn_",
    "jax_local_device_ids",
    "jax_mock_",
    "jax_mtls_",
    "jax_num_cpu_devices",
    "jax_partition_index",
    "jax_pjrt_client_",
    "jax_platform",
    "jax_slice_index",
    "jax_xla_backend",
    "mock_",
)
# `fake_compilation_cache` sets these. A host has only what the environment gives it.
_CACHE_OPTIONS = (
    "jax_compilation_cache_",
    "jax_enable_compilation_cache",
    "jax_persistent_cache_",
)
# Fakes keep their entries in jit's cache apart with negative values of these.
_CACHE_MARKS = (cache_scopes.OPTION, cache_marks.OPTION)

# Never closed. It keeps its changes from being undone by the garbage collector.
_for_good = contextlib.ExitStack()
preempted = threading.Event()
"""JAX takes SIGTERM as notice, and this is set at the step that the hosts agree on."""


def host_environment() -> dict[str, str]:
    """Returns this process's environment, less what would send a host elsewhere."""
    foreign = tuple(name.upper() for name in _NOT_CARRIED if name.startswith("jax_"))
    kept = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
    # gRPC sends even loopback traffic through `http_proxy`, unless told not to.
    bypass = kept.get("no_grpc_proxy") or kept.get("no_proxy")
    return kept | {
        "JAX_PLATFORMS": "cpu",
        "no_grpc_proxy": f"{LOOPBACK},{bypass}" if bypass else LOOPBACK,
    }


def carried_settings() -> dict[str, object]:
    """Returns JAX's options as this thread sees them, for a host to take on."""
    settings = {
        name: value
        for name, value in jax.config.values.items()
        if not name.startswith(_NOT_CARRIED + _CACHE_OPTIONS)
        and not (name in _CACHE_MARKS and value < 0)
    }
    # Setting this one would overwrite the three that it stands for.
    settings.pop("jax_transfer_guard", None)
    return settings


def take_on_settings(settings: Mapping[str, object]) -> None:
    current = jax.config.values
    for name, value in settings.items():
        if name in current:
            if current[name] != value:
                jax.config.update(name, value)
        elif isinstance(value, bool | int | float | str):
            # The module that defines it will read this, if it is ever imported.
            os.environ[name.upper()] = str(value)


def join_cluster(port: int, index: int, hosts: int, n_devices: int) -> None:
    """Connects to the other hosts, and starts a backend that spans all of them."""
    address = f"{LOOPBACK}:{port}"
    jax.config.update("jax_check_proxy_envs", False)
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=hosts,
        process_id=index,
        local_device_ids=list(range(n_devices)),
        cluster_detection_method="deactivate",
        initialization_timeout=_PATIENCE_SECONDS,
        heartbeat_timeout_seconds=_PATIENCE_SECONDS,
    )
    _for_good.enter_context(wrapped(Names.sync_point, _note_preemption))

    client = private.distributed_state.client
    # JAX's own factory has gloo listen on the address that the host name resolves to.
    collectives = private.make_gloo_tcp_collectives(
        distributed_client=client, hostname=LOOPBACK
    )
    private.register_backend_factory(
        "cpu",
        lambda: make_cpu_client(
            n_devices,
            distributed_client=client,
            node_id=index,
            num_nodes=hosts,
            collectives=collectives,
        ),
        fail_quietly=False,
    )
    # A test module that sets the count for the parent is imported here as well.
    private.num_cpu_devices._parser = lambda _: n_devices
    jax.config.update("jax_num_cpu_devices", n_devices)
    jax.devices()


def _note_preemption(reached: Callable[[int], bool], step_id: int) -> bool:
    if answer := reached(step_id):
        preempted.set()
    return answer
