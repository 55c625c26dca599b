"""Keeps apart, in JAX's in-memory caches, what is compiled under different fakes.

Clearing the caches would cost the user every compilation, and so would a new field
in their key. A scope is therefore a negative `jax_pgle_profiling_runs`: that option
is already in the key, and is read only by a GPU profiler that is off by default.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import cast

from faketools._jax.config import global_setting
from faketools._jax.names import private

OPTION = "jax_pgle_profiling_runs"

_lock = threading.RLock()
_numbers = itertools.count(1)
_values: dict[frozenset[int], int] = {}
_open: list["Scope"] = []
_applied = contextlib.ExitStack()


class Scope:
    """What JAX caches while a scope is open is served only while it is open."""

    def __init__(self) -> None:
        self._number = next(_numbers)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Opens the scope for all threads. Scopes combine, and close in any order."""
        try:
            with _lock:
                _open.append(self)
                _apply()
            yield
        finally:
            with _lock:
                _open.remove(self)
                _apply()

    def opened_in_this_thread(self) -> AbstractContextManager[object]:
        with _lock:
            value = _value_for(*_open, self)
        option = private.config_states[OPTION]
        return cast(AbstractContextManager[object], option(value))

    def empty(self) -> None:
        """Makes all that was cached in this scope unreachable."""
        with _lock:
            self._number = next(_numbers)
            _apply()


def _value_for(*scopes: Scope) -> int:
    numbers = frozenset(scope._number for scope in scopes)
    return _values.setdefault(numbers, -1 - len(_values))


def _apply() -> None:
    _applied.close()
    if _open:
        _applied.enter_context(global_setting(OPTION, _value_for(*_open)))
