"""The engine that runs all replicas at once."""
