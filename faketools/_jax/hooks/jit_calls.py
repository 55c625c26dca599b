"""Where a jitted function, or an operation outside jit, is called on real arrays."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from faketools._jax.hooks.patch import Wrapper, wrapped
from faketools._jax.names import Names, private
from faketools._jax.types import Jaxpr


class JitCall(NamedTuple):
    name: str
    jaxpr: Jaxpr
    args: Sequence[Any]
    # Those that jit was given. The others are no `Sharding`.
    in_shardings: Sequence[object]
    out_shardings: Sequence[object]


Proceed = Callable[[Sequence[object]], Sequence[jax.Array]]
Subscriber = Callable[[Proceed, JitCall], Sequence[jax.Array]]


def on_jit_call(
    subscriber: Subscriber, *, every_call: bool
) -> contextlib.AbstractContextManager[None]:
    """`subscriber(proceed, call)` returns the results, as `proceed(call.args)` does.

    Without `every_call` it sees each program's first call, and jit's fast path takes
    the others.
    """

    def run(real: Callable[..., Any], /, *args: object, **params: Any) -> object:
        # The executable, its profiler and its constants. JAX makes its fast path from
        # these, and none if there is no executable.
        for_fast_path: list[object] = [None, None, []]

        def proceed(args: Sequence[object]) -> Sequence[jax.Array]:
            results, *rest = real(*args, **params)
            if not every_call:
                for_fast_path[:] = rest
            return list(results)

        shardings = params["in_shardings"], params["out_shardings"]
        call = JitCall(params["name"], params["jaxpr"], args, *shardings)
        return subscriber(proceed, call), *for_fast_path

    return on_run(run)


@contextlib.contextmanager
def on_run(wrapper: Wrapper) -> Iterator[None]:
    """Wraps JAX's own function, which each program's next call then passes through."""
    with wrapped(Names.run_jitted, wrapper):
        private.fast_paths.clear()  # Nothing is compiled again for this.
        private.fast_paths_with_options.clear()
        private.PjitFunctionCache.clear_all()
        yield
