"""Moves arrays between a mesh and the place where lockstep's replicas compute.

That place is one device, where values are uncommitted: `jax.device_put` would commit
them, and the backward pass of a `grad` could then not combine them with anything on the
mesh. If a map leaves Auto axes to the compiler, a value that is split over those stays
split, and JAX's own propagation then decides how the results are split.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from faketools._jax import meshes, tracing
from faketools._jax.arrays import uncommitted_copy
from faketools._jax.extend import core
from faketools._replicas.core import value as values


class AutoAxes(NamedTuple):
    """The Auto axes that a map leaves to the compiler. A pmap has none."""

    mesh: Mesh | None = None
    names: frozenset[Hashable] = frozenset()

    @staticmethod
    def left_by(mesh: Mesh, manual: Collection[Hashable]) -> "AutoAxes":
        names = (a for a in mesh.auto_axes if a not in manual and mesh.shape[a] > 1)
        return AutoAxes(mesh, frozenset(names))

    def part_of(self, sharding: object, shape: Sequence[int]) -> NamedSharding | None:
        """Returns how `sharding` splits a value over these axes, if it does."""
        if not (self.mesh and self.names and isinstance(sharding, NamedSharding)):
            return None
        parts = []
        dimensions = axes_by_dimension(sharding.spec, len(shape))
        for size, axes in zip(shape, dimensions, strict=True):
            own = tuple(axis for axis in axes if axis in self.names)
            divides = size % math.prod(self.mesh.shape[axis] for axis in own) == 0
            parts.append(own if own and divides else None)
        return NamedSharding(self.mesh, jax.P(*parts)) if any(parts) else None


NO_AUTO_AXES = AutoAxes()


def axes_by_dimension(spec: PartitionSpec, ndim: int) -> list[tuple[Hashable, ...]]:
    parts = [*spec.partitions, *[None] * (ndim - len(spec.partitions))]
    unnamed = (None, PartitionSpec.UNCONSTRAINED)
    return [
        part if isinstance(part, tuple) else () if part in unnamed else (part,)
        for part in parts
    ]


def known_sharding(value: object) -> jax.sharding.Sharding | None:
    value = tracing.without_derivatives(value)
    return (
        None if isinstance(value, jax.core.Tracer) else getattr(value, "sharding", None)
    )


def for_replicas(value: jax.Array, auto_axes: AutoAxes = NO_AUTO_AXES) -> jax.Array:
    """Brings a value from outside the map to the replicas. Derivatives follow."""
    typed = meshes.sharding_in_type(jax.typeof(value))
    if typed is None or value.dtype == jax.float0:  # There is no data to move.
        return value
    if not isinstance(value, jax.core.Tracer):
        # A backward pass makes arrays that are uncommitted, but typed with a mesh.
        if not (value.committed or not typed.mesh.empty):
            return value
        return _place(value, target=auto_axes.part_of(value.sharding, value.shape))
    if typed.mesh.empty:
        return value
    source = known_sharding(value)
    if isinstance(source, NamedSharding) and source.mesh.abstract_mesh == typed.mesh:
        typed = source.update(spec=typed.spec)
    return moved(value, auto_axes.part_of(source, value.shape), typed)


def moved(
    value: jax.Array, target: NamedSharding | None, source: NamedSharding | None
) -> jax.Array:
    """Puts a value on `target`, and its gradient on `source`. None is one device."""
    result: jax.Array = _place_p.bind(value, target=target, source=source)
    return result


def stack(rows: Sequence[jax.Array]) -> jax.Array:
    stacked: jax.Array
    stacked = jnp.stack(rows) if any(map(_is_split, rows)) else values.stack(rows)
    return stacked


def unstack(stacked: jax.Array) -> Sequence[jax.Array]:
    return jnp.unstack(stacked) if _is_split(stacked) else values.unstack(stacked)


def _is_split(value: object) -> bool:
    return isinstance(getattr(value, "sharding", None), NamedSharding)


def _place(value: jax.Array, *, target: NamedSharding | None, **_: object) -> jax.Array:
    plain: jax.Array = uncommitted_copy(jnp.asarray(value))
    if target is None:
        return plain
    if not isinstance(target.mesh, Mesh):
        target = meshes.with_devices(target)
    placed: jax.Array = jax.device_put(plain, target)
    return placed


def _abstract_eval(
    aval: jax.core.ShapedArray, *, target: NamedSharding | None, **_: object
) -> object:
    plain = meshes.retyped(aval, aval.shape)
    return plain if target is None else meshes.placed(plain, target)


def _transpose(
    cotangent: jax.Array,
    _: object,
    *,
    target: NamedSharding | None,
    source: NamedSharding | None,
) -> list[jax.Array]:
    return [moved(cotangent, source, target)]


def _batch(
    args: Sequence[jax.Array], dims: Sequence[int], **shardings: NamedSharding | None
) -> tuple[jax.Array, int]:
    batched = {
        name: sharding and sharding.update(spec=jax.P(None, *sharding.spec.partitions))
        for name, sharding in shardings.items()
    }
    return moved(jnp.moveaxis(args[0], dims[0], 0), **batched), 0


_place_p = core.Primitive("lockstep_place")
_place_p.def_impl(_place)
_place_p.def_abstract_eval(_abstract_eval)
ad.deflinear2(_place_p, _transpose)
batching.primitive_batchers[_place_p] = _batch
mlir.register_lowering(_place_p, lambda context, value, **_: [value])
