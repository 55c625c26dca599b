"""Stands in for the runtime that a compile-only client lacks.

JAX traces, lowers, compiles and checks arguments as it does on hardware. Only the
places where it would hand work to the runtime are replaced:

- `compilers` loads a vendor's compiler and returns its compile-only client.
- `calls` makes a call of an executable return arrays without running it.
- `transfers` does the same for `device_put` and the `make_array_from_*` functions.
- `hosts` makes this process look like host 0 of the pod.

`array` is the type of those arrays, and `values` computes small ones on the CPU. What
the arrays and calls cost is for the `DryRun` in `runs` to judge. Nothing here runs a
host callback or estimates time.
"""
