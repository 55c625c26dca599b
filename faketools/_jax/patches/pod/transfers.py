"""Puts arrays on a pod's devices, and moves them, without touching their data.

JAX's Python code decides what a transfer means and whether it is allowed. Each
function here replaces one of the C++ functions that it then calls.
"""

import contextlib
import enum
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.core import ShapedArray
from jax.experimental.layout import Format, Layout
from jax.sharding import Sharding

from faketools._jax.patches.host_layouts import laid_out_by_a_program
from faketools._jax.patches.patch import patched, wrapped
from faketools._jax.patches.pod import runs
from faketools._jax.patches.pod.array import PodArray, devices_of, may_have_value
from faketools._jax.patches.pod.values import Value
from faketools._jax.private import member, private, private_module

_Original = Callable[..., object]
_Batched = Callable[..., Sequence[object]]


@contextlib.contextmanager
def transfers_without_data() -> Iterator[None]:
    xla, jaxlib = private("lib", "xla_client"), private("lib", "_jax")
    private("interpreters.pxla", "shard_arg_handlers")[PodArray] = _off_the_pod
    # pmap compares types, where the rest of JAX asks `isinstance`.
    for_pmap = {**vars(private_module("array")), "ArrayImpl": PodArray}
    with contextlib.ExitStack() as stack:
        for change in (
            patched("array", "ArrayImpl", _EitherArray),
            patched("pmap", "array", types.SimpleNamespace(**for_pmap)),
            wrapped("interpreters.pxla", "shard_args", _shard_args),
            wrapped(private("pjit", "layout_constraint_p"), "impl", _laid_out),
            wrapped(xla, "batched_device_put", _put_shards),
            laid_out_by_a_program(lambda sharding, _: runs.run_at(sharding)),
            _replaced(xla, "batched_copy_array_to_devices_with_sharding", _copy_arrays),
            wrapped(xla, "reorder_shards", _reorder_shards),
            _replaced(xla, "array_result_handler", _result_handler),
            wrapped(xla, "batched_block_until_ready", _real_arrays_only),
        ):
            stack.enter_context(change)
        if hasattr(jaxlib, "batched_copy_to_host_async"):
            stack.enter_context(
                wrapped(jaxlib, "batched_copy_to_host_async", _real_arrays_only)
            )
        yield


def _replaced(
    module: object, name: str, replacement: Callable[..., object]
) -> contextlib.AbstractContextManager[None]:
    """Like `wrapped`, for a C++ function that has no name for it to copy."""
    return patched(module, name, functools.partial(replacement, member(module, name)))


class _EitherArrayType(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, (PodArray, private("lib", "xla_client").ArrayImpl))

    def __getattr__(cls, name: str) -> object:
        return getattr(private("lib", "xla_client").ArrayImpl, name)

    def __call__(
        cls,
        aval: ShapedArray,
        sharding: Sharding,
        arrays: list[jax.Array],
        committed: bool,
        _skip_checks: bool = False,
    ) -> object:
        real = private("lib", "xla_client").ArrayImpl
        if runs.run_at(sharding) is None:
            return real(aval, sharding, arrays, committed, _skip_checks)
        if not isinstance(arrays, list) or not all(isinstance(x, cls) for x in arrays):
            raise TypeError(f"The shards must be a list of arrays, got {arrays!r}.")
        if not _skip_checks:
            # Before JAX 0.12 this is a method, which makes no use of its instance.
            check = member(real, "_check_and_rearrange").__get__(cls)
            arrays = check(arrays, sharding, aval)
        devices = sharding._addressable_device_assignment
        return _put_shards(real, aval, sharding, arrays, devices, committed)


class _EitherArray(metaclass=_EitherArrayType):
    """Takes the name of JAX's array type, so that JAX checks a pod's arrays too."""


def _value_of(x: object, aval: ShapedArray, sharding: Sharding) -> Value | None:
    if type(x) is PodArray:
        return x.value
    if not may_have_value(aval, sharding):
        return None
    if isinstance(x, jax.Array):  # Moving an array is not reading it.
        x = x.addressable_data(0) if x.is_fully_replicated else x
    return Value.of(np.asarray(x, aval.dtype))


def _shard_args(
    original: _Batched,
    shardings: Sequence[Sharding],
    layouts: Sequence[Layout | None],
    copy_semantics: Sequence[enum.Enum],
    args: Sequence[object],
    canonicalize: bool = True,
) -> list[object]:
    if not any(map(runs.run_at, shardings)):
        return list(original(shardings, layouts, copy_semantics, args, canonicalize))
    plain = (PodArray, private("lib", "xla_client").ArrayImpl, np.ndarray, np.generic)
    results: list[object] = []
    for sharding, layout, copy, arg in zip(
        shardings, layouts, copy_semantics, args, strict=True
    ):
        x = private("dtypes", "canonicalize_value")(arg) if canonicalize else arg
        if isinstance(x, (*plain, int, float, complex)) and runs.run_at(sharding):
            results.append(_placed(x, sharding, layout, copy))
        else:  # JAX unwraps keys and refs, and comes back here with their data.
            results += original([sharding], [layout], [copy], [x], False)
    return results


