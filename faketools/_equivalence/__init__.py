"""Compares two runs of a computation: on two meshes, or by two functions."""
