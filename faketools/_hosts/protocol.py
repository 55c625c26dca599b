"""What a parent and a host say to each other, over pipes that only they hold."""

import pickle
import signal
import struct
from collections.abc import Mapping
from typing import NamedTuple

from faketools._hosts.imports import Imports

_LENGTH = struct.Struct("!Q")


def stack_signal() -> int:
    """Returns the signal that asks a host for its stack, and is ignored by default.

    It is no constant because Windows lacks it, and must be able to import this.
    """
    return signal.SIGURG


class Pipes(NamedTuple):
    """A host's ends of its pipes, apart from standard output and error."""

    requests: int
    replies: int
    prints: int
    stacks: int
    lifeline: int
    permits: int


class Request(NamedTuple):
    """A call to make, and what has changed in the parent since the last one."""

    call: bytes
    settings: dict[str, object]
    imports: Imports | None


class Returned(NamedTuple):
    value: bytes


class Raised(NamedTuple):
    """`exceptions` holds pickles of the exception, the most faithful first."""

    exceptions: list[bytes]
    traceback: str
    summary: str
    time: float
    preempted: bool = False


class Program(NamedTuple):
    """A multi-host program in the form in which hosts are compared.

    Attributes:
        signature: Its name, types, shardings and devices, by a description of each.
        lines: Its StableHLO, or nothing if that is not known.
        sources: The user's `file:line` for each of `lines`, where known.
        fingerprint: What this JAX needs to be equal on top of those, if anything.
        compiled: A digest of the compiler's output, for a program without `lines`.
    """

    signature: dict[str, str]
    lines: list[str]
    sources: list[str]
    fingerprint: bytes | None = None
    compiled: str = ""


Origin = tuple[tuple[int, ...], int, int]
"""The hosts and the number of the launch that made an array, and which result it is."""


class Launch(NamedTuple):
    """A host is about to start a program that spans `hosts`.

    Attributes:
        number: How many it has started on these hosts, this one included.
        place: The user's line that starts it.
        key: Tells the program from this host's others.
        program: Sent with its first launch, if programs are compared.
        origins: Of each argument that a multi-host program made, by position.
        thread: The name of the thread that starts it.
        values: Of each argument that is a number or a NumPy array, by position. JAX
            takes it for the same on every host.
    """

    hosts: tuple[int, ...]
    number: int
    name: str
    place: str
    key: int
    program: Program | None
    origins: Mapping[int, Origin] = {}
    thread: str = "MainThread"
    values: Mapping[int, str] = {}


class Race(NamedTuple):
    """Two threads of a host launch programs, and nothing puts them in order."""

    first: Launch
    second: Launch


class Stalled(NamedTuple):
    """A program has not finished, seconds after its launch."""

    launch: Launch


FromHost = Returned | Raised | Launch | Stalled | Race


def framed(message: Request | FromHost | None) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def take_messages(received: bytearray) -> list[object]:
    """Removes and returns the messages that have arrived in full."""
    messages = []
    while len(received) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
        if len(received) < end:
            break
        messages.append(pickle.loads(received[_LENGTH.size : end]))
        del received[:end]
    return messages
