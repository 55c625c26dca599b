"""Puts arrays on a pod's devices, and moves them, without touching their data.

JAX's Python code decides what a transfer means and whether it is allowed. Each
function here replaces one of the C++ functions that it then calls.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.core import ShapedArray
from jax.experimental.layout import Format, Layout
from jax.sharding import Sharding

from faketools._jax.compiled.types import ArrayImpl
from faketools._jax.hooks import array_type, transfers
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names, private
from faketools._pod import runs
from faketools._pod.array import PodArray, devices_of, joined
from faketools._pod.device_memory import Allocation
from faketools._pod.known.made_up import KeepsTheMark, MadeUpArray, is_made_up, unmarked
from faketools._pod.known.values import Value, is_small

_Original = Callable[..., object]
_Batched = Callable[..., Sequence[object]]


@contextlib.contextmanager
def transfers_without_data() -> Iterator[None]:
    private.shard_arg_handlers[PodArray] = _off_the_pod
    with (
        array_type.on_assembly(runs.run_at, _assemble),
        array_type.compared_by_pmap(PodArray),
        transfers.on_arguments(_shard_args),
        transfers.on_layout_constraint(_laid_out, runtime=True),
        transfers.laid_out_by_a_program(lambda sharding, _: runs.run_at(sharding)),
        wrapped(Names.put_shards, _put_shards),
        wrapped(Names.copy_arrays, _copy_arrays),
        wrapped(Names.reorder_shards, _reorder_shards),
        wrapped(Names.array_result_handler, _result_handler),
    ):
        yield


def _assemble(
    aval: ShapedArray, sharding: Sharding, shards: list[jax.Array], committed: bool
) -> jax.Array:
    put: Callable[..., jax.Array] = private.put_shards
    return put(
        aval, sharding, shards, sharding._addressable_device_assignment, committed
    )


def _value_of(x: object, aval: ShapedArray) -> Value | None:
    """`x` is an array of type `aval`, or one of its shards."""
    if type(x) is PodArray:
        return x.value
    if not is_small(aval) or is_made_up(x):
        return None
    if isinstance(x, jax.Array):  # Moving an array is not reading it.
        x = x.addressable_data(0) if x.is_fully_replicated else x
    return Value(np.array(x, aval.dtype))


def _value_of_shards(
    aval: ShapedArray,
    sharding: Sharding,
    shards: Sequence[object],
    devices: Sequence[jax.Device],
) -> Value | None:
    values = {id(x): _value_of(x, aval) for x in shards}
    # `jnp.full` puts one array on all devices, and so does each of the other hosts.
    only = shards[0] if len(values) == 1 < len(shards) else None
    if type(only) is PodArray and only.value and is_small(aval):
        counts = [a // (b or 1) for a, b in zip(aval.shape, only.shape, strict=True)]
        return Value.derived(lambda shard: np.tile(shard, counts), only.value)
    return joined(aval, sharding, [values[id(x)] for x in shards], devices)


def _shard_args(
    original: _Batched,
    shardings: Sequence[Sharding],
    layouts: Sequence[Layout | None],
    copy_semantics: Sequence[enum.Enum],
    args: Sequence[object],
    canonicalize: bool = True,
) -> list[object]:
    if not any(map(runs.run_at, shardings)):
        placed_args = original(shardings, layouts, copy_semantics, args, canonicalize)
        return list(map(unmarked, placed_args))  # Their next stop is jaxlib.
    plain = (KeepsTheMark, private.ArrayImpl, np.ndarray, np.generic)
    results: list[object] = []
    for sharding, layout, copy, arg in zip(
        shardings, layouts, copy_semantics, args, strict=True
    ):
        x = private.canonicalize_value(arg) if canonicalize else arg
        if isinstance(x, (*plain, int, float, complex)) and runs.run_at(sharding):
            results.append(placed := _placed(x, sharding, layout, copy))
            if is_made_up(arg):  # Its canonical form may have lost the mark.
                placed.value = None
        else:  # JAX unwraps keys and refs, and comes back here with their data.
            results += map(unmarked, original([sharding], [layout], [copy], [x], False))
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
    aval = private.update_aval_with_sharding(jax.typeof(x), sharding)
    if isinstance(x, jax.Array):
        x.block_until_ready()  # This raises if it has been deleted.
    shared: Sequence[Allocation] = ()
    if type(x) is PodArray:
        before = x.sharding
        same_shards = before.is_fully_replicated and sharding.is_fully_replicated
        same_shards = same_shards or moved or before == sharding
        same_shards = same_shards or private.are_hlo_shardings_equal(
            before._to_xla_hlo_sharding(x.ndim), sharding._to_xla_hlo_sharding(x.ndim)
        )
        if not (same_shards or x.is_fully_addressable):
            raise NotImplementedError(
                "Cannot reshard an input that is not fully addressable"
            )
        if same_shards and layout in (None, x.layout):
            layout = x.layout
            in_place = before.memory_kind == sharding.memory_kind
            if before.is_fully_replicated:  # Each device that has a copy keeps it.
                in_place &= not devices_of(before).isdisjoint(devices_of(sharding))
            else:
                in_place &= devices_of(before) <= devices_of(sharding)
            # `donate=True` is only a permission: real devices keep the source too.
            if in_place and copy.name != "ALWAYS_COPY":
                shared = x.allocations
    value = _value_of(x, aval)
    if value and value.is_local and x.sharding != sharding:
        value = None  # This host may now get the shards of others.
    return PodArray(aval, sharding, run=run, layout=layout, value=value, shared=shared)


def _off_the_pod(
    arrays: Sequence[PodArray],
    shardings: Sequence[Sharding],
    layouts: Sequence[Layout | None],
    copy_semantics: Sequence[enum.Enum],
) -> object:
    """Moves arrays to real devices, which reads them."""
    data = [x._value for x in arrays]
    return private.shard_args(shardings, layouts, copy_semantics, data)


def _put_shards(
    original: Callable[..., ArrayImpl],
    aval: ShapedArray,
    sharding: Sharding,
    shards: Sequence[object],
    devices: Sequence[jax.Device],
    committed: bool = True,
    force_copy: bool = False,
    **options: object,
) -> object:
    if (run := runs.run_at(sharding)) is None:
        shards = [x._value if isinstance(x, KeepsTheMark) else x for x in shards]
        array = original(
            aval, sharding, shards, devices, committed, force_copy, **options
        )
        return MadeUpArray(array) if any(map(is_made_up, shards)) else array
    shared: list[Allocation] = []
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
        value=_value_of_shards(aval, sharding, shards, devices),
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
            results += original([unmarked(x)], [devices], [sharding], [copy])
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
        return original(unmarked(x), sharding, copy)
    return _placed(x, sharding, None, copy, moved=True)


def _laid_out(original: _Original, x: jax.Array, *, layout: Layout) -> object:
    """An eager `with_layout_constraint`, which takes only JAX's own array type."""
    if not isinstance(x, KeepsTheMark):
        return original(x, layout=layout)
    return jax.device_put(x, Format(layout, x.sharding))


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
            return private.array_type_in_its_module(aval, sharding, result, committed)
        result.aval, result._sharding, result.is_committed = aval, sharding, committed
        return result

    return _ResultHandler(finish)
