"""Runs the jaxpr of one replica for all replicas at once.

A value is either stacked, as `[replicas, ...]`, or shared by all replicas. Ordinary
primitives go through `jax.vmap`. Those that vmap would change, such as callbacks, run
once per replica in a loop. Where replicas take different branches, a mask says which
are active: the others compute junk, which is discarded and has no effects.

Nothing is differentiated or checkified through this code. `program.py` transforms
the replica's jaxpr first, as JAX does for real devices.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from faketools._errors import CollectiveMismatchError
from faketools._jax import jaxprs, meshes
from faketools._jax.extend import core
from faketools._replicas.core import collectives
from faketools._replicas.core.errors import MISMATCH_ADVICE
from faketools._replicas.core.grid import Grid, Groups
from faketools._replicas.core.primitives import CALLS, called_jaxpr, is_impure
from faketools._replicas.core.value import Value, zeros
from faketools._replicas.stacked import control_flow
from faketools._util.prng_keys import is_key

# vmap would change what these compute or how often they run.
_NOT_VMAPPED = frozenset({"ffi_call", "rng_bit_generator"})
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


@dataclasses.dataclass(frozen=True)
class Interpreter:
    grid: Grid
    platform: str
    # bool[size], or None where all replicas are known to be running.
    active: Any = None

    @property
    def size(self) -> int:
        return self.grid.size

    def only(self, active: Any) -> "Interpreter":
        return dataclasses.replace(self, active=active)

    def run(self, jaxpr: jaxprs.Jaxpr, args: Sequence[Value]) -> list[Value]:
        known = dict(zip(jaxpr.invars, args, strict=True))
        known.update(zip(jaxpr.constvars, map(_constant, jaxpr.consts), strict=True))

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, core.Literal)
            return _constant(atom.val) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            with jaxprs.context_of(equation), meshes.no_mesh():
                results = self._apply(equation, [read(v) for v in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: Any, args: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in meshes.CASTS:
            return args
        if name == "optimization_barrier":
            arrays = _binder(equation)(*(arg.array for arg in args))
            return [Value(x, arg.stacked) for x, arg in zip(arrays, args, strict=True)]
        if name in CALLS:
            return self.run(*called_jaxpr(name, params, args))
        if name in control_flow.RULES:
            return control_flow.RULES[name](self, params, args)
        if self.grid.own(collectives.axis_names(params)):
            if name == "axis_index":
                return [Value(self._axis_index(params["axis_name"]), True)]
            return [self._collective(equation, args)]
        inner = jaxprs.inner_jaxprs(params)
        if is_impure(equation) or (inner and not name.startswith(_COMBINERS)):
            _check_needs_no_placement(equation)
            self._check_is_local(name, inner)
            return self._one_by_one(equation, args)
        if not any(arg.stacked for arg in args):
            return [Value(x) for x in _binder(equation)(*(arg.array for arg in args))]
        if not self._can_vmap(equation):
            return self._one_by_one(equation, args)
        in_axes = tuple(0 if arg.stacked else None for arg in args)
        try:
            results = jax.vmap(_binder(equation), in_axes)(*(a.array for a in args))
        except NotImplementedError:  # No batching rule, or none for these operands.
            return self._one_by_one(equation, args)
        return [Value(result, True) for result in results]

    def _can_vmap(self, equation: Any) -> bool:
        name = equation.primitive.name
        return not (
            name in _NOT_VMAPPED
            or (name in _ITERATIVE and self.active is not None)
            or _uses_unusual_key(equation)
            # Real pmap does not depend on a library's batching rule being right.
            or equation.primitive not in jaxprs.primitives_of_jax()
        )

    def _axis_index(self, name: Hashable) -> Any:
        shape, axis = tuple(self.grid.sizes.values()), list(self.grid.sizes).index(name)
        return lax.broadcasted_iota(np.int32, shape, axis).reshape(-1)

    def _check_is_local(self, name: str, inner: Sequence[jaxprs.Jaxpr]) -> None:
        for jaxpr in inner:
            for equation in jaxprs.equations(jaxpr):
                if self.grid.own(collectives.axis_names(equation.params)):
                    raise NotImplementedError(
                        f"fake_pmap cannot run {equation.primitive.name} inside {name} "
                        f"({jaxprs.source_line(equation.source_info)}). Use real pmap "
                        "under fake_devices for this function."
                    )

    def _one_by_one(self, equation: Any, args: list[Value]) -> list[Value]:
        def skip(*_: Any) -> list[Any]:
            return [zeros(v.aval) for v in equation.outvars]

        def turn(index: Any, rows: list[Any]) -> tuple[Any, list[Any]]:
            operands = [
                row if arg.stacked else arg.array
                for arg, row in zip(args, rows, strict=True)
            ]
            # A test that is always true keeps XLA from hoisting a pure callback.
            runs = index >= 0 if self.active is None else self.active[index]
            return index + 1, lax.cond(runs, _binder(equation), skip, *operands)

        rows = [arg.array if arg.stacked else None for arg in args]
        _, results = lax.scan(turn, np.int32(0), rows, length=self.size)
        return [Value(result, True) for result in results]

    def _collective(self, equation: Any, args: list[Value]) -> Value:
        name, params = equation.primitive.name, equation.params
        try:
            collective = collectives.find(
                name, [v.aval for v in equation.invars], params
            )
            axes = self.grid.own(collectives.axis_names(params))
            within = params.get("axis_index_groups")
            groups = collectives.groups_in(self.grid, name, axes, within)
            if self.active is not None:
                self._check_all_take_part(equation, groups)
            stacked = args[0].per_replica(self.size)
            if groups == (tuple(range(self.size)),):
                return Value(collective(stacked, params), not collective.common)
            return Value(
                collectives.in_groups(collective, stacked, params, groups), True
            )
        except Exception as error:
            # This runs at lowering, when the traceback no longer shows the line.
            error.add_note(f"{name} is at {jaxprs.source_line(equation.source_info)}")
            raise

    def _check_all_take_part(self, equation: Any, groups: Groups) -> None:
        leader = np.zeros(self.size, np.int32)
        for group in groups:
            leader[list(group)] = group[0]
        where = jaxprs.source_line(equation.source_info)
        name = equation.primitive.name

        def report(active: Any) -> None:
            active = np.asarray(active)
            group = leader == leader[np.argmax(active != active[leader])]
            raise CollectiveMismatchError(
                f"replica {np.argmax(group & active)} reached {name} at {where}, but "
                f"replica {np.argmax(group & ~active)} took another branch or had left "
                f"the loop. {MISMATCH_ADVICE}"
            )

        split = jnp.any(self.active != self.active[leader])
        lax.cond(split, lambda: jax.debug.callback(report, self.active), lambda: None)


def _constant(value: Any) -> Value:
    return Value(meshes.constant_without_mesh(value))


def _binder(equation: Any) -> Callable[..., list[Any]]:
    params = meshes.without_shardings(equation.params)
    return lambda *args: jaxprs.bind(equation.primitive, params, *args)


def _check_needs_no_placement(equation: Any) -> None:
    name = equation.primitive.name
    if name == "inspect_sharding":
        problem = "fake_pmap has no sharding to inspect. Use fake_devices alone"
    elif name.endswith("_callback") and equation.params.get("sharding") is not None:
        problem = "JAX refuses `sharding=` for a callback in a map. Leave it out"
    else:
        return
    raise NotImplementedError(
        f"{name} at {jaxprs.source_line(equation.source_info)}: {problem}."
    )


def _uses_unusual_key(equation: Any) -> bool:
    """Under vmap the rbg generators draw all replicas' numbers from the first key."""
    return equation.primitive.name.startswith("random_") and any(
        is_key(v.aval) and str(v.aval.dtype) != "key<fry>"
        for v in (*equation.invars, *equation.outvars)
    )
