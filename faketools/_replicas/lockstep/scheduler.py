"""Runs replicas one at a time, each in its own thread, from meeting to meeting.

The calling thread conducts. In each round it lets every replica run, in order, to its
next meeting; then it computes the meetings that all their members have reached. Since
it knows where everyone is, a deadlock is an error at once, with no time-out.
"""

import contextlib
import contextvars
import ctypes
import dataclasses
import queue
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from faketools._jax import config, tracing
from faketools._replicas.core.grid import Grid
from faketools._replicas.lockstep import error_text

# Each replica is a thread, and fake_devices has the same limit.
MAX_REPLICAS = 2048
# What an optional meeting gives when the others do not come.
ALONE = object()


@dataclasses.dataclass
class PendingCollective:
    """One replica's call of a collective."""

    axes: tuple[Hashable, ...]
    members: tuple[int, ...]
    # Must be equal in all members. It is shown as `description` if it is not.
    signature: Hashable
    description: Callable[[], str]
    source: Any
    value: Any
    # From the members' values to their results, both in the members' order.
    compute: Callable[[list[Any]], Sequence[Any]]
    optional: bool = False


class _Abandoned(BaseException):
    """Unwinds a replica after another has failed. User code should not catch it."""


class _Thread(threading.local):
    replica: "Replica | None" = None


_thread = _Thread()


def current_replica() -> "Replica | None":
    return _thread.replica


class Replica:
    def __init__(
        self,
        grid: Grid,
        index: int,
        label: str,
        body: Callable[["Replica"], Any],
        adopt_settings: Callable[[], None],
    ) -> None:
        self.grid, self.index, self.label = grid, index, label
        self.meeting: PendingCollective | None = None
        self.meetings_held = 0
        self.children: list[Replica] = []
        self.done = False
        self.result: Any = None
        # The outermost frame of user code. Afterwards it says where that returned.
        self.user_frame: FrameType | None = None
        self._body = body
        self._error: BaseException | None = None
        self._reply: Callable[[], Any] = lambda: None
        self._running = self._abandoned = False
        self._go: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._paused: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._main, adopt_settings),
            name=f"faketools {label}",
            daemon=True,
        )

    # These run in the replica's thread.

    def meet(self, meeting: PendingCollective) -> Any:
        self.meeting = meeting
        self._pause()
        return self._reply()

    def note_user_frame(self) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame:
            if tracing.is_user_file(frame.f_code.co_filename):
                self.user_frame = frame
            frame = frame.f_back

    def _pause(self) -> None:
        if not self._abandoned:
            self._running = False
            self._paused.put(None)
            self._go.get()
        if self._abandoned:
            raise _Abandoned

    def _main(self, settings: Callable[[], None]) -> None:
        with contextlib.suppress(_Abandoned):
            try:
                settings()
                _thread.replica = self
                self.result = self._body(self)
            except BaseException as error:
                tracing.end_traceback_in_user_code(error)
                self._error = error
            self.done, self._running = True, False
            self._paused.put(None)

    # These run in the conductor's.

    def advance(self) -> None:
        """Runs to the next meeting or to the end, and raises what the replica does."""
        while not (self.done or self.meeting):
            for child in self.children:
                child.advance()
            if not all(child.done for child in self.children):
                return
            self.children = []
            self._running = True
            if self._thread.ident is None:
                self._thread.start()
            else:
                self._go.put(None)
            self._paused.get()
            if self._error is not None:
                self._error.add_note(self.label)
                raise self._error

    def release(self, reply: Callable[[], Any]) -> None:
        self.meeting, self._reply = None, reply

    def abandon(self) -> None:
        for child in self.children:
            child.abandon()
        self._abandoned = True
        if self._thread.ident is None:
            return
        if self._running:  # Ctrl-C went to the conductor, so pass it on.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident), ctypes.py_object(_Abandoned)
            )
        self._go.put(None)
        self._thread.join()


def check_size(grid: Grid) -> None:
    if grid.size > MAX_REPLICAS:
        raise ValueError(
            f"lockstep runs at most {MAX_REPLICAS} replicas, one thread each, but this "
            f"map has {grid.size}. Debug with fewer, or use fake_pmap."
        )


def run(
    grid: Grid, labels: Mapping[int, str], body: Callable[[Replica], Any]
) -> list[Replica]:
    """Runs the replicas that `labels` names to their end. No thread outlives this."""
    settings = config.settings_of_this_thread()
    replicas = [Replica(grid, i, label, body, settings) for i, label in labels.items()]
    if parent := current_replica():  # A map inside a map: the conductor takes over.
        parent.children = replicas
        parent._pause()
    else:
        _conduct(replicas)
    return replicas


def _conduct(replicas: list[Replica]) -> None:
    try:
        while True:
            for replica in replicas:
                replica.advance()
            if all(replica.done for replica in replicas):
                return
            _hold_meetings(list(_with_descendants(replicas)))
    finally:
        with contextlib.ExitStack() as stack:
            for replica in reversed(replicas):
                stack.callback(replica.abandon)


def _with_descendants(replicas: Sequence[Replica]) -> Iterator[Replica]:
    for replica in replicas:
        yield replica
        yield from _with_descendants(replica.children)


def _hold_meetings(replicas: Sequence[Replica]) -> None:
    by_place = {(replica.grid, replica.index): replica for replica in replicas}
    arrivals: dict[Hashable, list[tuple[Replica, PendingCollective]]] = defaultdict(
        list
    )
    for replica in replicas:
        if meeting := replica.meeting:
            key = replica.grid, meeting.members[0], meeting.axes, meeting.signature
            arrivals[key].append((replica, meeting))

    stuck, progress = [], False
    for present in arrivals.values():
        first, meeting = present[0]
        members = [by_place.get((first.grid, index)) for index in meeting.members]
        if len(present) == len(members):
            values = {replica.index: own.value for replica, own in present}
            ordered = [by_place[first.grid, index] for index in meeting.members]
            _compute(meeting, ordered, [values[index] for index in meeting.members])
            progress = True
        elif optional := [replica for replica, own in present if own.optional]:
            for replica in optional:
                replica.release(lambda: ALONE)
            progress = True
        else:
            stuck.append((first, members))
    for first, members in stuck:
        if not progress or _can_never_meet(first, members):
            raise error_text.disagreement(first, members)


def _can_never_meet(first: Replica, members: Sequence[Replica | None]) -> bool:
    """Whether a member has ended, or waits for `first` somewhere else."""
    assert first.meeting
    for member in members:
        if member and member.done:
            return True
        if member and (other := member.meeting):
            elsewhere = other.signature != first.meeting.signature
            if elsewhere and first.index in other.members:
                return True
    return False


def _compute(
    meeting: PendingCollective, members: Sequence[Replica], values: list[Any]
) -> None:
    try:
        results = meeting.compute(values)
    except Exception as error:
        failure = error

        def fail() -> None:  # Raised in the replica, the traceback shows its line.
            raise failure

        for member in members:
            member.release(fail)
        return
    for member, result in zip(members, results, strict=True):
        member.meetings_held += result is not ALONE
        member.release(lambda result=result: result)  # type: ignore[misc]
