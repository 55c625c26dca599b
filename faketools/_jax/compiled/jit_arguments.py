"""What jit and pmap keep to themselves about the arguments of a function."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeGuard

import jax

# The mesh axis of a pmap without `axis_name`. It is part of each result's type.
UNNAMED_PMAP_AXIS = "_internal_pmap_axis_name"


class _JitInfo(Protocol):
    static_argnums: tuple[int, ...]
    static_argnames: tuple[str, ...]


class Jitted(jax.stages.Wrapped, Protocol):
    _jit_info: _JitInfo


def is_jitted(function: object) -> TypeGuard[Jitted]:
    # A wrapper made with `functools.wraps` has the attribute but not the methods.
    return hasattr(function, "_jit_info") and hasattr(type(function), "lower")


def dynamic_arguments(
    jitted: Jitted, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[int], list[str]]:
    """Returns the positions and the keywords of the arguments that are not static."""
    info = jitted._jit_info
    static = {i + len(args) if i < 0 else i for i in info.static_argnums}
    return (
        [i for i in range(len(args)) if i not in static],
        [name for name in kwargs if name not in info.static_argnames],
    )
