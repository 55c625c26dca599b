"""Computes an accelerator's kernels on the CPU, in JAX's own interpreters."""

from faketools._jax.hooks.lowering import Rules


def lowering_rules(platform: str) -> Rules:
    """Returns the CPU's rules for the kernels of `platform`."""
    return ()
