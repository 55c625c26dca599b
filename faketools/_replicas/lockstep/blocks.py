"""Splits the arguments of `shard_map` into the replicas' blocks, and joins results.

Splitting and joining are primitives, each the transpose of the other. So the gradient
of an argument comes back on the mesh, with the sharding that real JAX gives it.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching, mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from faketools._jax import meshes, tracing
from faketools._jax.arrays import assembled, resharded
from faketools._jax.extend import core
from faketools._jax.types import LoweringRuleContext, Primitive
from faketools._replicas.core.grid import Grid
from faketools._replicas.core.value import zeros
from faketools._replicas.lockstep import placement
from faketools._util.prng_keys import is_key

Position = Mapping[Hashable, int]


def _row_major(
    position: Position, axes: Sequence[Hashable], sizes: Mapping[Hashable, int]
) -> int:
    number = 0
    for axis in axes:
        # JAX also splits the residuals of an inner map over the outer map's axes.
        number = number * sizes[axis] + position.get(axis, 0)
    return number


@dataclasses.dataclass(frozen=True)
class BlockLayout:
    """How one whole value is divided among the replicas of a `shard_map`.

    Blocks are listed in row-major order of `axes`. Inside another map `mesh` is None:
    the whole is then the enclosing replica's plain array, and the sum if unreduced.
    """

    grid: Grid
    # The axes that this map makes manual.
    axes: tuple[Hashable, ...]
    mesh: Mesh | None
    spec: PartitionSpec
    whole: ShapedArray

    def split(self, whole: jax.Array) -> list[jax.Array]:
        if self._has_no_data:
            return [self._empty(self.block_shape)] * len(self.positions)
        return list(_split_p.bind(whole, layout=self))

    def join(self, blocks: Sequence[jax.Array]) -> jax.Array:
        if self._has_no_data:
            return self._empty(self.whole.shape)
        whole: jax.Array = _join_p.bind(*blocks, layout=self)
        return whole

    @property
    def _has_no_data(self) -> bool:
        """JAX holds the gradient of an integer as a NumPy array of no bytes."""
        return bool(self.whole.dtype == jax.float0)

    def _empty(self, shape: tuple[int, ...]) -> jax.Array:
        return cast(jax.Array, np.zeros(shape, self.whole.dtype))

    @functools.cached_property
    def positions(self) -> list[Position]:
        ranges = [range(self.grid.sizes[axis]) for axis in self.axes]
        return [
            dict(zip(self.axes, p, strict=True)) for p in itertools.product(*ranges)
        ]

    @functools.cached_property
    def splits(self) -> list[tuple[Hashable, ...]]:
        """For each dimension, the axes of the map that it is split over."""
        return placement.axes_by_dimension(self.spec, self.whole.ndim)

    @functools.cached_property
    def block_shape(self) -> tuple[int, ...]:
        pairs = zip(self.whole.shape, self.splits, strict=True)
        return tuple(size // self.grid.size_along(axes) for size, axes in pairs)

    @functools.cached_property
    def copied_along(self) -> set[Hashable]:
        """The axes along which `spec` says that the blocks are the same."""
        return set(self.axes).difference(*self.splits, self.spec.unreduced)

    def start(self, position: Position) -> tuple[int, ...]:
        """Returns where the block of a replica starts in the whole."""
        return tuple(
            size * _row_major(position, axes, self.grid.sizes)
            for size, axes in zip(self.block_shape, self.splits, strict=True)
        )

    def groups(self, along: Collection[Hashable]) -> list[list[int]]:
        """Groups the numbers of the blocks whose replicas differ only `along` axes."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for number, position in enumerate(self.positions):
            key = tuple(i for axis, i in position.items() if axis not in along)
            groups.setdefault(key, []).append(number)
        return list(groups.values())

    def of_tangent(self) -> "BlockLayout":
        return dataclasses.replace(self, whole=self.whole.to_tangent_aval())

    def of_cotangent(self) -> tuple["BlockLayout", set[Hashable]]:
        """Also returns the axes along which the cotangent is a sum over replicas."""
        layout = dataclasses.replace(
            self, spec=self.spec.to_ct_spec(), whole=self.whole.to_ct_aval()
        )
        # The types of a checked map ensure that each copy of these is the whole sum.
        complete = layout.spec.reduced if self.grid.check_vma else set()
        return layout, layout.copied_along - complete


def check_copies_agree(
    layout: BlockLayout, blocks: Sequence[jax.Array], name: str
) -> None:
    """A Python branch or `float(x)` hides from JAX's types that a value varies."""

    def contents(copy: jax.Array) -> bytes | None:
        copy = tracing.without_derivatives(copy)
        if isinstance(copy, jax.core.Tracer):
            return None
        return np.asarray(jax.random.key_data(copy) if is_key(copy) else copy).tobytes()

    for group in layout.groups(layout.copied_along):
        if len(group) > 1 and len({contents(blocks[i]) for i in group} - {None}) > 1:
            raise ValueError(
                f"shard_map: out_specs says {layout.spec} for {name}, but it differs "
                "between replicas along an axis that the spec does not name, because "
                "of a Python value or branch. Reduce it, or name the axis in out_specs."
            )


