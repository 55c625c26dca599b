"""Judges each allocation, compilation and call of a dry run by the pod's memory."""

import contextlib
import dataclasses
import gc
import os
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

import jax

from faketools._errors import PodMemoryError
from faketools._hardware.description import Hardware
from faketools._hardware.memory import gpu_memory_fraction, usable_bytes
from faketools._jax.compiled import buffers
from faketools._jax.compiled.executables import without_jit
from faketools._jax.compiled.flops import Work
from faketools._jax.compiled.types import Client, Lowering, UnloadedMeshExecutable
from faketools._pod.device_memory import Allocation, DeviceMemory, Devices
from faketools._pod.progress import progress
from faketools._programs import memory
from faketools._util.frames import user_location
from faketools._util.text import bytes_text, table

_OUT_OF_HBM = re.compile(
    r"RESOURCE_EXHAUSTED.*(memory (on|in memory space) hbm|would exceed memory.*=hbm)",
    re.IGNORECASE,
)
# The compiler writes GiB as G.
_NEED = re.compile(
    r"(?:required for [\w ]+\(|Used |Allocation \(size=)([\d.]+)([KMGTP]?)"
)
_SHOWN = 5
_NO_CUDNN = (
    "This is a limit of fake_pod, not of the pod: cuDNN's attention compiles only with "
    "a GPU. Use implementation='xla' in a dry run; it needs more memory."
)


class Program(Protocol):
    """A program that has been compiled for a pod."""

    executable: UnloadedMeshExecutable

    @property
    def flops(self) -> Work: ...

    def compiled(self) -> jax.stages.Compiled: ...


@dataclasses.dataclass(eq=False)
class Usage:
    """How a program has been used so far."""

    name: str
    footprint: memory.Footprint
    program: Program
    calls: int = 0
    peak_bytes: int = 0


