"""Reads what every device holds of an array, with no gather and no compilation.

`np.asarray` takes each part of an array from one device, so it cannot see copies
that have drifted apart, which is just what a forgotten `pmean` leaves behind.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from faketools._jax.arrays import has_one_buffer
from faketools._jax.compiled.fake_programs import holds_replicas
from faketools._jax.releases import partitions
from faketools._jax.tracing import outside_traces
from faketools._util.prng_keys import is_key
from faketools._util.text import is_chosen_name

# Elements handled at a time: few enough for the temporaries to stay in cache.
BLOCK = 1 << 16

Array = jax.Array | np.ndarray
Region = tuple[tuple[int, int], ...]
"""A part of an array: the start and stop on each axis."""


@dataclasses.dataclass
class Copy:
    """One version of a region, and the devices that hold exactly these bytes."""

    value: np.ndarray
    devices: list[jax.Device]


Parts = dict[Region, list[Copy]]


def whole(shape: tuple[int, ...]) -> Region:
    return tuple((0, size) for size in shape)


def extent(region: Region) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in region)


def read(array: Array) -> Parts:
    """Returns the distinct copies of each region that this process can address.

    A region has several only if its devices disagree. A host array is one region with
    no devices, and so is an array that a fake keeps in one buffer. Each element of a
    key array comes as one opaque (void) value.
    """
    if not isinstance(array, jax.Array):
        return {whole(array.shape): [Copy(array, [])]}
    shape, keys, sharding = array.shape, is_key(array), array.sharding
    one_buffer = has_one_buffer(array) or holds_replicas(array)
    if keys:
        with outside_traces():
            array = jax.random.key_data(array)
    elif isinstance(sharding, jax.NamedSharding) and sharding.spec.unreduced:
        assert isinstance(sharding.mesh, jax.sharding.Mesh)
        with outside_traces(), jax.set_mesh(sharding.mesh):
            array = summed(array)
    rank = len(shape)
    if one_buffer:
        value = np.asarray(array)
        return {whole(shape): [Copy(pack_keys(value, rank) if keys else value, [])]}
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


def unseen(array: Array, parts: Parts) -> int:
    """Returns how many elements only other processes hold."""
    return math.prod(array.shape) - sum(math.prod(extent(part)) for part in parts)


def pack_keys(data: np.ndarray, rank: int) -> np.ndarray:
    """Turns the words of each key, on the axes from `rank` on, into one element."""
    words = math.prod(data.shape[rank:])
    flat = np.ascontiguousarray(data).reshape(*data.shape[:rank], words)
    return flat.view(f"V{words * data.itemsize}")[..., 0]


def same_bytes(a: np.ndarray, b: np.ndarray) -> bool:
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


def summed(array: jax.Array) -> jax.Array:
    """Reduces an unreduced array, whose shards are terms of its value, not copies."""
    sharding = jax.typeof(array).sharding
    if not sharding.spec.unreduced:
        return array
    spec = jax.sharding.PartitionSpec(*partitions(sharding.spec))
    reduced: jax.Array = jax.sharding.reshard(array, spec)
    return reduced


def mesh_place(array: Array, devices: Sequence[jax.Device]) -> str:
    """Returns `at data=1, model=0` for the first of `devices`, or "" with no mesh."""
    mesh = getattr(getattr(array, "sharding", None), "mesh", None)
    if not isinstance(mesh, jax.sharding.Mesh) or not devices:
        return ""
    position = list(mesh.devices.flat).index(devices[0])
    coordinates = np.unravel_index(position, mesh.axis_sizes)
    return _coordinates_text(dict(zip(mesh.axis_names, coordinates, strict=True)))


def shard_place(sharding: object, shape: Sequence[int], index: Sequence[int]) -> str:
    """Returns `at data=1` for the shard that holds an element, or "" if all do."""
    if not isinstance(sharding, jax.NamedSharding):
        return ""
    found: dict[object, np.intp] = {}
    for names, size, i in zip(partitions(sharding.spec), shape, index, strict=False):
        names = names if isinstance(names, tuple) else (names,) * (names is not None)
        sizes = [sharding.mesh.shape[name] for name in names]
        shard = i * math.prod(sizes) // size
        found.update(zip(names, np.unravel_index(shard, sizes), strict=True))
    return _coordinates_text(
        {name: found[name] for name in sharding.mesh.axis_names if name in found}
    )


def _coordinates_text(coordinates: dict[object, np.intp]) -> str:
    named = [f"{name}={i}" for name, i in coordinates.items() if is_chosen_name(name)]
    return f"at {', '.join(named)}" if named else ""