def _sum(terms: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _slice(whole: jax.Array, *, layout: BlockLayout) -> list[jax.Array]:
    """Only the sum of unreduced parts has a meaning, so one replica gets all of it."""
    blocks = []
    for position in layout.positions:
        block = lax.dynamic_slice(whole, layout.start(position), layout.block_shape)
        empty = any(position[axis] for axis in layout.spec.unreduced)
        blocks.append(jnp.zeros_like(block) if empty else block)
    return blocks


def _concatenate(*blocks: jax.Array, layout: BlockLayout) -> jax.Array:
    whole: jax.Array = zeros(layout.whole)
    for group in layout.groups(layout.spec.unreduced):
        position = layout.positions[group[0]]
        if not any(position[axis] for axis in layout.copied_along):
            block = _sum([blocks[i] for i in group])
            whole = lax.dynamic_update_slice(whole, block, layout.start(position))
    return whole


@functools.lru_cache(maxsize=16)
def _devices(
    mesh: Mesh, axes: tuple[Hashable, ...]
) -> dict[jax.Device, tuple[int, Position]]:
    """Returns for each device the number of its block, and its coordinates."""
    found: dict[jax.Device, tuple[int, Position]] = {}
    for index, device in np.ndenumerate(mesh.devices):
        position = dict(zip(mesh.axis_names, index, strict=True))
        found[device] = _row_major(position, axes, mesh.shape), position
    return found


def _split(whole: jax.Array, *, layout: BlockLayout) -> list[jax.Array]:
    """Reads each device's own copy, so that copies which differ stay different."""
    if (mesh := layout.mesh) is None:
        return _slice(whole, layout=layout)
    if getattr(whole, "committed", False) and whole.devices() != set(mesh.devices.flat):
        raise ValueError(
            f"shard_map got an argument that is committed to {whole.devices()}, "
            f"which are not the devices of {mesh}. Move it with jax.device_put."
        )
    auto_axes = placement.AutoAxes.left_by(mesh, layout.axes)
    target = auto_axes.part_of(placement.known_sharding(whole), layout.block_shape)
    devices, blocks = _devices(mesh, layout.axes), {}
    spread = resharded(whole, NamedSharding(mesh, layout.spec))
    for shard in spread.addressable_shards:
        if (number := devices[shard.device][0]) not in blocks:
            blocks[number] = placement.moved(shard.data, target, None)
    return [blocks[number] for number in sorted(blocks)]


def _result_spec(layout: BlockLayout, mesh: Mesh, block: jax.Array) -> PartitionSpec:
    """Returns the spec of a result, in the form that `jit` gives it."""
    typed: PartitionSpec = layout.whole.sharding.spec
    ndim = layout.whole.ndim
    auto_axes = placement.AutoAxes.left_by(mesh, layout.axes)
    auto = auto_axes.part_of(placement.known_sharding(block), block.shape)
    on_auto_axes = auto or set(mesh.auto_axes) & set().union(*layout.splits)
    if mesh.explicit_axes and not on_auto_axes:
        return typed
    if not (auto or mesh.explicit_axes):
        return layout.spec
    sources = layout.spec, typed, auto.spec if auto else jax.P()
    parts = [
        tuple(dict.fromkeys(itertools.chain(*axes))) or None
        for axes in zip(
            *(placement.axes_by_dimension(spec, ndim) for spec in sources), strict=True
        )
    ]
    while parts and parts[-1] is None:
        parts.pop()
    merged: PartitionSpec = typed.update(partitions=parts)
    return merged


def _join(*blocks: jax.Array, layout: BlockLayout) -> jax.Array:
    if (mesh := layout.mesh) is None:
        return _concatenate(*blocks, layout=layout)
    spec = _result_spec(layout, mesh, blocks[0])
    where = NamedSharding(mesh, jax.P(*spec.partitions))
    shape = where.shard_shape(layout.whole.shape)
    indices = where.devices_indices_map(layout.whole.shape)
    plain = [placement.for_replicas(jnp.asarray(block)) for block in blocks]
    pieces = {}
    for device, (number, position) in _devices(mesh, layout.axes).items():
        piece = plain[number]
        if piece.shape != shape:  # Axes that are not manual split it further.
            pairs = zip(indices[device], layout.start(position), strict=True)
            starts = [(index.start or 0) - start for index, start in pairs]
            piece = lax.dynamic_slice(piece, starts, shape)
        if any(position[axis] for axis in spec.unreduced.difference(layout.axes)):
            piece = jnp.zeros_like(piece)
        pieces[device] = piece
    return assembled(layout.whole, NamedSharding(mesh, spec), pieces)


def _split_transpose(
    cotangents: Sequence[jax.Array | ad.Zero], _: object, *, layout: BlockLayout
) -> list[jax.Array | None]:
    layout, summed = layout.of_cotangent()
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None]
    blocks = {}
    with meshes.no_mesh():
        for group in layout.groups(summed):
            terms = [x for i in group if not isinstance(x := cotangents[i], ad.Zero)]
            terms = terms or [jnp.zeros(layout.block_shape, layout.whole.dtype)]
            blocks.update(dict.fromkeys(group, _sum(terms)))
        return [layout.join([blocks[number] for number in sorted(blocks)])]


