"""Loads the GPU compiler, without a GPU."""

import functools
import importlib
import importlib.util
import mmap
import pkgutil
from types import ModuleType
from typing import Any, cast

import jax
from jax.experimental import topologies

from faketools._hardware.description import Hardware
from faketools._jax.compiled.types import Client
from faketools._jax.names import private
from faketools._pod.compilers import plugins
from faketools._util.text import clip


def client_for(hardware: Hardware) -> Client:
    plugin, chip = _cuda_plugin(), hardware.chip
    description = chip.description or gpu_description(chip.device_kind)
    hosts = hardware.count // hardware.slices // hardware.per_host
    # The first number counts the groups of hosts that NVLink joins.
    topology = f"{hardware.slices}x{hosts}x{hardware.per_host}"
    with plugins.loaded({}):
        if "cuda" not in private.topology_factories:
            plugin.initialize()  # JAX has tried already, and gave up for want of a GPU.
        try:
            found = topologies.get_topology_desc(
                platform="cuda", target_config=description, topology=topology
            )
        except jax.errors.JaxRuntimeError as error:
            raise ValueError(
                f"fake_pod: XLA cannot use this GPU's description: {clip(str(error))}"
            ) from None
    return cast(Client, cast(Any, found.devices[0]).client)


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


def _cuda_plugin() -> ModuleType:
    if package := importlib.util.find_spec("jax_plugins"):
        for module in pkgutil.iter_modules(package.submodule_search_locations):
            if module.name.startswith("xla_cuda"):
                return importlib.import_module(f"jax_plugins.{module.name}")
    raise plugins.missing("GPU", "jax[cuda13]", "Linux")
