"""Lets JAX lower for a platform whose runtime is not installed."""

import contextlib
from collections.abc import Iterator

from faketools._jax.private import private


@contextlib.contextmanager
def lowering_for(platform: str) -> Iterator[None]:
    with private("config", "traceback_filtering")("off"):
        yield
