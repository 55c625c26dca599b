"""Counts the compilations in a block, and says why each repeat happened."""

import contextlib
import os
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Unpack

from faketools._asserts.common.assertion import (
    Failure,
    Misuse,
    Options,
    check_options,
    reports,
    show_options,
)
from faketools._asserts.compiled import recompile_reasons
from faketools._asserts.compiled.block import Block
from faketools._jax.compiled import compile_events
from faketools._jax.compiled.compile_events import Compilation, Watch
from faketools._jax.hooks import jit_off
from faketools._util.arguments import is_integer
from faketools._util.text import brief, clip, counted

_NAME = "assert_max_compiles"
_USAGE = "Use it as `with assert_max_compiles(n):`."
MAX_FUNCTIONS = 40
MAX_REPEATS = 10
MAX_CHANGES = 6


@show_options
@reports
def assert_max_compiles(
    n: int, **options: Unpack[Options]
) -> contextlib.AbstractContextManager[None, None]:
    """Returns a context manager that fails if its block compiles more than `n` times.

    Every program counts, in any thread: jitted and pmapped functions, operations run
    outside `jit` such as `jnp.ones(3)`, and loads from the persistent cache. The
    failure lists each function and, for a repeat, what changed.

    Args:
        n: How many compilations are allowed.
        **options: The options of every assertion.

    Returns:
        The context manager. It refuses to decorate, and warns if it is never entered.

    Raises:
        AssertionError: At the end of the block, if it has compiled more.
        MisuseError: jit was off in the block, so that nothing was compiled whole.

    Example:
        >>> step = jax.jit(lambda w: w + 1)
        >>> w = step(np.ones(3))
        >>> with faketools.assert_max_compiles(0):
        ...     w = step(w)
    """
    check_options(_NAME, options)
    if not is_integer(n) or n < 0:
        raise Misuse(
            f"n must be a whole number, 0 or more, got {brief(n)}. {_USAGE}"
        ).of(_NAME, options)
    return Block(_NAME, str(n), options, _watching, lambda seen: _check(*seen, int(n)))


@contextlib.contextmanager
def _watching() -> Iterator[tuple[Watch, threading.Event]]:
    with compile_events.watching() as watch, jit_off.watching() as was_off:
        yield watch, was_off


def _check(watch: Watch, jit_was_off: threading.Event, limit: int) -> None:
    if jit_was_off.is_set():
        raise Misuse(
            "jit was off in the block, as under fake_jit, lockstep or "
            "fake_pmap(jit_result=False), so functions were not compiled and their "
            "recompiles could not show. Check with jit on."
        )
    if len(watch.compilations) > limit:
        raise _failure(watch, limit)
    if watch.was_interrupted:
        raise Misuse(
            "jax.monitoring's listeners were cleared inside the block, so its "
            "compilations could not be counted."
        )


def _failure(watch: Watch, limit: int) -> Failure:
    found = watch.compilations
    inside, older = _by_function(found), _by_function(watch.compiled_before())
    before = {key: _related(older.get(key, []), inside[key]) for key in inside}
    # The user's own functions first, and among those the repeats.
    keys = sorted(
        inside,
        key=lambda k: (inside[k][0].is_jaxs_own, len(inside[k]) == 1 and not before[k]),
    )
    lines = [
        line
        for key in keys[:MAX_FUNCTIONS]
        for line in _function_lines(inside[key], before[key])
    ]
    if len(keys) > MAX_FUNCTIONS:
        lines.append(f"  ... and {counted(len(keys) - MAX_FUNCTIONS, 'more function')}")
    if any(each.is_jaxs_own for each in found):
        lines.append(
            "An operation outside jit compiles too, once for each shape. Move it into "
            "the jitted function, or out of the block."
        )
    summary = f"{counted(len(found), 'compilation')}, expected at most {limit}"
    return Failure(summary, *lines)


def _by_function(found: Sequence[Compilation]) -> dict[Hashable, list[Compilation]]:
    groups: dict[Hashable, list[Compilation]] = {}
    for each in found:
        code = each.function and each.function.code
        key = each.name, each.definition, each.transformation, code
        groups.setdefault(key, []).append(each)
    return groups


def _related(older: list[Compilation], inside: list[Compilation]) -> list[Compilation]:
    """Drops other objects made from the same code, if a better explanation exists."""
    same = [
        old
        for old in older
        if any(recompile_reasons.same_function(old, c) for c in inside)
    ]
    return same or (older if len(inside) == 1 else [])


def _function_lines(
    inside: Sequence[Compilation], before: Sequence[Compilation]
) -> Iterator[str]:
    first = inside[0]
    place = "JAX's own" if first.is_jaxs_own else _short(first.definition)
    title = first.name + (f" ({place})" if place else "")
    if first.transformation:
        title += f" under {first.transformation}"
    notes = [counted(len(inside), "compilation")]
    if from_disk := sum(each.from_disk for each in inside):
        notes.append(f"{from_disk} from the persistent cache")
    if before:
        notes.append("and already compiled before the block")
    elif first.call_site:
        notes.append(
            f"{'first ' * (len(inside) > 1)}called at {_short(first.call_site)}"
        )
    yield f"  {title}: {', '.join(notes)}"

    history = [*before, *inside]
    repeats = range(max(len(before), 1), len(history))
    shown: list[list[str]] = []
    for i in repeats[:MAX_REPEATS]:
        changes = recompile_reasons.changes(history[i], history[:i])
        if changes not in shown:
            shown.append(changes)
            yield f"    again at {_short(history[i].call_site) or 'an unknown line'}:"
            yield from (
                f"      {clip(change, 400)}" for change in changes[:MAX_CHANGES]
            )
            if len(changes) > MAX_CHANGES:
                yield f"      ... and {len(changes) - MAX_CHANGES} more"
    if len(repeats) > MAX_REPEATS:
        yield f"    ... and {counted(len(repeats) - MAX_REPEATS, 'more repeat')}"
    if not repeats and first.function and first.function.reference() is None:
        yield "    its function object is gone, so the next call compiles a new one"


def _short(place: str) -> str:
    """Turns `name at folder/file:line` into `file:line`."""
    return os.path.basename(place.partition(" at ")[2] or place)
