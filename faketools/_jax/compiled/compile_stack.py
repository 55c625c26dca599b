"""Reads, from JAX's own stack frames, what a compilation that has just ended was for.

This only words the failure of `assert_max_compiles`; its count does not depend on it.

JAX's event gives a name and no more. The hooks for lowering and compiling get a jaxpr
and a module, but not the function, its static arguments or the transformation around
it. Only jit's `cache_miss` has those, and as a closure of each jitted function it
cannot be wrapped afterwards.
"""

import sys
from types import FrameType
from typing import NamedTuple

from faketools._jax.compiled.jit_caches import Trace
from faketools._jax.names import private
from faketools._jax.tracing import JAX_FOLDER
from faketools._util.frames import PACKAGE_FOLDER

_TRANSFORMATIONS = {
    "_pjit_batcher": "vmap",
    "_pjit_jvp": "jvp",
    "_pjit_linearize": "grad (forward)",
    "_pjit_partial_eval": "grad (forward)",
    "_pjit_transpose_fancy": "grad (backward)",
}


class Cause(NamedTuple):
    lowering: object
    transformation: str
    trace: Trace | None
    """None for what is compiled ahead of time, and for a backward pass."""


def cause_of(name: str) -> Cause:
    """Takes the name of the function. Call it from a listener of JAX's event."""
    lowering, call, transformation = None, None, ""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith((JAX_FOLDER, PACKAGE_FOLDER)):
        function = frame.f_code.co_name
        if function == "compile" and lowering is None:
            lowering = frame.f_locals.get("self")
        elif function == "cache_miss" and call is None:
            call = frame.f_locals
        transformation = transformation or _TRANSFORMATIONS.get(function, "")
        frame = frame.f_back
    if not call or name != private.fun_name(call["fun"]):
        return Cause(lowering, transformation, None)
    info, kwargs = call["jit_info"], call["kwargs"]
    signature, _ = private.parse_arguments(
        call["args"],
        tuple(kwargs.values()),
        tuple(kwargs),
        info.static_argnums,
        info.static_argnames,
        private.tracing_registry,
    )
    trace = Trace(call["fun"], private.trace_context(), info.static_argnums, signature)
    return Cause(lowering, transformation, trace)
