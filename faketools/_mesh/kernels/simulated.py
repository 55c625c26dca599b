"""Runs a kernel in Pallas's simulator of a TPU or a GPU, on real CPU devices.

A simulator keeps memory and semaphores on the host, and each device blocks a thread
while it waits. So the folded program calls back, and the callback runs a second program
with this one kernel, on a client that has a device for each that takes part.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jax.typing import DTypeLike

from faketools._hardware.description import Chip
from faketools._hardware.devices import hardware_of
from faketools._jax import jaxprs, meshes
from faketools._jax.compiled.compile_events import uncounted
from faketools._jax.compiled.types import Client
from faketools._jax.hooks.devices import host_client, pooled_clients
from faketools._jax.hooks.lowering import on_rule
from faketools._jax.hooks.patch import Wrapper, wrapped
from faketools._jax.names import Names, private
from faketools._jax.releases import SIMULATES_SEVERAL_DEVICES
from faketools._jax.types import Aval, LoweringRuleContext
from faketools._mesh.kernels import steps
from faketools._mesh.kernels.faults import garbage
from faketools._mesh.kernels.kernel import Kernel
from faketools._mesh.kernels.plain import in_this_thread
from faketools._mesh.kernels.selections import with_selections
from faketools._mesh.kernels.waits import Barriers, Waits, on_core
from faketools._replicas.core.grid import Grid

# A CPU device takes 32 programs at a time, and a core's program may wait for another's.
_CORES_PER_CPU = 16
# A simulator's state is global.
_one_at_a_time = threading.Lock()


def lower(
    kernel: Kernel,
    grid: Grid,
    together: Sequence[Hashable],
    context: LoweringRuleContext,
    *operands: object,
) -> object:
    """Runs `kernel` for those of `grid`'s devices that differ only along `together`.

    If there are such axes, operands and results have a row for each device. If `grid`
    has any, an extra first operand is the position on its other axes.
    """
    if kernel.has_debug_checks:
        raise NotImplementedError("JAX's simulators would skip its pl.debug_check")
    if together and not SIMULATES_SEVERAL_DEVICES:
        raise NotImplementedError("its devices talk, which crashes JAX 0.11's compiler")
    simulation = _Simulation(kernel, grid, together, context.module_context.backend)
    simulation.compile(context.avals_in[bool(grid.sizes) :])
    results = [_plain_type(aval) for aval in context.avals_out]
    call = functools.partial(jax.pure_callback, simulation.run, results)
    with meshes.no_mesh():
        plain = context.replace(avals_in=[_plain_aval(a) for a in context.avals_in])
        return mlir.lower_fun(call)(plain, *operands)


def _plain_aval(aval: Aval) -> jax.core.ShapedArray:
    array = meshes.of_array(aval)
    return jax.core.ShapedArray(array.shape, array.dtype)


def _plain_type(aval: Aval, skip: int = 0) -> jax.ShapeDtypeStruct:
    array = meshes.of_array(aval)
    return jax.ShapeDtypeStruct(array.shape[skip:], array.dtype)


@contextlib.contextmanager
def _only_axes(sizes: dict[Hashable, int]) -> Iterator[None]:
    """A simulator numbers its devices by all the bound axes, in their order.

    So a vmap's axis must go. And JAX reuses any earlier binding of the same axes, in
    whatever order, so the order is put into a field that JAX does compare.
    """
    before = private.get_axis_env()
    marked = private.no_axes.add_spmd_axis_names([tuple(sizes)])
    private.trace_ctx.set_axis_env(marked.extend_pure(sizes.items()))
    try:
        yield
    finally:
        private.trace_ctx.set_axis_env(before)


def _unwritten(
    original: Wrapper, dtype: DTypeLike, uninitialized_memory: str
) -> object:
    if uninitialized_memory == "nan" and jnp.issubdtype(dtype, np.integer):
        return garbage(dtype).item()
    return original(dtype, uninitialized_memory)


@dataclasses.dataclass(frozen=True, eq=False)
class _Step:
    """One of a simulator's callbacks, and the line of the kernel that it stands for."""

    function: Wrapper
    line: str

    def run(self, *args: object, **options: object) -> object:
        return self.function(*args, **options)


