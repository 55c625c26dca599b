"""Words the parts of a dry run's report that are about its programs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from faketools._pod.account import Usage
from faketools._pod.report.bound import TimeBound
from faketools._pod.report.traffic import Traffic
from faketools._programs import memory
from faketools._util.text import bytes_text, clip, table

_SHOWN = 8
_BAR = 20


class Figures(NamedTuple):
    usage: Usage
    traffic: Sequence[Traffic] | None
    bound: TimeBound | None


def worth_showing(usages: Sequence[Usage]) -> list[Usage]:
    """Small eager operations would only repeat what is alive around them."""
    largest = sorted(usages, key=_data_bytes, reverse=True)[:_SHOWN]
    least = _data_bytes(largest[0]) / 100 if largest else 0
    return [each for each in usages if each in largest and _data_bytes(each) >= least]


def _data_bytes(usage: Usage) -> int:
    return usage.footprint.total - usage.footprint.code


def overview(shown: Sequence[Figures], capacity: int, has_slices: bool) -> list[str]:
    rows = [("program", "calls", "memory", "FLOPs", "collectives")]
    for usage, traffic, _ in shown:
        filled, work = round(_BAR * usage.peak_bytes / capacity), usage.program.flops
        bar = f"[{'#' * filled:.<{_BAR}}] {bytes_text(usage.peak_bytes):>9}"
        flops = _count(work.flops) + "+" * work.open_ended
        first, *others = list(_traffic(traffic, has_slices)) or ["none"]
        rows.append((clip(usage.name, 24), str(usage.calls), bar, flops, first))
        rows += [("", "", "", "", other) for other in others]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(map("{:{}{}}".format, row, "<><><", widths)).rstrip() for row in rows
    ]


def _traffic(traffic: Sequence[Traffic] | None, has_slices: bool) -> Iterator[str]:
    if traffic is None:
        yield "unknown"
    for each in traffic or ():
        axes = "other" if each.axes is None else "+".join(map(str, each.axes))
        for size, where in (each.across_bytes, "across"), (each.inside_bytes, "inside"):
            if size:
                amount = bytes_text(size) + "+" * each.open_ended
                yield f"{axes}: {amount}" + f" {where} slices" * has_slices


def bounds(shown: Sequence[Figures]) -> list[str]:
    rows = [
        (clip(usage.name, 24), f"at least {_time(b.seconds)}", f"set by {b.set_by}")
        for usage, _, b in shown
        if b is not None and b.seconds
    ]
    title = "Lower bound on the time of a call, at the published peak speeds:"
    return [title, *table(rows, len(rows))] if rows else []


def temporaries(usages: Sequence[Usage]) -> Iterator[list[str]]:
    """Lists those of the program that has the most, and of the one at the peak."""
    most = max(usages, key=lambda each: each.footprint.temporary_bytes, default=None)
    fullest = max(usages, key=lambda each: each.peak_bytes, default=None)
    for usage in usages:
        if usage is most or usage is fullest:
            yield memory.largest_temporaries(usage.footprint, usage.name)


def _count(number: float) -> str:
    """Returns `1.2 T` for 1.2e12."""
    for prefix in "", " k", " M", " G", " T", " P":
        if number < 999.95:
            return f"{number:.1f}{prefix}" if prefix else f"{number:.0f}"
        number /= 1000
    return f"{number:.1f} E"


def _time(seconds: float) -> str:
    """Returns `1.2 ms` for 1.2e-3."""
    for unit in "s", "ms", "us":
        if seconds >= 1:
            return f"{seconds:.1f} {unit}"
        seconds *= 1000
    return f"{seconds:.3g} ns"
