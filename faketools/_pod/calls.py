"""Compiles programs for a pod, and answers their calls without running them."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from faketools._jax.compiled import buffers
from faketools._jax.compiled.buffers import Executable, Lowering
from faketools._jax.compiled.flops import Work, product_flops
from faketools._jax.compiled.types import LoweringResult
from faketools._jax.hooks.launching import on_compiled_call, on_load
from faketools._jax.hooks.lowering import Lower, on_lowering
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names, private
from faketools._jax.types import Jaxpr
from faketools._pod import array, compilers, libtpu, runs, values
from faketools._pod.array import PodArray

_Original = Callable[..., object]


@contextlib.contextmanager
def calls_without_running() -> Iterator[None]:
    with (
        on_lowering(_lower, runtime=True),
        wrapped(Names.compile_lowering, _compile),
        on_load(_build_call, runtime=True),
        wrapped(Names.call_jitted, _call_jitted),
        on_compiled_call(_call_compiled),
    ):
        yield


@dataclasses.dataclass(frozen=True)
class _Notes:
    """What only the jaxpr can tell about a program, kept for when it is called."""

    flops: Work
    cpu_module: object


_notes = weakref.WeakKeyDictionary[object, _Notes]()


def _lower(
    original: Lower, name: str, jaxpr: Jaxpr, /, **options: Any
) -> LoweringResult:
    before = getattr(array.lowering, "for_pod", False)
    array.lowering.for_pod = runs.run_on(options.get("backend")) is not None
    try:
        lowered = original(name, jaxpr, **options)
        if array.lowering.for_pod:
            lower_again = functools.partial(original, name, jaxpr)
            on_cpu = values.lowered_for_cpu(lowered.module, lower_again, options)
            _notes[lowered.module] = _Notes(product_flops(jaxpr), on_cpu)
        return lowered
    finally:
        array.lowering.for_pod = before


def _compile(
    original: Callable[..., Any], lowering: Lowering, *args: object, **kwargs: Any
) -> object:
    run = runs.run_on(lowering.compile_args["backend"])
    if run is None or (lowering._executable and not any((*args, *kwargs.values()))):
        return original(lowering, *args, **kwargs)
    devices = tuple(kwargs.get("device_assignment") or lowering._device_list or ())
    if not compilers.has_stand_ins(run.client):
        libtpu.warn_of_late_flags()
    with run.compiling(lowering, lowering._name, devices):
        loaded = original(lowering, *args, **kwargs)
    call = loaded.unsafe_call
    notes = _notes.get(lowering.stablehlo(), _Notes(Work(), None))
    call.flops, call.module = notes.flops, notes.cpu_module or lowering.stablehlo()
    # The report holds the program, and must not keep what that closes over alive.
    call.constants = [
        weakref.ref(x) if isinstance(x, jax.Array) else functools.partial(np.asarray, x)
        for x in lowering.const_args
    ]
    return loaded


def _build_call(original: Callable[..., _Original], executable: Executable) -> object:
    if runs.run_on(executable.backend) is None:
        return original(executable)
    return _DryCall(executable, original)


def _call_jitted(
    original: Callable[..., Sequence[object]],
    params: Any,
    *args: object,
    **kwargs: object,
) -> object:
    results = original(params, *args, **kwargs)
    if call := _dry_call_of(results[5]):
        call.trees = call.trees or (params.in_tree, params.out_tree)
    return results


def _call_compiled(
    original: _Original,
    compiled: jax.stages.Compiled,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    if call := _dry_call_of(compiled._executable):
        call.trees = compiled.in_tree, compiled.out_tree
    return original(compiled, *args, **kwargs)


def _dry_call_of(loaded: object) -> "_DryCall | None":
    call = getattr(loaded, "_unsafe_call", None)
    return call if isinstance(call, _DryCall) else None


class _DryCall:
    """What JAX calls in place of an executable.

    JAX's own caller still drops unused arguments, places the others, wraps keys and
    updates refs; to it, this object is XLA's executable. As this is not of the
    caller's type, jit never takes its C++ path, which needs real buffers.
    """

    def __init__(
        self, executable: Executable, build_call: Callable[..., _Original]
    ) -> None:
        self.executable = executable
        self.module: object = None
        self.constants: Sequence[Callable[[], object]] = ()
        self.trees: tuple[PyTreeDef, PyTreeDef] | None = None
        self.flops = Work()
        self._call = build_call(
            dataclasses.replace(
                executable,
                xla_executable=self,
                unordered_effects=[],
                ordered_effects=[],
                host_callbacks=[],
                pgle_profiler=None,
            )
        )
        self.name = executable.name

    def __call__(self, *args: object) -> object:
        if runs.run_on(self.executable.backend) is None:
            raise runs.ended("program")
        return self._call(*args)

    def local_devices(self) -> list[jax.Device]:
        return []

    def execute_sharded(self, arguments: Sequence[PodArray]) -> "_Results":
        executable = self.executable
        run = runs.run_on(executable.backend)
        assert run is not None
        devices = array.device_set(executable.device_list)
        held = [each.allocations for each in arguments]
        with run.calling(self, devices, held) as donated:
            _check_donated_once(arguments, donated)
            computed = self._values(arguments)
            for index in donated:
                arguments[index].delete()
            return _Results(
                PodArray(aval, sharding, run=run, layout=layout, value=value)
                for (aval, sharding), layout, value in zip(
                    self._results, executable.xla_out_layouts, computed, strict=True
                )
            )

    @functools.cached_property
    def _results(self) -> list[tuple[jax.core.ShapedArray, jax.sharding.Sharding]]:
        parts = self.executable
        return list(map(buffers.as_stored, parts.output_avals, parts.output_shardings))

    def _values(self, arguments: Sequence[PodArray]) -> Sequence[values.Value | None]:
        known = [each.value for each in arguments if each.value is not None]
        if len(known) < len(arguments) or self._on_cpu is None:
            return [None] * len(self._results)
        return self._on_cpu.results(known, len(self._results))

    @functools.cached_property
    def _on_cpu(self) -> values.CpuProgram | None:
        parts = self.executable
        if len(parts.device_list) > 1 or parts.host_callbacks or parts.ordered_effects:
            return None
        stats = parts.xla_executable.get_compiled_memory_stats()
        made = stats.temp_size_in_bytes + stats.output_size_in_bytes
        if self.module is None or made > values.MAX_TEMPORARY_BYTES:
            return None
        return values.CpuProgram(self.module)

    def compiled(self) -> jax.stages.Compiled:
        """Returns what `lower().compile()` would have, also for a call through jit."""
        executable = self.executable
        loaded = executable.load()
        loaded.build_unsafe_call = lambda: self
        constants = [constant() for constant in self.constants]
        assert executable.all_args_info is not None
        avals = list(executable.all_args_info.in_avals[len(constants) :])
        arguments, _ = buffers.compiled_buffers(executable)
        donated = [
            index - len(constants)
            for index, each in zip(
                sorted(executable.kept_var_idx), arguments, strict=False
            )
            if each.reused
        ]
        count = len(executable.output_avals)
        if executable.mut:
            count = executable.mut.out_mut.count(None)
        # A part of `grad(jit(f))` has no trees, and takes and returns flat lists.
        in_tree, out_tree = self.trees or (None, None)
        if in_tree is None or in_tree.num_leaves != len(avals):
            in_tree = jax.tree.structure(((0,) * len(avals), {}))
        if out_tree is None or out_tree.num_leaves != count:
            out_tree = jax.tree.structure([0] * count)
        info = private.make_args_info(in_tree, avals, donated)
        stage: Callable[..., jax.stages.Compiled] = jax.stages.Compiled
        return stage(loaded, constants, info, out_tree)


class _Results(list[PodArray]):
    def consume_with_handlers(
        self, handlers: Sequence[Callable[[PodArray], object]]
    ) -> list[object]:
        return [finish(each) for finish, each in zip(handlers, self, strict=True)]


def _check_donated_once(arguments: Sequence[PodArray], donated: Sequence[int]) -> None:
    owner = {a: index for index in donated for a in arguments[index].allocations}
    for index, each in enumerate(arguments if owner else ()):
        for other in {owner.get(a, index) for a in each.allocations} - {index}:
            raise jax.errors.JaxRuntimeError(
                "INVALID_ARGUMENT: Attempt to donate a buffer that the same call uses "
                f"twice, as flattened arguments {index} and {other}. Copy one of them."
            )
