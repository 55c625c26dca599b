"""Assertions on shapes, ranks and sizes. They read no values, so they work in jit."""

import math
from collections.abc import Callable, Collection, Sequence, Set
from types import EllipsisType
from typing import Any, Unpack

from faketools._asserts.common import shape_patterns
from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.common.leaves import shape_of
from faketools._asserts.common.shape_patterns import (
    NOT_AN_ARRAY,
    ShapePattern,
    Size,
    shape_matches,
)
from faketools._util.text import brief, describe

_LISTS = (list, tuple)


@assertion
def assert_shape(
    inputs: Any,
    expected_shapes: ShapePattern
    | Sequence[ShapePattern | EllipsisType]
    | EllipsisType,
    **options: Unpack[Options],
) -> None:
    """Checks the shape of an array, or of each array in a list.

    Args:
        inputs: An array, a number, anything with a `shape`, or a list of them.
        expected_shapes: One shape for all inputs, or a list with one for each. In a
            shape, None is any size, a set is a choice of sizes, and `...` is any number
            of axes.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If a shape does not match, or an input is no array.
        MisuseError: If a shape is malformed, or the lists differ in length.

    Example:
        >>> x = jnp.ones((2, 3))
        >>> faketools.assert_shape(x, (None, {1, 3}))
        >>> faketools.assert_shape([x, x[0]], (..., 3))
        >>> faketools.assert_shape(x, (3, 2))
        Traceback (most recent call last):
        AssertionError: ...has shape (2, 3), expected (3, 2)
    """
    wanted: Any = expected_shapes
    shape = getattr(inputs, "shape", None)
    if type(shape) is tuple and type(wanted) in _LISTS:
        try:
            if shape == wanted or shape_matches(shape, wanted):
                return
        except ValueError:  # An array in place of a size, which is explained below.
            pass
    elif type(inputs) in _LISTS and inputs and _all_have_shapes(inputs, wanted):
        return
    if wanted is ...:
        wanted = (...,)
    elif not isinstance(wanted, _LISTS):
        shape_patterns.check_pattern(wanted)
    each = False  # Whether there is a shape for each input, and not one for all.
    for entry in wanted:
        if entry is not ...:
            each = isinstance(entry, _LISTS)
            break
    each = each or (type(inputs) in _LISTS and not inputs and wanted == [])
    shape_patterns.check_inputs(
        *shape_patterns.paired(inputs, wanted, each), shape_problem
    )


def _all_have_shapes(inputs: Any, wanted: Any) -> bool:
    """A quick test for exact shapes. If it says no, the patterns may still match."""
    try:
        if wanted and type(wanted[0]) is tuple:
            return [x.shape for x in inputs] == list(wanted)
        for x in inputs:
            if x.shape != wanted:
                return False
    except (AttributeError, LookupError, TypeError, ValueError):
        return False
    return True


def shape_problem(x: object, pattern: Any) -> str | None:
    shape = shape_of(x)
    if shape is None:
        return NOT_AN_ARRAY
    if pattern is ... or (
        isinstance(pattern, _LISTS) and shape_matches(shape, pattern)
    ):
        return None
    shape_patterns.check_pattern(pattern)
    return f"has shape {shape}, expected {shape_patterns.text(pattern)}"


@assertion
def assert_rank(
    inputs: Any,
    expected_ranks: int | Set[int] | Sequence[int | Set[int]],
    **options: Unpack[Options],
) -> None:
    """Checks the number of axes of an array, or of each array in a list.

    Args:
        inputs: An array, a number, anything with a `shape`, or a list of them.
        expected_ranks: A rank or a set of ranks for all inputs, or a list with one for
            each.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If a rank does not match, or an input is no array.
        MisuseError: If a rank is no integer, or the lists differ in length.

    Example:
        >>> faketools.assert_rank([jnp.ones((2, 3)), 1.0], [2, {0, 1}])
    """
    shape, kind = getattr(inputs, "shape", None), type(expected_ranks)
    wanted: Any = expected_ranks
    if type(shape) is tuple and (
        len(shape) == wanted if kind is int else kind is set and len(shape) in wanted
    ):
        return
    if type(inputs) is list and inputs and (kind is list or kind is int):
        try:
            ranks = [len(x.shape) for x in inputs]
            if ranks == (wanted if kind is list else [wanted] * len(ranks)):
                return
        except (AttributeError, TypeError, ValueError):  # Sorted out below.
            pass
    each = isinstance(wanted, (list, tuple, range))
    shape_patterns.check_inputs(
        *shape_patterns.paired(inputs, wanted, each), _rank_problem
    )


