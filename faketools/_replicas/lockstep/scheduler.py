"""Runs replicas one at a time, from one collective to the next.

The calling thread is the scheduler. In each round it lets every replica run, in order,
to its next collective; then it computes those that their whole group has reached. Since
it knows where every replica is, a deadlock is an error at once, with no time-out.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from faketools._replicas.core.grid import Grid
from faketools._replicas.lockstep import error_text
from faketools._replicas.lockstep.replica import (
    Caller,
    PendingCollective,
    Replica,
    current_replica,
    end_all,
)

# Each replica is a thread, and fake_devices has the same limit.
MAX_REPLICAS = 2048


def check_size(grid: Grid) -> None:
    if grid.size > MAX_REPLICAS:
        raise ValueError(
            f"lockstep runs at most {MAX_REPLICAS} replicas, one thread each, but this "
            f"map has {grid.size}. Debug with fewer, or use fake_pmap or fake_mesh."
        )


def run(
    grid: Grid, labels: Mapping[int, str], body: Callable[[Replica], None]
) -> list[Replica]:
    """Runs the replicas that `labels` names to their end. No thread outlives this."""
    caller, first = Caller(), next(iter(labels))
    replicas = [
        Replica(grid, index, label, body, caller, is_first=index == first)
        for index, label in labels.items()
    ]
    try:
        if parent := current_replica():  # The outer map's scheduler runs these too.
            parent.wait_for_children(replicas)
        else:
            _run_rounds(replicas)
    finally:
        replicas[0].hand_state_back()
    return replicas


def _run_rounds(replicas: list[Replica]) -> None:
    try:
        while True:
            for replica in replicas:
                replica.advance()
            if all(replica.done for replica in replicas):
                break
            _run_collectives(list(_with_descendants(replicas)))
    finally:
        end_all(replicas)
    for mailbox in replicas[0].caller.mailboxes.values():
        if mailbox:
            raise error_text.never_received(mailbox[0][1])


def _with_descendants(replicas: Sequence[Replica]) -> Iterator[Replica]:
    for replica in replicas:
        yield replica
        yield from _with_descendants(replica.children)


def _run_collectives(replicas: Sequence[Replica]) -> None:
    by_place = {(replica.grid, replica.index): replica for replica in replicas}
    waiting: dict[Hashable, dict[int, PendingCollective]] = defaultdict(dict)
    firsts: dict[Hashable, Replica] = {}
    key: Hashable
    for replica in replicas:
        if call := replica.pending:
            key = replica.grid, call.members[0], call.axes, call.signature
            waiting[key][replica.index] = call
            firsts.setdefault(key, replica)

    stuck, progress = [], False
    for key, calls in waiting.items():
        first = firsts[key]
        group = calls[first.index].members
        if len(calls) == len(group):
            members = [by_place[first.grid, index] for index in group]
            _compute(members, [calls[index] for index in group])
            progress = True
        elif free := [index for index, call in calls.items() if call.can_go_on()]:
            for index in free:
                by_place[first.grid, index].release(None)
            progress = True
        else:
            stuck.append((first, [by_place.get((first.grid, i)) for i in group]))
    for first, expected in stuck:
        if not progress or _is_deadlocked(first, expected):
            raise error_text.disagreement(first, expected)


def _is_deadlocked(first: Replica, members: Sequence[Replica | None]) -> bool:
    """Whether a member has ended, or waits for `first` at another collective."""
    assert first.pending
    for member in members:
        if member and member.done:
            return True
        if member and (other := member.pending):
            elsewhere = other.signature != first.pending.signature
            if elsewhere and first.index in other.members:
                return True
    return False


def _compute(members: Sequence[Replica], calls: Sequence[PendingCollective]) -> None:
    try:
        results = calls[0].compute(calls)
    except Exception as error:
        for member in members:
            member.release(error)
        return
    for i, member in enumerate(members):
        member.collectives_done += results is not None
        member.release(None if results is None else results[i])
