"""Lets code that asks for NVIDIA's libraries trace and lower where they are missing."""

import contextlib
import sys
import types
from collections.abc import Iterator

from faketools._jax.hooks.patch import changed
from faketools._jax.lookup import Name

_CUDNN_LIBRARIES = Name(
    "cudnn.fused_attention_stablehlo:cuda_versions", "cuDNN's version"
)
_MOSAIC_ATTENTION = "jax.experimental.pallas.ops.gpu.attention_mgpu"
_MOSAIC_ATTENTION_LIBRARIES = Name(
    f"{_MOSAIC_ATTENTION}:cuda_versions", "CUDA's version"
)

# CUDA 13.0 and cuDNN 9.13, with which JAX refuses nothing for the version's sake.
_VERSIONS = types.SimpleNamespace(
    cuda_runtime_get_version=lambda: 13_000, cudnn_get_version=lambda: 91_300
)


@contextlib.contextmanager
def as_if_installed() -> Iterator[None]:
    """For stand-in GPUs. Libraries that are installed keep their own versions."""
    places = [_CUDNN_LIBRARIES]
    if _MOSAIC_ATTENTION in sys.modules:  # It is slow to import.
        places.append(_MOSAIC_ATTENTION_LIBRARIES)
    with contextlib.ExitStack() as stack:
        for place in places:
            stack.enter_context(changed(place, lambda real: real or _VERSIONS))
        yield
