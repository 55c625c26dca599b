"""Cuts a map's arguments into the replicas' blocks, and joins their results."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from faketools._jax import meshes, tracing
from faketools._jax.patches import shard_map
from faketools._replicas.core.grid import Grid
from faketools._replicas.core.value import Value, stack, unstack
from faketools._replicas.lockstep import placement
from faketools._replicas.stacked.program import as_outputs
from faketools._util.prng_keys import is_key


def of_pmap_argument(arg: Value, size: int) -> list[Any]:
    array = jnp.asarray(placement.on_one_device(arg.array))
    if arg.stacked:
        return unstack(array)
    # Each replica may use a shared key once, under `jax.debug_key_reuse`.
    return [jax.random.clone(array) if is_key(array) else array for _ in range(size)]


def _axes_by_dimension(spec: Any) -> list[tuple[Hashable, ...]]:
    return [
        () if part is None else part if isinstance(part, tuple) else (part,)
        for part in spec.partitions
    ]


class Cutter:
    """For one call of shard_map.

    Inside another map, `fixed` has the coordinates of the enclosing replica and `mesh`
    is None: whole values are then that replica's own blocks.
    """

    def __init__(
        self, grid: Grid, fixed: Mapping[Hashable, int], mesh: Mesh | None
    ) -> None:
        self._grid, self._mesh = grid, mesh
        self._new_axes = [name for name in grid.sizes if name not in fixed]
        self._positions = {
            replica: position
            for replica in range(grid.size)
            if fixed.items() <= (position := grid.position(replica)).items()
        }
        self.replicas = list(self._positions)

    def _block_index(self, replica: int, spec: Any) -> tuple[int, ...]:
        position, sizes = self._positions[replica], self._grid.sizes
        return tuple(
            int(
                np.ravel_multi_index(
                    [position[a] for a in axes], [sizes[a] for a in axes]
                )
            )
            if axes
            else 0
            for axes in _axes_by_dimension(spec)
        )

    def _replica_by_device(self, mesh: Mesh) -> dict[Any, int]:
        manual = [mesh.axis_names.index(name) for name in self._grid.sizes]
        shape = tuple(self._grid.sizes.values())
        return {
            device: int(np.ravel_multi_index([index[i] for i in manual], shape))
            for index, device in np.ndenumerate(mesh.devices)
        }

    def split(self, whole: Any, spec: Any) -> dict[int, Any]:
        if spec.unreduced:
            return self._split_unreduced(whole, spec)
        if self._mesh and not isinstance(whole, jax.core.Tracer):
            return self._shards(whole, NamedSharding(self._mesh, spec), self._mesh)
        whole = jnp.asarray(placement.on_one_device(whole))
        counts = [self._grid.size_along(axes) for axes in _axes_by_dimension(spec)]
        sizes = [
            size // count for size, count in zip(whole.shape, counts, strict=False)
        ]
        rest = whole.shape[len(sizes) :]

        def block(replica: int) -> Any:
            starts = [
                i * n
                for i, n in zip(self._block_index(replica, spec), sizes, strict=True)
            ]
            return lax.dynamic_slice(whole, starts + [0] * len(rest), (*sizes, *rest))

        return {replica: block(replica) for replica in self.replicas}

    def _split_unreduced(self, whole: Any, spec: Any) -> dict[int, Any]:
        """Only the sum of the parts has a meaning, so one replica gets all of it."""
        plain = jax.P(*spec.partitions)
        sharding = NamedSharding(self._mesh_for_unreduced(spec), plain)
        with (
            jax.disable_jit(False),
            jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh),
        ):
            total = jax.jit(lambda x: jax.reshard(x, sharding))(whole)
        return {
            replica: jnp.zeros_like(block)
            if any(self._positions[replica][axis] for axis in spec.unreduced)
            else block
            for replica, block in self.split(total, plain).items()
        }

    def _join_unreduced(
        self, blocks: Mapping[int, Any], spec: Any, aval: Any, name: str
    ) -> Any:
        """JAX has no other way to make such an array than a real shard_map."""
        mesh, axes = self._mesh_for_unreduced(spec), tuple(spec.unreduced)
        stacked = jax.P(axes, *spec.partitions)
        parts = self.join(
            {replica: block[None] for replica, block in blocks.items()},
            stacked,
            meshes.retyped(aval, (self._grid.size_along(axes), *aval.shape)),
            name,
        )
        as_unreduced = jax.shard_map(
            lambda x: lax.pcast(x[0], axes, to="unreduced"),
            mesh=mesh,
            in_specs=stacked,
            out_specs=spec,
        )
        with jax.disable_jit(False), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.jit(as_unreduced)(parts)

    def _mesh_for_unreduced(self, spec: Any) -> Mesh:
        if self._mesh is None or not meshes.is_sum(spec) or self._is_partial():
            raise NotImplementedError(
                f"lockstep runs {spec} only for sums, in a shard_map over the whole "
                "mesh. Use fake_devices alone for this function."
            )
        return self._mesh

    def _is_partial(self) -> bool:
        return len(self._new_axes) < len(self._grid.mesh.axis_names)

    def _shards(
        self, whole: Any, sharding: NamedSharding, mesh: Mesh
    ) -> dict[int, Any]:
        """Reads each device's own copy, so that copies which differ stay different."""
        if (
            getattr(whole, "committed", False)
            and whole.devices() != sharding.device_set
        ):
            raise ValueError(
                f"shard_map got an argument that is committed to {whole.devices()}, "
                f"which are not the devices of {mesh}. Move it with jax.device_put."
            )
        replica_of = self._replica_by_device(mesh)
        return {
            replica_of[shard.device]: placement.on_one_device(shard.data)
            for shard in jax.device_put(whole, sharding).addressable_shards
        }

    def join(self, blocks: Mapping[int, Any], spec: Any, aval: Any, name: str) -> Any:
        if spec.unreduced:
            return self._join_unreduced(blocks, spec, aval, name)
        copies: dict[tuple[int, ...], list[Any]] = {}
        for replica, block in blocks.items():
            copies.setdefault(self._block_index(replica, spec), []).append(block)
        if self._grid.check_vma:
            for alike in copies.values():
                _check_copies_agree(alike, spec, name)
        traced = any(isinstance(block, jax.core.Tracer) for block in blocks.values())
        if self._mesh and not traced:
            whole = self._from_shards(blocks, spec, aval, self._mesh)
        else:
            whole = _concatenated({i: self._one_of(c) for i, c in copies.items()})
        if self._mesh and aval.weak_type:
            whole = shard_map.as_weak(whole)
        if self._mesh and (traced or self._is_partial()):
            # Explicit axes that stayed outside the map are in the type alone.
            outside = set(self._mesh.explicit_axes) - set(self._new_axes)
            sharding = NamedSharding(
                self._mesh, aval.sharding.spec if outside else spec
            )
            whole = placement.on_mesh(whole, sharding)
        return whole

    def _one_of(self, copies: Sequence[Any]) -> Any:
        if self._grid.check_vma or len(copies) == 1:
            return copies[0]
        # Unchecked, JAX shares the cotangent out among the copies.
        grid = Grid.of_pmap("copies", len(copies))
        return as_outputs([Value(stack(copies), True)], grid, [False])[0].array

    def _from_shards(
        self, blocks: Mapping[int, Any], spec: Any, aval: Any, mesh: Mesh
    ) -> Any:
        shards = [
            jax.device_put(blocks[replica], device)
            for device, replica in self._replica_by_device(mesh).items()
        ]
        return jax.make_array_from_single_device_arrays(
            aval.shape, NamedSharding(mesh, spec), shards
        )


def _concatenated(blocks: Mapping[tuple[int, ...], Any], dimension: int = 0) -> Any:
    if () in blocks:
        return blocks[()]
    parts = [
        _concatenated({index[1:]: blocks[index] for index in indices}, dimension + 1)
        for _, indices in itertools.groupby(sorted(blocks), key=lambda index: index[0])
    ]
    return parts[0] if len(parts) == 1 else lax.concatenate(parts, dimension)


def _check_copies_agree(copies: Sequence[Any], spec: Any, name: str) -> None:
    """A Python branch or `float(x)` hides from JAX's types that a value varies."""

    def contents(copy: Any) -> bytes | None:
        copy = tracing.without_derivatives(copy)
        if isinstance(copy, jax.core.Tracer):
            return None
        return np.asarray(jax.random.key_data(copy) if is_key(copy) else copy).tobytes()

    if len({contents(copy) for copy in copies} - {None}) > 1:
        raise ValueError(
            f"shard_map: out_specs says {spec} for {name}, but it differs between "
            "replicas along an axis that the spec does not name, because of a Python "
            "value or branch. Reduce it, or name the axis in out_specs."
        )
