"""Finds what each result of a program depends on, and traces the part that makes some.

A step counter can so be computed without the weights that the same program updates.
JAX's own removal of dead code will not do: it keeps all of a while loop and every
callback, and it needs the jaxpr, which holds on to all that the program closes over.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from faketools._jax import jaxprs
from faketools._jax.extend import core
from faketools._jax.types import Aval, Equation, Jaxpr
from faketools._replicas.core import collectives, primitives

# The most that one operation may make, over all devices and all turns of its loops.
MAX_COMPUTED_BYTES = 64 * 2**20
MAX_OPERATIONS = 2**20

# What a value needs is a set of bits: these two, and then one for each operand.
UNKNOWABLE = 1
OTHER_DEVICES = 2
_FLAGS = 2

_NOT_ON_THE_CPU = frozenset({"ffi_call", "mpmd_map", "pallas_call"})

Arrays = dict[int, jax.Array]
"""Some of the operands or results of a part, by their indices."""

# Only a run tells how long a while loop takes, so a part that has one gives this result
# too: the share of the limits that it used. Above 1, the loop was cut short.
EFFORT = -1

Constant = Callable[[], jax.Array]


class Part(Protocol):
    """An equation or a jaxpr, with what each of its results `needs`."""

    needs: list[int]

    def apply(self, operands: Arrays, wanted: Sequence[int]) -> Arrays: ...


class Scope(NamedTuple):
    """Where a jaxpr stands in its program.

    Attributes:
        constant: Returns a way to get a constant's value later, or None if it has none.
        spend: Is told how often each operation that is traced will run, and the bytes
            that it then makes in all.
        turns: Those of the scans around it.
        devices: Those of the shard_maps around it, or 0 if there is none.
    """

    platform: str
    constant: Callable[[object, Aval], Constant | None]
    spend: Callable[[int, float], None]
    turns: int = 1
    devices: int = 0


def operands_for(part: Part, wanted: Iterable[int]) -> list[int]:
    return _indices(_union(part.needs[each] for each in wanted))


def size_of(aval: object) -> float:
    """Returns an array's bytes. Tokens, refs and symbolic shapes have no such size."""
    if not isinstance(aval, jax.core.ShapedArray) or aval.dtype == jax.dtypes.float0:
        return math.inf
    size = aval.size * aval.dtype.itemsize
    return size if isinstance(size, int) else math.inf


def _operand(index: int) -> int:
    return 1 << (index + _FLAGS)


def _indices(needs: int) -> list[int]:
    return [i for i, bit in enumerate(f"{needs >> _FLAGS:b}"[::-1]) if bit == "1"]


def _union(needs: Iterable[int]) -> int:
    return functools.reduce(operator.or_, needs, 0)


def _through(needs: int, operands: Sequence[int]) -> int:
    """Replaces each operand among `needs` by what that operand needs."""
    if needs & UNKNOWABLE:
        return UNKNOWABLE
    return needs & OTHER_DEVICES | _union(operands[i] for i in _indices(needs))


class _Settings(Protocol):
    """Those of JAX's settings under which an equation was traced."""

    @property
    def manager(self) -> AbstractContextManager[object]: ...


class _Step(NamedTuple):
    part: Part
    operands: list[object]
    results: Sequence[object]
    settings: _Settings


