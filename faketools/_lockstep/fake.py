"""`lockstep`: each replica of pmap or shard_map runs in Python, with real values."""

import contextlib
import dataclasses
from collections.abc import Iterator

from faketools._jax.hooks import shard_map
from faketools._jax.hooks.pmap import PmapCall
from faketools._jit.control_flow import BRANCH_RUNNER
from faketools._jit.fake import jit_off
from faketools._lockstep.checkpoint import checkpoints_inlined
from faketools._pmap.fake import PMAP_MODE
from faketools._replicas.lockstep import exchange, gradient_origins, run
from faketools._replicas.maps.pmap import FakePmapped
from faketools._util.lifecycle import Fake, PlainFake, pickled_as_its_call
from faketools._util.shared_patch import SharedPatch


@dataclasses.dataclass(frozen=True)
class _LockstepMode:
    fake_parallel_axis = False
    gives_concrete_values = True

    def build(self, call: PmapCall) -> FakePmapped:
        return FakePmapped(call, run.run_pmap)


@contextlib.contextmanager
def _patch_jax(_: bool) -> Iterator[None]:
    with (
        shard_map.shard_map_taken_over(run.run_shard_map),
        shard_map.psum_of_constants_taken_over(exchange.psum_of_constant),
        shard_map.casts_marked(gradient_origins.of_cast),
        BRANCH_RUNNER.on(exchange.take_branch),
        checkpoints_inlined(),
    ):
        yield


_PATCHES: SharedPatch[bool] = SharedPatch(_patch_jax)


@pickled_as_its_call
def lockstep() -> PlainFake:
    """Runs each replica of `pmap`, `shard_map` and `smap` with concrete values.

    Inside the mapped function `print`, `float`, `if` and `breakpoint()` see one
    replica's value. Replica 0 runs to its next collective, then replica 1, and so on.
    Replicas that would hang real devices raise `CollectiveMismatchError`. Jit is off,
    `jax.checkpoint` simply calls its function, and a map may have up to 2048 replicas.
    For a mesh, add `fake_devices` or `fake_mesh`.

    Returns:
        A fake, to use in a `with` block or as a decorator.

    Raises:
        UnsupportedJaxError: On entering, if the installed JAX is too old or too new.

    Example:
        >>> def share(x):
        ...     print("this replica has", x)
        ...     return x / jax.lax.psum(x, "i")
        >>> with faketools.lockstep():
        ...     print(jax.pmap(share, "i")(jnp.array([1.0, 3.0])))
        this replica has 1.0
        this replica has 3.0
        [0.25 0.75]
    """

    @contextlib.contextmanager
    def activate() -> Iterator[None]:
        with PMAP_MODE.on(_LockstepMode()), _PATCHES.on(True), jit_off():
            yield

    return Fake("lockstep()", activate)
