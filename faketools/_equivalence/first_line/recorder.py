"""Runs a function with its jitted programs taken apart, and keeps every value."""

import contextlib
import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from faketools._asserts.compare import device_copies
from faketools._equivalence import results
from faketools._equivalence.first_line import plans
from faketools._equivalence.first_line.graph import Graph, Kind, Operation, Value
from faketools._equivalence.first_line.plans import Plan, Step
from faketools._equivalence.results import Leaf
from faketools._jax import jaxprs
from faketools._jax.arrays import has_one_buffer
from faketools._jax.extend import source_info_util
from faketools._jax.hooks.jit_calls import JitCall, Proceed, on_jit_call
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names
from faketools._jax.types import Jaxpr
from faketools._programs.places import Place, is_jaxs_own
from faketools._util.text import describe

# These return their operands, and one of two runs may well have more of them.
_IDENTITIES = {
    "copy",
    "device_put",
    "name",
    "optimization_barrier",
    "reshard",
    "sharding_constraint",
    "stop_gradient",
}


class _Live(NamedTuple):
    array: Any
    value: Value


class Recorder:
    """A `Watch` that fills a graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._thread = threading.get_ident()
        self._constants: dict[Plan, dict[int, _Live]] = {}
        # Between calls, an array is known by its identity or else by its contents,
        # which survive a `device_put` or a checkpoint.
        self._by_id: dict[int, tuple[weakref.ref[object], Value]] = {}
        self._by_contents: dict[bytes, Value] = {}
        # While the recorder itself computes: the known values that it passes to jit.
        self._passed: list[Value] | None = None

    def __call__(self, function: Callable[[], object]) -> object:
        with (
            on_jit_call(self._jit_call, every_call=True),
            wrapped(Names.eager_shard_map, self._eager_map),
        ):
            result = function()
        for path, leaf in results.by_path(result).items():
            if type(leaf) is float:  # As from `float(loss)`.
                leaf = np.asarray(leaf, jax.dtypes.canonicalize_dtype(float))
            if value := self._known(leaf):
                self._graph.results[path] = value
        return result

    @contextlib.contextmanager
    def _paused(self) -> Iterator[list[Value]]:
        self._passed = []
        try:
            with jax.transfer_guard("allow"):
                yield self._passed
        finally:
            self._passed = None

    def _jit_call(self, proceed: Proceed, call: JitCall) -> Sequence[jax.Array]:
        if threading.get_ident() != self._thread:
            return proceed(call.args)
        if self._passed is not None:
            self._passed += filter(None, map(self._identical, call.args))
            return proceed(call.args)
        place, jaxpr = Place.here(), call.jaxpr
        with self._paused():
            names = jaxpr.jaxpr.debug_info.safe_arg_names(len(call.args))
            args = [
                self._argument(x, f"{name or i} of {call.name}, at {place.line}")
                for i, (x, name) in enumerate(zip(call.args, names, strict=True))
            ]
            has_refs = any(
                jaxprs.is_ref(v.aval) for v in (*jaxpr.constvars, *jaxpr.invars)
            )
            if has_refs or is_jaxs_own(jaxpr):
                kind = plans.kind_of_all(call.name, list(jaxprs.equations(jaxpr)))
                if has_refs:
                    kind = kind._replace(is_opaque=True)
                return self._returned(self._note(kind, place, args, proceed(call.args)))
            with jax.disable_jit(False):
                for i, sharding in enumerate(call.in_shardings):
                    # Over Explicit axes, placing it would change its traced type.
                    is_explicit = isinstance(sharding, jax.NamedSharding) and bool(
                        sharding.mesh.explicit_axes
                    )
                    args[i] = _placed(args[i], None if is_explicit else sharding)
                outputs = self._run(jaxpr, args, place)
                return self._returned(list(map(_placed, outputs, call.out_shardings)))

    def _eager_map(
        self,
        run: Callable[..., Any],
        trace: object,
        primitive: object,
        function: object,
        args: Sequence[jax.Array],
        **params: object,
    ) -> object:
        proceed = functools.partial(run, trace, primitive, function, args, **params)
        if threading.get_ident() != self._thread or self._passed is not None:
            return proceed()
        place = Place.here()
        with self._paused() as passed:
            text = f"of the shard_map at {place.line}"
            inputs = [self._argument(x, f"{i} {text}") for i, x in enumerate(args)]
            outputs = proceed()
            closed_over = dict.fromkeys(passed).keys() - {each.value for each in inputs}
            inputs += [
                _Live(None, v) for v in dict.fromkeys(passed) if v in closed_over
            ]
            call = source_info_util.current().traceback
            kind = Kind("shard_map", is_opaque=True, call=call, part=object())
            self._returned(self._note(kind, place, inputs, list(outputs)))
        return outputs

    # Values between calls.

    def _identical(self, array: object) -> Value | None:
        reference, value = self._by_id.get(id(array), (None, None))
        return value if reference and reference() is array else None

    def _known(self, array: object) -> Value | None:
        return self._identical(array) or self._by_contents.get(_digest(array))

    def _argument(self, array: Any, name: str) -> _Live:
        contents = array[...] if isinstance(array, jax.Ref) else array
        if value := self._known(contents):
            self._graph.unused.pop(value, None)
        else:
            value = self._value(contents, None)
            value.argument = name
        return _Live(array, value)

    def _returned(self, outputs: Sequence[_Live]) -> list[jax.Array]:
        for array, value in outputs:
            self._graph.unused[value] = None
            with contextlib.suppress(TypeError):
                self._by_id[id(array)] = weakref.ref(array), value
            if digest := _digest(array):
                self._by_contents[digest] = value
        return [each.array for each in outputs]

    # Values inside a call.

    def _value(self, array: Any, producer: Operation | None) -> Value:
        if isinstance(array, int | float | complex):
            array = np.asarray(array, jnp.result_type(array))
        precision = results.precision_of(array.dtype)
        value = Value(describe(array), array.shape, precision, producer)
        inputs = producer.inputs if producer else ()
        if producer:
            inherited = (each.precision for each in inputs)
            value.precision = max(precision, producer.kind.precision, *inherited)
        # To read every device's copy of all that follows a drift would take too long.
        follows_drift = any(each.has_drifted for each in inputs)
        if (follows_drift and not has_one_buffer(array)) or results.why_lost(array):
            value.has_drifted = True
        elif (parts := _read(array)) is not None:
            value.has_drifted = any(len(copies) > 1 for copies in parts.values())
            self._graph.store(value, Leaf(value.type, parts, precision))
        mesh = getattr(getattr(array, "sharding", None), "mesh", None)
        value.mesh = mesh if isinstance(mesh, jax.sharding.Mesh) else None
        return value

    def _note(
        self,
        kind: Kind,
        place: Place,
        inputs: Sequence[_Live],
        arrays: Sequence[object],
    ) -> list[_Live]:
        values = [each.value for each in inputs]
        if kind.name not in _IDENTITIES or len(values) != len(arrays):
            operation = self._graph.add(kind, place, values)
            values = operation.outputs = [self._value(x, operation) for x in arrays]
        return list(map(_Live, arrays, values))

    def _run(self, jaxpr: Jaxpr, args: Sequence[_Live], outer: Place) -> list[_Live]:
        if (plan := plans.plan_for(jaxpr)) not in self._constants:
            self._constants[plan] = {
                slot: _Live(x, self._identical(x) or self._value(x, None))
                for slot, x in plan.constants.items()
            }
        slots = self._constants[plan] | dict(zip(plan.inputs, args, strict=True))
        for steps, inputs, run, done_with in plan.segments:
            arrays = iter(run(*(slots[slot].array for slot in inputs)) if run else ())
            for step in steps:
                place, given = step.place.within(outer), [slots[i] for i in step.inputs]
                if run:
                    made = [next(arrays) for _ in step.outputs]
                    outputs = self._note(step.kind, place, given, made)
                else:
                    outputs = self._control_flow(step, place, given)
                slots |= zip(step.outputs, outputs, strict=True)
            for slot in done_with:
                del slots[slot]
        return [slots[slot] for slot in plan.outputs]

    def _control_flow(self, step: Step, place: Place, args: list[_Live]) -> list[_Live]:
        params, name = step.equation.params, step.equation.primitive.name
        if name == "scan":
            return self._scan(step, place, args)
        if name == "cond":
            branches, platforms = params["branches"], params.get("branches_platforms")
            if platforms:  # The index is that of the platform which lowers it.
                here = {
                    jax.default_backend(),
                    jax.default_backend().replace("gpu", "cuda"),
                }
                index = next(i for i, p in enumerate(platforms) if not p or here & {*p})
            else:
                index = int(np.clip(np.asarray(args[0].array), 0, len(branches) - 1))
            return self._run(branches[index], args[1:], place)
        for_test, for_body, state = jaxprs.split_while_operands(params, args)
        turn = 0
        while True:
            inside = _in_turn(place, turn, "loop")
            (goes_on,) = self._run(params["cond_jaxpr"], for_test + state, inside)
            if not np.asarray(goes_on.array):
                return state
            state = self._run(params["body_jaxpr"], for_body + state, inside)
            turn += 1

    def _scan(self, step: Step, place: Place, args: list[_Live]) -> list[_Live]:
        params = step.equation.params
        constants, carry, xs = jaxprs.split_scan_operands(params, args)
        order = range(params["length"])[:: -1 if params["reverse"] else 1]
        if not order:
            arrays = (each.array for each in args)
            made = jaxprs.bind(step.equation.primitive, params, *arrays)
            return self._note(step.kind, place, args, made)
        ys = {}
        for turn in order:
            inside, rows = _in_turn(place, turn, "scan"), []
            for x, row in zip(xs, _rows([x.array for x in xs], turn), strict=True):
                if x.value.turns:
                    rows.append(_Live(row, x.value.turns[turn]))
                else:
                    rows += self._note(Kind("scan", settings=turn), inside, [x], [row])
            outputs = self._run(params["jaxpr"], constants + carry + rows, inside)
            carry, ys[turn] = outputs[: len(carry)], outputs[len(carry) :]
        for column in zip(*(ys[turn] for turn in sorted(ys)), strict=True):
            stacked = jnp.stack([each.array for each in column])
            carry += self._note(Kind("stack"), place, column, [stacked])
            carry[-1].value.turns = [each.value for each in column]
        return carry


@jax.jit
def _rows(xs: list[jax.Array], turn: int) -> list[jax.Array]:
    return [lax.dynamic_index_in_dim(x, turn, keepdims=False) for x in xs]


def _in_turn(place: Place, turn: int, loop: str) -> Place:
    return place._replace(
        turns=(*place.turns, f"turn {turn} of the {loop} at {place.line}")
    )


def _placed(live: _Live, sharding: object) -> _Live:
    if isinstance(sharding, jax.NamedSharding) and not isinstance(
        sharding.mesh, jax.sharding.Mesh
    ):
        sharding = sharding.spec
    if isinstance(sharding, jax.sharding.Sharding | jax.P):
        return live._replace(array=jax.device_put(live.array, sharding))
    if (
        isinstance(live.array, jax.Array)
        or getattr(live.array, "dtype", None) == jax.dtypes.float0
    ):
        return live
    return live._replace(array=jnp.asarray(live.array))


def _read(array: Any) -> device_copies.Parts | None:
    if not isinstance(array, jax.Array):
        array = np.asarray(array)
    return None if array.dtype == jax.dtypes.float0 else device_copies.read(array)


def _digest(array: object) -> bytes:
    """Returns nothing for contents that unrelated arrays could share, such as zeros."""
    if results.why_lost(array):
        return b""
    try:
        x = np.asarray(array)
    except (TypeError, NotImplementedError):  # Keys, and unreduced arrays.
        return b""
    if not x.size or not (x.dtype.kind in "iu" or results.precision_of(x.dtype)):
        return b""
    first = x.flat[0]
    if (x == first).all() and (x.size > 1 or complex(first).real * 1024 % 1 == 0):
        return b""
    return hashlib.blake2b(describe(x).encode() + x.tobytes()).digest()
