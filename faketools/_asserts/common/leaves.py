"""Takes trees apart, and names their leaves when something is wrong with them.

Paths cost more than most checks, so assertions work on flat lists of leaves and
ask for paths only on failure.

A callable leaf, such as the activation of an Equinox model, is part of the tree's
structure: comparisons of two trees require that it is equal, and nothing measures it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import KeyPath, PyTreeDef

from faketools._asserts.common.assertion import Failure, Misuse
from faketools._jax.tracers import peel
from faketools._jax.unknowns import Aspect, why_unknown
from faketools._util.first_difference import equal, first_difference
from faketools._util.text import describe, show, table

_Leaf = TypeVar("_Leaf")
_SCALARS = (int, float, complex, np.generic)


def shape_of(value: object) -> tuple[int, ...] | None:
    """Returns the shape of an array, a number or a look-alike, and otherwise None."""
    shape = getattr(value, "shape", None)
    if type(shape) is tuple:
        return shape
    if shape is None:
        return () if isinstance(value, _SCALARS) else None
    try:
        return tuple(shape)
    except TypeError:  # A class or a module, whose `shape` is not a shape.
        return None


def dtype_of(value: object) -> Any:
    """Returns the dtype of an array, a number or a look-alike, and otherwise None."""
    dtype = getattr(value, "dtype", None)
    if dtype is None:
        return np.result_type(value) if isinstance(value, _SCALARS) else None
    return None if isinstance(value, type) else dtype


def is_structure(leaf: object) -> bool:
    """Whether a leaf is a function or the like, which has nothing to measure."""
    return callable(leaf) and shape_of(leaf) is None


def measured(tree: object) -> list[Any]:
    """Returns the leaves of a tree, with None in place of each callable one.

    Raises:
        Misuse: If the tree has callables but no array, so nothing would be checked.
    """
    flat = jax.tree_util.tree_leaves(tree)
    if not any(map(callable, flat)):
        return flat
    if all(shape_of(leaf) is None for leaf in flat):
        problems = dict.fromkeys(range(len(flat)), "is not an array or a number")
        verdict = "are not arrays, so nothing would be checked"
        raise misuse(tree, problems, verdict)
    return [None if is_structure(leaf) else leaf for leaf in flat]


def answers_in(answer: object) -> list[object]:
    """Returns the single answers in what a user's predicate returned.

    A container cannot be taken as it is, since `[False, False]` is true in Python.
    """
    if isinstance(answer, Mapping):
        answer = answer.values()
    if isinstance(answer, np.ma.MaskedArray):  # Its `all` would skip masked elements.
        return [answer.filled(False)]
    if hasattr(answer, "shape") or isinstance(answer, str | bytes):
        return [answer]
    if not isinstance(answer, Iterable):
        return [answer is not NotImplemented and answer]
    return [each for part in answer for each in answers_in(part)] or [False]


def refuse_unknown(tree: object, *aspects: Aspect) -> None:
    """Raises `Misuse` if a fake cannot know one of `aspects` of some leaf.

    A lone array, `Lowered` or `Compiled` is a tree of one leaf.
    """
    flat = jax.tree_util.tree_leaves(tree)
    problems = {}
    for i, leaf in enumerate(flat):
        subject = peel(leaf)[0] if isinstance(leaf, jax.core.Tracer) else leaf
        for aspect in aspects:
            if reason := why_unknown(subject, aspect):
                problems[i] = reason
                break
    if problems and flat[0] is tree:
        raise Misuse(f"{describe(tree)} cannot be checked: {problems[0]}")
    if problems:
        reasons = dict.fromkeys(problems.values())
        verdict = f"cannot be checked: {'; '.join(reasons)}"
        raise misuse(tree, dict.fromkeys(problems, ""), verdict)


def paths(tree: object, is_leaf: Callable[[object], bool] | None = None) -> list[str]:
    """Returns each leaf's path, such as `['encoder'].w`, in flattening order."""
    flat = jax.tree.leaves_with_path(tree, is_leaf)
    return [jax.tree_util.keystr(path) for path, _ in flat]


def pair_labels(trees: Sequence[object]) -> list[str]:
    """Names each leaf of each later tree, as compared with the first tree."""
    names = paths(trees[0])
    if len(trees) == 2:
        return names
    return [f"{name} (trees 0, {i})" for i in range(1, len(trees)) for name in names]


