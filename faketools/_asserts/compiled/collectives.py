"""`assert_collectives`: bounds the communication of a compiled program."""

from collections.abc import Hashable, Mapping
from typing import Unpack

from faketools._asserts.common.assertion import (
    Failure,
    Forwarded,
    Misuse,
    Options,
    assertion,
)
from faketools._programs import collectives, communication
from faketools._programs.collectives import Collectives
from faketools._util.arguments import is_integer
from faketools._util.sizes import parse_size
from faketools._util.text import brief, bytes_text, listing, table

_ADVICE = (
    "Give it arguments that are sharded over several devices, which "
    "faketools.fake_devices(n) provides."
)


class _Default(int):
    """A count of 0 that the caller did not write."""


_NONE = _Default()


@assertion
def assert_collectives(
    program: object,
    *args: object,
    all_reduce: int | range = _NONE,
    all_gather: int | range = _NONE,
    reduce_scatter: int | range = _NONE,
    all_to_all: int | range = _NONE,
    ragged_all_to_all: int | range = _NONE,
    collective_permute: int | range = _NONE,
    collective_broadcast: int | range = _NONE,
    collective_reduce: int | range = _NONE,
    send: int | range = _NONE,
    recv: int | range = _NONE,
    max_bytes: Mapping[Hashable, float | str] | None = None,
    **options: Unpack[Options],
) -> None:
    """Checks the collectives of a partitioned program: how many, and how large.

    Each count is a number or a `range`, and kinds not named must be absent. With
    `max_bytes` and no count, only the bytes are checked. Counts are of instructions,
    not of loop turns, and come from the compiler of the devices that the program was
    lowered for. Nothing is run.

    Args:
        program: A jitted function, or anything else that `collectives_of` takes.
        *args: The arguments of a call. Give keywords through `functools.partial`.
        all_reduce: How many of this kind there must be, as for the nine below.
        all_gather: A count.
        reduce_scatter: A count.
        all_to_all: A count.
        ragged_all_to_all: A count.
        collective_permute: A count.
        collective_broadcast: A count.
        collective_reduce: A count.
        send: A count.
        recv: A count.
        max_bytes: A limit for each mesh axis named, such as `{"data": "64MiB"}`. It
            bounds the results, on one device, of all collectives that cross the axis
            in one call of the program. Every turn of a loop counts.
        **options: The options of every assertion.

    Raises:
        AssertionError: A count is wrong, or a limit is exceeded.
        MisuseError: A limit cannot be checked, as for an axis that the program lacks.
        TypeError: As `collectives_of` does, and so for its other errors.

    Example:
        >>> with faketools.fake_devices(2):
        ...     total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")
        ...     x = np.ones((2, 8), "f")
        ...     faketools.assert_collectives(total, x, all_reduce=1)
        ...     faketools.assert_collectives(total, x, max_bytes={"i": 32})
    """
    arguments = locals()
    counts = {kind: arguments[kind] for kind in communication.KINDS}
    allowed = {kind: _allowed(kind, count) for kind, count in counts.items()}
    limits = _limits(max_bytes)
    if limits and all(count is _NONE for count in counts.values()):
        allowed = {}
    try:
        found, device_count, axes = collectives.read(
            "assert_collectives", program, args
        )
    except (TypeError, ValueError, NotImplementedError) as error:
        raise Forwarded(error) from None
    seen = found.counts()
    wrong = [kind for kind in allowed if seen.get(kind, 0) not in allowed[kind]]
    totals = {axis: _bytes_over(axis, found, axes) for axis in limits}
    over = [axis for axis in limits if totals[axis] > limits[axis]]
    if not wrong and not over:
        return
    summary = [
        f"found {seen.get(kind, 0)} {kind}, expected {_count_text(allowed[kind])}"
        for kind in wrong
    ]
    summary += (_excess_text(axis, totals[axis], limits[axis]) for axis in over)
    culprits_first = sorted(
        found,
        key=lambda each: (
            each.kind not in wrong and set(over).isdisjoint(each.axes or ()),
            -each.bytes * (each.runs or 1),
        ),
    )
    lines = table(collectives.rows(culprits_first, labelled=True), len(found))
    if device_count == 1:
        lines.append(f"The program is for one device. {_ADVICE}")
    raise Failure("; ".join(summary), *lines)


def _limits(max_bytes: object) -> dict[Hashable, int]:
    if max_bytes is None:
        return {}
    if not isinstance(max_bytes, Mapping) or not max_bytes:
        raise Misuse(
            "max_bytes must map one or more mesh axes to sizes, such as "
            f"{{'data': '64MiB'}}; got {brief(max_bytes)}."
        )
    try:
        return {axis: parse_size(size) for axis, size in max_bytes.items()}
    except (TypeError, ValueError) as error:
        raise Misuse(f"max_bytes: {error}") from None


def _bytes_over(axis: Hashable, found: Collectives, axes: list[Hashable]) -> int:
    if axis not in axes:
        known = (
            f"Its axes are {listing(list(map(repr, axes)))}."
            if axes
            else f"It has no mesh. {_ADVICE}"
        )
        raise Misuse(f"max_bytes names {axis!r}, which this program lacks. {known}")
    crossing = [each for each in found if each.axes is None or axis in each.axes]
    if unknown := [c for c in crossing if c.axes is None or c.runs is None]:
        raise Misuse(
            f"the bytes over axis {axis!r} cannot be checked: the devices of these "
            "collectives, or the lengths of their loops, are not known",
            *table(collectives.rows(unknown, labelled=True), len(unknown)),
            "Give a loop a fixed length, or check its body as a program of its own.",
        )
    return sum(each.bytes * (each.runs or 0) for each in crossing)


def _excess_text(axis: Hashable, total: int, limit: int) -> str:
    sizes = bytes_text(total), bytes_text(limit)
    if sizes[0] == sizes[1]:
        sizes = f"{total} B", f"{limit} B"
    return f"found {sizes[0]} over axis {axis!r}, expected at most {sizes[1]}"


def _allowed(kind: str, count: object) -> range:
    counts = range(count, int(count) + 1) if is_integer(count) else count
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
