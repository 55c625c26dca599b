"""Computes each primitive of a replica at once, on the replica's own values.

The values are tracers only so that collectives reach this trace, and so that they
carry the types that JAX gives them inside a map. The computing is done by the trace
around the map, so `grad`, `jvp` and `vmap` outside see ordinary operations.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from faketools._jax import jaxprs, meshes, tracing
from faketools._jax.extend import core
from faketools._jax.hooks import shard_map
from faketools._jax.tracing import Differentiation
from faketools._jax.types import Aval, Primitive
from faketools._replicas.core import collectives, primitives
from faketools._replicas.core.body_trace import WrappedFun
from faketools._replicas.core.collectives import Params
from faketools._replicas.core.grid import Grid
from faketools._replicas.lockstep import (
    control_flow,
    custom_derivatives,
    exchange,
    gradient_origins,
    placement,
    traced_calls,
)
from faketools._replicas.lockstep.replica import Arrays
from faketools._replicas.lockstep.traced_calls import NeedsTracingError
from faketools._replicas.lockstep.tracer import ReplicaTrace

# Running the jaxpr of one of these would lose the rule for its derivative.
_OWN_DERIVATIVE = frozenset({"custom_linear_solve", "linear_call"})
_STEPPED = frozenset({*control_flow.RULES, *primitives.CALLS})


@dataclasses.dataclass(frozen=True)
class _Facts:
    """What is the same for all calls of a primitive with the same operand types."""

    out_avals: Sequence[Aval]
    ordered_effects: Sequence[object]
    plain_params: Params
    # Whether it holds a jaxpr that needs the map's axes.
    needs_axes: bool


@tracing.cached_per_settings
def _facts(
    primitive: Primitive, items: tuple[tuple[str, object], ...], avals: tuple[Aval, ...]
) -> _Facts:
    """JAX's own rule gives the types, and its own errors for varying axes."""
    params = dict(items)
    out, effects = primitive.abstract_eval(*avals, **params)
    manual = set(jax.sharding.get_abstract_mesh().manual_axes)
    return _Facts(
        out if primitive.multiple_results else [out],
        jaxprs.single_device_effects(effects),
        meshes.without_shardings(params),
        any(
            manual.intersection(collectives.axis_names(equation.params))
            for jaxpr in jaxprs.inner_jaxprs(params)
            for equation in jaxprs.equations(jaxpr)
            if equation.primitive.name not in meshes.CASTS
        ),
    )


