"""Lists and counts the collectives of a compiled program, the compiler's included."""

import collections
import numbers
import os
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import jax

from faketools._asserts.common.assertion import (
    Failure,
    Forwarded,
    Misuse,
    Options,
    assertion,
)
from faketools._jax.compiled import fake_programs
from faketools._jax.compiled.compile_events import definition_of
from faketools._jax.patches.tiles import shows_tiles_to_cpu
from faketools._programs import communication, hlo
from faketools._programs.communication import Collective as Collective
from faketools._util.text import brief, bytes_text, listing, table


class Collectives(tuple[Collective, ...]):
    """A program's `Collective` records, in program order. It prints as a table."""

    __module__ = "faketools"

    __slots__ = ()

    def counts(self) -> dict[str, int]:
        """Returns how many there are of each kind, as `assert_collectives` takes."""
        return dict(collections.Counter(collective.kind for collective in self))

    def __repr__(self) -> str:
        if not self:
            return "no collectives"
        rows = [("kind", "result", "bytes", "group", "source"), *_rows(self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, r, widths)).rstrip() for r in rows)


def collectives_of(program: jax.stages.Lowered | jax.stages.Compiled) -> Collectives:
    """Lists the collectives in a program as it is after partitioning.

    Those that the compiler inserted are included. A collective in a loop is listed
    once, and so is an asynchronous start with its end.

    Args:
        program: `jax.jit(f).lower(*args)`, which gets compiled but not run, or the
            result of its `compile()`.

    Raises:
        ValueError: The program was lowered under a fake pmap, or has tiled layouts
            and was lowered for a CPU outside `fake_layouts`.
        NotImplementedError: It holds a collective that faketools does not know, or
            the backend does not show it.
    """
    return _read("collectives_of", program)[0]


@assertion
def assert_collectives(
    program: jax.stages.Lowered | jax.stages.Compiled,
    *,
    all_reduce: int | range = 0,
    all_gather: int | range = 0,
    reduce_scatter: int | range = 0,
    all_to_all: int | range = 0,
    ragged_all_to_all: int | range = 0,
    collective_permute: int | range = 0,
    collective_broadcast: int | range = 0,
    collective_reduce: int | range = 0,
    send: int | range = 0,
    recv: int | range = 0,
    **options: Unpack[Options],
) -> None:
    """Checks how many collectives of each kind a partitioned program has.

        assert_collectives(step.lower(state, batch), all_reduce=range(1, 4))

    Each count is a number or a `range`, and kinds not named must be absent. Counts
    are of instructions, not of loop turns, and come from the compiler of the devices
    that the program was lowered for. `collectives_of` says what `program` may be.
    """
    arguments = locals()
    allowed = {kind: _allowed(kind, arguments[kind]) for kind in communication.KINDS}
    try:
        found, device_count = _read("assert_collectives", program)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise Forwarded(error) from None
    counts = found.counts()
    wrong = [kind for kind in allowed if counts.get(kind, 0) not in allowed[kind]]
    if not wrong:
        return
    summary = "; ".join(
        f"found {counts.get(kind, 0)} {kind}, expected {_count_text(allowed[kind])}"
        for kind in wrong
    )
    culprits_first = sorted(found, key=lambda c: (c.kind not in wrong, -c.bytes))
    lines = table(_rows(culprits_first, group="groups of "), len(found))
    if device_count == 1:
        lines.append(
            "The program is for one device. Lower it with arguments that are sharded "
            "over several, which faketools.fake_devices(n) provides."
        )
    raise Failure(summary, *lines)


def _read(caller: str, program: Any) -> tuple[Collectives, int]:
    """Returns a program's collectives, and the number of its devices."""
    unoptimised = ""
    if isinstance(program, jax.stages.Lowered):
        if shows_tiles_to_cpu(program):
            raise ValueError(
                f"{caller}: this program has tiled layouts, on which XLA's compiler "
                "for the CPU can abort the process. Lower it and call this under "
                "faketools.fake_layouts()."
            )
        unoptimised = program.as_text(debug_info=True)
        program = program.compile()
    if not isinstance(program, jax.stages.Compiled):
        raise TypeError(
            f"{caller}: program must be a Lowered or a Compiled, as from "
            f"jax.jit(f).lower(*args), got {brief(program)}."
        )
    text = program.as_text() or ""
    if fake_programs.is_fake(unoptimised or text, definition_of(program)):
        raise ValueError(
            f"{caller}: this program was lowered under fake_pmap or lockstep, which "
            "run all replicas on one device, without collectives. Lower it under "
            "faketools.fake_devices(n) instead."
        )
    try:
        modules = hlo.parse(text)
        found = Collectives(c for module in modules for c in communication.find(module))
    except (ValueError, NotImplementedError) as error:
        raise NotImplementedError(
            f"{caller} cannot list this program's collectives: {error}"
        ) from None
    return found, max(module.device_count for module in modules)


def _allowed(kind: str, count: Any) -> range:
    if isinstance(count, numbers.Integral) and not isinstance(count, bool):
        counts = range(int(count), int(count) + 1)
    else:
        counts = count
    if isinstance(counts, range) and counts and min(counts[0], counts[-1]) >= 0:
        return counts
    raise Misuse(
        f"{kind} must be a whole number, 0 or more, or a range of them that is not "
        f"empty, such as range(1, 4) for 1 to 3; got {brief(count)}."
    )


def _count_text(counts: range) -> str:
    if counts[0] == counts[-1]:
        return str(counts[0])
    return f"{counts[0]} to {counts[-1]}" if counts.step == 1 else str(counts)


def _rows(found: Sequence[Collective], group: str = "") -> Iterator[tuple[str, ...]]:
    for each in found:
        results = [
            f"{dtype}[{','.join(map(str, shape))}]"
            for dtype, shape in zip(each.dtypes, each.shapes, strict=True)
        ]
        origin = (
            os.path.basename(each.source or ""),
            each.op_name.rpartition("/")[2].partition(":")[0].strip("()"),
            "(in a loop)" if each.in_loop else "",
        )
        yield (
            each.kind,
            listing(results, 4),
            bytes_text(each.bytes),
            f"{group}{each.group_size or '?'}",
            " ".join(filter(None, origin)),
        )
