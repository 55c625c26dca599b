"""Runs a traced function compiled, for all replicas at once, on the stacked engine.

It is the way out for what a replica cannot run step by step.
"""

import re
import zlib
from collections.abc import Callable, Sequence

import jax

from faketools._errors import Error
from faketools._jax import jaxprs, meshes
from faketools._jax.extend import core, source_info_util
from faketools._jax.types import Jaxpr
from faketools._replicas.core import collectives
from faketools._replicas.core.grid import Grid
from faketools._replicas.lockstep import placement
from faketools._replicas.lockstep.replica import Arrays, PendingCollective
from faketools._replicas.lockstep.tracer import ReplicaTrace
from faketools._replicas.stacked.program import Program


class NeedsTracingError(Error, NotImplementedError):
    """Something cannot run step by step. Whoever can trace it instead catches this."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"lockstep cannot step into {what}. Use fake_pmap for this function."
        )


def communicates(jaxpr: Jaxpr, grid: Grid) -> bool:
    """Whether a jaxpr exchanges data between replicas, at any depth."""
    # High-level primitives hide their equations until they are expanded.
    forms = [jaxpr, jaxprs.ready_to_run(jaxpr)] if jaxpr.is_high else [jaxpr]
    return any(
        grid.own(collectives.axis_names(equation.params))
        for form in forms
        for equation in jaxprs.equations(form)
        if equation.primitive.name not in {*meshes.CASTS, "axis_index"}
    )


def trace_and_run(
    trace: ReplicaTrace, name: str, function: Callable[..., Arrays], args: Arrays
) -> Arrays:
    with core.set_current_trace(trace):
        jaxpr, captured = jaxprs.trace(function, list(map(jax.typeof, args)))
    needs_all = communicates(jaxpr, trace.replica.grid)
    return run(trace, name, jaxpr, [*captured, *args], jaxpr, needs_all=needs_all)


def run(
    trace: ReplicaTrace,
    name: str,
    jaxpr: Jaxpr,
    args: Arrays,
    with_rules: Jaxpr,
    *,
    needs_all: bool,
) -> Arrays:
    """Runs `jaxpr` together with the other replicas, or without if they do not come.

    `with_rules` also holds whatever a derivative would run. One replica's jaxpr serves
    all, so this must be the same in all of them, down to its Python constants.
    """
    replica, values = trace.replica, list(map(trace.value_of, args))
    grid, needs_all = replica.grid, needs_all or jaxprs.has_side_effects(jaxpr.effects)
    program = Program(
        jaxpr, grid, (True,) * len(values), (True,) * len(jaxpr.out_avals)
    )

    def compute(operands: Sequence[Arrays]) -> list[Arrays]:
        with meshes.no_mesh():
            stacked = program(*map(placement.stack, zip(*operands, strict=True)))
            columns = list(map(placement.unstack, stacked))
        return [[column[i] for column in columns] for i in range(grid.size)]

    text = re.sub("0x[0-9a-f]+", "", str(with_rules))
    kind = name.removesuffix("_call")
    call = PendingCollective(
        axes=tuple(grid.sizes),
        members=tuple(range(grid.size)),
        signature=text,
        description=lambda: f"{kind} function {zlib.crc32(text.encode()):08x}",
        source=source_info_util.current(),
        operands=values,
        compute=lambda calls: compute([call.operands for call in calls]),
        can_go_on=lambda: not needs_all,
    )
    results = None if trace.alone and not needs_all else wait_for(trace, call)
    if results is None:
        results = trace.outside.call(compute, [values] * grid.size)[replica.index]
    return list(map(trace.tracer, jaxpr.out_avals, results))


def wait_for(trace: ReplicaTrace, call: PendingCollective) -> Arrays | None:
    """Waits for the rest of the group, which a derivative's rule cannot do."""
    if trace.alone:
        raise NotImplementedError(
            f"lockstep cannot run {call.description()} in a custom derivative that "
            "also branches on a value, with grad around the map. Write the branch "
            "with jnp.where or lax.cond, or take the gradient inside the map."
        )
    return trace.replica.wait_for(call)
