"""What shape, size, rank and dtype assertions share: their inputs and patterns.

Patterns are validated only once they have failed to match, which keeps passing cheap.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from types import EllipsisType
from typing import Any

import jax

from faketools._asserts.common.assertion import Failure, Misuse
from faketools._util.text import brief, counted, describe, listing, show, table

Size = int | Set[int] | EllipsisType | None
ShapePattern = Sequence[Size]
NOT_AN_ARRAY = "is not an array or a number"
_NO_INPUTS = "got an empty list of inputs, so nothing would be checked."


def is_size(value: Any) -> bool:
    try:
        return operator.index(value) >= 0
    except TypeError:
        return bool(jax.export.is_symbolic_dim(value))


def checked_index(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise Misuse(f"{name} must be an integer, got {brief(value)}.") from None


def size_matches(size: Any, wanted: Any) -> bool:
    if type(wanted) is int:
        return bool(size == wanted)
    if wanted is None or wanted is ...:
        return True
    if isinstance(wanted, Set | range):
        return size in wanted
    return not getattr(wanted, "shape", ()) and bool(size == wanted)


def shape_matches(shape: tuple[int, ...], pattern: Sequence[object]) -> bool:
    """None is any size, a set is any of its sizes, and `...` is any number of axes."""
    # `spare` is one less than the number of axes that a `...` stands for.
    spare, axis, elided = len(shape) - len(pattern), 0, False
    for wanted in pattern:
        if wanted is ...:
            if elided:
                raise Misuse(f"a shape may hold only one `...`, got {text(pattern)}.")
            if spare < -1:
                return False
            axis, elided = axis + spare, True
        elif wanted is not None:
            if axis >= len(shape):
                return False
            if type(wanted) is int:
                if shape[axis] != wanted:
                    return False
            elif not size_matches(shape[axis], wanted):
                return False
        axis += 1
    return elided or not spare


def check_size(wanted: Any, what: str = "size") -> None:
    options = wanted if isinstance(wanted, Set | range) else [wanted]
    if wanted is not None and wanted is not ... and not all(map(is_size, options)):
        raise Misuse(
            f"a {what} must be an integer from 0 up, a set of them, or None for any, "
            f"got {brief(wanted)}."
        )


def check_pattern(pattern: Any) -> None:
    if not isinstance(pattern, list | tuple):
        raise Misuse(
            f"a shape must be a tuple or list, such as (3,), got {show(pattern)}."
        )
    if sum(wanted is ... for wanted in pattern) > 1:
        raise Misuse(f"a shape may hold only one `...`, got {text(pattern)}.")
    for wanted in pattern:
        check_size(wanted)


def text(pattern: Sequence[object]) -> str:
    sizes = ["..." if wanted is ... else brief(wanted) for wanted in pattern]
    return f"({listing(sizes, 16)}{',' if len(sizes) == 1 else ''})"


def paired(inputs: Any, expected: Any, each: bool) -> tuple[Any, Any]:
    """Returns the inputs as a sequence, and one expectation for each.

    With `each`, `expected` already has one for each input; without, it is for all.
    """
    if type(inputs) is not list and type(inputs) is not tuple:
        several = not hasattr(inputs, "shape") and isinstance(inputs, Sequence)
        if not several or isinstance(inputs, str | bytes):
            inputs = (inputs,)
    if not each:
        if not inputs:
            raise Misuse(_NO_INPUTS)
        return inputs, (expected,) * len(inputs)
    if len(inputs) != len(expected):
        raise Misuse(
            f"got {counted(len(inputs), 'input')} but "
            f"{counted(len(expected), 'expectation')}: {brief(expected)}. Give one for "
            "each input, or a single one for all."
        )
    return inputs, expected


def check_inputs(
    inputs: Sequence[object],
    expected: Sequence[object],
    problem: Callable[[Any, Any], str | None],
) -> None:
    """Fails if `problem(input, expectation)` has anything to say about any input."""
    found = list(map(problem, inputs, expected))
    if any(found):
        raise inputs_failure(inputs, {i: p for i, p in enumerate(found) if p})


def inputs_failure(inputs: Sequence[object], problems: Mapping[int, str]) -> Failure:
    if len(inputs) == 1:
        return Failure(f"{describe(inputs[0])} {problems[0]}")
    rows = ((f"input {i}", describe(inputs[i]), p) for i, p in problems.items())
    summary = f"{len(problems)} of {len(inputs)} inputs do not match"
    return Failure(summary, *table(rows, len(problems)))


def collected(inputs: Any) -> Sequence[object]:
    """Returns the arrays that are to be compared with each other."""
    if type(inputs) is not list and type(inputs) is not tuple:
        lone = hasattr(inputs, "shape") or isinstance(inputs, str | bytes | Mapping)
        if lone or not isinstance(inputs, Collection):
            raise Misuse(
                f"expected a list of arrays, such as [x, y], got {describe(inputs)}."
            )
        inputs = list(inputs)
    if not inputs:
        raise Misuse(_NO_INPUTS)
    arrays: Sequence[object] = inputs
    return arrays
