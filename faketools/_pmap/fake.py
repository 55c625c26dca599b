"""`fake_pmap`: any number of replicas on one device, with real collectives."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from faketools._jax.cache_scopes import Scope
from faketools._jax.hooks.pmap import Mode, PmapCall, pmap_taken_over
from faketools._jit.fake import fake_jit
from faketools._replicas.eager import run_eagerly
from faketools._replicas.maps.pmap import FakePmapped
from faketools._replicas.maps.replica_shards import shards_for_replicas
from faketools._util.arguments import check_booleans
from faketools._util.lifecycle import Fake, combined, inert, pickled_as_its_call
from faketools._util.shared_patch import SharedPatch

# A jitted function that calls pmap must not keep the fake in its cache.
_SCOPES = {False: Scope(), True: Scope()}


@contextlib.contextmanager
def _take_over(mode: Mode) -> Iterator[None]:
    with (
        pmap_taken_over(PMAP_MODE.current),
        shards_for_replicas(),
        _SCOPES[mode.fake_parallel_axis].opened(),
    ):
        yield


PMAP_MODE: SharedPatch[Mode] = SharedPatch(_take_over)


@dataclasses.dataclass(frozen=True, eq=False)
class _StackedMode:
    """Runs pmap on the stacked engine, compiled or one primitive at a time."""

    jit_result: bool
    fake_parallel_axis: bool
    gives_concrete_values = False

    def build(self, call: PmapCall) -> FakePmapped:
        compiled = self.jit_result and not jax.config.jax_disable_jit
        return FakePmapped(call, None if compiled else run_eagerly)


# Every call hashes its mode, which is quickest by identity.
_stacked_mode = functools.cache(_StackedMode)


@pickled_as_its_call
def fake_pmap(
    enable_patching: bool = True,
    jit_result: bool = True,
    ignore_axis_index_groups: bool = False,
    fake_parallel_axis: bool = False,
) -> Fake[Fake[Any]]:
    """Runs `jax.pmap` on one device, for any number of replicas.

    What real pmap returns the fake returns, and what it rejects the fake rejects;
    docs/fidelity.md lists the exceptions. It reaches every alias of pmap, functions
    that were decorated before it was entered, and other threads.

    Args:
        enable_patching: If false the fake does nothing.
        jit_result: If false the Python body runs on every call, and printing a
            value shows each replica's. `fake_jit` has the same effect.
        ignore_axis_index_groups: Not needed, and warns: groups are always computed.
        fake_parallel_axis: Run one replica on arguments that have no mapped axis,
            and return results without one.

    Returns:
        The fake, to use as a context manager or decorator, or to start and stop.

    Raises:
        TypeError: If an argument is not a boolean.

    Example:
        >>> with faketools.fake_pmap():
        ...     print(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jnp.arange(4)))
        [6 6 6 6]
    """
    check_booleans(
        "fake_pmap",
        enable_patching=enable_patching,
        jit_result=jit_result,
        ignore_axis_index_groups=ignore_axis_index_groups,
        fake_parallel_axis=fake_parallel_axis,
    )
    if not enable_patching:
        return inert("fake_pmap(False)")
    if ignore_axis_index_groups:
        warnings.warn(
            "ignore_axis_index_groups=True is not needed: fake_pmap computes "
            "axis_index_groups as real pmap does. Remove the argument.",
            stacklevel=3,
        )
    mode = _stacked_mode(bool(jit_result), bool(fake_parallel_axis))
    return Fake("fake_pmap()", lambda: PMAP_MODE.on(mode))


@pickled_as_its_call
def fake_pmap_and_jit(
    enable_pmap_patching: bool = True, enable_jit_patching: bool = True
) -> Fake[Fake[Any]]:
    """Starts `fake_pmap` and `fake_jit` together, so that nothing is compiled whole.

    The body of a pmap runs on every call, and printing a value shows each replica's.

    Args:
        enable_pmap_patching: If false, pmap stays real.
        enable_jit_patching: If false, jit stays real.

    Returns:
        The fake, to use as a context manager or decorator, or to start and stop.

    Raises:
        TypeError: If an argument is not a boolean.

    Example:
        >>> with faketools.fake_pmap_and_jit():
        ...     _ = jax.pmap(lambda x: print(x + 1))(jnp.arange(2))
        i32[] on 2 replicas:
          replica 0: 1
          replica 1: 2
    """
    check_booleans(
        "fake_pmap_and_jit",
        enable_pmap_patching=enable_pmap_patching,
        enable_jit_patching=enable_jit_patching,
    )
    return combined(
        "fake_pmap_and_jit()",
        fake_pmap(enable_pmap_patching),
        fake_jit(enable_jit_patching),
    )
