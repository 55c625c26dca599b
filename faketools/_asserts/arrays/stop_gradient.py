"""Makes `jax.lax.stop_gradient` the identity, for a check of gradients."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from faketools._jax import cache_marks
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names

_MARK = 1 << 20  # Beyond the marks of chexify's call slots.


@contextlib.contextmanager
def stop_gradient_ignored() -> Iterator[None]:
    """Affects only this thread, and no trace that jit will use afterwards."""
    thread = threading.get_ident()

    def stop_gradient(original: Callable[[object], object], x: object) -> object:
        return x if threading.get_ident() == thread else original(x)

    with (
        wrapped(Names.stop_gradient, stop_gradient),
        cache_marks.thread_marked(_MARK | cache_marks.current_mark()),
    ):
        yield
