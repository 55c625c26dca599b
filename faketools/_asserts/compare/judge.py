"""Judges leaves whose values are known, under any maps, and words what is wrong."""

from collections import UserString
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from faketools._asserts.common.assertion import Failure
from faketools._asserts.compare import device_copies, mismatches
from faketools._asserts.compare.rules import Rule
from faketools._jax.tracers import Axes, Level, peel
from faketools._util.text import array_name, table

_UNSEEN = "are on other hosts"
_GATHER = (
    "This process cannot see the whole value. Gather it first, with "
    "jax.experimental.multihost_utils.process_allgather(x, tiled=True), or assert on "
    "the data of its addressable_shards."
)


class ValueCheck(NamedTuple):
    """One call of a value assertion. `summary` gets the numbers of the bad rows."""

    name: str
    options: Mapping[str, Any]
    rule: Rule
    summary: Callable[[list[int]], str]


class Operand(NamedTuple):
    """A leaf: `value` holds all examples, while `shape` is that of one."""

    value: Any
    axes: Axes
    dtype: Any
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: Any) -> Self:
        value, axes = peel(array)
        return cls(as_array(value), axes, array.dtype, array.shape)

    def describe(self) -> str:
        if self.dtype == np.dtype(object) and not self.shape:
            return type(self.value[()]).__name__
        return array_name(self.dtype, self.shape)


Problems = dict[int, tuple[str, str]]
"""For each bad row, its type and what is wrong."""


def as_array(leaf: Any) -> Any:
    """Returns a JAX or NumPy array; any other object becomes its only element."""
    if isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, jax.Ref):
        return leaf[...]
    if hasattr(type(leaf), "__jax_array__"):
        return leaf.__jax_array__()
    if not (isinstance(leaf, str | bytes | type) or _holds_mapping(leaf)):
        try:
            return np.asarray(leaf)
        except ValueError:  # A ragged sequence.
            pass
    boxed = np.empty((), object)
    boxed[()] = leaf
    return boxed


def _holds_mapping(leaf: Any) -> bool:
    """NumPy would read a mapping as the sequence of its keys, and miss its values."""
    if hasattr(leaf, "__array__") or isinstance(leaf, str | bytes | range | UserString):
        return False
    return hasattr(leaf, "keys") or (
        isinstance(leaf, Sequence) and any(map(_holds_mapping, leaf))
    )


def alignment(
    operands: Sequence[Operand],
) -> tuple[list[Level], list[list[int | None]], tuple[int, ...]]:
    """Lines operands up, with the axes of all maps first.

    Returns the maps, each operand's axis for each common axis, and the common shape.
    """
    sizes = {
        axis: size
        for x in operands
        for axis, size in zip(x.axes, x.value.shape, strict=True)
    }
    levels = sorted(axis for axis in sizes if isinstance(axis, Level))
    common: list[int | Level] = [*levels, *range(len(sizes) - len(levels))]
    layouts = [
        [x.axes.index(axis) if axis in x.axes else None for axis in common]
        for x in operands
    ]
    return levels, layouts, tuple(sizes[axis] for axis in common)


def judge(
    rule: Rule,
    rows: Mapping[int, Sequence[Operand]],
    replicas: Sequence[tuple[Any, Operand]] = (),
) -> Problems:
    """`replicas` holds the name and the `axis_index` of each enclosing mapped axis."""
    problems = {}
    for i, operands in rows.items():
        if problem := rule.refusal(*operands) or _problem(rule, operands, replicas):
            types = dict.fromkeys(operand.describe() for operand in operands)
            problems[i] = " vs ".join(types), problem
    return problems


def failure(demand: ValueCheck, problems: Problems, labels: Sequence[str]) -> Failure:
    summary = demand.summary(list(problems))
    if summary:
        rows = ((labels[i], *problem) for i, problem in problems.items())
        lines = [summary, *table(rows, len(problems))]
    else:
        lines = [text for _, text in problems.values()]
    if any(text.endswith(_UNSEEN) for _, text in problems.values()):
        lines.append(_GATHER)
    return Failure(*lines)


def _problem(
    rule: Rule, operands: Sequence[Operand], replicas: Sequence[tuple[Any, Operand]]
) -> str | None:
    arrays = [operand.value for operand in operands]
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in arrays):
        return "cannot be checked: it was deleted, perhaps by donation"
    levels, layouts, shape = alignment(operands)
    held = list(map(device_copies.read, arrays))
    lined_up = [
        mismatches.rearranged(parts, layout, shape)
        for parts, layout in zip(held, layouts, strict=True)
    ]
    if found := mismatches.find(rule, lined_up):
        position = dict(zip(levels, found.index, strict=False))
        return found.text(len(levels), _place(position, replicas))
    for array, parts in zip(arrays, held, strict=True):
        if missing := device_copies.unseen(array, parts):
            return f"cannot be checked: {missing} of {array.size} elements {_UNSEEN}"
    return None


def _place(position: dict[Level, int], replicas: Sequence[tuple[Any, Operand]]) -> str:
    """Says in which replica, and in which example of a vmap, an element lies."""
    words = []
    named: set[int | Level] = set()
    for name, index in replicas:
        levels = [axis for axis in index.axes if isinstance(axis, Level)]
        number = index.value[tuple(position.get(level, 0) for level in levels)]
        chosen = isinstance(name, str) and not name.startswith("_")  # Not made up.
        axis = f" of axis {name!r}" if chosen else ""
        words.append(f"replica {number}{axis}")
        named.update(levels)
    for level, number in position.items():
        if level not in named:
            words.append(f"{'replica' if level.replicas else 'vmap index'} {number}")
    return ", ".join(words)
