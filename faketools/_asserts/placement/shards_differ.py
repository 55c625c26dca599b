"""Checks that shards which should hold different noise or data do."""

import collections
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Unpack

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Misuse, Options, assertion
from faketools._asserts.compare import device_copies
from faketools._asserts.compare.device_copies import Array
from faketools._asserts.compare.rules import widened
from faketools._asserts.placement.digests import array_digest
from faketools._asserts.placement.host_exchange import exchange
from faketools._asserts.placement.readable import why_unreadable
from faketools._asserts.placement.sharding_text import (
    Axes,
    axis_names,
    devices_of,
    mesh_text,
    sharding_text,
    split_axes,
)
from faketools._jax.tracing import without_derivatives
from faketools._jax.unknowns import Aspect
from faketools._util.arguments import is_integer
from faketools._util.text import brief, counted, listing, numbered

# The id of a device or the number of a slice, a part of that slice, and a digest.
_Piece = tuple[int, str, str]

_ADVICE = (
    "For noise, give each shard its own key, as jax.random.fold_in(key, "
    "jax.lax.axis_index(axis)) does. For data, have each host load its own part."
)


@assertion
def assert_shards_differ(
    tree: object, axis: str | Sequence[str] | int, **options: Unpack[Options]
) -> None:
    """Checks that no two shards of a leaf are equal, as a repeated dropout mask is.

    Shards are compared exactly, so small ones can be equal by chance. If a leaf spans
    hosts, every host must call this, and they exchange digests of their shards.

    Args:
        tree: Finished arrays, keys included.
        axis: The name of a mesh axis, or several names, to compare what the devices
            along it hold, at each position on the other axes. Or a number, to compare
            the slices along that dimension, as for the results of `pmap`.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If some shards are equal. It names the leaves and the shards.
        MisuseError: If a leaf lacks the axis, has only one shard on it, or cannot
            be read.

    Example:
        >>> faketools.assert_shards_differ(np.array([[1, 2], [3, 4], [1, 2]]), 0)
        Traceback (most recent call last):
        AssertionError: assert_shards_differ: 1 of 1 leaves have equal shards on axis 0
          i64[3,2]  shards 0, 2 are equal
        ...
    """
    along = _checked_axis(axis)
    arrays = _checked_arrays(tree, along)
    pieces = {
        i: _slice_pieces(x, along) if isinstance(along, int) else _device_pieces(x)
        for i, x in arrays.items()
    }
    spanning = [
        i for i, x in arrays.items() if not getattr(x, "is_fully_addressable", True)
    ]
    if spanning:
        everyone = exchange([pieces[i] for i in spanning])
        if any(len(each) != len(spanning) for each in everyone):
            raise Misuse("the hosts passed different trees.")
        for i, *held in zip(spanning, *everyone, strict=True):
            pieces[i] = [piece for each in held for piece in each]

    device_rows = functools.cache(_device_rows)
    problems = {}
    for i, array in arrays.items():
        if isinstance(along, int):
            problem = _equal_slices(pieces[i])
        else:
            sharding = _named_sharding(array)
            assert sharding and isinstance(sharding.mesh, Mesh)
            rows = device_rows(sharding.mesh, along)
            problem = _equal_devices(pieces[i], rows, sharding, along)
        if problem:
            problems[i] = problem
    if problems:
        name = f"axis {along}" if isinstance(along, int) else axis_names(along)
        raise leaves.failure(tree, problems, f"have equal shards on {name}", _ADVICE)


def _checked_axis(axis: object) -> Axes | int:
    if is_integer(axis):
        return int(axis)
    names = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if names and all(isinstance(n, str) and names.count(n) == 1 for n in names):
        return names
    raise Misuse(
        "axis must be the name of a mesh axis, distinct names, or the number of a "
        f"dimension, got {brief(axis)}."
    )


def _checked_arrays(tree: object, along: Axes | int) -> dict[int, Array]:
    """Returns the leaves that have elements, by position."""
    flat = [without_derivatives(leaf) for leaf in leaves.measured(tree)]
    leaves.refuse_unknown(tree, Aspect.VALUES, Aspect.COPIES)
    if not isinstance(along, int):
        leaves.refuse_unknown(tree, Aspect.SHARDING)
    if problems := leaves.problems_in(
        flat, lambda x: why_unreadable(x) or _why_no_shards(x, along)
    ):
        raise leaves.misuse(tree, problems, "cannot be checked")
    arrays = {i: leaf for i, leaf in enumerate(flat) if leaf is not None and leaf.size}
    if not arrays:
        raise Misuse("the tree has no elements, so nothing would be checked.")
    return arrays


