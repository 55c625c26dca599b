"""Names for JAX's types in annotations. At run time they import nothing private."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax._src.core import (
        AbstractValue as Aval,
        Jaxpr,
        JaxprEqn as Equation,
        Primitive,
        Trace,
    )
    from jax._src.interpreters.mlir import LoweringRuleContext, ModuleContext
    from jax._src.source_info_util import SourceInfo
else:
    Aval = Equation = Jaxpr = ModuleContext = object
    LoweringRuleContext = Primitive = SourceInfo = Trace = object

__all__ = [
    "Aval",
    "Equation",
    "Jaxpr",
    "LoweringRuleContext",
    "ModuleContext",
    "Primitive",
    "SourceInfo",
    "Trace",
]
