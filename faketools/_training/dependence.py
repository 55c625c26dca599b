"""Follows an input through a jaxpr, to see what keeps a gradient from reaching it."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from faketools._jax import jaxprs
from faketools._jax.extend import core
from faketools._jax.types import Equation, Jaxpr
from faketools._programs.places import Place, is_jaxs_own

# Their slope is zero wherever they have one, and so is that of any integer result.
_FLAT = {"stop_gradient", "round", "floor", "ceil", "sign"}
_CUSTOM = {"custom_jvp_call": "custom_jvp rule", "custom_vjp_call": "custom_vjp rule"}


class _Edge(NamedTuple):
    source: int
    target: int
    # Names the operation if it passes no gradient, and otherwise returns "".
    cut: Callable[[], str] = str


class Dependence:
    """A graph of all the values in a program with one output."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._nodes = itertools.count()
        self._edges: list[_Edge] = []
        self._inputs, (self._output,) = self._add(jaxprs.expanded(jaxpr), Place())
        self._after, self._before = (
            collections.defaultdict[int, list[_Edge]](list) for _ in "ab"
        )
        for edge in self._edges:
            self._after[edge.source].append(edge)
            self._before[edge.target].append(edge)
        self._matters = _reached(
            self._output, lambda n: (e.source for e in self._before[n])
        )

    def is_read(self, index: int) -> bool:
        return self._inputs[index] in self._matters

    def cuts(self, index: int) -> list[str]:
        """Returns the operations that end every path from an input to the output."""

        def onward(node: int) -> Iterable[_Edge]:
            return (edge for edge in self._after[node] if edge.target in self._matters)

        smooth = _reached(
            self._inputs[index], lambda n: (e.target for e in onward(n) if not e.cut())
        )
        if self._output in smooth:
            return []
        found = (edge.cut() for node in sorted(smooth) for edge in onward(node))
        return list(dict.fromkeys(filter(None, found)))

    def _add(self, jaxpr: Jaxpr, outer: Place) -> tuple[list[int], list[int]]:
        """Returns the nodes of the inputs and of the outputs."""
        nodes = collections.defaultdict[object, int](self._nodes.__next__)

        def nodes_of(atoms: Sequence[jaxprs.Atom]) -> list[int]:
            return [
                nodes[object() if isinstance(v, core.Literal) else v] for v in atoms
            ]

        is_shared = is_jaxs_own(jaxpr)
        for equation in jaxpr.eqns:
            place = outer if is_shared else Place.of(equation.source_info).within(outer)
            given, made = nodes_of(equation.invars), nodes_of(equation.outvars)
            # What is written to a Ref reaches whatever reads it.
            refs = [
                n
                for n, v in zip(given, equation.invars, strict=True)
                if jaxprs.is_ref(v.aval)
            ]
            self._edges += itertools.starmap(_Edge, itertools.product(given, refs))
            if not self._add_inner(equation, place, given, made):
                for i, source in enumerate(given):
                    for j, target in enumerate(made):
                        cut = functools.partial(_cut, equation, place, i, j)
                        self._edges.append(_Edge(source, target, functools.cache(cut)))
        return nodes_of(jaxpr.jaxpr.invars), nodes_of(jaxpr.jaxpr.outvars)

    def _add_inner(
        self, equation: Equation, place: Place, given: list[int], made: list[int]
    ) -> bool:
        """Connects a call or control flow to its body, if it is known how."""
        name, bodies = equation.primitive.name, jaxprs.inner_jaxprs(equation.params)
        if name == "cond":
            index, *given = given
            self._edges += [_Edge(index, target) for target in made]
        counts = {(len(each.in_avals), len(each.out_avals)) for each in bodies}
        if (
            name in _CUSTOM
            or name == "pallas_call"
            or counts != {(len(given), len(made))}
        ):
            return False
        for body in bodies:
            inputs, outputs = self._add(body, place)
            self._edges += [*map(_Edge, given, inputs), *map(_Edge, outputs, made)]
            if name == "scan":
                carry = jaxprs.split_scan_operands(equation.params, inputs)[1]
                self._edges += map(_Edge, outputs, carry)
        return True


def _reached(start: int, neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    found, pending = {start}, [start]
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def _cut(equation: Equation, place: Place, operand: int, result: int) -> str:
    name = equation.primitive.name
    dtype = getattr(equation.outvars[result].aval, "dtype", float)
    if name in _CUSTOM:
        is_flat, name = _rule_drops(equation, operand), f"the {_CUSTOM[name]}"
    elif is_flat := not jnp.issubdtype(dtype, jnp.inexact):
        name = f"{name}, whose result is {dtype},"
    return f"{name} at {place.line}" if is_flat or name in _FLAT else ""


def _rule_drops(equation: Equation, operand: int) -> bool:
    """Whether an operand's cotangent is the same whatever those of the results are."""
    params: Mapping[str, Any] = equation.params

    def cotangent(args: list[jax.Array], of_results: list[jax.Array]) -> object:
        call = lambda *args: jaxprs.bind(equation.primitive, params, *args)
        return jax.vjp(call, *args)[1](of_results)[operand]

    types = [[v.aval for v in atoms] for atoms in (equation.invars, equation.outvars)]
    with contextlib.suppress(Exception):  # It may need the axes of an enclosing map.
        backward = jaxprs.with_constants_first(jax.make_jaxpr(cotangent)(*types))
        return not any(jaxprs.pruned(backward, [True])[1][-len(equation.outvars) :])
    return False
