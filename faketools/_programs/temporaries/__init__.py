"""Finds the temporaries that a program holds at its peak, and where they come from.

- `lifetimes` follows each buffer through the compiler's schedule.
- `assignment` reads where XLA has placed each one.
- `estimate` predicts an accelerator's buffers from a program compiled for a CPU.
- `origins` finds the operation that a buffer is named for.
- `peak` puts these together.
"""
