"""Shows on a terminal that a long compilation is still going."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 2.0
_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def progress(activity: str) -> Iterator[None]:
    """Keeps one line with the time taken on stderr, and erases it at the end."""
    stream = sys.stderr
    if not (stream and stream.isatty()):
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def show() -> None:
        if done.wait(QUIET_SECONDS):
            return
        while not done.is_set():
            line = f"{_CLEAR_LINE}{activity}: {time.monotonic() - start:.0f} s"
            print(line, end="", file=stream, flush=True)
            done.wait(1)
        print(_CLEAR_LINE, end="", file=stream, flush=True)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
