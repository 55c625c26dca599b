"""Making and transforming jaxprs. Every jaxpr that goes in or out here is closed."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.interpreters import partial_eval

from faketools._jax.extend import core, source_info_util
from faketools._jax.names import private
from faketools._jax.types import (
    Aval,
    Equation,
    Jaxpr as Jaxpr,
    Primitive,
    SourceInfo,
    Trace,
)

Flags = Sequence[bool]
_Operand = TypeVar("_Operand")
Atom = core.Var | core.Literal


class TypedTracer(jax.core.Tracer):  # type: ignore[type-arg]
    """A tracer that is given its type. JAX 0.9 leaves it to subclasses to hold one."""

    _HOLDS_TYPE = "aval" in inspect.signature(jax.core.Tracer.__init__).parameters
    __slots__ = () if _HOLDS_TYPE else ("aval",)

    def __init__(self, trace: Trace, aval: Aval) -> None:
        super().__init__(*((trace, aval) if self._HOLDS_TYPE else (trace,)))
        self.aval = aval


def _closed_type() -> type[Jaxpr]:
    return getattr(core, "ClosedJaxpr", core.Jaxpr)


def closed(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if hasattr(jaxpr, "consts") else _closed_type()(jaxpr, ())


def trace(
    function: Callable[..., Sequence[object]],
    avals: Sequence[Aval],
    like: object = None,
) -> tuple[Jaxpr, list[jax.Array]]:
    """Returns a jaxpr that takes what `function` closed over first, and those values.

    `like` is the function that error messages should name.
    """
    debug_info = private.DebugInfo(
        "pmap", private.fun_sourceinfo(like or function), None, None
    )
    jaxpr, _, captured = private.trace_to_jaxpr_dynamic(
        private.wrap_init(function, debug_info=debug_info), list(avals)
    )
    return closed(private.convert_constvars_jaxpr(jaxpr)), list(captured)


def evaluate(jaxpr: Jaxpr, *args: object) -> list[jax.Array]:
    return list(jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *args))


def bind(
    primitive: Primitive, params: Mapping[str, object], *args: object
) -> list[jax.Array]:
    """Applies a primitive, given the parameters of an equation, and lists results."""
    result = primitive.bind(*args, **primitive.get_bind_params(dict(params)))
    return list(result) if primitive.multiple_results else [result]


@functools.cache
def primitives_of_jax() -> frozenset[Primitive]:
    """Returns JAX's core primitives, as opposed to those that libraries define."""
    return frozenset(
        value
        for name, module in list(sys.modules.items())
        if name.startswith("jax._src.")
        for key, value in list(getattr(module, "__dict__", {}).items())
        if key.endswith("_p") and isinstance(value, core.Primitive)
    )


def inner_jaxprs(params: Mapping[str, object]) -> list[Jaxpr]:
    return [closed(jaxpr) for jaxpr in _inner(params)]


def _inner(params: Mapping[str, object]) -> Iterator[Jaxpr]:
    for param in params.values():
        for value in param if isinstance(param, tuple) else (param,):
            if isinstance(value, core.Jaxpr | _closed_type()):
                yield value


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Yields the equations at every depth. An inner jaxpr is visited once."""
    pending, seen = [jaxpr], set()
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            for inner in _inner(equation.params):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner)


def needed_for(
    jaxpr: Jaxpr, equations: Sequence[Equation], output: Atom
) -> tuple[Jaxpr, list[core.Var]]:
    """Returns the part of `jaxpr`'s `equations` that makes `output`, and its inputs."""
    inputs = dict.fromkeys([output] if isinstance(output, core.Var) else [])
    needed: list[Equation] = []
    for equation in reversed(equations):
        if any(v in inputs for v in equation.outvars):
            needed.insert(0, equation)
            inputs = {v: None for v in inputs if v not in equation.outvars}
            inputs |= {v: None for v in equation.invars if isinstance(v, core.Var)}
    effects = set().union(*(equation.effects for equation in needed))
    names = jaxpr.jaxpr.debug_info.with_unknown_names()
    part = core.Jaxpr((), list(inputs), [output], needed, effects, debug_info=names)
    return closed(part), list(inputs)


def split_while_operands(
    params: Mapping[str, Any], args: list[_Operand]
) -> tuple[list[_Operand], ...]:
    """Returns the constants of the test, those of the body, and the first state."""
    body_start = params["cond_nconsts"]
    state_start = body_start + params["body_nconsts"]
    return args[:body_start], args[body_start:state_start], args[state_start:]


def split_scan_operands(
    params: Mapping[str, Any], args: list[_Operand]
) -> tuple[list[_Operand], ...]:
    """Returns the constants, the first carry and the scanned operands."""
    if "num_carry" in params:
        start, count = params["num_consts"], params["num_carry"]
    else:
        start, count, _ = map(len, params["ft_in"].unpack())
    return args[:start], args[start : start + count], args[start + count :]


@contextlib.contextmanager
def context_of(equation: Equation) -> Iterator[None]:
    """The settings and source location under which `equation` was traced."""
    source = equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with (
        source_info_util.user_context(source.traceback, name_stack=names),
        equation.ctx.manager,
    ):
        yield


def source_line(source_info: SourceInfo | None = None) -> str:
    """Returns "file:line in function" for an equation's source, or for the caller."""
    traceback = (source_info or source_info_util.current()).traceback
    frame = private.user_frame(traceback)
    if frame is None:
        return "an unknown line"
    return f"{frame.file_name}:{frame.start_line} in {frame.function_name}"


