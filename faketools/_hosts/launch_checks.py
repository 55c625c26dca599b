"""The parent's side of the check on programs: who may start one, and who never can."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from faketools._hosts.process import Host
from faketools._hosts.protocol import Launch, Origin, Program, Race, Returned
from faketools._util.text import around_difference, numbered, table

_ADVICE = (
    "On real hosts this would hang or mix up data. Every host must run the same "
    "programs in the same order."
)
_RACE_ADVICE = (
    "Their order is a race. When two hosts settle it differently, they hang or mix up "
    "data. Launch multi-host programs from one thread, and hand other threads the "
    "results. Or wait for the other thread, with join() or its future's result()."
)
_ONLY_FINGERPRINT = (
    "the lines from which it was first called, or in its compiler options. This JAX "
    "takes such programs for different ones on CPU"
)


class Conflict(NamedTuple):
    """Why some hosts cannot go on.

    Attributes:
        blamed: The index of a host that is waiting.
        hosts: The indices of those that `lines` accounts for.
        lines: A headline, and the lines below it.
    """

    blamed: int
    hosts: frozenset[int]
    lines: list[str]


def permit_agreed(hosts: Sequence[Host]) -> None:
    """Starts each program for which all its hosts have asked, if they agree on it."""
    for group in {host.asking.hosts for host in hosts if host.asking}:
        first, *others = members = [hosts[index] for index in group]
        if all(_agree(first, other) for other in others):
            for host in members:
                host.permit()


def conflict(hosts: Sequence[Host]) -> Conflict | None:
    """Finds hosts that would wait for ever. Call `permit_agreed` first."""
    for host in hosts:
        if host.race:
            return _racing_threads(host.index, host.race)
    waiting = {h.index: launch for h in hosts if (launch := h.asking or h.stalled)}
    for index, launch in waiting.items():
        gone = [i for i in launch.hosts if _has_skipped(hosts[i], launch)]
        if gone and hosts[index].busy:
            return _left_waiting(gone, launch, waiting)
    asking = {host.index: host.asking for host in hosts if host.asking}
    for index, launch in asking.items():
        met = [i for i in launch.hosts if i in asking and index in asking[i].hosts]
        if not all(_agree(hosts[index], hosts[i]) for i in met):
            return _different_programs({i: hosts[i] for i in met}, asking)
    # Each waits for the next, in a ring.
    groups = {launch.hosts for launch in asking.values()}
    if len(groups) > 1 and all(host.asking or not host.busy for host in hosts):
        return _different_programs({i: hosts[i] for i in asking}, asking)
    return None


def _has_skipped(host: Host, launch: Launch) -> bool:
    has_returned = isinstance(host.reply, Returned)
    return has_returned and host.launch_counts[launch.hosts] < launch.number


def _program(host: Host) -> Program:
    assert host.asking
    return host.programs[host.asking.key]


def _agree(a: Host, b: Host) -> bool:
    if not (a.asking and b.asking and a.asking.hosts == b.asking.hosts):
        return False
    x, y = _program(a), _program(b)
    return (
        (x.lines == y.lines if x.lines and y.lines else x.compiled == y.compiled)
        and (x.signature, x.fingerprint) == (y.signature, y.fingerprint)
        and _mixed_argument(a.asking, b.asking) is None
    )


def _mixed_argument(a: Launch, b: Launch) -> tuple[str, str, str] | None:
    """Names an argument for which two hosts pass two arrays, and each host's."""
    for i, x in a.origins.items():
        if (y := b.origins.get(i, x)) != x:
            return f"which array is argument {i}", _origin(x), _origin(y)
    for i, ours in a.values.items():
        if (theirs := b.values.get(i, ours)) != ours:
            return f"the value of argument {i}, which must be the same", ours, theirs
    return None


def _racing_threads(index: int, race: Race) -> Conflict:
    headline = f"host {index} launches multi-host programs from two threads at once"
    rows = [(f"thread {each.thread!r}", each.name, each.place) for each in race]
    lines = [headline, *table(rows, len(rows)), _RACE_ADVICE]
    return Conflict(index, frozenset([index]), lines)


