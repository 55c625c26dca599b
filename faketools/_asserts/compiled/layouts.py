"""Assertions on how arrays are laid out in device memory. They never read the data."""

import collections
import heapq
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

import jax
from jax.experimental.layout import Format, Layout

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import (
    Failure,
    Misuse,
    Options,
    assertion,
    assertions,
    check_options,
    reports,
)
from faketools._asserts.common.tree_prefix import expected_per_leaf
from faketools._asserts.compiled.jitted_call import Call
from faketools._asserts.placement.sharding_text import (
    has_devices,
    layout_text,
    sharding_text,
)
from faketools._jax.compiled.layouts import is_plain, row_major, stored_layout
from faketools._jax.tracing import without_derivatives
from faketools._util.text import brief, describe, table


@assertion
def assert_layout(tree: Any, expected: Any, **options: Unpack[Options]) -> None:
    """Checks that every leaf is laid out in memory as `expected` says.

    What a `Layout` leaves unspecified matches anything, so a column-major array
    passes for `Layout((1, 0))`. To demand that there are no tiles, give `tiling=()`.

    Args:
        tree: JAX arrays, or `ShapeDtypeStruct`s that have a layout.
        expected: A `Layout`, a `Format`, or a pytree prefix of them. A `Format` also
            fixes the sharding. An empty `Format()`, which `input_formats` has for an
            unused argument, leaves that part of the tree unchecked.
    """
    wanted = expected_per_leaf(
        tree,
        expected,
        lambda node: isinstance(node, Layout | Format) or node is Layout.AUTO,
        "a Layout or a Format",
    )
    rows = {
        i: (without_derivatives(leaf), *_layout_and_sharding(want))
        for i, (leaf, want) in enumerate(
            zip(jax.tree.leaves(tree), wanted, strict=True)
        )
        if want != Format()
    }
    if not rows:
        raise Misuse("no leaf has an expected layout, so nothing would be checked.")
    if traced := [i for i, row in rows.items() if isinstance(row[0], jax.core.Tracer)]:
        problems = dict.fromkeys(traced, "is being traced")
        advice = (
            "The compiler has not chosen a layout yet. Assert on the function's "
            "result, or on the out_info of its executable."
        )
        raise Misuse(str(leaves.failure(tree, problems, "cannot be checked", advice)))
    if problems := {i: text for i, row in rows.items() if (text := _problem(*row))}:
        raise leaves.failure(tree, problems, "do not have the expected layout")


def _layout_and_sharding(expected: Any) -> tuple[Layout, Any]:
    layout: Any = expected.layout if isinstance(expected, Format) else expected
    if layout is Layout.AUTO:
        raise Misuse(
            "Layout.AUTO names no layout to check. Use the executable's input_formats "
            "or output_formats, which say what the compiler chose."
        )
    if layout is None:
        raise Misuse(
            "an expected Format has a sharding but no layout, as the format of a "
            "donated array does. Take x.format before x is donated, or use "
            "assert_tree_sharding to check the sharding alone."
        )
    if set(layout.major_to_minor) != set(range(len(layout.major_to_minor))):
        raise Misuse(f"{layout_text(layout)} does not name each axis once.")
    return layout, getattr(expected, "sharding", None)


def _problem(leaf: Any, expected: Layout, sharding: Any) -> str | None:
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        return "was deleted, perhaps by donation"
    actual = stored_layout(leaf)
    if actual is None:
        if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
            return "has no known layout"
        return "is not a JAX array, so it has no device layout"
    if len(expected.major_to_minor) == leaf.ndim:  # A key's data has more axes.
        order = [axis for axis in actual.major_to_minor if axis < leaf.ndim]
        actual = actual.update(major_to_minor=order)
    if not _matches(actual, expected):
        rank = len(expected.major_to_minor)
        text = f"{layout_text(actual)}, expected {layout_text(expected)}"
        if rank != len(actual.major_to_minor):
            return f"{text}, of rank {rank}"
        return (
            f"{text} with no tiles" if expected.tiling == () and actual.tiling else text
        )
    if sharding is not None and not same_place(leaf.sharding, sharding, leaf.ndim):
        return f"{place_text(leaf.sharding)}, expected {place_text(sharding)}"
    return None


def _matches(actual: Layout, expected: Layout) -> bool:
    bits = expected.sub_byte_element_size_in_bits
    return (
        actual.major_to_minor == expected.major_to_minor
        and expected.tiling in (None, actual.tiling or ())
        and bits in (0, actual.sub_byte_element_size_in_bits)
    )


def same_layout(a: Layout, b: Layout) -> bool:
    return (a.major_to_minor, a.tiling or ()) == (b.major_to_minor, b.tiling or ())


def same_place(a: Any, b: Any, rank: int) -> bool:
    if not (has_devices(a) and has_devices(b)):
        return bool(a == b)
    if any(len(getattr(sharding, "spec", ())) > rank for sharding in (a, b)):
        return bool(a == b)  # JAX would raise.
    return bool(a.is_equivalent_to(b, rank))


def place_text(sharding: Any) -> str:
    return sharding_text(sharding, with_devices=True)


