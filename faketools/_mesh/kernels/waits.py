"""Finds the waits that never end in a simulator, which would just hang."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from faketools._jax import jaxprs
from faketools._jax.hooks.patch import Wrapper, wrapped
from faketools._jax.names import Names

_POLL_SECONDS = 0.05
_MOST_LISTED = 8
_WARPS = 4  # In what Mosaic GPU calls a thread.


def on_core(subscriber: Wrapper) -> contextlib.AbstractContextManager[None]:
    """`subscriber(run, *args)` surrounds the work of each core, in its own thread."""
    return wrapped(Names.run_core, subscriber)


class _Wait(NamedTuple):
    semaphore: Any
    amount: int
    core: int
    line: str

    @property
    def signalled(self) -> int:
        return int(self.semaphore.count_by_core[self.core])

    @property
    def copies(self) -> list[Callable[[], None]]:
        """The simulator carries out a copy only when somebody waits for it."""
        copies: list[Callable[[], None]] = self.semaphore.tasks[self.core]
        return copies

    @property
    def is_stuck(self) -> bool:
        return self.signalled < self.amount and not self.copies


class Waits:
    """Watches one run of a TPU's kernel.

    Args:
        name_of: Names a device, given its number.
        line: Returns the line of the kernel that the calling thread has reached.
    """

    def __init__(self, name_of: Callable[[int], str], line: Callable[[], str]) -> None:
        self._name_of, self._line = name_of, line
        self._lock = threading.Lock()
        self._stuck: dict[int, _Wait] = {}
        self._finished_cores = 0
        self._memory: Any = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            wrapped(Names.semaphore_wait, self._wait),
            on_core(self._run_core),
            wrapped(
                Names.tpu_simulator.member("_clear_shared_memory"), self._keep_memory
            ),
        ):
            yield
        self._check_nothing_is_left()

    def _run_core(self, original: Wrapper, *args: object) -> None:
        original(*args)
        with self._lock:
            self._finished_cores += 1

    def _keep_memory(self, original: Wrapper) -> None:
        self._memory = Names.tpu_simulator.member("_shared_memory").value
        original()

    def _wait(
        self,
        original: Wrapper,
        semaphore: Any,
        amount: int,
        core: int,
        **options: object,
    ) -> object:
        """Calls the simulator's own wait only once that would not block."""
        wait = _Wait(semaphore, amount, int(core), self._line())
        while wait.signalled < amount:
            with semaphore.cv:
                copy = wait.copies.pop() if wait.copies else None
            if copy:
                copy()
            else:
                self._block(wait)
        return original(semaphore, amount, core, **options)

    def _block(self, wait: _Wait) -> None:
        memory = wait.semaphore.shared_memory
        with self._lock:
            self._stuck[wait.core] = wait
        while wait.is_stuck:
            memory.check_failed()
            with self._lock:  # No core that is listed can go on without it.
                ended = memory.clean_up_barrier.n_waiting
                if memory.num_cores_per_device > 1:
                    ended = self._finished_cores
                if len(self._stuck) + ended == memory.num_cores and all(
                    each.is_stuck for each in self._stuck.values()
                ):
                    raise RuntimeError(self._deadlock(memory))
            with wait.semaphore.cv:
                if wait.is_stuck:
                    wait.semaphore.cv.wait(_POLL_SECONDS)
        with self._lock:
            del self._stuck[wait.core]

    def _core_name(self, memory: Any, core: int) -> str:
        device, own = divmod(core, memory.num_cores_per_device)
        is_shared = memory.num_cores_per_device > 1
        return self._name_of(device) + (f", core {own}," if is_shared else "")

    def _deadlock(self, memory: Any) -> str:
        rows = [
            f"  {self._core_name(memory, core)} waits at {wait.line} for a count of "
            f"{wait.amount}, and has {wait.signalled}"
            for core, wait in sorted(self._stuck.items())
        ]
        if len(rows) > _MOST_LISTED:
            rows[_MOST_LISTED:] = [f"  and {len(rows) - _MOST_LISTED} more"]
        return (
            "a wait can never end, since every device waits or has finished:\n"
            + "\n".join(rows)
            + "\nOn real devices this would hang. Each wait needs a signal, or a copy "
            "of as many bytes, on the same semaphore"
        )

    def _check_nothing_is_left(self) -> None:
        """A TPU halts if a kernel ends with a semaphore that is not zero."""
        for semaphore in self._memory.sem.values():
            for core, count in enumerate(semaphore.count_by_core):
                name = self._core_name(self._memory, core)
                for copy in (task.__self__ for task in semaphore.tasks[core]):
                    if copy.state.name == "STARTED" or (
                        copy.state.name == "READ" and copy.dst_sem is semaphore
                    ):
                        line = jaxprs.source_line(copy.source_info)
                        raise RuntimeError(f"{name} never waits for the copy at {line}")
                if count:
                    raise RuntimeError(
                        f"{name} ends with a semaphore at {count}, which a TPU "
                        "refuses. Wait for each signal, and for both ends of a copy"
                    )


class Barriers:
    """Watches one run of a GPU's kernel, with `threads` at a time on each device."""

    def __init__(self, devices: int, threads: int, line: Callable[[], str]) -> None:
        self._devices, self._warps, self._line = devices, threads * _WARPS, line
        self._lock = threading.Lock()
        # The line and the warps of each thread that waits, since the last arrival.
        self._stuck: dict[int, tuple[str, int]] = {}
        self._finished = collections.Counter[int]()
        self._outermost: object = None
        self._own = threading.local()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            wrapped(Names.new_barrier, self._new_barrier),
            on_core(self._run),
        ):
            yield

    def _run(
        self, original: Wrapper, body: object, shared: object, *args: object
    ) -> None:
        """Runs one thread, or one of its warps. Those that start together share."""
        with self._lock:
            self._outermost = self._outermost or body
        is_warp = body is not self._outermost
        self._own.warps = 1 if is_warp else _WARPS
        try:
            original(body, shared, *args)
        finally:
            with self._lock:
                self._finished[id(shared)] += self._own.warps
                if self._finished[id(shared)] == (_WARPS if is_warp else self._warps):
                    del self._finished[id(shared)]

    def _new_barrier(
        self, original: Wrapper, barrier: Any, *args: object, **options: object
    ) -> None:
        original(barrier, *args, **options)
        condition = barrier.cv
        condition.wait = functools.partial(self._wait, condition.wait)
        condition.notify_all = functools.partial(self._notify, condition.notify_all)

    def _notify(self, original: Callable[[], None]) -> None:
        with self._lock:
            self._stuck.clear()
        original()

    def _wait(self, original: Callable[[float], bool]) -> None:
        """The barrier calls this again for as long as its phase is not complete."""
        with self._lock:
            own = getattr(self._own, "warps", _WARPS)
            self._stuck[threading.get_ident()] = self._line(), own
            waiting = sum(warps for _, warps in self._stuck.values())
            if waiting + self._finished.total() >= self._devices * self._warps:
                lines = ", ".join(sorted({line for line, _ in self._stuck.values()}))
                raise RuntimeError(
                    "a wait can never end, since every thread of the block has "
                    f"finished or waits for a barrier, at {lines}. On a real GPU this "
                    "would hang. A barrier needs all of its `num_arrivals`"
                )
        original(_POLL_SECONDS)