class _Simulation:
    def __init__(
        self,
        kernel: Kernel,
        grid: Grid,
        together: Sequence[Hashable],
        stand_ins: Client,
    ) -> None:
        hardware = hardware_of(stand_ins)
        assert hardware is not None
        self._kernel, self._grid, self._stand_ins = kernel, grid, stand_ins
        self._axes = axes = {name: grid.sizes[name] for name in together}
        self._on_tpu = hardware.chip.platform == "tpu"
        if self._on_tpu:
            self._interpret, self._cores = _tpu_simulator(kernel, hardware.chip)
        else:
            self._interpret, self._cores = _gpu_simulator(kernel)
        count = math.prod(axes.values())
        # The client has a thread for each device, and each core may block one.
        [self._client] = pooled_clients(count * self._cores, ("kernels", hardware.chip))
        devices = np.array(self._client.devices()[:count])
        mesh = jax.sharding.Mesh(
            devices.reshape([*axes.values()] or 1), (*axes,) or "_"
        )
        self._rows = jax.NamedSharding(mesh, jax.P(tuple(axes)) if axes else jax.P())
        self._host = host_client().devices()[0]
        self._thread = threading.local()
        self._failures: list[str] = []

    def compile(self, avals: Sequence[Aval]) -> None:
        has_rows = bool(self._axes)
        with (
            meshes.no_mesh(),  # So the kernel asks the default device what it is.
            _only_axes(self._axes),
            wrapped(Names.io_callback, in_this_thread(self._emit_step)),
            wrapped(Names.unwritten_in_simulator, in_this_thread(_unwritten)),
            wrapped(Names.simulate_jaxpr, in_this_thread(with_selections)),
        ):
            own = [_plain_type(aval, skip=has_rows) for aval in avals]
            jaxpr = jax.make_jaxpr(self._interpret)(*own)

        def on_a_device(*args: jax.Array) -> list[jax.Array]:
            results = jaxprs.evaluate(jaxpr, *(x[0] if has_rows else x for x in args))
            return [x[None] if has_rows else x for x in results]

        mesh, spec = self._rows.mesh, self._rows.spec
        program: Callable[..., object] = on_a_device
        if has_rows:
            program = jax.shard_map(
                on_a_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
            )
        placed = jax.jit(program, in_shardings=self._rows, out_shardings=self._rows)
        with meshes.no_mesh(), uncounted(), self._rounding():
            self._program = placed.lower(*map(_plain_type, avals)).compile()

    def run(self, *args: jax.Array) -> list[np.ndarray[Any, Any]]:
        # A new thread has none of the caller's settings, and keeps no failed token.
        with _one_at_a_time, concurrent.futures.ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(self._run, [np.asarray(x) for x in args]).result()
            except Exception as error:
                reason = self._failures[0] if self._failures else error
                raise RuntimeError(f"In {self._kernel}, {reason}.") from None

    def _run(self, args: Sequence[Any]) -> list[np.ndarray[Any, Any]]:
        self._failures.clear()
        row, args = (args[0], args[1:]) if self._grid.sizes else (0, args)
        name_of = functools.partial(self._name_of, int(row))
        with contextlib.ExitStack() as stack:
            if self._on_tpu:
                stack.callback(private.tpu_simulator.reset_tpu_interpret_mode_state)
                waits = Waits(name_of, lambda: self._thread.line)
                stack.enter_context(waits.watching())
                stack.enter_context(steps.copies_through_views())
                stack.enter_context(wrapped(Names.padded_shape, self._on_the_chip))
            else:
                stack.callback(private.reset_gpu_simulator)
                barriers = Barriers(
                    self._rows.mesh.size, self._cores, lambda: self._thread.line
                )
                stack.enter_context(barriers.watching())
            run_core = functools.partial(self._run_core, itertools.count())
            stack.enter_context(on_core(run_core))
            stack.enter_context(wrapped(Names.simulator_failed, self._note_failure))
            stack.enter_context(wrapped(Names.run_io_callback, self._run_step))
            stack.enter_context(wrapped(Names.unwritten_in_simulator, _unwritten))
            stack.enter_context(self._rounding())
            results = self._program(*jax.device_put(args, self._rows))
            jax.effects_barrier()  # A kernel may have no results.
            return [np.asarray(x) for x in results]

    def _on_the_chip(self, original: Wrapper, *args: object) -> object:
        """JAX 0.10 asks the default device for its tiles while the kernel runs."""
        with jax.default_device(self._stand_ins.devices()[0]):
            return original(*args)

    def _run_core(self, turns: Iterator[int], original: Wrapper, *args: object) -> None:
        """Or a core's thread would compile for the stand-ins, which are busy."""
        devices = self._client.devices()
        device = devices[next(turns) // _CORES_PER_CPU % len(devices)]
        body, constants, *operands = args
        with jax.default_device(self._host), uncounted():
            original(body, constants, *jax.device_put(operands, device))

    @contextlib.contextmanager
    def _rounding(self) -> Iterator[None]:
        """Products are rounded according to the client that they are lowered for."""

        def lower(
            rule: Wrapper, context: Any, *args: object, **params: object
        ) -> object:
            if context.module_context.backend is self._client:
                module = context.module_context.replace(backend=self._stand_ins)
                context = context.replace(module_context=module)
            return rule(context, *args, **params)

        with on_rule(lax.dot_general_p, lower, "cpu"):
            yield

    def _name_of(self, row: int, device: int) -> str:
        if not self._grid.sizes:
            return "the device"
        number = self._grid.rows(list(self._axes))[row, device]
        position = self._grid.position(number).items()
        return f"device {number} ({', '.join(f'{a}={i}' for a, i in position)})"

    def _emit_step(
        self, emit: Wrapper, step: Wrapper, *args: object, **options: object
    ) -> object:
        known = _Step(
            steps.mended(step) if self._on_tpu else step, jaxprs.source_line()
        )
        # An order between programs is not needed, since only one runs at a time.
        return emit(known.run, *args, **{**options, "ordered": False})

    def _run_step(
        self, original: Wrapper, *args: object, callback: Any, **options: object
    ) -> object:
        step = getattr(callback.callback_func, "__self__", None)
        if not isinstance(step, _Step):
            return original(*args, callback=callback, **options)
        self._thread.line = step.line
        with jax.default_device(self._host), uncounted():
            if not self._on_tpu:  # That simulator needs JAX's arrays.
                return original(*args, callback=callback, **options)
            # JAX would put each operand on a device, which takes most of the time.
            return list(map(np.asarray, callback(*map(np.array, args))))

    def _note_failure(
        self,
        original: Wrapper,
        memory: object,
        error: Exception,
        *args: object,
        **options: object,
    ) -> object:
        """XLA may pass on the failure of any device, and most only repeat the first."""
        text, line = str(error).rstrip(" ."), getattr(self._thread, "line", "")
        self._failures.append(text if line in text else f"at {line}: {text}")
        return original(memory, error, *args, **options)


def _tpu_simulator(kernel: Kernel, chip: Chip) -> tuple[Wrapper, int]:
    """Also returns how many cores of each device run the kernel."""
    params, cores = dict(kernel.params), 1
    if any(
        any(getattr(dim, "padding", ()))
        for block in kernel.mapping.block_mappings
        for dim in block.block_shape
    ):
        raise NotImplementedError("the TPU's simulator ignores the padding of a block")
    if any("sem" in str(aval.dtype) for aval in params["out_avals"]):
        raise NotImplementedError("no semaphore outlives a kernel in JAX's simulator")
    if kernel.uses("semaphore_read"):
        raise NotImplementedError("JAX's simulator lacks pl.semaphore_read")
    if params["mesh"] is not None:
        if type(params["mesh"]).__name__ != "TensorCoreMesh":
            raise NotImplementedError("JAX has no interpreter for a SparseCore")
        cores = math.prod(params["mesh"].shape.values())
    elif semantics := getattr(params["compiler_params"], "dimension_semantics", None):
        # The simulator shuffles parallel dimensions, which one core takes in order.
        first, size = str(semantics[0]).lower(), kernel.mapping.grid[0]
        if first.endswith("parallel") and isinstance(size, int) and size > 1:
            cores = chip.cores
        split = "parallel", *["arbitrary"] * (len(semantics) - 1)
        params["compiler_params"] = dataclasses.replace(
            params["compiler_params"], dimension_semantics=split if cores > 1 else None
        )
    options = kernel.interpret
    if not isinstance(options, private.tpu_options):
        options = private.tpu_options(
            out_of_bounds_reads="uninitialized",
            buffer_bounds="padded",  # A pipeline copies whole tiles at a ragged edge.
            num_cores_or_threads=cores,
        )
    run = private.tpu_simulator.interpret_pallas_call
    return functools.partial(run, interpret_params=options, **params), cores


def _gpu_simulator(kernel: Kernel) -> tuple[Wrapper, int]:
    """Also returns how many threads run at once."""
    mesh = kernel.params["mesh"]
    threads = (mesh.num_threads or 1) * math.prod(mesh.cluster) if mesh else 1
    run = private.gpu_simulator.interpret_pallas_call
    options = private.gpu_options()
    return functools.partial(run, interpret_params=options, **kernel.params), threads
