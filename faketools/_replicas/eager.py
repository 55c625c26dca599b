"""The uncompiled mode of fake_pmap: the Python body runs on all replicas' values.

The model: the body runs once, on tracers that each hold one value of every replica.
Each primitive runs at once as a program of the stacked engine, so it means what it
means when compiled, and transformations around the map see those programs.

Not its goals: a value that differs between replicas can be printed, but Python cannot
branch on it (lockstep does that), and speed and memory are not tuned.
"""

import textwrap
from collections.abc import Sequence

import jax
from jax import lax

from faketools._jax import jaxprs, meshes, tracing
from faketools._jax.extend import core, source_info_util
from faketools._jax.hooks.pmap import PmapCall
from faketools._jax.types import Aval, Jaxpr, Primitive
from faketools._replicas.core import collectives, point_to_point, primitives
from faketools._replicas.core.body_trace import BodyTrace, WrappedFun
from faketools._replicas.core.collectives import Params
from faketools._replicas.core.grid import Grid
from faketools._replicas.core.value import Value
from faketools._replicas.maps.pmap import Outcome, grid_of
from faketools._replicas.stacked.program import (
    Program,
    as_outputs,
    replica_aval,
    trace_replica,
)

MAX_REPLICAS_SHOWN = 8


def run_eagerly(call: PmapCall, args: list[Value]) -> Outcome:
    grid = grid_of(call)
    trace = StackedTrace(grid)
    try:
        with grid.inside(), core.set_current_trace(trace):
            leaves, tree, axes = call(*map(trace.tracer, args))
    finally:
        trace.invalidate()
    trace.check_all_received()
    results = [trace.value_of(leaf) for leaf in leaves]
    return as_outputs(results, grid, [axis is not None for axis in axes]), tree, axes


class StackedTracer(jaxprs.TypedTracer):
    """One value of every replica. Assertions read `val` and `batch_dim`."""

    __slots__ = ("value",)
    holds_replicas = True

    def __init__(self, trace: "StackedTrace", aval: Aval, value: Value) -> None:
        super().__init__(trace, aval)
        # For a reference, its contents, which writes replace.
        self.value = value

    @property
    def val(self) -> jax.Array:
        return self.value.array

    @property
    def batch_dim(self) -> int | None:
        return 0 if self.value.stacked else None

    def __repr__(self) -> str:
        return self.__format__("")

    def __format__(self, spec: str) -> str:
        values = tracing.without_derivatives(self.val)
        head = self.aval.str_short(short_dtypes=True)
        if isinstance(values, jax.core.Tracer):  # Under a vmap, which has no one value.
            return f"{head} per replica: {values!r}"
        with tracing.outside_traces(), meshes.no_mesh():
            if not self.value.stacked:
                return f"{head} on every replica: {values:{spec}}"
            lines = [
                f"replica {i}: "
                + textwrap.indent(f"{values[i]:{spec}}", " " * 11).lstrip()
                for i in range(min(len(values), MAX_REPLICAS_SHOWN))
            ]
        if len(values) > len(lines):
            lines.append(f"and {len(values) - len(lines)} more; `.val` holds them all")
        return "\n  ".join([f"{head} on {len(values)} replicas:", *lines])


