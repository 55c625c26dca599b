"""Applies `jax.transfer_guard` where the one CPU buffer would not have to move."""

import contextlib
from typing import Any

import jax
from jax.sharding import Sharding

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
        _refuse("device-to-host", array)


def guard_resharding(array: Any, target: Sharding) -> None:
    """JAX copies whole shards between devices, and cuts new ones on the host."""
    levels = {
        "device-to-device": jax.config.jax_transfer_guard_device_to_device,
        "device-to-host": jax.config.jax_transfer_guard_device_to_host,
        "host-to-device": jax.config.jax_transfer_guard_host_to_device,
    }
    is_summed = any(
        getattr(s, "spec", jax.P()).unreduced for s in (array.sharding, target)
    )
    if is_summed or "disallow_explicit" not in levels.values():
        return
    held, wanted = (
        s.devices_indices_map(array.shape) for s in (array.sharding, target)
    )
    if wanted.keys() <= held.keys() and all(held[d] == i for d, i in wanted.items()):
        return
    direction = "device-to-device"
    if len(held) > 1 and {*map(str, wanted.values())} - {*map(str, held.values())}:
        guard_read(array)
        direction = "host-to-device"
    if levels[direction] == "disallow_explicit":
        _refuse(direction, array)


def _refuse(direction: str, array: jax.Array) -> None:
    raise jax.errors.JaxRuntimeError(
        f"INVALID_ARGUMENT: Disallowed {direction} transfer: "
        f"shape={array.shape}, dtype={array.dtype}, sharding={array.sharding}"
    )
