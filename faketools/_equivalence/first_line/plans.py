"""Rewrites a jaxpr as a flat list of steps, and compiles them to return every value."""

import enum
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from faketools._equivalence.first_line.graph import Kind
from faketools._equivalence.results import precision_of
from faketools._jax import jaxprs
from faketools._jax.extend import core
from faketools._jax.types import Equation, Jaxpr
from faketools._programs.places import Place, is_jaxs_own

_CONTROL_FLOW = {"scan", "while", "cond"}
_CALLS = {
    "jit",
    "closed_call",
    "eval_jaxpr",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
}
_OPAQUE = {"shard_map", "pallas_call", "ffi_call", "pure_callback", "io_callback"}
_SEGMENT_BYTES = 64 << 20
# A segment runs once or a few times, so compiling it quickly matters more.
_QUICKLY = {"xla_backend_optimization_level": 0}


class Step(NamedTuple):
    """An equation, whose operands and results are numbered slots."""

    equation: Equation
    place: Place
    kind: Kind
    inputs: list[int]
    outputs: list[int]


class Segment(NamedTuple):
    """Steps that are compiled together, or one of control flow, with no `run`."""

    steps: list[Step]
    inputs: list[int]
    run: Callable[..., list[jax.Array]] | None
    # The slots that nothing reads afterwards.
    done_with: list[int]


class Plan:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self._slots = itertools.count()
        self.constants: dict[int, Any] = {}
        self._literals: set[int] = set()
        self.inputs = [next(self._slots) for _ in jaxpr.in_avals]
        self._steps: list[Step] = []
        given = [*map(self._constant, jaxpr.consts), *self.inputs]
        ready = jaxprs.ready_to_run(jaxprs.with_constants_first(jaxpr))
        self.outputs = self._inline(ready, given, Place())

        self.segments: list[Segment] = []
        needed = set(self.outputs)
        for steps in reversed(list(_grouped(self._steps))):
            read = {slot for step in steps for slot in step.inputs}
            made = {slot for step in steps for slot in step.outputs}
            inputs = sorted(read - made - self._literals)
            run = None if _is_control_flow(steps[0]) else self._compiled(steps, inputs)
            self.segments.insert(
                0, Segment(steps, inputs, run, [*(read | made) - needed])
            )
            needed |= read

    def _inline(self, jaxpr: Jaxpr, inputs: Sequence[int], outer: Place) -> list[int]:
        slots = dict(zip(jaxpr.jaxpr.invars, inputs, strict=True))
        slots |= zip(
            jaxpr.jaxpr.constvars, map(self._constant, jaxpr.consts), strict=True
        )

        def slot_of(atom: jaxprs.Atom) -> int:
            if not isinstance(atom, core.Literal):
                return slots[atom]
            self._literals.add(slot := self._constant(atom.val))
            return slot

        for equation in jaxpr.eqns:
            place = Place.of(equation.source_info).within(outer)
            given = list(map(slot_of, equation.invars))
            inner = jaxprs.inner_jaxprs(equation.params)
            if equation.primitive.name in _CALLS and not is_jaxs_own(inner[0]):
                made = self._inline(inner[0], given, place)
            elif made := [next(self._slots) for _ in equation.outvars]:
                self._steps.append(
                    Step(equation, place, kind_of(equation), given, made)
                )
            slots |= zip(equation.outvars, made, strict=True)
        return list(map(slot_of, jaxpr.jaxpr.outvars))

    def _constant(self, value: object) -> int:
        self.constants[slot := next(self._slots)] = value
        return slot

    def _compiled(
        self, steps: list[Step], inputs: list[int]
    ) -> Callable[..., list[jax.Array]]:
        def recorded(*args: jax.Array) -> list[jax.Array]:
            values = self.constants | dict(zip(inputs, args, strict=True))
            for equation, _, _, given, made in steps:
                with jaxprs.context_of(equation):
                    operands = (values[slot] for slot in given)
                    results = jaxprs.bind(
                        equation.primitive, equation.params, *operands
                    )
                values |= zip(made, results, strict=True)
            return [values[slot] for step in steps for slot in step.outputs]

        return jax.jit(recorded, compiler_options=_QUICKLY)


# Kept as long as JAX keeps the jaxpr, so that a second failure compiles nothing.
_plans = weakref.WeakKeyDictionary[Jaxpr, Plan]()


def plan_for(jaxpr: Jaxpr) -> Plan:
    if jaxpr not in _plans:
        _plans[jaxpr] = Plan(jaxprs.without_refs(jaxpr))
    return _plans[jaxpr]


def _is_control_flow(step: Step) -> bool:
    return step.equation.primitive.name in _CONTROL_FLOW


def _ends_a_segment(step: Step) -> bool:
    """`fake_mesh` gives no result of a program that mixes copies which differ."""
    return _is_control_flow(step) or step.equation.params.get("check_vma") is False


def _grouped(steps: list[Step]) -> Iterator[list[Step]]:
    group: list[Step] = []
    size = 0
    for step in steps:
        if group and (
            size > _SEGMENT_BYTES
            or _is_control_flow(step)
            or _ends_a_segment(group[-1])
        ):
            yield group
            group, size = [], 0
        group.append(step)
        shapes = (getattr(v.aval, "shape", ()) for v in step.equation.outvars)
        size += 4 * sum(map(math.prod, shapes))
    if group:
        yield group


def kind_of(equation: Equation) -> Kind:
    name, inner = equation.primitive.name, jaxprs.inner_jaxprs(equation.params)
    inside = [equation, *(e for each in inner for e in jaxprs.equations(each))]
    kind = kind_of_all(equation.params["name"] if name == "jit" else name, inside)
    if name == "shard_map":
        return kind._replace(
            call=equation.source_info.traceback, part=equation.params["jaxpr"]
        )
    return kind


def kind_of_all(name: str, equations: Sequence[Equation]) -> Kind:
    """Describes several equations as one operation."""
    dtypes = {getattr(v.aval, "dtype", None) for e in equations for v in e.outvars}
    is_opaque = any(e.primitive.name in _OPAQUE for e in equations)
    settings = None if is_opaque else tuple(map(_settings, equations))
    return Kind(name, is_opaque, settings, max(map(precision_of, dtypes), default=0.0))


def _settings(equation: Equation) -> Hashable:
    """Leaves out what a mesh changes without changing values, such as shardings."""
    plain = int | float | str | np.dtype | enum.Enum
    found = jax.tree.leaves(equation.params)
    literals = (v.val for v in equation.invars if isinstance(v, core.Literal))
    return *(x for x in found if isinstance(x, plain)), *map(str, literals)