class LockstepTrace(ReplicaTrace):
    def process_primitive(
        self, primitive: Primitive, args: Arrays, params: Params, /
    ) -> object:
        avals = tuple(map(jax.typeof, args))
        if primitive.name in _STEPPED:
            results = self._step_into(primitive, args, params)
        elif tracing.is_high_level(primitive, avals, params):
            results = self._expand(primitive, args, params)
        else:
            results = self._compute(primitive, args, avals, params)
        return results if primitive.multiple_results else results[0]

    def _compute(
        self,
        primitive: Primitive,
        args: Arrays,
        avals: tuple[ShapedArray, ...],
        params: Params,
    ) -> Arrays:
        name, grid = primitive.name, self.replica.grid
        facts = _facts(primitive, tuple(params.items()), avals)
        if facts.ordered_effects and grid.size > 1:
            raise primitives.ordered_effects_error(facts.ordered_effects)
        self.note_frame()
        exchanged = False
        if facts.needs_axes:
            return traced_calls.trace_and_run(
                self, name, _call(primitive, params), args
            )
        if name in meshes.CASTS or name == "device_put":
            results = [self.stage_value(arg).val for arg in args]
            if name == "pvary" and tracing.has_derivative(results[0]):
                self.casts.update(params["axes"])
            if name == "sharding_constraint":
                results = [self._constrained(results[0], params["sharding"])]
        elif not grid.own(collectives.axis_names(params)):
            values = map(self.value_of, args)
            result = self.outside.call(primitive.bind, *values, **facts.plain_params)
            results = result if primitive.multiple_results else [result]
        elif name == "axis_index":
            index = grid.position(self.replica.index)[params["axis_name"]]
            results = [self.outside.call(jax.device_put, np.int32(index))]
        else:
            exchanged, operands = True, list(map(self.value_of, args))
            results = list(exchange.collective(self, name, params, avals, operands))
        tracers = list(map(self.tracer, facts.out_avals, results))
        if grid.check_vma and tracers and _is_invariant(tracers[0].aval, grid):
            origin = gradient_origins.of_result(name, params, () if exchanged else args)
            for i, tracer in enumerate(tracers):
                tracer.origin = origin + i
        return tracers

    def _constrained(self, value: jax.Array, sharding: object) -> jax.Array:
        if not isinstance(sharding, NamedSharding):
            return value
        named = placement.axes_by_dimension(sharding.spec, value.ndim)
        if manual := self.replica.grid.own([axis for axes in named for axis in axes]):
            raise ValueError(
                f"with_sharding_constraint: {sharding.spec} contains a manual axes "
                f"{manual} of mesh {self.replica.grid.mesh}. Inside a map, JAX lets a "
                "constraint name only the axes that the map has not made manual."
            )
        if not self.auto_axes.names:
            return value
        target = self.auto_axes.part_of(sharding, value.shape)
        if target is None and jax.P.UNCONSTRAINED in sharding.spec.partitions:
            return value
        return self.outside.call(placement.moved, value, target, target)

    def _step_into(self, primitive: Primitive, args: Arrays, params: Params) -> Arrays:
        """Collectives may hide in a traced function, so it runs step by step too."""
        name, call = primitive.name, _call(primitive, params)
        if name in _OWN_DERIVATIVE and custom_derivatives.rule_is_needed(self, args):
            return self._with_rule(name, call, args)
        if name == "custom_vmap_call" and any(
            tracing.is_batched(self.value_of(arg)) for arg in args
        ):
            return traced_calls.trace_and_run(self, name, call, args)
        with core.set_current_trace(self):
            if name not in control_flow.RULES:
                jaxpr, operands = primitives.called_jaxpr(name, params, list(args))
                return jaxprs.evaluate(jaxpr, *operands)
            try:
                return control_flow.RULES[name](list(args), params)
            except NeedsTracingError:
                return traced_calls.trace_and_run(self, name, call, args)

    def _expand(self, primitive: Primitive, args: Arrays, params: Params) -> Arrays:
        """Runs a high-level (hijax) primitive, which is defined by simpler ones."""
        if custom_derivatives.rule_is_needed(self, args):
            out, _ = primitive.abstract_eval(*map(jax.typeof, args), **params)
            avals = [*map(jax.typeof, args), *jax.tree.leaves(out)]
            if not all(isinstance(aval, ShapedArray) for aval in avals):
                raise NeedsTracingError("a hijax type, with grad around the map")
            return self._with_rule(primitive.name, _call(primitive, params), args)
        with core.set_current_trace(self):
            result = primitive.to_lojax(*args, **params)
        return list(result) if primitive.multiple_results else [result]

    def _with_rule(
        self, name: str, call: Callable[..., Arrays], args: Arrays
    ) -> Arrays:
        if mode := tracing.differentiation(self.parent_trace):
            return custom_derivatives.with_rule(self, name, call, args, mode)
        return traced_calls.trace_and_run(self, name, call, args)

    def process_custom_call(
        self,
        primitive: Primitive,
        functions: Sequence[WrappedFun],
        args: Arrays,
        params: Params,
    ) -> Arrays:
        if not custom_derivatives.rule_is_needed(self, args):
            return list(self.process_call(primitive, functions[0], args, params))
        reverse = primitive.name == "custom_vjp_call"
        return custom_derivatives.with_rule(
            self,
            primitive.name,
            _call(primitive, {**params, "subfuns": functions}),
            args,
            Differentiation.REVERSE if reverse else Differentiation.FORWARD,
            functions,
        )

    def process_shard_map(
        self, primitive: Primitive, function: object, args: Arrays, **params: object
    ) -> object:
        """Runs an inner map that a `grad` or `vmap` in this replica has transformed."""
        with core.set_current_trace(self):
            return shard_map.traced_first(args, {**params, "subfuns": (function,)})


def _call(primitive: Primitive, params: Params) -> Callable[..., Arrays]:
    bind = functools.partial(primitive.bind, **params)
    return bind if primitive.multiple_results else lambda *args: [bind(*args)]


def _is_invariant(aval: Aval, grid: Grid) -> bool:
    """Whether JAX takes the value to be the same along some axis."""
    return isinstance(aval, ShapedArray) and len(aval.mat.varying) < len(grid.sizes)
