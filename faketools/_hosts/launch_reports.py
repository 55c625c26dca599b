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
import numpy as np

from faketools._hosts import thread_order, worker
from faketools._hosts.launches import Executable, Start, contents, starts_replaced
from faketools._hosts.program_text import described
from faketools._hosts.protocol import Launch, Origin, Race, Stalled
from faketools._util.frames import frame_text, user_frame

_STALL_SECONDS = 2.0

# Never closed. It keeps its changes from being undone by the garbage collector.
_for_good = contextlib.ExitStack()


def report_launches(*, compare: bool) -> None:
    """Reports this host's multi-host programs from now on.

    Args:
        compare: Whether each one waits until the parent has compared it with the
            other hosts'. If not, only those with collectives are reported.
    """
    if compare:
        _for_good.enter_context(starts_replaced(_Comparing().replace, with_text=True))
        thread_order.follow_threads()
    else:
        watcher, name = _WatchingForStalls(), "faketools stalls"
        _for_good.enter_context(starts_replaced(watcher.replace, with_text=False))
        threading.Thread(target=watcher.report_stalls, name=name, daemon=True).start()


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
    """Numbers this host's programs and their launches, and tells the parent of them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = collections.Counter[tuple[int, ...]]()
        self._keys = itertools.count()

    def _template(self, executable: Executable) -> Launch:
        """Returns what all launches of a program have in common."""
        hosts = tuple(sorted({device.process_index for device in executable.devices}))
        return Launch(hosts, 0, executable.name, "", next(self._keys), None)

    def _send(self, launch: Launch) -> Launch:
        """Returns the launch with its number. The caller holds the lock."""
        self._counts[launch.hosts] += 1
        launch = launch._replace(number=self._counts[launch.hosts])
        worker.tell_parent(launch)
        return launch


class _Comparing(_Reporter):
    """Holds each launch back until the parent has compared it with the other hosts'."""

    def __init__(self) -> None:
        super().__init__()
        self._origins, self._threads = _Origins(), _Threads()

    def replace(self, executable: Executable, start: Start) -> Start:
        template, unsent = self._template(executable), [described(executable)]

        def reported(*args: object) -> Sequence[object]:
            used = ((i, x) for i, x in enumerate(args) if i in executable.used)
            launch = _made_here(template)._replace(
                origins=self._origins.of(args),
                values={i: contents(x) for i, x in used if _is_on_the_host(x)},
            )
            # Before the lock, which the other thread may never free.
            self._threads.check(launch)
            with self._lock:
                program = unsent.pop() if unsent else None
                launch = self._send(launch._replace(program=program))
                worker.wait_for_permission()
            results = start(*args)
            self._origins.note(launch, results)
            return results

        return reported


class _WatchingForStalls(_Reporter):
    """Lets launches go ahead, and reports those that take long to finish."""

    def __init__(self) -> None:
        super().__init__()
        self._running = collections.deque[_Running]()

    def replace(self, executable: Executable, start: Start) -> Start:
        if not executable.has_collectives:
            return start
        template = self._template(executable)

        def reported(*args: object) -> Sequence[object]:
            launch = _made_here(template)
            with self._lock:
                running = _Running(self._send(launch), time.monotonic())
                self._forget_finished()
                self._running.append(running)
            results: Sequence[object] = ()
            try:
                results = start(*args)
                return results
            finally:
                # All results are ready at once, and the smallest costs least to keep.
                arrays = (x for x in results if isinstance(x, jax.Array))
                smallest = sorted(arrays, key=lambda x: x.size)[:1]
                running.results = cast(list[_Result], smallest)

        return reported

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


def _is_on_the_host(x: object) -> bool:
    """Reading any other argument would make the host wait for its devices."""
    return isinstance(x, int | float | complex | np.ndarray | np.generic)


def _made_here(template: Launch) -> Launch:
    """Returns a launch from this thread, and from the user's line in it."""
    place = os.path.basename(frame_text(user_frame(skip_libraries=True)))
    return template._replace(place=place, thread=threading.current_thread().name)