def _placed(
    x: Any,
    sharding: Sharding,
    layout: Layout | None,
    copy: enum.Enum,
    *,
    moved: bool = False,
) -> PodArray:
    """Returns `x` with a sharding. If `moved`, its shards keep their contents."""
    run = runs.run_at(sharding)
    assert run is not None
    if getattr(x, "dtype", None) == jax.dtypes.float0:
        x = np.zeros(x.shape, bool)
    aval = private("core", "update_aval_with_sharding")(jax.typeof(x), sharding)
    if isinstance(x, jax.Array):
        x.block_until_ready()  # This raises if it has been deleted.
    shared: Sequence[runs.Allocation] = ()
    if type(x) is PodArray:
        before = x.sharding
        same_shards = before.is_fully_replicated and sharding.is_fully_replicated
        same_shards = same_shards or moved or before == sharding
        same_shards = same_shards or private("op_shardings", "are_hlo_shardings_equal")(
            before._to_xla_hlo_sharding(x.ndim), sharding._to_xla_hlo_sharding(x.ndim)
        )
        if not (same_shards or x.is_fully_addressable):
            raise NotImplementedError(
                "Cannot reshard an input that is not fully addressable"
            )
        if same_shards and layout in (None, x.layout):
            layout = x.layout
            in_place = before.memory_kind == sharding.memory_kind
            in_place &= devices_of(before) <= devices_of(sharding)
            # `donate=True` is only a permission: real devices keep the source too.
            if in_place and copy.name != "ALWAYS_COPY":
                shared = x.allocations
    value = _value_of(x, aval, sharding)
    return PodArray(aval, sharding, run=run, layout=layout, value=value, shared=shared)


def _off_the_pod(
    arrays: Sequence[PodArray],
    shardings: Sequence[Sharding],
    layouts: Sequence[Layout | None],
    copy_semantics: Sequence[enum.Enum],
) -> object:
    """Moves arrays to real devices, which reads them."""
    shard_args = private("interpreters.pxla", "shard_args")
    return shard_args(shardings, layouts, copy_semantics, [x._value for x in arrays])


def _put_shards(
    original: _Original,
    aval: ShapedArray,
    sharding: Sharding,
    shards: Sequence[object],
    devices: Sequence[jax.Device],
    committed: bool = True,
    force_copy: bool = False,
    **options: object,
) -> object:
    if (run := runs.run_at(sharding)) is None:
        shards = [x._value if type(x) is PodArray else x for x in shards]
        return original(
            aval, sharding, shards, devices, committed, force_copy, **options
        )
    shared: list[runs.Allocation] = []
    layout = None
    for shard, device in zip(shards, devices, strict=True):
        if type(shard) is PodArray:
            shard.check_alive()
            layout = shard.layout
            here = shard.sharding.memory_kind == sharding.memory_kind
            if here and not force_copy and shard.devices() == {device}:
                shared += shard.allocations
    return PodArray(
        aval,
        sharding,
        run=run,
        committed=committed,
        layout=layout,
        value=_value_of(shards[0], aval, sharding) if shards else None,
        shared=shared,
    )


def _copy_arrays(
    original: _Batched,
    arrays: Sequence[jax.Array],
    device_lists: Sequence[Sequence[jax.Device]],
    shardings: Sequence[Sharding],
    copy_semantics: Sequence[enum.Enum],
) -> list[object]:
    """Copies shards to the same number of other devices, on any hosts."""
    results: list[object] = []
    for x, devices, sharding, copy in zip(
        arrays, device_lists, shardings, copy_semantics, strict=True
    ):
        if runs.run_at(sharding) is None:
            results += original([x], [devices], [sharding], [copy])
        elif x.sharding.num_devices == len(devices):
            results.append(_placed(x, sharding, None, copy))
        else:
            raise ValueError(
                "A transfer between hosts needs as many devices on both sides, but the "
                f"array is on {x.sharding.num_devices} and is to go to {len(devices)}."
            )
    return results


def _reorder_shards(
    original: _Original, x: jax.Array, sharding: Sharding, copy: enum.Enum
) -> object:
    if type(x) is not PodArray:
        return original(x, sharding, copy)
    return _placed(x, sharding, None, copy, moved=True)


def _laid_out(original: _Original, x: jax.Array, *, layout: Layout) -> object:
    """An eager `with_layout_constraint`, which takes only JAX's own array type."""
    if type(x) is not PodArray:
        return original(x, layout=layout)
    return jax.device_put(x, Format(layout, x.sharding))


def _real_arrays_only(original: _Original, arrays: Sequence[jax.Array]) -> None:
    for each in arrays:
        if type(each) is PodArray:
            each.check_alive()
    original([each for each in arrays if type(each) is not PodArray])


class _ResultHandler:
    """Gives an array, or a list of shards, its final type."""

    def __init__(self, finish: Callable[..., object]) -> None:
        self._finish = finish

    def __call__(self, result: object) -> object:
        return self._finish(result)

    def wrap(self, outer: Callable[[object], object]) -> "_ResultHandler":
        return _ResultHandler(lambda result: outer(self._finish(result)))

    def pre_wrap(self, check_for_nans: object) -> Self:
        return self


def _result_handler(
    original: _Original,
    aval: ShapedArray,
    sharding: Sharding,
    committed: bool,
    **options: bool,
) -> object:
    if runs.run_at(sharding) is None:
        return original(aval, sharding, committed=committed, **options)

    def finish(result: PodArray | list[PodArray]) -> object:
        if isinstance(result, list):
            return private("array", "ArrayImpl")(aval, sharding, result, committed)
        result.aval, result._sharding, result.is_committed = aval, sharding, committed
        return result

    return _ResultHandler(finish)
