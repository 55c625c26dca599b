"""What `grad`, `jvp`, `vmap`, `checkpoint` and checkify do to a `Program`.

Each transforms the replica's jaxpr inside the map, as JAX does for real devices.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from itertools import compress

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching
from jax.tree_util import PyTreeDef

from faketools._errors import UnsupportedJaxError
from faketools._jax import jaxprs, transform_rules
from faketools._jax.extend import core
from faketools._jax.jaxprs import Flags
from faketools._jax.transform_rules import Arrays, Halves
from faketools._jax.types import Aval, Jaxpr
from faketools._replicas.core import collectives
from faketools._replicas.core.grid import Grid
from faketools._replicas.core.value import Value
from faketools._replicas.stacked.program import Program, program_p, trace_replica

Tangent = jax.Array | ad.Zero


def _jvp(
    primals: Arrays, tangents: Sequence[Tangent], *, program: Program
) -> tuple[Arrays, list[Tangent]]:
    has_tangent = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    given = [tangent for tangent in tangents if not isinstance(tangent, ad.Zero)]
    in_stacked = list(compress(program.in_stacked, has_tangent))
    count = len(program.out_stacked)
    with program.grid.inside():
        both, gets_tangent = jaxprs.jvp(program.jaxpr, has_tangent)
        out_stacked = list(compress(program.out_stacked, gets_tangent))
        # Reverse mode needs the linear part alone, so that it can be transposed.
        forward, linear, _ = jaxprs.split(
            both,
            late=[False] * len(primals) + [True] * len(given),
            force=[False] * count + [True] * len(out_stacked),
        )
    if _would_repeat_a_loop_with_effects(linear):
        results = program.running(
            both,
            [*program.in_stacked, *in_stacked],
            [*program.out_stacked, *out_stacked],
        )(*primals, *given)
        results, new_tangents = results[:count], results[count:]
    else:
        results, residuals = _run_forward(program, forward, primals)
        late = _late(
            program, Halves(forward, linear, gets_tangent), residuals, in_stacked
        )
        new_tangents = late(*(residual.array for residual in residuals), *given)
    return results, _with_zeros(new_tangents, gets_tangent, map(jax.typeof, results))


def _with_zeros(
    tangents: Arrays, gets_tangent: Flags, avals: Iterable[Aval]
) -> list[Tangent]:
    remaining = iter(tangents)
    return [
        next(remaining) if wanted else ad.Zero(aval.to_tangent_aval())
        for aval, wanted in zip(avals, gets_tangent, strict=True)
    ]


def _late(
    program: Program, halves: Halves, residuals: Sequence[Value], inputs: Iterable[bool]
) -> Program:
    """Returns the program that takes the residuals, and then inputs so stacked."""
    return program.running(
        halves.late,
        [*(residual.stacked for residual in residuals), *inputs],
        compress(program.out_stacked, halves.late_outputs),
    )


def _linearize(
    linearize: Callable[[Jaxpr], Halves],
    has_tangent: Flags,
    *primals: jax.Array,
    program: Program,
) -> tuple[Arrays, Flags, Arrays, Callable[[Arrays, Arrays], list[Tangent]]]:
    with program.grid.inside():
        halves = linearize(program.jaxpr)
    results, residuals = _run_forward(program, halves.early, primals)
    linear = _late(
        program, halves, residuals, compress(program.in_stacked, has_tangent)
    )
    avals = list(map(jax.typeof, results))

    def push(saved: Arrays, tangents: Arrays) -> list[Tangent]:
        pushed = linear(*saved, *compress(tangents, has_tangent))
        return _with_zeros(pushed, halves.late_outputs, avals)

    return results, halves.late_outputs, [value.array for value in residuals], push


def _would_repeat_a_loop_with_effects(linear: Jaxpr) -> bool:
    """A `while` keeps no residuals, so its linear part runs the whole loop again."""
    return any(
        equation.primitive.name == "while" and jaxprs.has_side_effects(equation.effects)
        for equation in jaxprs.equations(linear)
    )


def _run_forward(
    program: Program, forward: Jaxpr, primals: Arrays
) -> tuple[list[jax.Array], list[Value]]:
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


def _transpose(
    cotangents: Sequence[Tangent], *args: jax.Array, program: Program
) -> list[jax.Array | None]:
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
        for cotangent, stacked, aval in zip(
            cotangents, program.out_stacked, jaxpr.out_avals, strict=True
        )
        if not isinstance(cotangent, ad.Zero)
    ]
    nonzero: list[bool] = []

    def backward(*values: jax.Array) -> list[jax.Array]:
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
    out_stacked = tuple(compress(program.in_stacked, nonzero))
    results = iter(
        dataclasses.replace(traced, out_stacked=out_stacked)(
            *captured, *(value.array for value in values)
        )
    )
    return [next(results) if wanted else None for wanted in nonzero]


def _seed(cotangent: Value, aval: Aval, grid: Grid) -> Value:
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


def _batch(
    axis: object, args: Arrays, dims: Sequence[int | None], *, program: Program
) -> tuple[Arrays, list[int | None]]:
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
    add_checks: Callable[[Jaxpr], tuple[Jaxpr, PyTreeDef]],
    error: Arrays,
    *args: jax.Array,
    program: Program,
) -> tuple[Arrays, PyTreeDef]:
    with program.grid.inside():
        jaxpr, tree = add_checks(program.jaxpr)
    error_count = len(jaxpr.out_avals) - len(program.out_stacked)
    checked = program.running(
        jaxpr,
        (False,) * len(error) + program.in_stacked,
        (True,) * error_count + program.out_stacked,
    )
    return checked(*error, *args), tree


def _drop_dead_code(
    used: Flags, *, program: Program
) -> tuple[list[bool], dict[str, Program]]:
    with program.grid.inside():
        jaxpr, needed = jaxprs.pruned(program.jaxpr, used)
    inputs = compress(program.in_stacked, needed)
    outputs = compress(program.out_stacked, used)
    return needed, {"program": program.running(jaxpr, inputs, outputs)}


def _checkpoint(
    split: Callable[[Jaxpr], tuple[Halves, Flags]], known: Flags, *, program: Program
) -> tuple[dict[str, Program], dict[str, Program]]:
    with program.grid.inside():
        halves, known_out = split(program.jaxpr)
    residuals = [True] * (len(halves.early.out_avals) - sum(known_out))
    early = program.running(
        halves.early,
        compress(program.in_stacked, known),
        [*compress(program.out_stacked, known_out), *residuals],
    )
    late = program.running(
        halves.late,
        [*residuals, *program.in_stacked],
        compress(program.out_stacked, halves.late_outputs),
    )
    return {"program": early}, {"program": late}


def _remat(
    split: Callable[[Jaxpr], Halves], *args: jax.Array, program: Program
) -> tuple[Arrays, Arrays, Callable[[Arrays, Arrays], Arrays]]:
    with program.grid.inside():
        halves = split(program.jaxpr)
    results, residuals = _run_forward(program, halves.early, args)
    late = _late(program, halves, residuals, program.in_stacked)
    saved = [value.array for value in residuals]
    return results, saved, lambda saved, args: late(*saved, *args)


ad.primitive_jvps[program_p] = _jvp
ad.primitive_transposes[program_p] = _transpose
batching.fancy_primitive_batchers[program_p] = _batch
# Without one of JAX's private tables of rules, only that transformation is affected.
with contextlib.suppress(UnsupportedJaxError):
    transform_rules.def_checkify_rule(program_p, _checkify)
with contextlib.suppress(UnsupportedJaxError):
    transform_rules.def_linearize_rule(program_p, _linearize)
with contextlib.suppress(UnsupportedJaxError):
    transform_rules.def_dce_rule(program_p, _drop_dead_code)
    transform_rules.def_checkpoint_rule(program_p, _checkpoint)
with contextlib.suppress(UnsupportedJaxError):
    transform_rules.def_remat_rule(program_p, _remat)
