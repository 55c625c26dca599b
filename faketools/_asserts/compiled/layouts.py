"""Assertions on how arrays are laid out in device memory. They never read the data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Unpack, cast

import jax
from jax.experimental.layout import Format, Layout
from jax.sharding import Sharding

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
from faketools._asserts.compiled.donation import Donation
from faketools._asserts.placement.readable import DELETED
from faketools._asserts.placement.sharding_text import (
    layout_text,
    place_text,
    same_place,
)
from faketools._jax.compiled.layouts import is_plain, row_major, stored_layout
from faketools._jax.tracing import without_derivatives
from faketools._jax.unknowns import Aspect


@assertion
def assert_layout(tree: object, expected: object, **options: Unpack[Options]) -> None:
    """Checks that every leaf is laid out in memory as `expected` says.

    What a `Layout` leaves unspecified matches anything, so a column-major array
    passes for `Layout((1, 0))`. To demand that there are no tiles, give `tiling=()`.

    Args:
        tree: JAX arrays, or `ShapeDtypeStruct`s that have a layout.
        expected: A `Layout`, a `Format`, or a pytree prefix of them. A `Format` also
            fixes the sharding. An empty `Format()`, which `input_formats` has for an
            unused argument, leaves that part of the tree unchecked.
        **options: The options of every assertion.

    Raises:
        AssertionError: A leaf has another layout, or none.
        MisuseError: A leaf is being traced, or no leaf would be checked.

    Example:
        >>> from jax.experimental.layout import Layout
        >>> faketools.assert_layout({"w": jnp.ones((2, 3))}, Layout((0, 1)))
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
            zip(leaves.measured(tree), wanted, strict=True)
        )
        if leaf is not None and want != Format()
    }
    if not rows:
        raise Misuse("no leaf has an expected layout, so nothing would be checked.")
    if traced := [i for i, row in rows.items() if isinstance(row[0], jax.core.Tracer)]:
        problems = dict.fromkeys(traced, "is being traced")
        advice = (
            "The compiler has not chosen a layout yet. Assert on the function's "
            "result, or on the out_info of its executable."
        )
        raise leaves.misuse(tree, problems, "cannot be checked", advice)
    leaves.refuse_unknown(tree, Aspect.LAYOUT)
    if any(sharding is not None for *_, sharding in rows.values()):
        leaves.refuse_unknown(tree, Aspect.SHARDING)
    if problems := {i: text for i, row in rows.items() if (text := _problem(*row))}:
        raise leaves.failure(tree, problems, "do not have the expected layout")


def _layout_and_sharding(expected: object) -> tuple[Layout, Sharding | None]:
    layout = expected.layout if isinstance(expected, Format) else expected
    if layout is Layout.AUTO:
        raise Misuse(
            "Layout.AUTO names no layout to check. Use the executable's input_formats "
            "or output_formats, which say what the compiler chose."
        )
    if not isinstance(layout, Layout):
        raise Misuse(
            "an expected Format has a sharding but no layout, as the format of a "
            "donated array does. Take x.format before x is donated, or use "
            "assert_tree_sharding to check the sharding alone."
        )
    if set(layout.major_to_minor) != set(range(len(layout.major_to_minor))):
        raise Misuse(f"{layout_text(layout)} does not name each axis once.")
    return layout, getattr(expected, "sharding", None)


def _problem(leaf: object, expected: Layout, sharding: Sharding | None) -> str | None:
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        return DELETED
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | jax.Ref):
        return "is not a JAX array, so it has no device layout"
    actual = stored_layout(leaf)
    if actual is None:
        return "has no known layout"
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


