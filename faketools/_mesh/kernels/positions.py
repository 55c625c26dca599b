"""Moves `pl.program_id` to the top of a kernel, where the plain interpreter sees it.

Inside `pl.when`, a loop or a jitted function, only an accelerator knows its value.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
from jax import lax

from faketools._jax import jaxprs
from faketools._jax.extend import core
from faketools._jax.names import private
from faketools._jax.types import Equation, Jaxpr
from faketools._mesh.kernels.kernel import Kernel
from faketools._replicas.core import primitives

_ASKING = ("program_id", "num_programs")
_Answers = Mapping[tuple[str, int], jax.Array]


def body_that_asks_first(kernel: Kernel) -> Jaxpr:
    nested = [each for equation in kernel.body.eqns for each in _asked_in(equation)]
    if not nested:
        return kernel.body

    def body(*refs: jax.Array) -> list[jax.Array]:
        answers = {_key(e): jaxprs.bind(e.primitive, e.params)[0] for e in nested}
        return _evaluate(answers, jaxprs.closed(kernel.body), *refs)

    with kernel.mapping.trace_env():
        traced, _ = jaxprs.trace(body, [v.aval for v in kernel.body.invars])
    return traced.jaxpr


def _key(equation: Equation) -> tuple[str, int]:
    return equation.primitive.name, equation.params["axis"]


def _asked_in(equation: Equation) -> list[Equation]:
    inner = core.jaxprs_in_params(equation.params)
    return [
        e for j in inner for e in jaxprs.equations(j) if e.primitive.name in _ASKING
    ]


def _evaluate(answers: _Answers, jaxpr: Jaxpr, *args: jax.Array) -> list[jax.Array]:
    known = dict(
        zip((*jaxpr.constvars, *jaxpr.invars), (*jaxpr.consts, *args), strict=True)
    )

    def read(atom: jaxprs.Atom) -> jax.Array:
        value: jax.Array = atom.val if isinstance(atom, core.Literal) else known[atom]
        return value

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        with jaxprs.context_of(equation):
            if equation.primitive.name in _ASKING and _key(equation) in answers:
                results: Sequence[jax.Array] = [answers[_key(equation)]]
            elif _asked_in(equation):
                results = _traced_again(answers, equation, operands)
            else:
                results = jaxprs.bind(equation.primitive, equation.params, *operands)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _traced_again(
    answers: _Answers, equation: Equation, args: list[jax.Array]
) -> Sequence[jax.Array]:
    """JAX's own control flow closes over the answers."""
    name, params = equation.primitive.name, equation.params
    run = functools.partial(_evaluate, answers)
    results: Sequence[jax.Array]
    if name == "cond":
        branches = [functools.partial(run, b, *args[1:]) for b in params["branches"]]
        results = lax.switch(args[0], branches)
    elif name == "while":
        for_test, for_body, first = jaxprs.split_while_operands(params, args)
        results = lax.while_loop(
            lambda state: run(params["cond_jaxpr"], *for_test, *state)[0],
            lambda state: run(params["body_jaxpr"], *for_body, *state),
            first,
        )
    elif name == "scan":  # In a kernel it is a `fori_loop`, and has only a carry.
        constants, first, _ = jaxprs.split_scan_operands(params, args)
        results = lax.fori_loop(
            0,
            params["length"],
            lambda _, state: run(params["jaxpr"], *constants, *state),
            first,
        )
    elif name == "run_scoped":
        scoped = params["jaxpr"]
        kinds = [v.aval for v in scoped.invars]
        opened = jaxprs.closed(private.convert_constvars_jaxpr(scoped))
        results = private.run_scoped(
            functools.partial(run, opened, *args),
            *(private.memory_ref(a.inner_aval, a.memory_space) for a in kinds),
        )
    else:
        called, operands = primitives.called_jaxpr(name, params, args)
        results = run(called, *operands)
    return results
