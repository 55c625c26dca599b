"""A host's side of the check on programs: it tells its parent of each one it starts."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Protocol, cast

import jax

from faketools._hosts import thread_order, worker
from faketools._hosts.launches import Executable, Start, starts_replaced
from faketools._hosts.program_text import described
from faketools._hosts.protocol import Launch, Origin, Program, Race, Stalled
from faketools._util.frames import user_frame

_STALL_SECONDS = 2.0

_for_good = contextlib.ExitStack()


def report_launches(*, compare: bool) -> None:
    """Reports this host's multi-host programs from now on.

    Args:
        compare: Whether each one waits until the parent has compared it with the
            other hosts'. If not, only those with collectives are reported.
    """
    reporter = _Reporter(compare)
    _for_good.enter_context(starts_replaced(reporter.replace, with_text=compare))
    if compare:
        thread_order.follow_threads()
    else:
        name = "faketools stalls"
        threading.Thread(target=reporter.report_stalls, name=name, daemon=True).start()


class _Result(Protocol):
    def is_ready(self) -> bool: ...


@dataclasses.dataclass
class _Running:
    """A started program. `results` is None until the call that starts it returns."""

    launch: Launch
    since: float
    results: list[_Result] | None = None

    def has_finished(self) -> bool:
        with contextlib.suppress(RuntimeError):  # Its result was donated, or it failed.
            return self.results is not None and all(x.is_ready() for x in self.results)
        return True


class _Origins:
    """Which launch made each live array. Arrays are not hashable, hence the ids."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Origin, weakref.ref[object]]] = {}

    def of(self, args: Sequence[object]) -> dict[int, Origin]:
        found = (self._known.get(id(each)) for each in args)
        return {i: entry[0] for i, entry in enumerate(found) if entry}

    def note(self, launch: Launch, results: Sequence[object]) -> None:
        for i, array in enumerate(results):
            forget = functools.partial(self._known.pop, id(array))
            origin = launch.hosts, launch.number, i
            self._known[id(array)] = origin, weakref.ref(array, forget)


class _Threads:
    """Stops a launch that could as well have come before the latest one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._latest: Launch | None = None

    def check(self, launch: Launch) -> None:
        with self._lock:
            rival = self._latest if thread_order.known_launch() < self._count else None
            if rival is None:
                self._count, self._latest = self._count + 1, launch
                thread_order.learn_of_launch(self._count)
        if rival:
            worker.tell_parent(Race(rival, launch))
            threading.Event().wait()  # The parent ends this host.


class _Reporter:
    def __init__(self, compare: bool) -> None:
        self._compare = compare
        self._lock = threading.Lock()
        self._counts = collections.Counter[tuple[int, ...]]()
        self._keys = itertools.count()
        self._running = collections.deque[_Running]()
        self._origins, self._threads = _Origins(), _Threads()

    def replace(self, executable: Executable, start: Start) -> Start:
        if not (self._compare or executable.has_collectives):
            return start
        hosts = tuple(sorted({device.process_index for device in executable.devices}))
        name, key = executable.name, next(self._keys)
        unsent = [described(executable)] if self._compare else []

        def reported(*args: object) -> Sequence[object]:
            thread = threading.current_thread().name
            origins = self._origins.of(args) if self._compare else {}
            launch = Launch(hosts, 0, name, _users_line(), key, None, origins, thread)
            running = self._report(launch, unsent)
            results: Sequence[object] = ()
            try:
                results = start(*args)
                if self._compare:
                    self._origins.note(running.launch, results)
                return results
            finally:
                # All results are ready at once, and the smallest costs least to keep.
                arrays = (x for x in results if isinstance(x, jax.Array))
                smallest = sorted(arrays, key=lambda x: x.size)[:1]
                running.results = cast(list[_Result], smallest)

        return reported

    def _report(self, launch: Launch, unsent: list[Program]) -> _Running:
        if self._compare:  # Before the lock, which the other thread may never free.
            self._threads.check(launch)
        with self._lock:
            self._counts[launch.hosts] += 1
            program = unsent.pop() if unsent else None
            launch = launch._replace(number=self._counts[launch.hosts], program=program)
            running = _Running(launch, time.monotonic())
            worker.tell_parent(launch)
            if self._compare:
                worker.wait_for_permission()
            else:
                self._forget_finished()
                self._running.append(running)
        return running

    def report_stalls(self) -> None:
        """Runs in a thread, since the main one may be what is waiting."""
        while True:
            time.sleep(_STALL_SECONDS / 4)
            with self._lock:
                self._forget_finished()
                oldest = self._running[0] if self._running else None
                if oldest and time.monotonic() - oldest.since > _STALL_SECONDS:
                    worker.tell_parent(Stalled(oldest.launch))

    def _forget_finished(self) -> None:
        while self._running and self._running[0].has_finished():
            self._running.popleft()


def _users_line() -> str:
    frame = user_frame(skip_libraries=True)
    code = frame.f_code
    return f"{os.path.basename(code.co_filename)}:{frame.f_lineno} in {code.co_name}"