class StackedTrace(BodyTrace):
    def __init__(self, grid: Grid) -> None:
        super().__init__(meshes.Outside())
        self._grid = grid
        # The parameters, source line and operand of each psend not yet received.
        self._sent: list[tuple[Params, str, jax.Array]] = []

    def tracer(self, value: Value, aval: Aval | None = None) -> StackedTracer:
        return StackedTracer(self, aval or replica_aval(value, self._grid), value)

    def value_of(self, x: jax.Array) -> Value:
        return (
            x.value if isinstance(x, StackedTracer) and x._trace is self else Value(x)
        )

    def stage_value(self, val: jax.Array) -> object:
        if jaxprs.folds_constants([val]):
            with tracing.outside_traces():
                return tracing.current_trace().stage_value(val)
        return self.tracer(self.value_of(val))

    def process_primitive(
        self, primitive: Primitive, args: Sequence[jax.Array], params: Params, /
    ) -> object:
        if jaxprs.folds_constants(args):
            with tracing.outside_traces(), meshes.no_mesh():
                return primitive.bind(*args, **params)
        if primitive.name == "new_ref":
            aval, _ = primitive.abstract_eval(jax.typeof(args[0]), **params)
            return self.tracer(self.value_of(args[0]), aval)
        if primitive.name == "freeze" or primitive.name.endswith("_done"):
            return self.tracer(self.value_of(args[0]))
        if primitive.name == "psend":
            self._sent.append((params, jaxprs.source_line(), args[0]))
            return self.outside.call(lax.create_token)
        if primitive.name == "precv":
            return self._receive(params)
        if primitive.name == "jit" and _sends_or_receives(params["jaxpr"]):
            with core.set_current_trace(self):  # The other end may be outside the call.
                return jaxprs.evaluate(params["jaxpr"], *args)
        values = [self.value_of(arg) for arg in args]
        refs = [jaxprs.is_ref(jax.typeof(arg)) for arg in args]
        operands = tuple(
            (replica_aval(value, self._grid), value.stacked, ref)
            for value, ref in zip(values, refs, strict=True)
        )
        source = source_info_util.current()
        with (
            core.set_current_trace(self.parent_trace),
            source_info_util.user_context(source.traceback),
        ):
            # A collective's errors name its line, so each line needs its own program.
            line = jaxprs.source_line(source) if "axis_name" in params else None
            # The parameter of a high-level primitive need not be hashable.
            make = _program_of if "_prim" in params else _cached_program_of
            program, captured = make(
                primitive, tuple(params.items()), operands, self._grid, line
            )
        results = self._run(program, [*map(Value, captured), *values])
        for arg, ref in reversed(list(zip(args, refs, strict=True))):
            if ref:
                assert isinstance(arg, StackedTracer)
                arg.value = results.pop().value
        return results if primitive.multiple_results else results[0]

    def _receive(self, params: Params) -> jax.Array:
        routes = [point_to_point.route(each) for each, *_ in self._sent]
        if (route := point_to_point.route(params)) not in routes:
            error = point_to_point.unmatched("precv", params, jaxprs.source_line())
            error.add_note("An uncompiled pmap needs the psend to come first.")
            raise error
        *_, value = self._sent.pop(routes.index(route))
        point_to_point.check_pair(params, jax.typeof(value), jaxprs.source_line())
        with core.set_current_trace(self):
            result: jax.Array = lax.ppermute(value, params["axis_name"], params["perm"])
        return result

    def check_all_received(self) -> None:
        for params, where, _ in self._sent:
            raise point_to_point.unmatched("psend", params, where)

    def _run(self, program: Program, values: Sequence[Value]) -> list[StackedTracer]:
        results = self.outside.call(program, *(value.array for value in values))
        return [
            self.tracer(Value(result, is_stacked), aval)
            for result, is_stacked, aval in zip(
                results, program.out_stacked, program.jaxpr.out_avals, strict=True
            )
        ]

    def process_custom_call(
        self,
        primitive: Primitive,
        functions: Sequence[WrappedFun],
        args: Sequence[jax.Array],
        params: Params,
    ) -> object:
        differentiating = tracing.is_differentiating(self.parent_trace)
        if not differentiating or jaxprs.folds_constants(args):
            return self.process_call(primitive, functions[0], args, params)
        # A transformation outside needs the rules, so the call stays whole.
        values = [self.value_of(arg) for arg in args]
        with core.set_current_trace(self):
            program, captured = trace_replica(
                lambda *xs: primitive.bind(*xs, subfuns=functions, **params),
                values,
                self._grid,
            )
        values = [*map(self.value_of, captured), *values]
        in_stacked = [value.stacked for value in values]
        program = program.running(program.jaxpr, in_stacked, program.out_stacked)
        results = self._run(program, values)
        jaxprs.keep_one_output_type(functions)
        return results


def _sends_or_receives(jaxpr: Jaxpr) -> bool:
    return any(e.primitive.name in ("psend", "precv") for e in jaxprs.equations(jaxpr))


def _program_of(
    primitive: Primitive,
    params: tuple[tuple[str, object], ...],
    operands: tuple[tuple[Aval, bool, bool], ...],
    grid: Grid,
    _line: str | None,
) -> tuple[Program, list[jax.Array]]:
    """Returns a program for one primitive. The new contents of references come last."""

    def apply(*values: jax.Array) -> list[jax.Array]:
        refs = {
            i: jax.new_ref(values[i]) for i, (*_, ref) in enumerate(operands) if ref
        }
        args = [refs.get(i, value) for i, value in enumerate(values)]
        result = primitive.bind(*args, **dict(params))
        results = result if primitive.multiple_results else [result]
        return [*results, *(ref[...] for ref in refs.values())]

    jaxpr, captured = jaxprs.trace(apply, [aval for aval, *_ in operands])
    in_stacked = (False,) * len(captured) + tuple(s for _, s, _ in operands)
    # What a high-level primitive does is not known until it is expanded.
    differs = (
        any(in_stacked)
        or jaxpr.is_high
        or any(
            primitives.is_impure(equation)
            or grid.own(collectives.axis_names(equation.params))
            or equation.primitive.name.startswith("custom_")
            for equation in jaxprs.equations(jaxpr)
        )
    )
    jaxpr = jaxprs.without_refs(jaxpr)
    out_stacked = tuple(differs and not jaxprs.is_token(a) for a in jaxpr.out_avals)
    return Program(jaxpr, grid, in_stacked, out_stacked), captured


_cached_program_of = tracing.cached_per_settings(_program_of)
