"""Makes the devices that a thread already has answer as an accelerator's do.

A check that is given a function and its arguments cannot hand out other devices: the
arguments are on these, and the function may hold a mesh of them.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator

import jax

from faketools._hardware import devices
from faketools._hardware.description import CPU, GPUS, TPUS, Chip
from faketools._jax.cache_scopes import Scope
from faketools._jax.hooks.devices import also_named
from faketools._jax.hooks.patch import Wrapper, wrapped
from faketools._jax.names import Names

_CHIPS = {
    "cpu": CPU,
    "cuda": GPUS["h100"],
    "rocm": Chip("gpu", "gfx942", compute_capability="gfx942"),
    "tpu": TPUS["v5p"],
}
_SCOPES = {platform: Scope() for platform in _CHIPS}


@contextlib.contextmanager
def disguised_as(platform: str) -> Iterator[None]:
    """Devices that are of this platform already, in a named fake, stay as they are."""
    chip, own = _CHIPS[platform], jax.devices()[0]
    with contextlib.ExitStack() as stack:
        # What is traced here has seen other devices than JAX's cache key says.
        stack.enter_context(_SCOPES[platform].opened_in_this_thread())
        if own.client._raw_platform != platform:
            stack.enter_context(_pallas_told(chip, own.device_kind))
            stack.enter_context(also_named(platform, own.client))
            # JAX keeps a mesh's abstract form for good, and the chips' links are not
            # known. So these two must see the devices as they are.
            stack.enter_context(wrapped(Names.abstract_device_from, _undisguised))
            stack.enter_context(wrapped(Names.create_device_mesh, _undisguised))
            stack.enter_context(devices.answering_as(chip))
        yield


def _undisguised(original: Wrapper, *args: object, **kwargs: object) -> object:
    with devices.answering_as(None):
        return original(*args, **kwargs)


@contextlib.contextmanager
def _pallas_told(chip: Chip, own_kind: str) -> Iterator[None]:
    """Under a mesh, Pallas asks the mesh's abstract form which chip it is on."""
    thread = threading.get_ident()

    def kind(real: Wrapper) -> object:
        found = real()
        is_ours = found == own_kind and threading.get_ident() == thread
        return chip.device_kind if is_ours else found

    def cores(real: Wrapper) -> object:
        return real() or chip.cores

    with contextlib.ExitStack() as stack:
        if (
            "jax.experimental.pallas" in sys.modules
        ):  # An import would empty JAX's caches.
            stack.enter_context(wrapped(Names.tpu_kind, kind))
            stack.enter_context(wrapped(Names.tpu_cores, cores))
            if Names.gpu_kind.exists:
                stack.enter_context(wrapped(Names.gpu_kind, kind))
        yield
