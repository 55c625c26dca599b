"""Sums a matrix product over replicas without computing each replica's own.

A weight's gradient is such a product. Stored for each replica it would take as much
memory as the whole cluster has. Its sum is one product with a longer contraction. The
replicas' own products are still traced, and are dropped if nothing else uses them.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from faketools._jax import jaxprs, meshes
from faketools._jax.types import Equation
from faketools._replicas.stacked import blocks
from faketools._replicas.stacked.values import Axis, Stacked, mapped, mapped_rows

# The sum of these primitives' results is their result for the sums of the operands.
_LINEAR = frozenset(
    {"add", "add_any", "broadcast_in_dim", "neg", "reshape", "squeeze", "transpose"}
)


class Made(NamedTuple):
    result: Stacked
    equation: Equation
    args: Sequence[Stacked]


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
        if wanted and not (
            self.knows(results[0]) or blocks.unreduced_axes(equation.outvars[0].aval)
        ):
            self._made[id(results[0].array)] = Made(results[0], equation, args)

    def knows(self, value: Stacked) -> bool:
        return id(value.array) in self._made or id(value.array) in self._outside

    def behind(self, values: Iterable[Stacked]) -> list[Made]:
        """Returns the steps that lead from products to `values`, in their order."""
        needed, steps = {id(value.array) for value in values}, []
        for key, made in reversed(self._made.items()):
            if key in needed:
                steps.append(made)
                if made.equation.primitive.name in _LINEAR:
                    needed.update(id(arg.array) for arg in made.args)
        return steps[::-1]

    def summed(self, value: Stacked, axes: Sequence[Axis]) -> Stacked:
        """Returns the sum of `value` over the replicas along `axes`."""
        totals = dict[int, Stacked]()

        def total(term: Stacked) -> Stacked:
            self.missed_a_short_way |= id(term.array) in self._outside
            return totals.get(id(term.array)) or blocks.summed(term, axes)

        for result, equation, args in self.behind([value]):
            key = id(result.array)
            if equation.primitive.name not in _LINEAR:
                totals[key] = _summed_product(equation, args, axes)
                continue
            params = meshes.without_shardings(equation.params)
            apply = functools.partial(jaxprs.bind, equation.primitive, params)
            (totals[key],) = mapped(apply, list(map(total, args)))
        return total(value)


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