def failure(
    tree: object,
    problems: Mapping[int, str],
    verdict: str,
    *advice: str,
    is_leaf: Callable[[object], bool] | None = None,
) -> Failure:
    """Returns "2 of 48 leaves <verdict>", over a row for each bad leaf.

    `problems` maps a leaf's position in `jax.tree.leaves(tree)` to its last column.
    """
    flat = jax.tree.leaves_with_path(tree, is_leaf)
    rows = (
        (jax.tree_util.keystr(flat[i][0]), describe(flat[i][1]), problem)
        for i, problem in problems.items()
    )
    summary = f"{len(problems)} of {len(flat)} leaves {verdict}"
    return Failure(summary, *table(rows, len(problems)), *advice)


def misuse(
    tree: object, problems: Mapping[int, str], verdict: str, *advice: str
) -> Misuse:
    """Like `failure`, for leaves that are not wrong but cannot be checked."""
    return Misuse(str(failure(tree, problems, verdict, *advice)))


def problems_in(
    flat: Iterable[_Leaf | None], problem: Callable[[_Leaf], str | None]
) -> dict[int, str]:
    """Returns what `problem(leaf)` has to say, by position. None is passed over."""
    return {
        i: text
        for i, leaf in enumerate(flat)
        if leaf is not None and (text := problem(leaf))
    }


def flatten_alike(trees: Sequence[object]) -> list[list[Any]]:
    """Returns the leaves of each tree; fails unless all have one structure."""
    if len(trees) < 2:
        raise Misuse(
            f"needs at least two trees, got {len(trees)}. Pass them as separate "
            "arguments, (a, b), and not in one list, ([a, b])."
        )
    structure: object
    first, structure = jax.tree_util.tree_flatten(trees[0])
    flattened = [first]
    for number, tree in enumerate(trees[1:], start=1):
        leaves, other = jax.tree_util.tree_flatten(tree)
        if other != structure:
            rows = list(_differences("", trees[0], tree, number))
            summary = f"trees 0 and {number} differ in structure"
            raise Failure(summary, *table(rows, len(rows)))
        flattened.append(leaves)
    return flattened


def _one_level(node: object) -> tuple[list[tuple[KeyPath[object], object]], PyTreeDef]:
    calls = iter([False])  # The first call is about the node itself.
    return jax.tree.flatten_with_path(node, lambda _: next(calls, True))


def children(node: object) -> tuple[dict[str, Any], Any] | None:
    """Returns a container's children by key, and its type and static data."""
    flat, structure = _one_level(node)
    data = structure.node_data()
    if data is None:
        return None
    return {jax.tree_util.keystr(path): child for path, child in flat}, data


def type_difference(a: object, b: object, in_a: str, in_b: str) -> str:
    """Words that two nodes have different types; `in_a` and `in_b` name the trees."""
    if describe(a) == describe(b):
        return f"two classes: {first_difference(type(a), type(b)).text()}"
    return f"{describe(a)} in {in_a}, {describe(b)} in {in_b}"


def static_difference(a: object, b: object, in_a: str, in_b: str) -> str:
    """Words how the static data of two nodes of one type differs."""
    found = first_difference(*(_one_level(node)[1] for node in (a, b)))
    if not found.by_identity:
        found = found._replace(right=f"{found.right} in {in_b}")
    return f"static data of {describe(a)} differs at {found.text(f' in {in_a}, ')}"


def _differences(
    path: str, a: object, b: object, number: int
) -> Iterator[tuple[str, str]]:
    parts_a, parts_b = children(a), children(b)
    if parts_a is None and parts_b is None:
        return
    in_a, data_a = parts_a or ({}, (None, None))
    in_b, data_b = parts_b or ({}, (None, None))
    here = path or "the root"
    names = "tree 0", f"tree {number}"
    if data_a[0] is not data_b[0]:
        yield here, type_difference(a, b, *names)
    elif in_a.keys() == in_b.keys() and not equal(data_a[1], data_b[1]):
        yield here, static_difference(a, b, *names)
    for ours, theirs, word in (in_a, in_b, "missing from"), (in_b, in_a, "extra in"):
        for key, child in ours.items():
            if key not in theirs:
                for rest, leaf in jax.tree.leaves_with_path(child) or [((), child)]:
                    where = path + key + jax.tree_util.keystr(rest)
                    yield where, f"{word} tree {number}: {show(leaf)}"
    for key, child in in_a.items():
        if key in in_b:
            yield from _differences(path + key, child, in_b[key], number)
