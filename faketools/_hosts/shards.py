"""Arrays taken apart, so that each host is sent, and sends, only its own shards."""

import contextlib
import dataclasses
from collections.abc import Container, Hashable, Iterator

import jax
import numpy as np
from numpy.typing import NDArray

from faketools._util.prng_keys import is_key


@dataclasses.dataclass
class Shards:
    """What some devices hold of an array. Keys are held as their key data."""

    shape: tuple[int, ...]
    dtype: str
    sharding: jax.sharding.Sharding
    key_impl: Hashable | None
    data: dict[jax.Device, NDArray[np.generic]]

    def on(self, devices: Container[jax.Device]) -> "Shards":
        data = {device: part for device, part in self.data.items() if device in devices}
        return dataclasses.replace(self, data=data)


def take_apart(array: jax.Array) -> Shards:
    keys = is_key(array)
    with exactly():
        parts = {shard.device: shard.data for shard in array.addressable_shards}
        if array.sharding.num_devices == 1:  # A faked pmap lists a shard per replica.
            parts = dict.fromkeys(parts, array)
        data = {
            device: np.asarray(jax.random.key_data(part) if keys else part)
            for device, part in parts.items()
        }
    impl = jax.random.key_impl(array) if keys else None
    return Shards(array.shape, str(array.dtype), array.sharding, impl, data)


def put_together(shards: Shards) -> jax.Array:
    """Returns a committed array, with no weak type, as a remote runtime does."""
    kind = shards.sharding.memory_kind
    devices = list(shards.sharding.addressable_devices_indices_map(shards.shape))
    places = [
        jax.sharding.make_single_device_sharding(device, memory_kind=kind)
        for device in devices
    ]
    with exactly():
        parts = jax.device_put([shards.data[device] for device in devices], places)
        if shards.key_impl is not None:
            parts = [jax.random.wrap_key_data(p, impl=shards.key_impl) for p in parts]
        return jax.make_array_from_single_device_arrays(
            shards.shape, shards.sharding, parts
        )


@contextlib.contextmanager
def exactly() -> Iterator[None]:
    """These copies are not the user's to guard against, and must narrow no dtype."""
    with jax.transfer_guard("allow"), jax.enable_x64(True):
        yield
