"""What it takes to compute on a CPU a program that was written for an accelerator."""

import functools

import numpy as np
from jax import lax

from faketools._jax.compiled.types import CompileOptions
from faketools._jax.hooks.lowering import Rules
from faketools._jax.names import private
from faketools._jax.types import LoweringRuleContext
from faketools._mesh.kernels import rules as kernels

# For each branch, the platforms that take it. None is for all others.
_Platforms = tuple[tuple[str, ...] | None, ...]


def lowering_rules(platform: str) -> Rules:
    """Returns the rules that replace the CPU's, for a program meant for `platform`."""
    return (
        (private.platform_index_p, functools.partial(_platform_index, platform)),
        (lax.cond_p, functools.partial(_cond, platform)),
        *kernels.lowering_rules(platform),
    )


def drop_own_options(options: CompileOptions, platform: str) -> None:
    """Takes out what only the accelerator's compiler and runtime understand."""
    options.parameter_is_tupled_arguments = False
    if platform == "tpu":  # Only libtpu knows their names, so none can be checked.
        options.env_option_overrides = []


def _taken(platform: str, platforms: _Platforms) -> int:
    return next(i for i, each in enumerate(platforms) if not each or platform in each)


def _platform_index(
    platform: str, _: LoweringRuleContext, *, platforms: _Platforms
) -> object:
    return [private.ir_constant(np.int32(_taken(platform, platforms)))]


def _cond(
    platform: str,
    context: LoweringRuleContext,
    *operands: object,
    branches_platforms: _Platforms | None = None,
    **params: object,
) -> object:
    if branches_platforms is not None:
        taken = _taken(platform, branches_platforms)
        params["branches_platforms"] = tuple(
            ("cpu",) if i == taken else () for i in range(len(branches_platforms))
        )
    return private.lowering_rules[lax.cond_p].rule(context, *operands, **params)
