"""`fake_mesh`: a mesh of any size, computed on one CPU device."""

import contextlib
from collections.abc import Iterator

from faketools._hardware import description, devices
from faketools._mesh.fold import fold
from faketools._mesh.runtime import PATCHES
from faketools._util.arguments import MAX_MESH_DEVICES, checked_count
from faketools._util.lifecycle import Fake, PlainFake


def fake_mesh(n: int, *, slices: int = 1) -> PlainFake:
    """Gives JAX `n` stand-in devices, and computes for all of them on one CPU device.

    Meshes, sharded `jit`, `shard_map` and `pmap` run unchanged, with real collectives,
    and arrays keep the sharding that they would have. No device costs a thread.
    Devices belong to the process, so all threads see them. Assertions about a compiled
    program refuse, since the program is not the one that real devices would run.

    Args:
        n: How many devices, from 1 to 65,536.
        slices: How many slices of equal size they form, for hybrid meshes. Each device
            has the `slice_index` of its slice.

    Returns:
        A fake, to use in a `with` block or as a decorator.

    Raises:
        TypeError: `n` or `slices` is not an integer.
        ValueError: `n` is out of range, or `slices` does not divide it.

    Example:
        >>> with faketools.fake_mesh(4096):
        ...     mesh = jax.make_mesh((512, 8), ("data", "model"))
        ...     rows = jax.NamedSharding(mesh, jax.P("data"))
        ...     x = jax.device_put(np.ones(1024), rows)
        ...     print(jax.typeof(x * 2), x.addressable_shards[0].data)
        float32[1024@data] [1. 1.]
    """
    count = checked_count("fake_mesh", "n", n, MAX_MESH_DEVICES)
    slice_count = checked_count("fake_mesh", "slices", slices, count)
    if count % slice_count:
        raise ValueError(
            f"fake_mesh: {count} devices cannot form {slice_count} equal slices."
        )
    name = f"fake_mesh({count}" + (f", slices={slices})" if slice_count > 1 else ")")

    @contextlib.contextmanager
    def activate() -> Iterator[None]:
        client = devices.client_for(description.cpus(count, slice_count))
        with PATCHES.on(fold), devices.as_jaxs_devices(client):
            yield

    return Fake(name, activate)
