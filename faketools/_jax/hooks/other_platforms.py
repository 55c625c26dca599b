"""Lets JAX trace and lower for a platform whose runtime is not installed."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from faketools._jax.cache_scopes import Scope
from faketools._jax.hooks.patch import wrapped
from faketools._jax.lookup import Name
from faketools._jax.names import Names, private

# Pallas asks which chip it is on, through modules that differ between releases. Where
# the answer would be a CPU, it is told these.
_USUAL_CHIPS = {
    "tpu": ("TPU v5p", ("tpu_info", "pallas.mosaic.tpu_info")),
    "cuda": ("NVIDIA H100", ("gpu_info", "pallas.triton.gpu_info")),
}
_SCOPES = {platform: Scope() for platform in _USUAL_CHIPS}


class _Runtime:
    """Stands for a backend while a host callback is lowered. Nothing ever calls it."""

    def make_python_callback_from_host_send_and_recv(self, *_: object) -> object:
        return self


@contextlib.contextmanager
def preparing_for(platform: str) -> Iterator[None]:
    """Removes, in this thread, the failures that are only for want of a device."""
    thread = threading.get_ident()
    chip, modules = _USUAL_CHIPS.get(platform, ("", ()))

    def backend(
        real: Callable[..., object], context: object, optional: bool = False
    ) -> object:
        if optional or threading.get_ident() != thread:
            return real(context, optional)
        return real(context, optional=True) or _Runtime()

    def kind(real: Callable[[], str]) -> str:
        found = real()
        return chip if found == "cpu" and threading.get_ident() == thread else found

    def cores(real: Callable[[], int]) -> int:
        try:
            return real()
        except AttributeError:  # A CPU device does not say.
            return 1

    with contextlib.ExitStack() as stack:
        stack.enter_context(wrapped(Names.lowering_backend, backend))
        # Or JAX would drop the frames that say which operation has failed.
        stack.enter_context(private.traceback_filtering("off"))
        if chip:
            stack.enter_context(_SCOPES[platform].opened_in_this_thread())
        for name in modules:
            if name.startswith("pallas.") and "jax._src.pallas.core" not in sys.modules:
                continue
            if Name(f"{name}:get_device_kind", "").exists:
                stack.enter_context(wrapped(Name(f"{name}:get_device_kind", ""), kind))
            if Name(f"{name}:get_num_device_cores", "").exists:
                stack.enter_context(
                    wrapped(Name(f"{name}:get_num_device_cores", ""), cores)
                )
        yield
