"""Guesses which result of a call is the new value of each donated argument.

JAX and XLA match buffers by size alone, so they cannot say which leaf has changed. A
donated argument is paired with the outermost, then first, part of the results that
looks like it. If there is none, its parts are paired in the same way.
"""

import collections
import heapq
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Protocol

import jax
from jax.tree_util import PyTreeDef


class Typed(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Hashable: ...


_Likeness = Callable[[Sequence[Typed]], Hashable]


def same_type(a: Typed, b: Typed) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype)


def state_pairs(args_info: object, out_info: object) -> dict[int, int]:
    """Maps the position of a donated leaf to that of the result that replaces it."""
    infos, results = jax.tree.leaves(args_info), jax.tree.leaves(out_info)
    pairs = _pairs(args_info, out_info, lambda p: tuple((x.shape, x.dtype) for x in p))
    if len(pairs) == sum(info.donated for info in infos):
        return pairs

    def intact(pairs: dict[int, int]) -> int:
        return sum(same_type(infos[i], results[j]) for i, j in pairs.items())

    # A leaf that has changed its type would take the result of a look-alike. So where
    # it explains as much, prefer a pairing that overlooks dtypes, or shapes too.
    return max(
        _pairs(args_info, out_info, lambda p: len(p) > 1 or p[0].shape),
        _pairs(args_info, out_info, lambda p: tuple(x.shape for x in p)),
        pairs,
        key=intact,
    )


def _pairs(args_info: object, out_info: object, likeness: _Likeness) -> dict[int, int]:
    infos, in_tree = jax.tree.flatten(args_info)
    results, out_tree = jax.tree.flatten(out_info)

    def kind(flat: Sequence[Typed], start: int, tree: PyTreeDef) -> Hashable:
        part = flat[start : start + tree.num_leaves]
        return tree, likeness(part) if part else None

    candidates = collections.defaultdict[Hashable, collections.deque[int]](
        collections.deque
    )
    outputs = collections.deque([(0, out_tree)])
    while outputs:  # Outermost first.
        start, tree = outputs.popleft()
        candidates[kind(results, start, tree)].append(start)
        outputs.extend(_subtrees(start, tree))

    waiting: list[tuple[int, int, PyTreeDef]] = []

    def wait(parts: Iterator[tuple[int, PyTreeDef]]) -> None:
        # Largest first, so that a lone array does not take a leaf of a whole state.
        for start, tree in parts:
            if tree.num_leaves and infos[start].donated:
                heapq.heappush(waiting, (-tree.num_leaves, start, tree))

    for positional_or_keyword in _subtrees(0, in_tree):
        wait(_subtrees(*positional_or_keyword))
    pairs: dict[int, int] = {}
    claimed: set[int] = set()
    while waiting:
        _, start, tree = heapq.heappop(waiting)
        size, starts = tree.num_leaves, candidates[kind(infos, start, tree)]
        while starts and not claimed.isdisjoint(range(starts[0], starts[0] + size)):
            starts.popleft()
        if starts:
            found = range(starts[0], starts[0] + size)
            claimed.update(found)
            pairs.update(enumerate(found, start))
        else:
            wait(_subtrees(start, tree))
    return pairs


def _subtrees(start: int, tree: PyTreeDef) -> Iterator[tuple[int, PyTreeDef]]:
    """Yields each child of a tree structure, after the position of its first leaf."""
    for child in tree.children():
        yield start, child
        start += child.num_leaves
