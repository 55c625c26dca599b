"""`cond`, `while` and `scan` for the interpreter in `stacked.py`."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from faketools._jax import jaxprs
from faketools._replicas.core.collectives import Params
from faketools._replicas.core.primitives import branch_for_platform
from faketools._replicas.core.value import Value, zeros

if TYPE_CHECKING:
    from faketools._replicas.stacked.interpreter import Interpreter


class _MoreAreStacked(Exception):
    def __init__(self, stacked: list[bool]) -> None:
        self.stacked = stacked


class _Carry:
    """Values that keep one form, stacked or shared, across turns or branches."""

    def __init__(self, stacked: Sequence[bool], size: int) -> None:
        self._stacked, self._size = list(stacked), size

    def pack(self, values: Sequence[Value]) -> list[Any]:
        pairs = list(zip(values, self._stacked, strict=True))
        needed = [value.stacked or stacked for value, stacked in pairs]
        if needed != self._stacked:
            raise _MoreAreStacked(needed)
        return [v.per_replica(self._size) if s else v.array for v, s in pairs]

    def unpack(self, arrays: Sequence[Any]) -> list[Value]:
        return [Value(*pair) for pair in zip(arrays, self._stacked, strict=True)]


def _settle(
    stacked: Sequence[bool], size: int, attempt: Callable[[_Carry], list[Value]]
) -> list[Value]:
    """Traces `attempt` until its carry holds everything that turns out to differ."""
    while True:
        try:
            return attempt(_Carry(stacked, size))
        except _MoreAreStacked as more:
            stacked = more.stacked


def _where(mask: Any, chosen: Value, other: Value) -> Value:
    if jaxprs.is_token(jax.typeof(chosen.array)):
        return chosen
    new, old = chosen.per_replica(len(mask)), other.per_replica(len(mask))
    spread = lax.broadcast_in_dim(mask, new.shape, (0,))
    return Value(lax.select(spread, new, old), True)


def _among_active(replicas: "Interpreter", mask: Any) -> Any:
    return mask if replicas.active is None else mask & replicas.active


def _cond(replicas: "Interpreter", params: Params, args: list[Value]) -> list[Value]:
    index, *operands = args
    branches = params["branches"]
    if (branch := branch_for_platform(params, replicas.platform)) is not None:
        return replicas.run(branch, operands)
    if index.stacked:
        return _diverging_cond(replicas, branches, index.array, operands)

    def attempt(results: _Carry) -> list[Value]:
        def take(branch: Any) -> list[Any]:
            return results.pack(replicas.run(branch, operands))

        takers = [functools.partial(take, branch) for branch in branches]
        return results.unpack(lax.switch(index.array, takers))

    return _settle([False] * len(branches[0].out_avals), replicas.size, attempt)


def _diverging_cond(
    replicas: "Interpreter", branches: Sequence[Any], index: Any, operands: list[Value]
) -> list[Value]:
    def take(branch: Any, mask: Any, so_far: list[Any]) -> list[Any]:
        taken = replicas.only(mask).run(branch, operands)
        return [
            _where(mask, new, Value(old, True)).array
            for new, old in zip(taken, so_far, strict=True)
        ]

    results = [
        Value(zeros(aval)).per_replica(replicas.size) for aval in branches[0].out_avals
    ]
    for number, branch in enumerate(branches):
        mask = _among_active(replicas, index == number)
        taker = functools.partial(take, branch, mask)
        results = lax.cond(jnp.any(mask), taker, lambda so_far: so_far, results)
    return [Value(result, True) for result in results]


def _while(replicas: "Interpreter", params: Params, args: list[Value]) -> list[Value]:
    test_constants, body_constants, start = jaxprs.split_while_operands(params, args)

    def with_test(running: "Interpreter", state: list[Value]) -> list[Value]:
        return running.run(params["cond_jaxpr"], test_constants + state) + state

    first = with_test(replicas, start)

    def attempt(carry: _Carry) -> list[Value]:
        def any_goes_on(arrays: list[Any]) -> Any:
            goes_on = carry.unpack(arrays)[0]
            if goes_on.stacked:
                return jnp.any(_among_active(replicas, goes_on.array))
            return goes_on.array

        def turn(arrays: list[Any]) -> list[Any]:
            goes_on, *state = before = carry.unpack(arrays)
            running = replicas
            if goes_on.stacked:
                running = replicas.only(_among_active(replicas, goes_on.array))
            state = running.run(params["body_jaxpr"], body_constants + state)
            after = with_test(running, state)
            if goes_on.stacked:
                pairs = zip(after, before, strict=True)
                after = [_where(running.active, *pair) for pair in pairs]
            return carry.pack(after)

        return carry.unpack(lax.while_loop(any_goes_on, turn, carry.pack(first)))[1:]

    return _settle([value.stacked for value in first], replicas.size, attempt)


def _scan(replicas: "Interpreter", params: Params, args: list[Value]) -> list[Value]:
    constants, start, scanned = jaxprs.split_scan_operands(params, args)

    def turns_first(value: Value) -> Any:
        return jnp.swapaxes(value.array, 0, 1) if value.stacked else value.array

    def attempt(carry: _Carry) -> list[Value]:
        stacked_outputs: list[bool] = []

        def turn(arrays: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            own = [Value(row, x.stacked) for row, x in zip(rows, scanned, strict=True)]
            results = replicas.run(
                params["jaxpr"], constants + carry.unpack(arrays) + own
            )
            outputs = results[len(start) :]
            stacked_outputs[:] = [output.stacked for output in outputs]
            return carry.pack(results[: len(start)]), [y.array for y in outputs]

        last, outputs = lax.scan(
            turn,
            carry.pack(start),
            [turns_first(value) for value in scanned],
            **{option: params[option] for option in ("length", "reverse", "unroll")},
        )
        return carry.unpack(last) + [
            Value(turns_first(Value(*pair)), pair[1])
            for pair in zip(outputs, stacked_outputs, strict=True)
        ]

    return _settle([value.stacked for value in start], replicas.size, attempt)


RULES = {"cond": _cond, "while": _while, "scan": _scan}