def _rank_problem(x: object, wanted: Any) -> str | None:
    shape = shape_of(x)
    if shape is None:
        return NOT_AN_ARRAY
    wildcard = wanted is None or wanted is ...
    if not wildcard and shape_patterns.size_matches(len(shape), wanted):
        return None
    if not all(
        map(shape_patterns.is_size, wanted if isinstance(wanted, Set) else [wanted])
    ):
        raise Misuse(
            f"a rank must be an integer or a set of them, got {brief(wanted)}."
        )
    return f"has rank {len(shape)}, expected {brief(wanted)}"


@assertion
def assert_size(
    inputs: Any,
    expected_sizes: Size | Sequence[Size | Sequence[int]],
    **options: Unpack[Options],
) -> None:
    """Checks the number of elements of an array, or of each array in a list.

    Args:
        inputs: An array, a number, anything with a `shape`, or a list of them.
        expected_sizes: A size or a set of sizes for all inputs, or a list with one for
            each, in which None or `...` is any size.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If a size does not match, or an input is no array.
        MisuseError: If a size is no integer, or the lists differ in length.

    Example:
        >>> faketools.assert_size(jnp.ones((2, 3)), 6)
    """
    if type(expected_sizes) is int:
        shape = getattr(inputs, "shape", None)
        if type(shape) is tuple and math.prod(shape) == expected_sizes:
            return
    elif expected_sizes is None or expected_sizes is ...:
        raise Misuse(
            f"the expected size is {expected_sizes}, so nothing would be checked."
        )
    each = isinstance(expected_sizes, _LISTS)
    shape_patterns.check_inputs(
        *shape_patterns.paired(inputs, expected_sizes, each), _size_problem
    )


def _size_problem(x: object, wanted: Any) -> str | None:
    shape = shape_of(x)
    if shape is None:
        return NOT_AN_ARRAY
    if isinstance(wanted, _LISTS):
        wanted = set(wanted)
    if shape_patterns.size_matches(math.prod(shape), wanted):
        return None
    shape_patterns.check_size(wanted)
    return f"has size {math.prod(shape)}, expected {brief(wanted)}"


def _check_alike(
    inputs: object, what: str, view: Callable[[tuple[int, ...]], object]
) -> None:
    """Fails unless `view(shape)` is the same for all inputs."""
    arrays = shape_patterns.collected(inputs)
    seen = [None if (s := shape_of(x)) is None else view(s) for x in arrays]
    if None in seen:
        problems = {i: NOT_AN_ARRAY for i, each in enumerate(seen) if each is None}
    elif seen.count(seen[0]) == len(seen):
        return
    else:
        first = f"input 0, {describe(arrays[0])}, has {seen[0]}"
        problems = {
            i: f"has {what} {each}, but {first}"
            for i, each in enumerate(seen)
            if each != seen[0]
        }
    raise shape_patterns.inputs_failure(arrays, problems)


@assertion
def assert_equal_shape(
    inputs: Collection[object],
    *,
    dims: int | Sequence[int] | None = None,
    **options: Unpack[Options],
) -> None:
    """Checks that the arrays in a list have one shape.

    Args:
        inputs: A list of arrays, numbers or anything with a `shape`.
        dims: The axis or axes to compare. By default, all.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the shapes differ.
        MisuseError: If `inputs` is no list, or it or `dims` is empty.

    Example:
        >>> x, y = jnp.ones((2, 3)), jnp.ones((2, 4))
        >>> faketools.assert_equal_shape([x, y], dims=0)
        >>> faketools.assert_equal_shape([x, y])
        Traceback (most recent call last):
        AssertionError: ...1 of 2 inputs do not match...
    """
    if dims is None:
        return _check_alike(inputs, "shape", tuple)
    several = (
        isinstance(dims, (list, tuple, range, set)) or getattr(dims, "shape", ()) != ()
    )
    axes: Any = dims if several else (dims,)
    if not len(axes):
        raise Misuse("dims is empty, so nothing would be checked.")

    def view(shape: tuple[int, ...]) -> list[int]:
        try:
            return [shape[axis] for axis in axes]
        except (IndexError, TypeError):
            raise Misuse(f"dims={brief(dims)} are not axes of shape {shape}.") from None

    return _check_alike(inputs, "selected sizes", view)


