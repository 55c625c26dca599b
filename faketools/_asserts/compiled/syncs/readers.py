"""Tells from the stack who is reading an array, and through which of JAX's methods.

All reads come down to one property, which has no argument that says why. JAX itself
reads a constant to compile it in, and the operands of a callback; a fake reads to do
what real devices do among themselves. None of those makes the program's host wait.

A flag that each of them sets would do without the stack. But JAX's would need a patch
of each such function, and a fake's read that forgot it would fail a correct program.
`jax.transfer_guard("allow")`, which the fakes do set, is also set by users.
"""

import sys
import traceback

from faketools._util.frames import package_of

_FAKES = tuple(f"faketools.{package}." for package in ("_replicas", "_pod", "_mesh"))
# A constant is read once, and a callback is noted at its launch.
_NOT_COUNTED = ("jax._src.interpreters.mlir", "jax._src.callback")
_ON_THE_WAY = ("faketools._jax.hooks.", __name__.rpartition(".")[0])


def reading_method(*, of_a_stand_in: bool) -> str | None:
    """Returns a name such as `__float__`, or None if this read does not count."""
    method, is_in_jax, reader = "", True, ""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module = str(frame.f_globals.get("__name__"))
        if module in _NOT_COUNTED:
            return None
        if module.startswith(_ON_THE_WAY):
            continue
        if not reader and package_of(frame) not in ("jax", "numpy"):
            reader = module
        is_in_jax &= package_of(frame) in ("jax", "faketools")
        if is_in_jax and not frame.f_code.co_name.startswith(("reraise", "wrapper")):
            method = frame.f_code.co_name
    # A stand-in notes its own reads, and then a fake reads the buffer behind it.
    return None if reader.startswith(_FAKES) and not of_a_stand_in else method
