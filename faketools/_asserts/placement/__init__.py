"""Assertions on where arrays are: devices, shardings and replicas."""
