"""Gives the results of a faked pmap one addressable shard for each replica.

They stay ordinary uncommitted arrays on one device, which combine with any other. So
their `sharding` knows nothing of these shards. A library that goes through all shards,
as to save them, pairs them with the sharding, and therefore gets the one real shard.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence

import jax
from jax import lax

from faketools._jax import meshes
from faketools._jax.hooks.patch import changed
from faketools._jax.names import Names
from faketools._jax.tracers import concrete_array_type
from faketools._jax.tracing import outside_traces
from faketools._util.frames import user_frame

# Only the axis is kept. Shards kept on their array would stop it being freed at once.
_AXIS = "_faketools_replica_axis"


class _ReplicaShard(jax.Shard):
    def __init__(self, array: jax.Array, axis: int, replica: int) -> None:
        (device,) = array.devices()
        super().__init__(device, array.sharding, array.shape)
        self._array, self._axis, self._replica = array, axis, replica

    @functools.cached_property
    def index(self) -> tuple[slice, ...]:
        index = [slice(None)] * self._array.ndim
        index[self._axis] = slice(self._replica, self._replica + 1)
        return tuple(index)

    @functools.cached_property
    def data(self) -> jax.Array:
        with outside_traces(), meshes.no_mesh(), jax.transfer_guard("allow"):
            own: jax.Array = lax.dynamic_index_in_dim(
                self._array, self._replica, self._axis
            )
        return own


class _ReplicaShards(list[jax.Shard]):
    def __init__(self, array: jax.Array, axis: int, real: Sequence[jax.Shard]) -> None:
        super().__init__(
            _ReplicaShard(array, axis, i) for i in range(array.shape[axis])
        )
        self._real = real

    def __iter__(self) -> Iterator[jax.Shard]:
        by_user = sys._getframe(1) is user_frame(skip_libraries=True)
        return super().__iter__() if by_user else iter(self._real)


def mark_replicas(leaves: Sequence[object], axes: Sequence[int | None]) -> None:
    """Notes along which axis each array holds the replicas. It is on a hot path."""
    plain = concrete_array_type()
    for leaf, axis in zip(leaves, axes, strict=True):
        if axis is not None and type(leaf) is plain:
            leaf.__dict__[_AXIS] = axis


@contextlib.contextmanager
def shards_for_replicas() -> Iterator[None]:
    """Makes `addressable_shards` of a marked array list each replica's slice."""

    def addressable_shards(
        real: functools.cached_property[Sequence[jax.Shard]], array: jax.Array
    ) -> Sequence[jax.Shard]:
        whole: Sequence[jax.Shard] = real.__get__(array)
        axis = array.__dict__.get(_AXIS)
        if axis is None or len(whole) > 1:
            return whole
        return _ReplicaShards(array, axis, whole)

    with changed(
        Names.array_shards,
        lambda real: property(functools.partial(addressable_shards, real)),
    ):
        yield
