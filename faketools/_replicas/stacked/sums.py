"""Sums a matrix product over replicas without computing each replica's own.

A weight's gradient is such a product. Stored for each replica it would take as much
memory as the whole cluster has. Its sum is one product with a longer contraction. The
replicas' own products are still traced, and are dropped if nothing else uses them. So
is a sum over some axes, if a later one goes on over others.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from faketools._jax import jaxprs, meshes
from faketools._jax.types import Equation
from faketools._replicas.stacked import blocks
from faketools._replicas.stacked.values import (
    Axis,
    Stacked,
    in_order,
    mapped,
    mapped_rows,
)

# The sum of these primitives' results is their result for the sums of the operands.
_LINEAR = frozenset(
    {"add", "add_any", "broadcast_in_dim", "neg", "reshape", "squeeze", "transpose"}
)


Axes = tuple[Axis, ...]


class Sum(NamedTuple):
    """A `psum` or `psum_scatter`. `share` gives each replica its part of the total."""

    axes: Axes
    share: Callable[[Stacked], Stacked]


Step = Equation | Sum


class Made(NamedTuple):
    result: Stacked
    step: Step
    args: Sequence[Stacked]

    @property
    def is_product(self) -> bool:
        return not (isinstance(self.step, Sum) or self.step.primitive.name in _LINEAR)

    def axes_of_operands(self, axes: Axes) -> Axes | None:
        """Returns what to sum the operands over, for the result's sum over `axes`."""
        if not isinstance(self.step, Sum):
            return None if self.is_product else axes
        is_new = set(axes).isdisjoint(self.step.axes)
        return in_order(axes + self.step.axes) if is_new else None


class Products:
    """Remembers how the values that come from matrix products were made."""

    def __init__(self, made_outside: Iterable[Stacked] = ()) -> None:
        """`made_outside` are such values whose operands are out of reach here."""
        # By the identity of the array, which the entry keeps alive.
        self._made: dict[int, Made] = {}
        self._outside = {id(value.array) for value in made_outside}
        self.missed_a_short_way = False

    def note(
        self, equation: Equation, args: Sequence[Stacked], results: Sequence[Stacked]
    ) -> None:
        name = equation.primitive.name
        if name == "dot_general":
            # Narrower products are rounded on each device, which must show in the sum.
            dtype = results[0].array.dtype
            wanted = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize >= 4
        else:
            wanted = name in _LINEAR and any(map(self.knows, args))
        # The parts of an unreduced result come from blocks of the operands.
        if wanted and not blocks.unreduced_axes(equation.outvars[0].aval):
            self.add(Made(results[0], equation, args))

    def add(self, made: Made) -> None:
        if not self.knows(made.result):
            self._made[id(made.result.array)] = made

    def knows(self, value: Stacked) -> bool:
        return id(value.array) in self._made or id(value.array) in self._outside

    def behind(self, values: Iterable[Stacked]) -> list[Made]:
        """Returns the steps that lead from products to `values`, in their order."""
        needed, steps = {id(value.array) for value in values}, []
        for key, made in reversed(self._made.items()):
            if key in needed:
                steps.append(made)
                if not made.is_product:
                    needed.update(id(arg.array) for arg in made.args)
        return steps[::-1]

    def summed(self, value: Stacked, step: Sum) -> Stacked:
        """Returns the result of a collective that sums `value`."""
        result = step.share(
            self._total(value, in_order(step.axes)) if step.axes else value
        )
        self.add(Made(result, step, [value]))
        return result

    def _total(self, value: Stacked, axes: Axes) -> Stacked:
        steps = self.behind([value])
        # For each term, the sets of axes over which its sum is needed.
        needed = collections.defaultdict[int, dict[Axes, None]](dict)
        needed[id(value.array)][axes] = None
        for made in reversed(steps):
            for each in filter(
                None, map(made.axes_of_operands, needed[id(made.result.array)])
            ):
                for arg in made.args:
                    needed[id(arg.array)][each] = None
        totals = dict[tuple[int, Axes], Stacked]()

        def total(term: Stacked, axes: Axes) -> Stacked:
            self.missed_a_short_way |= id(term.array) in self._outside
            return totals.get((id(term.array), axes)) or blocks.summed(term, axes)

        for made in steps:
            key, step = id(made.result.array), made.step
            for each in needed[key]:
                if inner := made.axes_of_operands(each):
                    terms = [total(arg, inner) for arg in made.args]
                    totals[key, each] = _applied(step, terms)
                elif not isinstance(step, Sum):
                    totals[key, each] = _summed_product(step, made.args, each)
        return total(value, axes)


def _applied(step: Step, args: Sequence[Stacked]) -> Stacked:
    if isinstance(step, Sum):
        return step.share(*args)
    params = meshes.without_shardings(step.params)
    return mapped(functools.partial(jaxprs.bind, step.primitive, params), args)[0]


def _summed_product(
    equation: Equation, args: Sequence[Stacked], axes: Sequence[Axis]
) -> Stacked:
    params = meshes.without_shardings(equation.params)
    contracted, batch = equation.params["dimension_numbers"]
    moved = tuple(
        tuple(1 + dim - sum(other < dim for other in gone) for dim in dims)
        for gone, dims in zip(contracted, batch, strict=True)
    )
    params["dimension_numbers"] = ((0,), (0,)), moved

    def product(*rows: jax.Array) -> jax.Array:
        operands = map(_contracted_first, rows, contracted)
        return jaxprs.bind(equation.primitive, params, *operands)[0][None]

    of_both = [axis for axis in axes if all(axis in arg.axes for arg in args)]
    total = mapped_rows(product, args, of_both, ())
    return blocks.summed(total, [axis for axis in axes if axis not in of_both])


def _contracted_first(rows: jax.Array, dims: Sequence[int]) -> jax.Array:
    """Joins the replicas and `dims`. With several such axes XLA copies an operand."""
    first = [0, *(dim + 1 for dim in dims)]
    return lax.collapse(jnp.moveaxis(rows, first, range(len(first))), 0, len(first))
