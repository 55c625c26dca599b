"""Tells which collectives stay inside a slice, and the least that they must move."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from faketools._hardware.description import Hardware
from faketools._programs.communication import Collective
from faketools._programs.hlo import Array

Axes = tuple[Hashable, ...] | None
Numbers = npt.NDArray[np.intp]

# How much these move is decided by the data, or is counted at the other end.
_UNCOUNTED = "ragged_all_to_all", "send"


@dataclasses.dataclass(frozen=True)
class Traffic:
    """The results of one call's collectives over some mesh axes, on one device.

    Attributes:
        axes: The axes, or None if the program's mesh is not known.
        inside_bytes: Those of collectives whose devices are all in one slice.
        across_bytes: Those of collectives that join devices of several slices.
        open_ended: Whether a while loop, which counts as one turn, may repeat some.
    """

    axes: Axes
    inside_bytes: int
    across_bytes: int
    open_ended: bool


class Exchange(NamedTuple):
    """A collective, and the least that one call of the program moves for it.

    Attributes:
        inside: The bytes that all chips together get from their own slices.
        across: The bytes that they get from other slices.
    """

    collective: Collective
    crosses: bool
    inside: float
    across: float


def exchanges(
    found: Sequence[Collective], hardware: Hardware, devices: Numbers, most_bits: int
) -> list[Exchange]:
    """Sorts out the collectives that involve several devices.

    Args:
        found: A program's collectives.
        hardware: The pod.
        devices: The pod's number for each of the program's devices.
        most_bits: The width to which elements may get rounded before they are sent.
    """
    chips = devices // hardware.chip.devices
    slices = devices // (hardware.count // hardware.slices)
    spreads: dict[int, tuple[_Spread, _Spread]] = {}
    result = []
    for each in found:
        if each.axes == ():
            continue
        if each._groups is None:
            raise NotImplementedError(f"the devices of a {each.kind} are not known")
        if (key := id(each._groups)) not in spreads:
            spreads[key] = _spread(each._groups, chips), _spread(each._groups, slices)
        to_chips, to_slices = (_least_bytes(each, s, most_bits) for s in spreads[key])
        crosses = spreads[key][1].others > 0
        result.append(Exchange(each, crosses, to_chips - to_slices, to_slices))
    return result


class _Spread(NamedTuple):
    """How groups of devices lie in units, which are chips or slices.

    Attributes:
        others: The units of each group but one, summed over the groups.
        strangers: The share of its group that lies in other units, summed over devices.
    """

    others: int
    strangers: float


def _spread(groups: Sequence[Sequence[int]], unit_of: Numbers) -> _Spread:
    sizes = np.array(list(map(len, groups)))
    group_of = np.repeat(np.arange(len(groups)), sizes)
    width = unit_of.max() + 1
    keys = group_of * width + unit_of[np.concatenate(groups)]
    parts, together = np.unique(keys, return_counts=True)
    strangers = together * (1 - together / sizes[parts // width])
    return _Spread(len(parts) - len(groups), float(strangers.sum()))


def _least_bytes(collective: Collective, spread: _Spread, most_bits: int) -> float:
    """Returns what must pass between units, by any algorithm and whatever the data.

    Each unit needs the others' part once. A sum takes no more, if switches can add.
    """
    if collective.kind in _UNCOUNTED or collective._in_branch:
        return 0
    arrays = map(Array, collective.dtypes, collective.shapes)
    size = sum(each.bytes * min(1, most_bits / each.bits) for each in arrays)
    size *= collective.runs or 0
    if collective.kind == "all_to_all":
        return size * spread.strangers
    if collective.kind == "reduce_scatter":
        size *= collective.group_size or 1
    return size * spread.others


def by_axes(found: Sequence[Exchange]) -> tuple[Traffic, ...]:
    """Returns the totals, first those with the most across slices."""
    sizes = collections.defaultdict[Axes, list[int]](lambda: [0, 0])
    for each, crosses, _, _ in found:
        runs = 1 if each.runs is None else each.runs
        sizes[each.axes][crosses] += each.bytes * runs
    open_ended = {each.axes for each, *_ in found if each.runs is None}
    ordered = sorted(sizes.items(), key=lambda pair: pair[1][::-1], reverse=True)
    return tuple(
        Traffic(axes, inside, across, axes in open_ended)
        for axes, (inside, across) in ordered
    )
