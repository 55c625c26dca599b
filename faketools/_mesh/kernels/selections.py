"""Turns a copy with `pl.select_ref`, which the TPU's simulator lacks, into branches."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax

from faketools._jax import jaxprs
from faketools._jax.hooks.patch import Wrapper
from faketools._jax.names import private
from faketools._jax.types import Equation


def with_selections(
    simulate: Wrapper, jaxpr: Any, *args: object, **options: object
) -> object:
    """Wraps what the simulator calls for a kernel's body, and for each jaxpr in it."""
    equations = list(map(_as_branches, jaxpr.eqns))
    return simulate(jaxpr.replace(eqns=equations), *args, **options)


def _as_branches(equation: Equation) -> Equation:
    tree: Any = equation.params.get("tree")
    if "SelectTransform" not in str(tree):
        return equation

    def copy(*operands: Any) -> None:
        for i, ref in enumerate(operands):
            if getattr(ref, "multiref", False):
                others, index = operands[i + 1 :], ref.transforms[0].idx
                branches = [
                    functools.partial(copy, *operands[:i], option, *others)
                    for option in ref.ref
                ]
                # A TPU takes the last option for any index that is out of range.
                lax.switch(jnp.where(index < 0, len(branches), index), branches)
                return
        leaves, plain = private.flatten_copy(*operands)
        jaxprs.bind(equation.primitive, {**equation.params, "tree": plain}, *leaves)

    def whole(*leaves: object) -> tuple[()]:
        copy(*tree.unflatten(leaves))
        return ()

    with jaxprs.context_of(equation):
        traced, _ = jaxprs.trace(jax.jit(whole), [v.aval for v in equation.invars])
    (call,) = traced.eqns
    return cast(
        Equation, equation.replace(primitive=call.primitive, params=call.params)
    )
