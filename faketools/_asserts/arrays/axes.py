"""Assertions on the size of one axis."""

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.common.leaves import answers_in, shape_of
from faketools._asserts.common.shape_patterns import NOT_AN_ARRAY, checked_index
from faketools._util.text import brief, describe


def _size(tensor: Any, axis: int) -> Any:
    shape = shape_of(tensor)
    if shape is None:
        try:
            shape = np.shape(tensor) or None  # A nested list.
        except ValueError:
            shape = None
    if shape is None:
        raise Failure(f"{describe(tensor)} {NOT_AN_ARRAY}")
    try:
        return shape[checked_index("axis", axis)]
    except IndexError:
        raise Failure(f"{describe(tensor)} has no axis {axis}") from None


def _failure(tensor: Any, axis: int, wanted: str) -> Failure:
    size = _size(tensor, axis)
    return Failure(
        f"axis {axis} of {describe(tensor)} has size {size}, expected {wanted}"
    )


@assertion
def assert_axis_dimension_comparator(
    tensor: Any,
    axis: int,
    pass_fn: Callable[[int], bool],
    error_string: str,
    **options: Unpack[Options],
) -> None:
    """Checks `pass_fn(tensor.shape[axis])`; `error_string` says what that demands."""
    if not callable(pass_fn):
        raise Misuse(f"pass_fn must be a function, got {brief(pass_fn)}.")
    if not all(answers_in(pass_fn(_size(tensor, axis)))):
        raise _failure(tensor, axis, error_string)


@assertion
def assert_axis_dimension(
    tensor: Any, axis: int, expected: int, **options: Unpack[Options]
) -> None:
    """Checks `tensor.shape[axis] == expected`."""
    if _size(tensor, axis) != expected:
        raise _failure(tensor, axis, brief(expected))


@assertion
def assert_axis_dimension_gt(
    tensor: Any, axis: int, val: int, **options: Unpack[Options]
) -> None:
    """Checks `tensor.shape[axis] > val`."""
    if not _size(tensor, axis) > val:
        raise _failure(tensor, axis, f"more than {val}")


@assertion
def assert_axis_dimension_gteq(
    tensor: Any, axis: int, val: int, **options: Unpack[Options]
) -> None:
    """Checks `tensor.shape[axis] >= val`."""
    if not _size(tensor, axis) >= val:
        raise _failure(tensor, axis, f"at least {val}")


@assertion
def assert_axis_dimension_lt(
    tensor: Any, axis: int, val: int, **options: Unpack[Options]
) -> None:
    """Checks `tensor.shape[axis] < val`."""
    if not _size(tensor, axis) < val:
        raise _failure(tensor, axis, f"less than {val}")


@assertion
def assert_axis_dimension_lteq(
    tensor: Any, axis: int, val: int, **options: Unpack[Options]
) -> None:
    """Checks `tensor.shape[axis] <= val`."""
    if not _size(tensor, axis) <= val:
        raise _failure(tensor, axis, f"at most {val}")
