"""Assertions on the structure of trees and the shapes and dtypes of their leaves."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, Unpack

import jax
import numpy as np

from faketools._asserts.arrays.shapes import shape_problem
from faketools._asserts.common import leaves, shape_patterns
from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.common.leaves import dtype_of, shape_of
from faketools._asserts.common.shape_patterns import NOT_AN_ARRAY, ShapePattern
from faketools._asserts.compare import device_copies
from faketools._asserts.compare.enforce import enforce
from faketools._asserts.compare.judge import ValueCheck
from faketools._asserts.compare.rules import Close
from faketools._jax.unknowns import Aspect
from faketools._util.first_difference import equal, first_difference
from faketools._util.text import brief, describe, table


def _is_none(value: object) -> bool:
    return value is None


@assertion
def assert_tree_no_nones(tree: object, **options: Unpack[Options]) -> None:
    """Checks that None appears nowhere in a tree.

    Args:
        tree: A pytree.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If it does. The message has the paths.

    Example:
        >>> faketools.assert_tree_no_nones({"w": 1.0, "b": None})
        Traceback (most recent call last):
        AssertionError: ...1 of 2 leaves are None...
    """
    flat = jax.tree_util.tree_leaves(tree, _is_none)
    if problems := {i: "" for i, leaf in enumerate(flat) if leaf is None}:
        raise leaves.failure(tree, problems, "are None", is_leaf=_is_none)


@assertion
def assert_tree_has_only_ndarrays(tree: object, **options: Unpack[Options]) -> None:
    """Checks that every leaf is a JAX or NumPy array.

    Args:
        tree: A pytree.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If a leaf is anything else, such as a number or a function.

    Example:
        >>> faketools.assert_tree_has_only_ndarrays({"w": jnp.ones(2), "b": None})
    """
    problems = {
        i: brief(leaf)
        for i, leaf in enumerate(jax.tree_util.tree_leaves(tree))
        if not isinstance(leaf, (np.ndarray, jax.Array))
    }
    if problems:
        raise leaves.failure(tree, problems, "are not arrays")


def _check_shapes(tree: object, pattern: ShapePattern) -> None:
    shape_patterns.check_pattern(pattern)
    flat = leaves.measured(tree)
    if problems := leaves.problems_in(flat, lambda x: shape_problem(x, pattern)):
        raise leaves.failure(tree, problems, "have the wrong shape")


def _sizes(name: str, sizes: object) -> tuple[shape_patterns.Size, ...]:
    if isinstance(sizes, np.ndarray | jax.Array) and sizes.ndim == 1:
        return tuple(sizes.tolist())
    if not isinstance(sizes, (tuple, list, range)):
        raise Misuse(f"{name} must be a tuple, such as (3,), got {brief(sizes)}.")
    return tuple(sizes)


@assertion
def assert_tree_shape(
    tree: object,
    expected_shape: ShapePattern | EllipsisType,
    **options: Unpack[Options],
) -> None:
    """Checks that every leaf matches one shape.

    Args:
        tree: A pytree. Callable leaves are passed over.
        expected_shape: A shape, written as for `assert_shape`.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If a leaf has another shape, or is no array.
        MisuseError: If the shape is malformed, or the tree has callables and no array.

    Example:
        >>> faketools.assert_tree_shape([jnp.ones((8, 2)), jnp.ones((8, 3))], (8, None))
    """
    pattern = (...,) if expected_shape is ... else _sizes("the shape", expected_shape)
    _check_shapes(tree, pattern)


@assertion
def assert_tree_shape_prefix(
    tree: object, shape_prefix: ShapePattern, **options: Unpack[Options]
) -> None:
    """Checks how every leaf's shape starts.

    Args:
        tree: A pytree. Callable leaves are passed over.
        shape_prefix: The leading sizes. None and sets are as in `assert_shape`.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If a shape starts otherwise, or a leaf is no array.
        MisuseError: If the shape is malformed, or the tree has callables and no array.

    Example:
        >>> batch = {"image": jnp.ones((8, 4, 4)), "label": jnp.ones(8)}
        >>> faketools.assert_tree_shape_prefix(batch, (8,))
    """
    prefix = _sizes("shape_prefix", shape_prefix)
    if prefix:
        _check_shapes(tree, prefix if prefix[-1] is ... else (*prefix, ...))


@assertion
def assert_tree_shape_suffix(
    tree: object, shape_suffix: ShapePattern, **options: Unpack[Options]
) -> None:
    """Checks how every leaf's shape ends.

    Args:
        tree: A pytree. Callable leaves are passed over.
        shape_suffix: The trailing sizes. None and sets are as in `assert_shape`.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If a shape ends otherwise, or a leaf is no array.
        MisuseError: If the shape is malformed, or the tree has callables and no array.

    Example:
        >>> faketools.assert_tree_shape_suffix([jnp.ones((8, 3)), jnp.ones(3)], (3,))
    """
    suffix = _sizes("shape_suffix", shape_suffix)
    if suffix:
        _check_shapes(tree, suffix if suffix[0] is ... else (..., *suffix))


@assertion
def assert_trees_all_equal_structs(*trees: object, **options: Unpack[Options]) -> None:
    """Checks that trees have the same containers, keys and static data.

    Args:
        *trees: Two or more pytrees. Their leaves are not looked at.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the structures differ. The message says where.
        MisuseError: If there are fewer than two trees.

    Example:
        >>> faketools.assert_trees_all_equal_structs({"w": 1.0}, {"w": jnp.ones(2)})
    """
    leaves.flatten_alike(trees)


def _check_pairs(
    trees: Sequence[object],
    agree: Callable[[object, object], bool],
    explain: Callable[[object, object], str],
    verdict: str,
) -> None:
    first, *others = leaves.flatten_alike(trees)
    pairs = [pair for other in others for pair in zip(first, other, strict=True)]
    bad = [i for i, (a, b) in enumerate(pairs) if not agree(a, b)]
    if bad:
        labels = leaves.pair_labels(trees)
        types = {i: " vs ".join(dict.fromkeys(map(describe, pairs[i]))) for i in bad}
        rows = ((labels[i], types[i], str(explain(*pairs[i]))) for i in bad)
        count = len({i % len(first) for i in bad})
        summary = f"{count} of {len(first)} leaves {verdict}"
        raise Failure(summary, *table(rows, len(bad)))


@assertion
def assert_trees_all_equal_comparator(
    equality_comparator: Callable[[Any, Any], Any],
    error_msg_fn: Callable[[Any, Any], str],
    *trees: object,
    **options: Unpack[Options],
) -> None:
    """Compares each leaf of the first tree with the same leaf of every other.

    Args:
        equality_comparator: Says whether two leaves are equal. If it returns an array
            or a container, every element must be true. It is not asked about equal
            callables that stand beside arrays.
        error_msg_fn: Explains how two unequal leaves differ.
        *trees: Two or more trees of one structure.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the structures differ, or the comparator says no.
        MisuseError: If the functions or the trees are missing, or a fake does not know
            the values.

    Example:
        >>> same_sign = lambda a, b: jnp.sign(a) == jnp.sign(b)
        >>> explain = lambda a, b: f"{a} and {b}"
        >>> faketools.assert_trees_all_equal_comparator(same_sign, explain, [1], [-2])
        Traceback (most recent call last):
        AssertionError: ...1 and -2
    """
    if not (callable(equality_comparator) and callable(error_msg_fn)):
        raise Misuse("the trees must follow two functions: a comparator and a message.")

    leaves.refuse_unknown(trees, Aspect.VALUES)
    # Traced answers, and those that are partly on other hosts, by the pair's number.
    still_open: list[tuple[int, jax.Array]] = []
    numbers = itertools.count()

    def is_structure(a: object, b: object) -> bool:
        # In trees with no array, functions are what the comparator is meant for.
        if not (leaves.is_structure(a) and leaves.is_structure(b)):
            return False
        return any(shape_of(leaf) is not None for leaf in jax.tree.leaves(trees[0]))

    def agree(a: object, b: object) -> bool:
        number = next(numbers)
        if is_structure(a, b):
            # The comparator gets a say only if it can handle functions.
            with contextlib.suppress(TypeError, AttributeError):
                return equal(a, b) or bool(equality_comparator(a, b))
            return False
        for answer in leaves.answers_in(equality_comparator(a, b)):
            if isinstance(answer, jax.core.Tracer):
                still_open.append((number, answer))
            elif isinstance(answer, jax.Array | np.ndarray):
                leaves.refuse_unknown(answer, Aspect.VALUES)
                held = device_copies.read(answer).values()
                if not all(copy.value.all() for copies in held for copy in copies):
                    return False
                if isinstance(answer, jax.Array) and not answer.is_fully_addressable:
                    still_open.append((number, answer))
            elif not answer:
                return False
        return True

    def explain(a: object, b: object) -> str:
        return (
            first_difference(a, b).text() if is_structure(a, b) else error_msg_fn(a, b)
        )

    _check_pairs(trees, agree, explain, "differ")
    if still_open:
        summary = lambda bad: f"the comparator is not true for {len(bad)} pairs"
        check = ValueCheck(
            "assert_trees_all_equal_comparator", options, Close(), summary
        )
        flags = [answer.astype(bool) for _, answer in still_open]
        labels = leaves.pair_labels(trees)
        names = [labels[number] for number, _ in still_open]
        enforce(check, [flags, [True] * len(flags)], lambda: names)


def _check_alike(
    trees: Sequence[object], what: str, view: Callable[[object], object]
) -> None:
    """Fails unless `view(leaf)` is the same in all trees. It is None for no array."""
    callables = []

    def agree(a: object, b: object) -> bool:
        x, y = view(a), view(b)
        if x is None or y is None:
            if leaves.is_structure(a):
                callables.append(a)
                return leaves.is_structure(b) and equal(a, b)
            return isinstance(a, str | bytes) and type(a) is type(b)
        return bool(x == y)

    def explain(a: object, b: object) -> str:
        if leaves.is_structure(a) and leaves.is_structure(b):
            return first_difference(a, b).text()
        odd = [leaf for leaf in (a, b) if view(leaf) is None]
        if odd:
            return f"{brief(odd[0])} {NOT_AN_ARRAY}"
        return f"{view(a)} vs {view(b)}" if what in ("size", "dtype") else ""

    _check_pairs(trees, agree, explain, f"differ in {what}")
    if callables:
        leaves.measured(trees[0])  # Refuses a tree that holds nothing else.


def _size_of(leaf: object) -> int | None:
    return None if (shape := shape_of(leaf)) is None else math.prod(shape)


def _type_of(leaf: object) -> tuple[object, object] | None:
    shape, dtype = shape_of(leaf), dtype_of(leaf)
    return None if shape is None or dtype is None else (shape, dtype)


@assertion
def assert_trees_all_equal_shapes(*trees: object, **options: Unpack[Options]) -> None:
    """Checks that trees have one structure, and leaves of the same shapes.

    Args:
        *trees: Two or more pytrees. Callable leaves must be equal.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the structures or the shapes differ.
        MisuseError: If there are fewer than two trees, or they have callables and no
            array.

    Example:
        >>> faketools.assert_trees_all_equal_shapes([jnp.ones(2)], [np.arange(2)])
    """
    _check_alike(trees, "shape", shape_of)


@assertion
def assert_trees_all_equal_sizes(*trees: object, **options: Unpack[Options]) -> None:
    """Checks that trees have one structure, and leaves with as many elements.

    Args:
        *trees: Two or more pytrees. Callable leaves must be equal.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the structures or the sizes differ.
        MisuseError: If there are fewer than two trees, or they have callables and no
            array.

    Example:
        >>> faketools.assert_trees_all_equal_sizes([jnp.ones(6)], [jnp.ones((2, 3))])
    """
    _check_alike(trees, "size", _size_of)


@assertion
def assert_trees_all_equal_dtypes(*trees: object, **options: Unpack[Options]) -> None:
    """Checks that trees have one structure, and leaves of the same dtypes.

    Args:
        *trees: Two or more pytrees. Callable leaves must be equal.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the structures or the dtypes differ.
        MisuseError: If there are fewer than two trees, or they have callables and no
            array.

    Example:
        >>> faketools.assert_trees_all_equal_dtypes([jnp.ones(2)], [jnp.zeros(5)])
    """
    _check_alike(trees, "dtype", dtype_of)


@assertion
def assert_trees_all_equal_shapes_and_dtypes(
    *trees: object, **options: Unpack[Options]
) -> None:
    """Checks that trees have one structure, and leaves alike in shape and dtype.

    Args:
        *trees: Two or more pytrees. Callable leaves must be equal.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If the structures, the shapes or the dtypes differ.
        MisuseError: If there are fewer than two trees, or they have callables and no
            array.

    Example:
        >>> state = {"w": jnp.ones(2)}
        >>> planned = jax.eval_shape(lambda s: s, state)
        >>> faketools.assert_trees_all_equal_shapes_and_dtypes(state, planned)
    """
    _check_alike(trees, "shape or dtype", _type_of)
