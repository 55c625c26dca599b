"""`assert_max_traces`: notices a function that JAX traces again and again."""

import dataclasses
import functools
import inspect
import threading
import traceback
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, Unpack, overload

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
from faketools._util.frames import user_frame
from faketools._util.text import brief, clip, counted, describe, table

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NAME = "assert_max_traces"


@dataclasses.dataclass
class _History:
    count: int = 0
    arguments: Mapping[str, str] = dataclasses.field(default_factory=dict)
    wrapper: object = None


_histories: dict[Hashable, _History] = {}
_lock = threading.Lock()


def clear_trace_counter() -> None:
    """Forgets the traces that `assert_max_traces` has counted so far."""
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
def assert_max_traces(fn: Any = None, n: Any = None, **options: Unpack[Options]) -> Any:
    """Wraps `fn` so that it fails when JAX traces it more than `n` times.

        @jax.jit
        @assert_max_traces(n=1)
        def step(state, batch): ...

    Wrappers made at one place for one piece of code share a count, which catches a
    function that is defined and jitted anew on every call. `clear_trace_counter`
    resets all counts.
    """
    check_options(_NAME, options)
    if n is None and not callable(fn):
        fn, n = None, fn
    if not is_size(n):
        problem = f"n must be an integer from 0 up, got {brief(n)}."
        raise Misuse(problem).of(_NAME, options)
    if fn is None:
        return reports(lambda function: _counting(function, n, options))
    return _counting(fn, n, options)


def _counting(fn: Any, limit: int, options: Mapping[str, Any]) -> Any:
    if not callable(fn):
        raise Misuse(f"expected a function, got {brief(fn)}.").of(_NAME, options)
    if tracers.is_transformed(fn):
        raise Misuse(
            "it cannot see the traces of a function that is already transformed. Put "
            "it inside: jax.jit(assert_max_traces(f, n=1))."
        ).of(_NAME, options)
    inner = _innermost(fn)
    name = getattr(inner, "__name__", type(inner).__name__)
    place, identity = (_source(inner), _callers()), object()

    @reports
    @functools.wraps(fn)
    def counting(*args: Any, **kwargs: Any) -> Any:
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


def _is_traced(args: Any, kwargs: Any) -> bool:
    if tracing.is_staging():
        return True
    if jax.config.jax_disable_jit:  # Nothing is cached, so every call would count.
        return False
    return any(
        isinstance(x, jax.core.Tracer) and not hasattr(type(x), "holds_replicas")
        for x in jax.tree.leaves((args, kwargs))
    )


def _innermost(fn: Any) -> Any:
    fn = inspect.unwrap(fn)
    return _innermost(fn.func) if isinstance(fn, functools.partial) else fn


def _source(fn: Any) -> tuple[Any, Any]:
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


def _described(fn: Any, args: Any, kwargs: Any) -> dict[str, str]:
    """Returns what jit's cache can tell about each leaf of the arguments, by path."""
    try:
        named = inspect.signature(fn).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        named = {"args": args, **kwargs}
    described = {}
    structure: Any
    for name, argument in named.items():
        try:
            flat, structure = jax.tree.flatten_with_path(argument)
        except (TypeError, ValueError):  # A static argument need not be a valid tree.
            described[name] = repr(argument)
            continue
        if structure.node_data():
            described[f"structure of {name}"] = str(structure)
        for path, leaf in flat:
            described[name + jax.tree_util.keystr(path)] = _leaf_text(leaf)
    return described


def _leaf_text(leaf: Any) -> str:
    if not isinstance(leaf, jax.Array):
        return describe(leaf) if isinstance(leaf, np.ndarray) else repr(leaf)
    kind = jax.typeof(leaf)
    text = f"weak {describe(leaf)}" if kind.weak_type else describe(leaf)
    if not kind.sharding.mesh.empty:
        text += f" {kind.sharding.spec} on mesh {dict(kind.sharding.mesh.shape)}"
    return text


def _reasons(before: _History, now: Mapping[str, str], wrapper: object) -> list[str]:
    changes = []
    for path in {**before.arguments, **now}:
        old, new = before.arguments.get(path, "absent"), now.get(path, "absent")
        if old != new:
            changes.append((path, f"{clip(old)} -> {clip(new)}"))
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
