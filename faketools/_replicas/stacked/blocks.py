"""Cuts whole arrays into the replicas' blocks and joins them, by reshaping.

Outside a `shard_map`, a value has an axis only where its devices hold different
things for the same elements: the parts of an unreduced value, or the copies of an
output that left a varying axis out of `out_specs` under `check_vma=False`.
"""

import math
from collections.abc import Collection, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from faketools._jax import jaxprs, meshes
from faketools._jax.releases import partitions
from faketools._jax.types import Equation
from faketools._replicas.core import collectives
from faketools._replicas.core.grid import Grid
from faketools._replicas.stacked.values import (
    Axis,
    Stacked,
    axes_of,
    in_order,
    mapped,
    mapped_rows,
)

# For each leading dimension of an array, the axes that split it, major first.
Split = Sequence[tuple[Axis, ...]]
# Whole values, with the blocks that they were joined from. A map that cuts one in the
# same way takes those blocks. Under `grad`, a gathered weight goes from the forward map
# to the backward one, and would otherwise be copied for each replica on the way.
Joined = dict[Hashable, tuple[Stacked, Stacked]]


def split_of(mesh: AbstractMesh | Mesh, spec: PartitionSpec) -> Split:
    """Returns the axes that `spec` names for each dimension."""
    entries = (e if isinstance(e, tuple) else (e,) for e in partitions(spec))
    return [axes_of(mesh, (n for n in e if n in mesh.axis_names)) for e in entries]


def split_in_type(aval: object) -> Split:
    """Returns the Explicit axes that split each dimension of a value of this type."""
    sharding = meshes.sharding_in_type(aval)
    return () if sharding is None else split_of(sharding.mesh, sharding.spec)


def named(split: Split) -> list[Axis]:
    """Returns all axes of a split, in order."""
    return [axis for axes in split for axis in axes]


