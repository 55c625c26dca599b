"""`reload_executable`: a compiled program on other devices, without compiling."""

import collections
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from faketools._jax.compiled import executables
from faketools._util.text import brief, counted, device_names


def reload_executable(
    compiled: jax.stages.Compiled, devices: Any
) -> jax.stages.Compiled:
    """Serializes `compiled` and loads it on `devices`, as a shared cache would.

    Nothing is compiled, and `compiled` keeps working. The result takes and returns
    arrays on the new devices; its `input_formats` say where to put the arguments.

    Args:
        compiled: What `jax.jit(f).lower(...).compile()` returned.
        devices: A list or array of devices, a `Mesh` or one device. In flat order,
            the nth takes the place of the executable's nth device.

    Raises:
        ValueError: If the devices do not fit, or the executable cannot be serialized:
            it has a host callback, closes over a `jax.Ref` or was itself deserialized.
    """
    if not isinstance(compiled, jax.stages.Compiled):
        raise TypeError(
            "reload_executable: compiled must be the result of "
            f"jax.jit(f).lower(...).compile(), got {brief(compiled)}."
        )
    try:
        return executables.reloaded(compiled, checked_devices(compiled, devices))
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"reload_executable: {error}") from None


def checked_devices(compiled: jax.stages.Compiled, devices: Any) -> list[Any]:
    """Returns `devices` as a flat list, unless XLA could abort the process on them."""
    given = devices.devices if isinstance(devices, jax.sharding.Mesh) else devices
    if isinstance(given, set | frozenset):
        raise TypeError("devices must be in order, but a set has none. Use a list.")
    if isinstance(given, Iterable) and not isinstance(given, np.ndarray):
        given = list(given)
    new = list(np.array(given, dtype=object).flat)
    if not all(isinstance(device, jax.Device) for device in new):
        raise TypeError(f"devices must be JAX devices or a Mesh, got {brief(devices)}.")
    old = executables.assigned_devices(compiled)
    if len(new) != len(old):
        raise ValueError(
            f"the executable was compiled for {counted(len(old), 'device')} "
            f"({device_names(old)}), but got {len(new)}. Another number of devices "
            "needs another compilation."
        )
    if repeated := [d for d, count in collections.Counter(new).items() if count > 1]:
        raise ValueError(
            f"devices must be distinct, but these are repeated: "
            f"{device_names(repeated)}."
        )
    if others := [d for d in new if d.device_kind != old[0].device_kind]:
        raise ValueError(
            f"the executable was compiled for {old[0].device_kind}, and cannot run on "
            f"{device_names(others)}."
        )
    if any(device.client is not new[0].client for device in new):
        raise ValueError(
            "devices must all belong to one backend. Do not mix devices from inside "
            "and outside a fake_devices block."
        )
    if remote := [d for d in old + new if d.process_index != d.client.process_index()]:
        raise ValueError(
            "only this process's devices are supported, but these belong to another: "
            f"{device_names(dict.fromkeys(remote))}."
        )
    return new
