"""Runs a collective on stacked values, and checks that its replicas agree."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from faketools._errors import CollectiveMismatchError
from faketools._jax import jaxprs
from faketools._jax.types import Equation
from faketools._replicas.core import collectives
from faketools._replicas.core.collectives import CollectiveRule
from faketools._replicas.core.errors import MISMATCH_ADVICE
from faketools._replicas.stacked.replicas import Replicas
from faketools._replicas.stacked.sums import Products, Sum
from faketools._replicas.stacked.values import Stacked, axes_of, mapped, mapped_rows
from faketools._util.prng_keys import is_key

# Whether some replicas of a group are running and others are not.
_DIVIDED = CollectiveRule(
    "divided", lambda active, **_: active.any() & ~active.all(), common=True
)


class Exchange:
    """One collective equation, among the replicas that reach it."""

    def __init__(self, replicas: Replicas, equation: Equation) -> None:
        self._replicas, self._params = replicas, equation.params
        self._name, grid = equation.primitive.name, replicas.grid
        self._source = equation.source_info
        names = grid.own(collectives.axis_names(equation.params))
        self._names = collectives.numbering(grid, self._name, names)
        self._axes = axes_of(grid.mesh, self._names)
        self._groups = equation.params.get("axis_index_groups")
        if self._groups is not None:
            size = grid.size_along(names)
            self._groups = collectives.checked_groups(self._name, self._groups, size)

    def run(
        self,
        collective: CollectiveRule,
        args: Sequence[Stacked],
        products: Products | None = None,
    ) -> Stacked:
        """Returns the result. `products` may know a cheaper way to a sum."""
        self._check_all_take_part(collective)
        if collective.check:
            self._check_operands(collective, args)
        if products and products.knows(args[0]) and self._is_plain_sum(collective):
            share = (lambda total: total) if collective.common else self._scattered
            return products.summed(args[0], Sum(self._axes, share))
        return self._apply(collective, args)

    def _is_plain_sum(self, collective: CollectiveRule) -> bool:
        return (
            collective.primitive in ("psum", "reduce_scatter")
            and self._groups is None
            and not any(isinstance(axis, int) for axis in self._params.get("axes", ()))
        )

    def _scattered(self, total: Stacked) -> Stacked:
        count = self._replicas.grid.size_along(self._names)

        def pieces(only_row: jax.Array) -> jax.Array:
            return collectives.scatter(only_row[0], count, **self._params)

        return mapped_rows(pieces, [total], (), self._axes)

    def _apply(self, collective: CollectiveRule, args: Sequence[Stacked]) -> Stacked:
        axes, groups, params = self._axes, self._groups, self._params
        once_per_group = (
            collective.common
            and groups is not None
            and len(axes) == 1
            and len(set(map(len, groups))) == 1
        )

        def on_rows(*rows: jax.Array) -> jax.Array:
            if groups is None:
                result = collective(rows, params)
                return result[None] if collective.common else result
            if once_per_group:
                return collectives.for_each_group(collective, rows, params, groups)
            return collectives.in_groups(collective, rows, params, groups)

        if once_per_group:
            return mapped_rows(on_rows, args, axes, [axes[0]._replace(groups=groups)])
        shared = collective.common and groups is None
        return mapped_rows(on_rows, args, axes, () if shared else axes)

    def _check_all_take_part(self, collective: CollectiveRule) -> None:
        replicas, active = self._replicas, self._replicas.active
        if active is None or not any(a.whole in self._axes for a in active.axes):
            return

        name = collective.public_name

        def report(running: np.ndarray) -> None:
            for group in map(np.array, replicas.grid.groups(self._names, self._groups)):
                here, elsewhere = group[running[group]], group[~running[group]]
                if len(here) and len(elsewhere):
                    raise CollectiveMismatchError(
                        f"{replicas.name_of(here[0])} reached {name} at "
                        f"{jaxprs.source_line(self._source)}, but "
                        f"{replicas.name_of(elsewhere[0])} took another branch or had "
                        f"left the loop. {MISMATCH_ADVICE}"
                    )

        if self._groups is None:
            divided = self._apply(_DIVIDED, [active]).array
        else:  # They may differ in size, so each replica is compared with one other.
            first = np.empty(sum(map(len, self._groups)), np.int32)
            for group in self._groups:
                first[list(group)] = group[0]
            axes = self._axes
            divided = mapped_rows(lambda x: x != x[first], [active], axes, axes).array
        replicas.raise_if(divided, report, active)

    def _check_operands(
        self, collective: CollectiveRule, args: Sequence[Stacked]
    ) -> None:
        assert collective.check
        replicas = self._replicas
        check = dataclasses.replace(collective, rule=collective.check, common=False)
        found = self._apply(check, [_without_keys(arg) for arg in args])
        failed = replicas.among_active(mapped(lambda row: [row[0] > 0], [found])[0])

        def report(failed: np.ndarray, found: np.ndarray) -> None:
            # The earlier problems of the list can be the cause of the later ones.
            replica = min(np.flatnonzero(failed).tolist(), key=lambda i: found[i, 0])
            problem, *quoted = found[replica]
            raise CollectiveMismatchError(
                f"{collective.public_name} at {jaxprs.source_line(self._source)}: "
                f"{replicas.name_of(replica)} "
                f"{collective.problems[problem - 1].format(*quoted)}."
            )

        replicas.raise_if(failed.array, report, failed, found)


def _without_keys(value: Stacked) -> Stacked:
    if is_key(value.array):
        return value._replace(array=jax.random.key_data(value.array))
    return value
