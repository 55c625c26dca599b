"""Tells the programs that a fake has rewritten from those that real devices run."""

import re
from collections.abc import Callable, Sequence
from types import CodeType
from typing import cast

import jax

from faketools._jax.compiled.pmapped import Pmapped
from faketools._jax.tracers import concrete_array_type
from faketools._util.prng_keys import is_key

SCOPE = "faketools_fake_pmap"
"""The named scope of all operations that stand for those of several replicas."""

_IN_SCOPE = re.compile(rf'[/("]{SCOPE}[/)"]')
_ATTRIBUTE = "_faketools_pmapped"
_REPLICA_AXIS = "_faketools_replica_axis"
_outermost_code: set[CodeType] = set()


def mark_as_pmap(function: Callable[..., object], pmapped: Pmapped) -> None:
    """Notes that `function` is what a fake gives to jit in place of pmap's own."""
    _outermost_code.add(function.__code__)
    setattr(function, _ATTRIBUTE, pmapped)


def pmapped_by(function: object) -> Pmapped | None:
    return getattr(function, _ATTRIBUTE, None)


def mark_replicas(leaves: Sequence[object], axes: Sequence[int | None]) -> None:
    """Notes along which axis each array holds the replicas. It is on a hot path."""
    plain = concrete_array_type()
    for leaf, axis in zip(leaves, axes, strict=True):
        if axis is not None and (type(leaf) is plain or _is_keys(leaf)):
            leaf.__dict__[_REPLICA_AXIS] = axis


def _is_keys(leaf: object) -> bool:
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_concrete and is_key(cast(jax.Array, leaf))


def holds_replicas(array: jax.Array) -> bool:
    """Whether it is a faked pmap's result, with all replicas on one device."""
    is_marked = _REPLICA_AXIS in getattr(array, "__dict__", ())
    return is_marked and array.sharding.num_devices == 1


def replica_slices(array: jax.Array) -> list[tuple[slice, ...]]:
    """Returns each replica's index in a faked pmap's result. Other arrays have none."""
    if not holds_replicas(array):
        return []
    axis = vars(array)[_REPLICA_AXIS]
    before, after = (slice(None),) * axis, (slice(None),) * (array.ndim - axis - 1)
    return [(*before, slice(i, i + 1), *after) for i in range(array.shape[axis])]


def is_fake(text: str, definition: str) -> bool:
    """Takes a program's text, and the `name at file:line` of its outermost function."""
    return bool(_IN_SCOPE.search(text)) or any(
        definition.endswith(f"{code.co_filename}:{code.co_firstlineno}")
        for code in _outermost_code
    )
