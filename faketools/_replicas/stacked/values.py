"""A value of many replicas, stored once for each coordinate that it varies over."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh

from faketools._replicas.core.grid import Groups
from faketools._replicas.core.groups import by_group, by_replica, for_each_member

Function = Callable[..., Sequence[jax.Array]]


class Axis(NamedTuple):
    """A mesh axis, as a leading dimension of an array."""

    position: int
    name: Hashable
    size: int
    # If given, the dimension has an entry for each group, not for each replica.
    groups: Groups | None = None

    @property
    def whole(self) -> "Axis":
        return self if self.groups is None else self._replace(groups=None)

    @property
    def length(self) -> int:
        return self.size if self.groups is None else len(self.groups)


def axes_of(mesh: AbstractMesh | Mesh, names: Iterable[Hashable]) -> tuple[Axis, ...]:
    """Returns the named axes but those of size 1, over which nothing can vary."""
    return tuple(
        Axis(mesh.axis_names.index(name), name, size)
        for name in names
        if (size := mesh.shape[name]) > 1
    )


def in_order(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Returns the distinct axes in the order of the mesh."""
    return tuple(sorted(set(axes), key=lambda a: (a.position, str(a.name), a.size)))


class Stacked(NamedTuple):
    """An array with one leading dimension for each of `axes`, in the mesh's order.

    Replicas that differ only along other axes share one entry.
    """

    array: jax.Array
    axes: tuple[Axis, ...] = ()

    @staticmethod
    def of(array: jax.Array, axes: Sequence[Axis]) -> "Stacked":
        """Takes leading dimensions in any order."""
        ordered = in_order(axes)
        return Stacked(Stacked(array, tuple(axes)).over(ordered), ordered)

    @staticmethod
    def of_rows(rows: jax.Array, axes: Sequence[Axis]) -> "Stacked":
        """Takes one leading dimension that counts through `axes` in row-major order."""
        return Stacked.of(_unflattened(rows, axes), axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that one replica sees."""
        return tuple(jax.typeof(self.array).shape[len(self.axes) :])

    def over(self, axes: Sequence[Axis]) -> jax.Array:
        """Returns an array whose leading dimensions are exactly `axes`.

        Along an axis that is left out, it has the value of the first replica.
        """
        if tuple(axes) == self.axes:
            return self.array
        array, places = self.array, list[int]()
        for axis in self.axes:
            dim = len(places)
            if axis in axes:
                places.append(axes.index(axis))
            elif axis.groups and axis.whole in axes:
                spread = for_each_member(jnp.moveaxis(array, dim, 0), axis.groups)
                array = jnp.moveaxis(spread, 0, dim)
                places.append(axes.index(axis.whole))
            else:
                first = [0 in group for group in axis.groups or [[0]]].index(True)
                array = lax.index_in_dim(array, first, dim, keepdims=False)
        if places != sorted(places):
            order = sorted(range(len(places)), key=places.__getitem__)
            array = lax.transpose(array, [*order, *range(len(order), array.ndim)])
        if len(places) == len(axes):
            return array
        shape = (*(axis.length for axis in axes), *self.shape)
        kept = (*sorted(places), *range(len(axes), len(shape)))
        return lax.broadcast_in_dim(array, shape, kept)

    def rows(self, axes: Sequence[Axis]) -> jax.Array:
        """The inverse of `of_rows`."""
        return _flattened(self.over(axes), axes)

    def first(self) -> jax.Array:
        """Returns the value of the first replica."""
        return self.over(())

    def widened(self, axes: Iterable[Axis]) -> "Stacked":
        """Returns the same value, stored for each replica along `axes` too."""
        wanted = set(axes)
        own = (axis for axis in self.axes if axis.whole not in wanted)
        ordered = in_order([*wanted, *own])
        return Stacked(self.over(ordered), ordered)

    def without(self, axes: Iterable[Axis]) -> "Stacked":
        """Keeps only the first replica along `axes`."""
        dropped = set(axes)
        kept = tuple(axis for axis in self.axes if axis.whole not in dropped)
        return Stacked(self.over(kept), kept)


def _flattened(array: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    count = math.prod(axis.length for axis in axes)
    return lax.reshape(array, (count, *jnp.shape(array)[len(axes) :]))


def _unflattened(rows: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    return lax.reshape(rows, (*(axis.length for axis in axes), *rows.shape[1:]))


def whole_axes(values: Iterable[Stacked]) -> tuple[Axis, ...]:
    """Returns the axes over which any of `values` varies."""
    return in_order(axis.whole for value in values for axis in value.axes)


def mapped(function: Function, values: Sequence[Stacked]) -> list[Stacked]:
    """Applies a function of one replica's values, once for each distinct set."""
    function, axes = _vectorised(function, values, whole_axes(values))
    return [Stacked(x, axes) for x in function(*(value.array for value in values))]


def mapped_rows(
    function: Callable[..., jax.Array],
    values: Sequence[Stacked],
    along: Sequence[Axis],
    result_axes: Sequence[Axis],
) -> Stacked:
    """Applies a function that sees a row for each replica along some axes.

    Its result has a row for each entry of `result_axes`, so just one if it is empty.
    """
    own = in_order(along)

    def on_rows(*arrays: jax.Array) -> list[jax.Array]:
        result = function(*(Stacked(array, own).rows(along) for array in arrays))
        return [_unflattened(result, result_axes)]

    values = [value.widened(along) for value in values]
    others = [axis for axis in whole_axes(values) if axis not in own]
    vectorised, axes = _vectorised(on_rows, values, others)
    (result,) = vectorised(*(value.array for value in values))
    return Stacked.of(result, (*axes, *result_axes))


def _vectorised(
    function: Function, values: Sequence[Stacked], axes: Sequence[Axis]
) -> tuple[Function, tuple[Axis, ...]]:
    """Wraps `function` in a vmap for each axis. Also returns how results are stored."""
    result_axes: list[Axis] = []
    for axis in reversed(axes):
        stored: list[Axis | None] = []
        dims: list[int | None] = []
        for value in values:
            # The vmaps for earlier axes have taken their dimensions away.
            left = [a for a in value.axes if a.whole == axis or a.whole not in axes]
            dim = next((i for i, a in enumerate(left) if a.whole == axis), None)
            dims.append(dim)
            stored.append(None if dim is None else left[dim])
        forms = {form for form in stored if form}
        if len(forms) == 1:
            function = jax.vmap(function, tuple(dims))
            result_axes.append(forms.pop())
        else:
            function = _vmap_by_group(function, stored, dims)
            result_axes.append(axis)
    return function, tuple(reversed(result_axes))


def _vmap_by_group(
    function: Function, stored: Sequence[Axis | None], dims: Sequence[int | None]
) -> Function:
    """A vmap over one axis, for operands of which some are stored once per group."""

    def vectorised(*arrays: jax.Array) -> list[jax.Array]:
        operands = list(zip(arrays, stored, dims, strict=True))
        # The largest of them stays as it is, and the others adapt to its groups.
        _, groups = max((x.size, a.groups) for x, a, _ in operands if a and a.groups)
        arranged = []
        for array, axis, dim in operands:
            if axis and dim is not None:
                array = jnp.moveaxis(array, dim, 0)
                if axis.groups != groups:
                    rows = for_each_member(array, axis.groups) if axis.groups else array
                    array = by_group(rows, groups)
            arranged.append(array)
        per_member = tuple(0 if a and a.groups != groups else None for a in stored)
        per_group = tuple(0 if a else None for a in stored)
        results = jax.vmap(jax.vmap(function, per_member), per_group)(*arranged)
        return [by_replica(result, groups) for result in results]

    return vectorised
