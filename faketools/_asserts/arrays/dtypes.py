"""`assert_type`."""

import functools
from collections.abc import Set
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from faketools._asserts.common import shape_patterns
from faketools._asserts.common.assertion import Misuse, Options, assertion
from faketools._asserts.common.leaves import dtype_of
from faketools._util.text import brief

_KINDS = {float: jnp.floating, int: jnp.integer, complex: jnp.complexfloating}


@assertion
def assert_type(inputs: Any, expected_types: Any, **options: Unpack[Options]) -> None:
    """Checks the dtype of an array or number, or of each one in a list.

    Args:
        inputs: An array, a number, a dtype, anything with a `dtype`, or a list of them.
        expected_types: One type for all inputs, or a list with one for each. `float`,
            `int`, `complex` and abstract types such as `jnp.inexact` or
            `jax.dtypes.prng_key` stand for every dtype of their kind. A set is a
            choice.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If a dtype does not match, or an input is no array.
        MisuseError: If a type is no dtype, or the lists differ in length.

    Example:
        >>> faketools.assert_type([jnp.ones(2), 7], [jnp.float32, int])
        >>> faketools.assert_type(jnp.ones(2), int)
        Traceback (most recent call last):
        AssertionError: ...has dtype float32, expected int
    """
    each = isinstance(expected_types, (list, tuple))
    try:
        if type(inputs) is not list and type(inputs) is not tuple:
            if not each and _matches(inputs.dtype, expected_types):
                return
        elif inputs and (not each or len(inputs) == len(expected_types)):
            for i, x in enumerate(inputs):
                if not _matches(x.dtype, expected_types[i] if each else expected_types):
                    break
            else:
                return
    except (AttributeError, TypeError):  # A number, a set or a mistake: see below.
        pass
    shape_patterns.check_inputs(
        *shape_patterns.paired(inputs, expected_types, each), _problem
    )


def _problem(x: object, wanted: Any) -> str | None:
    dtype = dtype_of(x)
    if dtype is None:
        if not isinstance(x, np.dtype | type(jnp.float32)):
            return shape_patterns.NOT_AN_ARRAY
        dtype = np.dtype(x)
    choices = (
        wanted if type(wanted) is not type and isinstance(wanted, Set) else [wanted]
    )
    try:
        for choice in choices:
            if _matches(dtype, choice):
                return None
    except TypeError:
        raise Misuse(
            f"expected a dtype or a kind of dtype, got {brief(wanted)}."
        ) from None
    names = sorted(getattr(choice, "__name__", str(choice)) for choice in choices)
    return f"has dtype {dtype}, expected {' or '.join(names)}"


@functools.lru_cache(maxsize=1024, typed=True)
def _matches(dtype: Any, wanted: Any) -> bool:
    if wanted is None or dtype is None:
        raise TypeError("NumPy would take None for float64.")
    if isinstance(wanted, type):
        wanted = _KINDS.get(wanted, wanted)
        if issubclass(wanted, np.generic):
            return bool(jnp.issubdtype(dtype, wanted))
        if wanted is not object and np.dtype(wanted) == np.dtype(object):
            raise TypeError("NumPy would take any class for `object`.")
    elif jnp.issubdtype(wanted, jax.dtypes.extended):
        return bool(dtype == wanted)
    if wanted in (str, bytes):
        return bool(jnp.issubdtype(dtype, np.dtype(wanted).type))
    return bool(dtype == np.dtype(wanted))