def _named_sharding(leaf: object) -> NamedSharding | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _why_no_shards(leaf: object, along: Axes | int) -> str | None:
    if isinstance(along, int):
        shape = leaves.shape_of(leaf) or ()
        if not -len(shape) <= along < len(shape):
            return f"has no axis {along}"
        return f"has only one slice on axis {along}" if shape[along] == 1 else None
    if (sharding := _named_sharding(leaf)) is None:
        return "is not on a mesh; for stacked replicas, pass the number of their axis"
    if sharding.spec.unreduced:
        return "is unreduced, so its devices hold the terms of a sum: reshard it first"
    mesh = sharding.mesh
    if missing := [name for name in along if name not in mesh.shape]:
        return f"{mesh_text(mesh)} has no {axis_names(missing)}"
    if math.prod(mesh.shape[name] for name in along) == 1:
        return f"{mesh_text(mesh)} has only one device on {axis_names(along)}"
    return None


def _slice_pieces(array: Array, axis: int) -> list[_Piece]:
    """Returns the digests of what this host holds of each slice."""
    pieces: list[_Piece] = []
    for region, copies in device_copies.read(array).items():
        rest = list(region)
        start, _ = rest.pop(axis)
        for copy in copies:
            slices = np.moveaxis(_with_one_zero(copy.value), axis, 0)
            pieces += [
                (start + i, str(rest), array_digest(slices[i, ...]))
                for i in range(len(slices))
            ]
    return pieces


def _device_pieces(array: Array) -> list[_Piece]:
    """Returns the digest of what each of this host's devices holds."""
    assert isinstance(array, jax.Array)
    pieces: list[_Piece] = []
    for copies in device_copies.read(array).values():
        for copy in copies:
            values = _with_one_zero(copy.value)
            if copy.devices:
                digest = array_digest(values)
                pieces += [(device.id, "", digest) for device in copy.devices]
                continue
            # One buffer stands for all shards.
            digests: dict[str, str] = {}
            cuts = array.sharding.devices_indices_map(array.shape)
            for device in devices_of(array.sharding):
                cut = cuts[device]
                if (name := str(cut)) not in digests:
                    digests[name] = array_digest(np.asarray(values[cut]))
                pieces.append((device.id, "", digests[name]))
    return pieces


def _with_one_zero(values: np.ndarray) -> np.ndarray:
    """Gives 0.0 and -0.0 the same bytes, and likewise all NaNs."""
    values = widened(values)
    if values.dtype.kind not in "fc":
        return values
    return np.where(np.isnan(values), np.nan, np.where(values == 0, 0, values))


def _equal_slices(pieces: Iterable[_Piece]) -> str | None:
    slices = collections.defaultdict[int, dict[str, str]](dict)
    for number, part, digest in pieces:
        if slices[number].setdefault(part, digest) != digest:
            return f"cannot be checked: the devices' copies of shard {number} differ"
    return _equal_sets([frozenset(slices[i].items()) for i in range(len(slices))])


def _device_rows(mesh: Mesh, along: Axes) -> list[list[int]]:
    """Returns the ids of the devices along the axes, for each place on the others."""
    chosen = [mesh.axis_names.index(name) for name in along]
    ids = np.moveaxis(mesh.device_ids, chosen, range(-len(chosen), 0))
    rows: list[list[int]]
    rows = ids.reshape(-1, math.prod(mesh.shape[name] for name in along)).tolist()
    return rows


def _equal_devices(
    pieces: Iterable[_Piece],
    rows: list[list[int]],
    sharding: NamedSharding,
    along: Axes,
) -> str | None:
    digests = {device: digest for device, _, digest in pieces}
    found = [_equal_sets([digests[device] for device in row]) for row in rows]
    bad = [i for i, text in enumerate(found) if text]
    if not bad:
        return None
    text = str(found[bad[0]])
    if len(set(found)) > 1:
        others = {k: size for k, size in sharding.mesh.shape.items() if k not in along}
        place = np.unravel_index(bad[0], list(others.values()))
        text += f" at {', '.join(map('{}={}'.format, others, place))}"
        if len(bad) > 1:
            text += f", and some at {counted(len(bad) - 1, 'more position')}"
    split = split_axes(sharding)
    if whole := [k for k in along if k not in split and sharding.mesh.shape[k] > 1]:
        text += f": {sharding_text(sharding)} is whole on {axis_names(whole)}"
    return text


def _equal_sets(shards: Sequence[Hashable]) -> str | None:
    """Names the shards that are equal to another, if any are."""
    holders = collections.defaultdict(list)
    for number, shard in enumerate(shards):
        holders[shard].append(number)
    if len(holders) == len(shards):
        return None
    first, *more = [each for each in holders.values() if len(each) > 1]
    text = f"{numbered('shard', first)} are equal"
    text += "".join(f"; so are {listing(each)}" for each in more[:2])
    return text + (f"; and {counted(len(more) - 2, 'more set')}" if more[2:] else "")
