"""`assert_max_traces`: notices a function that JAX traces again and again."""

import dataclasses
import functools
import inspect
import threading
import traceback
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar, Unpack, cast, overload

import jax
import numpy as np

from faketools._asserts.common.assertion import (
    Failure,
    Misuse,
    Options,
    assertions,
    check_options,
    reports,
    show_options,
)
from faketools._asserts.common.shape_patterns import is_size
from faketools._jax import tracers, tracing
from faketools._jax.cache_marks import current_mark
from faketools._util import between_tests
from faketools._util.first_difference import equal, first_difference
from faketools._util.frames import user_frame
from faketools._util.signatures import signature_of
from faketools._util.text import brief, counted, describe, table

_Function = TypeVar("_Function", bound=Callable[..., object])
_NAME = "assert_max_traces"


@dataclasses.dataclass
class _History:
    count: int = 0
    arguments: Mapping[str, object] = dataclasses.field(default_factory=dict)
    wrapper: object = None


_histories: dict[Hashable, _History] = {}
_lock = threading.Lock()


def clear_trace_counter() -> None:
    """Forgets the traces that `assert_max_traces` has counted so far.

    Example:
        >>> same = jax.jit(faketools.assert_max_traces(lambda x: x, n=1))
        >>> _ = same(np.ones(2))
        >>> faketools.clear_trace_counter()
        >>> _ = same(np.ones(3))
    """
    _histories.clear()


between_tests.resets.append(clear_trace_counter)


@overload
def assert_max_traces(
    fn: _Function, n: int, **options: Unpack[Options]
) -> _Function: ...


@overload
def assert_max_traces(
    fn: int | None = None, n: int | None = None, **options: Unpack[Options]
) -> Callable[[_Function], _Function]: ...


@reports
@show_options
def assert_max_traces(
    fn: object = None, n: object = None, **options: Unpack[Options]
) -> object:
    """Wraps `fn` so that it fails when JAX traces it more than `n` times.

    Wrappers made at one place for one piece of code share a count, which catches a
    function that is defined and jitted anew on every call. `clear_trace_counter`
    resets all counts.

    Args:
        fn: A function that is not yet jitted. Leave it out to get a decorator.
        n: How many traces are allowed.
        **options: The options of every assertion.

    Returns:
        The wrapped function, to be jitted, or else a decorator.

    Raises:
        AssertionError: From the trace that is one too many, with what has changed.
        MisuseError: `fn` is already transformed, so its traces cannot be seen.

    Example:
        >>> @jax.jit
        ... @faketools.assert_max_traces(n=1)
        ... def double(x):
        ...     return 2 * x
        >>> _ = double(np.ones(2))
        >>> double(np.ones(3))
        Traceback (most recent call last):
        AssertionError: assert_max_traces: double was traced 2 times, ...
    """
    check_options(_NAME, options)
    if n is None and not callable(fn):
        fn, n = None, fn
    if not is_size(n):
        problem = f"n must be an integer from 0 up, got {brief(n)}."
        raise Misuse(problem).of(_NAME, options)
    limit = cast(int, n)
    if fn is None:
        return reports(lambda function: _counting(function, limit, options))
    return _counting(fn, limit, options)


def _counting(fn: object, limit: int, options: Mapping[str, object]) -> object:
    if not callable(fn):
        raise Misuse(f"expected a function, got {brief(fn)}.").of(_NAME, options)
    if tracers.is_transformed(fn):
        raise Misuse(
            "it cannot see the traces of a function that is already transformed. Put "
            "it inside: jax.jit(assert_max_traces(f, n=1))."
        ).of(_NAME, options)
    inner = _innermost(fn)
    name = getattr(inner, "__name__", type(inner).__name__)
    # `identity` tells this wrapper from others that were made at the same place.
    place, identity = (_source(inner), _callers()), object()

    @reports
    @functools.wraps(fn)
    def counting(*args: object, **kwargs: object) -> object:
        if assertions.enabled and _is_traced(args, kwargs):
            now = _described(fn, args, kwargs)
            with _lock:
                # chexify has traces of its own, which are not the user's doing.
                key = place, current_mark()
                before = _histories.get(key, _History())
                _histories[key] = _History(before.count + 1, now, identity)
            if before.count >= limit:
                times = counted(before.count + 1, "time")
                summary = f"{name} was traced {times}, and the limit is {limit}"
                reasons = _reasons(before, now, identity) if before.count else []
                raise Failure(summary, *reasons).of(_NAME, options)
        return fn(*args, **kwargs)

    return counting


