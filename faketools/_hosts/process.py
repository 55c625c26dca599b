"""The parent's handle on one host: its process, its pipes and its output."""

import collections
import contextlib
import os
import re
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from faketools._hosts import protocol, worker
from faketools._hosts.distributed import host_environment
from faketools._hosts.imports import search_path

_PROGRAM = f"""\
import sys
pipes, parent, sys.path[:] = sys.argv[1].split(), int(sys.argv[2]), sys.argv[3:]
del sys.argv[1:]
import {protocol.__name__} as protocol, {worker.__name__} as worker
worker.main(protocol.Pipes(*map(int, pipes)), parent)
"""

# Gloo's greeting, which threads write piece by piece over each other's.
_GLOO_GREETING = re.compile(
    rb"(\[Gloo\] Rank | is connected to | peer ranks\. "
    rb"|Expected number of connected peer ranks is : |\d)*"
)
_CHUNK = 1 << 20


class _Output:
    """Passes one of a host's streams on to the parent's, with a label on each line."""

    def __init__(self, index: int, stream: str, *, native: bool = False) -> None:
        self._label, self._stream, self._native = f"[host {index}] ", stream, native
        self._partial = bytearray()
        self._unfinished_greetings = 0
        self.last_lines: collections.deque[str] = collections.deque(maxlen=10)

    def feed(self, data: bytes) -> None:
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            lines, self._partial = (self._partial + whole).split(b"\n"), bytearray()
            self._show([line for line in lines if not self._is_greeting(line)])
        self._partial += rest

    def flush(self) -> None:
        if self._partial and not self._unfinished_greetings:
            self.feed(b"\n")

    def _is_greeting(self, line: bytearray) -> bool:
        if not (self._native and _GLOO_GREETING.fullmatch(line)):
            return False
        # Each greeting brings one newline, wherever among the pieces it lands.
        started = self._unfinished_greetings + line.count(b"[Gloo]")
        self._unfinished_greetings = max(started - 1, 0)
        return started > 0

    def _show(self, lines: list[bytearray]) -> None:
        texts = [line.decode(errors="replace") for line in lines]
        self.last_lines.extend(texts)
        if texts and (stream := getattr(sys, self._stream)):
            text = "".join(f"{self._label}{text}\n" for text in texts)
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()


