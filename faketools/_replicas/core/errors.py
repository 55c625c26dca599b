"""Errors of parallel programs."""

import jax

NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
MISMATCH_ADVICE = (
    "On real devices this would hang or mix up data. Every replica must make the "
    "same collective calls in the same order."
)
