"""Finds the call of `jax.jit` that a library's wrapper makes, and stops it there."""

import contextlib
import threading
import types
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import jax

from faketools._jax.compiled.jit_arguments import is_jitted
from faketools._jax.hooks.launching import on_compiled_call
from faketools._jax.hooks.patch import Wrapper, wrapped
from faketools._jax.names import Names


class InnerCall(NamedTuple):
    """A call of a jitted function, with its `Traced`, or of a `Compiled`."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    stage: jax.stages.Traced | jax.stages.Compiled


class _Found(BaseException):
    """Leaves the wrapper. It is no `Exception`, so that the wrapper lets it pass."""


def unbound(
    function: object, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> tuple[object, tuple[object, ...], Mapping[str, object]]:
    """Sees through methods and partials, and adds what they bind to the arguments."""
    if isinstance(function, types.MethodType):
        return unbound(function.__func__, (function.__self__, *args), kwargs)
    match [getattr(function, name, None) for name in ("func", "args", "keywords")]:
        case [inner, tuple(bound), dict(keywords)]:  # Libraries have own partials.
            return unbound(inner, (*bound, *args), {**keywords, **kwargs})
    return function, args, kwargs


def can_lower(function: object) -> bool:
    """Whether it is jitted or pmapped, or a library's wrapper of such a function."""
    if is_jitted(function):
        return True
    # `functools.wraps` copies a jitted function's attributes, but not its behaviour.
    lower = getattr(function, "lower", None)
    copied = getattr(getattr(function, "__wrapped__", None), "lower", None)
    return callable(function) and callable(lower) and lower is not copied


def traced_by(
    function: object, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> InnerCall | None:
    """Returns the first call that `function.lower` traces. Nothing is lowered."""
    with jax.disable_jit(False):
        if is_jitted(function):
            return InnerCall(function, args, kwargs, function.trace(*args, **kwargs))
        return _first(
            lambda: getattr(function, "lower")(*args, **kwargs),  # noqa: B009
            lambda stop: wrapped(Names.jit_trace, stop),
            lambda stop: wrapped(Names.jitted_trace, stop),
        )


def executed_by(call: Callable[[], object]) -> InnerCall | None:
    """Returns the first call of an executable that `call` makes. It is not run."""
    with jax.disable_jit(False):
        return _first(call, on_compiled_call)


def _first(
    start: Callable[[], object],
    *hooks: Callable[[Wrapper], contextlib.AbstractContextManager[None]],
) -> InnerCall | None:
    listening = {threading.get_ident()}

    def stop(
        real: Callable[..., object],
        function: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        if threading.get_ident() not in listening:
            return real(function, *args, **kwargs)
        listening.clear()  # Tracing may lower other functions.
        if isinstance(function, jax.stages.Compiled):
            raise _Found(InnerCall(function, args, kwargs, function))
        traced = cast(jax.stages.Traced, real(function, *args, **kwargs))
        raise _Found(InnerCall(function, args, kwargs, traced))

    try:
        with contextlib.ExitStack() as stack:
            for subscribe in hooks:
                stack.enter_context(subscribe(stop))
            start()
    except _Found as found:
        return cast(InnerCall, found.args[0])
    finally:
        listening.clear()
    return None
