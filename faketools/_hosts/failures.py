"""Finds the host to blame, and words what happened to all of them."""

import contextlib
import os
import re
import signal
import textwrap
import traceback
from collections.abc import Sequence

from faketools._errors import HostError
from faketools._hosts.launch_checks import Conflict
from faketools._hosts.pickling import Codec
from faketools._hosts.process import Host
from faketools._hosts.protocol import Raised
from faketools._hosts.worker import users_frames
from faketools._util.frames import is_users

_LOST_PEER = re.compile(
    r"gloo|unavailable|coordination|(connection|socket) (closed|reset)", re.I
)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)\n', re.M)
_LAST_FRAME = re.compile(rb'("<string>", line \d+ in <module>|  \.\.\.)\n\Z')


def has_failed(host: Host) -> bool:
    return host.ended_at is not None or isinstance(host.reply, Raised)


def may_be_a_symptom(host: Host) -> bool:
    """Whether this is how a host fails when another has died."""
    if isinstance(host.reply, Raised):
        return bool(_LOST_PEER.search(host.reply.summary))
    # The runtime aborts a host that loses its coordinator, which is host 0.
    return host.index != 0 and host.exit_code == -signal.SIGABRT


def first_to_fail(hosts: Sequence[Host]) -> Host:
    """A death is seen a little late, so its symptoms may seem to come before it."""
    dead = {host.index for host in hosts if host.ended_at is not None}

    def order(host: Host) -> tuple[bool, float]:
        if isinstance(host.reply, Raised):
            return may_be_a_symptom(host) and bool(dead - {host.index}), host.reply.time
        return may_be_a_symptom(host) and 0 in dead, host.ended_at or 0.0

    return min(filter(has_failed, hosts), key=order)


def has_whole_stack(host: Host) -> bool:
    """The main thread comes last, and ends at the host's program or at 100 frames."""
    return bool(_LAST_FRAME.search(host.stacks))


def failure(what: str, culprit: Host, hosts: Sequence[Host], codec: Codec) -> HostError:
    if isinstance(culprit.reply, Raised):
        trace = culprit.reply.traceback
        headline, details = f"raised {_first_line(culprit.reply)}", [trace]
    else:
        trace = _format(_stack(culprit))
        headline, details = _ending(culprit), [trace] if trace else []
        if culprit.errors.last_lines:
            last = textwrap.indent("\n".join(culprit.errors.last_lines), "  ")
            details.append(f"The last that it wrote to stderr:\n{last}")
    others = [f"  host {h.index} {_state(h)}" for h in hosts if h is not culprit]
    if others:
        details.append("\n".join(["The other hosts:", *others]))
    headline = f"{what}: host {culprit.index} of {len(hosts)} {headline}"
    error = HostError("\n\n".join([headline, *details]), culprit.index, trace)
    if isinstance(culprit.reply, Raised):
        error.__cause__ = _exception(culprit.reply, codec)
    return error


def time_out(what: str, seconds: float, hosts: Sequence[Host]) -> HostError:
    stuck = [host for host in hosts if host.busy]
    traces = {host.index: _format(_stack(host)) for host in stuck}
    lines = [f"{what}: timed out after {seconds:g} s"]
    lines += [f"  host {host.index} {_state(host)}" for host in hosts]
    lines.append(
        "A collective waits for ever unless every host makes the same calls in the "
        "same order. If the hosts are only slow, pass a larger timeout."
    )
    lines += [f"\nHost {index}: {trace}" for index, trace in traces.items() if trace]
    error = HostError("\n".join(lines), stuck[0].index, traces[stuck[0].index])
    error.__cause__ = TimeoutError(f"no result after {seconds:g} s")
    return error


def deadlock(what: str, conflict: Conflict, hosts: Sequence[Host]) -> HostError:
    headline, *lines = conflict.lines
    others = [
        f"  host {h.index} {_state(h)}" for h in hosts if h.index not in conflict.hosts
    ]
    if others:
        lines += ["", "The other hosts:", *others]
    trace = _format(_stack(hosts[conflict.blamed]))
    return HostError("\n".join([f"{what}: {headline}", *lines]), conflict.blamed, trace)


def _exception(raised: Raised, codec: Codec) -> BaseException:
    for pickled in raised.exceptions:
        with contextlib.suppress(Exception):
            if isinstance(error := codec.loads(pickled), BaseException):
                return error
    return RuntimeError(raised.summary)


def _first_line(raised: Raised) -> str:
    return textwrap.shorten(raised.summary.partition("\n")[0], 200, placeholder=" ...")


def _state(host: Host) -> str:
    if isinstance(host.reply, Raised):
        return f"raised {_first_line(host.reply)}"
    if host.ended_at is not None:
        return _ending(host)
    if not host.busy:
        return "had returned" if host.reply else "was idle"
    stack = _stack(host)
    if not stack:
        return "was still running"
    # The user's own line says more than the line of a library beneath it.
    own = [frame for frame in stack if is_users(frame.filename)]
    frame = (own or stack)[-1]
    place = f"{os.path.basename(frame.filename)}:{frame.lineno} in {frame.name}"
    return f"was at {place}: {frame.line}" if frame.line else f"was at {place}"


def _ending(host: Host) -> str:
    code = host.exit_code or 0
    if code >= 0:
        return f"exited with code {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _stack(host: Host) -> list[traceback.FrameSummary]:
    """The main thread's frames, outermost first, from where the user's code starts."""
    text = host.stacks.decode(errors="replace").rpartition("most recent call first")[2]
    frames = [
        traceback.FrameSummary(_unescaped(file), int(line), _unescaped(name))
        for file, line, name in reversed(_FRAME.findall(text))
    ]
    return users_frames(frames) or frames[-1:]


def _unescaped(text: str) -> str:
    """The fault handler writes only ASCII."""
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda match: chr(int(match[0][2:], 16)), text)


def _format(stack: list[traceback.FrameSummary]) -> str:
    lines = traceback.StackSummary.from_list(stack).format()
    return "".join(["Stack (most recent call last):\n", *lines])[:-1] if lines else ""