def cut(value: Stacked, split: Split) -> Stacked:
    """Gives each replica its block, taken from its own copy where copies differ."""
    if not (new := named(split)):
        return value
    value = value.widened(a.whole for a in value.axes if a.whole in new)
    shape, axis_dims = [axis.length for axis in value.axes], list[int]()
    for dim, size in enumerate(value.shape):
        axes = split[dim] if dim < len(split) else ()
        axis_dims += range(len(shape), len(shape) + len(axes))
        shape += [*(a.size for a in axes), size // math.prod(a.size for a in axes)]
    labels = [*value.axes, *new]
    array = jnp.moveaxis(
        lax.reshape(value.array, shape), axis_dims, range(len(value.axes), len(labels))
    )
    for axis in value.axes:
        if axis in new:
            twins = [dim for dim, label in enumerate(labels) if label == axis]
            diagonal = lax.iota(np.int32, axis.size)
            array = jnp.moveaxis(array, twins, (0, 1))[diagonal, diagonal]
            labels = [axis, *(label for label in labels if label != axis)]
    return Stacked.of(array, labels)


def join(value: Stacked, split: Split) -> Stacked:
    """Puts the blocks together. Other axes of `value` remain."""
    if not (gone := named(split)):
        return value
    kept = tuple(axis for axis in value.axes if axis.whole not in gone)
    shape, order = [axis.length for axis in kept], list(range(len(kept)))
    for dim, size in enumerate(value.shape):
        axes = split[dim] if dim < len(split) else ()
        order += [len(kept) + gone.index(axis) for axis in axes]
        order.append(len(kept) + len(gone) + dim)
        shape.append(size * math.prod(axis.size for axis in axes))
    array = lax.transpose(value.over((*kept, *gone)), order)
    return Stacked(lax.reshape(array, shape), kept)


def only(split: Split, axes: Collection[Axis]) -> Split:
    """Returns `split` without the other axes."""
    return [tuple(axis for axis in each if axis in axes) for each in split]


def own_blocks(value: Stacked, sharding: jax.NamedSharding) -> Stacked:
    """Shards copies that differ: each device keeps the block of its own copy."""
    split = split_of(sharding.mesh, sharding.spec)
    split = only(split, [axis.whole for axis in value.axes])
    return join(cut(value, split), split)


def unreduced_axes(aval: object) -> tuple[Axis, ...]:
    """Returns the Explicit axes over which a value of this type is yet to be summed."""
    sharding = meshes.sharding_in_type(aval)
    if sharding is None or not sharding.spec.unreduced:
        return ()
    return in_order(axes_of(sharding.mesh, sharding.spec.unreduced))


def copy_axes(value: Stacked, aval: object, manual: Sequence[Axis] = ()) -> list[Axis]:
    """Returns the axes along which `value` varies, though its type says it does not."""
    outside = [axis.whole for axis in value.axes if axis.whole not in manual]
    return [axis for axis in outside if axis not in unreduced_axes(aval)]


def summed(value: Stacked, axes: Sequence[Axis]) -> Stacked:
    """Adds up the parts along `axes`."""
    if not axes:
        return value
    return mapped_rows(
        lambda rows: collectives.PSUM([rows], {"axes": ()})[None], [value], axes, ()
    )


def as_parts(total: Stacked, axes: Sequence[Axis], split: Split = ()) -> Stacked:
    """Returns parts that add up to `total`.

    Along an axis of `split` each device keeps its block, and along another the first
    device keeps everything. The rest is zero.
    """
    for axis in axes:
        owner = jnp.zeros(total.shape, np.int32)
        for dim, each in enumerate(split):
            if axis in each:
                count = math.prod(a.size for a in each[: each.index(axis) + 1])
                places = lax.broadcasted_iota(np.int32, total.shape, dim)
                owner = places // (total.shape[dim] // count) % axis.size
        (total,) = mapped(
            lambda x, me, owner: [lax.select(me == owner, x, lax.full_like(x, 0))],
            [total, coordinate(axis), Stacked(owner)],
        )
    return total


def coordinate(axis: Axis) -> Stacked:
    """Returns each replica's index along an axis."""
    return Stacked(lax.iota(np.int32, axis.size), (axis,))


class Boundary:
    """How values enter and leave the body of a `shard_map` equation."""

    def __init__(self, equation: Equation) -> None:
        params, mesh = equation.params, meshes.entered(equation)
        self.grid = Grid(mesh, params["check_vma"])
        self.body = jaxprs.closed(params["jaxpr"])
        self.in_splits = [split_of(mesh, spec) for spec in params["in_specs"]]
        self.out_splits = [split_of(mesh, spec) for spec in params["out_specs"]]
        checked = params["newly_manual_axes"] if params["check_vma"] else ()
        # For each output, the axes along which JAX's types prove its copies equal.
        self.equal_along = [
            set(axes_of(mesh, set(checked) - spec.unreduced)) - set(named(split))
            for spec, split in zip(params["out_specs"], self.out_splits, strict=True)
        ]

    def enter(self, args: Sequence[Stacked], joined: Joined) -> list[Stacked]:
        own, values = axes_of(self.grid.mesh, self.grid.mesh.axis_names), []
        for arg, split in zip(args, self.in_splits, strict=True):
            # Which device of this mesh holds which copy from another is not known.
            arg = arg.without(a.whole for a in arg.axes if a.whole not in own)
            before = joined.get(_key(arg, split))
            values.append(before[1] if before else cut(arg, split))
        return values

    def leave(self, results: Sequence[Stacked], joined: Joined) -> list[Stacked]:
        wholes = []
        for result, split, equal in zip(
            results, self.out_splits, self.equal_along, strict=True
        ):
            result = result.without(equal)
            wholes.append(whole := join(result, split))
            joined[_key(whole, split)] = whole, result
        return wholes


def _key(whole: Stacked, split: Split) -> Hashable:
    return id(whole.array), *((dim, axes) for dim, axes in enumerate(split) if axes)
