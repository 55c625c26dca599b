"""How much of a device's memory a program needs, for what, and how to need less."""

import collections
import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence

from faketools._jax.compiled import buffers
from faketools._jax.compiled.buffers import Buffer
from faketools._jax.compiled.types import LoadedExecutable, UnloadedMeshExecutable
from faketools._programs import hlo
from faketools._programs.sources import operation_name
from faketools._programs.temporaries import assignment, estimate, peak
from faketools._programs.temporaries.lifetimes import alive_at_the_peak
from faketools._programs.temporaries.peak import Temporary
from faketools._util.text import array_name, bytes_text, clip, table

_SHOWN = 5
# A cure is worth naming if it saves this share of the need.
WORTHWHILE = 0.05

# HLO of an unknown form must not hide the figures that do not depend on it.
_UNREADABLE = ValueError, LookupError

_Cure = tuple[int, str]
"""The bytes that some advice is about, and the advice."""


@dataclasses.dataclass(frozen=True)
class Footprint:
    """What one call of a program needs on each of its devices.

    Attributes:
        arguments: The arrays that it reads.
        results: The arrays that it returns.
        total: The bytes of those, of its temporaries and of its code.
        code: The bytes of its code, on a backend that keeps that on the device.
        refused: Whether the compiler refused it, and so told only the total.
        estimated: Whether the CPU's compiler stood in for an accelerator's.
        find_temporaries: Lists those at the peak. It takes time, and is rarely needed.
    """

    arguments: Sequence[Buffer]
    results: Sequence[Buffer]
    total: int
    code: int = 0
    refused: bool = False
    estimated: bool = False
    find_temporaries: Callable[[], tuple[Temporary, ...]] = tuple

    @functools.cached_property
    def temporaries(self) -> tuple[Temporary, ...]:
        try:
            return self.find_temporaries() if self.temporary_bytes else ()
        except _UNREADABLE:
            return ()

    @property
    def argument_bytes(self) -> int:
        return sum(each.bytes for each in self.arguments)

    @property
    def result_bytes(self) -> int:
        """The bytes of the results that do not overwrite a donated argument."""
        return sum(each.bytes for each in self.results if not each.reused)

    @property
    def temporary_bytes(self) -> int:
        return max(0, self.total - self.code - self.argument_bytes - self.result_bytes)


def footprint_of(executable: UnloadedMeshExecutable) -> Footprint:
    """Reads the compiler's plan for a program's memory."""
    arguments, results = buffers.compiled_buffers(executable)
    compiled, platform = executable.xla_executable, executable.backend.platform
    stats = compiled.get_compiled_memory_stats()
    arrays = stats.argument_size_in_bytes + stats.output_size_in_bytes
    arrays -= stats.alias_size_in_bytes
    total, code = arrays + stats.temp_size_in_bytes, 0
    if getattr(compiled, "stands_in_for", "cpu") != "cpu":
        exact = Footprint(arguments, results, 0, estimated=True)
        return _with_estimate(exact, compiled, stats.temp_size_in_bytes)
    if platform == "tpu":
        # This compiler goes by its peak, since temporaries may lie in donated
        # arguments. But that includes on-chip memory, which shows in small programs.
        total = max(arrays, min(total, stats.peak_memory_in_bytes))
        code = stats.generated_code_size_in_bytes

    def find() -> tuple[Temporary, ...]:
        module, slots = _module(compiled), assignment.slots_of(compiled, platform)
        return peak.described(module, peak.sizes_as_compiled(module, slots))

    return Footprint(arguments, results, total + code, code, find_temporaries=find)


def _with_estimate(
    exact: Footprint, compiled: LoadedExecutable, on_the_cpu: int
) -> Footprint:
    arrays = exact.argument_bytes + exact.result_bytes
    with contextlib.suppress(*_UNREADABLE):
        module = _module(compiled)
        sizes = estimate.sizes(module, exact.arguments, exact.results)
        return dataclasses.replace(
            exact,
            total=arrays + sum(map(sizes.__getitem__, alive_at_the_peak(sizes))),
            find_temporaries=functools.partial(peak.described, module, sizes),
        )
    return dataclasses.replace(exact, total=arrays + on_the_cpu)


def _module(compiled: LoadedExecutable) -> hlo.Module:
    return hlo.parse(compiled.hlo_modules()[0].to_string())[0]


def estimate_note(total: int, temporaries: int) -> str:
    """Says which part of a figure is exact, if the CPU's compiler has given it."""
    return (
        f"Of this, {bytes_text(total - temporaries)} of arrays is exact. The "
        f"{bytes_text(temporaries)} of temporaries is an estimate, made with the CPU's "
        "compiler."
    )


def sizes_text(need: int, limit: int) -> tuple[str, str]:
    """Returns both sizes, in bytes if they would look the same when rounded."""
    texts = bytes_text(need), bytes_text(limit)
    return (f"{need:,} B", f"{limit:,} B") if texts[0] == texts[1] else texts