def _is_traced(args: object, kwargs: object) -> bool:
    if tracing.is_staging():
        return True
    if jax.config.jax_disable_jit:  # Nothing is cached, so every call would count.
        return False
    return any(
        isinstance(x, jax.core.Tracer) and not hasattr(type(x), "holds_replicas")
        for x in jax.tree.leaves((args, kwargs))
    )


def _innermost(fn: Callable[..., object]) -> Callable[..., object]:
    fn = inspect.unwrap(fn)
    return _innermost(fn.func) if isinstance(fn, functools.partial) else fn


def _source(fn: object) -> tuple[object, object]:
    code = getattr(fn, "__code__", None)
    if code is None:
        return type(fn), getattr(fn, "__name__", None)
    return code.co_filename, code


def _callers() -> Hashable:
    """Returns the line that makes the wrapper, and the functions that led there."""
    caller = user_frame()
    return caller.f_lineno, *(
        frame.f_code.co_name for frame, _ in traceback.walk_stack(caller)
    )


def _described(
    fn: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """Returns what jit's cache can tell about each leaf of the arguments, by path.

    An array is given as text, so that no tracer outlives its trace.
    """
    try:
        named = signature_of(fn).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        named = {"args": args, **kwargs}
    described: dict[str, object] = {}
    for name, argument in named.items():
        try:
            flat, structure = jax.tree.flatten_with_path(argument)
        except (TypeError, ValueError):  # A static argument need not be a valid tree.
            described[name] = argument
            continue
        if not jax.tree_util.treedef_is_leaf(structure) or not flat:
            described[f"structure of {name}"] = structure
        for path, leaf in flat:
            is_array = isinstance(
                leaf, jax.Array | np.ndarray | jax.Ref | jax.core.Tracer
            )
            described[name + jax.tree_util.keystr(path)] = (
                _ArrayText(_array_text(leaf)) if is_array else leaf
            )
    return described


class _ArrayText(str):
    """The description of an array, as opposed to a static argument that is a string."""

    __slots__ = ()


_ABSENT = _ArrayText("absent")


def _array_text(leaf: object) -> str:
    if not isinstance(leaf, jax.Array):
        return describe(leaf)
    kind = jax.typeof(leaf)
    text = f"weak {describe(leaf)}" if kind.weak_type else describe(leaf)
    if not kind.sharding.mesh.empty:
        text += f" {kind.sharding.spec} on mesh {dict(kind.sharding.mesh.shape)}"
    return text


def _change(old: object, new: object) -> str | None:
    if type(old) is type(new) and equal(old, new):
        return None
    if isinstance(old, _ArrayText) or isinstance(new, _ArrayText):
        sides = (x if isinstance(x, _ArrayText) else brief(x) for x in (old, new))
        return " -> ".join(sides)
    return first_difference(old, new).text(" -> ")


def _reasons(before: _History, now: Mapping[str, object], wrapper: object) -> list[str]:
    changes = []
    for path in {**before.arguments, **now}:
        old, new = before.arguments.get(path, _ABSENT), now.get(path, _ABSENT)
        if change := _change(old, new):
            changes.append((path, change))
    lines = table(changes, len(changes))
    if before.wrapper is not wrapper:
        lines.append(
            "The function was made anew since its last trace, and jit caches by "
            "function object. Define and jit it once, or call clear_trace_counter()."
        )
    elif not changes:
        lines.append(
            "No argument looks different. A JAX setting or mesh may have changed, a "
            "static argument may not equal itself, or another transformation traced it."
        )
    return lines
