"""Says why the values of a leaf cannot be read, before an assertion tries to."""

import enum
import numbers

import jax
import numpy as np

_PLAIN_VALUES = (np.ndarray, np.generic, numbers.Number, str, bytes, enum.Enum)

DELETED = "was deleted, perhaps by donation"


def why_unreadable(leaf: object) -> str | None:
    """Returns None for a finished array, a plain value or a callable."""
    if isinstance(leaf, jax.core.Tracer):
        return "is traced, so its shards do not exist yet: assert on the result"
    if isinstance(leaf, jax.Array):
        return DELETED if leaf.is_deleted() else None
    if isinstance(leaf, jax.Ref):
        return "is a Ref: pass ref[...]"
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return "has no values"
    if isinstance(leaf, _PLAIN_VALUES) or callable(leaf):
        return None
    return "could hide arrays: register its class as a pytree, or leave it out"
