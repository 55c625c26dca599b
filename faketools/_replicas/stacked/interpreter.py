"""Runs the jaxpr of one replica for all replicas at once.

Ordinary primitives go through one `jax.vmap` for each axis that their operands vary
over. Those that vmap would change, such as callbacks, run in a loop. Where replicas
take different branches, a mask says which are active: the others compute junk, which
is discarded and has no effects.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from faketools._jax import jaxprs, meshes
from faketools._jax.extend import core
from faketools._jax.types import Equation, Jaxpr
from faketools._replicas.core import collectives, primitives
from faketools._replicas.core.value import zeros
from faketools._replicas.stacked import blocks, control_flow
from faketools._replicas.stacked.exchange import Exchange
from faketools._replicas.stacked.messages import Messages
from faketools._replicas.stacked.replicas import Replicas
from faketools._replicas.stacked.rewrites import rewritten
from faketools._replicas.stacked.shared_calls import SharedCalls
from faketools._replicas.stacked.sums import Products
from faketools._replicas.stacked.values import (
    Axis,
    Function,
    Stacked,
    axes_of,
    mapped,
    mapped_rows,
    whole_axes,
)
from faketools._util.prng_keys import is_key

# vmap would change what these compute or how often they run. A ragged product with
# several batch dimensions can be traced, but JAX fails to lower it.
_NOT_VMAPPED = frozenset({"ffi_call", "ragged_dot_general", "rng_bit_generator"})
# These iterate until they converge, which on junk they may never do.
_ITERATIVE = frozenset(
    {
        "eig",
        "eigh",
        "igamma",
        "igamma_grad_a",
        "igammac",
        "random_gamma",
        "random_gamma_grad",
        "regularized_incomplete_beta",
        "schur",
        "svd",
        "zeta",
    }
)
# These hold a jaxpr only to combine two scalars.
_COMBINERS = ("reduce", "scatter", "select_and_scatter")
# Given blocks of their operands, these return the parts of an unreduced result.
_PARTIAL_SUMS = frozenset({"dot_general", "reduce_sum"})


@dataclasses.dataclass(frozen=True)
class Interpreter(Replicas):
    """Traces, for one device, what the replicas of `grid` would compute."""

    joined: blocks.Joined = dataclasses.field(default_factory=dict)
    calls: SharedCalls = dataclasses.field(default_factory=SharedCalls)

    def run(self, jaxpr: Jaxpr, args: Sequence[Stacked]) -> list[Stacked]:
        messages = Messages(self)
        results = self._inline(jaxpr, args, messages, Products())
        messages.check_all_received()
        return results

    def _inline(
        self,
        jaxpr: Jaxpr,
        args: Sequence[Stacked],
        messages: Messages,
        products: Products,
    ) -> list[Stacked]:
        known = dict(zip(jaxpr.invars, args, strict=True))
        known.update(zip(jaxpr.constvars, map(_constant, jaxpr.consts), strict=True))

        def read(atom: jaxprs.Atom) -> Stacked:
            if isinstance(atom, core.Literal):
                return _constant(atom.val)
            return known[atom]

        for index, equation in enumerate(map(rewritten, jaxpr.eqns)):
            name, operands = equation.primitive.name, list(map(read, equation.invars))
            with jaxprs.context_of(equation), meshes.no_mesh():
                if name in primitives.CALLS:
                    results = self._call(equation, operands, messages, products)
                elif name == "psend":
                    results = [messages.send(equation, *operands)]
                elif name == "precv":
                    results = [messages.receive(jaxpr, index, known)]
                else:
                    results = self._apply(equation, operands, products)
                    products.note(equation, operands, results)
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _call(
        self,
        equation: Equation,
        args: list[Stacked],
        messages: Messages,
        products: Products,
    ) -> list[Stacked]:
        name = equation.primitive.name
        with self.grid.inside():
            jaxpr, args = primitives.expanded_call(name, equation.params, args)

        def inline(operands: Sequence[Stacked], known: Products) -> list[Stacked]:
            return self._inline(jaxpr, operands, messages, known)

        if name != "jit" or self.active is not None:
            return inline(args, products)
        return self.calls.call(jaxpr, self.grid, inline, args, products)

    def _apply(
        self, equation: Equation, args: list[Stacked], products: Products
    ) -> list[Stacked]:
        name, params = equation.primitive.name, equation.params
        if name in control_flow.RULES:
            return control_flow.RULES[name](self, equation, args)
        if name == "shard_map":
            boundary = blocks.Boundary(equation)
            inner = dataclasses.replace(self, grid=boundary.grid)
            results = inner.run(boundary.body, boundary.enter(args, self.joined))
            return boundary.leave(results, self.joined)
        if name == "optimization_barrier":
            arrays = _binder(equation)(*(arg.array for arg in args))
            return [Stacked(x, arg.axes) for x, arg in zip(arrays, args, strict=True)]
        if name in meshes.CASTS or name in primitives.UNCHANGED:
            return [self._moved(equation, i, arg) for i, arg in enumerate(args)]
        if self.grid.own(collectives.axis_names(params)):
            return [self._collective(equation, args, products)]
        atoms = *equation.invars, *equation.outvars
        if any(blocks.unreduced_axes(atom.aval) for atom in atoms):
            return self._with_parts(equation, args)
        pairs = zip(self._local(equation, args), equation.outvars, strict=True)
        return [self._placed(x, meshes.sharding_in_type(v.aval)) for x, v in pairs]

    def _placed(self, value: Stacked, sharding: object) -> Stacked:
        has_copies = any(axis.whole not in self.axes for axis in value.axes)
        if has_copies and isinstance(sharding, jax.NamedSharding):
            return blocks.own_blocks(value, sharding)
        return value

    def _moved(self, equation: Equation, index: int, value: Stacked) -> Stacked:
        """Gives an operand the type and placement of the result that it becomes."""
        old, new = equation.invars[index].aval, equation.outvars[index].aval
        before, after = blocks.unreduced_axes(old), blocks.unreduced_axes(new)
        value = blocks.summed(value, [axis for axis in before if axis not in after])
        if made := [axis for axis in after if axis not in before]:
            value = blocks.as_parts(value, made, blocks.split_in_type(old))
        sharding = equation.params.get("sharding") or meshes.sharding_in_type(new)
        return self._placed(value, sharding)

    def _with_parts(self, equation: Equation, args: list[Stacked]) -> list[Stacked]:
        """Runs an equation that takes or gives values unreduced on Explicit axes."""
        kept = {a for v in equation.outvars for a in blocks.unreduced_axes(v.aval)}
        given = [blocks.unreduced_axes(atom.aval) for atom in equation.invars]
        made = list(kept.difference(*given))
        args = [
            blocks.summed(arg, [axis for axis in axes if axis not in kept])
            for arg, axes in zip(args, given, strict=True)
        ]
        if equation.primitive.name not in _PARTIAL_SUMS:
            return [blocks.as_parts(x, made) for x in self._local(equation, args)]
        splits = [blocks.split_in_type(atom.aval) for atom in equation.invars]
        pairs = zip(args, splits, strict=True)
        return self._local(
            equation,
            [blocks.cut(arg, blocks.only(split, made)) for arg, split in pairs],
        )

    def _collective(
        self, equation: Equation, args: list[Stacked], products: Products
    ) -> Stacked:
        name, params = equation.primitive.name, equation.params
        if name == "axis_index":
            axes = axes_of(self.grid.mesh, [params["axis_name"]])
            return blocks.coordinate(*axes) if axes else Stacked(jnp.int32(0))
        try:
            rule = collectives.find(name, [v.aval for v in equation.invars], params)
            return Exchange(self, equation).run(rule, args, products)
        except Exception as error:
            # This runs at lowering, when the traceback no longer shows the line.
            error.add_note(f"{name} is at {jaxprs.source_line(equation.source_info)}")
            raise

    def _local(self, equation: Equation, args: list[Stacked]) -> list[Stacked]:
        """Runs an equation that involves no other replica."""
        name, inner = equation.primitive.name, jaxprs.inner_jaxprs(equation.params)
        self._check_is_local(name, inner)
        if primitives.is_impure(equation):
            self._check_needs_no_placement(equation)
            return self._one_by_one(equation, args, self.axes)
        axes = whole_axes(args)
        if axes and not self._can_vmap(equation, inner):
            return self._one_by_one(equation, args, axes)
        try:
            return mapped(_binder(equation), args)
        except NotImplementedError:  # No batching rule, or none for these operands.
            return self._one_by_one(equation, args, axes)

    def _can_vmap(self, equation: Equation, inner: Sequence[Jaxpr]) -> bool:
        name = equation.primitive.name
        return not (
            name in _NOT_VMAPPED
            or (inner and not name.startswith(_COMBINERS))
            or (name in _ITERATIVE and self.active is not None)
            or _uses_unusual_key(equation)
            # Real devices do not depend on a library's batching rule being right.
            or equation.primitive not in jaxprs.primitives_of_jax()
        )

    def _one_by_one(
        self, equation: Equation, args: list[Stacked], axes: Sequence[Axis]
    ) -> list[Stacked]:
        """Runs an equation in a loop over `axes`, where some replica is active."""
        if not axes:
            return list(map(Stacked, _binder(equation)(*(x.first() for x in args))))

        def skip(*_: jax.Array) -> list[jax.Array]:
            return [zeros(v.aval) for v in equation.outvars]

        # Operands are indexed in the loop, so none is copied for each replica.
        args = [x.without(set(whole_axes([x])) - set(axes)) for x in args]
        args = [x.widened(whole_axes([x])) for x in args]
        if (active := self.active) is not None:
            others = [axis for axis in whole_axes([active]) if axis not in axes]
            active = mapped_rows(lambda x: x.any()[None], [active], others, ())
            active = active.widened(axes)
        sizes = [axis.size for axis in axes]

        def turn(index: jax.Array, _: None) -> tuple[jax.Array, Sequence[jax.Array]]:
            position = dict(zip(axes, jnp.unravel_index(index, sizes), strict=True))

            def own(value: Stacked) -> jax.Array:
                array = value.array
                for axis in value.axes:
                    array = lax.dynamic_index_in_dim(array, position[axis], 0, False)
                return array

            # A test that is always true keeps XLA from hoisting a pure callback.
            runs = index >= 0 if active is None else own(active)
            return index + 1, lax.cond(runs, _binder(equation), skip, *map(own, args))

        _, results = lax.scan(turn, jnp.int32(0), length=math.prod(sizes))
        return [Stacked.of_rows(result, axes) for result in results]

    def _check_is_local(self, name: str, inner: Sequence[Jaxpr]) -> None:
        for jaxpr in inner:
            for equation in jaxprs.equations(jaxpr):
                if equation.primitive.name in meshes.CASTS:
                    continue
                if self.grid.own(collectives.axis_names(equation.params)):
                    raise NotImplementedError(
                        f"faketools cannot run {equation.primitive.name} inside {name} "
                        f"({jaxprs.source_line(equation.source_info)}) on one device. "
                        "Use fake_devices alone for this function."
                    )

    def _check_needs_no_placement(self, equation: Equation) -> None:
        name, params = equation.primitive.name, equation.params
        if name == "inspect_sharding" or (
            params.get("partitioned") and not self.grid.sizes
        ):
            problem = (
                "there is no sharding to inspect, since one device computes for all. "
                "Use fake_devices alone"
            )
        elif name.endswith("_callback") and params.get("sharding") and self.grid.sizes:
            problem = "JAX refuses `sharding=` for a callback in a map. Leave it out"
        else:
            return
        raise NotImplementedError(
            f"{name} at {jaxprs.source_line(equation.source_info)}: {problem}."
        )


def _constant(value: jax.Array) -> Stacked:
    return Stacked(meshes.constant_without_mesh(value))


def _binder(equation: Equation) -> Function:
    params = meshes.without_shardings(equation.params)
    if equation.primitive.name.endswith("_callback") and "sharding" in params:
        params["sharding"] = None
    return lambda *args: jaxprs.bind(equation.primitive, params, *args)


def _uses_unusual_key(equation: Equation) -> bool:
    """Under vmap the rbg generators draw all replicas' numbers from the first key."""
    return equation.primitive.name.startswith("random_") and any(
        is_key(aval := meshes.of_array(v.aval)) and str(aval.dtype) != "key<fry>"
        for v in (*equation.invars, *equation.outvars)
    )
