"""Assertions on the values of a tree's leaves."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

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

_FINITE = Finite()


@assertion
def assert_tree_all_finite(tree_like: Any, **options: Unpack[Options]) -> None:
    """Checks that no leaf holds a NaN or an infinity, on any device."""
    flat = jax.tree_util.tree_leaves(tree_like)
    for x in map(plain, flat):  # The common case, without the cost of setting up.
        if x is None or x.dtype.kind not in "fiub" or not _FINITE.holds_everywhere(x):
            break
    else:
        return
    count = len(flat)
    flat = [0 if leaf is None else leaf for leaf in leaves.measured(tree_like)]

    def summary(bad: list[int]) -> str:
        return f"{len(bad)} of {count} leaves are not finite"

    check = ValueCheck("assert_tree_all_finite", options, _FINITE, summary)
    enforce(check, [flat], lambda: leaves.paths(tree_like))


@assertion
def assert_trees_all_equal(
    *trees: Any,
    strict: bool = False,
    equal_nan: bool = True,
    **options: Unpack[Options],
) -> None:
    """Checks that trees have one structure and exactly equal values.

    Args:
        *trees: Two or more trees.
        strict: Demand equal dtypes, and do not broadcast a scalar.
        equal_nan: Whether NaN equals NaN.
    """
    check_flags(strict=strict, equal_nan=equal_nan)
    rule = Close(equal_nan=bool(equal_nan), strict=bool(strict))
    _compare("assert_trees_all_equal", options, rule, "", trees)


@assertion
def assert_trees_all_close(
    *trees: Any,
    rtol: float = 1e-06,
    atol: float = 0.0,
    strict: bool = False,
    equal_nan: bool = True,
    **options: Unpack[Options],
) -> None:
    """Checks `|first - other| <= atol + rtol * |other|` for each later tree.

    Args:
        *trees: Two or more trees of one structure.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        strict: Demand equal dtypes, and do not broadcast a scalar.
        equal_nan: Whether NaN equals NaN.
    """
    check_flags(strict=strict, equal_nan=equal_nan)
    rtol, atol = checked_tolerance("rtol", rtol), checked_tolerance("atol", atol)
    rule = Close(rtol, atol, bool(equal_nan), bool(strict))
    settings = f" (rtol={rtol:g}, atol={atol:g})"
    _compare("assert_trees_all_close", options, rule, settings, trees)


@assertion
def assert_trees_all_close_ulp(
    *trees: Any,
    maxulp: int = 1,
    equal_nan: bool = True,
    **options: Unpack[Options],
) -> None:
    """Checks that floats are at most `maxulp` representable numbers apart.

    Shapes must be equal. Two dtypes are compared in the wider one, and leaves that
    are not floats must be equal.
    """
    check_flags(equal_nan=equal_nan)
    rule = WithinUlps(checked_tolerance("maxulp", maxulp), bool(equal_nan))
    settings = f" (maxulp={rule.maxulp:g})"
    _compare("assert_trees_all_close_ulp", options, rule, settings, trees)


def _compare(
    name: str,
    options: Mapping[str, Any],
    rule: Rule,
    settings: str,
    trees: Sequence[Any],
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
