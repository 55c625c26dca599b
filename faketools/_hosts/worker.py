"""The program that a host runs: it makes the calls that its parent sends.

JAX is imported only once the host is sure to die with its parent.
"""

import contextlib
import ctypes
import faulthandler
import io
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from faketools._hosts import protocol
from faketools._hosts.imports import Finder

if TYPE_CHECKING:
    from faketools._hosts.pickling import Codec

_pipes: protocol.Pipes | None = None
_writing = threading.Lock()


def on_a_host() -> bool:
    return _pipes is not None


def tell_parent(message: protocol.FromHost) -> None:
    assert _pipes
    with _writing, open(_pipes.replies, "wb", closefd=False) as replies:
        replies.write(protocol.framed(message))


def wait_for_permission() -> None:
    """Returns when the parent lets this host start the program that it told of."""
    assert _pipes
    os.read(_pipes.permits, 1)


def main(pipes: protocol.Pipes, parent: int) -> None:
    global _pipes
    _pipes = pipes
    for pipe in pipes:
        os.set_inheritable(pipe, False)
    _die_with_parent(pipes.lifeline, parent)
    faulthandler.enable(pipes.stacks)
    faulthandler.register(protocol.stack_signal(), pipes.stacks)
    # Gloo writes to the real standard output, from many threads at once.
    sys.stdout = io.TextIOWrapper(
        io.FileIO(pipes.prints, "w"), "utf-8", "backslashreplace", write_through=True
    )
    _write_whole_native_lines()
    _serve(pipes)


def _write_whole_native_lines() -> None:
    """Unbuffered, gloo's greeting comes in pieces, and other lines land inside it."""
    libc, size, line_buffered = ctypes.CDLL(None), ctypes.c_size_t(1 << 16), 1
    name = "__stdoutp" if sys.platform == "darwin" else "stdout"
    # C flushes the buffer at exit, so it has to outlive Python's objects.
    libc.malloc.restype = ctypes.c_void_p
    buffer = ctypes.c_void_p(libc.malloc(size))
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, name), buffer, line_buffered, size)


def join(port: int, index: int, hosts: int, n_devices: int) -> None:
    """The first call that each host makes."""
    from faketools._hosts.distributed import LOOPBACK, join_cluster

    # After a refused connection, gRPC waits a whole second to try again.
    while index:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                break
        time.sleep(0.01)
    join_cluster(port, index, hosts, n_devices)


def _serve(pipes: protocol.Pipes) -> None:
    import jax

    from faketools._hosts.distributed import take_on_settings
    from faketools._hosts.pickling import Codec

    codec, finder = Codec(on_host=True), Finder()
    sys.meta_path.insert(0, finder)
    joined, pid = False, os.getpid()
    for request in _requests(pipes.requests):
        reply: protocol.Returned | protocol.Raised
        try:
            if request.imports:
                finder.follow(request.imports)
            take_on_settings(request.settings)
            reply = protocol.Returned(_call(request.call, codec))
        except BaseException as error:
            reply = _report(error, codec)
        if os.getpid() != pid:  # The call forked, and this is the copy.
            os._exit(0)
        if not joined and isinstance(reply, protocol.Returned):
            joined = True
            codec.use_devices(jax.devices())
        tell_parent(reply)


def _requests(pipe: int) -> Iterator[protocol.Request]:
    received = bytearray()
    while chunk := os.read(pipe, 1 << 16):
        received += chunk
        for request in protocol.take_messages(received):
            if not isinstance(request, protocol.Request):
                return
            yield request


def _call(pickled: bytes, codec: "Codec") -> bytes:
    import jax

    from faketools._hosts.distributed import carried_settings, take_on_settings

    settings = carried_settings()
    with _noted("It was raised while the host loaded the function and its modules."):
        function = codec.loads(pickled)
    # The parent may have changed what these modules set when they are imported.
    take_on_settings(settings)
    result = function()
    jax.effects_barrier()
    with _noted("It was raised while the host pickled its result."):
        return codec.dumps(result)


@contextlib.contextmanager
def _noted(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def _report(error: BaseException, codec: "Codec") -> protocol.Raised:
    from faketools._hosts.distributed import preempted

    now = time.monotonic()
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = users_frames(report.stack)
    summary = "".join(report.format_exception_only()).strip()
    text = "".join(report.format()).rstrip()
    pickles = codec.dumps_exception(error)
    return protocol.Raised(pickles, text, summary, now, preempted.is_set())


def users_frames(
    stack: Sequence[traceback.FrameSummary],
) -> list[traceback.FrameSummary]:
    """Drops a host's own frames: those that lead to the user's code, and any within."""
    folder = os.path.dirname(__file__) + os.sep
    reporter = folder + "launch_reports.py"
    files = [frame.filename for frame in stack]
    if reporter in files:
        files = files[: files.index(reporter)]
    ours = [i for i, file in enumerate(files) if file.startswith(folder)]
    below = stack[ours[-1] + 1 if ours else 0 :]
    return [frame for frame in below if not frame.filename.startswith(folder)]


def _die_with_parent(lifeline: int, parent: int) -> None:
    """Ends this host, and all it started, when the parent's end of the pipe closes."""
    import fcntl

    if sys.platform == "linux":
        # The kernel does it, so it works even if native code never frees the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        poll = select.poll()
        poll.register(lifeline, select.POLLIN)
        # A fork of the parent may hold the pipe open after the parent has gone.
        while not poll.poll(500) and os.getppid() == parent:
            pass
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="faketools lifeline", daemon=True).start()