class Host:
    """Nothing here blocks: the cluster waits on `selector` for all hosts at once.

    Attributes:
        reply: The answer to the latest request, once it has come.
        ended_at: When the process was first seen to have ended.
        stacks: What the host's fault handler has written.
        launch_counts: How many programs it has told of, by the hosts that they span.
        programs: Its multi-host programs by key, if they are being compared.
        asking: The launch that waits for `permit`, if programs are being compared.
        stalled: The latest launch that it has said is slow to finish.
        race: Two launches that it has said could have come in either order.
    """

    def __init__(self, index: int, selector: selectors.BaseSelector) -> None:
        self.index = index
        self.busy = False
        self.reply: protocol.Returned | protocol.Raised | None = None
        self.ended_at: float | None = None
        self.stacks = bytearray()
        self.settings: dict[str, object] = {}
        self.launch_counts = collections.Counter[tuple[int, ...]]()
        self.programs: dict[int, protocol.Program] = {}
        self.asking: protocol.Launch | None = None
        self.stalled: protocol.Launch | None = None
        self.race: protocol.Race | None = None
        self.errors = _Output(index, "stderr")
        self._prints = _Output(index, "stdout")
        self._native = _Output(index, "stdout", native=True)
        self._selector = selector
        self._process: subprocess.Popen[bytes] | None = None
        self._open: list[int] = []
        self._readers: dict[int, Callable[[bytes], object]] = {}
        self._received = bytearray()
        self._unsent = memoryview(b"")

    def start(self) -> None:
        with contextlib.ExitStack() as host_ends:

            def pipe(reader: Callable[[bytes], object] | None) -> tuple[int, int]:
                read, write = os.pipe()
                ours, theirs = (read, write) if reader else (write, read)
                self._open.append(ours)
                host_ends.callback(os.close, theirs)
                os.set_blocking(ours, False)
                if reader:
                    self._readers[ours] = reader
                    self._selector.register(ours, selectors.EVENT_READ, self._read)
                return ours, theirs

            self._requests, requests = pipe(None)
            self._permits, permits = pipe(None)
            pipes = protocol.Pipes(
                requests=requests,
                replies=pipe(self._receive)[1],
                prints=pipe(self._prints.feed)[1],
                stacks=pipe(self.stacks.extend)[1],
                lifeline=pipe(None)[1],
                permits=permits,
            )
            arguments = " ".join(map(str, pipes)), str(os.getpid()), *search_path()
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=pipe(self._native.feed)[1],
                stderr=pipe(self.errors.feed)[1],
                pass_fds=pipes,
                env=host_environment() | {"PYTHONIOENCODING": "utf-8"},
                # A group of its own: Ctrl-C reaches only the parent, and whatever
                # the host starts can be ended with it.
                start_new_session=True,
            )

    def send(self, request: protocol.Request | None) -> None:
        """Queues a request; None asks the host to exit."""
        self.busy, self.reply = True, None
        if not self._unsent:
            self._selector.register(self._requests, selectors.EVENT_WRITE, self._write)
        self._unsent = memoryview(bytes(self._unsent) + protocol.framed(request))

    def permit(self) -> None:
        """Lets the host start the program that it is asking to."""
        self.asking = None
        with contextlib.suppress(BrokenPipeError):
            os.write(self._permits, b".")

    @property
    def exit_code(self) -> int | None:
        return self._process.returncode if self._process else None

    def notice_exit(self) -> None:
        """Pipes cannot tell: the host's own children may hold them open."""
        if self._process and self.ended_at is None and self._process.poll() is not None:
            self.ended_at = time.monotonic()
            self._signal_group(signal.SIGKILL)
            self.drain()

    def ask_for_stack(self) -> None:
        self.stacks.clear()
        if self._process:
            self._process.send_signal(protocol.stack_signal())

    def drain(self) -> None:
        """Takes in what the host has written so far, unfinished lines too."""
        for pipe in list(self._readers):
            self._read(pipe)
        for output in (self._prints, self._native, self.errors):
            output.flush()

    def kill(self) -> None:
        if self.ended_at is None:
            self._signal_group(signal.SIGKILL)

    def close(self) -> None:
        """Waits for the process, which must have been killed, and frees its pipes."""
        try:
            if self._process:
                self._process.wait()
            self.drain()
        finally:
            self._readers.clear()
            while self._open:
                os.close(self._open.pop())

    def _signal_group(self, number: int) -> None:
        # macOS refuses to signal a group that holds only a finished process.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self._process:
                os.killpg(self._process.pid, number)

    def _read(self, pipe: int) -> None:
        try:
            data = os.read(pipe, _CHUNK)
        except BlockingIOError:
            return
        if data:
            self._readers[pipe](data)
        else:
            self._selector.unregister(pipe)
            del self._readers[pipe]

    def _write(self, pipe: int) -> None:
        try:
            self._unsent = self._unsent[os.write(pipe, self._unsent[:_CHUNK]) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._unsent = memoryview(b"")
        if not self._unsent:
            self._selector.unregister(pipe)

    def _receive(self, data: bytes) -> None:
        self._received += data
        for message in protocol.take_messages(self._received):
            if isinstance(message, protocol.Launch):
                self.launch_counts[message.hosts] = message.number
                if message.program:
                    self.programs[message.key] = message.program
                if message.key in self.programs:
                    self.asking = message
            elif isinstance(message, protocol.Race):
                self.race = self.race or message
            elif isinstance(message, protocol.Stalled):
                self.stalled = message.launch
            elif isinstance(message, protocol.Returned | protocol.Raised):
                self.busy, self.reply = False, message
