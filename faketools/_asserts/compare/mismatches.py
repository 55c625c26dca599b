"""Applies a rule to whole arrays: to every copy, in blocks, with little memory.

    mismatch = find(Close(rtol=1e-6), [read(a), read(b)])
    if mismatch: print(mismatch.text())

`read` is in `device_copies.py`. `enforce.py` does this for all leaves of a tree.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from faketools._asserts.compare.device_copies import (
    BLOCK,
    Copy,
    Parts,
    Region,
    blocks,
    extent,
)
from faketools._asserts.compare.rules import Rule, Values
from faketools._util.text import device_names


@dataclasses.dataclass
class Mismatch:
    """How many of `size` elements break a rule, and the worst of them.

    `holders` has, for each operand whose copies disagree, the devices of the bad one.
    """

    count: int
    size: int
    index: tuple[int, ...]
    badness: float | None
    values: str
    holders: Sequence[Sequence[jax.Device]] = ()

    def text(self, skipped_axes: int = 0, place: str = "") -> str:
        """Words the mismatch; `place` stands for the first axes of the index."""
        text = self.values
        if index := list(self.index[skipped_axes:]):
            which = "first" if self.badness is None else "worst"
            text = f"{which} at {index}: {text}"
        if self.index:
            text = f"{self.count} of {self.size} elements{',' if index else ':'} {text}"
        copies = (f"copy on {device_names(each)}" for each in self.holders if each)
        notes = "; ".join(filter(None, (place, " vs ".join(copies))))
        return f"{text} ({notes})" if notes else text


def find(rule: Rule, operands: Sequence[Parts]) -> Mismatch | None:
    """Checks every combination of the operands' copies. They have one shape."""
    worst, count, size = None, 0, 0
    with np.errstate(all="ignore"):
        for region, versions in _overlaps(operands):
            size += math.prod(extent(region))
            here = None
            for copies in itertools.product(*versions):
                found = _search(rule, [copy.value for copy in copies], region)
                if found and _worse(found, here) is found:
                    here = found
                    here.holders = [
                        copy.devices if len(others) > 1 else []
                        for copy, others in zip(copies, versions, strict=True)
                    ]
            if here:
                count += here.count
                worst = _worse(here, worst)
    return worst and dataclasses.replace(worst, count=count, size=size)


def rearranged(
    parts: Parts, axes: Sequence[int | None], shape: tuple[int, ...]
) -> Parts:
    """Views `parts` with `shape`: each axis is one of theirs, or None to broadcast."""
    order = [axis for axis in axes if axis is not None]
    if len(order) == len(axes) and order == sorted(order):
        return parts
    new_axes = tuple(i for i, axis in enumerate(axes) if axis is None)
    result = {}
    for region, copies in parts.items():
        moved = tuple(
            (0, size) if axis is None else region[axis]
            for axis, size in zip(axes, shape, strict=True)
        )
        views = (np.expand_dims(c.value.transpose(order), new_axes) for c in copies)
        result[moved] = [
            Copy(np.broadcast_to(view, extent(moved)), copy.devices)
            for view, copy in zip(views, copies, strict=True)
        ]
    return result


def _overlaps(operands: Sequence[Parts]) -> Iterator[tuple[Region, list[list[Copy]]]]:
    """Yields each region that lies in one part of every operand, with its copies."""
    *others, last = operands
    if not others:
        yield from ((region, [copies]) for region, copies in last.items())
        return
    for region, versions in _overlaps(others):
        if region in last:
            yield region, [*versions, last[region]]
            continue
        for part, copies in last.items():
            shared = tuple(
                (max(a[0], b[0]), min(a[1], b[1]))
                for a, b in zip(region, part, strict=True)
            )
            if all(start < stop for start, stop in shared):
                cut = [_cut(version, region, shared) for version in versions]
                yield shared, [*cut, _cut(copies, part, shared)]


def _cut(copies: list[Copy], held: Region, wanted: Region) -> list[Copy]:
    cut = tuple(
        slice(start - origin, stop - origin)
        for (origin, _), (start, stop) in zip(held, wanted, strict=True)
    )
    return [Copy(copy.value[cut], copy.devices) for copy in copies]


def _search(rule: Rule, values: list[Values], region: Region) -> Mismatch | None:
    """Checks one copy of each operand's `region`. The caller fills in the size."""
    if not region:
        values = [value.reshape(1) for value in values]
    worst, count = None, 0
    for cut in blocks(values[0].shape) if values[0].size > BLOCK else [()]:
        block = [value[cut] for value in values]
        if rule.holds_everywhere(*block):
            continue
        bad = np.flatnonzero(~rule.holds(*block))
        count += len(bad)
        ranks, position, badness = rule.badness(*block), bad[0], None
        if ranks is not None:
            position = bad[ranks.ravel()[bad].argmax()]  # A NaN counts as the most.
            badness = float(ranks.flat[position])
        inside = np.unravel_index(position, block[0].shape)
        starts = itertools.chain((piece.start for piece in cut), itertools.repeat(0))
        index = tuple(
            int(origin + start + i)
            for (origin, _), start, i in zip(region, starts, inside, strict=False)
        )
        element = tuple(slice(i, i + 1) for i in inside)
        text = rule.text(*(value[element] for value in block))
        worst = _worse(Mismatch(0, 0, index, badness, text), worst)
    return worst and dataclasses.replace(worst, count=count)


def _worse(new: Mismatch, old: Mismatch | None) -> Mismatch:
    if old is None:
        return new
    if new.badness is None or old.badness is None or math.isnan(old.badness):
        return old
    return old if new.badness <= old.badness else new
