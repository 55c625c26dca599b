"""Tells whether a thread's launch has to come after the one before, or only happens to.

Launches are numbered, and each thread knows the latest one that is sure to be in its
past. That knowledge passes on where a thread is started or joined, and where a pool's
task is submitted or its result is taken. Python has no hooks there, so a host wraps
those methods. A lock gives no order, and a queue or an event is not followed.
"""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from faketools._jax.hooks.patch import around

_known = weakref.WeakKeyDictionary[threading.Thread, int]()
# For each task, a list that gets what the task knew when it ended.
_known_by_task = weakref.WeakKeyDictionary[Future[object], list[int]]()


def known_launch() -> int:
    """Returns the number of the latest launch that this thread cannot overtake."""
    return _known.get(threading.current_thread(), 0)


def learn_of_launch(number: int) -> None:
    _known[threading.current_thread()] = max(number, known_launch())


def follow_threads() -> None:
    """Lasts for the rest of the process."""
    for owner, name, wrapper in (
        (threading.Thread, "start", _start),
        (threading.Thread, "join", _join),
        (ThreadPoolExecutor, "submit", _submit),
        (Future, "result", _wait_for_task),
        (Future, "exception", _wait_for_task),
    ):
        setattr(owner, name, around(wrapper, getattr(owner, name)))


def _start(start: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    _known.setdefault(thread, known_launch())
    start(thread)


def _join(
    join: Callable[..., None], thread: threading.Thread, timeout: float | None = None
) -> None:
    join(thread, timeout)
    if not thread.is_alive():
        learn_of_launch(_known.get(thread, 0))


def _submit(
    submit: Callable[..., Future[object]],
    pool: ThreadPoolExecutor,
    function: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> Future[object]:
    at_submit, at_end = known_launch(), list[int]()

    def task() -> object:
        before = known_launch()
        if pool._max_workers > 1:  # Which tasks share a thread is then luck.
            _known[threading.current_thread()] = 0
        learn_of_launch(at_submit)
        try:
            return function(*args, **kwargs)
        finally:
            at_end.append(known_launch())
            learn_of_launch(before)

    future = submit(pool, task)
    _known_by_task[future] = at_end
    return future


def _wait_for_task(
    wait: Callable[..., object], future: Future[object], timeout: float | None = None
) -> object:
    try:
        return wait(future, timeout)
    finally:
        for number in _known_by_task.get(future, ()):
            learn_of_launch(number)
