"""Finds the call of `jax.jit` that a library's wrapper makes, and stops it there."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import jax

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


def traced_by(lower: Callable[[], object]) -> InnerCall | None:
    """Returns the first call that `lower` traces, before anything is lowered."""
    return _first(
        lower,
        lambda stop: wrapped(Names.jit_trace, stop),
        lambda stop: wrapped(Names.jitted_trace, stop),
    )


def executed_by(call: Callable[[], object]) -> InnerCall | None:
    """Returns the first call of an executable that `call` makes. It is not run."""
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
