"""Tells whether replicas that sum a gradient are summing that of the same value.

Under `check_vma`, JAX casts an invariant value to varying where it meets a varying one,
and the backward pass sums over replicas at that point. A Python branch or number can
make the value differ though its type says invariant; the sum would then silently mix
the gradients of different things. So each invariant value carries its origin, a hash of
how it was computed, and replicas must agree on it at that sum.
"""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from faketools._jax import tracing
from faketools._replicas.lockstep.replica import current_replica
from faketools._util.prng_keys import is_key

# Constants are told apart by this many elements, to keep it cheap.
_SAMPLE = 64


def of_value(value: object) -> int:
    value = tracing.without_derivatives(value)
    if isinstance(value, jax.core.Tracer):
        return getattr(value, "origin", 0)
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        return hash(repr(value)) if isinstance(value, int | float | complex) else 0
    if is_key(value) or (isinstance(value, jax.Array) and len(value.devices()) > 1):
        return hash(value.shape)
    return hash(np.asarray(value).flat[:_SAMPLE].tobytes())


def of_result(name: str, params: Mapping[str, object], args: Sequence[object]) -> int:
    # Other parameters, such as callbacks, may be a new object in each replica.
    plain = [param for param in params.values() if isinstance(param, int | tuple)]
    return hash((name, *plain, *map(of_value, args)))


def of_cast(value: object) -> int | None:
    """Returns the origin of a value that a replica differentiates and casts."""
    if current_replica() and tracing.has_derivative(value):
        return of_value(value)
    return None
