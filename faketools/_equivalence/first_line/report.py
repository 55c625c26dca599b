"""Records two runs, and words where they first differ, or why that is not known."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from faketools._equivalence.first_line.causes import cause
from faketools._equivalence.first_line.graph import Graph, Operation, TooLarge, Value
from faketools._equivalence.first_line.recorder import Recorder
from faketools._equivalence.first_line.search import Origin, Pair, Search, key_of
from faketools._equivalence.results import Run, Tolerance
from faketools._util.text import clip, listing

NO_LINE = "No line can be named"


class Side(NamedTuple):
    run: Run
    # Such as "in f", or "on one device".
    where: str


def first_line(
    got: Side, wanted: Side, paths: Iterable[str], tolerance: Tolerance, *, padded: bool
) -> str:
    """`paths` are those of the results that differ."""
    with contextlib.closing(Graph()) as ours, contextlib.closing(Graph()) as theirs:
        try:
            wanted.run(Recorder(theirs))
            try:
                got.run(Recorder(ours))
            except NotImplementedError:
                if not any(value.has_drifted for value in ours.unused):
                    raise
                ours.is_cut_short = True
        except TooLarge:
            return f"{NO_LINE}: the runs have too many values. Try a shorter one."
        except Exception as error:  # It must not hide the failure that is at hand.
            text = clip(f"{type(error).__name__}: {error}".partition("\n")[0], 400)
            return f"{NO_LINE}, since a run that kept its values raised {text}"
        search = Search(ours, theirs, tolerance, padded)
        origins = search.origins(paths)
        for origin in origins:
            words = _of_operation if origin.operation else _of_different_code
            if lines := words(search, origin, (got.where, wanted.where)):
                if search.is_reordered(origin):
                    return (
                        f"{NO_LINE}: the runs compute the same values in another "
                        "order, so they cannot be paired. Use one order on both sides."
                    )
                if origin.later_lines:
                    lines.append(
                        "If that difference is meant, the fault is later, as in code "
                        f"that only one run has: {listing(origin.later_lines, 3)}"
                    )
                return "\n  ".join(filter(None, lines))
    if origins:
        return (
            f"{NO_LINE}: where the difference begins, the runs go through the same "
            "lines with other operations or shapes, or a different number of times. "
            "If only one side is jitted, jit both."
        )
    return (
        f"{NO_LINE}: no operation turns inputs that agree into results that clearly "
        "do not. The cause may be outside JAX, or rounding that grows."
    )


def _of_operation(search: Search, origin: Origin, sides: Sequence[str]) -> list[str]:
    operation, (got, wanted) = origin.operation, origin.pair
    assert operation is not None
    before = [x for x in _lines(origin.unshared[0]) if x != operation.place.line]
    if before:
        return [
            f"The first difference {sides[0]} arises in one of these lines, between "
            "which the runs' values cannot be compared:",
            listing([*before, operation.place.line], 6),
            _values(search, origin.pair),
        ]
    output = f"output {operation.outputs.index(got)}  " * (len(operation.outputs) > 1)
    both = search.leaves(origin.pair)
    return [
        f"The first operation whose inputs agree and whose results do not, {sides[0]}:",
        *_place(search, operation),
        output + _values(search, origin.pair),
        *(f"A constant differs: {_values(search, p)}" for p in origin.constants[:2]),
        _other_shapes(operation, wanted.producer),
        cause(*both, got.mesh if operation.kind.is_opaque else None) if both else "",
    ]


def _of_different_code(
    search: Search, origin: Origin, sides: Sequence[str]
) -> list[str]:
    ours, theirs = map(_lines, origin.unshared)
    if {*ours} & {*theirs}:
        if len({*ours, *theirs}) > 1:
            return []
        heading = f"The first difference {sides[0]} arises at {ours[0]}:"
        return [heading, _values(search, origin.pair)]
    if all(value.argument for value in origin.pair):
        return [
            f"The first difference {sides[0]} comes from outside JAX:",
            f"argument {origin.pair.got.argument}",
            _values(search, origin.pair),
        ]
    sources = list(map(_source, origin.pair, (ours, theirs)))
    if sources[0] == sources[1]:  # Such as the call of a library's model.
        for i, value in enumerate(origin.pair):
            sources[i] += f": {value.producer.kind.name}" if value.producer else ""
    return [
        "The first value that differs comes from different code in the two runs:",
        *(f"{side}: {source}" for side, source in zip(sides, sources, strict=True)),
        f"It is used at {origin.consumer.place.line}" if origin.consumer else "",
        _values(search, origin.pair),
    ]


def _source(value: Value, lines: list[str]) -> str:
    if value.producer is None:
        return f"argument {value.argument}" if value.argument else "a constant"
    return listing(lines[::-1] or [value.producer.place.line], 3)


def _lines(operations: Sequence[Operation]) -> list[str]:
    return list(dict.fromkeys(operation.place.line for operation in operations))


def _place(search: Search, operation: Operation) -> list[str]:
    place = operation.place
    facts = [
        operation.kind.name,
        "backward pass" if place.is_backward else "forward pass",
    ]
    facts += [f"scope {place.scope!r}"] * bool(place.scope)
    # This tells the layers apart that share a line.
    alike = [
        each
        for each in search.by_key[key_of(operation)]
        if each.place.turns == place.turns
        and [v.type for v in each.outputs] == [v.type for v in operation.outputs]
    ]
    if len(alike) > 1:
        facts.append(f"occurrence {alike.index(operation) + 1} of {len(alike)}")
    callers = [line for line in dict.fromkeys(place.lines) if line != place.line]
    return [
        f"{place.line}: {', '.join(facts)}",
        *(f"in {turn}" for turn in reversed(place.turns)),
        *(f"called from {line}" for line in callers[:2]),
    ]


def _values(search: Search, pair: Pair) -> str:
    found = search.difference(pair)
    return f"{pair.got.type}  {found.text if found else ''}".rstrip()


def _other_shapes(ours: Operation, theirs: Operation | None) -> str:
    if theirs and not ours.kind.is_opaque:
        for a, b in zip(ours.inputs, theirs.inputs, strict=False):
            if a.shape != b.shape:
                return (
                    f"Its operands, {a.type} and {b.type}, agree where they overlap: "
                    "the extra elements reach the result."
                )
    return ""