def effects_outside(jaxpr: Jaxpr, names: Iterable[Hashable]) -> set[object]:
    """Returns the effects that show outside a map of `jaxpr` over the named axes."""
    effects = private.filter_named_axis_effects(jaxpr.effects, list(names))
    return {effect for effect in effects if not _is_internal(effect)}


def has_side_effects(effects: Iterable[object]) -> bool:
    named_axis = private.NamedAxisEffect
    return any(not isinstance(effect, named_axis) for effect in effects)


def single_device_effects(effects: Iterable[object]) -> list[object]:
    """Returns the effects that JAX refuses in a program for several devices."""
    ordered = private.ordered_effects.filter_in(effects)
    return list(private.shardable_ordered_effects.filter_not_in(ordered))


def is_ref(aval: object) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def is_token(aval: object) -> bool:
    return isinstance(aval, private.AbstractToken)


def folds_constants(args: Sequence[object]) -> bool:
    """Whether `jax.ensure_compile_time_eval` asks to compute on `args` at once."""
    return bool(private.eager_constant_folding.value) and not any(
        isinstance(arg, jax.core.Tracer) for arg in args
    )


def _is_internal(effect: object) -> bool:
    return isinstance(effect, private.InternalMutableArrayEffect)


def without_refs(jaxpr: Jaxpr) -> Jaxpr:
    """Rewrites the references that `jaxpr` makes for itself into plain values.

    With high-level primitives that must wait until `ready_to_run` has expanded them.
    """
    if not jaxpr.is_high and any(map(_is_internal, jaxpr.effects)):
        return discharged(jaxpr)
    return jaxpr


def discharged(jaxpr: Jaxpr) -> Jaxpr:
    """Takes values for references, and returns their last values after the outputs."""
    discharge = private.discharge_state
    if "consts" in inspect.signature(discharge).parameters:  # JAX 0.9
        return _closed_type()(*discharge(jaxpr.jaxpr, jaxpr.consts))
    return closed(discharge(jaxpr))


def with_constants_first(jaxpr: Jaxpr) -> Jaxpr:
    """Returns a jaxpr that takes `jaxpr.consts` before its other inputs."""
    if not jaxpr.consts:
        return jaxpr
    return closed(private.convert_constvars_jaxpr(jaxpr.jaxpr))


def expanded(jaxpr: Jaxpr) -> Jaxpr:
    """Replaces high-level primitives by what they stand for."""
    if not jaxpr.is_high:
        return jaxpr
    return without_refs(private.expand_jaxpr(jaxpr))


def ready_to_run(jaxpr: Jaxpr) -> Jaxpr:
    """Expands high-level primitives and drops dead code, as `jit` does."""
    jaxpr = expanded(jaxpr)
    return pruned(jaxpr, [True] * len(jaxpr.out_avals), keep_inputs=True)[0]


def pruned(
    jaxpr: Jaxpr, used: Flags, *, keep_inputs: bool = False
) -> tuple[Jaxpr, list[bool]]:
    """Keeps only what the `used` outputs need, and says which inputs remain."""
    count = len(jaxpr.consts)
    result, kept = partial_eval.dce_jaxpr(
        with_constants_first(jaxpr).jaxpr,
        list(used),
        instantiate=[True] * count + [keep_inputs] * len(jaxpr.in_avals),
    )
    if count and hasattr(result, "with_consts"):  # Newer JAX has one type of jaxpr.
        return result.with_consts(jaxpr.consts), kept[count:]
    if count:
        result = private.convert_invars_to_constvars(result, count)
        return _closed_type()(result, jaxpr.consts), kept[count:]
    return closed(result), kept


def jvp(jaxpr: Jaxpr, has_tangent: Flags) -> tuple[Jaxpr, list[bool]]:
    """Returns (primals, tangents -> primals, tangents), and which outputs have one."""
    result, out = private.jvp_jaxpr(jaxpr, has_tangent, False)
    return result, list(out)


def split(jaxpr: Jaxpr, late: Flags, force: Flags) -> tuple[Jaxpr, Jaxpr, list[bool]]:
    """Splits off what depends on the `late` inputs, and the outputs in `force`.

    Returns (early inputs -> early outputs, residuals), (residuals, late inputs ->
    late outputs), and which outputs are late.
    """
    early_part, late_part, late_outputs, _ = private.partial_eval_jaxpr_nounits(
        jaxpr, list(late), list(force)
    )
    return early_part, late_part, list(late_outputs)


def transpose(
    jaxpr: Jaxpr, args: Sequence[object], cotangents: Sequence[object]
) -> list[jax.Array]:
    """Returns a cotangent for each input; the linear ones are `UndefinedPrimal`s."""
    backward_pass = private.backward_pass
    return list(backward_pass(jaxpr.jaxpr, False, jaxpr.consts, [*args], [*cotangents]))


def batch(jaxpr: Jaxpr, axis: object, batched: Flags) -> tuple[Jaxpr, list[bool]]:
    """Maps over the leading dimension, and says which outputs have gained one."""
    result, out = private.batch_jaxpr(jaxpr, axis, batched, False)
    return result, list(out)


def forget_output_types(functions: Iterable[object]) -> None:
    """Lets the functions of a custom derivative's call be run a second time."""
    for function in functions:
        for store in getattr(function, "stores", ()):
            if store is not None:
                store.reset()


def keep_one_output_type(functions: Sequence[object]) -> None:
    """JAX expects either the function or its rule to have run, but not both."""
    for store in getattr(functions[1], "stores", ()):
        with contextlib.suppress(private.StoreException):
            if store is not None and store.val:
                forget_output_types(functions[:1])