def breakdown(footprint: Footprint, other_arrays: int = 0) -> list[str]:
    """Returns the lines that say what the memory is for."""
    rest = "temporaries" + (" (the rest)" if footprint.refused else "")
    parts = {
        "arguments": footprint.argument_bytes,
        "results": footprint.result_bytes,
        rest: footprint.temporary_bytes,
    }
    extras = {"code": footprint.code, "other live arrays": other_arrays}
    parts |= {name: size for name, size in extras.items() if size}
    rows = [(name, f"{bytes_text(size):>10}") for name, size in parts.items()]
    lines = table(rows, len(rows))
    if footprint.estimated:
        need = footprint.total + other_arrays
        lines.append(estimate_note(need, footprint.temporary_bytes))
    lines += _largest("arguments", footprint.arguments)
    if footprint.result_bytes > footprint.argument_bytes:
        lines += _largest("results", [r for r in footprint.results if not r.reused])
    return lines + largest_temporaries(footprint)


def largest_temporaries(footprint: Footprint, owner: str = "") -> list[str]:
    """Lists those at the peak. Like buffers of one line, as of layers, share a row."""
    groups = collections.Counter(
        dataclasses.replace(each, op_name=operation_name(each.op_name))
        for each in footprint.temporaries
    )
    ordered = sorted(groups.items(), key=lambda pair: -pair[0].bytes * pair[1])
    rows = [
        (
            f"{bytes_text(each.bytes * count):>10}",
            f"{count} x " * (count > 1) + array_name(each.dtype, each.shape),
            os.path.basename(each.source or ""),
            clip(each.op_name, 60),
            "saved for the backward pass" * each.saved_for_backward,
        )
        for each, count in ordered[:_SHOWN]
    ]
    kind = "estimated temporaries" if footprint.estimated else "temporaries"
    title = f"Largest {kind} at the peak{owner and f' of {owner}'}, on one device:"
    return [title, *table(rows, len(ordered))] if rows else []


def _largest(title: str, found: Sequence[Buffer]) -> list[str]:
    ordered = sorted((each for each in found if each.bytes), key=lambda b: -b.bytes)
    rows = [
        (
            f"{bytes_text(each.bytes):>10}",
            clip(each.name, 80),
            array_name(each.dtype, each.shape),
            buffers.sharding_text(each.sharding) + (", donated" * each.reused),
        )
        for each in ordered[:_SHOWN]
    ]
    return [f"Largest {title}:", *table(rows, len(ordered))] if rows else []


def cures(footprint: Footprint, need: int) -> list[str]:
    """Returns advice on the program, that which is about the most bytes first."""
    found = [
        *_copies(footprint),
        *_undonated(footprint),
        *_padding(footprint),
        *_temporaries(footprint),
    ]
    found.sort(key=lambda cure: -cure[0])
    return [text for size, text in found if size and size >= WORTHWHILE * need]


def cure_lines(advice: Sequence[str]) -> list[str]:
    return ["Likely cures:", *(f"  - {each}" for each in advice)] if advice else []


def _held(footprint: Footprint) -> list[Buffer]:
    return [*footprint.arguments, *(r for r in footprint.results if not r.reused)]


def _cure(savings: Sequence[tuple[int, Buffer]], advice: str) -> _Cure:
    """`advice` has a `{}` for the array that would save the most."""
    name = clip(max(savings, key=lambda pair: pair[0])[1].name, 80)
    others = f" and {len(savings) - 1} more" if len(savings) > 1 else ""
    total = sum(size for size, _ in savings)
    return total, f"{advice.format(name + others)}, to save up to {bytes_text(total)}."


def _copies(footprint: Footprint) -> Iterator[_Cure]:
    whole: list[tuple[int, Buffer]] = []
    partly: list[tuple[int, Buffer]] = []
    for each in _held(footprint):
        if each.bytes and (devices := each.sharding.num_devices) > 1:
            shards = math.prod(each.shape) // math.prod(each.shard_shape)
            saving = each.bytes - each.bytes * shards // devices
            if saving and each.shape:
                (whole if shards == 1 else partly).append((saving, each))
    if whole:
        yield _cure(whole, "Shard what is replicated on every device ({})")
    if partly:
        yield _cure(partly, "Shard what is replicated over part of the mesh ({})")


def _undonated(footprint: Footprint) -> Iterator[_Cure]:
    def kind(buffer: Buffer) -> object:
        return buffer.shard_shape, buffer.dtype

    fresh = collections.Counter(kind(r) for r in footprint.results if not r.reused)
    found = []
    for each in footprint.arguments:
        if not each.reused and fresh[kind(each)]:
            fresh[kind(each)] -= 1
            found.append((each.bytes, each))
    if found:
        yield _cure(found, "Donate what the results replace ({}) with donate_argnums")


def _padding(footprint: Footprint) -> Iterator[_Cure]:
    found = []
    for each in _held(footprint):
        plain = buffers.stored_bytes(each.shard_shape, each.dtype, None)
        if each.bytes > 1.25 * plain:
            found.append((each.bytes - plain, each))
    if found:
        yield _cure(found, "Reshape or reshard what is padded to whole tiles ({})")


def _temporaries(footprint: Footprint) -> Iterator[_Cure]:
    if (size := footprint.temporary_bytes) > footprint.total / 4:
        saved = sum(t.bytes for t in footprint.temporaries if t.saved_for_backward)
        what = "activations"
        if saved >= WORTHWHILE * size:
            what = f"the {bytes_text(saved)} saved for the backward pass"
        advice = (
            f"Shrink the {bytes_text(size)} of temporaries: recompute {what} with "
            "jax.checkpoint (remat), take a smaller batch, or shard them with a "
            "sharding constraint."
        )
        yield size, advice
