"""Assertions on single numbers and on plain Python values."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import (
    Failure,
    Options,
    assertion,
    check_flags,
)
from faketools._asserts.compare.enforce import enforce
from faketools._asserts.compare.judge import ValueCheck, as_array
from faketools._asserts.compare.rules import (
    Between,
    Close,
    Divisible,
    Rule,
    Typed,
    incomparable,
)
from faketools._jax.unknowns import Aspect, why_unknown
from faketools._util.first_difference import equal, first_difference
from faketools._util.text import brief, show, table

_PLAIN = (int, float, bool)
# Without `float`, since a fake may have made one up.
_ATOMS = frozenset({int, bool, complex, str, bytes, type(None)})
_ARRAYS = (jax.Array, np.ndarray)


def _is_scalar(x: object) -> bool:
    if isinstance(x, (*_ARRAYS, np.generic)):
        real = jnp.floating, jnp.integer, jnp.bool_
        return x.shape == () and any(jnp.issubdtype(x.dtype, kind) for kind in real)
    return isinstance(x, numbers.Real)


def _is_made_up(x: object) -> bool:
    """Whether `x` is a Python float that a fake gave in place of a real value."""
    return type(x) is float and why_unknown(x, Aspect.VALUES) is not None


def _is_plain_number(x: object) -> bool:
    if type(x) is float:  # As `_is_made_up`, without the cost of another call.
        return not why_unknown(x, Aspect.VALUES)
    return type(x) in _PLAIN


def _check_scalar(x: object) -> None:
    if not _is_scalar(x):
        raise Failure(f"expected a real number or an array of rank 0, got {show(x)}")


def _enforce(
    name: str, options: Mapping[str, object], rule: Rule, x: object, *rest: object
) -> None:
    for operand in x, *rest:
        _check_scalar(operand)
    check = ValueCheck(name, options, rule, lambda _: "")
    enforce(check, [[operand] for operand in (x, *rest)], lambda: [""])


@assertion
def assert_scalar(x: object, **options: Unpack[Options]) -> None:
    """Checks that `x` is a real Python or NumPy number, or such an array of rank 0.

    Args:
        x: Anything. Its value is not read.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If it is not.

    Example:
        >>> faketools.assert_scalar(jnp.ones(3).sum())
    """
    if type(x) not in _PLAIN:
        _check_scalar(x)


@assertion
def assert_scalar_in(
    x: Any,
    min_: Any,
    max_: Any,
    included: bool = True,
    **options: Unpack[Options],
) -> None:
    """Checks that a scalar lies in a range.

    Args:
        x: A real number, or an array of rank 0. If it is traced, use `chexify`.
        min_: The lower bound. A Python float is rounded to the dtype of `x`.
        max_: The upper bound, likewise.
        included: Whether `x` may equal a bound.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If `x` is outside the range, is NaN, or is no scalar.

    Example:
        >>> faketools.assert_scalar_in(1.0, 0, 1)
        >>> faketools.assert_scalar_in(1.0, 0, 1, included=False)
        Traceback (most recent call last):
        AssertionError: ...1.0 is not in (0, 1)
    """
    if included is not True:
        check_flags(included=included)
    plain = _is_plain_number(x) and _is_plain_number(min_) and _is_plain_number(max_)
    if not (plain and (min_ <= x <= max_ if included else min_ < x < max_)):
        rule = Between(bool(included), bool(included))
        _enforce("assert_scalar_in", options, rule, x, _weak(min_, x), _weak(max_, x))


@assertion
def assert_scalar_positive(x: Any, **options: Unpack[Options]) -> None:
    """Checks that a scalar is above zero.

    Args:
        x: A real number, or an array of rank 0. If it is traced, use `chexify`.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If it is not, or is NaN, or is no scalar.

    Example:
        >>> faketools.assert_scalar_positive(0.5)
    """
    if not (_is_plain_number(x) and x > 0):
        _enforce("assert_scalar_positive", options, Between(False, None), x, 0, 0)


@assertion
def assert_scalar_non_negative(x: Any, **options: Unpack[Options]) -> None:
    """Checks that a scalar is zero or above.

    Args:
        x: A real number, or an array of rank 0. If it is traced, use `chexify`.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If it is not, or is NaN, or is no scalar.

    Example:
        >>> faketools.assert_scalar_non_negative(0)
    """
    if not (_is_plain_number(x) and x >= 0):
        _enforce("assert_scalar_non_negative", options, Between(True, None), x, 0, 0)


@assertion
def assert_scalar_negative(x: Any, **options: Unpack[Options]) -> None:
    """Checks that a scalar is below zero.

    Args:
        x: A real number, or an array of rank 0. If it is traced, use `chexify`.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If it is not, or is NaN, or is no scalar.

    Example:
        >>> faketools.assert_scalar_negative(-0.5)
    """
    if not (_is_plain_number(x) and x < 0):
        _enforce("assert_scalar_negative", options, Between(None, False), x, 0, 0)


@assertion
def assert_is_divisible(
    numerator: Any, denominator: Any, **options: Unpack[Options]
) -> None:
    """Checks that one number is a whole multiple of another.

    Args:
        numerator: A number, a symbolic size, or an array of rank 0.
        denominator: The same.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If there is a remainder, or `denominator` is 0.

    Example:
        >>> faketools.assert_is_divisible(12, 8)
        Traceback (most recent call last):
        AssertionError: ...12 is not divisible by 8
    """
    a, b = numerator, denominator
    if type(a) is int and type(b) is int and b and not a % b:
        return
    if not any(map(jax.export.is_symbolic_dim, (a, b))):
        _enforce("assert_is_divisible", options, Divisible(), a, b)
    elif a % b != 0:
        raise Failure(f"{a} is not known to be divisible by {b}")


@assertion
def assert_not_both_none(
    first: object, second: object, **options: Unpack[Options]
) -> None:
    """Checks that at least one argument is not None.

    Args:
        first: Anything.
        second: Anything.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If both are None.

    Example:
        >>> faketools.assert_not_both_none(None, 0)
    """
    if first is None and second is None:
        raise Failure("both arguments are None")


@assertion
def assert_exactly_one_is_none(
    first: object, second: object, **options: Unpack[Options]
) -> None:
    """Checks that one argument is None and the other is not.

    Args:
        first: Anything.
        second: Anything.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If both are None, or neither is.

    Example:
        >>> faketools.assert_exactly_one_is_none(None, 0)
    """
    if (first is None) == (second is None):
        raise Failure(f"expected one None, got {show(first)} and {show(second)}")


class _Same(Close):
    """Equality that does not broadcast a scalar."""

    def refusal(self, *operands: Typed) -> str | None:
        a, b = operands
        return "shapes differ" if a.shape != b.shape else super().refusal(a, b)


@assertion
def assert_equal(first: object, second: object, **options: Unpack[Options]) -> None:
    """Checks `first == second`, where arrays are equal if shapes and values are.

    Arrays may be inside containers. As with `==`, NaN equals nothing, and two arrays of
    one element need not have the same shape.

    Args:
        first: Anything.
        second: Anything.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If they differ.
        MisuseError: If `==` gives no single answer, or an array cannot be read.

    Example:
        >>> faketools.assert_equal({"x": jnp.ones(2)}, {"x": np.ones(2)})
        >>> faketools.assert_equal(1, 2)
        Traceback (most recent call last):
        AssertionError: ...1 != 2
    """
    if _is_plain(first) and _is_plain(second) and first == second:
        return
    if any(map(_is_made_up, _leaves_of((first, second)))):
        leaves.refuse_unknown((first, second), Aspect.VALUES)
    paths, columns, unequal = [], [], []
    for path, a, b in _pairs("", first, second):
        if isinstance(a, _ARRAYS) or isinstance(b, _ARRAYS):
            paths.append(path)
            columns.append(_as_arrays(a, b))
        elif not _equal(a, b):
            unequal.append((path, first_difference(a, b)))
    if unequal:
        summary = f"{brief(first)} != {brief(second)}"
        rows = [
            (path + found.path, found._replace(path="").text(" != "))
            for path, found in unequal
        ]
        if rows == [("", summary)]:
            raise Failure(summary)
        if brief(first) == brief(second):
            summary = f"two values that look alike, {brief(first)}, differ"
        raise Failure(summary, *table(rows, len(rows)))
    if paths:
        rule = _Same(equal_nan=False)
        check = ValueCheck("assert_equal", options, rule, lambda _: "arrays differ")
        enforce(check, list(zip(*columns, strict=True)), lambda: paths)


def _is_plain(x: Any) -> bool:
    """Whether `x` is an atom or a flat container of atoms, which `==` can judge."""
    kind = type(x)
    if kind is dict:
        return _ATOMS.issuperset(map(type, x.values()))
    if kind is tuple or kind is list:
        return _ATOMS.issuperset(map(type, x))
    return kind in _ATOMS or _is_plain_number(x)


def _equal(a: object, b: object) -> bool:
    if isinstance(a, np.integer) or isinstance(b, np.integer):
        # NumPy would round the integer to compare it with a float.
        a, b = (x.item() if isinstance(x, np.number) else x for x in (a, b))
    try:
        return bool(a == b)
    except ValueError:
        if type(a) is not type(b) or leaves.children(a):
            return False  # `_pairs` has found their structures to differ.
        raise incomparable(a, b) from None


def _pairs(path: str, a: object, b: object) -> Iterator[tuple[str, object, object]]:
    """Opens matching containers as far as is needed to reach the arrays in them."""
    inside: Any = None
    if isinstance(a, dict) and isinstance(b, dict):
        if a.keys() == b.keys() and _has_arrays([*a.values(), *b.values()]):
            inside = ((f"[{key!r}]", a[key], b[key]) for key in a)
    elif _has_arrays((a, b)):
        ours, theirs = leaves.children(a), leaves.children(b)
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            inside = ((f"[{i}]", x, b[i]) for i, x in enumerate(a))
        elif (
            ours
            and theirs
            and (ours[0].keys(), ours[1]) == (theirs[0].keys(), theirs[1])
        ):
            inside = ((key, x, theirs[0][key]) for key, x in ours[0].items())
    if inside is None and path and _is_bookkeeping(a, b):
        return
    if inside is None:
        yield path, a, b
    else:
        for key, x, y in inside:
            yield from _pairs(path + key, x, y)


def _is_bookkeeping(a: object, b: object) -> bool:
    """Whether two nodes with no leaves and no `==` of their own have one structure."""
    if type(a).__eq__ is not object.__eq__ or jax.tree.leaves(a):
        return False
    return equal(jax.tree.structure(a), jax.tree.structure(b))


def _leaves_of(tree: object) -> list[object]:
    try:
        return jax.tree.leaves(tree)
    except (TypeError, ValueError):  # A dict whose keys cannot be sorted.
        return []


def _has_arrays(tree: object) -> bool:
    return any(isinstance(leaf, _ARRAYS) for leaf in _leaves_of(tree))


def _as_arrays(a: object, b: object) -> tuple[Any, Any]:
    """Does to two operands what `==` would: types Python floats, drops unit axes."""
    x, y = (
        each if isinstance(each, np.ma.MaskedArray) else as_array(each)
        for each in (_weak(a, b), _weak(b, a))
    )
    if x.shape != y.shape and x.size == y.size == 1:
        return x.reshape(()), y.reshape(())
    return x, y


def _weak(x: object, other: object) -> Any:
    """Rounds a Python float as comparing it with `other` would, but not to 0 or inf."""
    dtype = getattr(other, "dtype", None)
    if type(x) is not float or dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        return x
    if _is_made_up(x):  # As an array it would pass for a real value.
        return x
    with np.errstate(all="ignore"):
        rounded = np.asarray(x, dtype)
    return rounded if 0 < abs(float(rounded)) < np.inf else x
