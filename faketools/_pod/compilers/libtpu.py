"""Loads the TPU compiler, without hardware, network, noise or files.

This is all the code that needs libtpu. CI has no libtpu, and so does not run it.
"""

import contextlib
import functools
import math
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from typing import Any, cast

from jax.experimental import topologies

from faketools._hardware.description import Hardware
from faketools._jax.compiled.types import Client
from faketools._jax.hooks.patch import patched
from faketools._jax.names import Names, private
from faketools._pod.compilers import plugins

# libtpu reads these when it starts, which it does once in a process.
_LIBTPU_SETTINGS = {
    # Or it asks a cloud metadata server what machine this is, and reports to it.
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    # It prints at start-up without these three, which do not affect a topology.
    "TPU_ACCELERATOR_TYPE": "v5e-1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_STARTUP_SUMMARY": "0",
    # With any lower level it leaves log files, even if their folder is "disabled".
    "TPU_LOG_DIR": "disabled",
    "TPU_MIN_LOG_LEVEL": "3",
    # Or it takes the lock file that gives one process the machine's TPUs.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_FLAGS = "LIBTPU_INIT_ARGS"


def is_installed() -> bool:
    return private.get_tpu_library_path() is not None


def kernels_written_for_it() -> contextlib.AbstractContextManager[None]:
    """Only on a TPU host does JAX write kernels in the format of its libtpu."""
    return patched(Names.running_in_cloud_tpu_vm, is_installed())


def client_for(hardware: Hardware) -> Client:
    if not is_installed():
        raise plugins.missing("TPU", "jax[tpu]", "Linux on x86-64")
    shape = hardware.shape
    # Links close into a ring in whole cubes, and along a flat pod's full side.
    cubes = len(shape) == 3 and math.prod(shape) >= 64
    rings = [cubes or (len(shape) == 2 and size == 16) for size in shape]
    flags = {_FLAGS: f"--install_signal_handlers=false {_flags_at_start()}"}
    with _hangup_handler_kept(), plugins.loaded({**_LIBTPU_SETTINGS, **flags}):
        found = topologies.get_topology_desc(
            f"{hardware.family}:{'x'.join(map(str, shape))}",
            platform="tpu",
            chip_config_name="megacore" if hardware.chip.cores == 2 else "default",
            chips_per_host_bounds=hardware.host_shape,
            wrap=(*rings, False)[:3],
            num_slices=hardware.slices,
        )
    return cast(Client, cast(Any, found.devices[0]).client)


@functools.cache
def _flags_at_start() -> str:
    return os.environ.get(_FLAGS, "")


def warn_of_late_flags() -> None:
    """Scripts often set the compiler's flags in their first lines: too late."""
    if (flags := os.environ.get(_FLAGS, "")) != _flags_at_start():
        warnings.warn(
            f"fake_pod compiles without {_FLAGS}={flags!r}, which was set after libtpu "
            "had started. Set it before the first fake_pod, as in the shell.",
            stacklevel=1,
        )


@contextlib.contextmanager
def _hangup_handler_kept() -> Iterator[None]:
    """libtpu takes this one signal whatever its flags say."""
    handler = signal.getsignal(signal.SIGHUP)
    try:
        yield
    finally:
        if (
            handler is not None
            and threading.current_thread() is threading.main_thread()
        ):
            signal.signal(signal.SIGHUP, handler)
