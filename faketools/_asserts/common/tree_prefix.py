"""Matches a pytree prefix of expected values to the leaves of a tree."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Failure, Misuse
from faketools._asserts.common.leaves import children
from faketools._util.first_difference import equal
from faketools._util.text import brief, table


def expected_per_leaf(
    tree: object, expected: object, is_expected: Callable[[object], bool], wanted: str
) -> list[Any]:
    """Returns the value in `expected` that stands over each of `tree`'s leaves.

    Args:
        tree: The result follows the order of `jax.tree.leaves(tree)`.
        expected: One value, or a prefix of `tree` with values for leaves. Unless
            `is_expected` accepts it, None matches only a part with nothing to
            measure, and is the result for the callables in it.
        is_expected: Whether something is a value, even if it is a pytree itself.
        wanted: The values in words, such as "a Layout or a Format".
    """
    structure: jax.tree_util.PyTreeDef
    values, structure = jax.tree.flatten(
        expected, lambda node: node is None or is_expected(node)
    )
    try:
        subtrees = structure.flatten_up_to(tree)
    except (ValueError, TypeError) as error:
        subtrees, reason = None, str(error)
    for number, value in enumerate(values):
        # A tree of expectations made from a model may keep the model's callables.
        if is_expected(value) or (
            subtrees and value is subtrees[number] and leaves.is_structure(value)
        ):
            continue
        if value is not None or (subtrees and _has_measured(subtrees[number])):
            path, _ = jax.tree.leaves_with_path(
                expected, lambda node: node is None or is_expected(node)
            )[number]
            raise Misuse(
                f"expected must be {wanted}, or a pytree prefix of them, but "
                f"expected{jax.tree_util.keystr(path)} is {brief(value)}."
            )
    if subtrees is None:
        rows = list(_differences("", tree, expected, is_expected)) or [("", reason)]
        raise Failure("expected is not a prefix of the tree", *table(rows, len(rows)))
    return [
        value
        for value, subtree in zip(values, subtrees, strict=True)
        for _ in jax.tree.leaves(subtree)
    ]


def _has_measured(tree: object) -> bool:
    return not all(map(leaves.is_structure, jax.tree.leaves(tree)))


def _differences(
    path: str, tree: object, expected: object, is_expected: Callable[[object], bool]
) -> Iterator[tuple[str, str]]:
    prefix = None if expected is None or is_expected(expected) else children(expected)
    if prefix is None:
        return
    in_prefix, (prefix_type, prefix_static) = prefix
    in_tree, (tree_type, tree_static) = children(tree) or ({}, (None, None))
    here = path or "the root"
    if tree_type is not prefix_type:
        yield here, leaves.type_difference(tree, expected, "the tree", "expected")
        return
    if in_tree.keys() == in_prefix.keys() and not equal(tree_static, prefix_static):
        yield here, leaves.static_difference(tree, expected, "the tree", "expected")
    for key, child in in_tree.items():
        if key in in_prefix:
            yield from _differences(path + key, child, in_prefix[key], is_expected)
        else:
            yield path + key, "missing from expected"
    yield from (
        (path + key, "not in the tree") for key in in_prefix if key not in in_tree
    )
