"""Runs a function with its 16-bit floats widened to float32.

A float32 result of mixed precision has the rounding errors of bfloat16. A tolerance
for those would hide a small bug, but a run without that rounding still shows it.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from faketools._equivalence.results import precision_of
from faketools._jax import jaxprs
from faketools._jax.extend import core
from faketools._jax.hooks.jit_calls import JitCall, Proceed, on_jit_call
from faketools._jax.types import Equation, Jaxpr

_HALVES = {np.dtype(jnp.bfloat16), np.dtype(np.float16)}
_FLOAT32 = np.dtype(np.float32)
# What these do depends on the very type of their operands, as does any side effect.
_TYPED = {"bitcast_convert_type", "ffi_call", "pallas_call", "pure_callback"}

_Arrays = tuple[jax.Array, ...]

COARSEST = max(map(precision_of, _HALVES))


class Widened:
    """A `Watch`. The function still gets arrays of the types that it expects."""

    def __init__(self) -> None:
        # The spacing of the coarsest floats that it has widened, or 0 for none.
        self.precision = 0.0
        self._program = functools.cache(self._widened_program)
        # What each 16-bit result was before rounding, for the programs that take it.
        self._unrounded: dict[int, jax.Array] = {}

    def __call__(self, function: Callable[[], object]) -> object:
        with on_jit_call(self._jit_call, every_call=True):
            return function()

    def _jit_call(self, proceed: Proceed, call: JitCall) -> Sequence[jax.Array]:
        if call.name == "_in_float32":
            return proceed(call.args)
        shardings = (
            tuple(s if isinstance(s, jax.sharding.Sharding) else None for s in each)
            for each in (call.in_shardings, call.out_shardings)
        )
        if not (program := self._program(call.jaxpr, *shardings)):
            return proceed(call.args)
        results, wide = program(*(self._unrounded.get(id(x), x) for x in call.args))
        for x, unrounded in zip(results, wide, strict=True):
            if _half(x):
                self._unrounded[id(x)] = unrounded
                weakref.finalize(x, self._unrounded.pop, id(x), None)
        return list(results)

    def _widened_program(
        self, jaxpr: Jaxpr, in_shardings: object, out_shardings: object
    ) -> Callable[..., tuple[_Arrays, _Arrays]] | None:
        ready = jaxprs.ready_to_run(jaxprs.with_constants_first(jaxpr))
        halves = {e: each for e in jaxprs.equations(ready) if (each := _halves_of(e))}
        dtypes = {t for t in map(_half, jaxpr.in_avals) if t}.union(*halves.values())
        if not dtypes or any(
            e.primitive.name in _TYPED or jaxprs.has_side_effects(e.effects)
            for e in halves
        ):
            return None
        self.precision = max(self.precision, *map(precision_of, dtypes))

        def _in_float32(*args: jax.Array) -> tuple[_Arrays, _Arrays]:
            given = map(_wide_value, (*jaxpr.consts, *args))
            wide = tuple(jaxprs.evaluate(_wide_jaxpr(ready), *given))
            results = (
                lax.convert_element_type(x, dtype) if (dtype := _half(aval)) else x
                for x, aval in zip(wide, jaxpr.out_avals, strict=True)
            )
            return tuple(results), wide

        return jax.jit(
            _in_float32, in_shardings=in_shardings, out_shardings=(out_shardings,) * 2
        )


def _half(x: object) -> np.dtype | None:
    return dtype if (dtype := getattr(x, "dtype", None)) in _HALVES else None


def _halves_of(equation: Equation) -> set[np.dtype]:
    return {t for v in (*equation.invars, *equation.outvars) if (t := _half(v.aval))}


def _wide_value(x: Any) -> Any:
    return x.astype(_FLOAT32) if _half(x) else x


def _wide_jaxpr(jaxpr: Any) -> Any:
    variables: dict[object, object] = {}

    def atom(v: Any) -> object:
        if not _half(v.aval):
            return v
        aval = v.aval.update(dtype=_FLOAT32)
        if isinstance(v, core.Literal):
            return core.Literal(np.asarray(v.val, _FLOAT32), aval)
        return variables.setdefault(v, type(v)(aval))

    def with_atoms(owner: Any, *fields: str, **more: object) -> object:
        atoms = {name: list(map(atom, getattr(owner, name))) for name in fields}
        return owner.replace(**atoms, **more)

    equations = [
        with_atoms(e, "invars", "outvars", params=_wide_params(e)) for e in jaxpr.eqns
    ]
    body = getattr(jaxpr, "jaxpr", jaxpr)
    wide = with_atoms(body, "constvars", "invars", "outvars", eqns=equations)
    if hasattr(jaxpr, "consts"):  # In older JAX only a closed jaxpr has them.
        return jaxpr.replace(jaxpr=wide, consts=list(map(_wide_value, jaxpr.consts)))
    return wide


def _wide_params(equation: Equation) -> dict[str, object]:
    if equation.primitive is lax.reduce_precision_p and _halves_of(equation):
        return {"exponent_bits": 8, "mantissa_bits": 23}  # `jax.checkpoint` adds these.

    def wide(param: object) -> object:
        if type(param) is tuple:
            return tuple(map(wide, param))
        if jaxprs.inner_jaxprs({"": param}):
            return _wide_jaxpr(param)
        return _FLOAT32 if isinstance(param, np.dtype) and param in _HALVES else param

    return {name: wide(param) for name, param in equation.params.items()}
