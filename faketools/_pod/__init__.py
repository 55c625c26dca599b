"""Stands in for the runtime that a compile-only client lacks.

JAX traces, lowers, compiles and checks arguments as it does on hardware. Only the
places where it would hand work to the runtime are replaced:

- `compilers` gives the devices, and a vendor's compiler or the CPU's behind them.
- `calls` makes a call of an executable return arrays without running it.
- `transfers` does the same for `device_put` and the `make_array_from_*` functions.
- `hosts` makes this process look like host 0 of the pod.

`array` is the type of those arrays, and `known` computes small ones on the CPU. What
the arrays and calls cost is for `account` to judge: a device holds the arrays that are
alive, plus what the running program needs by the compiler's plan. Fragmentation and the
runtime's own buffers are not modelled, and no host callback is run.
"""
