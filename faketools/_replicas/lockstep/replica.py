"""One replica of a map: a thread that runs only when the scheduler lets it."""

import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import queue
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from types import FrameType

import jax

from faketools._jax import config, tracing
from faketools._jax.types import SourceInfo
from faketools._replicas.core.grid import Grid
from faketools._replicas.lockstep import thread_state

Arrays = Sequence[jax.Array]
# What `psend` has sent and `precv` has not yet taken, with the line that sent it.
Mailboxes = collections.defaultdict[
    Hashable, collections.deque[tuple[jax.Array, SourceInfo]]
]


@dataclasses.dataclass
class PendingCollective:
    """One replica's call of a collective, while it waits for the rest of its group."""

    axes: tuple[Hashable, ...]
    members: tuple[int, ...]
    # Must be equal in all members. It is shown as `description` if it is not.
    signature: Hashable
    description: Callable[[], str]
    source: SourceInfo
    operands: Arrays = ()
    # Whether the operand is a Python or NumPy value, or an array from outside the map.
    is_constant: bool = False
    # From the members' calls to their results, both in the members' order. With
    # no results, each replica goes on by itself.
    compute: Callable[[Sequence["PendingCollective"]], Sequence[Arrays] | None] = (
        lambda _: None
    )
    # Whether the replica can go on by itself if the others do not come.
    can_go_on: Callable[[], bool] = lambda: False
    # Whether JAX makes it, and not the user, to sum a replicated value's gradient.
    sums_gradient: bool = False


class _Abandoned(BaseException):
    """Unwinds a replica after another has failed. User code should not catch it."""


class _Thread(threading.local):
    replica: "Replica | None" = None


_thread = _Thread()


def current_replica() -> "Replica | None":
    return _thread.replica


class Caller:
    """What the replicas of one call take over from the thread that made the call."""

    def __init__(self) -> None:
        self.adopt_settings = config.settings_of_this_thread()
        self.state = thread_state.ThreadState()
        parent = current_replica()
        self.mailboxes: Mailboxes = (
            parent.caller.mailboxes
            if parent
            else collections.defaultdict(collections.deque)
        )


class Replica:
    def __init__(
        self,
        grid: Grid,
        index: int,
        label: str,
        body: Callable[["Replica"], None],
        caller: Caller,
        *,
        is_first: bool,
    ) -> None:
        self.grid, self.index, self.label, self.caller = grid, index, label, caller
        self.pending: PendingCollective | None = None
        self.collectives_done = 0
        # The replicas of a map that this one has called, while that runs.
        self.children: list[Replica] = []
        self.done = False
        # The outermost frame of user code. Afterwards it says where that returned.
        self.user_frame: FrameType | None = None
        self._body, self._is_first = body, is_first
        self._error: BaseException | None = None
        self._reply: Arrays | Exception | None = None
        self._last_attributes: thread_state.Attributes = []
        self.is_running = self._abandoned = False
        self._go: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._paused: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._context = contextvars.copy_context()
        self._thread = threading.Thread(
            target=self._context.run,
            args=(self._main,),
            name=f"faketools {label}",
            daemon=True,
        )

    # These run in the replica's thread.

    def wait_for(self, collective: PendingCollective) -> Arrays | None:
        """Returns this replica's results, or None if it is to go on by itself."""
        self.pending = collective
        self._pause()
        reply, self._reply = self._reply, None
        if isinstance(reply, Exception):  # Raised here, the traceback shows the line.
            raise reply
        return reply

    def wait_for_children(self, children: list["Replica"]) -> None:
        self.children = children
        self._pause()

    def note_user_frame(self) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame:
            if tracing.is_user_file(frame.f_code.co_filename):
                self.user_frame = frame
            frame = frame.f_back

    def _pause(self) -> None:
        if not self._abandoned:
            self.is_running = False
            self._paused.put(None)
            self._go.get()
        if self._abandoned:
            raise _Abandoned

    def _main(self) -> None:
        with contextlib.suppress(_Abandoned):
            try:
                self.caller.adopt_settings()
                thread_state.set_in_this_thread(self.caller.state.attributes)
                _thread.replica = self
                self._body(self)
                if self._is_first:
                    self._last_attributes = thread_state.attributes_in_this_thread()
            except BaseException as error:
                tracing.end_traceback_in_user_code(error)
                self._error = error
            self.done, self.is_running = True, False
            self._paused.put(None)

    # These run in the scheduler's thread.

    def advance(self) -> None:
        """Runs to the next collective or the end, and raises what the replica does."""
        while not (self.done or self.pending):
            self.caller.state.switch_to(self.index)
            for child in self.children:
                child.advance()
            if not all(child.done for child in self.children):
                return
            self.children = []
            self.is_running = True
            if self._thread.ident is None:
                self._thread.start()
            else:
                self._go.put(None)
            self._paused.get()
            if self._error is not None:
                self._error.add_note(self.label)
                raise self._error

    def release(self, reply: Arrays | Exception | None) -> None:
        self.pending, self._reply = None, reply

    def end(self) -> None:
        """Unwinds the replica if it has not finished, and waits for its thread."""
        if self._thread.ident is None:
            return
        if not self.done:
            self.caller.state.switch_to(self.index)
        end_all(self.children)
        self._abandoned = True
        if self.is_running:  # Ctrl-C went to the scheduler, so pass it on.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident), ctypes.py_object(_Abandoned)
            )
        self._go.put(None)
        self._thread.join()

    def is_busy(self) -> bool:
        return self.is_running or any(child.is_busy() for child in self.children)

    # This runs in the caller's thread.

    def hand_state_back(self) -> None:
        """Makes this replica's changes the caller's, as if it had run there."""
        self.caller.state.switch_to(self.index)
        thread_state.set_in_this_thread(self._last_attributes)
        for variable, value in self._context.items():
            variable.set(value)


def end_all(replicas: Sequence[Replica]) -> None:
    """Ends one replica at a time, and first the one that is still running."""
    busy_first = sorted(replicas, key=lambda replica: not replica.is_busy())
    with contextlib.ExitStack() as stack:
        for replica in reversed(busy_first):
            stack.callback(replica.end)
