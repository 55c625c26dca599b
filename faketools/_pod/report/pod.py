"""The figures of a dry run, and of each of its programs."""

import functools

import jax
import numpy as np

from faketools._pod.account import Account, Usage
from faketools._pod.report import bound, text
from faketools._pod.report.bound import TimeBound
from faketools._pod.report.traffic import Exchange, Numbers, Traffic, by_axes, exchanges
from faketools._programs import memory
from faketools._programs.collectives import collectives_of
from faketools._programs.temporaries.peak import Temporary
from faketools._util.text import bytes_text, counted


class PodProgram:
    """A program that was called on a `Pod`.

    A function that is compiled for several shapes gives one for each, and so does
    every eager operation.

    Example:
        >>> with faketools.fake_pod("v5e-4", compiler="cpu") as pod:
        ...     _ = jax.jit(jnp.tanh)(np.ones(8))
        >>> pod.programs
        (PodProgram('tanh', calls=1),)
    """

    __module__ = "faketools"

    def __init__(self, usage: Usage, account: Account) -> None:
        self._usage, self._account = usage, account

    @property
    def name(self) -> str:
        """The name of the function."""
        return self._usage.name

    @property
    def calls(self) -> int:
        """How often it has been called."""
        return self._usage.calls

    @property
    def peak_bytes(self) -> int:
        """The most that a device held while it ran, other live arrays included."""
        return self._usage.peak_bytes

    @property
    def temporary_bytes(self) -> int:
        """The part of `peak_bytes` that is no argument, result or live array."""
        return self._usage.footprint.temporary_bytes

    @property
    def estimated(self) -> bool:
        """Whether its temporaries are an estimate, as with `compiler="cpu"`."""
        return self._usage.footprint.estimated

    @property
    def temporaries(self) -> tuple[Temporary, ...]:
        """The temporary buffers that are alive at its peak, the largest first.

        Each has `bytes`, `shape` and `dtype` on one device, `source`, `op_name` and
        `saved_for_backward`.
        """
        return self._usage.footprint.temporaries

    @property
    def flops(self) -> int:
        """Those of one call's products, convolutions and kernels, over all devices.

        A cond counts as its larger branch, and a while loop as one turn.
        """
        return self._usage.program.flops.flops

    @property
    def traffic(self) -> tuple[Traffic, ...] | None:
        """The bytes of one call's collectives on one device, by their mesh axes.

        Each record has `axes`, `inside_bytes` for the collectives that stay inside a
        slice, and `across_bytes` for those that do not. It is None if the program has
        a collective that faketools cannot read, such as a kernel's.
        """
        return None if self._exchanges is None else by_axes(self._exchanges)

    @property
    def time_bound(self) -> TimeBound | None:
        """A time that one call cannot beat, even at the published peak speeds.

        It has `seconds`, `set_by`, and the three times of which it is the longest:
        `compute_seconds`, `inside_seconds` and `across_seconds`. It is None for a GPU
        whose speeds faketools does not have.
        """
        work, hardware = self._usage.program.flops, self._account.hardware
        return bound.time_bound(work, self._exchanges or (), hardware, self._devices)

    @functools.cached_property
    def _devices(self) -> Numbers:
        used = self._usage.program.executable.device_list
        return np.array(list(map(self._account.memory.number_of, used)))

    @functools.cached_property
    def _exchanges(self) -> list[Exchange] | None:
        if len(self._devices) == 1:
            return []
        # An accelerator's compiler rounds weights before it gathers them, and a CPU's
        # does so afterwards.
        bits = self._usage.program.flops.bits if self.estimated else 128
        try:
            found = collectives_of(self.compiled)
            return exchanges(found, self._account.hardware, self._devices, bits)
        except (NotImplementedError, ValueError):
            return None

    @property
    def compiled(self) -> jax.stages.Compiled:
        """The executable, as for `assert_collectives` or `assert_max_memory`."""
        return self._usage.program.compiled()

    def __repr__(self) -> str:
        return f"PodProgram({self.name!r}, calls={self.calls})"


class Pod:
    """The figures of one `fake_pod` block, which `print` shows as a report.

    They are up to date inside the block, and stay readable after it.

    Example:
        >>> with faketools.fake_pod("v5e-4", compiler="cpu") as pod:
        ...     x = jnp.zeros((1024, 1024, 1024))
        >>> round(pod.peak_bytes / 2**30), round(pod.capacity_bytes / 2**30)
        (4, 16)
    """

    __module__ = "faketools"

    def __init__(self, account: Account) -> None:
        self._account = account
        self._programs: dict[Usage, PodProgram] = {}

    @property
    def name(self) -> str:
        """The name that `fake_pod` was given."""
        return self._account.name

    @property
    def capacity_bytes(self) -> int:
        """What JAX can keep on one device."""
        return self._account.capacity

    @property
    def peak_bytes(self) -> int:
        """The most that any device has held: live arrays plus the running program."""
        return self._account.memory.peak()

    @property
    def programs(self) -> tuple[PodProgram, ...]:
        """The programs that have been called, in the order of their first calls."""
        return tuple(map(self._program, list(self._account.programs.values())))

    def _program(self, usage: Usage) -> PodProgram:
        return self._programs.setdefault(usage, PodProgram(usage, self._account))

    def __repr__(self) -> str:
        return f"<Pod {self.name}: {self._peak_text()}>"

    def __str__(self) -> str:
        account, hardware = self._account, self._account.hardware
        usages = list(account.programs.values())
        hosts = counted(hardware.count // hardware.per_host, "host")
        summary = [
            f"{self.name}: {hardware.count} x {hardware.chip.device_kind} on {hosts}",
            self._peak_text(),
        ]
        if account.on_cpu:
            peak = self.peak_bytes
            sizes = [
                u.footprint.temporary_bytes for u in usages if u.peak_bytes == peak
            ]
            summary.append(memory.estimate_note(peak, max(sizes, default=0)))
        if account.overflow:
            summary.insert(1, f"OUT OF MEMORY: {account.overflow}")
            summary[2] += ", without what did not fit"
        shown = [
            text.Figures(each._usage, each.traffic, each.time_bound)
            for each in map(self._program, text.worth_showing(usages))
        ]
        overview = text.overview(shown, self.capacity_bytes, hardware.slices > 1)
        if rest := len(usages) - len(shown):
            overview.append(f"and {counted(rest, 'smaller program')}")
        parts = [
            [*summary, *sorted(account.notes)],
            overview if shown else [],
            text.bounds(shown),
            *text.temporaries(usages),
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _peak_text(self) -> str:
        peak, capacity = self.peak_bytes, self.capacity_bytes
        return (
            f"peak {bytes_text(peak)} of {bytes_text(capacity)} on a device "
            f"({peak / capacity:.0%})"
        )
