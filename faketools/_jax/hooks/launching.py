"""Where JAX starts an executable.

jit has a fast path in C++, which runs no Python. It is taken only if the function that
`on_load` gives is of JAX's own type.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from faketools._jax.hooks.patch import Wrapper, wrapped
from faketools._jax.names import Names


def on_load(
    subscriber: Callable[..., Any], *, runtime: bool = False
) -> AbstractContextManager[None]:
    """`subscriber(build, executable)` returns the function that launches `executable`.

    That function takes the flat arguments, and outlives the subscription.
    """
    return wrapped(Names.build_launcher, subscriber, innermost=runtime)


def on_launch(subscriber: Wrapper) -> AbstractContextManager[None]:
    """`subscriber(launch, runner, *args)` sees each launch off the fast path."""
    return wrapped(Names.launch, subscriber)


def on_compiled_call(subscriber: Wrapper) -> AbstractContextManager[None]:
    """`subscriber(call, compiled, *args, **kwargs)` sees each call of a `Compiled`."""
    return wrapped(Names.call_compiled, subscriber)