class Body:
    """A jaxpr, less the equations whose results cannot be known."""

    def __init__(self, jaxpr: Jaxpr, scope: Scope) -> None:
        self._inputs = list(jaxpr.invars)
        self._constants: dict[object, Constant] = {}
        self._steps: list[_Step] = []
        needs: dict[object, int] = {v: _operand(i) for i, v in enumerate(self._inputs)}

        def define(key: object, value: object, aval: Aval) -> object:
            is_small = size_of(aval) <= MAX_COMPUTED_BYTES
            if constant := scope.constant(value, aval) if is_small else None:
                self._constants[key] = constant
            needs[key] = 0 if constant else UNKNOWABLE
            return key

        def key_of(atom: jaxprs.Atom) -> object:
            if isinstance(atom, core.Literal):
                return define(object(), atom.val, atom.aval)
            return atom

        for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            define(variable, value, variable.aval)
        repeats = scope.turns * (scope.devices or 1)
        for equation in jaxpr.eqns:
            part, operands = _part(equation, scope), list(map(key_of, equation.invars))
            given = [needs[each] for each in operands]
            for variable, own in zip(equation.outvars, part.needs, strict=True):
                fits = size_of(variable.aval) * repeats <= MAX_COMPUTED_BYTES
                needs[variable] = _through(own, given) if fits else UNKNOWABLE
            if not all(needs[each] & UNKNOWABLE for each in equation.outvars):
                results = list(equation.outvars)
                self._steps.append(_Step(part, operands, results, equation.ctx))
        self._outputs = list(map(key_of, jaxpr.outvars))
        self.needs = [needs[each] for each in self._outputs]

    def apply(self, operands: Arrays, wanted: Sequence[int]) -> Arrays:
        used, plan = {self._outputs[each] for each in wanted}, []
        for step in reversed(self._steps):
            if made := [i for i, each in enumerate(step.results) if each in used]:
                taken = operands_for(step.part, made)
                used.update(step.operands[each] for each in taken)
                plan.append((step, taken, made))
        values = {key: get() for key, get in self._constants.items() if key in used}
        values |= {self._inputs[i]: each for i, each in operands.items()}
        efforts = []
        for step, taken, made in reversed(plan):
            given = {i: values[step.operands[i]] for i in taken}
            with step.settings.manager:
                results = step.part.apply(given, made)
            values |= {step.results[i]: results[i] for i in made}
            if EFFORT in results:
                efforts.append(results[EFFORT])
        effort = {EFFORT: functools.reduce(jnp.maximum, efforts)} if efforts else {}
        return {i: values[self._outputs[i]] for i in wanted} | effort


def _with_effort(results: Arrays) -> Arrays:
    """For a place where the results must be the same with and without a loop."""
    return {EFFORT: jnp.float32(0)} | results


def _part(equation: Equation, scope: Scope) -> Part:
    name, params = equation.primitive.name, equation.params
    positions = list(range(len(equation.invars)))
    if name in ("scan", "while"):
        return (_Scan if name == "scan" else _While)(equation, scope)
    if name == "shard_map":
        return _ShardMap(equation, scope)
    if name == "cond":
        branch = primitives.branch_for_platform(params, scope.platform)
        if branch is None:
            return _Cond(equation, scope)
        return _Call(Body(branch, scope), positions[1:])
    if name in primitives.CALLS:
        jaxpr, positions = primitives.called_jaxpr(name, params, positions)
        return _Call(Body(jaxpr, scope), positions)
    return (
        _Barrier(equation)
        if name == "optimization_barrier"
        else _Plain(equation, scope)
    )


class _Plain:
    def __init__(self, equation: Equation, scope: Scope) -> None:
        self._primitive, self._params = equation.primitive, equation.params
        self._scope = scope
        self._bytes = max((size_of(x.aval) for x in equation.outvars), default=0)
        needs = _operand(len(equation.invars)) - _operand(0)
        if self._primitive.name in _NOT_ON_THE_CPU or primitives.is_impure(equation):
            needs = UNKNOWABLE
        elif not scope.devices or collectives.axis_names(equation.params):
            needs |= OTHER_DEVICES
        self.needs = [needs] * len(equation.outvars)

    def apply(self, operands: Arrays, wanted: Sequence[int]) -> Arrays:
        turns, devices = self._scope.turns, self._scope.devices or 1
        self._scope.spend(turns, self._bytes * turns * devices)
        results = jaxprs.bind(self._primitive, self._params, *operands.values())
        return dict(enumerate(results))


