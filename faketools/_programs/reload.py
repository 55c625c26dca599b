"""`reload_executable`: a compiled program on other devices, without compiling."""

import collections
from collections.abc import Iterable
from typing import TypeVar, cast

import jax
import numpy as np

from faketools._errors import UnportableError
from faketools._jax.compiled import executables
from faketools._jax.unknowns import Aspect, why_unknown
from faketools._programs.stages import rewrapped, unwrapped
from faketools._util.text import brief, counted, device_names

_Executable = TypeVar("_Executable")


def reload_executable(compiled: _Executable, devices: object) -> _Executable:
    """Serializes `compiled` and loads it on `devices`, as a shared cache would.

    Nothing is compiled, and `compiled` keeps working. The result takes and returns
    arrays on the new devices; its `input_formats` say where to put the arguments.

    Args:
        compiled: What `jax.jit(f).lower(...).compile()` returned, or the same from
            a wrapper such as `nnx.jit`.
        devices: A list or array of devices, a `Mesh` or one device. In flat order,
            the nth takes the place of the executable's nth device.

    Returns:
        The new executable, in a copy of the wrapper if `compiled` is one.

    Raises:
        TypeError: `compiled` is not an executable, or `devices` are not devices.
        UnportableError: It has a host callback, or closes over a `jax.Ref`.
        ValueError: The devices do not fit, or the executable was itself deserialized.

    Example:
        >>> with faketools.fake_devices(2):
        ...     compiled = jax.jit(jnp.sin).lower(np.ones(2, "f")).compile()
        ...     reloaded = faketools.reload_executable(compiled, jax.devices()[1])
        ...     reloaded(np.ones(2, "f")).device.id
        1
    """
    stage = unwrapped(compiled)
    if not isinstance(stage, jax.stages.Compiled):
        raise TypeError(
            "reload_executable: compiled must be the result of "
            f"jax.jit(f).lower(...).compile(), got {brief(compiled)}."
        )
    if reason := why_unknown(stage, Aspect.COMPILED):
        raise ValueError(f"reload_executable: this program cannot be moved: {reason}")
    try:
        reloaded = executables.reloaded(stage, checked_devices(stage, devices))
    except (TypeError, ValueError) as error:
        kinds = UnportableError, TypeError, ValueError
        kind = next(kind for kind in kinds if isinstance(error, kind))
        raise kind(f"reload_executable: {error}") from None
    return cast(_Executable, rewrapped(compiled, reloaded))


def checked_devices(compiled: jax.stages.Compiled, devices: object) -> list[jax.Device]:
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
    if any(d.client.runtime_type == "compile_only_runtime" for d in old + new):
        raise ValueError(
            "devices that only compile, as under fake_pod, cannot load a program. Use "
            "fake_devices."
        )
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
