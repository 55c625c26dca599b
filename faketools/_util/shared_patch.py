"""A process-wide change that any number of users can turn on and off, in any order."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

_Setting = TypeVar("_Setting")

# One lock for all patches: applying one may look at what another has patched.
_lock = threading.RLock()


@dataclasses.dataclass(eq=False)
class _Request(Generic[_Setting]):
    setting: _Setting
    thread: int


class SharedPatch(Generic[_Setting]):
    """Keeps `apply(setting)` entered for the latest request that is still open.

    Saving and restoring in each `with` block would leave JAX patched when blocks
    in two threads overlap instead of nesting.
    """

    def __init__(
        self, apply: Callable[[_Setting], AbstractContextManager[object]]
    ) -> None:
        self._apply = apply
        self._requests: tuple[_Request[_Setting], ...] = ()
        self._applied = contextlib.ExitStack()

    @contextlib.contextmanager
    def on(self, setting: _Setting) -> Iterator[None]:
        request = _Request(setting, threading.get_ident())
        try:
            with _lock:
                self._change_to((*self._requests, request))
            yield
        finally:
            with _lock:
                self._change_to(tuple(r for r in self._requests if r is not request))

    def settings(self) -> list[_Setting]:
        """Returns the settings of all open requests, oldest first."""
        return [request.setting for request in self._requests]

    def current(self) -> _Setting | None:
        """Returns this thread's latest setting, or else the latest of any thread."""
        requests = self._requests
        if len(requests) > 1:
            thread = threading.get_ident()
            for request in reversed(requests):
                if request.thread == thread:
                    return request.setting
        return requests[-1].setting if requests else None

    def _change_to(self, requests: tuple[_Request[_Setting], ...]) -> None:
        before, self._requests = self._requests, requests
        if not (before and requests and before[-1].setting is requests[-1].setting):
            self._applied.close()
            if requests:
                self._applied.enter_context(self._apply(requests[-1].setting))
