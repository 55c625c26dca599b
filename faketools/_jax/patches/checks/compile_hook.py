"""Steps in before JAX compiles a program or loads it from the persistent cache."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax

from faketools._jax.patches.patch import patched
from faketools._jax.private import private


@contextlib.contextmanager
def before_compiling(hook: Callable[[str], None]) -> Iterator[None]:
    """Calls `hook` with the name of the platform; it may raise."""
    name = "_resolve_compilation_strategy"
    original = private("compiler", name)

    def resolve(
        computation: object,
        devices: Sequence[jax.Device],
        *args: object,
        **kwargs: object,
    ) -> object:
        hook(devices[0].platform)
        return original(computation, devices, *args, **kwargs)

    with patched("compiler", name, resolve):
        yield


def known_platforms() -> set[str]:
    """Returns the names that a platform can have here, plugins included."""
    names = private("xla_bridge", "known_platforms")()
    return {"cpu", "gpu", "tpu", *(name.lower() for name in names)}
