"""Checks inside a compiled program that call the host only when in doubt.

A check is a primitive with no output and with the effect of `jax.debug.callback`, so
no transformation drops it or has to thread an error through the program. It
differentiates to nothing, and vmap only notes where the batch axis went. When lowered
it becomes `if check.may_fail(values): check.inspect(values)`, on every device.

Three things would lose a check all the same. XLA skips the test of a loop whose length
it can count, which `loop_tests_kept` prevents. Some calls hide their body's effects,
which `_show_checks_in` mends. And reverse mode never computes tangents, so a check of
one is refused.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from faketools._jax import jaxprs
from faketools._jax.extend import core
from faketools._jax.hooks.launching import on_launch
from faketools._jax.hooks.lowering import on_rule
from faketools._jax.hooks.patch import wrapped
from faketools._jax.lookup import Name
from faketools._jax.names import Names, private
from faketools._jax.releases import NESTED_MAPS_ADD_AXES
from faketools._jax.tracers import Axes, Level
from faketools._jax.tracing import current_trace, with_ancestors
from faketools._jax.types import Jaxpr, LoweringRuleContext
from faketools._jax.unknowns import Aspect, why_unknown

_Function = TypeVar("_Function", bound=Callable[..., object])
# JAX cannot compile a check in these, and removes it if their result is not used.
_COMBINERS = ("reduce comp", "reduce_window comp", "reduction_jaxpr")
_HIDE_EFFECTS = {
    "composite": Names.composite_types,
    "pallas_call kernel": Names.kernel_types,
}
_NO_CALLBACKS = (
    "they are inside the function of a reduce, reduce_window or scatter, which cannot "
    "call the host. Assert on its operands or on its result."
)
_NO_TANGENTS = (
    "they are tangents, or the inputs of a transposed function, which reverse mode "
    "never computes. Assert on the primal values, or use jax.jvp, or assert on the "
    "cotangents in a custom_vjp rule."
)


class Origin(NamedTuple):
    """Which of `copies` devices, all meant to hold the same values, is reporting.

    `device` is None if the check was not compiled, and a number if JAX did not say
    which devices the program runs on.
    """

    device: jax.Device
    copies: int


class RuntimeCheck(Protocol):
    """A check that `insert` can put into a program."""

    @property
    def after_run(self) -> Callable[[], None] | None:
        """What the thread that starts a program with this check calls next."""

    def refusal(self, reason: str) -> BaseException:
        """Returns the error to raise when the check cannot run."""

    def may_fail(self, values: Sequence[jax.Array], axes: Sequence[Axes]) -> jax.Array:
        """Traced. Returns a boolean scalar, false only if all is surely well."""

    def inspect(
        self,
        values: Sequence[jax.Array | np.ndarray],
        axes: Sequence[Axes],
        origin: Origin,
    ) -> None:
        """Runs on any thread. From compiled code, keys come as void elements."""


class Run(Protocol):
    """A program that has been started on one device."""

    def block_until_ready(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class _Transposed:
    """What is left of a check of tangents. It raises if it is ever run or compiled.

    Raising sooner would be wrong: JAX transposes some functions just in case.
    """

    check: RuntimeCheck
    after_run = None

    def refusal(self, reason: str) -> BaseException:
        return self.check.refusal(reason)

    def may_fail(self, *_: object) -> NoReturn:
        raise self.refusal(_NO_TANGENTS)

    inspect = may_fail


def insert(check: RuntimeCheck, values: Sequence[jax.Array]) -> None:
    """Adds a check of `values` to the program that is being traced."""
    for trace in with_ancestors(current_trace()):
        info = getattr(getattr(trace, "frame", None), "debug_info", None)
        traced_for = getattr(info, "traced_for", None)
        if traced_for in _COMBINERS:
            raise check.refusal(_NO_CALLBACKS)
        if traced_for in _HIDE_EFFECTS:
            _show_checks_in(_HIDE_EFFECTS[traced_for])
    axes = tuple(tuple(range(value.ndim)) for value in values)
    _primitive().bind(*values, check=check, axes=axes)


def runs_under_way() -> list[Run]:
    """Returns something to block on for each device running this thread's checks."""
    return list(private.runtime_tokens.output_runtime_tokens.values())


class _AfterRun(NamedTuple):
    call: Callable[[], None]


# Never closed. It keeps its changes from being undone by the garbage collector.
_for_good = contextlib.ExitStack()


