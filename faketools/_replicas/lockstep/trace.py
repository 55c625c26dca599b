"""The lock-step engine: each replica runs the Python body on its own concrete values.

A replica's values are tracers only so that collectives reach this trace, and so that
they carry the types that JAX gives them inside a map. Each primitive is computed at
once, on one device, by the trace around the map; so `grad`, `jvp` and `vmap` outside
see ordinary operations. At a collective the replica waits for its group.
"""

import dataclasses
import gc
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from faketools._jax import jaxprs, meshes, tracing
from faketools._jax.extend import core
from faketools._replicas.core import collectives, primitives
from faketools._replicas.core.body_trace import BodyTrace
from faketools._replicas.core.grid import Grid
from faketools._replicas.core.primitives import branch_for_platform
from faketools._replicas.lockstep import (
    custom_derivatives,
    exchange,
    gradient_origins,
    placement,
)
from faketools._replicas.lockstep.scheduler import Replica


def _on_value(convert: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "LockstepTracer", *args: Any, **kwargs: Any) -> Any:
        self._trace.note_frame()
        return self._trace.outside.call(convert, self.val, *args, **kwargs)

    return method


def _shown(convert: Callable[..., str]) -> Callable[..., Any]:
    return _on_value(lambda x, *args: convert(tracing.without_derivatives(x), *args))


class LockstepTracer(jax.core.Tracer):  # type: ignore[type-arg]
    """One replica's value. Assertions read `val` and `batch_dim`."""

    __slots__ = ("origin", "val")
    holds_replicas = True
    batch_dim = None

    def __init__(
        self, trace: "LockstepTrace", aval: Any, val: Any, origin: int
    ) -> None:
        super().__init__(trace, aval)
        self.val, self.origin = val, origin

    def to_concrete_value(self) -> Any:
        self._trace.note_frame()
        if tracing.value_is_asked_for_a_shortcut():
            return None
        if isinstance(self.val, jax.core.Tracer):
            return self.val.to_concrete_value()
        return self.val

    def full_lower(self) -> Any:
        return self.val if self._trace.has_failed else self

    def block_until_ready(self) -> "LockstepTracer":
        jax.block_until_ready(self.val)
        return self

    __array__ = _on_value(lambda x, *args, **kwargs: x.__array__(*args, **kwargs))
    __complex__ = _on_value(complex)
    __float__ = _on_value(float)
    __reduce__ = _on_value(lambda x: x.__reduce__())
    tobytes = _on_value(lambda x, order="C": x.tobytes(order))
    tolist = _on_value(lambda x: x.tolist())
    __format__ = _shown(format)
    __repr__ = _shown(repr)
    __str__ = _shown(str)
    # How the tracers of a `grad` or `jvp` inside the map show this one.
    _short_repr = _shown(str)


@dataclasses.dataclass(frozen=True)
class _Typing:
    out_avals: Sequence[Any]
    single_device_effects: Sequence[Any]


@tracing.cached_per_settings
def _typing(
    primitive: Any, params: tuple[tuple[str, Any], ...], avals: tuple[Any, ...]
) -> _Typing:
    """JAX's own rule gives the types, and its own errors for varying axes."""
    out, effects = primitive.abstract_eval(*avals, **dict(params))
    out_avals = out if primitive.multiple_results else [out]
    return _Typing(out_avals, jaxprs.single_device_effects(effects))


