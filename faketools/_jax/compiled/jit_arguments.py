"""What jit and pmap keep to themselves about the arguments of a function."""

from collections.abc import Mapping, Sequence
from typing import Any

# The mesh axis of a pmap without `axis_name`. It is part of each result's type.
UNNAMED_PMAP_AXIS = "_internal_pmap_axis_name"


def is_jitted(function: Any) -> bool:
    # A wrapper made with `functools.wraps` has the attribute but not the methods.
    return hasattr(function, "_jit_info") and hasattr(type(function), "lower")


def dynamic_arguments(
    jitted: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[int], list[str]]:
    """Returns the positions and the keywords of the arguments that are not static."""
    info = jitted._jit_info
    static = {i + len(args) if i < 0 else i for i in info.static_argnums}
    return (
        [i for i in range(len(args)) if i not in static],
        [name for name in kwargs if name not in info.static_argnames],
    )