@functools.cache
def _follow_runs() -> None:
    """Makes programs call the `_AfterRun` that they carry, and changes no others.

    This is never undone, since JAX's caches may run such a program at any time.
    """

    def run(original: Callable[..., object], runner: Any, *args: object) -> object:
        results = original(runner, *args)
        for after in {x for x in runner.keepalive or () if isinstance(x, _AfterRun)}:
            after.call()
        return results

    _for_good.enter_context(on_launch(run))


@functools.cache
def _show_checks_in(type_rule: Name) -> None:
    """Gives a call the effect of the checks in its body, and changes no other call.

    JAX would remove it if its result is not used. This too is never undone, since a
    cached body may be called again at any time.
    """

    def with_effect(
        original: Callable[..., tuple[object, set[object]]],
        *avals: object,
        **params: object,
    ) -> object:
        results, effects = original(*avals, **params)
        if any(
            equation.primitive is _primitive()
            for body in jaxprs.inner_jaxprs(params)
            for equation in jaxprs.equations(body)
        ):
            effects = {*effects, private.debug_effect}
        return results, effects

    _for_good.enter_context(wrapped(type_rule, with_effect))


@functools.cache
def _primitive() -> core.Primitive:
    primitive = core.Primitive("faketools_check")
    primitive.multiple_results = True
    effects = {private.debug_effect}
    primitive.def_effectful_abstract_eval(lambda *_, **__: ([], effects))

    def run(
        *values: jax.Array, check: RuntimeCheck, axes: Sequence[Axes]
    ) -> list[None]:
        check.inspect(values, axes, Origin(None, 1))
        return []

    def differentiate(
        primals: Sequence[jax.Array], _: object, **params: object
    ) -> object:
        return primitive.bind(*primals, **params), []

    def batch(
        values: Sequence[jax.Array],
        dims: Sequence[int | None],
        *,
        check: RuntimeCheck,
        axes: Sequence[Axes],
    ) -> object:
        inner = [a.depth for each in axes for a in each if isinstance(a, Level)]
        level = Level(min(inner, default=0) - 1)
        axes = tuple(
            each if dim is None else (*each[:dim], level, *each[dim:])
            for each, dim in zip(axes, dims, strict=True)
        )
        return primitive.bind(*values, check=check, axes=axes), []

    def transpose(
        _: object, *values: object, check: RuntimeCheck, axes: Sequence[Axes]
    ) -> list[None]:
        if any(map(ad.is_undefined_primal, values)):
            primitive.bind(check=_Transposed(check), axes=())
        return [None] * len(values)

    primitive.def_impl(run)
    ad.primitive_jvps[primitive] = differentiate
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, cast(Any, lower))
    private.prim_requires_devices_during_lowering.add(primitive)
    return primitive


def loop_tests_kept() -> contextlib.AbstractContextManager[None]:
    """Makes the checks in the test of a `while_loop` run on every turn."""
    return on_rule(jax.lax.while_p, _lower_loop)


