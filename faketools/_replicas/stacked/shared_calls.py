"""Folds a jitted function once, however often the program calls it.

A call is normally written out in place. From the second call with the same kinds of
operand, it becomes a call of one jitted function of stacked values instead.
"""

from collections.abc import Callable, Hashable, Sequence

import jax

from faketools._jax import jaxprs
from faketools._jax.types import Jaxpr
from faketools._replicas.stacked.sums import Made, Products, Step
from faketools._replicas.stacked.values import Axis, Stacked

Inline = Callable[[Sequence[Stacked], Products], list[Stacked]]
"""Writes the function out for some operands."""

# These pair up with equations outside the function, which a call would hide from them.
_NOT_SHARED = frozenset({"precv", "psend", "shard_map"})


class _Shared:
    """One function, for operands with certain axes.

    Besides its results it returns the operands of the products that they come from, so
    that a later sum over replicas can still take the short way. XLA drops the unused.
    """

    def __init__(self, inline: Inline, args: Sequence[Stacked], known: Sequence[bool]):
        self._inline, self._known = inline, known
        self._in_axes = [arg.axes for arg in args]
        self._jitted = jax.jit(self._fold)
        # What tracing has found. Values are numbered: the arguments, then the outputs.
        self._out_axes: list[tuple[Axis, ...]] = []
        self._results: list[int] = []
        self._products: list[tuple[int, Step, list[int]]] = []
        self._needs_inlining = False

    def __call__(self, args: Sequence[Stacked], products: Products) -> list[Stacked]:
        if not self._needs_inlining:
            outputs = self._jitted(*(arg.array for arg in args))
        if self._needs_inlining:
            return self._inline(args, products)
        values = [*args, *map(Stacked, outputs, self._out_axes)]
        for result, step, operands in self._products:
            products.add(Made(values[result], step, [values[i] for i in operands]))
        return [values[i] for i in self._results]

    def _fold(self, *arrays: jax.Array) -> list[jax.Array]:
        values = list(map(Stacked, arrays, self._in_axes))
        inner = Products(
            x for x, known in zip(values, self._known, strict=True) if known
        )
        results = self._inline(tuple(values), inner)
        self._needs_inlining = inner.missed_a_short_way
        numbers = {(id(x.array), x.axes): i for i, x in enumerate(values)}

        def number(value: Stacked) -> int:
            found = numbers.setdefault((id(value.array), value.axes), len(values))
            if found == len(values):
                values.append(value)
            return found

        def numbered(made: Made) -> tuple[int, Step, list[int]]:
            return number(made.result), made.step, list(map(number, made.args))

        self._results = list(map(number, results))
        self._products = list(map(numbered, inner.behind(results)))
        self._out_axes = [value.axes for value in values[len(arrays) :]]
        return [value.array for value in values[len(arrays) :]]


class SharedCalls:
    """The jitted functions that one program has called so far."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Inline | None] = {}

    def call(
        self,
        jaxpr: Jaxpr,
        context: Hashable,
        inline: Inline,
        args: Sequence[Stacked],
        products: Products,
    ) -> list[Stacked]:
        """`context` is all that `inline` depends on besides `jaxpr` and `args`."""
        known = tuple(map(products.knows, args))
        key = jaxpr, context, known, *(arg.axes for arg in args)
        if key not in self._seen:
            self._seen[key] = None
        elif self._seen[key] is None and _can_be_shared(jaxpr):
            self._seen[key] = _Shared(inline, args, known)
        return (self._seen[key] or inline)(args, products)


def _can_be_shared(jaxpr: Jaxpr) -> bool:
    names = (equation.primitive.name for equation in jaxprs.equations(jaxpr))
    return not jaxprs.has_side_effects(jaxpr.effects) and _NOT_SHARED.isdisjoint(names)
