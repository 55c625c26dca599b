"""What the two engines that run a Python body have in common."""

from typing import Any

import jax

from faketools._jax import meshes
from faketools._jax.extend import core


class BodyTrace(jax.core.Trace):
    """Receives the primitives of a map's body, and computes them outside the map."""

    def __init__(self, outside: meshes.Outside) -> None:
        super().__init__()
        self.requires_low = False
        self.outside, self.parent_trace = outside, outside.trace

    def process_custom_call(
        self, primitive: Any, functions: tuple[Any, ...], args: Any, params: Any
    ) -> Any:
        """`functions` holds a function with custom derivatives, and then its rules."""
        raise NotImplementedError

    def process_call(self, primitive: Any, fun: Any, args: Any, params: Any, /) -> Any:
        with core.set_current_trace(self):
            return fun.call_wrapped(*args)

    def process_custom_jvp_call(
        self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        return self.process_custom_call(primitive, (fun, jvp), args, params)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any
    ) -> Any:
        return self.process_custom_call(primitive, (fun, fwd, bwd), args, params)
