"""`lockstep`. Its engine is in `_replicas/lockstep`."""
