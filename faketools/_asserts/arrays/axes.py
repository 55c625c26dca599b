"""Assertions on the size of one axis."""

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.common.leaves import answers_in, shape_of
from faketools._asserts.common.shape_patterns import NOT_AN_ARRAY, checked_index
from faketools._util.text import brief, describe


def _size(tensor: Any, axis: int) -> int:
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


def _failure(tensor: object, axis: int, wanted: str) -> Failure:
    size = _size(tensor, axis)
    return Failure(
        f"axis {axis} of {describe(tensor)} has size {size}, expected {wanted}"
    )


@assertion
def assert_axis_dimension_comparator(
    tensor: object,
    axis: int,
    pass_fn: Callable[[int], bool],
    error_string: str,
    **options: Unpack[Options],
) -> None:
    """Checks the size of one axis with a test of your own.

    Args:
        tensor: An array, or anything with a `shape`.
        axis: The axis. A negative one counts from the end.
        pass_fn: Takes the size, and says whether it is right.
        error_string: What the test requires, for the message.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the test fails, or there is no such axis.
        MisuseError: If `pass_fn` is not a function.

    Example:
        >>> even = lambda size: size % 2 == 0
        >>> faketools.assert_axis_dimension_comparator(jnp.ones(3), 0, even, "even")
        Traceback (most recent call last):
        AssertionError: ...axis 0 of f32[3] has size 3, expected even
    """
    if not callable(pass_fn):
        raise Misuse(f"pass_fn must be a function, got {brief(pass_fn)}.")
    if not all(answers_in(pass_fn(_size(tensor, axis)))):
        raise _failure(tensor, axis, error_string)


@assertion
def assert_axis_dimension(
    tensor: object, axis: int, expected: int, **options: Unpack[Options]
) -> None:
    """Checks `tensor.shape[axis] == expected`.

    Args:
        tensor: An array, or anything with a `shape`.
        axis: The axis. A negative one counts from the end.
        expected: The size.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the size differs, or there is no such axis.

    Example:
        >>> faketools.assert_axis_dimension(jnp.ones((2, 3)), -1, 3)
    """
    if _size(tensor, axis) != expected:
        raise _failure(tensor, axis, brief(expected))


@assertion
def assert_axis_dimension_gt(
    tensor: object, axis: int, val: int, **options: Unpack[Options]
) -> None:
    """Checks `tensor.shape[axis] > val`.

    Args:
        tensor: An array, or anything with a `shape`.
        axis: The axis. A negative one counts from the end.
        val: The lower bound, which is excluded.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the size is out of bounds, or there is no such axis.

    Example:
        >>> faketools.assert_axis_dimension_gt(jnp.ones((2, 3)), 1, 2)
    """
    if not _size(tensor, axis) > val:
        raise _failure(tensor, axis, f"more than {val}")


@assertion
def assert_axis_dimension_gteq(
    tensor: object, axis: int, val: int, **options: Unpack[Options]
) -> None:
    """Checks `tensor.shape[axis] >= val`.

    Args:
        tensor: An array, or anything with a `shape`.
        axis: The axis. A negative one counts from the end.
        val: The lower bound, which is included.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the size is out of bounds, or there is no such axis.

    Example:
        >>> faketools.assert_axis_dimension_gteq(jnp.ones((2, 3)), 1, 3)
    """
    if not _size(tensor, axis) >= val:
        raise _failure(tensor, axis, f"at least {val}")


@assertion
def assert_axis_dimension_lt(
    tensor: object, axis: int, val: int, **options: Unpack[Options]
) -> None:
    """Checks `tensor.shape[axis] < val`.

    Args:
        tensor: An array, or anything with a `shape`.
        axis: The axis. A negative one counts from the end.
        val: The upper bound, which is excluded.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the size is out of bounds, or there is no such axis.

    Example:
        >>> faketools.assert_axis_dimension_lt(jnp.ones((2, 3)), 1, 4)
    """
    if not _size(tensor, axis) < val:
        raise _failure(tensor, axis, f"less than {val}")


@assertion
def assert_axis_dimension_lteq(
    tensor: object, axis: int, val: int, **options: Unpack[Options]
) -> None:
    """Checks `tensor.shape[axis] <= val`.

    Args:
        tensor: An array, or anything with a `shape`.
        axis: The axis. A negative one counts from the end.
        val: The upper bound, which is included.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the size is out of bounds, or there is no such axis.

    Example:
        >>> faketools.assert_axis_dimension_lteq(jnp.ones((2, 3)), 1, 3)
    """
    if not _size(tensor, axis) <= val:
        raise _failure(tensor, axis, f"at most {val}")
