"""Gives the results of a faked pmap one addressable shard for each replica.

They stay ordinary uncommitted arrays on one device, which combine with any other. So
their `sharding` knows nothing of these shards. Each shard's `index` places it.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence

import jax
from jax import lax

from faketools._jax import meshes
from faketools._jax.compiled.fake_programs import holds_replicas, replica_slices
from faketools._jax.hooks.patch import Wrapper, around, item_changed, wrapped
from faketools._jax.names import Names
from faketools._jax.tracing import outside_traces
from faketools._util.shared_patch import SharedPatch

_ORBAX_MODULE = "orbax.checkpoint._src.serialization.replica_slices"


class _ReplicaShard(jax.Shard):
    def __init__(self, array: jax.Array, index: tuple[slice, ...]) -> None:
        (device,) = array.devices()
        super().__init__(device, array.sharding, array.shape)
        self._array, self.index = array, index

    @functools.cached_property
    def data(self) -> jax.Array:
        starts = [cut.start or 0 for cut in self.index]
        pairs = zip(self.index, self._array.shape, strict=True)
        sizes = [size if cut.start is None else 1 for cut, size in pairs]
        with outside_traces(), meshes.no_mesh(), jax.transfer_guard("allow"):
            return lax.dynamic_slice(self._array, starts, sizes)


def _addressable_shards(
    real: Callable[[jax.Array], Sequence[jax.Shard]], array: jax.Array
) -> Sequence[jax.Shard]:
    # They are made anew, since shards kept on their array would stop it being freed.
    indices = replica_slices(array)
    return [_ReplicaShard(array, index) for index in indices] or real(array)


@contextlib.contextmanager
def shards_for_replicas() -> Iterator[None]:
    """Makes `addressable_shards` of a marked array list each replica's slice."""
    with (
        wrapped(Names.array_shards, _addressable_shards),
        wrapped(Names.key_shards, _addressable_shards),
        contextlib.ExitStack() as adapted,
        _ADAPTED.on(adapted),
    ):
        adapt_orbax()
        yield


_ADAPTED = SharedPatch[contextlib.ExitStack](lambda _: contextlib.nullcontext())


def adapt_orbax() -> None:
    """Has Orbax save a marked array in one piece, if it has been imported by now.

    It asserts that each shard has the shape that the sharding gives, so it would raise.
    """
    names = getattr(sys.modules.get(_ORBAX_MODULE), "__dict__", {})
    plan, adapted = names.get("get_replica_slices"), _ADAPTED.current()
    if plan and adapted and not hasattr(plan, "__wrapped__"):
        change = functools.partial(around, _with_unmarked_array)
        adapted.enter_context(item_changed(names, "get_replica_slices", change))


def _with_unmarked_array(
    plan: Wrapper, arr: jax.Array, *args: object, **kwargs: object
) -> object:
    plain = jax.device_put(arr, arr.sharding) if holds_replicas(arr) else arr
    return plan(plain, *args, **kwargs)
