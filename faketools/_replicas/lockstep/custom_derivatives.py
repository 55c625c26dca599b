"""Functions with rules of their own, such as `custom_vjp`, in a replica.

With no differentiation around the map their rules are never needed, and the replica
steps into the function. With one, the function is handed to it together with its rule.
The backward rule runs long after the replicas have ended, so it cannot wait for them:
a function whose rules involve other replicas runs for all at once, in `traced_calls`.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from faketools._jax import config, jaxprs, meshes, tracing
from faketools._jax.extend import core
from faketools._jax.tracing import Differentiation
from faketools._jax.types import Aval, Jaxpr
from faketools._replicas.core.errors import NEEDS_A_VALUE
from faketools._replicas.lockstep import traced_calls
from faketools._replicas.lockstep.replica import Arrays
from faketools._replicas.lockstep.tracer import LockstepTracer, ReplicaTrace

_Result = TypeVar("_Result")
Function = Callable[..., Arrays]


def rule_is_needed(trace: ReplicaTrace, args: Sequence[object]) -> bool:
    """Whether a transformation around the map may differentiate one of `args`."""
    return tracing.is_differentiating(trace.parent_trace) and any(
        map(_may_have_derivative, args)
    )


def _is_inexact(x: jax.Array | jax.core.ShapedArray) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _may_have_derivative(arg: object) -> bool:
    value = arg.val if isinstance(arg, LockstepTracer) else arg
    return isinstance(value, jax.core.Tracer) and _is_inexact(value)


def with_rule(
    trace: ReplicaTrace,
    name: str,
    function: Function,
    args: Arrays,
    mode: Differentiation,
    parts: Sequence[object] = (),
) -> Arrays:
    """Calls `function` so that a differentiation around the map uses its own rule.

    `parts` are the functions of a `custom_jvp` or `custom_vjp` call. They record the
    types of their results, which JAX then expects from exactly one of them.
    """
    grid, avals = trace.replica.grid, list(map(jax.typeof, args))
    wanted = list(map(_may_have_derivative, args))
    try:
        with core.set_current_trace(trace):
            jaxpr, captured = jaxprs.trace(function, avals)
            rules, also = _trace_rules(jaxpr, [False] * len(captured) + wanted, mode)
    except NEEDS_A_VALUE:  # It branches on a value, which only a plain call can do.
        pass
    else:
        # A backward rule gets the sum over replicas of an invariant value's cotangent.
        sums = mode is Differentiation.REVERSE and any(
            map(grid.invariant_axes, itertools.compress(avals, wanted))
        )
        needs_all = sums or traced_calls.communicates(rules, grid)
        closes_over = any(isinstance(x, jax.core.Tracer) for x in (*captured, *also))
        has_map = any(e.primitive.name == "shard_map" for e in jaxprs.equations(rules))
        if needs_all or closes_over or has_map:
            results = traced_calls.run(
                trace, name, jaxpr, [*captured, *args], rules, needs_all=needs_all
            )
            if parts:
                jaxprs.keep_one_output_type(parts)
            return results

    def afresh(*operands: jax.Array) -> Arrays:
        jaxprs.forget_output_types(parts)
        return function(*operands)

    call = _LocalCall(trace, afresh, avals, wanted)
    outer = call.reverse() if mode is Differentiation.REVERSE else call.forward()
    values = trace.outside.call(outer, *(trace.stage_value(arg).val for arg in args))
    return list(map(trace.tracer, call.out_avals, values))


def _varying_only(
    function: Function, args: Arrays, wanted: Sequence[bool]
) -> Callable[..., tuple[Arrays, Arrays]]:
    """Returns a function of the `wanted` arguments: (inexact results, all results)."""

    def of_wanted(*varied: jax.Array) -> tuple[Arrays, Arrays]:
        given = iter(varied)
        pairs = zip(args, wanted, strict=True)
        results = function(*(next(given) if is_varied else x for x, is_varied in pairs))
        return list(filter(_is_inexact, results)), list(results)

    return of_wanted


def _trace_rules(
    jaxpr: Jaxpr, wanted: Sequence[bool], mode: Differentiation
) -> tuple[Jaxpr, Sequence[object]]:
    """Returns a jaxpr with all that a derivative would run, and what it closes over."""

    def differentiate(*operands: jax.Array) -> Arrays:
        args, cotangents = operands[: len(wanted)], operands[len(wanted) :]
        evaluate = functools.partial(jaxprs.evaluate, jaxpr)
        function = _varying_only(evaluate, args, wanted)
        point = list(itertools.compress(args, wanted))
        if mode is Differentiation.FORWARD:
            return jax.tree.leaves(jax.jvp(function, point, point, has_aux=True))
        results, pull_back, _ = jax.vjp(function, *point, has_aux=True)
        return [*results, *pull_back(list(cotangents))]

    seeds = [aval.to_ct_aval() for aval in jaxpr.out_avals if _is_inexact(aval)]
    return jaxprs.trace(differentiate, [*jaxpr.in_avals, *seeds])


class _LocalCall:
    """Turns a function of one replica's typed values into one of plain arrays.

    The function and its rules still see the types and axes of the map, whenever they
    are run. They cannot communicate.
    """

    def __init__(
        self,
        trace: ReplicaTrace,
        function: Function,
        avals: Sequence[Aval],
        wanted: Sequence[bool],
    ) -> None:
        self._trace, self._function = trace, function
        self._avals, self._wanted = avals, wanted
        self.out_avals: list[jax.core.ShapedArray] = []

    def _in_replica(
        self,
        body: Callable[[ReplicaTrace, Arrays], _Result],
        avals: Sequence[Aval],
        values: Arrays,
    ) -> _Result:
        replica, auto_axes = self._trace.replica, self._trace.auto_axes
        trace = type(self._trace)(meshes.Outside(), replica, auto_axes, alone=True)
        with meshes.no_mesh(), trace.entered():
            return body(trace, list(map(trace.tracer, avals, values)))

    def _results(self, trace: ReplicaTrace, results: Arrays) -> list[jax.Array]:
        tracers = list(map(trace.stage_value, results))
        self.out_avals = list(map(jax.typeof, tracers))
        return [tracer.val for tracer in tracers]

    def _plain(self, *values: jax.Array) -> Arrays:
        return self._in_replica(
            lambda trace, args: self._results(trace, self._function(*args)),
            self._avals,
            values,
        )

    def forward(self) -> Function:
        count, wanted = len(self._avals), self._wanted

        def push(trace: ReplicaTrace, operands: Arrays) -> tuple[Arrays, list[object]]:
            args = operands[:count]
            _, tangents, results = jax.jvp(
                _varying_only(self._function, args, wanted),
                list(itertools.compress(args, wanted)),
                operands[count:],
                has_aux=True,
            )
            remaining = (trace.stage_value(tangent).val for tangent in tangents)
            return self._results(trace, results), [
                next(remaining) if _is_inexact(y) else np.zeros(y.shape, jax.float0)
                for y in results
            ]

        def rule(primals: Arrays, tangents: Arrays) -> tuple[Arrays, list[object]]:
            avals = [*self._avals, *itertools.compress(self._avals, wanted)]
            values = [*primals, *itertools.compress(tangents, wanted)]
            return self._in_replica(push, avals, values)

        # JAX 0.11 would make one that traces the function, and so comes back here.
        with config.upgrade_off("jax_custom_jvp3"):
            outer: jax.custom_jvp[object] = jax.custom_jvp(
                lambda *values: self._plain(*values)
            )
        outer.defjvp(rule)
        return cast(Function, outer)

    def reverse(self) -> Function:
        def forward(trace: ReplicaTrace, args: Arrays) -> tuple[Arrays, object]:
            _, pull_back, results = jax.vjp(
                _varying_only(self._function, args, self._wanted),
                *itertools.compress(args, self._wanted),
                has_aux=True,
            )
            leaves, tree = jax.tree.flatten(pull_back)
            # Of a value, only the type is kept here; JAX keeps the value itself.
            values = [x.val for x in leaves if isinstance(x, LockstepTracer)]
            rest = [x.aval if isinstance(x, LockstepTracer) else x for x in leaves]
            backward = functools.partial(self._backward, tree, rest)
            return self._results(trace, results), jax.tree_util.Partial(
                backward, values
            )

        outer = jax.custom_vjp(lambda *values: self._plain(*values))
        outer.defvjp(
            lambda *values: self._in_replica(forward, self._avals, values),
            lambda backward, cotangents: backward(cotangents),
        )
        return outer

    def _backward(
        self,
        tree: jax.tree_util.PyTreeDef,
        leaves: Sequence[object],
        residuals: Arrays,
        cotangents: Arrays,
    ) -> tuple[jax.Array | None, ...]:
        def pull(trace: ReplicaTrace, operands: Arrays) -> tuple[jax.Array | None, ...]:
            given = iter(operands)
            pull_back = tree.unflatten(
                next(given) if isinstance(leaf, jax.core.AbstractValue) else leaf
                for leaf in leaves
            )
            results = (trace.stage_value(x).val for x in pull_back(list(given)))
            return tuple(next(results) if wanted else None for wanted in self._wanted)

        seeded = list(map(_is_inexact, self.out_avals))
        avals = [leaf for leaf in leaves if isinstance(leaf, jax.core.AbstractValue)]
        avals += [y.to_ct_aval() for y in itertools.compress(self.out_avals, seeded)]
        values = [*residuals, *itertools.compress(cotangents, seeded)]
        return self._in_replica(pull, avals, values)
