"""Loads the TPU and GPU compilers, without hardware, network, noise or files."""

import contextlib
import functools
import importlib
import importlib.util
import mmap
import os
import pkgutil
import signal
import threading
import warnings
from collections.abc import Iterator, Mapping
from types import ModuleType

import jax
from jax.experimental import topologies

from faketools._jax.patches.backends import Client
from faketools._jax.private import private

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
# Or JAX's CUDA plugin looks for a GPU, and logs a traceback if there is none.
_CUDA_SETTINGS = {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}

_lock = threading.RLock()


def tpu_client(topology: str, **options: object) -> Client:
    """Returns a client whose devices are those of a topology such as `v5e:4x4`."""
    if private("xla_bridge", "get_tpu_library_path")() is None:
        raise _missing("TPU", "jax[tpu]", "Linux on x86-64")
    flags = {_FLAGS: f"--install_signal_handlers=false {_flags_at_start()}"}
    settings = {**_LIBTPU_SETTINGS, **_CUDA_SETTINGS, **flags}
    with _lock, _environment(settings), _hangup_handler_kept():
        private("xla_bridge", "_discover_and_register_pjrt_plugins")()
        found = topologies.get_topology_desc(topology, platform="tpu", **options)
    return _client_of(found.devices[0])


@functools.cache
def _flags_at_start() -> str:
    return os.environ.get(_FLAGS, "")


def warn_of_late_tpu_flags() -> None:
    """Scripts often set the compiler's flags in their first lines: too late."""
    if (flags := os.environ.get(_FLAGS, "")) != _flags_at_start():
        warnings.warn(
            f"fake_pod compiles without {_FLAGS}={flags!r}, which was set after libtpu "
            "had started. Set it before the first fake_pod, as in the shell.",
            stacklevel=1,
        )


def gpu_client(description: str, hosts: int, per_host: int) -> Client:
    """Returns a client for GPUs that XLA's text `description` describes."""
    plugin = _cuda_plugin()
    with _lock, _environment(_CUDA_SETTINGS):
        private("xla_bridge", "_discover_and_register_pjrt_plugins")()
        if "cuda" not in private("xla_bridge", "_topology_factories"):
            plugin.initialize()  # JAX has tried already, and gave up for want of a GPU.
        # The first number counts the groups of hosts that NVLink joins.
        found = topologies.get_topology_desc(
            platform="cuda", target_config=description, topology=f"{hosts}x1x{per_host}"
        )
    return _client_of(found.devices[0])


@functools.cache
def gpu_description(device_kind: str) -> str:
    """Returns the description of a GPU model that the CUDA plugin has built in."""
    path = _cuda_plugin()._get_library_path()
    with (
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        named = library.find(f'\ndevice_description_str: "{device_kind}"'.encode())
        start = library.rfind(b"gpu_device_info {", 0, max(named, 0))
        if start < 0:
            raise ValueError(
                f"fake_pod: this release of JAX's CUDA plugin does not describe the "
                f"{device_kind}. Install a newer one, or give a file that describes it."
            )
        return library[start : library.find(b"\0", named)].decode()


def gpu_memory_fraction() -> float:
    """Returns the share of a GPU's memory that JAX would take for arrays."""
    options = private("lib", "xla_client").generate_pjrt_gpu_plugin_options()
    return float(options.get("memory_fraction", 0.75))


def _client_of(device: jax.Device) -> Client:
    client: Client = device.client
    return client


def _cuda_plugin() -> ModuleType:
    if plugins := importlib.util.find_spec("jax_plugins"):
        for module in pkgutil.iter_modules(plugins.submodule_search_locations):
            if module.name.startswith("xla_cuda"):
                return importlib.import_module(f"jax_plugins.{module.name}")
    raise _missing("GPU", "jax[cuda13]", "Linux")


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Unlike `mock.patch.dict`, it never empties the environment for a moment."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    try:
        os.environ.update(settings)
        yield
    finally:
        os.environ.update(before)
        for name in settings.keys() - before.keys():
            del os.environ[name]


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


def _missing(kind: str, requirement: str, platform: str) -> ImportError:
    return ImportError(
        f"fake_pod needs the {kind} compiler, which is not installed. It is in the "
        f"extra faketools[{kind.lower()}]; or run `pip install '{requirement}'`. It "
        f"exists only for {platform}. On any platform, assert_lowers_for checks that "
        f"a program lowers for a {kind}."
    )
