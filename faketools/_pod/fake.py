"""`fake_pod`: a dry run on the real compiler of a TPU or GPU pod, with no hardware."""

import contextlib
import numbers
from collections.abc import Iterator

from faketools._hardware import devices, gpu_libraries, names, start_up
from faketools._jax.hooks.devices import BACKEND, Backend, host_client
from faketools._pod import (
    array,
    calls,
    checkpoints,
    hosts,
    real_devices,
    runs,
    transfers,
)
from faketools._pod.account import Account
from faketools._pod.compilers import clients, cudnn, libtpu
from faketools._pod.report import Pod
from faketools._util.arguments import platform_name
from faketools._util.lifecycle import Fake, pickled_as_its_call
from faketools._util.shared_patch import SharedPatch
from faketools._util.text import brief


@pickled_as_its_call
def fake_pod(
    name: str,
    *,
    slices: int = 1,
    read_as: float | None = None,
    compiler: str | None = None,
) -> Fake[Pod]:
    """Compiles all that a program calls for a pod, and runs none of it.

    `jax.devices()` lists the pod's devices, and the process acts as its host 0. A
    call returns arrays that have the compiler's shapes, shardings and layouts, but no
    data. What the pod would refuse raises at the call, and `PodMemoryError` is raised
    when a device would run out of memory.

    Results of up to 1 MiB that depend only on known values, such as counters, keys and
    schedules, get theirs from the CPU. Reading any other value raises `NoDataError`.
    Orbax saves nothing, and restores arrays without data.

    Args:
        name: What you would book, such as `v5e-256`, `v5p-1024` or `h100-64`; a TPU
            topology such as `v5p:4x4x8`; or `FILE.pbtxt:64`, for 64 of the GPU that
            XLA has described in that file.
        slices: How many slices of that size a TPU pod has, from 1 to 256.
        read_as: A number that every element of an array without data reads as, so
            that code which logs a loss can run. Assertions still refuse such arrays.
        compiler: `"cpu"` needs nothing but JAX: programs are lowered for the pod and
            partitioned by the CPU's compiler, so temporaries are an estimate. The
            default is the accelerator's own compiler.

    Returns:
        A fake, to use in a `with` block or as a decorator. Each start gives a new
        `Pod`. Starting raises `ImportError` without `faketools[tpu]` or
        `faketools[gpu]`, which hold the accelerators' compilers.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: There is no such pod, or no such compiler for it.

    Example:
        >>> with faketools.fake_pod("v5e-256", compiler="cpu") as pod:
        ...     mesh = jax.make_mesh((256,), ("data",))
        ...     rows = jax.NamedSharding(mesh, jax.P("data"))
        ...     x = jnp.zeros((2**20, 2**18), device=rows)
        >>> x
        Array(shape=(1048576, 262144), dtype=float32, no data under fake_pod)
        >>> pod
        <Pod v5e-256: peak 4.0 GiB of 16.0 GiB on a device (25%)>
    """
    hardware = names.parse("fake_pod", name, slices)
    if not (read_as is None or isinstance(read_as, numbers.Real)):
        raise TypeError(
            f"fake_pod: read_as must be a number or None, got {brief(read_as)}."
        )
    on_cpu = _is_the_cpus(compiler, hardware.chip.platform)
    label = f"fake_pod({name!r}{f', slices={slices}' if slices > 1 else ''})"

    @contextlib.contextmanager
    def activate() -> Iterator[Pod]:
        client = clients.client_for(hardware, on_cpu)
        title = f"{slices} x {name}" if slices > 1 else name
        with (
            devices.as_jaxs_devices(client)
            if clients.has_stand_ins(client)
            else BACKEND.on(Backend(host_client(), client))
        ):
            account = Account(title, label, client, read_as, hardware, on_cpu)
            with (
                runs.running(account),
                _RUNTIME.on(None),
                start_up.only_before_use_of(client),
            ):
                try:
                    yield Pod(account)
                finally:
                    account.end()

    return Fake(label, activate)


def _is_the_cpus(compiler: object, platform: str) -> bool:
    if compiler is None:
        return False
    wanted = f"compiler must be 'cpu', or None for the {platform.upper()}'s own"
    if not isinstance(compiler, str):
        raise TypeError(f"fake_pod: {wanted}, got {brief(compiler)}.")
    if (name := platform_name(compiler)) not in ("cpu", platform):
        raise ValueError(f"fake_pod: {wanted}, got {brief(compiler)}.")
    return name == "cpu"


@contextlib.contextmanager
def _stand_in_runtime(_: None) -> Iterator[None]:
    array.register()
    with (
        libtpu.kernels_written_for_it(),
        gpu_libraries.as_if_installed(),
        cudnn.as_one_operation(),
        checkpoints.left_as_they_are(),
        hosts.as_first_host(),
        transfers.transfers_without_data(),
        real_devices.made_up_values_marked(),
        clients.compiling_for_pods(),
        calls.calls_without_running(),
    ):
        yield


_RUNTIME: SharedPatch[None] = SharedPatch(_stand_in_runtime)
