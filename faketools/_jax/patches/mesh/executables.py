"""Compiles and runs the folded form of a program, under the real one's shardings."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import make_single_device_sharding
from numpy.typing import NDArray

from faketools._jax.patches.mesh import propagation
from faketools._jax.patches.mesh.array import (
    MeshArray,
    label_of,
    mark_unknown,
    mesh_array_in,
    unknown_about,
)
from faketools._jax.patches.mesh.devices import (
    any_stand_in,
    buffer_sharding,
    on_stand_ins,
    real_device,
)
from faketools._jax.patches.mesh.lowering import (
    Folded,
    Program,
    SpreadArguments,
    program_of,
)
from faketools._jax.patches.patch import wrapped
from faketools._jax.private import private
from faketools._jax.unknowns import Aspect

_PXLA = "interpreters.pxla"


class FoldedExecutable:
    """An executable for one device, which tells JAX the shardings of one for many."""

    def __init__(
        self,
        program: Program | None,
        real: Any,
        compile_again: Callable[[Folded], Any],
        signature: propagation.Signature,
        chosen: Sequence[bool],
        is_guess: bool,
    ) -> None:
        self.real = real
        self.program = program
        self.extra_count = len(program.folded.extra_avals) if program else 0
        # For each result, whether the compiler chooses its sharding.
        self.chosen = chosen
        self.is_guess = is_guess
        self.variants: dict[SpreadArguments, tuple[Folded, object]] = {}
        self._compile_again = compile_again
        self._signature = signature

    def variant(self, spread: SpreadArguments) -> tuple[Folded, object] | None:
        """Returns the folded program and its executable for these arguments."""
        if self.program is None:
            return None
        if not spread:
            return self.program.folded, self.real
        if spread not in self.variants and (folded := self.program.refold(spread)):
            self.variants[spread] = folded, self._compile_again(folded)
        return self.variants.get(spread)

    def __getattr__(self, name: str) -> object:
        return getattr(self.real, name)

    def __reduce__(self) -> str:
        raise TypeError(
            "A program that was compiled under fake_mesh cannot be serialized, since "
            "it runs on one device. Use fake_devices or fake_pod."
        )

    def get_parameter_shardings(self) -> list[object]:
        return [each.to_proto() for each in self._signature.arguments]

    def get_output_shardings(self) -> list[object]:
        return [each.to_proto() for each in self._signature.results]

    def get_output_layouts(self) -> Sequence[object]:
        return self._without_extra(self.real.get_output_layouts())

    def get_output_memory_kinds(self) -> list[Sequence[object]]:
        return [self._without_extra(x) for x in self.real.get_output_memory_kinds()]

    def _without_extra(self, results: Sequence[object]) -> Sequence[object]:
        return results[: len(results) - self.extra_count]


def _compile(
    original: Callable[..., object],
    backend: object,
    module: object,
    devices: NDArray[np.object_],
    options: Any,
    host_callbacks: object,
    device_list: Sequence[jax.Device],
    *rest: object,
) -> object:
    program = program_of(module)
    if program is None:
        if not any_stand_in(device_list):
            return original(
                backend, module, devices, options, host_callbacks, device_list, *rest
            )
        if len(device_list) > 1:
            raise NotImplementedError(
                "fake_mesh can only compile what was lowered under it, for its CPU "
                "devices and with constant shapes. Use fake_devices."
            )
    build = options.executable_build_options
    for_arguments = build.allow_spmd_sharding_propagation_to_parameters
    for_results = build.allow_spmd_sharding_propagation_to_output
    is_open = len(device_list) > 1 and any((*for_arguments, *for_results))
    signature = propagation.propagate(module) if is_open else None
    is_guess = is_open and not (signature and program and program.uses_shardy)

    xla = private("lib", "xla_client")
    device = real_device(device_list[0])
    options.num_partitions = 1
    options.device_assignment = xla.DeviceAssignment.create(np.array([[device.id]]))
    build.allow_spmd_sharding_propagation_to_parameters = [False]
    build.allow_spmd_sharding_propagation_to_output = [False]

    def for_one_device(module: object, callbacks: object) -> object:
        alone = np.array([device]), options, callbacks, xla.DeviceList((device,))
        return original(backend, module, *alone, *rest)

    def compile_folded(folded: Folded) -> object:
        return for_one_device(folded.lowered.module, folded.lowered.host_callbacks)

    return FoldedExecutable(
        program,
        compile_folded(program.folded)
        if program
        else for_one_device(module, host_callbacks),
        compile_folded,
        signature or propagation.declared(module),
        [is_open and each for each in for_results],
        is_guess,
    )


def _build_call(original: Callable[..., Any], unloaded: Any) -> object:
    call = original(unloaded)
    if type(unloaded.xla_executable) is FoldedExecutable:
        call.__class__ = _call_type()
    return call


@functools.cache
def _call_type() -> type:
    class FoldedCall(private(_PXLA, "ExecuteReplicated")):  # type: ignore[misc]
        __slots__ = ()
        __call__ = _run

    return FoldedCall


def _run(call: Any, *args: object) -> list[object]:
    """Runs a program, and notes on its results what devices would hold."""
    executable = call.xla_executable
    execute = private(_PXLA, "ExecuteReplicated").__call__
    used: list[Any] = [x for i, x in enumerate(args) if i in call.kept_var_idx]
    used += call.mut.in_mut if call.mut else []
    for value, sharding in zip(used, call.in_handler.in_shardings, strict=True):
        if type(value) is jax.Ref and on_stand_ins(sharding):
            _make_replaceable(value)
    arrays = enumerate(map(mesh_array_in, used))
    spread = {i: x for i, x in arrays if x is not None and x.label.spread_axes}
    variant = executable.variant(
        tuple((i, array.label.spread_axes) for i, array in spread.items())
    )
    unknown = unknown_about(*used, spread_kept=bool(variant))
    if executable.is_guess:
        unknown |= {Aspect.SHARDING}
    folded, real = variant or executable.variant(()) or (None, executable.real)
    added = [array.by_device for array in spread.values()] if variant else []
    if folded and (added or folded.extra_avals):
        outputs = execute(_with_extras(call, folded, real, added), *args)
    else:
        outputs = execute(call, *args)

    count = len(outputs) - (len(folded.extra_avals) if folded else 0)
    results, extra = outputs[:count], iter(outputs[count:])
    written = results
    if call.mut:
        returned = iter(results)
        written = [next(returned) if i is None else used[i] for i in call.mut.out_mut]
    if unknown:
        chosen = executable.chosen[len(call.ordered_effects) :]
        for each, is_chosen in zip(written, chosen, strict=True):
            mark_unknown(each, unknown if is_chosen else unknown - {Aspect.SHARDING})
    for index, axes in folded.spread_results.items() if folded else ():
        by_device, differs = next(extra), next(extra)
        with jax.transfer_guard("allow"):
            if differs and (array := mesh_array_in(written[index])) is not None:
                array.spread_over(axes, by_device)
    return list(results)


def _with_extras(
    call: Any, folded: Folded, real: object, added: list[jax.Array]
) -> object:
    """Returns a call of `real`, which has more arguments and results than JAX knows."""
    alone = make_single_device_sharding(call._local_devices[0])
    handler_for = private(_PXLA, "global_aval_to_result_handler")
    extra = [handler_for(aval, alone, True) for aval in folded.extra_avals]
    changed = copy.copy(call)
    changed.xla_executable = real
    changed.has_host_callbacks = bool(folded.lowered.host_callbacks)
    changed.in_handler = lambda args: [*call.in_handler(args), *added]
    changed.out_handler = copy.copy(call.out_handler)
    changed.out_handler.handlers = call.out_handler.handlers + extra
    if call.mut:
        changed.mut = call.mut._replace(out_mut=call.mut.out_mut + [None] * len(extra))
    return changed


def _make_replaceable(ref: Any) -> None:
    """JAX's own array type cannot take a `MeshArray` as a Ref's next value."""
    if mesh_array_in(ref) is None:
        owner, name, held = ref._refs, "_buf", ref._refs._buf
        if hasattr(held, "_base_array"):
            owner, name, held = held, "_base_array", held._base_array
        setattr(owner, name, MeshArray(held, label_of(held)))


def _fast_path(original: Callable[..., Any], *fields: object) -> object:
    """jit's fast path is C++, and must see only the one device and its buffers."""
    data = original(*fields)
    executable = data.xla_executable
    if type(executable) is not FoldedExecutable:
        return data
    if executable.extra_count or executable.variants:
        return None
    return data._replace(
        xla_executable=executable.real,
        in_shardings=[buffer_sharding(each) for each in data.in_shardings],
        out_shardings=[buffer_sharding(each) for each in data.out_shardings],
    )


@contextlib.contextmanager
def executables_folded() -> Iterator[None]:
    unloaded = private(_PXLA, "UnloadedMeshExecutable")
    with (
        wrapped("compiler", "compile_or_get_cached", _compile),
        wrapped(unloaded, "build_unsafe_call", _build_call),
        wrapped(_PXLA, "MeshExecutableFastpathData", _fast_path),
    ):
        yield
