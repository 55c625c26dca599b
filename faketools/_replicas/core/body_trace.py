"""What the two engines that run a Python body have in common."""

from collections.abc import Sequence
from typing import Protocol

import jax

from faketools._jax import meshes
from faketools._jax.extend import core
from faketools._jax.types import Primitive
from faketools._replicas.core.collectives import Params

Operands = Sequence[jax.Array]


class WrappedFun(Protocol):
    """A function of flat arrays, as JAX hands it to a trace."""

    def call_wrapped(self, *args: jax.Array) -> Operands: ...


class BodyTrace(jax.core.Trace):
    """Receives the primitives of a map's body, and computes them outside the map."""

    def __init__(self, outside: meshes.Outside) -> None:
        super().__init__()
        self.requires_low = False
        self.outside, self.parent_trace = outside, outside.trace

    def process_custom_call(
        self,
        primitive: Primitive,
        functions: tuple[WrappedFun, ...],
        args: Operands,
        params: Params,
    ) -> object:
        """`functions` holds a function with custom derivatives, and then its rules."""
        raise NotImplementedError

    def process_call(
        self, primitive: Primitive, fun: WrappedFun, args: Operands, params: object, /
    ) -> Operands:
        with core.set_current_trace(self):
            return fun.call_wrapped(*args)

    def process_custom_jvp_call(
        self,
        primitive: Primitive,
        fun: WrappedFun,
        jvp: WrappedFun,
        args: Operands,
        /,
        **params: object,
    ) -> object:
        return self.process_custom_call(primitive, (fun, jvp), args, params)

    def process_custom_vjp_call(
        self,
        primitive: Primitive,
        fun: WrappedFun,
        fwd: WrappedFun,
        bwd: WrappedFun,
        args: Operands,
        /,
        **params: object,
    ) -> object:
        return self.process_custom_call(primitive, (fun, fwd, bwd), args, params)
