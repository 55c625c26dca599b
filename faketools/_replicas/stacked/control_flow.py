"""`cond`, `while` and `scan` on stacked values.

Where replicas part ways, all of them compute every branch or turn that any of them
needs, and each keeps only its own results.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from faketools._jax import jaxprs
from faketools._jax.types import Equation, Jaxpr
from faketools._replicas.core.primitives import branch_for_platform
from faketools._replicas.core.value import zeros
from faketools._replicas.stacked import rings, variation
from faketools._replicas.stacked.replicas import Replicas
from faketools._replicas.stacked.values import Axis, Stacked, mapped


class _Carry:
    """Values that keep the same axes across turns or branches."""

    def __init__(self, axes: Sequence[tuple[Axis, ...]]) -> None:
        self._axes = axes

    def pack(self, values: Sequence[Stacked]) -> list[jax.Array]:
        pairs = list(zip(values, self._axes, strict=True))
        assert all(a.whole in axes for value, axes in pairs for a in value.axes)
        return [value.over(axes) for value, axes in pairs]

    def unpack(self, arrays: Sequence[jax.Array]) -> list[Stacked]:
        return [Stacked(*pair) for pair in zip(arrays, self._axes, strict=True)]


def _where(mask: Stacked, chosen: Stacked, other: Stacked) -> Stacked:
    """Selects by replica and, if a vmap gave `mask` dimensions, by leading index."""
    if jaxprs.is_token(jax.typeof(chosen.array)):
        return chosen

    def select(mask: jax.Array, new: jax.Array, old: jax.Array) -> list[jax.Array]:
        spread = lax.broadcast_in_dim(mask, jnp.shape(new), range(jnp.ndim(mask)))
        return [lax.select(spread, new, old)]

    return mapped(select, [mask, chosen, other])[0]


def _cond(replicas: Replicas, equation: Equation, args: list[Stacked]) -> list[Stacked]:
    index, *operands = args
    branch = branch_for_platform(equation.params, replicas.platform)
    if branch is not None:
        return replicas.run(branch, operands)
    branches = equation.params["branches"]
    carry = _Carry(variation.result_axes(replicas.grid, equation, args))

    def take(branch: Jaxpr) -> list[jax.Array]:
        return carry.pack(replicas.run(branch, operands))

    if not index.axes:
        takers = [functools.partial(take, branch) for branch in branches]
        return carry.unpack(lax.switch(index.array, takers))

    def merge(branch: Jaxpr, mask: Stacked, so_far: list[jax.Array]) -> list[jax.Array]:
        taken = replicas.only(mask).run(branch, operands)
        pairs = zip(taken, carry.unpack(so_far), strict=True)
        return carry.pack([_where(mask, *pair) for pair in pairs])

    results = carry.pack([Stacked(zeros(v.aval)) for v in equation.outvars])
    for number, branch in enumerate(branches):
        mask = index._replace(array=index.array == number)
        needed = jnp.any(replicas.among_active(mask).array)
        merger = functools.partial(merge, branch, mask)
        results = lax.cond(needed, merger, lambda so_far: so_far, results)
    return carry.unpack(results)


def _while(
    replicas: Replicas, equation: Equation, args: list[Stacked]
) -> list[Stacked]:
    params = equation.params
    test_constants, body_constants, start = jaxprs.split_while_operands(params, args)
    carry = _Carry(variation.result_axes(replicas.grid, equation, args))

    def with_test(running: Replicas, state: list[Stacked]) -> list[Stacked]:
        return state + running.run(params["cond_jaxpr"], test_constants + state)

    def by_replica(test: Stacked) -> Stacked:
        """Under an inner vmap, a replica goes on until all its examples are done."""
        examples = range(len(test.axes), jnp.ndim(test.array))
        return test._replace(array=jnp.any(test.array, tuple(examples)))

    def any_goes_on(arrays: list[jax.Array]) -> jax.Array:
        return jnp.any(
            replicas.among_active(by_replica(carry.unpack(arrays)[-1])).array
        )

    def turn(arrays: list[jax.Array]) -> list[jax.Array]:
        *state, test = before = carry.unpack(arrays)
        running = replicas.only(by_replica(test)) if test.axes else replicas
        state = running.run(params["body_jaxpr"], body_constants + state)
        if not jnp.ndim(test.array):
            return carry.pack(with_test(running, state))
        state = [_where(test, *pair) for pair in zip(state, before[:-1], strict=True)]
        *_, next_test = with_test(running, state)
        return carry.pack([*state, _where(test, next_test, test)])

    first = carry.pack(with_test(replicas, start))
    return carry.unpack(lax.while_loop(any_goes_on, turn, first))[:-1]


def _scan(replicas: Replicas, equation: Equation, args: list[Stacked]) -> list[Stacked]:
    params = equation.params
    constants, start, scanned = jaxprs.split_scan_operands(params, args)
    carry = _Carry(variation.result_axes(replicas.grid, equation, args)[: len(start)])
    read = {
        i: x[1]
        for i, y in enumerate(scanned)
        if (x := replicas.histories.get(id(y.array)))
    }
    passed, made = rings.histories_of(equation, replicas.grid, len(constants), start)
    output_axes: list[tuple[Axis, ...]] = []

    def turn(
        arrays: list[jax.Array], inputs: tuple[list[jax.Array], dict[int, jax.Array]]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        rows, origins = inputs
        state = carry.unpack(arrays)
        for i, history in passed.items():
            state[i] = history.at(origins[i])
        own = [
            read[i].at(row) if i in read else Stacked(row, scanned[i].axes)
            for i, row in enumerate(rows)
        ]
        results = replicas.run(params["jaxpr"], constants + state + own)
        outputs = [y for i, y in enumerate(results[len(start) :]) if i not in made]
        output_axes[:] = [output.axes for output in outputs]
        return carry.pack(results[: len(start)]), [y.array for y in outputs]

    rows = [
        jnp.asarray(read[i].origins)
        if i in read
        else jnp.moveaxis(x.array, len(x.axes), 0)
        for i, x in enumerate(scanned)
    ]
    last, arrays = lax.scan(
        turn,
        carry.pack(start),
        (rows, {i: jnp.asarray(history.origins) for i, history in passed.items()}),
        **{option: params[option] for option in ("length", "reverse", "unroll")},
    )
    outputs = [
        Stacked(jnp.moveaxis(array, 0, len(axes)), axes)
        for array, axes in zip(arrays, output_axes, strict=True)
    ]
    for index, history in sorted(made.items()):
        outputs.insert(index, whole := history.of_all_turns())
        replicas.histories[id(whole.array)] = whole, history
    return carry.unpack(last) + outputs


RULES = {"cond": _cond, "while": _while, "scan": _scan}
