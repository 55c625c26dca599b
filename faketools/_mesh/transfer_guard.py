"""Applies `jax.transfer_guard` to reads, which move nothing from the one CPU buffer."""

import contextlib
from typing import Any

import jax

from faketools._hardware.description import Hardware
from faketools._hardware.devices import hardware_of
from faketools._jax.hooks import host_sync
from faketools._jax.names import private
from faketools._jax.releases import GATHERING_IS_A_TRANSFER


def guarding_reads(hardware: Hardware) -> contextlib.AbstractContextManager[None]:
    """Covers JAX's own arrays, which an accelerator's first device may hold."""
    if hardware.chip.platform == "cpu":
        return contextlib.nullcontext()
    # DLPack, the only `via`, moves nothing.
    return host_sync.on_read(lambda array, via: None if via else guard_read(array))


def guard_read(array: Any) -> None:
    level = jax.config.jax_transfer_guard_device_to_host
    if level not in ("disallow", "disallow_explicit") or array._npy_value is not None:
        return
    state = private.guard_state()
    if level == "disallow" and (state.explicit_device_get or state.explicit_device_put):
        return
    hardware = hardware_of(array.sharding._internal_device_list[0].client)
    # A CPU device's memory is the host's, so at most gathering shards moves data.
    is_gathered = GATHERING_IS_A_TRANSFER and not array.is_fully_replicated
    if hardware and (hardware.chip.platform != "cpu" or is_gathered):
        raise jax.errors.JaxRuntimeError(
            "INVALID_ARGUMENT: Disallowed device-to-host transfer: "
            f"shape={array.shape}, dtype={array.dtype}, sharding={array.sharding}"
        )