@assertion
def assert_equal_shape_prefix(
    inputs: Collection[object], prefix_len: int, **options: Unpack[Options]
) -> None:
    """Checks that the arrays in a list agree on `shape[:prefix_len]`.

    Args:
        inputs: A list of arrays, numbers or anything with a `shape`.
        prefix_len: How many leading axes to compare. A negative number stands for all
            but that many trailing axes.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the sizes differ.
        MisuseError: If `inputs` is no list, or a negative length leaves no axis.

    Example:
        >>> faketools.assert_equal_shape_prefix([jnp.ones((8, 3)), jnp.ones(8)], 1)
    """
    length = shape_patterns.checked_index("prefix_len", prefix_len)
    _check_alike(inputs, "prefix", lambda shape: shape[:length])
    if length < 0:
        _refuse_no_axes(inputs, "prefix_len", length)


@assertion
def assert_equal_shape_suffix(
    inputs: Collection[object], suffix_len: int, **options: Unpack[Options]
) -> None:
    """Checks that the arrays in a list agree on their last axes.

    Args:
        inputs: A list of arrays, numbers or anything with a `shape`.
        suffix_len: How many trailing axes to compare. A negative number stands for all
            but that many leading axes.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the sizes differ.
        MisuseError: If `inputs` is no list, or a negative length leaves no axis.

    Example:
        >>> faketools.assert_equal_shape_suffix([jnp.ones((8, 3)), jnp.ones(3)], 1)
    """
    length = shape_patterns.checked_index("suffix_len", suffix_len)
    _check_alike(inputs, "suffix", lambda shape: shape[-length:] if length else ())
    if length < 0:
        _refuse_no_axes(inputs, "suffix_len", length)


def _refuse_no_axes(inputs: Collection[object], name: str, length: int) -> None:
    """A negative length counts the axes to leave out, which may be all of them."""
    first = next(iter(inputs))
    if len(shape_of(first) or ()) <= -length:
        raise Misuse(
            f"{name}={length} leaves no axis of {describe(first)}, so nothing would "
            "be checked."
        )


@assertion
def assert_equal_rank(inputs: Collection[object], **options: Unpack[Options]) -> None:
    """Checks that the arrays in a list have the same number of axes.

    Args:
        inputs: A list of arrays, numbers or anything with a `shape`.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the ranks differ.
        MisuseError: If `inputs` is empty, or is an array and not a list.

    Example:
        >>> faketools.assert_equal_rank([jnp.ones((2, 3)), jnp.ones((5, 1))])
    """
    _check_alike(inputs, "rank", len)


@assertion
def assert_equal_size(inputs: Collection[object], **options: Unpack[Options]) -> None:
    """Checks that the arrays in a list have the same number of elements.

    Args:
        inputs: A list of arrays, numbers or anything with a `shape`.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the sizes differ.
        MisuseError: If `inputs` is empty, or is an array and not a list.

    Example:
        >>> faketools.assert_equal_size([jnp.ones((2, 3)), jnp.ones(6)])
    """
    _check_alike(inputs, "size", math.prod)


@assertion
def assert_is_broadcastable(
    shape_a: Sequence[int], shape_b: Sequence[int], **options: Unpack[Options]
) -> None:
    """Checks that an array of one shape can be broadcast to another.

    Args:
        shape_a: The shape to broadcast.
        shape_b: The shape to broadcast it to.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If it cannot.
        MisuseError: If an argument is not a tuple or a list.

    Example:
        >>> faketools.assert_is_broadcastable((1, 3), (5, 2, 3))
    """
    for shape in shape_a, shape_b:
        if not isinstance(shape, _LISTS):
            raise Misuse(f"expected shapes, such as x.shape, got {describe(shape)}.")
    axis = len(shape_b) - len(shape_a)
    for size in shape_a:
        if axis < 0 or (size != 1 and size != shape_b[axis]):
            raise Failure(f"{brief(shape_a)} does not broadcast to {brief(shape_b)}")
        axis += 1
