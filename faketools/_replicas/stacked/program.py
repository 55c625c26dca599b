"""A primitive that runs one replica's jaxpr on all replicas.

Transformations around it change the replica's jaxpr, as they do for real devices (see
`transforms.py`). Only when it is compiled does the interpreter rewrite it with vmap,
so the rewrite cannot change a derivative or a check.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from faketools._jax import jaxprs, meshes, tracing, transform_rules
from faketools._jax.compiled.fake_programs import SCOPE
from faketools._jax.extend import core
from faketools._jax.types import Aval, Jaxpr, LoweringRuleContext
from faketools._replicas.core.grid import Grid
from faketools._replicas.core.primitives import ordered_effects_error
from faketools._replicas.core.value import Value
from faketools._replicas.stacked.interpreter import Interpreter
from faketools._replicas.stacked.values import Stacked, axes_of


@dataclasses.dataclass(frozen=True)
class Program:
    """Call it with a row for each replica in each stacked input."""

    jaxpr: Jaxpr
    grid: Grid
    # An input that is not stacked is shared. Such an output is that of replica 0.
    in_stacked: tuple[bool, ...]
    out_stacked: tuple[bool, ...]

    def __call__(self, *args: jax.Array) -> list[jax.Array]:
        return list(program_p.bind(*args, program=self))

    def running(
        self, jaxpr: Jaxpr, inputs: Iterable[bool], outputs: Iterable[bool]
    ) -> "Program":
        return Program(jaxpr, self.grid, tuple(inputs), tuple(outputs))


def refuse_ref(aval: Aval) -> None:
    if jaxprs.is_ref(aval):
        raise TypeError("A pmapped function cannot take or close over a jax.Ref.")


def replica_aval(value: Value, grid: Grid) -> Aval:
    """Returns the type that one replica sees."""
    aval: Aval = jax.typeof(value.array)
    refuse_ref(aval)
    if jaxprs.is_token(aval):
        return aval
    shape = meshes.of_array(aval).shape[1 if value.stacked else 0 :]
    return meshes.retyped(aval, shape, grid.mesh)


def trace_replica(
    body: Callable[..., Sequence[object]],
    args: Sequence[Value],
    grid: Grid,
    like: object = None,
    avals: Sequence[Aval] | None = None,
) -> tuple[Program, list[jax.Array]]:
    """Returns a program with stacked outputs, and the values to pass before `args`."""
    avals = avals or [replica_aval(arg, grid) for arg in args]
    with grid.inside():
        jaxpr, captured = jaxprs.trace(body, avals, like)
        jaxpr = jaxprs.without_refs(jaxpr)
    in_stacked = (False,) * len(captured) + tuple(arg.stacked for arg in args)
    out_stacked = tuple(not jaxprs.is_token(aval) for aval in jaxpr.out_avals)
    return Program(jaxpr, grid, in_stacked, out_stacked), captured


def _without_mesh(aval: Aval, leading: tuple[int, ...] = ()) -> Aval:
    if jaxprs.is_token(aval):
        return aval
    return meshes.retyped(aval, (*leading, *meshes.of_array(aval).shape))


def _out_avals(program: Program) -> list[Aval]:
    pairs = zip(program.jaxpr.out_avals, program.out_stacked, strict=True)
    size = program.grid.size
    return [_without_mesh(aval, (size,) if stacked else ()) for aval, stacked in pairs]


def _abstract_eval(*_: Aval, program: Program) -> tuple[list[Aval], set[object]]:
    if jax.config.jax_debug_key_reuse:  # Only then is JAX's checker worth importing.
        transform_rules.def_key_reuse_rule(program_p, lambda program: program.jaxpr)
    return _out_avals(program), jaxprs.effects_outside(
        program.jaxpr, program.grid.sizes
    )


@tracing.cached_per_settings
def _compiled(program: Program) -> Callable[..., list[jax.Array]]:
    return jax.jit(program.__call__)


def _impl(*args: jax.Array, program: Program) -> list[jax.Array]:
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = list(_compiled(program)(*args))
    _check_floats(results)
    return results


def _check_floats(results: Sequence[jax.Array]) -> None:
    """Honours `jax.debug_nans` and `jax.debug_infs`."""
    for kind, find in ("nan", jnp.isnan), ("inf", jnp.isinf):
        if getattr(jax.config, f"jax_debug_{kind}s") and any(
            jnp.issubdtype(x.dtype, jnp.inexact) and find(x).any() for x in results
        ):
            raise FloatingPointError(
                f"invalid value ({kind}) encountered in a parallel computation. Under "
                "faketools.lockstep() the traceback shows the replica and the line."
            )


def _lower(context: LoweringRuleContext, *operands: object, program: Program) -> Any:
    ordered = jaxprs.single_device_effects(program.jaxpr.effects)
    if ordered and program.grid.size > 1:
        raise ordered_effects_error(ordered)
    platform = (context.platforms or context.module_context.platforms)[0]

    def run(*args: jax.Array) -> list[jax.Array]:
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


@tracing.cached_per_settings
def _identity(avals: tuple[Aval, ...]) -> Jaxpr:
    return jaxprs.trace(lambda *xs: xs, avals)[0]


def as_outputs(
    values: Sequence[Value], grid: Grid, mapped: Sequence[bool]
) -> list[Value]:
    """Stacks the mapped values. The others are replica 0's, with JAX's gradient."""
    identity = _identity(tuple(replica_aval(value, grid) for value in values))
    program = Program(identity, grid, tuple(v.stacked for v in values), tuple(mapped))
    return list(map(Value, program(*(value.array for value in values)), mapped))


program_p = core.Primitive("fake_pmap")
program_p.multiple_results = True
program_p.def_impl(_impl)
program_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(program_p, _lower)
