"""Computes an accelerator's kernels on the CPU, in JAX's own interpreters."""

import sys

from faketools._jax.hooks.lowering import Rules
from faketools._jax.lookup import Name
from faketools._jax.names import private
from faketools._jax.types import LoweringRuleContext

_PALLAS_CALL_P = Name("pallas.pallas_call:pallas_call_p", "To interpret kernels")


def lowering_rules(platform: str) -> Rules:
    """Returns the CPU's rules for the kernels of `platform`."""
    if "jax.experimental.pallas" not in sys.modules:  # It is slow to import.
        return ()
    return ((_PALLAS_CALL_P.value, _interpreted),)


def _interpreted(
    context: LoweringRuleContext, *operands: object, interpret: object, **params: object
) -> object:
    rule = private.lowering_rules[_PALLAS_CALL_P.value].rule
    return rule(context, *operands, interpret=interpret or True, **params)
