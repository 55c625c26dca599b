"""Compiles a program for any number of devices with the CPU's compiler, to read it.

Shardings, donation, collectives and errors are decided by XLA's partitioner, which all
platforms share, and which needs no devices.
"""

import contextlib
import functools
import json
import re
import threading
from typing import Any

import jax
import numpy as np

from faketools._errors import UnsupportedJaxError
from faketools._hardware import opaque
from faketools._jax.compiled.types import Client, CompileOptions, Module
from faketools._jax.hooks.devices import make_cpu_client
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names, private
from faketools._util.arguments import MAX_DEVICES

# JAX puts this in the sum of a psum in a shard_map with Auto axes left. The pass of the
# CPU's that widens such a sum then aborts the process. No accelerator has that pass.
_CONSTRAINED_BFLOAT16 = re.compile(r"sdy\.sharding_constraint .*: tensor<bf16>")

_lock = threading.Lock()
_with_devices: list[Client] = []
_COST_ESTIMATE = re.compile(r'"cost_estimate": *(\{.*?\})')
_REDUCES_BY_XOR = re.compile(r'"stablehlo.all_reduce".*\n.*\n.*stablehlo\.xor')


class Partitioned:
    """Answers as XLA's executable does, for one device's share. It cannot run.

    Attributes:
        stands_in_for: The platform that the program was lowered for. Unless that is
            the CPU, `_programs` undoes what only a CPU's compiler does.
    """

    def __init__(
        self, executable: Any, originals: list[opaque.Original], platform: str
    ) -> None:
        self._executable, self._originals = executable, originals
        self.stands_in_for = platform

    def get_hlo_text(self) -> str:
        modules = self._executable.hlo_modules()
        text = "\n\n".join(module.to_string() for module in modules)
        return opaque.restored(text, self._originals)

    def cost_analysis(self) -> dict[str, float]:
        """XLA's executable answers this only once it is loaded on devices."""
        [module] = self._executable.hlo_modules()
        costs = dict(private.cost_analysis(_client(many=False), module))
        # A TPU takes a kernel's own estimate. A CPU has counted -1 flops and bytes.
        for given in map(json.loads, _COST_ESTIMATE.findall(self.get_hlo_text())):
            for name, amount in (
                ("flops", given["flops"] + 1),
                ("bytes accessed", given["bytes_accessed"] + 1),
                ("transcendentals", given["transcendentals"]),
            ):
                costs[name] = costs.get(name, 0.0) + amount
        return costs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executable, name)


def needs_devices() -> bool:
    """Whether this JAX compiles only for CPU devices that exist, as 0.10 does."""
    return not _compiles_without_devices()


def refusal(count: int) -> str | None:
    """Returns why no program can be partitioned for `count` devices, if none can."""
    if count <= MAX_DEVICES or not needs_devices():
        return None
    return (
        f"JAX {jax.__version__} can partition a program for at most {MAX_DEVICES} "
        f"devices without an accelerator's compiler, and this one has {count}. Use "
        "JAX 0.12 or later, or a smaller mesh"
    )


def partition(module: Module, options: CompileOptions, platform: str) -> Partitioned:
    """Compiles `module`, which was lowered for `platform`. No argument is changed.

    Raises:
        jax.errors.JaxRuntimeError: XLA refuses the program.
        UnsupportedJaxError: There is a `refusal` for so many devices.
    """
    if reason := refusal(options.num_partitions):
        raise UnsupportedJaxError(f"{reason}.")
    text, originals = opaque.text_of(module), list[opaque.Original]()
    options = _for_the_cpu(options, platform, text)
    with contextlib.ExitStack() as stack:
        if platform != "cpu" or _REDUCES_BY_XOR.search(text):
            module = opaque.for_the_cpu(module, originals)
        if platform != "cpu" and "@CustomSPMDPartitioning" in text:
            # The rule of a custom_partitioning is lowered while XLA compiles.
            stack.enter_context(
                wrapped(
                    Names.lower_a_rule,
                    lambda lower, *args, **kwargs: opaque.for_the_cpu(
                        lower(*args, **kwargs), originals
                    ),
                )
            )
        return Partitioned(_compiled(module, options), originals, platform)


def _compiled(module: Module, options: CompileOptions) -> object:
    count = options.num_partitions
    if needs_devices():
        client = _client_with(count)
        options.device_assignment = private.DeviceAssignment.create(
            np.arange(count)[None]
        )
        devices = private.DeviceList(tuple(client.devices()[:count]))
        return client.compile_and_load(module, devices, options)
    client = _client(many=count > MAX_DEVICES)
    return client.compile(module, private.DeviceList(tuple(client.devices())), options)


def _for_the_cpu(given: CompileOptions, platform: str, text: str) -> CompileOptions:
    options: CompileOptions = private.get_compile_options(
        num_replicas=1, num_partitions=given.num_partitions, detailed_logging=False
    )
    if platform != "tpu":  # Only libtpu knows the names of its options.
        options.env_option_overrides = given.env_option_overrides
    build = options.executable_build_options
    for name in (
        "allow_spmd_sharding_propagation_to_output",
        "allow_spmd_sharding_propagation_to_parameters",
        "use_shardy_partitioner",
    ):
        setattr(build, name, getattr(given.executable_build_options, name))
    disabled = [build.debug_options.xla_disable_hlo_passes]
    if platform != "cpu":
        # An accelerator fuses nothing across an optimization barrier. A CPU would.
        disabled.append("cse_barrier_expander")
        # That pass makes one kernel of a small loop, and aborts on a barrier in it.
        disabled.append("small-while-loop-hoisting")
    if _CONSTRAINED_BFLOAT16.search(text):
        disabled.append("all-reduce-promotion")
    build.debug_options.xla_disable_hlo_passes = ",".join(filter(None, disabled))
    # The machine code is never run. XLA's own passes do not depend on this.
    build.debug_options.xla_backend_optimization_level = 0
    build.debug_options.xla_llvm_disable_expensive_passes = True
    return options


@functools.cache
def _compiles_without_devices() -> bool:
    """No attribute tells, since it depends on what is linked into jaxlib."""
    client = _client(many=False)
    empty = private.ir.Module.parse(
        "func.func @main() { return }", private.ir_context()
    )
    options = private.get_compile_options(num_replicas=1, num_partitions=1)
    try:
        client.compile(empty, private.DeviceList(tuple(client.devices())), options)
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.cache
def _client(*, many: bool) -> Client:
    if not many:
        return make_cpu_client(1)
    # XLA takes devices beyond MAX_DEVICES for other processes', and refuses those
    # unless the client has collectives. MPI's are never started, so they need no
    # library. Gloo's would open a socket, and fail where there is no loopback.
    return make_cpu_client(1, collectives=private.make_mpi_collectives())


def _client_with(count: int) -> Client:
    """Each device costs threads, so only the largest client so far is kept."""
    with _lock:
        if not _with_devices or _with_devices[0].device_count() < count:
            _with_devices[:] = [make_cpu_client(count)]
        return _with_devices[0]
