"""Reads what every device holds of an array, with no gather and no compilation.

`np.asarray` takes each part of an array from one device, so it cannot see copies
that have drifted apart, which is just what a forgotten `pmean` leaves behind.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from faketools._jax.tracing import outside_traces
from faketools._util.prng_keys import is_key

# Elements handled at a time: few enough for the temporaries to stay in cache.
BLOCK = 1 << 16

Region = tuple[tuple[int, int], ...]
"""A part of an array: the start and stop on each axis."""


@dataclasses.dataclass
class Copy:
    """One version of a region, and the devices that hold exactly these bytes."""

    value: NDArray[Any]
    devices: list[Any]


Parts = dict[Region, list[Copy]]


def whole(shape: tuple[int, ...]) -> Region:
    return tuple((0, size) for size in shape)


def extent(region: Region) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in region)


def read(array: Any) -> Parts:
    """Returns the distinct copies of each region that this process can address.

    A region has several only if its devices disagree. A host array has one, with no
    devices. Each element of a key array comes as one opaque (void) value.
    """
    if not isinstance(array, jax.Array):
        return {whole(array.shape): [Copy(array, [])]}
    rank, keys = array.ndim, is_key(array)
    if keys:
        with outside_traces():
            array = jax.random.key_data(array)
    elif getattr(getattr(array.sharding, "spec", None), "unreduced", None):
        sharding: Any = array.sharding
        with outside_traces(), jax.set_mesh(sharding.mesh):
            array = summed(array)
    parts: Parts = {}
    for shard in array.addressable_shards:
        value = np.asarray(shard.data)
        if keys:
            value = pack_keys(value, rank)
        region = tuple(
            (cut.start or 0, (cut.start or 0) + size)
            for cut, size in zip(shard.index, value.shape, strict=False)
        )
        copies = parts.setdefault(region, [])
        for copy in copies:
            if same_bytes(copy.value, value):
                copy.devices.append(shard.device)
                break
        else:
            copies.append(Copy(value, [shard.device]))
    return parts


def unseen(array: Any, parts: Parts) -> int:
    """Returns how many elements only other processes hold."""
    return math.prod(array.shape) - sum(math.prod(extent(part)) for part in parts)


def pack_keys(data: NDArray[Any], rank: int) -> NDArray[Any]:
    """Turns the words of each key, on the axes from `rank` on, into one element."""
    words = math.prod(data.shape[rank:])
    flat = np.ascontiguousarray(data).reshape(*data.shape[:rank], words)
    return flat.view(f"V{words * data.itemsize}")[..., 0]


def same_bytes(a: NDArray[Any], b: NDArray[Any]) -> bool:
    if a.size <= BLOCK:
        return a.tobytes() == b.tobytes()
    return all(a[cut].tobytes() == b[cut].tobytes() for cut in blocks(a.shape))


def blocks(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Cuts an array of rank 1 or more into boxes of at most `BLOCK` elements."""
    axis = 0
    while (row := math.prod(shape[axis + 1 :])) > BLOCK:
        axis += 1
    step = BLOCK // max(row, 1)
    for outer in itertools.product(*map(range, shape[:axis])):
        rows = [slice(i, i + 1) for i in outer]
        for start in range(0, shape[axis], step):
            yield (*rows, slice(start, start + step))


def summed(array: Any) -> Any:
    """Reduces an unreduced array, whose shards are terms of its value, not copies."""
    sharding = jax.typeof(array).sharding
    if not sharding.spec.unreduced:
        return array
    spec = jax.sharding.PartitionSpec(*sharding.spec.partitions)
    return jax.sharding.reshard(array, spec)