class LockstepTrace(BodyTrace):
    def __init__(self, outside: meshes.Outside, replica: Replica) -> None:
        super().__init__(outside)
        self.replica = replica
        self.has_failed = False

    def release_values(self) -> None:
        """Makes the tracers act as plain arrays, for a debugger after the failure."""
        self.has_failed = True
        # Keeping a list of them instead would slow every operation.
        for each in gc.get_referrers(self):
            if type(each) is LockstepTracer:
                each.val = tracing.without_derivatives(each.val)
                each.aval = jax.typeof(each.val)

    def note_frame(self) -> None:
        if self.replica.user_frame is None and self.is_valid():
            self.replica.note_user_frame()

    def tracer(self, aval: Any, value: Any, origin: int = 0) -> LockstepTracer:
        return LockstepTracer(self, aval, value, origin)

    def value_of(self, x: Any) -> Any:
        if type(x) is LockstepTracer:
            return x.val
        return (
            self.outside.call(placement.on_one_device, x)
            if isinstance(x, jax.Array)
            else x
        )

    def stage_value(self, val: Any) -> LockstepTracer:
        if type(val) is LockstepTracer:
            return val
        aval, value = jax.typeof(val), self.value_of(val)
        if not isinstance(value, jax.Array):
            value = self.outside.call(jnp.asarray, value)
        grid = self.replica.grid
        origin = gradient_origins.of_value(val) if grid.check_vma else 0
        return self.tracer(meshes.retyped(aval, aval.shape, grid.mesh), value, origin)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        name, grid = primitive.name, self.replica.grid
        if name in _CONTROL_FLOW or name in primitives.CALLS:
            if custom_derivatives.outside_needs_rule(self, name, args):
                return custom_derivatives.with_own_rule(self, primitive, args, params)
            with core.set_current_trace(self):
                return self._run_inner_jaxprs(name, list(args), params)
        avals = tuple(map(jax.typeof, args))
        typing = _typing(primitive, tuple(params.items()), avals)
        if typing.single_device_effects and grid.size > 1:
            raise primitives.ordered_effects_error(typing.single_device_effects)
        values = [self.value_of(arg) for arg in args]
        self.note_frame()
        met = False
        if name in meshes.CASTS:
            results = [self.stage_value(arg).val for arg in args]
        elif not grid.own(collectives.axis_names(params)):
            plain = meshes.without_shardings(params)
            results = self.outside.call(primitive.bind, *values, **plain)
            results = results if primitive.multiple_results else [results]
        elif name == "axis_index":
            index = grid.position(self.replica.index)[params["axis_name"]]
            results = [self.outside.call(jax.device_put, np.int32(index))]
        else:
            met = True
            results = [
                exchange.collective(self.replica, name, params, avals[0], values[0])
            ]
        tracers = list(map(self.tracer, typing.out_avals, results))
        if grid.check_vma and tracers and _is_invariant(tracers[0].aval, grid):
            origin = gradient_origins.of_result(name, params, () if met else args)
            for i, tracer in enumerate(tracers):
                tracer.origin = origin + i
        return tracers if primitive.multiple_results else tracers[0]

    def _run_inner_jaxprs(self, name: str, args: list[Any], params: Any) -> list[Any]:
        """Collectives may hide in a traced function, so it runs step by step too."""
        if name in _CONTROL_FLOW:
            return _CONTROL_FLOW[name](args, params)
        jaxpr, operands = primitives.called_jaxpr(name, params, args)
        return jaxprs.evaluate(jaxpr, *operands)

    def process_custom_call(
        self, primitive: Any, functions: tuple[Any, ...], args: Any, params: Any
    ) -> Any:
        return custom_derivatives.in_lockstep(self, primitive, functions, args, params)


def _is_invariant(aval: Any, grid: Grid) -> bool:
    """Whether JAX takes the value to be the same along some axis."""
    is_array = isinstance(aval, jax.core.ShapedArray)
    return is_array and len(aval.mat.varying) < len(grid.sizes)


def _known(value: Any, role: str) -> int:
    if isinstance(value, jax.core.Tracer) and value.to_concrete_value() is None:
        raise NotImplementedError(
            f"lockstep cannot run a {role} that varies along a vmap outside the map. "
            "Move that vmap inside, or use fake_pmap or fake_devices."
        )
    return int(value)


def _cond(args: list[Any], params: Any) -> list[Any]:
    index, *operands = args
    branch = branch_for_platform(params, jax.default_backend())
    if branch is None:
        branch = params["branches"][_known(index, "cond")]
    return jaxprs.evaluate(branch, *operands)


def _while(args: list[Any], params: Any) -> list[Any]:
    test_constants, body_constants, state = jaxprs.split_while_operands(params, args)
    while True:
        (goes_on,) = jaxprs.evaluate(params["cond_jaxpr"], *test_constants, *state)
        if not _known(jnp.any(goes_on), "while_loop"):
            return state
        after = jaxprs.evaluate(params["body_jaxpr"], *body_constants, *state)
        if np.ndim(goes_on):  # Under an inner vmap, each lane stops in its own time.
            after = [
                jax.lax.select(
                    jax.lax.broadcast_in_dim(goes_on, new.shape, range(goes_on.ndim)),
                    new,
                    old,
                )
                for new, old in zip(after, state, strict=True)
            ]
        state = after


def _scan(args: list[Any], params: Any) -> list[Any]:
    constants, carry, scanned = jaxprs.split_scan_operands(params, args)
    jaxpr, count = params["jaxpr"], len(carry)
    if params["length"] == 0:
        empty = [jnp.zeros((0, *y.shape), y.dtype) for y in jaxpr.out_avals[count:]]
        return [*carry, *empty]

    def turn(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = jaxprs.evaluate(jaxpr, *constants, *carry, *rows)
        return results[:count], results[count:]

    with jax.disable_jit():  # A Python loop.
        carry, outputs = jax.lax.scan(
            turn, carry, scanned, params["length"], params["reverse"]
        )
    return [*carry, *outputs]


_CONTROL_FLOW = {"cond": _cond, "while": _while, "scan": _scan}
