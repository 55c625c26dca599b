"""Reads what JAX keeps private about jitted functions and compiled programs."""