def _left_waiting(
    gone: list[int], launch: Launch, waiting: Mapping[int, Launch]
) -> Conflict:
    left = {
        i: each
        for i, each in waiting.items()
        if (each.hosts, each.number) == (launch.hosts, launch.number)
    }
    headline = (
        f"{numbered('host', gone)} {'has' if len(gone) == 1 else 'have'} returned "
        f"while {numbered('host', list(left))} "
        f"{'waits' if len(left) == 1 else 'wait'} in multi-host program {launch.number}"
    )
    lines = [headline, *_launch_rows(left), _ADVICE]
    return Conflict(min(left), frozenset([*gone, *left]), lines)


def _different_programs(
    hosts: Mapping[int, Host], asking: Mapping[int, Launch]
) -> Conflict:
    def likes(index: int) -> list[int]:
        return [i for i in hosts if _agree(hosts[index], hosts[i])]

    usual = max(map(likes, hosts), key=len)
    odd = next(index for index in hosts if index not in usual)
    where, ours, theirs = _first_difference(hosts[usual[0]], hosts[odd])
    rows = [(numbered("host", usual), ours), (numbered("host", likes(odd)), theirs)]
    lines = [
        f"the hosts disagree on multi-host program {asking[odd].number}",
        *_launch_rows({index: asking[index] for index in hosts}),
        f"The first difference is in {where}:",
        *table(rows, len(rows)),
        _ADVICE,
    ]
    return Conflict(odd, frozenset(hosts), lines)


def _launch_rows(launches: Mapping[int, Launch]) -> list[str]:
    hosts = collections.defaultdict(list)
    for index, launch in launches.items():
        thread = "" if launch.thread == "MainThread" else f", thread {launch.thread!r}"
        hosts[launch.name, launch.place + thread].append(index)
    rows = [(numbered("host", each), *call) for call, each in hosts.items()]
    return table(rows, len(rows))


def _first_difference(a: Host, b: Host) -> tuple[str, str, str]:
    """Returns what differs between two hosts' programs, and each one's version."""
    assert a.asking and b.asking
    if a.asking.hosts != b.asking.hosts:
        ours, theirs = (numbered("host", x.hosts) for x in (a.asking, b.asking))
        return "the hosts that it spans", ours, theirs
    x, y = _program(a), _program(b)
    for what in x.signature | y.signature:
        ours, theirs = (each.signature.get(what, "absent") for each in (x, y))
        if ours != theirs:
            return what, *_around_difference(ours, theirs)
    if not (x.lines and y.lines) and x.compiled != y.compiled:
        return "the compiled program", f"digest {x.compiled}", f"digest {y.compiled}"
    if x.lines == y.lines or not (x.lines and y.lines):
        if mixed := _mixed_argument(a.asking, b.asking):
            return mixed
        ours, theirs = (
            f"fingerprint {(p.fingerprint or b'').hex()[:16]}" for p in (x, y)
        )
        return _ONLY_FINGERPRINT, ours, theirs
    pairs = enumerate(itertools.zip_longest(x.lines, y.lines, fillvalue="absent"))
    i, (ours, theirs) = next((i, pair) for i, pair in pairs if pair[0] != pair[1])
    ours, theirs = _around_difference(ours, theirs)
    return (
        f"line {i + 1} of its StableHLO",
        ours + _source(x, i),
        theirs + _source(y, i),
    )


def _origin(origin: Origin) -> str:
    hosts, number, result = origin
    return (
        f"result {result} of multi-host program {number} on {numbered('host', hosts)}"
    )


def _source(program: Program, line: int) -> str:
    source = "".join(program.sources[line : line + 1])
    return f"  (from {source})" if source else ""


def _around_difference(a: str, b: str) -> tuple[str, str]:
    return around_difference(a, b, before=80, limit=240)