def _lower_loop(
    original: Callable[..., Sequence[object]],
    ctx: LoweringRuleContext,
    *operands: object,
    **params: Any,
) -> object:
    """Moves a test that holds checks into the body, and carries its result."""
    test_jaxpr: Jaxpr = params["cond_jaxpr"]
    kinds = jax.debug.DebugEffect, private.ErrorEffect
    if not any(isinstance(effect, kinds) for effect in test_jaxpr.effects):
        return original(ctx, *operands, **params)
    test, body = core.jaxpr_as_fun(test_jaxpr), core.jaxpr_as_fun(params["body_jaxpr"])
    first = params["cond_nconsts"]
    second = first + params["body_nconsts"]

    def loop(*values: jax.Array) -> list[jax.Array]:
        def tested(carry: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
            return test(*values[:first], *carry)[0], carry

        turn = lambda state: tested(body(*values[first:second], *state[1]))
        with jax.disable_jit(False):
            start = tested(list(values[second:]))
            return jax.lax.while_loop(lambda state: state[0], turn, start)[1]

    if not test_jaxpr.out_avals[0].shape:
        return mlir.lower_fun(loop)(ctx, *operands)
    # Under vmap, JAX itself repeats the test in the body. Only the last one is missing.
    results = original(ctx, *operands, **params)
    avals = [*ctx.avals_in[:first], *ctx.avals_out]
    last = ctx.replace(avals_in=avals, avals_out=[], tokens_out=None)
    mlir.lower_fun(lambda *xs: test(*xs)[:0])(last, *operands[:first], *results)
    return results


def lower(
    ctx: Any,
    *operands: object,
    check: RuntimeCheck,
    axes: Sequence[Axes],
) -> object:
    """The lowering rule of a check."""
    if check.after_run:
        _follow_runs()
        ctx.module_context.add_keepalive(_AfterRun(check.after_run))
    context = ctx.module_context.axis_context
    devices = getattr(context, "device_assignment", None)
    backend = ctx.module_context.backend
    for device in (devices or (backend.devices() if backend else ()))[:1]:
        if reason := why_unknown(device, Aspect.VALUES):
            raise check.refusal(reason)
    if hasattr(context, "manual_axes"):  # Inside pmap or shard_map.
        mesh, manual = context.mesh.abstract_mesh, context.manual_axes
    else:
        count = getattr(context, "num_devices", 1)
        shape, names = ((count,), ("faketools_copies",)) if count > 1 else ((), ())
        mesh, manual = AbstractMesh(shape, names), ()
    # The compiler splits values over the other axes, or copies them.
    spread = tuple(name for name in mesh.axis_names if name not in manual)
    copies = int(np.prod([mesh.shape[name] for name in spread]))
    mesh = mesh.update_axis_types(
        {n: AxisType.Auto if n in spread else AxisType.Manual for n in mesh.axis_names}
    )
    dtypes = [(aval.dtype, aval.shape) for aval in ctx.avals_in]

    def on_host(position: jax.Array, *words: jax.Array) -> None:
        device = devices[int(position)] if devices else int(position)
        values = [_decoded(w, *like) for w, like in zip(words, dtypes, strict=True)]
        check.inspect(values, axes, Origin(device, copies))

    def call_host(*words: jax.Array) -> None:
        position = jax.lax.axis_index(spread) if spread else np.int32(0)
        jax.debug.callback(on_host, position, *words)

    def on_each_device(function: _Function) -> _Function:
        if not spread:
            return function
        whole = PartitionSpec()
        return jax.shard_map(
            function,
            in_specs=whole,
            out_specs=whole,
            axis_names=frozenset(spread if NESTED_MAPS_ADD_AXES else mesh.axis_names),
            check_vma=False,
        )

    def program(*values: jax.Array) -> list[None]:
        # Without the barrier, XLA may test a value before it is rounded to its dtype.
        values = jax.lax.optimization_barrier(values)
        in_doubt = check.may_fail(values, axes).astype(np.int32)
        if spread:  # Copies may differ, yet all devices must take the same branch.
            in_doubt = on_each_device(lambda x: jax.lax.pmax(x, spread))(in_doubt)
        report = lambda: on_each_device(call_host)(*map(_encoded, values))
        jax.lax.cond(in_doubt > 0, report, lambda: None)
        return []

    with _plain_settings(mesh):
        avals = [jax.core.ShapedArray(shape, dtype) for dtype, shape in dtypes]
        plain = ctx.replace(avals_in=avals)
        return mlir.lower_fun(program, multiple_results=True)(plain, *operands)


@contextlib.contextmanager
def _plain_settings(mesh: AbstractMesh) -> Iterator[None]:
    """Whatever strictness the user asked of their own code is not for a check's."""
    with (
        private.check_vma(False),
        private.use_concrete_mesh(private.empty_concrete_mesh),
        jax.sharding.use_abstract_mesh(private.empty_abstract_mesh),
        jax.sharding.use_abstract_mesh(mesh),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
    ):
        yield


def _encoded(x: jax.Array) -> jax.Array:
    """A callback refuses small dtypes, and rounds 64-bit ones on other threads."""
    if not isinstance(x.dtype, np.dtype):
        return jax.random.key_data(x)
    if x.dtype.isbuiltin == 2:
        return x.astype(np.float32)
    if x.dtype == np.complex128:
        x = jnp.stack([x.real, x.imag], axis=-1)
    if x.dtype.itemsize == 8 and x.dtype.kind != "c":
        return jax.lax.bitcast_convert_type(x, np.uint32)
    return x


def _decoded(words: jax.Array, dtype: object, shape: tuple[int, ...]) -> np.ndarray:
    """Undoes `_encoded` on the host. Each key becomes one void element."""
    array = np.asarray(words)
    if not isinstance(dtype, np.dtype):
        dtype = np.dtype(f"V{array.itemsize * np.prod(array.shape[len(shape) :])}")
    elif dtype.isbuiltin == 2:
        return array.astype(dtype)
    decoded: np.ndarray = array.ravel().view(dtype).reshape(shape)
    return decoded
