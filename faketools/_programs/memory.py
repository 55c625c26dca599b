"""How much of a device's memory a program needs, for what, and how to need less."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

from faketools._jax.compiled import buffers
from faketools._jax.compiled.buffers import Buffer
from faketools._util.text import array_name, bytes_text, clip, table

_SHOWN = 5
# A cure is worth naming if it saves this share of the need.
WORTHWHILE = 0.05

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
        estimated: Whether only the total comes from the compiler.
    """

    arguments: Sequence[Buffer]
    results: Sequence[Buffer]
    total: int
    code: int = 0
    estimated: bool = False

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


def footprint_of(executable: buffers.Executable) -> Footprint:
    """Reads the compiler's plan for a program's memory."""
    arguments, results = buffers.compiled_buffers(executable)
    stats = executable.xla_executable.get_compiled_memory_stats()
    arrays = stats.argument_size_in_bytes + stats.output_size_in_bytes
    total = arrays - stats.alias_size_in_bytes + stats.temp_size_in_bytes
    code = 0
    if executable.backend.platform == "tpu":
        # This compiler goes by its peak, since temporaries may lie in donated
        # arguments. But that includes on-chip memory, which shows in small programs.
        least = arrays - stats.alias_size_in_bytes
        total = max(least, min(total, stats.peak_memory_in_bytes))
        code = stats.generated_code_size_in_bytes
    return Footprint(arguments, results, total + code, code)


def sizes_text(need: int, limit: int) -> tuple[str, str]:
    """Returns both sizes, in bytes if they would look the same when rounded."""
    texts = bytes_text(need), bytes_text(limit)
    return (f"{need:,} B", f"{limit:,} B") if texts[0] == texts[1] else texts


def breakdown(footprint: Footprint, other_arrays: int = 0) -> list[str]:
    """Returns the lines that say what the memory is for."""
    rest = "temporaries" + (" (the rest)" if footprint.estimated else "")
    parts = {
        "arguments": footprint.argument_bytes,
        "results": footprint.result_bytes,
        rest: footprint.temporary_bytes,
    }
    extras = {"code": footprint.code, "other live arrays": other_arrays}
    parts |= {name: size for name, size in extras.items() if size}
    rows = [(name, f"{bytes_text(size):>10}") for name, size in parts.items()]
    lines = table(rows, len(rows))
    lines += _largest("arguments", footprint.arguments)
    if footprint.result_bytes > footprint.argument_bytes:
        lines += _largest("results", [r for r in footprint.results if not r.reused])
    return lines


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
        advice = (
            f"Shrink the {bytes_text(size)} of temporaries: recompute activations with "
            "jax.checkpoint (remat), take a smaller batch, or shard them with a "
            "sharding constraint."
        )
        yield size, advice
