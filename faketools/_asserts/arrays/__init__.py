"""Assertions on shapes, types, trees, values and gradients."""
