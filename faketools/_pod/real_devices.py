"""Keeps the mark on made-up values that a dry run hands to real devices, such as a CPU.

They are moved and computed with as usual, and each array that results is marked.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import Sharding

from faketools._jax.hooks import array_type, transfers
from faketools._jax.hooks.launching import on_launch
from faketools._jax.names import private
from faketools._pod.array import PodArray
from faketools._pod.known.made_up import MadeUpArray, is_made_up, unmarked
from faketools._util.prng_keys import is_key

_Batched = Callable[..., Sequence[object]]


@contextlib.contextmanager
def made_up_values_marked() -> Iterator[None]:
    _register()
    with (
        transfers.on_device_puts(_put),
        on_launch(_launch),
        array_type.on_assembly_from(MadeUpArray, _assemble),
    ):
        yield


@functools.cache
def _register() -> None:
    array_type.register(MadeUpArray)
    private.shard_arg_handlers[MadeUpArray] = _place


def _place(
    arrays: Sequence[MadeUpArray], *where_and_how: Sequence[object]
) -> Sequence[object]:
    return list(private.shard_args(*where_and_how, list(map(unmarked, arrays))))


def _put(original: _Batched, *values: object, **options: object) -> list[object]:
    pairs = zip(values, original(*values, **options), strict=True)
    return [each for value, result in pairs for each in _made_from([value], [result])]


def _launch(original: _Batched, launcher: object, *args: object) -> list[object]:
    return _made_from(args, original(launcher, *args))


def _assemble(
    aval: ShapedArray, sharding: Sharding, shards: list[jax.Array], committed: bool
) -> jax.Array:
    real = list(map(unmarked, shards))
    return MadeUpArray(private.ArrayImpl(aval, sharding, real, committed))


def _made_from(sources: Sequence[object], results: Sequence[object]) -> list[object]:
    """Marks the results on real devices, if one of their sources has no true data."""
    # The pod's own results are left first, since asking for data may compute it.
    if any(map(_is_real, results)) and any(map(_has_no_data, sources)):
        return [_marked(each) if _is_real(each) else each for each in results]
    return list(results)


def _is_real(value: object) -> bool:
    return type(getattr(value, "_base_array", value)) is private.ArrayImpl


def _has_no_data(value: object) -> bool:
    array = getattr(value, "_base_array", value)
    return array.data() is None if type(array) is PodArray else is_made_up(array)


def _marked(array: Any) -> object:
    if not is_key(array):
        return MadeUpArray(array)
    array._base_array = MadeUpArray(array._base_array)
    return array
