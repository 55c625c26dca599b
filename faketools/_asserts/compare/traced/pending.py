"""Carries failures from running programs back to the chexified function at fault.

A compiled check cannot know who called it: jit shares its traces between callers.
So each chexified call holds a `CallSlot`, checks are compiled for that slot, and the
slot points at the caller's `PendingFailures`. A program needs a second slot, and so a
second compilation, only when chexified calls nest or run in two threads at once.
"""

import atexit
import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import os
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from faketools._asserts.common.assertion import Forwarded, assertions, reports
from faketools._jax import cache_marks
from faketools._jax.patches import checkify, runtime_checks
from faketools._util.shared_patch import SharedPatch
from faketools._util.text import MAX_ROWS, clip

_lock = threading.RLock()
# A context variable, so that the threads of lock-step replicas inherit it.
_lane: contextvars.ContextVar["CallSlot | None"] = contextvars.ContextVar(
    "lane", default=None
)
_lanes: list["CallSlot"] = []
_uncollected: dict["PendingFailures", None] = {}
_CHECKIFY: SharedPatch[None] = SharedPatch(lambda _: checkify.adapted(_current_sink))

Order = tuple[float, ...]
_LAST: Order = (float("inf"),)


class PendingFailures:
    """The failures of one chexified function that nobody has been told about."""

    def __init__(self) -> None:
        self._failures: dict[Hashable, tuple[Order, Callable[[], BaseException]]] = {}
        self._results: collections.deque[Any] = collections.deque()

    def add(
        self, key: Hashable, order: Order, error: Callable[[], BaseException]
    ) -> None:
        """Keeps the first failure with each key, so a loop cannot fill the memory."""
        with _lock:
            self._failures.setdefault(key, (order, error))
            _uncollected[self] = None

    def add_result(self, error: Any) -> None:
        """Keeps a `checkify.Error` that may still be on its way."""
        with _lock:
            self._results.append(error)
            _uncollected[self] = None

    def has_failed(self, *, wait: bool = False) -> bool:
        while True:
            with _lock:
                if not self._results or not (wait or _is_ready(self._results[0])):
                    return bool(self._failures)
                result = self._results.popleft()
            if error := checkify.exception_of(result):
                self.add_error(str(error), error)

    def add_error(self, key: Hashable, error: BaseException) -> None:
        self.add(key, _LAST, lambda: error)

    def take(self) -> list[BaseException]:
        """Waits for the checks, and hands over their failures in program order."""
        for lane in list(_lanes):
            if lane.ledger is self:
                lane.wait()
        self.has_failed(wait=True)
        with _lock:
            failures, self._failures = self._failures, {}
            if not self._results:
                _uncollected.pop(self, None)
        return [error() for _, error in sorted(failures.values(), key=lambda f: f[0])]


strays = PendingFailures()
"""For checks that are compiled though jit is off, as in a `cond` inside pmap."""


@reports
def raise_strays() -> None:
    """Waits for the program that has just been started, and raises its failures."""
    _wait_for(runtime_checks.runs_under_way())
    raise_first(strays.take())


def _wait_for(runs: list[Any]) -> None:
    for run in runs:
        # A program that crashed raises through its own outputs.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            run.block_until_ready()


@dataclasses.dataclass(eq=False)
class CallSlot:
    number: int
    ledger: PendingFailures
    busy: bool = False
    thread: int = 0
    runs: list[Any] = dataclasses.field(default_factory=list)

    def wait(self) -> None:
        runs = self.runs
        _wait_for(runs)
        with _lock:
            if self.runs is runs:
                self.runs = []

    def mark(self) -> int:
        return 2 * self.number + (not assertions.enabled)


def current_lane() -> CallSlot | None:
    return _lane.get()


@contextlib.contextmanager
def reporting_to(ledger: PendingFailures) -> Iterator[None]:
    """Checks that this thread starts in the block report to `ledger`."""
    with _lock:
        lane = next((lane for lane in _lanes if not lane.busy), None)
        if lane is None:
            lane = CallSlot(len(_lanes) + 1, ledger)
            _lanes.append(lane)
        lane.busy = True
    outer = current_lane()
    try:
        if lane.ledger is not ledger or lane.thread != threading.get_ident():
            lane.wait()
            lane.ledger, lane.thread = ledger, threading.get_ident()
        _lane.set(lane)
        with cache_marks.thread_marked(lane.mark()), _CHECKIFY.on(None):
            yield
    finally:
        _lane.set(outer)
        with _lock:
            lane.runs, lane.busy = runtime_checks.runs_under_way() or lane.runs, False


def take_all() -> list[BaseException]:
    for lane in list(_lanes):
        lane.wait()
    return [error for ledger in list(_uncollected) for error in ledger.take()]


def raise_first(errors: list[BaseException]) -> None:
    """Raises the first error, if there is one, with the others as notes."""
    if not errors:
        return
    first, *others = errors
    for other in others[:MAX_ROWS]:
        first.add_note(f"Also failed: {clip(str(other), 600)}")
    if len(others) > MAX_ROWS:
        first.add_note(f"... and {len(others) - MAX_ROWS} more")
    raise Forwarded(first)


def _is_ready(error: Any) -> bool:
    arrays = (x for x in jax.tree.leaves(error) if hasattr(x, "is_ready"))
    return all(x.is_ready() for x in arrays)


def _current_sink() -> checkify.Sink | None:
    if (lane := current_lane()) is None:
        return None
    return lambda key, error: lane.ledger.add_error(key, error)


@atexit.register
def _report_at_exit() -> None:
    if errors := take_all():
        print(
            "faketools: ERROR: checks under chexify FAILED, and nothing collected "
            "them. Call block_until_chexify_assertions_complete() before exiting.",
            file=sys.stderr,
        )
        for error in errors:
            traceback.print_exception(error)
        _fail_after_shutdown()


def _fail_after_shutdown() -> None:
    """Makes the exit status 1, which raising in an exit handler cannot do.

    `os._exit` would skip the other handlers and lose unflushed files. The C library's
    handlers run only once Python has shut down, last first.
    """
    library = ctypes.CDLL(None) if os.name == "posix" else None
    if library and (register := getattr(library, "__cxa_atexit", None)):
        register(library["_exit"], ctypes.c_void_p(1), None)
        register(library["fflush"], None, None)
