"""Lets code that asks for NVIDIA's libraries trace and lower where they are missing."""

import contextlib
import sys
import types
from collections.abc import Iterator

from faketools._jax.hooks.patch import changed
from faketools._jax.names import Names

_MOSAIC_ATTENTION = "jax.experimental.pallas.ops.gpu.attention_mgpu"

# CUDA 13.0 and cuDNN 9.13, with which JAX refuses nothing for the version's sake.
_VERSIONS = types.SimpleNamespace(
    cuda_runtime_get_version=lambda: 13_000, cudnn_get_version=lambda: 91_300
)


@contextlib.contextmanager
def as_if_installed() -> Iterator[None]:
    """For stand-in GPUs. Libraries that are installed keep their own versions."""
    places = [Names.cudnn_libraries]
    if _MOSAIC_ATTENTION in sys.modules:  # It is slow to import.
        places.append(Names.mosaic_attention_libraries)
    with contextlib.ExitStack() as stack:
        for place in places:
            stack.enter_context(changed(place, lambda real: real or _VERSIONS))
        yield
