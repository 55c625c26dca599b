"""`lockstep`: each replica of pmap or shard_map runs in Python, with real values."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from faketools._fakes.jit import jit_off
from faketools._fakes.lifecycle import Fake
from faketools._fakes.pmap import PMAP_MODE
from faketools._jax.patches import shard_map
from faketools._jax.patches.pmap import PmapCall
from faketools._replicas.lockstep import exchange, gradient_origins, run
from faketools._replicas.maps.pmap import FakePmapped
from faketools._util.shared_patch import SharedPatch


@dataclasses.dataclass(frozen=True)
class _LockstepMode:
    fake_parallel_axis = False
    gives_concrete_values = True

    def build(self, call: PmapCall) -> FakePmapped:
        return FakePmapped(call, run.run_pmap)


@contextlib.contextmanager
def _take_over_shard_map(_: bool) -> Iterator[None]:
    with (
        shard_map.shard_map_taken_over(run.takes_shard_map, run.run_shard_map),
        shard_map.psum_of_constants_taken_over(exchange.psum_of_constant),
        shard_map.casts_marked(gradient_origins.of_cast),
    ):
        yield


_SHARD_MAP: SharedPatch[bool] = SharedPatch(_take_over_shard_map)


def lockstep() -> Fake[Fake[Any]]:
    """Runs each replica of `pmap`, `shard_map` and `smap` with concrete values.

    Inside the mapped function `print`, `float`, `if` and `breakpoint()` see one
    replica's value. Replica 0 runs to its next collective, then replica 1, and so on.
    Replicas that would hang real devices raise `CollectiveMismatchError`. Jit is off,
    and a map may have up to 2048 replicas.
    """

    @contextlib.contextmanager
    def activate() -> Iterator[None]:
        with PMAP_MODE.on(_LockstepMode()), _SHARD_MAP.on(True), jit_off():
            yield

    return Fake("lockstep()", activate)
