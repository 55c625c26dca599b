"""Checks that two functions compute the same thing."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Unpack

import jax

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.placement.readable import DELETED
from faketools._equivalence import results, verdict
from faketools._equivalence.first_line.report import Side, first_line
from faketools._equivalence.results import Result, Tolerance, Watch, unwatched
from faketools._jax.tracing import is_staging
from faketools._jax.unknowns import Aspect
from faketools._util.text import brief, table


@assertion
def assert_equivalent(
    f: Callable[..., object],
    g: Callable[..., object],
    /,
    *args: object,
    rtol: float | None = None,
    atol: float | None = None,
    **options: Unpack[Options],
) -> None:
    """Checks that `f(*args)` and `g(*args)` give the same result.

    They may be a kernel and its reference, microbatches and a whole batch, or a
    resumed and an unbroken run. After a failure both run again, and where they share
    source lines, the message names the first at which they differ.

    Args:
        f: The function under test. It returns a tree of arrays and numbers.
        g: The reference. Leaves are matched by path, and must have the same types.
        *args: Each call gets a deep copy of these, which it may donate or change.
        rtol: As for `assert_mesh_invariant`, a fraction of the reference's magnitude.
        atol: As for `assert_mesh_invariant`, the difference allowed on top of that.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If a result differs, or holds a NaN.
        MisuseError: If there is nothing to compare, or an argument cannot be copied.

    Example:
        >>> def halves(x):
        ...     return (x[:2].mean() + x[2:].mean()) / 2
        >>> faketools.assert_equivalent(halves, jnp.mean, jnp.arange(4.0))
        >>> faketools.assert_equivalent(halves, jnp.mean, jnp.arange(5.0))
        Traceback (most recent call last):
        AssertionError: assert_equivalent: 1 of 1 leaves differ between f and g ...
    """
    for name, function in ("f", f), ("g", g):
        if not callable(function):
            raise Misuse(f"{name} must be a function, got {brief(function)}.")
    flat = jax.tree.leaves(args)
    if is_staging() or any(isinstance(x, jax.core.Tracer) for x in flat):
        raise Misuse("it needs known values. Call it outside jit, grad and vmap.")
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in flat):
        raise Misuse(f"an argument {DELETED}.")
    leaves.refuse_unknown(args, Aspect.VALUES)
    tolerance = Tolerance.checked(rtol, atol)
    run_f = functools.partial(_run, f, "f", args)
    run_g = functools.partial(_run, g, "g", args)
    got, wanted = run_f(unwatched), run_g(unwatched)
    results.refuse_empty(wanted, "g")
    if not (
        rows := verdict.differences(got, wanted, tolerance, (run_f, run_g), "in f")
    ):
        return
    if results.has_nan(wanted):
        diagnosis = "The result of g has a NaN."
    elif not results.are_same(run_g(unwatched), wanted, tolerance):
        diagnosis = (
            "Two calls of g differ too. It must keep no state, and fix its seeds."
        )
    else:
        sides = Side(run_f, "in f"), Side(run_g, "in g")
        diagnosis = first_line(*sides, [row[0] for row in rows], tolerance, padded=True)
    summary = f"{len(rows)} of {len({*got, *wanted})} leaves differ between f and g"
    raise Failure(summary, *table(rows, len(rows)), diagnosis)


def _run(
    function: Callable[..., object], name: str, args: Sequence[object], watch: Watch
) -> Result:
    try:
        own = _copied(args)
    except Exception as error:
        raise Misuse(
            f"each side needs its own arguments, but copying them raised {brief(error)}"
            ". Let the functions close over what cannot be copied."
        ) from error
    try:
        result = jax.block_until_ready(watch(lambda: function(*own)))
    except Exception as error:
        error.add_note(f"assert_equivalent: this was in {name}.")
        raise
    return results.read(result, name)


def _copied(args: Sequence[object]) -> Sequence[object]:
    """Keeps what `deepcopy` would lose of an array: its place, and being a Ref."""
    copies: dict[int, object] = {}
    for x in jax.tree.leaves(args):
        if isinstance(x, jax.Ref):
            copies[id(x)] = jax.new_ref(x[...])
        elif isinstance(x, jax.Array):
            place = None if x.is_fully_addressable else x.sharding
            copies[id(x)] = jax.device_put(x, place, may_alias=False)
        elif isinstance(x, jax.sharding.Mesh | jax.sharding.Sharding | jax.Device):
            copies[id(x)] = x
    return copy.deepcopy(args, copies)
