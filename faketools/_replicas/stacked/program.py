"""A primitive that runs one replica's jaxpr on all replicas.

`grad`, `jvp`, `vmap` and checkify around a fake pmap transform the replica's jaxpr,
exactly as they do for real devices. Only when it is compiled does `stacked.py` rewrite
it with vmap, so the rewrite cannot change a derivative or a check.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching, mlir

from faketools._errors import UnsupportedJaxError
from faketools._jax import jaxprs, meshes, tracing
from faketools._jax.compiled.fake_programs import SCOPE
from faketools._jax.extend import core
from faketools._replicas.core import collectives
from faketools._replicas.core.grid import Grid
from faketools._replicas.core.primitives import ordered_effects_error
from faketools._replicas.core.value import Value
from faketools._replicas.stacked.interpreter import Interpreter
from faketools._replicas.stacked.values import Stacked, axes_of


@dataclasses.dataclass(frozen=True)
class Program:
    jaxpr: jaxprs.Jaxpr
    grid: Grid
    # An input that is not stacked is shared. Such an output is that of replica 0.
    in_stacked: tuple[bool, ...]
    out_stacked: tuple[bool, ...]

    def __call__(self, *args: Any) -> list[Any]:
        return list(_replicas_p.bind(*args, program=self))

    def running(
        self, jaxpr: jaxprs.Jaxpr, inputs: Iterable[bool], outputs: Iterable[bool]
    ) -> "Program":
        return Program(jaxpr, self.grid, tuple(inputs), tuple(outputs))


def refuse_ref(aval: Any) -> None:
    if jaxprs.is_ref(aval):
        raise TypeError("A pmapped function cannot take or close over a jax.Ref.")


def replica_aval(value: Value, grid: Grid) -> Any:
    """Returns the type that one replica sees."""
    aval = jax.typeof(value.array)
    refuse_ref(aval)
    if jaxprs.is_token(aval):
        return aval
    shape = aval.shape[1:] if value.stacked else aval.shape
    return meshes.retyped(aval, shape, grid.mesh)


def trace_replica(
    body: Callable[..., Sequence[Any]],
    args: Sequence[Value],
    grid: Grid,
    like: Any = None,
    avals: Sequence[Any] | None = None,
) -> tuple[Program, list[Any]]:
    """Returns a program with stacked outputs, and the values to pass before `args`."""
    avals = avals or [replica_aval(arg, grid) for arg in args]
    with grid.inside():
        jaxpr, captured = jaxprs.trace(body, avals, like)
        jaxpr = jaxprs.without_refs(jaxpr)
    in_stacked = (False,) * len(captured) + tuple(arg.stacked for arg in args)
    out_stacked = tuple(not jaxprs.is_token(aval) for aval in jaxpr.out_avals)
    return Program(jaxpr, grid, in_stacked, out_stacked), captured


def _without_mesh(aval: Any, leading: tuple[int, ...] = ()) -> Any:
    if jaxprs.is_token(aval):
        return aval
    return meshes.retyped(aval, (*leading, *aval.shape))


def _out_avals(program: Program) -> list[Any]:
    pairs = zip(program.jaxpr.out_avals, program.out_stacked, strict=True)
    size = program.grid.size
    return [_without_mesh(aval, (size,) if stacked else ()) for aval, stacked in pairs]


def _abstract_eval(*_: Any, program: Program) -> tuple[list[Any], set[Any]]:
    if jax.config.jax_debug_key_reuse:  # Only then is JAX's checker worth importing.
        jaxprs.def_key_reuse_rule(_replicas_p, lambda program: program.jaxpr)
    return _out_avals(program), jaxprs.effects_outside(
        program.jaxpr, program.grid.sizes
    )


@tracing.cached_per_settings
def _compiled(program: Program) -> Any:
    return jax.jit(program.__call__)


def _impl(*args: Any, program: Program) -> list[Any]:
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = list(_compiled(program)(*args))
    _check_floats(results)
    return results


def _check_floats(results: Sequence[Any]) -> None:
    """Honours `jax.debug_nans` and `jax.debug_infs`."""
    for kind, find in ("nan", jnp.isnan), ("inf", jnp.isinf):
        if getattr(jax.config, f"jax_debug_{kind}s") and any(
            jnp.issubdtype(x.dtype, jnp.inexact) and find(x).any() for x in results
        ):
            raise FloatingPointError(
                f"invalid value ({kind}) encountered in a parallel computation. Under "
                "faketools.lockstep() the traceback shows the replica and the line."
            )


def _lower(context: Any, *operands: Any, program: Program) -> Any:
    ordered = jaxprs.single_device_effects(program.jaxpr.effects)
    if ordered and program.grid.size > 1:
        raise ordered_effects_error(ordered)
    platform = (context.platforms or context.module_context.platforms)[0]

    def run(*args: Any) -> list[Any]:
        with program.grid.inside():
            jaxpr = jaxprs.ready_to_run(program.jaxpr)
        interpreter = Interpreter(program.grid, platform)
        axes = axes_of(program.grid.mesh, program.grid.sizes)
        with (
            jax.disable_jit(False),
            jax.debug_key_reuse(False),
            meshes.no_mesh(),
            jax.named_scope(SCOPE),
        ):
            lax.iota(jnp.int32, 1)  # Unused; it marks even a body with no instruction.
            values = [
                Stacked.of_rows(arg, axes) if stacked else Stacked(arg)
                for arg, stacked in zip(args, program.in_stacked, strict=True)
            ]
            results = interpreter.run(jaxpr, values)
            return [
                result.rows(axes) if stacked else result.first()
                for result, stacked in zip(results, program.out_stacked, strict=True)
            ]

    # Operands may be typed with any mesh, and JAX refuses to combine two meshes.
    inner = context.replace(avals_in=list(map(_without_mesh, context.avals_in)))
    results = mlir.lower_fun(run, multiple_results=True)(inner, *operands)
    context.set_tokens_out(inner.tokens_out)
    return results


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, program: Program
) -> tuple[list[Any], list[Any]]:
    has_tangent = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    tangents = list(itertools.compress(tangents, has_tangent))
    in_stacked = list(itertools.compress(program.in_stacked, has_tangent))
    count = len(program.out_stacked)
    with program.grid.inside():
        both, gets_tangent = jaxprs.jvp(program.jaxpr, has_tangent)
        out_stacked = list(itertools.compress(program.out_stacked, gets_tangent))
        # Reverse mode needs the linear part alone, so that it can be transposed.
        forward, linear, _ = jaxprs.split(
            both,
            late=[False] * len(primals) + [True] * len(tangents),
            force=[False] * count + [True] * len(out_stacked),
        )
    if _would_repeat_a_loop_with_effects(linear):
        results = program.running(
            both,
            [*program.in_stacked, *in_stacked],
            [*program.out_stacked, *out_stacked],
        )(*primals, *tangents)
        results, new_tangents = results[:count], results[count:]
    else:
        results, residuals = _run_forward(program, forward, primals)
        new_tangents = program.running(
            linear, [*(r.stacked for r in residuals), *in_stacked], out_stacked
        )(*(r.array for r in residuals), *tangents)
    remaining = iter(new_tangents)
    return results, [
        next(remaining) if wanted else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, wanted in zip(results, gets_tangent, strict=True)
    ]


def _would_repeat_a_loop_with_effects(linear: jaxprs.Jaxpr) -> bool:
    """A `while` keeps no residuals, so its linear part runs the whole loop again."""
    return any(
        equation.primitive.name == "while" and jaxprs.has_side_effects(equation.effects)
        for equation in jaxprs.equations(linear)
    )


def _run_forward(
    program: Program, forward: jaxprs.Jaxpr, primals: Sequence[Any]
) -> tuple[list[Any], list[Value]]:
    count = len(program.out_stacked)
    # A residual that is an input, such as a shared weight, needs no copy per replica.
    given = dict(
        zip(forward.invars, map(Value, primals, program.in_stacked), strict=True)
    )
    sources = [
        None if isinstance(atom, core.Literal) else given.get(atom)
        for atom in forward.outvars[count:]
    ]
    results = program.running(
        forward, program.in_stacked, [*program.out_stacked, *(not s for s in sources)]
    )(*primals)
    return results[:count], [
        source or Value(result, True)
        for source, result in zip(sources, results[count:], strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *args: Any, program: Program) -> list[Any]:
    grid, jaxpr = program.grid, program.jaxpr
    linear = [ad.is_undefined_primal(arg) for arg in args]
    seeded = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    operands = [
        (Value(arg, stacked), aval)
        for arg, stacked, aval in zip(
            args, program.in_stacked, jaxpr.in_avals, strict=True
        )
        if not ad.is_undefined_primal(arg)
    ] + [
        (_seed(Value(cotangent, stacked), aval, grid), aval.to_tangent_aval())
        for cotangent, stacked, aval in itertools.compress(
            zip(cotangents, program.out_stacked, jaxpr.out_avals, strict=True), seeded
        )
    ]
    nonzero: list[bool] = []

    def backward(*values: Any) -> list[Any]:
        own = iter(values)
        primals = [
            ad.UndefinedPrimal(aval) if is_linear else next(own)
            for is_linear, aval in zip(linear, jaxpr.in_avals, strict=True)
        ]
        seeds = [
            next(own) if is_seeded else ad.Zero(aval.to_tangent_aval())
            for is_seeded, aval in zip(seeded, jaxpr.out_avals, strict=True)
        ]
        results = []
        for result, is_linear, stacked in zip(
            jaxprs.transpose(jaxpr, primals, seeds),
            linear,
            program.in_stacked,
            strict=True,
        ):
            nonzero.append(is_linear and not isinstance(result, ad.Zero))
            if nonzero[-1]:
                if copies := grid.invariant_axes(jax.typeof(result)):
                    result = result / grid.size_along(copies)
                results.append(
                    result if stacked else lax.psum(result, tuple(grid.sizes))
                )
        return results

    values, avals = [value for value, _ in operands], [aval for _, aval in operands]
    traced, captured = trace_replica(backward, values, grid, avals=avals)
    out_stacked = tuple(itertools.compress(program.in_stacked, nonzero))
    results = iter(
        dataclasses.replace(traced, out_stacked=out_stacked)(
            *captured, *(value.array for value in values)
        )
    )
    return [next(results) if wanted else None for wanted in nonzero]


def _seed(cotangent: Value, aval: Any, grid: Grid) -> Value:
    """Returns the cotangent that JAX would give each replica for an output."""
    if not cotangent.stacked:  # Each answers for an equal share of an unmapped output.
        return Value(cotangent.array / grid.size)
    if not (copies := grid.invariant_axes(aval)):
        return cotangent
    # Outside, each copy of an invariant value has a part; inside, each has the whole.
    total = collectives.in_groups(
        collectives.PSUM, [cotangent.array], {"axes": ()}, grid.groups(copies, None)
    )
    return Value(total, True)


@tracing.cached_per_settings
def _identity(avals: tuple[Any, ...]) -> jaxprs.Jaxpr:
    return jaxprs.trace(lambda *xs: xs, avals)[0]


def as_outputs(
    values: Sequence[Value], grid: Grid, mapped: Sequence[bool]
) -> list[Value]:
    """Stacks the mapped values. The others are replica 0's, with JAX's gradient."""
    identity = _identity(tuple(replica_aval(value, grid) for value in values))
    program = Program(identity, grid, tuple(v.stacked for v in values), tuple(mapped))
    return list(map(Value, program(*(value.array for value in values)), mapped))


def _batch(
    axis: Any, args: Sequence[Any], dims: Sequence[int | None], *, program: Program
) -> tuple[list[Any], list[int | None]]:
    # The batch goes first in each replica's value, so second in a stacked one.
    args = [
        arg if dim is None else jnp.moveaxis(arg, dim, int(stacked))
        for arg, dim, stacked in zip(args, dims, program.in_stacked, strict=True)
    ]
    with program.grid.inside():
        jaxpr, batched = jaxprs.batch(
            program.jaxpr, axis, [d is not None for d in dims]
        )
    return dataclasses.replace(program, jaxpr=jaxpr)(*args), [
        int(stacked) if is_batched else None
        for stacked, is_batched in zip(program.out_stacked, batched, strict=True)
    ]


def _checkify(
    add_checks: Callable[..., Any], error: Sequence[Any], *args: Any, program: Program
) -> tuple[list[Any], Any]:
    with program.grid.inside():
        jaxpr, tree = add_checks(program.jaxpr)
    error_count = len(jaxpr.out_avals) - len(program.out_stacked)
    checked = program.running(
        jaxpr,
        (False,) * len(error) + program.in_stacked,
        (True,) * error_count + program.out_stacked,
    )
    return checked(*error, *args), tree


_replicas_p = core.Primitive("fake_pmap")
_replicas_p.multiple_results = True
_replicas_p.def_impl(_impl)
_replicas_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(_replicas_p, _lower)
ad.primitive_jvps[_replicas_p] = _jvp
ad.primitive_transposes[_replicas_p] = _transpose
batching.fancy_primitive_batchers[_replicas_p] = _batch
# Without JAX's table of rules, only checkify around a fake is lost.
with contextlib.suppress(UnsupportedJaxError):
    jaxprs.def_checkify_rule(_replicas_p, _checkify)