class _Barrier:
    def __init__(self, equation: Equation) -> None:
        self.needs = list(map(_operand, range(len(equation.outvars))))

    def apply(self, operands: Arrays, wanted: Sequence[int]) -> Arrays:
        return operands


class _Call:
    """A jaxpr that takes the operands at `positions`."""

    def __init__(self, body: Body, positions: Sequence[int]) -> None:
        self._body, self._positions = body, positions
        operands = list(map(_operand, positions))
        self.needs = [_through(each, operands) for each in body.needs]

    def apply(self, operands: Arrays, wanted: Sequence[int]) -> Arrays:
        given = {i: operands[p] for i, p in enumerate(self._positions) if p in operands}
        return self._body.apply(given, wanted)


class _Cond:
    def __init__(self, equation: Equation, scope: Scope) -> None:
        positions = range(1, len(equation.invars))
        self._branches = [
            _Call(Body(each, scope), positions) for each in equation.params["branches"]
        ]
        alternatives = zip(*(each.needs for each in self._branches), strict=True)
        self.needs = [_operand(0) | _union(each) for each in alternatives]

    def apply(self, operands: Arrays, wanted: Sequence[int]) -> Arrays:
        def apply(branch: _Call, operands: Arrays) -> Arrays:
            return _with_effort(branch.apply(operands, wanted))

        branches = [functools.partial(apply, each) for each in self._branches]
        results: Arrays = lax.switch(operands[0], branches, operands)
        return results


def _after_all_turns(
    turn: Part, count: int, carried: Sequence[int], test: int
) -> list[int]:
    """Returns what a loop's results need. The first of them replace `carried`."""
    operands, before = list(map(_operand, range(count))), None
    while operands != before:
        before = list(operands)
        for position, needs in zip(carried, turn.needs, strict=False):
            operands[position] |= _through(needs | test, operands)
    stacked = [_through(each, operands) for each in turn.needs[len(carried) :]]
    return [operands[each] for each in carried] + stacked


