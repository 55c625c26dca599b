"""Checks that a training step leaves nothing behind."""

import collections
import gc
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Unpack

import jax

from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.common.shape_patterns import checked_index
from faketools._jax.compiled.compile_events import Compilation, watching
from faketools._jax.extend import source_info_util
from faketools._jax.tracing import is_staging
from faketools._pod.array import PodArray
from faketools._programs.places import Place
from faketools._util.text import brief, bytes_text, counted, describe, listing, table

# The second call often compiles again, for the types that the first returned.
_WARM_UP = 2


class _Held(NamedTuple):
    type: str
    size: int


_Census = dict[str, list[_Held]]
"""The live arrays, by the line that made them."""


@assertion
def assert_no_leak(
    step: Callable[[], object], *, calls: int = 5, **options: Unpack[Options]
) -> None:
    """Checks that repeated calls of `step()` do not pile up arrays or programs.

    It fails if the number or the bytes of live JAX arrays grow in both the first and
    the second half of the calls, or if programs are compiled in both. So a buffer
    that fills up in time passes. It works under `fake_mesh` and `fake_pod`.

    Args:
        step: One turn of the training loop, with its logging. Its result is dropped.
        calls: How often it is called, after two calls to warm up. At least 2.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If something keeps growing. It names types, bytes and lines.
        MisuseError: If `step` is no plain function, or `calls` is less than 2.

    Example:
        >>> history = []
        >>> faketools.assert_no_leak(lambda: history.append(float(jnp.ones(9).sum())))
        >>> faketools.assert_no_leak(lambda: history.append(jnp.ones(256)))
        Traceback (most recent call last):
        AssertionError: assert_no_leak: ... f32[256]  1 array and 1.0 KiB a call ...
    """
    if not callable(step):
        raise Misuse(f"step must be a function of no arguments, got {brief(step)}.")
    if (calls := checked_index("calls", calls)) < 2:
        raise Misuse(f"calls must be 2 or more to show a trend, got {calls}.")
    if is_staging():
        raise Misuse("it counts real arrays, so call it outside jit.")
    censuses, compiled = [], []
    for count in _WARM_UP, calls - calls // 2, calls // 2:
        with watching() as watch:
            for _ in range(count):
                _run(step)
        compiled.append(watch.compilations)
        censuses.append(_census())

    arrays = list(_growing(censuses, calls))
    programs = (
        list(_programs(compiled[1] + compiled[2], calls)) if all(compiled[1:]) else []
    )
    if rows := arrays + programs:
        what = ["live arrays"] * bool(arrays) + ["compiled programs"] * bool(programs)
        raise Failure(
            f"{' and '.join(what)} keep growing over {calls} calls",
            *table(rows, len(rows)),
            *["Keep numbers, as from float(x), in place of arrays."] * bool(arrays),
            *["assert_max_compiles says why a program is compiled again."]
            * bool(programs),
        )


def _run(step: Callable[[], object]) -> None:
    result = step()
    if inspect.isgenerator(result) or inspect.iscoroutine(result):
        result.close()
    elif not inspect.isasyncgen(result):
        jax.block_until_ready(result)
        return
    raise Misuse(
        "step returned a generator or coroutine, whose body has not run. Pass a "
        "function that advances it, such as lambda: next(steps)."
    )


def _census() -> _Census:
    gc.collect()  # What only a reference cycle holds is freed sooner or later.
    found = collections.defaultdict(list)
    for x in {id(x): x for x in (*jax.live_arrays(), *jax.live_arrays("cpu"))}.values():
        if not x.is_deleted():
            found[_made_at(x)].append(_Held(describe(x), x.nbytes))
    return found


def _made_at(array: Any) -> str:
    if type(array) is PodArray:
        allocation: Any = array.allocations[-1]
        return str(allocation.made_at)
    source = source_info_util.new_source_info().replace(traceback=array.traceback)
    return Place.of(source).line


def _grows(stages: Sequence[Sequence[_Held]]) -> bool:
    counts = [len(held) for held in stages]
    sizes = [sum(each.size for each in held) for held in stages]
    return any(all(map(operator.lt, xs, xs[1:])) for xs in (counts, sizes))


def _growing(censuses: list[_Census], calls: int) -> Iterator[tuple[str, str, str]]:
    """Yields a row for each line whose arrays pile up, the most bytes first."""
    totals = [[x for held in census.values() for x in held] for census in censuses]
    first, last = censuses[0], censuses[-1]
    growth = {
        line: sum(x.size for x in held) - sum(x.size for x in first.get(line, ()))
        for line, held in last.items()
    }
    lines = [x for x in last if _grows([census.get(x, ()) for census in censuses])]
    if _grows(totals):
        lines = lines or [x for x in last if growth[x] > 0]
    else:
        # One line's arrays may be taking the place of another's. But those of another
        # type, such as batches that a queue gives up, must not hide a leak.
        lines = [x for x in lines if _grows(_of_types(totals, last[x]))]
    for line in sorted(lines, key=lambda x: -growth[x]):
        new = collections.Counter(last[line]) - collections.Counter(first.get(line, ()))
        count = len(last[line]) - len(first.get(line, ()))
        rate = f"{_each_call(count, calls, 'array')} and " * (count > 0)
        rate += f"{bytes_text(round(growth[line] / calls))} a call"
        yield listing([x.type for x in new], 3), rate, f"made at {line}"


def _of_types(stages: list[list[_Held]], like: list[_Held]) -> list[list[_Held]]:
    types = set(like)
    return [[x for x in held if x in types] for held in stages]


def _programs(
    compiled: list[Compilation], calls: int
) -> Iterator[tuple[str, str, str]]:
    counts = collections.Counter((each.name, each.call_site) for each in compiled)
    for (name, line), count in counts.most_common():
        yield name, f"{_each_call(count, calls, 'program')} a call", f"called at {line}"


def _each_call(count: int, calls: int, noun: str) -> str:
    if count % calls:
        return f"{count / calls:.2g} {noun}s"
    return counted(count // calls, noun)
