"""Works out which devices a collective joins, and along which axes of a mesh.

XLA numbers devices by their flat position in the mesh. It prints groups of them as
lists, `{{0,1},{2,3}}`, as a reshaped range, `[2,2]<=[4]`, or as axes of a mesh of its
own, `mesh['axis_0'=2,'axis_1'=2] {'axis_1'}`, whose names need not be the user's.
"""

import math
import re
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from faketools._programs.hlo import QUOTED

Groups = list[list[int]]
MeshShape = Mapping[Hashable, int]

_RANGE = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_AXIS = rf"({QUOTED}|\w+)"
_MESH = re.compile(
    rf"mesh\[((?:{QUOTED}|[^\]'\"])*)\](?: device_ids=\(([^{{]*)\))? \{{(.*)\}}"
)


def replica_groups(text: str) -> Groups | None:
    """Reads the value of `replica_groups`. Returns None for an unknown format."""
    if reshaped := re.fullmatch(rf"\[\d+,(\d+)\]<=({_RANGE})", text):
        return _rows(_device_ids(reshaped[2]), int(reshaped[1]))
    if re.fullmatch(r"\{[\d,{} ]*\}", text):
        return [_numbers(ids) for ids in re.findall(r"\{([\d, ]+)\}", text)] or None
    mesh = _MESH.fullmatch(text)
    return _mesh_groups(*mesh.groups()) if mesh else None


def _mesh_groups(axes: str, order: str | None, used: str) -> Groups | None:
    sizes = {name: int(size) for name, size in re.findall(rf"{_AXIS}=(\d+)", axes)}
    count = math.prod(sizes.values())
    positions = np.arange(count)
    coordinates = np.unravel_index(positions, tuple(sizes.values()))
    # Devices are in one group if they are at one position once the axes are zeroed.
    first_in_group, size = positions, 1
    # `'x':(2)4` is the part of size 4 of 'x' that follows a part of size 2.
    for name, before, part in re.findall(rf"{_AXIS}(?::\((\d+)\)(\d+))?", used):
        if name not in sizes:
            return None
        axis, length = list(sizes).index(name), int(part or sizes[name])
        step = sizes[name] // (int(before or 1) * length)
        stride = step * math.prod(list(sizes.values())[axis + 1 :])
        first_in_group = first_in_group - coordinates[axis] // step % length * stride
        size *= length
    ids = _device_ids(order) if order else positions
    return _rows(ids[np.argsort(first_in_group, kind="stable")], size)


def _device_ids(text: str) -> NDArray[np.intp]:
    """Reads a list of ids, or a reshaped and transposed range: `[2,4]T(1,0)`."""
    if not (found := re.fullmatch(_RANGE, text)):
        return np.array(_numbers(text))
    shape = _numbers(found[1])
    ids = np.arange(math.prod(shape)).reshape(shape)
    return (ids.transpose(_numbers(found[2])) if found[2] else ids).ravel()


def _rows(ids: NDArray[np.intp], size: int) -> Groups:
    rows: Groups = ids.reshape(-1, size).tolist()
    return rows


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def linked_groups(pairs: str) -> Groups | None:
    """Returns the sets of devices that `source_target_pairs` link to each other."""
    linked: dict[int, list[int]] = {}
    for pair in re.findall(r"\{(\d+), ?(\d+)\}", pairs):
        small, large = sorted(
            (linked.setdefault(d, [d]) for d in map(int, pair)), key=len
        )
        if small is not large:
            large += small
            linked.update(dict.fromkeys(small, large))
    return list({id(group): group for group in linked.values()}.values()) or None


def axes_crossed(
    groups: Groups, meshes: Sequence[MeshShape]
) -> tuple[Hashable, ...] | None:
    """Returns the axes along which the devices of some group differ.

    A program may arrange its devices in several meshes. The axes of all are given,
    since the data crosses each of them.
    """
    devices = np.concatenate(groups)
    firsts = np.repeat([group[0] for group in groups], list(map(len, groups)))
    crossed: dict[Hashable, None] = {}
    for mesh in meshes:
        own, first = (np.unravel_index(d, (*mesh.values(),)) for d in (devices, firsts))
        for name, a, b in zip(mesh, own, first, strict=True):
            if (a != b).any():
                crossed[name] = None
    return tuple(crossed) if meshes else None
