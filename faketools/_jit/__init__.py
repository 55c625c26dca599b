"""`fake_jit`, and repairs to what JAX does differently when jit is off."""
