"""Assertions on the values of a tree's leaves."""

from collections.abc import Mapping, Sequence
from typing import Unpack

import jax

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Options, assertion, check_flags
from faketools._asserts.compare.enforce import enforce, plain
from faketools._asserts.compare.judge import ValueCheck
from faketools._asserts.compare.rules import (
    Close,
    Finite,
    Rule,
    WithinUlps,
    checked_tolerance,
)
from faketools._util.first_difference import captured_arrays, holds_arrays

_FINITE = Finite()


@assertion
def assert_tree_all_finite(tree_like: object, **options: Unpack[Options]) -> None:
    """Checks that no leaf holds a NaN or an infinity, on any device.

    Args:
        tree_like: A pytree. Strings and keys in it are passed over. Of a function or
            a partial, the arrays that it has captured are checked.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If an element is not finite. The message has its path and index.
        MisuseError: If values cannot be read, as of a deleted array or a
            `ShapeDtypeStruct`, or an argument is wrong.
        RuntimeError: If the values are traced and `chexify` is not in use.

    Example:
        >>> faketools.assert_tree_all_finite({"loss": jnp.array([0.5, jnp.inf])})
        Traceback (most recent call last):
        AssertionError: ...first at [1]: inf
    """
    flat = jax.tree_util.tree_leaves(tree_like)
    for x in map(plain, flat):  # The common case, without the cost of setting up.
        if x is None or x.dtype.kind not in "fiub" or not _FINITE.holds_everywhere(x):
            break
    else:
        return
    captured = [
        (i, path, array)
        for i, leaf in enumerate(flat)
        if leaves.is_structure(leaf)
        for path, array in captured_arrays(leaf)
    ]
    # A model that is no pytree is callable too, but its weights must not be skipped.
    flat = [
        0 if kept is None and not holds_arrays(leaf) else leaf
        for leaf, kept in zip(flat, leaves.measured(tree_like), strict=True)
    ]
    flat += [array for *_, array in captured]

    def summary(bad: list[int]) -> str:
        return f"{len(bad)} of {len(flat)} leaves are not finite"

    def labels() -> list[str]:
        paths = leaves.paths(tree_like)
        return paths + [paths[i] + path for i, path, _ in captured]

    check = ValueCheck("assert_tree_all_finite", options, _FINITE, summary)
    enforce(check, [flat], labels)


@assertion
def assert_trees_all_equal(
    *trees: object,
    strict: bool = False,
    equal_nan: bool = True,
    **options: Unpack[Options],
) -> None:
    """Checks that trees have one structure and exactly equal values.

    Args:
        *trees: Two or more pytrees. Callable leaves must be equal.
        strict: If true, dtypes must be equal, and a scalar does not broadcast.
        equal_nan: Whether NaN equals NaN.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the structures or any values differ.
        MisuseError: If values cannot be read, as of a deleted array or a
            `ShapeDtypeStruct`, or an argument is wrong.
        RuntimeError: If the values are traced and `chexify` is not in use.

    Example:
        >>> faketools.assert_trees_all_equal({"w": jnp.ones(2)}, {"w": np.ones(2)})
    """
    check_flags(strict=strict, equal_nan=equal_nan)
    rule = Close(equal_nan=bool(equal_nan), strict=bool(strict))
    _compare("assert_trees_all_equal", options, rule, "", trees)


@assertion
def assert_trees_all_close(
    *trees: object,
    rtol: float = 1e-06,
    atol: float = 0.0,
    strict: bool = False,
    equal_nan: bool = True,
    **options: Unpack[Options],
) -> None:
    """Checks `|first - other| <= atol + rtol * |other|` for each later tree.

    Args:
        *trees: Two or more pytrees. Callable leaves must be equal.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        strict: If true, dtypes must be equal, and a scalar does not broadcast.
        equal_nan: Whether NaN equals NaN.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the structures differ or values are not close. The message
            has the worst element of each leaf.
        MisuseError: If values cannot be read, as of a deleted array or a
            `ShapeDtypeStruct`, or an argument is wrong.
        RuntimeError: If the values are traced and `chexify` is not in use.

    Example:
        >>> a, b = {"w": jnp.array([1.0, 2.0])}, {"w": jnp.array([1.0, 2.5])}
        >>> faketools.assert_trees_all_close(a, b, atol=0.5)
        >>> faketools.assert_trees_all_close(a, b)
        Traceback (most recent call last):
        AssertionError: ...worst at [1]: 2.0 vs 2.5
    """
    check_flags(strict=strict, equal_nan=equal_nan)
    rtol, atol = checked_tolerance("rtol", rtol), checked_tolerance("atol", atol)
    rule = Close(rtol, atol, bool(equal_nan), bool(strict))
    settings = f" (rtol={rtol:g}, atol={atol:g})"
    _compare("assert_trees_all_close", options, rule, settings, trees)


@assertion
def assert_trees_all_close_ulp(
    *trees: object,
    maxulp: int = 1,
    equal_nan: bool = True,
    **options: Unpack[Options],
) -> None:
    """Checks that floats are at most `maxulp` representable numbers apart.

    Shapes must be equal. Two dtypes are compared in the wider one. Infinities, and
    leaves that are not floats, must be equal.

    Args:
        *trees: Two or more pytrees. Callable leaves must be equal.
        maxulp: The distance allowed, in units in the last place.
        equal_nan: Whether NaN equals NaN.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the structures differ or values are further apart.
        MisuseError: If values cannot be read, as of a deleted array or a
            `ShapeDtypeStruct`, or an argument is wrong.
        RuntimeError: If the values are traced and `chexify` is not in use.

    Example:
        >>> x = np.float32(1)
        >>> faketools.assert_trees_all_close_ulp(x, np.nextafter(x, np.float32(2)))
    """
    check_flags(equal_nan=equal_nan)
    rule = WithinUlps(checked_tolerance("maxulp", maxulp), bool(equal_nan))
    settings = f" (maxulp={rule.maxulp:g})"
    _compare("assert_trees_all_close_ulp", options, rule, settings, trees)


def _compare(
    name: str,
    options: Mapping[str, object],
    rule: Rule,
    settings: str,
    trees: Sequence[object],
) -> None:
    first, *others = leaves.flatten_alike(trees)
    count = len(first)

    def summary(bad: list[int]) -> str:
        differing = len({row % count for row in bad})
        return f"{differing} of {count} leaves differ{settings}"

    columns = [first * len(others), [leaf for tree in others for leaf in tree]]
    enforce(
        ValueCheck(name, options, rule, summary),
        columns,
        lambda: leaves.pair_labels(trees),
    )
