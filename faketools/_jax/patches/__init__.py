"""Everything that changes JAX. `patch.py` has the one way to do it."""
