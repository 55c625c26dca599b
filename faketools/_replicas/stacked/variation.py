"""Predicts over which axes the results of a loop or branch will vary.

A loop's carry needs its final form before the body is traced. Tracing until the form
settles would take time exponential in the depth of nesting, so axes are passed along
the program's data flow instead, which is linear. The answer may name more axes than
the interpreter needs, but never fewer.
"""

from collections.abc import Iterable, Sequence

from faketools._jax import jaxprs, meshes
from faketools._jax.extend import core
from faketools._jax.types import Equation, Jaxpr
from faketools._replicas.core import collectives, primitives
from faketools._replicas.core.grid import Grid
from faketools._replicas.stacked import blocks
from faketools._replicas.stacked.values import Axis, Stacked, axes_of, in_order


class _Node:
    """The axes of one value, which grow as more is learned about its sources."""

    __slots__ = ("_readers", "axes")

    def __init__(
        self,
        sources: Iterable["_Node"] = (),
        plus: Iterable[Axis] = (),
        minus: Iterable[Axis] = (),
    ) -> None:
        self.axes = set(plus)
        self._readers: list[tuple[_Node, frozenset[Axis]]] = []
        blocked = frozenset(minus)
        for source in sources:
            self.read(source, blocked)

    def read(self, source: "_Node", blocked: frozenset[Axis] = frozenset()) -> None:
        source._readers.append((self, blocked))
        pending = [(self, source.axes - blocked)]
        while pending:
            node, axes = pending.pop()
            if new := axes - node.axes:
                node.axes |= new
                pending += [(reader, new - stop) for reader, stop in node._readers]


def result_axes(
    grid: Grid, equation: Equation, args: Sequence[Stacked]
) -> list[tuple[Axis, ...]]:
    """Returns the axes of each result. For a `while`, those of its test come last."""
    inputs = [_Node(plus=(axis.whole for axis in arg.axes)) for arg in args]
    nodes = _equation(grid, equation, inputs)
    tokens = {i for i, v in enumerate(equation.outvars) if jaxprs.is_token(v.aval)}
    return [() if i in tokens else in_order(n.axes) for i, n in enumerate(nodes)]


def _jaxpr(grid: Grid, jaxpr: Jaxpr, inputs: Sequence[_Node]) -> list[_Node]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Iterable[object]) -> list[_Node]:
        return [
            known[atom] if isinstance(atom, core.Var) and atom in known else _Node()
            for atom in atoms
        ]

    for equation in jaxpr.eqns:
        results = _equation(grid, equation, read(equation.invars))
        known.update(zip(equation.outvars, results, strict=False))
    return read(jaxpr.outvars)


def _equation(grid: Grid, equation: Equation, inputs: list[_Node]) -> list[_Node]:
    name, params = equation.primitive.name, equation.params
    if name in primitives.CALLS:
        with grid.inside():
            called = primitives.expanded_call(name, params, inputs)
        return _jaxpr(grid, *called)
    if name in _RULES:
        return _RULES[name](grid, equation, inputs)
    if name in meshes.CASTS or name in primitives.UNCHANGED:
        return [
            _Node([node], *_parts_made_and_summed([old], [new]))
            for node, old, new in zip(
                inputs, equation.invars, equation.outvars, strict=True
            )
        ]
    if names := grid.own(collectives.axis_names(params)):
        axes = axes_of(grid.mesh, names)
        if collectives.is_common(name, params):
            return [_Node(inputs, minus=axes)]
        if name != "precv":  # What that receives is not among its operands.
            return [_Node(inputs, plus=axes)]
    plus, minus = _parts_made_and_summed(equation.invars, equation.outvars)
    if primitives.is_impure(equation):
        plus.update(axes_of(grid.mesh, grid.sizes))
    return [_Node(inputs, plus, minus)] * len(equation.outvars)


def _parts_made_and_summed(
    inputs: Sequence[jaxprs.Atom], outputs: Sequence[jaxprs.Atom]
) -> tuple[set[Axis], set[Axis]]:
    before, after = (
        {axis for atom in atoms for axis in blocks.unreduced_axes(atom.aval)}
        for atoms in (inputs, outputs)
    )
    return after - before, before - after


def _cond(grid: Grid, equation: Equation, inputs: list[_Node]) -> list[_Node]:
    index, *operands = inputs
    branches = [_jaxpr(grid, each, operands) for each in equation.params["branches"]]
    return [_Node([index, *results]) for results in zip(*branches, strict=True)]


def _while(grid: Grid, equation: Equation, inputs: list[_Node]) -> list[_Node]:
    params = equation.params
    test_constants, body_constants, start = jaxprs.split_while_operands(params, inputs)
    state = [_Node([node]) for node in start]
    (test,) = _jaxpr(grid, params["cond_jaxpr"], test_constants + state)
    after = _jaxpr(grid, params["body_jaxpr"], body_constants + state)
    for node, new in zip(state, after, strict=True):
        node.read(new)
        node.read(test)
    return [*state, test]


def _scan(grid: Grid, equation: Equation, inputs: list[_Node]) -> list[_Node]:
    constants, start, scanned = jaxprs.split_scan_operands(equation.params, inputs)
    carry = [_Node([node]) for node in start]
    results = _jaxpr(grid, equation.params["jaxpr"], constants + carry + scanned)
    for node, new in zip(carry, results, strict=False):
        node.read(new)
    return carry + results[len(carry) :]


def _shard_map(_: Grid, equation: Equation, inputs: list[_Node]) -> list[_Node]:
    boundary = blocks.Boundary(equation)
    operands = [
        _Node([node], plus=blocks.named(split))
        for node, split in zip(inputs, boundary.in_splits, strict=True)
    ]
    results = _jaxpr(boundary.grid, boundary.body, operands)
    return [
        _Node([node], minus=(*blocks.named(split), *equal))
        for node, split, equal in zip(
            results, boundary.out_splits, boundary.equal_along, strict=True
        )
    ]


_RULES = {"cond": _cond, "while": _while, "scan": _scan, "shard_map": _shard_map}