def _join_transpose(
    cotangent: jax.Array | ad.Zero, *blocks: object, layout: BlockLayout
) -> list[jax.Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(blocks)
    layout, summed = layout.of_cotangent()
    copies = layout.grid.size_along(list(summed))
    results: list[jax.Array | None] = []
    with meshes.no_mesh():
        parts = layout.split(cotangent)
        for block, part, position in zip(blocks, parts, layout.positions, strict=True):
            if not ad.is_undefined_primal(block):
                results.append(None)
            elif layout.grid.check_vma:  # The first copy stands for all.
                results.append(None if any(position[a] for a in summed) else part)
            else:  # Unchecked, JAX shares the cotangent out among the copies.
                results.append(part / copies if copies > 1 else part)
    return results


def _batched(layout: BlockLayout, size: int) -> BlockLayout:
    return dataclasses.replace(
        layout,
        spec=layout.spec.update(partitions=(None, *layout.spec.partitions)),
        whole=layout.whole.inc_rank(size, 0),
    )


def _split_batch(
    args: Sequence[jax.Array], dims: Sequence[int], *, layout: BlockLayout
) -> tuple[list[jax.Array], list[int]]:
    whole = jnp.moveaxis(args[0], dims[0], 0)
    return _batched(layout, len(whole)).split(whole), [0] * len(layout.positions)


def _join_batch(
    args: Sequence[jax.Array], dims: Sequence[int | None], *, layout: BlockLayout
) -> tuple[jax.Array, int]:
    pairs = list(zip(args, dims, strict=True))
    size = next(arg.shape[dim] for arg, dim in pairs if dim is not None)
    blocks = [batching.bdim_at_front(arg, dim, size) for arg, dim in pairs]
    return _batched(layout, size).join(blocks), 0


def _block_avals(_: object, *, layout: BlockLayout) -> list[ShapedArray]:
    with meshes.no_mesh():
        block = meshes.retyped(layout.whole, layout.block_shape)
    return [block] * len(layout.positions)


def _whole_aval(*_: object, layout: BlockLayout) -> object:
    if layout.mesh is None:
        return meshes.retyped(layout.whole, layout.whole.shape)
    return layout.whole


def _register_lowering(primitive: Primitive, function: Callable[..., object]) -> None:
    """For a function from `jax.vjp` or `jax.linearize` that is compiled afterwards."""

    def lower(
        context: LoweringRuleContext, *operands: object, layout: BlockLayout
    ) -> Any:
        if layout.mesh and layout.spec.unreduced:
            raise NotImplementedError(
                f"The derivative of a shard_map with {layout.spec} was taken under "
                "lockstep, and cannot be compiled. Call it without jit."
            )
        with meshes.no_mesh():
            avals = cast(Sequence[ShapedArray], context.avals_in)
            plain = [meshes.retyped(aval, aval.shape) for aval in avals]
            rule = mlir.lower_fun(function, primitive.multiple_results)
            return rule(context.replace(avals_in=plain), *operands, layout=layout)

    mlir.register_lowering(primitive, lower)


def _join_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, layout: BlockLayout
) -> tuple[jax.Array, jax.Array]:
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return layout.join(primals), layout.of_tangent().join(tangents)


def _split_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, layout: BlockLayout
) -> tuple[list[jax.Array], list[jax.Array]]:
    return layout.split(*primals), layout.of_tangent().split(*tangents)


_split_p = core.Primitive("lockstep_split")
_split_p.multiple_results = True
_split_p.def_impl(_split)
_split_p.def_abstract_eval(_block_avals)
ad.primitive_jvps[_split_p] = _split_jvp
ad.primitive_transposes[_split_p] = _split_transpose
batching.primitive_batchers[_split_p] = _split_batch
_register_lowering(_split_p, _slice)

_join_p = core.Primitive("lockstep_join")
_join_p.def_impl(_join)
_join_p.def_abstract_eval(_whole_aval)
ad.primitive_jvps[_join_p] = _join_jvp
ad.primitive_transposes[_join_p] = _join_transpose
batching.primitive_batchers[_join_p] = _join_batch
_register_lowering(_join_p, _concatenate)