@reports
def assert_layout_preserved(
    jitted: Any,
    /,
    *args: Any,
    custom_message: str | None = None,
    custom_message_format_vars: Sequence[Any] = (),
    include_default_message: bool = True,
    exception_type: type[Exception] = AssertionError,
    **kwargs: Any,
) -> None:
    """Checks that donated state comes back in the layout and sharding it went in with.

    Otherwise a loop that feeds it back copies it or compiles again. The function is
    compiled but not run, and no argument is deleted.

    A donated argument is paired with the first result, or part of a result, that has
    its structure, shapes and dtypes. Failing that, its parts are paired one by one.

    Args:
        jitted: A function jitted with `donate_argnums` or `donate_argnames`, or its
            executable.
        *args: The arguments of a call. `ShapeDtypeStruct`s can stand for arrays.
        **kwargs: Its keyword arguments, besides the options of every assertion.
    """
    if not assertions.enabled:
        return
    name = "assert_layout_preserved"
    options = {
        "custom_message": custom_message,
        "custom_message_format_vars": custom_message_format_vars,
        "include_default_message": include_default_message,
        "exception_type": exception_type,
    }
    check_options(name, options)
    try:
        _check_preserved(jitted, args, kwargs)
    except Failure as failure:
        raise failure.of(name, options) from None


def _check_preserved(
    jitted: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> None:
    call = Call.of(jitted, args, kwargs)
    if call is None:
        raise Misuse(
            f"{brief(jitted)} is not from jax.jit, so nothing is donated that can be "
            "checked. Pass jax.jit(f, donate_argnums=...), or its executable."
        )
    call.check_inputs()
    stage = call.traced()
    infos = jax.tree.leaves(stage.args_info)
    donated = [i for i, info in enumerate(infos) if info.donated]
    if not donated:
        raise Misuse(
            "nothing is donated, so there is no state to check. Give jax.jit "
            "donate_argnums or donate_argnames."
        )

    def failure(problems: dict[int, str], verdict: str, advice: str) -> Failure:
        names = call.input_names()
        rows = ((names[i], describe(infos[i]), text) for i, text in problems.items())
        summary = f"{len(problems)} of {len(donated)} donated leaves {verdict}"
        return Failure(summary, *table(rows, len(problems)), advice)

    result_of = _pairs(stage.args_info, stage.out_info)
    if lost := [i for i in donated if i not in result_of]:
        raise failure(
            dict.fromkeys(lost, "no result is left that has this shape and dtype"),
            "do not come back",
            "Return the state in the shape and dtype it came in, or do not donate it.",
        )
    if call.is_compiled:
        compiled = call.function
    else:
        with warnings.catch_warnings():
            # JAX warns only of changes that fail below, with more to say.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            with call.lowered() as lowered:
                compiled = lowered.compile()
    given = jax.tree.leaves(call.inputs())
    taken = jax.tree.leaves(compiled.input_formats)
    returned = jax.tree.leaves(compiled.output_formats)
    changes = {
        i: change
        for i in donated
        if (change := _change(given[i], taken[i], returned[result_of[i]]))
    }
    if changes:
        paths = leaves.paths(stage.out_info)
        raise failure(
            {
                i: f"{text} as result{paths[result_of[i]]}"
                for i, text in changes.items()
            },
            "come back in another format",
            "A loop that feeds them back copies them or compiles again. Give jax.jit "
            "the state's own formats as out_shardings.",
        )


def _change(leaf: Any, taken: Format, returned: Format) -> str | None:
    """`taken` is what the executable wants, and is empty if it ignores the leaf."""
    after: Any = returned.layout
    own = stored_layout(leaf)
    placed = isinstance(leaf, jax.Array) and leaf.committed
    # JAX moves an array that was never placed, once, to where the executable wants it.
    if own and (placed or (isinstance(leaf, jax.Array) and not is_plain(own))):
        before: Any = own
    else:
        before = taken.layout or own or row_major(len(after.major_to_minor))
    if not same_layout(before, after):
        return f"goes in with {layout_text(before)}, returns with {layout_text(after)}"
    place = leaf.sharding if placed else taken.sharding
    rank = len(leaves.shape_of(leaf) or ())
    if place is not None and not same_place(place, returned.sharding, rank):
        return f"goes in {place_text(place)}, returns {place_text(returned.sharding)}"
    return None


def _pairs(args_info: Any, out_info: Any) -> dict[int, int]:
    """Maps the position of a donated leaf to that of the result that replaces it."""
    infos, in_tree = jax.tree.flatten(args_info)
    results, out_tree = jax.tree.flatten(out_info)

    def kind(flat: list[Any], start: int, tree: Any) -> Any:
        part = flat[start : start + tree.num_leaves]
        return tree, tuple((leaf.shape, leaf.dtype) for leaf in part)

    candidates = collections.defaultdict[Any, collections.deque[int]](collections.deque)
    outputs = collections.deque([(0, out_tree)])
    while outputs:  # Outermost first.
        start, tree = outputs.popleft()
        candidates[kind(results, start, tree)].append(start)
        outputs.extend(_subtrees(start, tree))

    waiting: list[tuple[int, int, Any]] = []

    def wait(parts: Iterator[tuple[int, Any]]) -> None:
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


def _subtrees(start: int, tree: Any) -> Iterator[tuple[int, Any]]:
    """Yields each child of a tree structure, after the position of its first leaf."""
    for child in tree.children():
        yield start, child
        start += child.num_leaves
