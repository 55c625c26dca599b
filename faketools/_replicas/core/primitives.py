"""What every engine must know about JAX's primitives other than collectives."""

from collections.abc import Sequence
from typing import TypeVar

from faketools._jax import jaxprs
from faketools._jax.types import Equation, Jaxpr
from faketools._replicas.core.collectives import Params

_Operand = TypeVar("_Operand")

# These amount to running a jaxpr that they hold.
CALLS = frozenset(
    {
        "call",
        "checkpoint",
        "closed_call",
        "composite",
        "compute_on",
        "custom_jvp_call",
        "custom_linear_solve",
        "custom_partitioning",
        "custom_vjp_call",
        "custom_vmap_call",
        "eval_jaxpr",
        "jit",
        "linear_call",
        "program_order",
        "remat2",
        "remat_opt",
        "run_state",
        "xla_metadata_call",
    }
)
# Besides `meshes.CASTS`, these return each operand's value as it is.
UNCHANGED = frozenset({"device_put", "optimization_barrier"})
# Each replica must call these itself, though their operands may be shared.
_NOT_PURE = frozenset({"pure_callback", "rng_uniform"})


def is_impure(equation: Equation) -> bool:
    """Whether each replica must run an equation, even on shared operands."""
    return equation.primitive.name in _NOT_PURE or jaxprs.has_side_effects(
        equation.effects
    )


def called_jaxpr(
    name: str, params: Params, operands: list[_Operand]
) -> tuple[Jaxpr, list[_Operand]]:
    """Returns the jaxpr that one of `CALLS` runs, and its operands."""
    if name == "custom_linear_solve":
        counts = params["const_lengths"]
        start = counts.matvec + counts.vecmat
        own = operands[start : start + counts.solve]
        return params["jaxprs"].solve, own + operands[sum(counts) :]
    (jaxpr,) = jaxprs.inner_jaxprs(params)
    if name == "run_state":
        return jaxprs.discharged(jaxpr), operands
    return jaxpr, operands


def expanded_call(
    name: str, params: Params, operands: list[_Operand]
) -> tuple[Jaxpr, list[_Operand]]:
    """As `called_jaxpr`. JAX expands some calls, such as a linear solve, only late."""
    jaxpr, operands = called_jaxpr(name, params, operands)
    return jaxprs.expanded(jaxpr), operands


def ordered_effects_error(effects: Sequence[object]) -> ValueError:
    return ValueError(
        "JAX does not support ordered effects, such as debug.print(..., ordered=True), "
        f"on more than one device. Leave `ordered` out. The effects: {effects}"
    )


def branch_for_platform(params: Params, platform: str) -> Jaxpr | None:
    """Returns the branch of `lax.platform_dependent`, or None for another `cond`."""
    for branch, platforms in zip(
        params["branches"], params.get("branches_platforms") or (), strict=False
    ):
        if platforms is None or platform in platforms:
            return jaxprs.closed(branch)
    return None
