"""What differs between the JAX releases that faketools supports."""

from collections.abc import Callable
from typing import NoReturn

import jax

from faketools._errors import UnsupportedJaxError

FULLY_SUPPORTED = (0, 10, 2)
# Whether a call deletes a donated argument for which XLA found no result. The compiled
# program is the same either way, so only the version tells.
TAKES_EVERY_DONOR = jax.__version_info__ >= (0, 12, 2)
# Before, the body of a nested shard_map was lowered as if only its axes were manual.
NESTED_MAPS_ADD_AXES = jax.__version_info__ >= (0, 10)
# Hosts then wait for ever unless their executables have the same fingerprint.
HOSTS_MEET_BY_FINGERPRINT = jax.__version_info__ >= (0, 12)
# Before, CPU shards were joined from views, of which the transfer guard saw nothing.
GATHERING_IS_A_TRANSFER = jax.__version_info__ >= (0, 11)
# Shardy crashes the process on a shard_map of a simulator's unordered callbacks.
SIMULATES_SEVERAL_DEVICES = jax.__version_info__[:2] != (0, 11)


def refusal_for(name: str) -> Callable[..., NoReturn] | None:
    """Returns what takes the place of a function that this JAX is too old for."""
    if jax.__version_info__ >= FULLY_SUPPORTED:
        return None

    def refuse(*_: object, **__: object) -> NoReturn:
        """Raises `UnsupportedJaxError`, since this function needs a newer JAX."""
        raise UnsupportedJaxError(
            f"faketools.{name} needs JAX {'.'.join(map(str, FULLY_SUPPORTED))} or "
            f"later, but this is JAX {jax.__version__}. Upgrade JAX to use it."
        )

    refuse.__name__ = refuse.__qualname__ = name
    return refuse


def single_device_sharding(
    device: jax.Device, memory_kind: str | None = None
) -> jax.sharding.Sharding:
    newer = getattr(jax.sharding, "make_single_device_sharding", None)
    make = newer or jax.sharding.SingleDeviceSharding
    return make(device, memory_kind=memory_kind)


def partitions(spec: jax.P) -> tuple[object, ...]:
    """Returns a spec's entry for each dimension, even if it has unreduced axes."""
    return tuple(spec.partitions if hasattr(spec, "partitions") else spec)
