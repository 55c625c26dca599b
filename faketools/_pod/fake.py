"""`fake_pod`: a dry run on the real compiler of a TPU or GPU pod, with no hardware."""

import contextlib
import functools
import numbers
from collections.abc import Iterator

from faketools._hardware import names
from faketools._hardware.description import Hardware
from faketools._jax.compiled.types import Client
from faketools._jax.hooks.devices import BACKEND, Backend, host_client
from faketools._pod import array, calls, cuda, hosts, libtpu, runs, transfers
from faketools._pod.account import Account
from faketools._pod.report import Pod
from faketools._util.lifecycle import Fake
from faketools._util.shared_patch import SharedPatch
from faketools._util.text import brief


def fake_pod(name: str, *, slices: int = 1, read_as: float | None = None) -> Fake[Pod]:
    """Compiles all that a program calls for a pod, and runs none of it.

    `jax.devices()` lists the pod's devices, and the process acts as its host 0. A
    call returns arrays that have the compiler's shapes, shardings and layouts, but no
    data. What the pod would refuse raises at the call, and `PodMemoryError` is raised
    when a device would run out of memory.

    One-device results of up to 1 MiB whose inputs have values, such as keys and
    schedules, get theirs from the CPU. Reading any other value raises `NoDataError`.

    Args:
        name: What you would book, such as `v5e-256`, `v5p-1024` or `h100-64`; a TPU
            topology such as `v5p:4x4x8`; or `FILE.pbtxt:64`, for 64 of the GPU that
            XLA has described in that file.
        slices: How many slices of that size a TPU pod has, from 1 to 256.
        read_as: A number that every element of an array without data reads as, so
            that code which logs a loss can run. Assertions still refuse such arrays.

    Returns:
        A fake, to use in a `with` block or as a decorator. Each start gives a new
        `Pod`. Starting raises `ImportError` without `faketools[tpu]` or
        `faketools[gpu]`, which hold the compilers.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: There is no such pod. The message lists the nearest sizes.

    Example:
        >>> with faketools.fake_pod("v5e-256") as pod:
        ...     mesh = jax.make_mesh((256,), ("data",))
        ...     rows = jax.NamedSharding(mesh, jax.P("data"))
        ...     x = jnp.zeros((2**20, 2**18), device=rows)
        >>> x
        Array(shape=(1048576, 262144), dtype=float32, no data under fake_pod)
        >>> pod
        <Pod v5e-256: peak 4.0 GiB of 15.7 GiB on a device (25%)>
    """
    hardware = names.parse("fake_pod", name, slices)
    if not (read_as is None or isinstance(read_as, numbers.Real)):
        raise TypeError(
            f"fake_pod: read_as must be a number or None, got {brief(read_as)}."
        )
    label = f"fake_pod({name!r}{f', slices={slices}' if slices > 1 else ''})"

    @contextlib.contextmanager
    def activate() -> Iterator[Pod]:
        client = _client_for(hardware)
        title = f"{slices} x {name}" if slices > 1 else name
        account = Account(title, label, client, read_as)
        with (
            runs.running(account),
            _RUNTIME.on(None),
            BACKEND.on(Backend(host_client(), client)),
        ):
            try:
                yield Pod(account)
            finally:
                account.end()

    return Fake(label, activate)


@functools.lru_cache(16)
def _client_for(hardware: Hardware) -> Client:
    """Reuses clients, so that what was compiled in one block serves the next."""
    return (libtpu if hardware.chip.platform == "tpu" else cuda).client_for(hardware)


@contextlib.contextmanager
def _stand_in_runtime(_: None) -> Iterator[None]:
    array.register()
    with (
        libtpu.kernels_written_for_it(),
        hosts.as_first_host(),
        transfers.transfers_without_data(),
        calls.calls_without_running(),
    ):
        yield


_RUNTIME: SharedPatch[None] = SharedPatch(_stand_in_runtime)
