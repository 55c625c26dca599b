"""The replicas of a map: one for each point on a mesh's manual axes."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager

import numpy as np
from jax.sharding import AbstractMesh
from numpy.typing import NDArray

from faketools._jax import meshes
from faketools._jax.types import Aval

Groups = tuple[tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class Grid:
    """Replicas are numbered in row-major order of their coordinates."""

    mesh: AbstractMesh
    check_vma: bool = False

    @staticmethod
    def of_pmap(axis_name: Hashable, size: int) -> "Grid":
        return Grid(meshes.pmap_mesh(axis_name, size))

    @functools.cached_property
    def sizes(self) -> dict[Hashable, int]:
        return {name: self.mesh.shape[name] for name in self.mesh.manual_axes}

    @functools.cached_property
    def size(self) -> int:
        return self.size_along(list(self.sizes))

    def size_along(self, names: Sequence[Hashable]) -> int:
        return math.prod(self.sizes[name] for name in names)

    def inside(self) -> AbstractContextManager[None]:
        """The context in which a replica's jaxpr is traced or transformed."""
        return meshes.manual_region(self.mesh, check_vma=self.check_vma)

    def own(self, names: Sequence[Hashable]) -> tuple[Hashable, ...]:
        """Leaves out the names that are not this grid's, such as those of a vmap."""
        return tuple(name for name in names if name in self.sizes)

    def position(self, replica: int) -> dict[Hashable, int]:
        """Returns the coordinates of a replica."""
        coordinates = np.unravel_index(replica, tuple(self.sizes.values()))
        return dict(zip(self.sizes, map(int, coordinates), strict=True))

    def rows(self, names: Sequence[Hashable]) -> NDArray[np.int_]:
        """Returns int[rows, size]: a row's replicas differ only in `names`."""
        replicas = np.arange(self.size).reshape(tuple(self.sizes.values()))
        axes = [list(self.sizes).index(name) for name in names]
        last = np.moveaxis(replicas, axes, range(-len(axes), 0))
        return last.reshape(-1, self.size_along(names))

    def groups(self, names: Sequence[Hashable], within: Groups | None) -> Groups:
        """Returns the groups of replicas that exchange data along `names`."""
        rows = self.rows(names).tolist()
        if within is None:
            return tuple(map(tuple, rows))
        return tuple(tuple(row[i] for i in group) for row in rows for group in within)

    def invariant_axes(self, aval: Aval) -> tuple[Hashable, ...]:
        """The axes along which shard_map's types say that a value is the same."""
        if not self.check_vma:
            return ()
        differing = meshes.of_array(aval).mat.vur
        return tuple(name for name in self.sizes if name not in differing)
