"""Functions with their own rules, such as `custom_vjp`, in a lock-step replica.

With no differentiation around the map their rules are never needed. With one, the
backward rule runs long after the replicas have ended, so it cannot wait for anyone.
A function whose rules involve other replicas therefore runs for all of them at once,
as a program of the vmap engine.
"""

import itertools
import re
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from faketools._jax import jaxprs, meshes, tracing
from faketools._jax.extend import core, source_info_util
from faketools._replicas.core import collectives
from faketools._replicas.core.errors import NEEDS_A_VALUE
from faketools._replicas.core.grid import Grid
from faketools._replicas.core.value import Value, stack, unstack
from faketools._replicas.lockstep.scheduler import PendingCollective
from faketools._replicas.stacked.interpreter import Interpreter
from faketools._replicas.stacked.program import Program

if TYPE_CHECKING:
    from faketools._replicas.lockstep.trace import LockstepTrace


def in_lockstep(
    trace: "LockstepTrace",
    primitive: Any,
    functions: tuple[Any, ...],
    args: Sequence[Any],
    params: Any,
) -> list[Any]:
    if not tracing.is_differentiating(trace.parent_trace):
        return list(trace.process_call(primitive, functions[0], args, params))

    def call(*operands: Any) -> list[Any]:
        return list(primitive.bind(*operands, subfuns=functions, **params))

    values = [trace.value_of(arg) for arg in args]
    wanted = [_may_have_derivative(value) for value in values]
    if not any(wanted):
        return list(trace.process_call(primitive, functions[0], args, params))
    avals = [jax.typeof(arg) for arg in args]
    grid, reverse = trace.replica.grid, primitive.name == "custom_vjp_call"
    try:
        with core.set_current_trace(trace):
            jaxpr, captured = jaxprs.trace(call, avals)
            rules, also_captured = _trace_rules(jaxpr, len(captured), wanted, reverse)
    except NEEDS_A_VALUE:  # It branches on a value, which only a plain call can do.
        out_avals = None
    else:
        out_avals = jaxpr.out_avals
        # A rule sees the sum over all replicas of an invariant value's cotangent.
        sums = reverse and any(
            map(grid.invariant_axes, itertools.compress(avals, wanted))
        )
        closes_over = any(
            isinstance(x, jax.core.Tracer) for x in (*captured, *also_captured)
        )
        if sums or closes_over or _uses_axes(rules, grid):
            values = [*map(trace.value_of, captured), *values]
            results = _together(trace, primitive.name, jaxpr, rules, values)
            jaxprs.keep_one_output_type(functions)
            return list(map(trace.tracer, out_avals, results))
    jaxprs.forget_output_types(functions)
    # The axes stay bound, in case the function asks for their size.
    with core.set_current_trace(trace.parent_trace), meshes.no_mesh():
        results = call(*values)
    if out_avals is None:
        out_avals = [
            meshes.varying_like(result, avals, grid.mesh) for result in results
        ]
    return list(map(trace.tracer, out_avals, results))


def outside_needs_rule(trace: "LockstepTrace", name: str, args: Sequence[Any]) -> bool:
    """Whether running this primitive's jaxpr would hide its rule from the outside."""
    if name == "custom_vmap_call":
        return any(tracing.is_batched(trace.value_of(arg)) for arg in args)
    return (
        name in ("custom_linear_solve", "linear_call")
        and tracing.is_differentiating(trace.parent_trace)
        and any(_may_have_derivative(trace.value_of(arg)) for arg in args)
    )


def with_own_rule(
    trace: "LockstepTrace", primitive: Any, args: Sequence[Any], params: Any
) -> list[Any]:
    grid, values = trace.replica.grid, [trace.value_of(arg) for arg in args]
    with core.set_current_trace(trace):
        jaxpr, _ = jaxprs.trace(
            lambda *operands: primitive.bind(*operands, **params),
            [jax.typeof(arg) for arg in args],
        )
    if primitive.name == "custom_linear_solve" and not _uses_axes(jaxpr, grid):
        results = trace.outside.call(_solve_alone, grid, params, values)
    else:
        results = _together(trace, primitive.name, jaxpr, jaxpr, values)
    return list(map(trace.tracer, jaxpr.out_avals, results))


def _solve_alone(grid: Grid, params: Any, values: list[Any]) -> list[Any]:
    """Makes the same `custom_linear_solve` again, without the map's types."""
    remaining, parts = iter(values), params["jaxprs"]
    interpreter = Interpreter(grid, jax.default_backend())

    def function_of(jaxpr: jaxprs.Jaxpr, count: int) -> Any:
        constants = list(itertools.islice(remaining, count))
        return lambda x: [
            y.array for y in interpreter.run(jaxpr, list(map(Value, constants + x)))
        ]

    matvec, _, solve, transposed = map(function_of, parts, params["const_lengths"])
    b = list(remaining)

    def solver(function: Any) -> Any:
        def solve_with_aux(_: Any, x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = function(x)
            return results[: len(b)], results[len(b) :]

        return solve_with_aux

    x, aux = jax.lax.custom_linear_solve(
        matvec,
        b,
        solver(solve),
        solver(transposed) if parts.transpose_solve else None,
        has_aux=True,
    )
    return [*x, *aux]


def _is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _may_have_derivative(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and _is_inexact(value)


def _trace_rules(
    jaxpr: jaxprs.Jaxpr, n_captured: int, wanted: list[bool], reverse: bool
) -> tuple[jaxprs.Jaxpr, list[Any]]:
    positions = [n_captured + i for i, is_wanted in enumerate(wanted) if is_wanted]

    def differentiate(*operands: Any) -> list[Any]:
        def function(*varied: Any) -> list[Any]:
            args = {
                **dict(enumerate(operands)),
                **dict(zip(positions, varied, strict=True)),
            }
            return list(filter(_is_inexact, jaxprs.evaluate(jaxpr, *args.values())))

        point = [operands[i] for i in positions]
        if not reverse:
            return jax.tree.leaves(jax.jvp(function, point, point))
        results, pull_back = jax.vjp(function, *point)
        return [*results, *pull_back(results)]

    return jaxprs.trace(differentiate, jaxpr.in_avals)


def _uses_axes(jaxpr: jaxprs.Jaxpr, grid: Grid) -> bool:
    return any(
        grid.own(collectives.axis_names(equation.params))
        for equation in jaxprs.equations(jaxpr)
        if equation.primitive.name not in meshes.CASTS
    )


def _together(
    trace: "LockstepTrace",
    name: str,
    jaxpr: jaxprs.Jaxpr,
    rules: jaxprs.Jaxpr,
    values: list[Any],
) -> Any:
    grid = trace.replica.grid
    program = Program(
        jaxpr, grid, (True,) * len(values), (True,) * len(jaxpr.out_avals)
    )

    def compute(operands: list[list[Any]]) -> list[Any]:
        with meshes.no_mesh():
            results = program(*map(stack, zip(*operands, strict=True)))
            return list(zip(*map(unstack, results), strict=True))

    # One replica's jaxpr serves all, so their Python constants must be the same too.
    text = re.sub("0x[0-9a-f]+", "", str(rules))
    kind = name.removesuffix("_call")
    return trace.replica.meet(
        PendingCollective(
            axes=tuple(grid.sizes),
            members=tuple(range(grid.size)),
            signature=text,
            description=lambda: f"{kind} function {zlib.crc32(text.encode()):08x}",
            source=source_info_util.current(),
            value=values,
            compute=compute,
        )
    )
