"""Assertions on tracing, compilation and compiled programs."""
