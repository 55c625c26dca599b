"""What `fake_pod` gives its user: the figures of a dry run, and their report."""

from collections.abc import Iterator

import jax

from faketools._pod.account import Account, Usage
from faketools._programs import memory
from faketools._programs.collectives import collectives_of
from faketools._programs.temporaries.peak import Temporary
from faketools._util.text import bytes_text, clip, counted

_SHOWN = 8
_BAR = 20


class PodProgram:
    """A program that was called on a `Pod`.

    A function that is compiled for several shapes gives one for each, and so does
    every eager operation.

    Example:
        >>> with faketools.fake_pod("v5e-4") as pod:
        ...     _ = jax.jit(jnp.tanh)(np.ones(8))
        >>> pod.programs
        (PodProgram('tanh', calls=1),)
    """

    __module__ = "faketools"

    def __init__(self, usage: Usage) -> None:
        self._usage = usage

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
    def compiled(self) -> jax.stages.Compiled:
        """The executable, as for `assert_collectives` or `assert_max_memory`."""
        return self._usage.program.compiled()

    def __repr__(self) -> str:
        return f"PodProgram({self.name!r}, calls={self.calls})"


class Pod:
    """The figures of one `fake_pod` block, which `print` shows as a report.

    They are up to date inside the block, and stay readable after it.

    Example:
        >>> with faketools.fake_pod("v5e-4") as pod:
        ...     x = jnp.zeros((1024, 1024, 1024))
        >>> round(pod.peak_bytes / 2**30), round(pod.capacity_bytes / 2**30)
        (4, 16)
    """

    __module__ = "faketools"

    def __init__(self, account: Account) -> None:
        self._account = account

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
        return tuple(map(PodProgram, list(self._account.programs.values())))

    def __repr__(self) -> str:
        return f"<Pod {self.name}: {self._peak_text()}>"

    def __str__(self) -> str:
        hardware = self._account.hardware
        hosts = counted(hardware.count // hardware.per_host, "host")
        lines = [
            f"{self.name}: {hardware.count} x {hardware.chip.device_kind} on {hosts}",
            self._peak_text(),
        ]
        usages = list(self._account.programs.values())
        at_peak = [u for u in usages if u.peak_bytes == self.peak_bytes]
        if self._account.on_cpu:
            sizes = [each.footprint.temporary_bytes for each in at_peak]
            lines.append(memory.estimate_note(self.peak_bytes, max(sizes, default=0)))
        lines += sorted(self._account.notes)
        largest = sorted(usages, key=_data_bytes, reverse=True)[:_SHOWN]
        # Small eager operations would only repeat what is alive around them.
        least = _data_bytes(largest[0]) / 100 if largest else 0
        shown = [u for u in usages if u in largest and _data_bytes(u) >= least]
        if shown:
            lines += ["", *_aligned([row for u in shown for row in self._rows(u)])]
        if rest := len(usages) - len(shown):
            lines.append(f"and {counted(rest, 'smaller program')}")
        most = sorted(usages, key=lambda usage: -usage.footprint.temporary_bytes)[:1]
        for usage in usages:
            if usage in most or usage in at_peak[:1]:
                listed = memory.largest_temporaries(usage.footprint, usage.name)
                lines += ["", *listed] if listed else []
        return "\n".join(lines)

    def _peak_text(self) -> str:
        peak, capacity = self.peak_bytes, self.capacity_bytes
        return (
            f"peak {bytes_text(peak)} of {bytes_text(capacity)} on a device "
            f"({peak / capacity:.0%})"
        )

    def _rows(self, usage: Usage) -> Iterator[tuple[str, ...]]:
        filled = round(_BAR * usage.peak_bytes / self.capacity_bytes)
        bar = f"[{'#' * filled:.<{_BAR}}] {bytes_text(usage.peak_bytes):>9}"
        compiled, work = usage.program.compiled(), usage.program.flops
        first, *others = _traffic(compiled)
        yield (
            clip(usage.name, 24),
            str(usage.calls),
            bar,
            _count(work.flops) + "+" * work.open_ended,
            first,
        )
        for other in others:
            yield "", "", "", "", other


def _data_bytes(usage: Usage) -> int:
    return usage.footprint.total - usage.footprint.code


def _traffic(compiled: jax.stages.Compiled) -> list[str]:
    """Returns the bytes that a device gets from collectives, by their mesh axes."""
    try:
        found = collectives_of(compiled).bytes_by_axes()
    except (NotImplementedError, ValueError):
        return ["unknown"]
    return [
        f"{'other' if axes is None else '+'.join(map(str, axes))}: {bytes_text(size)}"
        for axes, size in sorted(found.items(), key=lambda pair: -pair[1])
        if axes != ()
    ] or ["none"]


def _count(number: float) -> str:
    """Returns `1.2 T` for 1.2e12."""
    for prefix in "", " k", " M", " G", " T", " P":
        if number < 999.95:
            return f"{number:.1f}{prefix}" if prefix else f"{number:.0f}"
        number /= 1000
    return f"{number:.1f} E"


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    rows = [("program", "calls", "memory", "FLOPs", "collectives"), *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(map("{:{}{}}".format, row, "<><><", widths)).rstrip() for row in rows
    ]
