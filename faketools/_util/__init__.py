"""Helpers that know of no fake and no assertion, and use only public JAX."""
