"""Runs programs for a mesh of any size on one CPU device.

The model. A fake mesh has its own CPU client. That client's one real device is device
0, and the others are stand-ins: Python objects that JAX's meshes and shardings accept
and that XLA never sees (`_hardware/devices.py`). An array on stand-ins is one buffer
with the whole value, and the sharding that it would have (`array.py`, `placement.py`,
`assembly.py`).

JAX traces, differentiates, checks and lowers a program as it would for real devices,
so types and errors are its own. Beside that lowering we make a *folded* one, which
computes every shard on one device, and compile that instead (`lowering.py`,
`executables.py`, `calls.py`). The real lowering goes to XLA's partitioner, which
decides shardings and donation and answers for collectives and memory (`partitioning`).
With a pod's name, the real lowering is for that accelerator, and the folded one takes
its branches and interprets its kernels (`accelerator.py`, `kernels`).

Where devices hold different things for the same elements (copies that differ, or the
parts of an unreduced value), an array is *spread*: beside its buffer it has the whole
value once for each coordinate on those mesh axes.

Non-goals: running the partitioned program, and so its speed; and more than one process.
"""
