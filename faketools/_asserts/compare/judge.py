"""Judges leaves whose values are known, under any maps, and words what is wrong."""

from collections import UserString
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from faketools._asserts.common.assertion import Failure, Misuse
from faketools._asserts.compare import device_copies, mismatches
from faketools._asserts.compare.device_copies import Array
from faketools._asserts.compare.rules import Finite, Rule
from faketools._jax.tracers import Axes, Level, peel
from faketools._jax.unknowns import Aspect, why_unknown
from faketools._util.text import array_name, counted, describe, replica_name, table

_UNCHECKED = "cannot be checked: "
_UNSEEN = "are on other hosts"
_GATHER = (
    "This process cannot see the whole value. Gather it first, with "
    "jax.experimental.multihost_utils.process_allgather(x, tiled=True), or assert on "
    "the data of its addressable_shards."
)


class ValueCheck(NamedTuple):
    """One call of a value assertion. `summary` gets the numbers of the bad rows."""

    name: str
    options: Mapping[str, object]
    rule: Rule
    summary: Callable[[list[int]], str]


class Operand(NamedTuple):
    """A leaf: `value` holds all examples of any vmap, while `shape` is that of one.

    `traced_sharding` is what the leaf's type said, if `value` came from a program.
    """

    value: Array
    axes: Axes
    dtype: np.dtype
    shape: tuple[int, ...]
    traced_sharding: object = None

    @classmethod
    def of(cls, array: Array) -> Self:
        value, axes = peel(array)
        return cls(as_array(value), axes, array.dtype, array.shape)

    def boxed(self) -> object:
        """Returns the leaf if it is no array or number, and otherwise None."""
        is_boxed = isinstance(self.value, np.ndarray) and self.dtype == np.dtype(object)
        return self.value[()] if is_boxed and not self.shape else None

    def describe(self) -> str:
        if (leaf := self.boxed()) is not None:
            return describe(leaf)
        return array_name(self.dtype, self.shape)


Replicas = Sequence[tuple[object, Operand]]
"""The name and the `axis_index` of each enclosing mapped axis."""

Problems = dict[int, tuple[str, str]]
"""For each bad row, its type and what is wrong."""


def as_array(leaf: object) -> Array:
    """Returns a JAX or NumPy array; any other object becomes its only element."""
    if isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, jax.Ref):
        return as_array(leaf[...])
    if convert := getattr(type(leaf), "__jax_array__", None):
        return as_array(convert(leaf))
    # Converting what a fake has made up would lose the sign of that.
    is_made_up = why_unknown(leaf, Aspect.VALUES)
    if is_made_up and isinstance(leaf, np.ndarray):
        return leaf
    if not (is_made_up or isinstance(leaf, str | bytes | type) or _holds_mapping(leaf)):
        try:
            return np.asarray(leaf)
        except ValueError:  # A ragged sequence.
            pass
    boxed = np.empty((), object)
    boxed[()] = leaf
    return boxed


def _holds_mapping(leaf: object) -> bool:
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
    rule: Rule, rows: Mapping[int, Sequence[Operand]], replicas: Replicas = ()
) -> Problems:
    """Returns what is wrong with each row of operands that breaks `rule`."""
    problems = {}
    for i, operands in rows.items():
        if problem := refusal(rule, operands) or _problem(rule, operands, replicas):
            types = dict.fromkeys(operand.describe() for operand in operands)
            problems[i] = " vs ".join(types), problem
    return problems


def refusal(rule: Rule, operands: Sequence[Operand]) -> str | None:
    """Says why a row fails whatever its values are, if it does."""
    for operand in operands:
        if reason := _why_unreadable(rule, operand):
            return _UNCHECKED + reason
    return rule.refusal(*operands)


