"""Computes an accelerator's kernels on the CPU, in JAX's own interpreters.

The program has already been lowered for the accelerator, so a kernel that gets here is
one that JAX accepts. Pallas has two kinds of interpreter. The plain one turns a kernel
into a loop of ordinary operations, which is fast (`plain.py`). The simulators model
memories, copies and semaphores, and need all devices to run at once, so they run beside
the folded program, on real CPU devices (`simulated.py`, `waits.py`).
"""
