"""Compiles programs for a pod, and answers their calls without running them."""

import contextlib
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from faketools._jax.compiled import buffers
from faketools._jax.compiled.flops import Work, product_flops
from faketools._jax.compiled.types import (
    Lowering,
    LoweringResult,
    UnloadedMeshExecutable,
)
from faketools._jax.hooks.launching import on_compiled_call, on_load
from faketools._jax.hooks.lowering import Lower, on_lowering
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names, private
from faketools._jax.types import Jaxpr
from faketools._pod import array, runs
from faketools._pod.account import Account
from faketools._pod.array import PodArray
from faketools._pod.compilers import clients, cudnn, libtpu
from faketools._pod.known.small_results import SmallResults
from faketools._util.lifecycle import running_fakes

_Original = Callable[..., object]

_NEED_A_RUN = (
    "jax_debug_nans",
    "jax_debug_infs",
    "jax_transfer_guard_device_to_device",
    "jax_transfer_guard_device_to_host",
    "jax_transfer_guard_host_to_device",
)
_NO_ROUNDING = (
    "fake_precision has no effect on the pod's programs, which do not run. To see how "
    "the pod rounds, use fake_mesh with its name."
)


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


class _Notes(NamedTuple):
    """What only the jaxpr can tell about a program, kept for when it is called."""

    flops: Work = Work()
    small_results: SmallResults | None = None
    uses_cudnn: bool = False


_notes = weakref.WeakKeyDictionary[object, _Notes]()


def _lower(
    original: Lower, name: str, jaxpr: Jaxpr, /, **options: Any
) -> LoweringResult:
    before = getattr(array.lowering, "for_pod", False)
    array.lowering.for_pod = runs.run_on(options.get("backend")) is not None
    try:
        lowered = original(name, jaxpr, **options)
        if array.lowering.for_pod:
            small = SmallResults(jaxpr, options["platforms"][0])
            _notes[lowered.module] = _Notes(
                product_flops(jaxpr), small, cudnn.is_used(jaxpr)
            )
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
    if not clients.has_stand_ins(run.client):
        libtpu.warn_of_late_flags()
    with run.compiling(lowering, lowering._name, devices):
        loaded = original(lowering, *args, **kwargs)
    call = loaded.unsafe_call
    call.notes = _notes.get(lowering.stablehlo(), _Notes())
    # The report holds the program, and must not keep what that closes over alive.
    call.constants = [
        weakref.ref(x) if isinstance(x, jax.Array) else functools.partial(np.asarray, x)
        for x in lowering.const_args
    ]
    return loaded


def _build_call(
    original: Callable[..., _Original], executable: UnloadedMeshExecutable
) -> object:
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
    executable = results[5]  # What jit makes its fast path from.
    if call := _dry_call_of(executable):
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
        self, executable: UnloadedMeshExecutable, build_call: Callable[..., _Original]
    ) -> None:
        self.executable = executable
        self.notes = _Notes()
        self.constants: Sequence[Callable[[], object]] = ()
        self.trees: tuple[PyTreeDef, PyTreeDef] | None = None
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

    @property
    def flops(self) -> Work:
        return self.notes.flops

    def __call__(self, *args: object) -> object:
        runs.still_running(self.executable.backend, "program")
        return self._call(*args)

    def local_devices(self) -> list[jax.Device]:
        return []

    def execute_sharded(self, arguments: Sequence[PodArray]) -> "_Results":
        executable = self.executable
        run = runs.still_running(executable.backend, "program")
        _note_what_is_idle(run)
        if self.notes.uses_cudnn:
            run.notes.add(cudnn.NOTE)
        devices = array.device_set(executable.device_list)
        held = [each.allocations for each in arguments]
        with run.calling(self, devices, held) as donated:
            _check_donated_once(arguments, donated)
            small = self.notes.small_results
            shardings = [sharding for _, sharding in self._results]
            known = small.of_call(arguments, shardings) if small else {}
            for index in donated:
                arguments[index].delete()
            return _Results(
                PodArray(*result, run=run, layout=layout, value=known.get(index))
                for index, (result, layout) in enumerate(
                    zip(self._results, executable.xla_out_layouts, strict=True)
                )
            )

    @functools.cached_property
    def _results(self) -> list[tuple[jax.core.ShapedArray, jax.sharding.Sharding]]:
        parts = self.executable
        return list(map(buffers.as_stored, parts.output_avals, parts.output_shardings))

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
        count = len(buffers.returned(executable, executable.output_avals))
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


def _note_what_is_idle(run: Account) -> None:
    """Says which of the user's checks and fakes a dry run gives nothing to act on."""
    for option in _NEED_A_RUN:
        if getattr(jax.config, option) not in (False, None, "allow"):
            run.notes.add(f"{option} has no effect, since no program runs.")
    is_rounding = any("fake_precision" in repr(x.fake) for x in running_fakes())
    if is_rounding and _NO_ROUNDING not in run.notes:
        run.notes.add(_NO_ROUNDING)
        warnings.warn(f"{run.label}: {_NO_ROUNDING}", stacklevel=1)


def _check_donated_once(arguments: Sequence[PodArray], donated: Sequence[int]) -> None:
    owner = {a: index for index in donated for a in arguments[index].allocations}
    for index, each in enumerate(arguments if owner else ()):
        for other in {owner.get(a, index) for a in each.allocations} - {index}:
            raise jax.errors.JaxRuntimeError(
                "INVALID_ARGUMENT: Attempt to donate a buffer that the same call uses "
                f"twice, as flattened arguments {index} and {other}. Copy one of them."
            )
