"""The text of the errors for replicas that disagree."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence

from faketools._errors import CollectiveMismatchError
from faketools._jax import jaxprs
from faketools._jax.types import SourceInfo
from faketools._replicas.core.errors import MISMATCH_ADVICE
from faketools._replicas.core.grid import Grid
from faketools._replicas.lockstep.replica import Replica
from faketools._util.frames import frame_text
from faketools._util.text import listing

MAX_SHOWN = 8
_GRADIENT_ADVICE = (
    "shard_map sums the gradient of a replicated value where it first meets a varying "
    "one. A branch or a Python number has made that differ between replicas, so the "
    "sum would hang or be wrong. In the function that is differentiated, first cast "
    "its replicated arguments: w = jax.lax.pcast(w, axis, to='varying')."
)


def coordinates(grid: Grid, replica: int) -> str:
    return ", ".join(f"{name}={i}" for name, i in grid.position(replica).items())


def disagreement(
    first: Replica, members: Sequence[Replica | None]
) -> CollectiveMismatchError:
    """`first` waits at a collective for `members`, who will not all come."""
    assert first.pending
    rows, advice = [], MISMATCH_ADVICE
    for index, member in zip(first.pending.members, members, strict=True):
        if member is None or member.children:
            rows.append((index, "is in another shard_map", ""))
        elif call := member.pending:
            what = call.description()
            if call.axes != first.pending.axes:
                what += f" over {_axes(call.axes)}"
            if call.sums_gradient:
                advice = _GRADIENT_ADVICE
            rows.append((index, what, jaxprs.source_line(call.source)))
        elif member.done:
            rows.append((index, "returned", _last_line(member)))
        else:
            rows.append((index, "is at another collective", _last_line(member)))
    return CollectiveMismatchError(
        f"replicas disagree on collective {first.collectives_done + 1} over "
        f"{_axes(first.pending.axes)}\n{_table(first.grid, rows)}\n{advice}"
    )


def never_received(source: SourceInfo) -> CollectiveMismatchError:
    return CollectiveMismatchError(
        f"psend at {jaxprs.source_line(source)} sent a value that no replica received. "
        "On real devices this would hang. Call precv with the same axis and perm."
    )


def different_outputs(
    what: str, replicas: Sequence[Replica], descriptions: Sequence[str]
) -> CollectiveMismatchError:
    rows = [
        (replica.index, f"returned {description}", _last_line(replica))
        for replica, description in zip(replicas, descriptions, strict=True)
    ]
    return CollectiveMismatchError(
        f"replicas disagree on {what}\n{_table(replicas[0].grid, rows)}\nOn real "
        "devices one program runs everywhere. Every replica must return the same "
        "structure, shapes and dtypes."
    )


def _axes(axes: Sequence[object]) -> str:
    return f"axis {axes[0]!r}" if len(axes) == 1 else f"axes {tuple(axes)!r}"


def _last_line(replica: Replica) -> str:
    return frame_text(replica.user_frame) if replica.user_frame else ""


def _table(grid: Grid, rows: Iterable[tuple[int, str, str]]) -> str:
    alike = defaultdict(list)
    for index, what, where in sorted(rows):
        alike[what, where.removeprefix(os.getcwd() + os.sep)].append(index)
    lines = [(names_of(grid, indices), *event) for event, indices in alike.items()]
    shown = lines[:MAX_SHOWN]
    who_width, what_width = (max(len(line[i]) for line in shown) for i in (0, 1))
    text = [
        f"  {who:{who_width}}  {what:{what_width}}  {where}".rstrip()
        for who, what, where in shown
    ]
    if len(lines) > len(shown):
        text.append(f"  and {len(lines) - len(shown)} more")
    return "\n".join(text)


def names_of(grid: Grid, indices: Sequence[int]) -> str:
    names = [
        str(index) if len(grid.sizes) == 1 else f"({coordinates(grid, index)})"
        for index in indices
    ]
    return f"replica{'s' * (len(indices) > 1)} {listing(names, MAX_SHOWN)}"