class Account:
    """Keeps the books of one `fake_pod` block. Any step may refuse by raising.

    Attributes:
        notes: Sentences for the report and each error, on what is not exact.
        overflow: The first line of the latest `PodMemoryError`.
    """

    def __init__(
        self,
        name: str,
        label: str,
        client: Client,
        read_as: complex | None,
        hardware: Hardware,
        on_cpu: bool,
    ) -> None:
        """`on_cpu` says that the CPU's compiler stands in for the accelerator's."""
        self.hardware, self.on_cpu = hardware, on_cpu
        self.name, self.label, self.client, self.read_as = name, label, client, read_as
        self.notes: set[str] = set()
        self.overflow: str | None = None
        self.devices = client.devices()
        self.memory = DeviceMemory(self.devices)
        self.programs: dict[object, Usage] = {}
        self._lock = threading.RLock()
        self._caller: str | None = None
        self._capacity = self._read_capacity()
        self._ended = False

    @property
    def capacity(self) -> int:
        """A script may set JAX's share of a GPU after the fake has started."""
        return self._capacity if self._ended else self._read_capacity()

    def _read_capacity(self) -> int:
        if self.hardware.chip.platform == "tpu" and not self.on_cpu:
            return int(self.devices[0].device_memory_bytes_limit)  # As libtpu says.
        return usable_bytes(self.hardware.chip)

    def end(self) -> None:
        self._capacity, self._ended = self.capacity, True

    def allocate(self, devices: Devices, size: int, array: str) -> Allocation:
        """Takes `size` bytes on each device, for the array that `array` describes."""
        with self._lock:
            if self._caller is None:  # A call has made room for its results.
                if overflow := self._overflow(devices, size):
                    raise self._array_error(array, size, devices, *overflow)
                self.memory.reach(devices, size)
            allocation = Allocation(devices, size, array, self._caller or _user_line())
            self.memory.add(allocation)
            return allocation

    def adopt(self, allocation: Allocation) -> None:
        """Counts an array that may have been made in an earlier block."""
        with self._lock:
            self.memory.add(allocation)

    @contextlib.contextmanager
    def compiling(
        self, lowering: Lowering, name: str, devices: Sequence[jax.Device]
    ) -> Iterator[None]:
        """Surrounds a compilation, and rewords the compiler's lack of memory."""
        try:
            with progress(f"fake_pod: compiling {without_jit(name)} for {self.name}"):
                yield
        except jax.errors.JaxRuntimeError as error:
            if "deviceless cuDNN" in str(error):
                error.add_note(_NO_CUDNN)
            if not _OUT_OF_HBM.search(str(error)):
                raise
            found = buffers.lowered_buffers(lowering, devices)
            raise self._compiler_error(name, error, len(devices), *found) from None

    @contextlib.contextmanager
    def calling(
        self,
        program: Program,
        devices: Devices,
        arguments: Sequence[Sequence[Allocation]],
    ) -> Iterator[Sequence[int]]:
        """Surrounds a call, and gives the indices of the arguments that it consumes."""
        executable = program.executable
        with self._lock:
            usage = self.programs.get(executable.xla_executable) or Usage(
                without_jit(executable.name), memory.footprint_of(executable), program
            )
            footprint = usage.footprint
            extra = footprint.total - footprint.argument_bytes
            if overflow := self._overflow(devices, extra):
                passed = {each for argument in arguments for each in argument}
                raise self._call_error(usage, len(devices), passed, *overflow)
            need = self.memory.fullest(devices)[1] + extra
            self.memory.reach(devices, extra)
            self._caller = _user_line()
            try:
                yield [i for i, each in enumerate(footprint.arguments) if each.reused]
            finally:
                self._caller = None
            self.programs[executable.xla_executable] = usage
            usage.calls += 1
            usage.peak_bytes = max(usage.peak_bytes, need)

    def memory_stats(self, device: jax.Device) -> dict[str, int]:
        with self._lock:
            return {
                "bytes_in_use": self.memory.fullest(frozenset([device]))[1],
                "peak_bytes_in_use": self.memory.peak(device),
                "bytes_limit": self.capacity,
            }

    def _overflow(self, devices: Devices, extra: int) -> tuple[jax.Device, int] | None:
        """Returns a device that has no room for `extra` bytes, and what it needs."""
        if self.memory.fullest(devices)[1] + extra <= self.capacity:
            return None
        gc.collect()  # Arrays that only a reference cycle holds have been dropped.
        device, held = self.memory.fullest(devices)
        return (device, held + extra) if held + extra > self.capacity else None

    def _array_error(
        self, array: str, size: int, devices: Devices, device: jax.Device, need: int
    ) -> PodMemoryError:
        others = self.memory.held_on(device)
        rows = [("the new array", size), ("other live arrays", need - size)]
        lines = table([(part, f"{bytes_text(n):>10}") for part, n in rows], len(rows))
        if self.on_cpu:
            lines.append("This is exact. Only a program's temporaries are an estimate.")
        cures = self._drop_cure(others, need)
        if array.endswith("replicated"):
            cures.insert(0, "Shard the array, which is replicated on every device.")
        lines += _live_arrays(others)
        return self._error(f"placing {array}", need, len(devices), lines, cures)

    def _call_error(
        self,
        usage: Usage,
        device_count: int,
        passed: set[Allocation],
        device: jax.Device,
        need: int,
    ) -> PodMemoryError:
        others = [each for each in self.memory.held_on(device) if each not in passed]
        lines = memory.breakdown(usage.footprint, sum(each.size for each in others))
        cures = self._drop_cure(others, need)
        if cures:
            lines += _live_arrays(others)
        cures += memory.cures(usage.footprint, need)
        return self._error(usage.name, need, device_count, lines, cures)

    def _compiler_error(
        self,
        name: str,
        error: Exception,
        device_count: int,
        arguments: Sequence[buffers.Buffer],
        results: Sequence[buffers.Buffer],
    ) -> PodMemoryError:
        need = None
        if match := _NEED.search(str(error)):
            need = int(float(match[1]) * 1024 ** " KMGTP".index(match[2] or " "))
        footprint = memory.Footprint(arguments, results, 0, refused=True)
        # The compiler may stop at a first part that does not fit.
        arrays = footprint.argument_bytes + footprint.result_bytes
        need = need and max(need, arrays)
        footprint = dataclasses.replace(footprint, total=need or arrays)
        lines = memory.breakdown(footprint)
        if need is None:
            lines.append(f"The compiler says: {error}")
        cures = memory.cures(footprint, footprint.total)
        return self._error(without_jit(name), need, device_count, lines, cures)

    def _drop_cure(self, others: Sequence[Allocation], need: int) -> list[str]:
        size = sum(each.size for each in others)
        if size < min(need - self.capacity, memory.WORTHWHILE * need):
            return []
        return [
            f"Drop live arrays that are no longer needed: up to {bytes_text(size)}."
        ]

    def _error(
        self,
        what: str,
        need: int | None,
        device_count: int,
        lines: list[str],
        cures: list[str],
    ) -> PodMemoryError:
        capacity = self.capacity
        needed, available = memory.sizes_text(need or 0, capacity)
        if device_count == 1 < len(self.devices):
            cures.insert(
                0,
                f"Use all {len(self.devices)} devices, not one: give the arguments a "
                "sharding, or give jit out_shardings.",
            )
        if (
            self.hardware.chip.platform == "gpu"
            and (share := gpu_memory_fraction()) < 1
        ):
            cures.append(
                f"Raise XLA_CLIENT_MEM_FRACTION; JAX gets {share:.0%} of a GPU."
            )
        summary = (
            f"{what} needs {needed if need else 'more memory'} on a device of "
            f"{self.name}, which has {available} (fake_pod, at {_user_line()})"
        )
        self.overflow = summary
        advice = memory.cure_lines([*cures, "Use a larger pod."])
        text = "\n".join([summary, *lines, *sorted(self.notes), *advice])
        return PodMemoryError(text, need, capacity)


def _live_arrays(held: Sequence[Allocation]) -> list[str]:
    rows = [
        (f"{bytes_text(each.size):>10}", each.array, f"from {each.made_at}")
        for each in held[:_SHOWN]
    ]
    return ["Largest other live arrays:", *table(rows, len(held))] if rows else []


def _user_line() -> str:
    return os.path.basename(user_location(skip_libraries=True))
