"""Assertions on which devices exist and where arrays are."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

import jax
import numpy as np

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import (
    Failure,
    Misuse,
    Options,
    assertion,
    check_flags,
)
from faketools._asserts.common.shape_patterns import checked_index
from faketools._jax.tracers import peel
from faketools._util.text import brief, counted, device_names


def _check_count(n: int, platform: str, backend: str | None, or_more: bool) -> None:
    try:
        devices = jax.devices(backend)
    except RuntimeError as error:
        if (n <= 0 if or_more else n == 0) and backend in ("gpu", "tpu"):
            return
        raise Failure(f"backend {backend!r} is not available: {error}") from None
    found = [device.platform for device in devices].count(platform)
    if found < n or (found > n and not or_more):
        wanted = counted(n, f"{platform.upper()} device")
        raise Failure(
            f"expected {'at least ' if or_more else ''}{wanted}, found {found} among "
            f"{device_names(devices)}"
        )


@assertion
def assert_devices_available(
    n: int,
    devtype: str,
    backend: str | None = None,
    not_less_than: bool = False,
    **options: Unpack[Options],
) -> None:
    """Checks that a backend has `n` devices of a type: "cpu", "gpu" or "tpu".

    With `not_less_than` it may have more. The backend is JAX's default if None.
    """
    platform = devtype.lower() if isinstance(devtype, str) else None
    if platform is None or platform not in ("cpu", "gpu", "tpu"):
        raise Misuse(f"devtype must be 'cpu', 'gpu' or 'tpu', got {brief(devtype)}.")
    n = checked_index("n", n)
    if not_less_than is not False:
        check_flags(not_less_than=not_less_than)
    _check_count(n, platform, backend, not_less_than)


@assertion
def assert_gpu_available(
    backend: str | None = None, **options: Unpack[Options]
) -> None:
    """Checks that a backend, by default JAX's default one, has a GPU."""
    _check_count(1, "gpu", backend, or_more=True)


@assertion
def assert_tpu_available(
    backend: str | None = None, **options: Unpack[Options]
) -> None:
    """Checks that a backend, by default JAX's default one, has a TPU."""
    _check_count(1, "tpu", backend, or_more=True)


def _devices(sharding: Any) -> list[Any]:
    """Returns a sharding's devices in their own order, other hosts' included."""
    if isinstance(sharding, jax.sharding.NamedSharding):
        return list(sharding.mesh.devices.flat)
    return sorted(sharding.device_set, key=lambda device: device.id)


def _check_places(
    tree: Any, problem: Callable[[Any], str | None], *, numpy_passes: bool = False
) -> None:
    """`problem` gets the sharding of each JAX array."""

    def leaf_problem(leaf: Any) -> str | None:
        if isinstance(leaf, jax.core.Tracer):
            leaf = peel(leaf)[0]
            if isinstance(leaf, jax.core.Tracer):
                return "is being traced, so it has no place yet; assert outside jit"
        if isinstance(leaf, np.ndarray):
            return None if numpy_passes else "is a NumPy array, on the host"
        if not isinstance(leaf, jax.Array):
            return "is not an array"
        return "was deleted" if leaf.is_deleted() else problem(leaf.sharding)

    leaves.check_each(tree, leaf_problem, "are in the wrong place")


@assertion
def assert_tree_is_on_host(
    tree: Any,
    *,
    allow_cpu_device: bool = True,
    allow_sharded_arrays: bool = False,
    **options: Unpack[Options],
) -> None:
    """Checks that every leaf is a NumPy array or a JAX array on the CPU.

    Args:
        tree: A tree of arrays.
        allow_cpu_device: If false, only NumPy arrays pass.
        allow_sharded_arrays: Whether an array may be on several CPU devices.
    """
    check_flags(
        allow_cpu_device=allow_cpu_device, allow_sharded_arrays=allow_sharded_arrays
    )

    def problem(sharding: Any) -> str | None:
        if not allow_cpu_device:
            reason = "and allow_cpu_device is False"
        elif next(iter(sharding.device_set)).platform != "cpu":
            reason = "not on the host"
        elif sharding.num_devices > 1 and not allow_sharded_arrays:
            reason = "and allow_sharded_arrays is False"
        else:
            return None
        return f"is on {device_names(_devices(sharding))}, {reason}"

    _check_places(tree, problem, numpy_passes=True)


@assertion
def assert_tree_is_on_device(
    tree: Any,
    *,
    platform: Sequence[str] | str = ("gpu", "tpu"),
    device: Any = None,
    **options: Unpack[Options],
) -> None:
    """Checks that every leaf is a JAX array on one device.

    Args:
        tree: A tree of arrays.
        platform: The platform, or the platforms, that the device may have.
        device: The very device. It then decides the platform.
    """
    platforms = [platform] if isinstance(platform, str) else platform
    if not isinstance(platforms, Iterable) or not platforms:
        raise Misuse(f"platform must be a name or names, got {brief(platform)}.")
    if device is not None and not hasattr(device, "platform"):
        raise Misuse(f"device must be a JAX device, got {brief(device)}.")

    def problem(sharding: Any) -> str | None:
        found, *others = sharding.device_set
        if not others and (found == device if device else found.platform in platforms):
            return None
        wanted = device_names([device]) if device else f"one {' or '.join(platforms)}"
        return f"is on {device_names(_devices(sharding))}, expected {wanted}"

    _check_places(tree, problem)


@assertion
def assert_tree_is_sharded(
    tree: Any, *, devices: Sequence[Any], **options: Unpack[Options]
) -> None:
    """Checks that every leaf is split or copied over `devices`, in that order.

    They are all of an array's devices, or those that this process addresses. On one
    device, an array counts if it is placed on a mesh, as pmap's output is.
    """
    given: Any = devices.flat if isinstance(devices, np.ndarray) else devices
    wanted = list(given) if isinstance(given, Iterable) else []
    if not wanted or not all(hasattr(device, "platform") for device in wanted):
        raise Misuse(f"devices must be a list of JAX devices, got {brief(devices)}.")

    def problem(sharding: Any) -> str | None:
        found = _devices(sharding)
        if len(found) == 1 and not isinstance(sharding, jax.sharding.NamedSharding):
            return f"is not sharded: it is on {device_names(found)} alone"
        if wanted in (found, [d for d in found if d in sharding.addressable_devices]):
            return None
        return f"is on {device_names(found)}, expected {device_names(wanted)}"

    _check_places(tree, problem)
