"""`cond`, `while` and `scan` in Python, for code that JAX traced in a replica."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from faketools._jax import jaxprs
from faketools._replicas.core.collectives import Params
from faketools._replicas.core.primitives import branch_for_platform
from faketools._replicas.lockstep.exchange import take_branch
from faketools._replicas.lockstep.traced_calls import NeedsTracingError


def _known(value: jax.Array) -> int:
    if isinstance(value, jax.core.Tracer) and value.to_concrete_value() is None:
        raise NeedsTracingError("a branch or loop that varies along a vmap outside")
    return int(value)


def _cond(args: list[jax.Array], params: Params) -> list[jax.Array]:
    index, *operands = args
    branch = branch_for_platform(params, jax.default_backend())
    if branch is not None:
        return jaxprs.evaluate(branch, *operands)
    taken = params["branches"][_known(index)]
    return take_branch(index, lambda: jaxprs.evaluate(taken, *operands))


def _while(args: list[jax.Array], params: Params) -> list[jax.Array]:
    test_constants, body_constants, state = jaxprs.split_while_operands(params, args)
    while True:
        (goes_on,) = jaxprs.evaluate(params["cond_jaxpr"], *test_constants, *state)
        if not _known(jnp.any(goes_on)):
            return state
        after = jaxprs.evaluate(params["body_jaxpr"], *body_constants, *state)
        if np.ndim(goes_on):  # Under an inner vmap, each example stops in its own time.
            after = [
                lax.select(
                    lax.broadcast_in_dim(goes_on, new.shape, range(goes_on.ndim)),
                    new,
                    old,
                )
                for new, old in zip(after, state, strict=True)
            ]
        state = after


def _scan(args: list[jax.Array], params: Params) -> list[jax.Array]:
    constants, carry, scanned = jaxprs.split_scan_operands(params, args)
    jaxpr, count = params["jaxpr"], len(carry)
    if params["length"] == 0:
        empty = [jnp.zeros((0, *y.shape), y.dtype) for y in jaxpr.out_avals[count:]]
        return [*carry, *empty]
    order = slice(None, None, -1 if params["reverse"] else 1)
    outputs = []
    for turn in range(params["length"])[order]:
        rows = [lax.dynamic_index_in_dim(x, turn, keepdims=False) for x in scanned]
        results = jaxprs.evaluate(jaxpr, *constants, *carry, *rows)
        carry = results[:count]
        outputs.append(results[count:])
    return [*carry, *map(jnp.stack, zip(*outputs[order], strict=True))]


RULES: Mapping[str, Callable[[list[jax.Array], Params], list[jax.Array]]] = {
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}
