"""Keeps what jit traces in one mode of checking from being reused in another.

The mark must be in the key of every JAX cache. `jax.make_user_context` would add a
field to that key, and so discard all that the process has compiled. Instead the mark
is a negative `jax_xla_profile_version`: that is already in the key, and JAX takes
every value below 1 to mean that it is not set.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from faketools._jax.names import private

OPTION = "jax_xla_profile_version"


def _setting() -> Any:
    return private.xla_profile_version


def current_mark() -> int:
    return max(0, -int(_setting().value))


def mark_process(mark: int) -> None:
    if _setting().get_global() > 0:  # The user has chosen a profile, which must stay.
        jax.clear_caches()
    else:
        jax.config.update(OPTION, -mark)


@contextlib.contextmanager
def thread_marked(mark: int) -> Iterator[None]:
    with _setting()(-mark):
        yield


def change_thread_mark(mark: int) -> None:
    """Replaces the mark of the enclosing `thread_marked` block."""
    _setting().set_local(-mark)
