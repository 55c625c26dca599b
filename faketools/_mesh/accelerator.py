"""What it takes to compute on a CPU a program that was written for an accelerator."""

import dataclasses
import functools
import re

import jax
import numpy as np
from jax import lax

from faketools._hardware import opaque
from faketools._jax.compiled.types import CompileOptions, Module
from faketools._jax.hooks.lowering import Rules
from faketools._jax.names import private
from faketools._jax.types import LoweringRuleContext
from faketools._mesh.kernels import rules as kernels

# In a module's text, a product whose operands the hardware may round.
_ROUNDED_PRODUCT = re.compile(
    r"stablehlo\.(dot_general|convolution)(?!.*HIGHEST.*HIGHEST)"
    r".* : \(.*[x<]f(16|32)>.*->"
)

# For each branch, the platforms that take it. None is for all others.
_Platforms = tuple[tuple[str, ...] | None, ...]


def lowering_rules(platform: str) -> Rules:
    """Returns the rules that replace the CPU's, for a program meant for `platform`."""
    return (
        (private.platform_index_p, functools.partial(_platform_index, platform)),
        (lax.cond_p, functools.partial(_cond, platform)),
        (private.call_exported_p, functools.partial(_call_exported, platform)),
        *kernels.lowering_rules(platform),
    )


def drop_own_options(options: CompileOptions, platform: str) -> None:
    """Takes out what only the accelerator's compiler and runtime understand."""
    options.parameter_is_tupled_arguments = False
    if platform == "tpu":  # Only libtpu knows their names, so none can be checked.
        options.env_option_overrides = []


def refuse_unrounded_exports(module: Module) -> None:
    """Takes a program that calls an exported function, which cannot be lowered anew."""
    if _ROUNDED_PRODUCT.search(opaque.text_of(module)):
        raise NotImplementedError(
            "fake_mesh cannot round products as the accelerator would in a program "
            "that calls an exported function. Export and call it under "
            "jax.default_matmul_precision('highest'), or call the function itself."
        )


def _call_exported(
    platform: str,
    context: LoweringRuleContext,
    *operands: object,
    exported: jax.export.Exported,
) -> object:
    """Swaps the names of two platforms, so the CPU takes the accelerator's part."""
    swapped = {platform: "cpu", "cpu": platform}
    names = tuple(swapped.get(each, each) for each in exported.platforms)
    rule = private.lowering_rules[context.primitive].rule
    return rule(
        context, *operands, exported=dataclasses.replace(exported, platforms=names)
    )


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
