"""Pairs each `psend` with its `precv`, within one map, loop body or branch."""

import collections
from collections.abc import Mapping

import jax
from jax import lax

from faketools._errors import CollectiveMismatchError
from faketools._jax import jaxprs
from faketools._jax.extend import core
from faketools._jax.types import Equation, Jaxpr
from faketools._replicas.core import collectives, point_to_point
from faketools._replicas.core.point_to_point import Route
from faketools._replicas.core.value import zeros
from faketools._replicas.stacked.exchange import Exchange
from faketools._replicas.stacked.replicas import Replicas
from faketools._replicas.stacked.values import Stacked


def _where(equation: Equation) -> str:
    return jaxprs.source_line(equation.source_info)


class Messages:
    """What has been sent and not yet received."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._waiting: dict[Route, list[tuple[Equation, Stacked]]]
        self._waiting = collections.defaultdict(list)
        # The sends that come after their `precv`, and have been taken by it.
        self._taken: list[Equation] = []

    def send(self, psend: Equation, value: Stacked) -> Stacked:
        if any(psend is each for each in self._taken):
            self._taken = [each for each in self._taken if each is not psend]
        else:
            self._waiting[point_to_point.route(psend.params)].append((psend, value))
        return Stacked(lax.create_token())

    def receive(
        self, jaxpr: Jaxpr, index: int, known: Mapping[core.Var, Stacked]
    ) -> Stacked:
        """Runs the `precv` that is `jaxpr.eqns[index]`, given the values before it."""
        precv = jaxpr.eqns[index]
        route = point_to_point.route(precv.params)
        if waiting := self._waiting[route]:
            psend, value = waiting.pop(0)
            point_to_point.check_pair(precv.params, psend.invars[0].aval, _where(precv))
            return self._delivered(precv, value)
        for end, psend in enumerate(jaxpr.eqns[index:], index):
            if (
                psend.primitive.name == "psend"
                and point_to_point.route(psend.params) == route
                and not any(psend is each for each in self._taken)
            ):
                self._taken.append(psend)
                between = jaxpr.eqns[index + 1 : end]
                part, inputs = jaxprs.needed_for(jaxpr, between, psend.invars[0])
                return self._sent_later(precv, part, [known.get(v) for v in inputs])
        raise point_to_point.unmatched("precv", precv.params, _where(precv))

    def _sent_later(
        self, precv: Equation, part: Jaxpr, inputs: list[Stacked | None]
    ) -> Stacked:
        """Receives what `part` computes. Its input that is None is what was received.

        Each replica waits for the one before it, so data moves one hop at a time.
        """
        hops = point_to_point.longest_chain(precv.params["perm"])
        if hops is None:
            raise CollectiveMismatchError(
                f"precv at {_where(precv)} comes before its psend, and the pairs form "
                "a cycle, so each replica would wait for the one before it for ever."
            )
        if jaxprs.has_side_effects(part.effects) or any(
            collectives.is_exchange(equation) for equation in jaxprs.equations(part)
        ):
            raise NotImplementedError(
                f"precv at {_where(precv)} comes before its psend, whose operand needs "
                "a collective or an effect between the two. Call psend first."
            )
        point_to_point.check_pair(precv.params, part.out_avals[0], _where(precv))
        axes = self._replicas.axes

        def hop(_: jax.Array, received: jax.Array) -> jax.Array:
            args = [value or Stacked(received, axes) for value in inputs]
            return self._delivered(precv, *self._replicas.run(part, args)).over(axes)

        nothing = Stacked(zeros(precv.outvars[0].aval)).over(axes)
        return Stacked(lax.fori_loop(0, hops, hop, nothing), axes)

    def _delivered(self, precv: Equation, value: Stacked) -> Stacked:
        rule = collectives.find("ppermute", (), precv.params)
        return Exchange(self._replicas, precv).run(rule, [value])

    def check_all_received(self) -> None:
        for waiting in self._waiting.values():
            for psend, _ in waiting:
                raise point_to_point.unmatched("psend", psend.params, _where(psend))
