"""`fake_mesh`: a mesh of any size, computed on one CPU device."""

import contextlib
import functools
from collections.abc import Iterator

from faketools._hardware import description, devices, names
from faketools._mesh import transfer_guard
from faketools._mesh.fold import fold
from faketools._mesh.kernels import rules as kernels
from faketools._mesh.runtime import PATCHES
from faketools._precision.rounding import rounding_on_stand_ins
from faketools._util.arguments import MAX_MESH_DEVICES, checked_count
from faketools._util.lifecycle import Fake, PlainFake, pickled_as_its_call


@pickled_as_its_call
def fake_mesh(n: int | str, *, slices: int = 1) -> PlainFake:
    """Gives JAX stand-in devices, and computes for all of them on one CPU device.

    Meshes, sharded `jit`, `shard_map` and `pmap` run unchanged, with real collectives,
    and arrays keep the sharding that they would have. No device costs a thread. This
    one process holds all the devices, and all its threads see them.

    With a pod's name, the devices say that they are that pod's. Programs are lowered
    for it, so they take its branches and meet its refusals. Kernels run in Pallas's
    interpreters, and products are rounded as on that hardware.

    Args:
        n: A pod's name as for `fake_pod`, such as `v5p-256` or `h100-64`; or a number
            of CPU devices, from 1 to 65,536.
        slices: For a TPU pod, how many slices of that size there are. For a number,
            how many equal slices the devices form. Each device has a `slice_index`.

    Returns:
        A fake, to use in a `with` block or as a decorator.

    Raises:
        TypeError: `n` is neither text nor an integer, or `slices` is no integer.
        ValueError: There is no such pod, `n` is out of range, or `slices` does not
            divide it.

    Example:
        >>> with faketools.fake_mesh("v5p-256"):
        ...     mesh = jax.make_mesh((32, 4), ("data", "model"))
        ...     rows = jax.NamedSharding(mesh, jax.P("data"))
        ...     x = jax.device_put(np.ones(64), rows)
        ...     print(jax.default_backend(), jax.typeof(x * 2))
        tpu float32[64@data]
    """
    if isinstance(n, str) and not n.strip().isdecimal():
        hardware = names.parse("fake_mesh", n, slices)
    else:
        n = checked_count(
            "fake_mesh", "n", int(n) if isinstance(n, str) else n, MAX_MESH_DEVICES
        )
        hardware = description.cpus(n, checked_count("fake_mesh", "slices", slices, n))
        if n % slices:
            raise ValueError(
                f"fake_mesh: {n} devices cannot form {slices} equal slices."
            )
    name = f"fake_mesh({n!r}" + (f", slices={slices})" if slices > 1 else ")")
    return Fake(name, functools.partial(mesh_of, hardware))


@contextlib.contextmanager
def mesh_of(hardware: description.Hardware) -> Iterator[None]:
    with (
        PATCHES.on(fold),
        kernels.running_on(hardware),
        devices.as_jaxs_devices(devices.client_for(hardware)),
        rounding_on_stand_ins(hardware.chip.platform),
        transfer_guard.guarding_reads(hardware),
    ):
        yield
