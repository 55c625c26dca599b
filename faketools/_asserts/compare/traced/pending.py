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
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator

import jax
from jax.experimental.checkify import Error

from faketools._asserts.common.assertion import Forwarded, assertions, reports
from faketools._asserts.compare.traced import checkify, runtime_checks
from faketools._jax import cache_marks
from faketools._util.shared_patch import SharedPatch
from faketools._util.text import MAX_ROWS, clip

_lock = threading.RLock()
# A context variable, so that the threads of lock-step replicas inherit it.
_current_slot: contextvars.ContextVar["CallSlot | None"] = contextvars.ContextVar(
    "slot", default=None
)
_slots: list["CallSlot"] = []
_uncollected: dict["PendingFailures", None] = {}


@contextlib.contextmanager
def _patches(_: None) -> Iterator[None]:
    with checkify.adapted(_current_sink), runtime_checks.loop_tests_kept():
        yield


_PATCHES = SharedPatch(_patches)
# Never closed. It keeps its changes from being undone by the garbage collector.
_for_good = contextlib.ExitStack()

Order = tuple[float, ...]
_LAST: Order = (float("inf"),)


class PendingFailures:
    """Failures that nobody has been told about yet.

    While `reserved`, the call that they belong to will raise them, and `take_all`
    leaves them alone.
    """

    def __init__(self, *, reserved: bool = False) -> None:
        self.reserved = reserved
        self._failures: dict[Hashable, tuple[Order, Callable[[], BaseException]]] = {}
        self._results: collections.deque[Error] = collections.deque()

    def add(
        self, key: Hashable, order: Order, error: Callable[[], BaseException]
    ) -> None:
        """Keeps the first failure with each key, so a loop cannot fill the memory."""
        with _lock:
            self._failures.setdefault(key, (order, error))
            _uncollected[self] = None

    def add_result(self, error: Error) -> None:
        """Keeps a `checkify.Error` that may still be on its way."""
        with _lock:
            self._results.append(error)
            _uncollected[self] = None

    def has_failed(self, *, wait: bool = False) -> bool:
        """Reads the results that have arrived, or with `wait` all of them."""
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
        for slot in list(_slots):
            if slot.failures is self:
                slot.wait()
        self.has_failed(wait=True)
        with _lock:
            failures, self._failures = self._failures, {}
            if not self._results:
                _uncollected.pop(self, None)
        return [error() for _, error in sorted(failures.values(), key=lambda f: f[0])]


unowned = PendingFailures()
"""For checks that are compiled though jit is off, as in a `cond` inside pmap."""


@functools.cache
def expect_unowned() -> None:
    """Keeps JAX patched from now on: such a check may be compiled at any time."""
    _for_good.enter_context(_PATCHES.on(None))


@reports
def raise_unowned() -> None:
    """Waits for the program that has just been started, and raises its failures."""
    _wait_for(runtime_checks.runs_under_way())
    raise_first(unowned.take())


def _wait_for(runs: list[runtime_checks.Run]) -> None:
    for run in runs:
        # A program that crashed raises through its own outputs.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            run.block_until_ready()


@dataclasses.dataclass(eq=False)
class CallSlot:
    """Where the checks that were compiled for this slot report at the moment."""

    number: int
    failures: PendingFailures
    busy: bool = False
    thread: int = 0
    runs: list[runtime_checks.Run] = dataclasses.field(default_factory=list)

    def wait(self) -> None:
        runs = self.runs
        _wait_for(runs)
        with _lock:
            if self.runs is runs:
                self.runs = []

    def mark(self) -> int:
        """Returns what keeps this slot's traces apart from others in jit's cache."""
        return 2 * self.number + (not assertions.enabled)


def current_slot() -> CallSlot | None:
    return _current_slot.get()


@contextlib.contextmanager
def reporting_to(failures: PendingFailures) -> Iterator[None]:
    """Checks that this thread starts in the block report to `failures`."""
    with _lock:
        slot = next((slot for slot in _slots if not slot.busy), None)
        if slot is None:
            slot = CallSlot(len(_slots) + 1, failures)
            _slots.append(slot)
        slot.busy = True
    outer = current_slot()
    try:
        if slot.failures is not failures or slot.thread != threading.get_ident():
            slot.wait()
            slot.failures, slot.thread = failures, threading.get_ident()
        _current_slot.set(slot)
        with cache_marks.thread_marked(slot.mark()), _PATCHES.on(None):
            yield
    finally:
        _current_slot.set(outer)
        with _lock:
            slot.runs, slot.busy = runtime_checks.runs_under_way() or slot.runs, False


@contextlib.contextmanager
def reporting_at_end() -> Iterator[None]:
    """Waits for the checks that the block starts, and raises their failures only."""
    failures = PendingFailures(reserved=True)
    try:
        try:
            with reporting_to(failures):
                yield
        except Exception as error:  # A failed check may well be its cause.
            _add_notes(error, failures.take())
            raise
        raise_first(failures.take())
    finally:
        failures.reserved = False


def take_all() -> list[BaseException]:
    for slot in list(_slots):
        slot.wait()
    free = [failures for failures in list(_uncollected) if not failures.reserved]
    return [error for failures in free for error in failures.take()]


def raise_first(errors: list[BaseException]) -> None:
    """Raises the first error, if there is one, with the others as notes."""
    if errors:
        _add_notes(errors[0], errors[1:])
        raise Forwarded(errors[0])


def _add_notes(first: BaseException, others: list[BaseException]) -> None:
    for other in others[:MAX_ROWS]:
        first.add_note(f"Also failed: {clip(str(other), 600)}")
    if len(others) > MAX_ROWS:
        first.add_note(f"... and {len(others) - MAX_ROWS} more")


def _is_ready(error: Error) -> bool:
    arrays = (x for x in jax.tree.leaves(error) if hasattr(x, "is_ready"))
    return all(x.is_ready() for x in arrays)


def _current_sink() -> checkify.Sink | None:
    if (slot := current_slot()) is None:
        return None
    # By the time that a check fails, the slot may point at another call's failures.
    return lambda key, error: slot.failures.add_error(key, error)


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