class _Scan:
    def __init__(self, equation: Equation, scope: Scope) -> None:
        params, count = equation.params, len(equation.invars)
        self._length, self._reverse = params["length"], params["reverse"]
        _, self._carried, self._scanned = jaxprs.split_scan_operands(
            params, list(range(count))
        )
        turns = self._length if isinstance(self._length, int) else 1
        inner = scope._replace(turns=scope.turns * turns)
        self._turn = Body(params["jaxpr"], inner)
        across = 0 if scope.devices else OTHER_DEVICES
        needs = _after_all_turns(self._turn, count, self._carried, 0)
        self.needs = [each | across for each in needs]

    def apply(self, operands: Arrays, wanted: Sequence[int]) -> Arrays:
        carried = {i: p for i, p in enumerate(self._carried) if p in operands}
        stacked = [each for each in wanted if each >= len(self._carried)]

        def turn(carry: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
            given = operands | rows | {p: carry[i] for i, p in carried.items()}
            results = self._turn.apply(given, [*carried, *stacked])
            row = {i: results[i] for i in (*stacked, EFFORT) if i in results}
            return {i: results[i] for i in carried}, row

        first = {i: operands[p] for i, p in carried.items()}
        rows = {p: operands[p] for p in self._scanned if p in operands}
        last, columns = lax.scan(turn, first, rows, self._length, self._reverse)
        if EFFORT in columns:  # Each turn's figure is for all of the scan.
            columns[EFFORT] = columns[EFFORT].max(initial=0)
        return last | columns


class _Loop(NamedTuple):
    goes_on: jax.Array
    carry: Arrays
    effort: jax.Array

    def where_it_goes_on(self, new: jax.Array, old: jax.Array) -> jax.Array:
        mask = lax.broadcast_in_dim(self.goes_on, new.shape, range(self.goes_on.ndim))
        return jnp.where(mask, new, old)


class _While:
    def __init__(self, equation: Equation, scope: Scope) -> None:
        params, count = equation.params, len(equation.invars)
        for_test, for_turn, self._carried = jaxprs.split_while_operands(
            params, list(range(count))
        )
        self._scope, self._operations, self._bytes = scope, 0, 0.0
        inner = scope._replace(spend=self._spend)
        self._test = _Call(Body(params["cond_jaxpr"], inner), for_test + self._carried)
        self._turn = _Call(Body(params["body_jaxpr"], inner), for_turn + self._carried)
        self.needs = _after_all_turns(
            self._turn, count, self._carried, *self._test.needs
        )

    def _spend(self, operations: int, size: float) -> None:
        self._scope.spend(operations, size)
        self._operations += operations
        self._bytes = max(self._bytes, size)

    def apply(self, operands: Arrays, wanted: Sequence[int]) -> Arrays:
        carried = {i: p for i, p in enumerate(self._carried) if p in operands}

        def given(carry: Arrays) -> Arrays:
            return operands | {p: carry[i] for i, p in carried.items()}

        def tested(carry: Arrays, effort: jax.Array) -> _Loop:
            answer = self._test.apply(given(carry), [0])
            return _Loop(answer[0], carry, effort + answer.get(EFFORT, 0))

        def turn(before: _Loop) -> _Loop:
            self._operations, self._bytes = self._scope.turns, 0
            carry = self._turn.apply(given(before.carry), list(carried))
            effort = before.effort + carry.pop(EFFORT, 0)
            if before.goes_on.ndim:  # Under vmap, each example stops by itself.
                carry = jax.tree.map(before.where_it_goes_on, carry, before.carry)
            after = tested(carry, effort)
            own = self._operations / MAX_OPERATIONS, self._bytes / MAX_COMPUTED_BYTES
            return after._replace(effort=after.effort + max(own))

        first = tested({i: operands[p] for i, p in carried.items()}, jnp.float32(0))
        last = lax.while_loop(lambda x: x.goes_on.any() & (x.effort <= 1), turn, first)
        return last.carry | {EFFORT: last.effort}


class _ShardMap:
    def __init__(self, equation: Equation, scope: Scope) -> None:
        params = equation.params
        mesh, manual = params["mesh"].abstract_mesh, params["newly_manual_axes"]
        self._axes = tuple(axis for axis in mesh.axis_names if axis in manual)
        self._in_specs, self._out_specs = params["in_specs"], params["out_specs"]
        self._map = functools.partial(
            jax.shard_map, mesh=mesh, axis_names=manual, check_vma=params["check_vma"]
        )
        devices = (scope.devices or 1) * math.prod(mesh.shape[axis] for axis in manual)
        inner = scope._replace(devices=devices)
        self._body = Body(jaxprs.closed(params["jaxpr"]), inner)

        def across(spec: jax.P) -> int:
            """Only what is split as pmap splits it is known to stay on its device."""
            by_rows = len(mesh.axis_names) == 1 and spec == jax.P(*mesh.axis_names)
            return 0 if by_rows else OTHER_DEVICES

        operands = [_operand(i) | across(s) for i, s in enumerate(self._in_specs)]
        pairs = zip(self._body.needs, self._out_specs, strict=True)
        self.needs = [_through(needs, operands) | across(spec) for needs, spec in pairs]

    def apply(self, operands: Arrays, wanted: Sequence[int]) -> Arrays:
        def on_each(blocks: Arrays) -> Arrays:
            results = self._body.apply(blocks, wanted)
            if EFFORT in results:
                results[EFFORT] = lax.pmax(results[EFFORT], self._axes)
            return _with_effort(results)

        mapped = self._map(
            on_each,
            in_specs=({i: self._in_specs[i] for i in operands},),
            out_specs={i: self._out_specs[i] for i in wanted} | {EFFORT: jax.P()},
        )
        results: Arrays = mapped(operands)
        return results