@reports
def assert_layout_preserved(
    jitted: Callable[..., object],
    /,
    *args: object,
    custom_message: str | None = None,
    custom_message_format_vars: Sequence[object] = (),
    include_default_message: bool = True,
    exception_type: type[Exception] = AssertionError,
    **kwargs: object,
) -> None:
    """Checks that donated state comes back in the layout and sharding it went in with.

    Otherwise a loop that feeds it back copies it or compiles again. The function is
    compiled but not run, and no argument is deleted.

    A donated argument is paired with the first result, or part of a result, that has
    its structure, shapes and dtypes. Failing that, its parts are paired one by one.

    Args:
        jitted: A function jitted with `donate_argnums` or `donate_argnames`, or its
            executable. A wrapper such as `nnx.jit` or `eqx.filter_jit` will do.
        *args: The arguments of a call. `ShapeDtypeStruct`s can stand for arrays.
        custom_message: An option of every assertion, as are the next three.
        custom_message_format_vars: See `custom_message`.
        include_default_message: See `custom_message`.
        exception_type: See `custom_message`.
        **kwargs: The keyword arguments of the call.

    Raises:
        AssertionError: A donated leaf returns in another type or format, or its buffer
            cannot be reused, for a reason that `assert_donated` would give.
        MisuseError: Nothing is donated.

    Example:
        >>> step = jax.jit(lambda w: w + 1, donate_argnums=0)
        >>> faketools.assert_layout_preserved(step, jnp.ones((2, 3)))
    """
    if not assertions.enabled:
        return
    # `@assertion` would take the call's own keywords for unknown options.
    name = "assert_layout_preserved"
    options = {
        "custom_message": custom_message,
        "custom_message_format_vars": custom_message_format_vars,
        "include_default_message": include_default_message,
        "exception_type": exception_type,
    }
    check_options(name, options)
    try:
        _check_preserved(Donation(jitted, args, kwargs))
    except Failure as failure:
        raise failure.of(name, options) from None


def _check_preserved(donation: Donation) -> None:
    donated = donation.donated
    if not donated:
        raise Misuse(
            "nothing is donated, so there is no state to check. Give jax.jit "
            "donate_argnums or donate_argnames."
        )

    def check(problems: Mapping[int, str], verdict: str, *advice: str) -> None:
        if problems:
            summary = f"{len(problems)} of {len(donated)} donated leaves {verdict}"
            raise Failure(summary, *donation.table(problems), *advice)

    check(
        {i: text for i in donated if (text := donation.retyped(i))},
        "do not come back",
        "Return the state in the shape and dtype it came in, or do not donate it.",
    )
    check(
        {i: text for i in donated if (text := donation.weakness_change(i))},
        "change their weak type",
        "The next call compiles again. Give the state a dtype when you make it.",
    )
    leaves.refuse_unknown(donation.compiled, Aspect.SHARDING, Aspect.LAYOUT)
    taken, returned = donation.formats
    changes = {}
    for i in donated:
        result = returned[donation.result_of[i]]
        if change := _change(donation.given[i], taken[i], result):
            changes[i] = f"{change} as {donation.result_name(i)}"
    check(
        changes,
        "come back in another format",
        "A loop that feeds them back copies them or compiles again. Give jax.jit "
        "the state's own formats as out_shardings.",
    )
    losses = donation.losses(donated)
    check(
        {i: loss.text for i, loss in losses.items()},
        "cannot be reused",
        *dict.fromkeys(loss.advice for loss in losses.values()),
    )


def _change(leaf: object, taken: Format, returned: Format) -> str | None:
    """Says how the format of a leaf's result differs from the leaf's, if it does.

    `taken` is what the executable wants, and is empty if it ignores the leaf.
    """
    after, own = cast(Layout, returned.layout), stored_layout(leaf)
    placed = isinstance(leaf, jax.Array) and leaf.committed
    # JAX moves an array that was never placed, once, to where the executable wants it.
    if own and (placed or (isinstance(leaf, jax.Array) and not is_plain(own))):
        before = own
    else:
        before = cast(
            Layout, taken.layout or own or row_major(len(after.major_to_minor))
        )
    if not same_layout(before, after):
        return f"goes in with {layout_text(before)}, returns with {layout_text(after)}"
    place = cast(jax.Array, leaf).sharding if placed else taken.sharding
    new_place = cast(Sharding, returned.sharding)
    rank = len(leaves.shape_of(leaf) or ())
    if place is not None and not same_place(place, new_place, rank):
        return f"goes in {place_text(place)}, returns {place_text(new_place)}"
    return None
