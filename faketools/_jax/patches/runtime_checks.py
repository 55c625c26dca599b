"""Probes: checks inside a compiled program that call the host only when in doubt.

A probe is a primitive with no output and with the effect of `jax.debug.callback`, so
no transformation drops it or has to thread an error through the program. It
differentiates to nothing, and vmap only notes where the batch axis went. When lowered
it becomes `if probe.suspects(values): probe.inspect(values)`, on every device.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec
from numpy.typing import NDArray

from faketools._jax.extend import core
from faketools._jax.patches.patch import wrapped
from faketools._jax.private import private
from faketools._jax.tracers import Axes, Level


class Origin(NamedTuple):
    """Which of `copies` devices, all meant to hold the same values, is reporting.

    `device` is None if the probe was not compiled.
    """

    device: Any
    copies: int


class Probe(Protocol):
    @property
    def after_run(self) -> Callable[[], None] | None:
        """What the thread that starts a program with this probe calls next."""

    def suspects(self, values: Sequence[Any], axes: Sequence[Axes]) -> Any:
        """Traced. Returns a boolean scalar, false only if all is surely well."""

    def inspect(
        self, values: Sequence[Any], axes: Sequence[Axes], origin: Origin
    ) -> None:
        """Runs on any thread. From compiled code, keys come as void elements."""


def insert(probe: Probe, values: Sequence[Any]) -> None:
    """Adds a probe of `values` to the program that is being traced."""
    axes = tuple(tuple(range(value.ndim)) for value in values)
    _primitive().bind(*values, probe=probe, axes=axes)


def runs_under_way() -> list[Any]:
    """Returns something to block on for each device running this thread's probes."""
    return list(private("dispatch", "runtime_tokens").output_runtime_tokens.values())


class _AfterRun(NamedTuple):
    call: Callable[[], None]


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

    owner = private("interpreters.pxla", "ExecuteReplicated")
    _for_good.enter_context(wrapped(owner, "__call__", run))


@functools.cache
def _primitive() -> core.Primitive:
    primitive = core.Primitive("faketools_check")
    primitive.multiple_results = True
    effects = {private("debugging", "debug_effect")}
    primitive.def_effectful_abstract_eval(lambda *_, **__: ([], effects))

    def run(*values: Any, probe: Probe, axes: Sequence[Axes]) -> list[Any]:
        probe.inspect(values, axes, Origin(None, 1))
        return []

    def differentiate(primals: Any, _: Any, **params: Any) -> Any:
        return primitive.bind(*primals, **params), []

    def batch(values: Any, dims: Any, *, probe: Probe, axes: Sequence[Axes]) -> Any:
        inner = [a.depth for each in axes for a in each if isinstance(a, Level)]
        level = Level(min(inner, default=0) - 1)
        axes = tuple(
            each if dim is None else (*each[:dim], level, *each[dim:])
            for each, dim in zip(axes, dims, strict=True)
        )
        return primitive.bind(*values, probe=probe, axes=axes), []

    primitive.def_impl(run)
    ad.primitive_jvps[primitive] = differentiate
    ad.primitive_transposes[primitive] = lambda _, *values, **__: [None] * len(values)
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, lower)
    private("dispatch", "prim_requires_devices_during_lowering").add(primitive)
    return primitive


def lower(ctx: Any, *operands: Any, probe: Probe, axes: Sequence[Axes]) -> Any:
    """The lowering rule of a probe."""
    if probe.after_run:
        _follow_runs()
        ctx.module_context.add_keepalive(_AfterRun(probe.after_run))
    context = ctx.module_context.axis_context
    devices = getattr(context, "device_assignment", None)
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

    def on_host(position: Any, *words: Any) -> None:
        device = devices[int(position)] if devices else int(position)
        values = [_decoded(w, *like) for w, like in zip(words, dtypes, strict=True)]
        probe.inspect(values, axes, Origin(device, copies))

    def call_host(*words: Any) -> None:
        position = jax.lax.axis_index(spread) if spread else np.int32(0)
        jax.debug.callback(on_host, position, *words)

    def on_each_device(function: Callable[..., Any]) -> Callable[..., Any]:
        if not spread:
            return function
        whole = PartitionSpec()
        return jax.shard_map(
            function,
            in_specs=whole,
            out_specs=whole,
            axis_names=frozenset(spread),
            check_vma=False,
        )

    def program(*values: Any) -> list[Any]:
        # Without the barrier, XLA may test a value before it is rounded to its dtype.
        values = jax.lax.optimization_barrier(values)
        suspect = probe.suspects(values, axes).astype(np.int32)
        if spread:  # Copies may differ, yet all devices must take the same branch.
            suspect = on_each_device(lambda x: jax.lax.pmax(x, spread))(suspect)
        report = lambda: on_each_device(call_host)(*map(_encoded, values))
        jax.lax.cond(suspect > 0, report, lambda: None)
        return []

    with _plain_settings(mesh):
        avals = [jax.core.ShapedArray(shape, dtype) for dtype, shape in dtypes]
        plain = ctx.replace(avals_in=avals)
        return mlir.lower_fun(program, multiple_results=True)(plain, *operands)


@contextlib.contextmanager
def _plain_settings(mesh: AbstractMesh) -> Iterator[None]:
    """Whatever strictness the user asked of their own code is not for a probe's."""
    with (
        private("config", "_check_vma")(False),
        private("sharding_impls", "_internal_use_concrete_mesh")(
            private("mesh", "empty_concrete_mesh")
        ),
        jax.sharding.use_abstract_mesh(private("mesh", "empty_abstract_mesh")),
        jax.sharding.use_abstract_mesh(mesh),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
    ):
        yield


def _encoded(x: Any) -> Any:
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


def _decoded(words: Any, dtype: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    array = np.asarray(words)
    if not isinstance(dtype, np.dtype):
        dtype = np.dtype(f"V{array.itemsize * np.prod(array.shape[len(shape) :])}")
    elif dtype.isbuiltin == 2:
        return array.astype(dtype)
    decoded: NDArray[Any] = array.ravel().view(dtype).reshape(shape)
    return decoded
