"""The operations that depend on what the partitioner decides while it compiles.

It calls the rule of a `custom_partitioning`, tells `inspect_array_sharding` a sharding,
and gives a partitioned callback each device's shards. The real program is lowered with
listeners at those places, and the folded one does what they have heard.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Sharding

from faketools._jax import jaxprs, meshes
from faketools._jax.extend import core
from faketools._jax.types import Equation, Jaxpr

_Rewrite = Callable[[Equation], Sequence[Equation]]


def _is_one(equation: Equation) -> bool:
    name = equation.primitive.name
    return name in ("custom_partitioning", "inspect_sharding") or (
        name.startswith("debug_") and bool(equation.params.get("partitioned"))
    )


def first_in(jaxpr: Jaxpr) -> Equation | None:
    return next(filter(_is_one, jaxprs.equations(jaxpr)), None)


class Listeners:
    """Attributes: `jaxpr` is to be lowered for the partitioner."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._rules: list[_Rule] = []
        self._on_whole_arrays: dict[int, Equation] = {}
        self.jaxpr = _rewritten(jaxpr, self._listened_to, in_maps=False)

    @property
    def heard_rules(self) -> bool:
        """Whether `for_folding` has changed since the program was lowered."""
        return any(rule.answer for rule in self._rules)

    @property
    def has_partitioned_callback(self) -> bool:
        return bool(self._on_whole_arrays)

    def for_folding(self) -> Jaxpr:
        return _rewritten(self.jaxpr, self._as_heard, in_maps=True)

    def _listened_to(self, equation: Equation) -> list[Equation]:
        if equation.primitive.name == "inspect_sharding":
            return [equation]
        if equation.primitive.name == "custom_partitioning":
            self._rules.append(rule := _Rule(equation.params["partition"]))
            return [equation.replace(params={**equation.params, "partition": rule})]
        equation, shardings = equation.replace(), dict[int, Sharding]()
        each_shard = functools.partial(_call_on_each_device, equation, shardings)
        self._on_whole_arrays[id(equation)] = _applied(
            functools.partial(jax.debug.callback, each_shard), equation, equation.invars
        )
        inspections = [
            _applied(
                functools.partial(
                    jax.debug.inspect_array_sharding,
                    callback=functools.partial(shardings.__setitem__, index),
                ),
                equation,
                [operand],
            )
            for index, operand in enumerate(equation.invars)
        ]
        return [*inspections, equation]

    def _as_heard(self, equation: Equation) -> list[Equation]:
        if equation.primitive.name == "inspect_sharding":
            return []
        rule = equation.params.get("partition")
        if isinstance(rule, _Rule) and rule.answer:
            params = {**equation.params, "call": rule.as_shard_map(equation)}
            return [equation.replace(params=params)]
        return [self._on_whole_arrays.get(id(equation), equation)]


class _Rule:
    """Takes the place of a `custom_partitioning`'s rule, and keeps its answer."""

    def __init__(self, partition: Callable[..., tuple[Any, ...]]) -> None:
        self._partition, self.answer = partition, tuple[Any, ...]()

    def __call__(self, *args: object) -> object:
        self.answer = self._partition(*args)
        return self.answer

    def as_shard_map(self, equation: Equation) -> Jaxpr:
        mesh, on_shards, results, arguments = self.answer
        in_tree, out_tree = equation.params["in_tree"], equation.params["out_tree"]
        sides = in_tree.flatten_up_to(arguments), out_tree.flatten_up_to(results)
        if not all(isinstance(s, jax.NamedSharding) for side in sides for s in side):
            raise NotImplementedError(
                "fake_mesh needs NamedShardings from the rule of the "
                f"custom_partitioning at {jaxprs.source_line(equation.source_info)}. "
                "Call it under jax.set_mesh, or use fake_devices."
            )
        in_specs, out_specs = (tuple(s.spec for s in side) for side in sides)
        mesh = AbstractMesh(
            mesh.axis_sizes, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names)
        )
        mapped = jax.shard_map(
            lambda *xs: tuple(jax.tree.leaves(on_shards(*in_tree.unflatten(xs)))),
            mesh=mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            check_vma=False,
        )
        with meshes.no_mesh(), jax.sharding.use_abstract_mesh(mesh):
            return jax.make_jaxpr(mapped)(*_shapes(equation.invars))


def _call_on_each_device(
    equation: Equation, shardings: dict[int, Sharding], *wholes: jax.Array
) -> None:
    indices = [shardings[i].devices_indices_map(x.shape) for i, x in enumerate(wholes)]
    for device in indices[0] if wholes else jax.devices():
        shards = (
            np.asarray(x)[of[device]] for x, of in zip(wholes, indices, strict=True)
        )
        equation.primitive.impl(*shards, **equation.params)


def _shapes(operands: Sequence[jaxprs.Atom]) -> list[jax.ShapeDtypeStruct]:
    avals = (meshes.of_array(operand.aval) for operand in operands)
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]


def _applied(
    function: Callable[..., object], beside: Equation, operands: Sequence[jaxprs.Atom]
) -> Equation:
    """Returns the one equation of a function that has no results."""
    with meshes.no_mesh():
        [equation] = jax.make_jaxpr(function)(*_shapes(operands)).eqns
    applied: Equation = beside.replace(
        primitive=equation.primitive, params=equation.params, invars=list(operands)
    )
    return applied


def _rewritten(jaxpr: Jaxpr, rewrite: _Rewrite, *, in_maps: bool) -> Jaxpr:
    """Each call gets its own copy of a function, since its shardings are its own."""

    def inside(param: Any) -> object:
        if isinstance(param, tuple) and jaxprs.inner_jaxprs({"": param}):
            return getattr(param, "_make", tuple)(map(inside, param))
        if not jaxprs.inner_jaxprs({"": param}) or not first_in(param):
            return param
        return _rewritten(param, rewrite, in_maps=in_maps)

    equations: list[Equation] = []
    for each in jaxpr.eqns:
        if _is_one(each):
            equations += rewrite(each)
        elif each.primitive.name == "shard_map" and not in_maps:
            equations.append(each)  # The engine runs what is in there for each device.
        else:
            params = {name: inside(value) for name, value in each.params.items()}
            equations.append(each.replace(params=params))
    return with_equations(jaxpr, equations)


def with_equations(jaxpr: Jaxpr, equations: Sequence[Equation]) -> Jaxpr:
    """Returns a new jaxpr, closed or open as `jaxpr` is."""
    new: Jaxpr
    if isinstance(jaxpr, core.Jaxpr):
        new = jaxpr.replace(eqns=list(equations))
    else:
        new = jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=list(equations)))
    return new
