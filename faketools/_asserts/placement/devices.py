"""Assertions on which devices exist and where arrays are."""

from collections.abc import Callable, Iterable, Sequence
from typing import Unpack

import jax
import numpy as np
from jax.sharding import Sharding

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import (
    Failure,
    Misuse,
    Options,
    assertion,
    check_flags,
)
from faketools._asserts.common.shape_patterns import checked_index
from faketools._asserts.placement.readable import DELETED
from faketools._asserts.placement.sharding_text import devices_of
from faketools._jax.tracers import peel
from faketools._jax.unknowns import Aspect
from faketools._util.arguments import platform_name
from faketools._util.text import brief, counted, device_names


def _check_count(n: int, platform: str, backend: str | None, or_more: bool) -> None:
    try:
        devices = jax.devices(backend.lower() if isinstance(backend, str) else backend)
    except RuntimeError as error:
        if (n <= 0 if or_more else n == 0) and platform_name(backend) in ("gpu", "tpu"):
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
    """Checks that a backend has `n` devices of a type.

    Args:
        n: How many devices.
        devtype: "cpu", "gpu" or "tpu".
        backend: The backend to ask, by default JAX's default one.
        not_less_than: Whether it may have more.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If it has another number, or the backend is not available.

    Example:
        >>> faketools.assert_devices_available(1, "cpu", not_less_than=True)
    """
    platform = platform_name(devtype)
    if platform not in ("cpu", "gpu", "tpu"):
        raise Misuse(f"devtype must be 'cpu', 'gpu' or 'tpu', got {brief(devtype)}.")
    n = checked_index("n", n)
    if not_less_than is not False:
        check_flags(not_less_than=not_less_than)
    _check_count(n, platform, backend, not_less_than)


@assertion
def assert_gpu_available(
    backend: str | None = None, **options: Unpack[Options]
) -> None:
    """Checks that a backend has a GPU.

    Args:
        backend: The backend to ask, by default JAX's default one.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If it has none, or the backend is not available.

    Example:
        >>> faketools.assert_gpu_available("cpu")
        Traceback (most recent call last):
        AssertionError: assert_gpu_available: expected at least 1 GPU device, ...
    """
    _check_count(1, "gpu", backend, or_more=True)


@assertion
def assert_tpu_available(
    backend: str | None = None, **options: Unpack[Options]
) -> None:
    """Checks that a backend has a TPU.

    Args:
        backend: The backend to ask, by default JAX's default one.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If it has none, or the backend is not available.

    Example:
        >>> faketools.assert_tpu_available("cpu")
        Traceback (most recent call last):
        AssertionError: assert_tpu_available: expected at least 1 TPU device, ...
    """
    _check_count(1, "tpu", backend, or_more=True)


def _any_device(sharding: Sharding) -> jax.Device:
    return next(iter(sharding.device_set))


def _check_places(
    tree: object,
    problem: Callable[[Sharding], str | None],
    *,
    numpy_passes: bool = False,
) -> None:
    """`problem` gets the sharding of each JAX array.

    These checks read only its devices, which a fake knows even where it does not
    know how the array is split over them.
    """

    def leaf_problem(leaf: object) -> str | None:
        if isinstance(leaf, jax.core.Tracer):
            leaf = peel(leaf)[0]
            if isinstance(leaf, jax.core.Tracer):
                return "is being traced, so it has no place yet; assert outside jit"
        if isinstance(leaf, np.ndarray):
            return None if numpy_passes else "is a NumPy array, on the host"
        if not isinstance(leaf, jax.Array):
            return "is not an array"
        return DELETED if leaf.is_deleted() else problem(leaf.sharding)

    if problems := leaves.problems_in(leaves.measured(tree), leaf_problem):
        only_deleted = set(problems.values()) == {DELETED}
        verdict = "cannot be checked" if only_deleted else "are in the wrong place"
        raise leaves.failure(tree, problems, verdict)


@assertion
def assert_tree_is_on_host(
    tree: object,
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
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If a leaf is elsewhere, deleted, traced or not an array.

    Example:
        >>> faketools.assert_tree_is_on_host({"w": np.ones(2), "b": jnp.ones(2)})
    """
    check_flags(
        allow_cpu_device=allow_cpu_device, allow_sharded_arrays=allow_sharded_arrays
    )

    def problem(sharding: Sharding) -> str | None:
        if not allow_cpu_device:
            reason = "and allow_cpu_device is False"
        elif _any_device(sharding).platform != "cpu":
            reason = "not on the host"
        elif sharding.num_devices > 1 and not allow_sharded_arrays:
            reason = "and allow_sharded_arrays is False"
        else:
            return None
        return f"is on {device_names(devices_of(sharding))}, {reason}"

    leaves.refuse_unknown(tree, Aspect.PLATFORM)
    _check_places(tree, problem, numpy_passes=True)


@assertion
def assert_tree_is_on_device(
    tree: object,
    *,
    platform: Sequence[str] | str = ("gpu", "tpu"),
    device: jax.Device | None = None,
    **options: Unpack[Options],
) -> None:
    """Checks that every leaf is a JAX array on one device.

    Args:
        tree: A tree of arrays.
        platform: The platform, or the platforms, that the device may have.
        device: The very device. It then decides the platform.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If a leaf is elsewhere, deleted, traced or not a JAX array.

    Example:
        >>> faketools.assert_tree_is_on_device({"w": jnp.ones(2)}, platform="cpu")
    """
    given = [platform] if isinstance(platform, str) else platform
    if not isinstance(given, Iterable) or not given:
        raise Misuse(f"platform must be a name or names, got {brief(platform)}.")
    platforms = list(map(platform_name, given))
    if device is not None and not hasattr(device, "platform"):
        raise Misuse(f"device must be a JAX device, got {brief(device)}.")

    def problem(sharding: Sharding) -> str | None:
        found, is_alone = _any_device(sharding), len(sharding.device_set) == 1
        if is_alone and (found == device if device else found.platform in platforms):
            return None
        wanted = device_names([device]) if device else f"one {' or '.join(platforms)}"
        return f"is on {device_names(devices_of(sharding))}, expected {wanted}"

    if device is None:
        leaves.refuse_unknown(tree, Aspect.PLATFORM)
    _check_places(tree, problem)


@assertion
def assert_tree_is_sharded(
    tree: object, *, devices: Sequence[jax.Device], **options: Unpack[Options]
) -> None:
    """Checks that every leaf is split or copied over `devices`, in that order.

    On one device, an array counts if it is placed on a mesh, as pmap's output is.
    `assert_tree_sharding` also checks how an array is split.

    Args:
        tree: A tree of arrays.
        devices: All of each array's devices, or those that this process addresses.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If a leaf is elsewhere, deleted, traced or not a JAX array.

    Example:
        >>> state = faketools.replicate({"w": np.ones(2)})
        >>> faketools.assert_tree_is_sharded(state, devices=jax.local_devices())
    """
    given: object = devices.flat if isinstance(devices, np.ndarray) else devices
    wanted = list(given) if isinstance(given, Iterable) else []
    if not wanted or not all(hasattr(device, "platform") for device in wanted):
        raise Misuse(f"devices must be a list of JAX devices, got {brief(devices)}.")

    def problem(sharding: Sharding) -> str | None:
        found = devices_of(sharding)
        if len(found) == 1 and not isinstance(sharding, jax.sharding.NamedSharding):
            return f"is not sharded: it is on {device_names(found)} alone"
        if wanted in (found, [d for d in found if d in sharding.addressable_devices]):
            return None
        return f"is on {device_names(found)}, expected {device_names(wanted)}"

    _check_places(tree, problem)
