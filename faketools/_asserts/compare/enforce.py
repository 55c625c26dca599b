"""Holds leaves to a rule: now if their values are known, else when the program runs.

    enforce(ValueCheck(name, options, Finite(), summary), [leaves], lambda: paths(tree))

Either way the verdict and its wording come from `judge.py`.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from faketools._asserts.common.assertion import Forwarded
from faketools._asserts.compare import device_copies, judge
from faketools._asserts.compare.judge import Operand, ValueCheck
from faketools._asserts.compare.rules import Rule, Values
from faketools._asserts.compare.traced import pending
from faketools._asserts.compare.traced.check import TracedCheck
from faketools._jax import tracers, tracing
from faketools._jax.unknowns import Aspect, why_unknown

_NEEDS_CHEXIFY = (
    "the values are not known while jit, pmap, scan, cond or the like is tracing. "
    "Wrap the outermost function, as in faketools.chexify(jax.jit(f)), or run it "
    "under faketools.fake_jit(), or assert on its result."
)


def enforce(
    check: ValueCheck,
    columns: Sequence[Sequence[object]],
    labels: Callable[[], Sequence[str]],
) -> None:
    """Checks each row of `columns`, which hold one list of leaves per operand.

    `labels` names the rows, and is called only if that is needed.
    """
    doubtful = _doubtful(check.rule, columns)
    if not doubtful:
        return
    slot = pending.current_slot()
    # Code that is being traced may never run, such as a branch that is not taken.
    later = slot is not None and tracing.is_staging()
    rows = {i: [judge.as_array(column[i]) for column in columns] for i in doubtful}
    known, unknown = {}, {}  # Rows to judge now, and when the program runs.
    problems: judge.Problems = {}
    for i, row in rows.items():
        operands = [Operand.of(x) for x in row]
        if _masks_differ([column[i] for column in columns]):
            problems[i] = operands[0].describe(), "different elements are masked"
            continue
        waits = any(
            isinstance(x.value, jax.Array if later else jax.core.Tracer)
            for x in operands
        )
        if waits and not judge.refusal(check.rule, operands):
            unknown[i] = row
        else:
            known[i] = operands
    problems |= judge.judge(check.rule, known)
    if problems:
        raise judge.failure(check, problems, labels())
    if not unknown:
        return
    # Under `fake_jit` some code is still traced, but is then run step by step.
    if slot or (jax.config.jax_disable_jit and tracing.is_staging()):
        TracedCheck(check, unknown, labels(), slot).insert()
    elif tracing.is_staging():
        raise Forwarded(RuntimeError(f"{check.name}: {_NEEDS_CHEXIFY}"))
    else:  # An uncompiled shard_map, which runs each operation at once.
        with pending.reporting_at_end():
            enforce(check, columns, labels)


def _masks_differ(row: Sequence[Any]) -> bool:
    """Compares the masks of NumPy masked arrays, whose data alone the rules see."""
    if not any(isinstance(x, np.ma.MaskedArray) for x in row):
        return False
    try:
        first, *others = np.broadcast_arrays(*map(np.ma.getmask, row))
    except ValueError:  # The shapes differ, which the rule reports.
        return False
    return any((first != other).any() for other in others)


@np.errstate(all="ignore")
def _doubtful(rule: Rule, columns: Sequence[Sequence[object]]) -> list[int]:
    """Clears plain, small leaves in bulk, and returns the rows that are left."""
    left: list[int] = []
    batches: dict[np.dtype, _Batch] = {}
    rows: Iterable[tuple[Any, ...]] = zip(
        *[map(plain, c) for c in columns], strict=True
    )
    for i, row in enumerate(rows):
        first = row[0]
        for x in row:
            if x is None or (
                x is not first and (x.shape != first.shape or x.dtype != first.dtype)
            ):
                left.append(i)
                break
        else:
            batch = batches.get(first.dtype)
            if batch is None:
                batch = batches[first.dtype] = _Batch()
            batch.rows[i] = row
            batch.size += first.size
            if batch.size >= device_copies.BLOCK:
                left += batches.pop(first.dtype).doubtful(rule)
    for batch in batches.values():
        left += batch.doubtful(rule)
    return sorted(left)


class _Batch:
    """Rows of one dtype, which NumPy checks far faster as one array."""

    def __init__(self) -> None:
        self.rows: dict[int, tuple[Values, ...]] = {}
        self.size = 0

    def doubtful(self, rule: Rule) -> Collection[int]:
        flat = [
            np.concatenate(each, axis=None) if len(each) > 1 else each[0].ravel()
            for each in zip(*self.rows.values(), strict=True)
        ]
        return () if rule.holds_everywhere(*flat) else self.rows.keys()


def plain(leaf: Any) -> Values | None:
    """Returns a leaf as a NumPy array if it is small and has one copy, or else None."""
    kind = type(leaf)
    if kind is tracers.concrete_array_type():
        try:
            if leaf.sharding.num_devices > 1:
                return None
            array = np.asarray(leaf)
        except (RuntimeError, ValueError):  # Deleted, or on another host.
            return None
    elif kind is np.ndarray or isinstance(leaf, (int, float, np.number)):
        if why_unknown(leaf, Aspect.VALUES):
            return None
        array = np.asarray(leaf)
    else:
        return None
    return array if array.size <= device_copies.BLOCK else None