def failure(check: ValueCheck, problems: Problems, labels: Sequence[str]) -> Failure:
    """Words the problems. Leaves that could not be read are not called wrong."""
    unread = [i for i, (_, text) in problems.items() if text.startswith(_UNCHECKED)]
    wrong = sorted(problems.keys() - set(unread))
    lines = [text for _, text in problems.values()]
    if summary := check.summary(wrong):
        if unread:
            count = f"{counted(len(unread), 'leaf', 'leaves')} cannot be checked"
            summary = f"{summary}, and {count}" if wrong else count
        rows = ((labels[i], *problems[i]) for i in (*wrong, *unread))
        lines = [summary, *table(rows, len(problems))]
    if any(text.endswith(_UNSEEN) for _, text in problems.values()):
        lines.append(_GATHER)
    return Failure(*lines) if wrong else Misuse(*lines)


def _why_unreadable(rule: Rule, operand: Operand) -> str | None:
    value, leaf = operand.value, operand.boxed()
    if isinstance(value, jax.core.Tracer):
        return None
    if isinstance(value, jax.Array):
        if value.is_deleted():
            return "it was deleted, perhaps by donation"
        return why_unknown(value, Aspect.VALUES)
    if reason := why_unknown(value if leaf is None else leaf, Aspect.VALUES):
        return reason
    if isinstance(getattr(leaf, "shape", None), tuple) and hasattr(leaf, "dtype"):
        return (
            f"a {type(leaf).__name__} has no values. For shapes and dtypes, use "
            "assert_trees_all_equal_shapes_and_dtypes"
        )
    if isinstance(rule, Finite) and leaf is not None and rule.is_opaque(leaf):
        return "it is not an array or a number. If it holds arrays, make it a pytree"
    return None


def _problem(rule: Rule, operands: Sequence[Operand], replicas: Replicas) -> str | None:
    arrays = [operand.value for operand in operands]
    levels, layouts, shape = alignment(operands)
    held = list(map(device_copies.read, arrays))
    lined_up = [
        mismatches.rearranged(parts, layout, shape)
        for parts, layout in zip(held, layouts, strict=True)
    ]
    if found := mismatches.find(rule, lined_up):
        position = dict(zip(levels, found.index, strict=False))
        text = found.text(len(levels), _place(position, replicas))
        axes = [*levels, *range(len(shape) - len(levels))]
        index: dict[object, int] = dict(zip(axes, found.index, strict=True))
        places = map(_shard_place, operands, found.holders, [index] * len(operands))
        shards = " vs ".join(dict.fromkeys(filter(None, places)))
        return f"shard {shards}  {text}" if shards else text
    for array, parts in zip(arrays, held, strict=True):
        if missing := device_copies.unseen(array, parts):
            return f"{_UNCHECKED}{missing} of {array.size} elements {_UNSEEN}"
    return None


def _shard_place(
    operand: Operand, holders: Sequence[jax.Device], index: Mapping[object, int]
) -> str:
    """Says where on its mesh an operand keeps the element at `index`, by axis."""
    value = operand.value
    if holders:
        return device_copies.mesh_place(value, holders)
    if isinstance(value, jax.Array) and not why_unknown(value, Aspect.SHARDING):
        own = [index[axis] for axis in operand.axes]
        return device_copies.shard_place(value.sharding, value.shape, own)
    own = [index[axis] for axis in range(len(operand.shape))]
    return device_copies.shard_place(operand.traced_sharding, operand.shape, own)


def _place(position: dict[Level, int], replicas: Replicas) -> str:
    """Says in which replica, and in which example of a vmap, an element lies."""
    words = []
    named: set[int | Level] = set()
    for name, index in replicas:
        levels = [axis for axis in index.axes if isinstance(axis, Level)]
        number = index.value[tuple(position.get(level, 0) for level in levels)]
        words.append(replica_name(int(number), name))
        named.update(levels)
    for level, number in position.items():
        if level not in named:
            words.append(f"{'replica' if level.replicas else 'vmap index'} {number}")
    return ", ".join(words)
