"""Keeps Ctrl-C from landing in the middle of a change to JAX."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Delivers a Ctrl-C that comes during the block when the block has ended."""
    handler = signal.getsignal(signal.SIGINT)
    # Python runs its handlers in the main thread alone.
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not (in_main_thread and callable(handler)):
        yield
        return
    interrupted: list[FrameType | None] = []
    try:
        signal.signal(signal.SIGINT, lambda _, frame: interrupted.append(frame))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupted:
            handler(signal.SIGINT, interrupted[0])
