"""Runs a folded executable, and notes on its results what the devices would hold."""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from faketools._hardware.devices import buffer_sharding, on_stand_ins
from faketools._jax.compiled.types import Call, FastPath, UnloadedMeshExecutable
from faketools._jax.hooks.launching import on_load
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names, private
from faketools._jax.releases import single_device_sharding
from faketools._jax.unknowns import Aspect
from faketools._mesh.array import (
    COPIES_WERE_FOLDED,
    MeshArray,
    label_of,
    mark_unknown,
    mesh_array_in,
    unknown_about,
)
from faketools._mesh.assembly import spread_over
from faketools._mesh.executables import FoldedExecutable, Variant
from faketools._mesh.lowering import Doubt
from faketools._mesh.placement import changes_devices


@contextlib.contextmanager
def calling_folded() -> Iterator[None]:
    with (
        on_load(_build_call, runtime=True),
        wrapped(Names.FastPathData, _fast_path),
    ):
        yield


def _fast_path(original: Callable[..., FastPath], *fields: object) -> FastPath | None:
    """jit's fast path is C++, and must see only the one device and its buffers."""
    data = original(*fields)
    executable: object = data.xla_executable
    if not isinstance(executable, FoldedExecutable):
        return data
    if executable.needed_python:
        return None
    return data._replace(
        xla_executable=executable.plain.executable,
        in_shardings=[buffer_sharding(each) for each in data.in_shardings],
        out_shardings=[buffer_sharding(each) for each in data.out_shardings],
    )


def _build_call(
    original: Callable[..., Call], unloaded: UnloadedMeshExecutable
) -> Call:
    call = original(unloaded)
    if isinstance(unloaded.xla_executable, FoldedExecutable):
        call.__class__ = _call_type()
    return call


@functools.cache
def _call_type() -> type:
    base = private.Launcher
    return type("FoldedCall", (base,), {"__slots__": (), "__call__": _run})


def _run(call: Call, *args: object) -> list[object]:
    executable: FoldedExecutable = call.xla_executable
    used = [x for i, x in enumerate(args) if i in call.kept_var_idx]
    used += call.mut.in_mut if call.mut else []
    has_moved = False
    for value, sharding in zip(used, call.in_handler.in_shardings, strict=True):
        if type(value) is jax.Ref and on_stand_ins(sharding):
            _make_replaceable(value)
        has_moved = has_moved or changes_devices(value, sharding)
    arrays = enumerate(map(mesh_array_in, used))
    spread = {i: x for i, x in arrays if x is not None and x.label.spread_axes}
    variant = executable.variant(
        tuple((i, x.label.spread_axes) for i, x in spread.items())
    )
    unknown = unknown_about(*used)
    if Aspect.COPIES in unknown and executable.program.host_calls:
        raise NotImplementedError(
            "This program has a callback or an assertion, and fake_mesh does not know "
            f"the value of one of its arguments: {COPIES_WERE_FOLDED}."
        )
    if executable.decisions.is_guess:
        unknown |= {Aspect.SHARDING}

    added, tokens = [x.by_device for x in spread.values()], len(call.ordered_effects)
    to_delete = _buffers_to_delete(used, [i - tokens for i in variant.to_delete])
    results, extra = _execute(call, variant, args, added)
    for buffer in to_delete:
        buffer.delete()
    # The transfer guard sees a move only in Python, and may be on in a later call.
    executable.needed_python = bool(added or extra or variant.to_delete or has_moved)

    # The program's outputs are its results and the new values of its Refs.
    outputs = results
    if call.mut:
        returned = iter(results)
        outputs = [next(returned) if i is None else used[i] for i in call.mut.out_mut]
    if unknown:
        for each, is_chosen in zip(outputs, executable.chosen[tokens:], strict=True):
            mark_unknown(each, unknown if is_chosen else unknown - {Aspect.SHARDING})
    with jax.transfer_guard("allow"):
        doubt = variant.folded.doubt
        if doubt is not Doubt.NONE and extra.pop():
            for index, each in enumerate(outputs, tokens):
                if doubt is Doubt.ALL or executable.decisions.exchanged(index):
                    mark_unknown(each, frozenset({Aspect.COPIES}))
        spreads = variant.folded.spread_results, extra[::2], extra[1::2]
        for (index, axes), by_device, differs in zip(*spreads, strict=True):
            if differs and (array := mesh_array_in(outputs[index])) is not None:
                spread_over(array, axes, by_device)
    return results


def _buffers_to_delete(
    used: Sequence[object], donated: Sequence[int]
) -> list[jax.Array]:
    """An argument that is not on the mesh yet is copied there, and so survives."""
    if not donated:
        return []
    buffers = [None if x is None else x.buffer for x in map(mesh_array_in, used)]
    uses = collections.Counter(map(id, buffers))
    found = {i: buffer for i in donated if (buffer := buffers[i]) is not None}
    for index, buffer in found.items():
        if uses[id(buffer)] > 1:
            raise jax.errors.JaxRuntimeError(
                "INVALID_ARGUMENT: Attempt to donate a buffer that the same call uses "
                f"twice, as flattened argument {index} and another. Copy one of them."
            )
    return list(found.values())


def _execute(
    call: Call, variant: Variant, args: Sequence[object], added: Sequence[object]
) -> tuple[list[object], list[jax.Array]]:
    """Passes arguments, and returns results, beyond those that JAX knows of."""
    execute = private.Launcher.__call__
    extra_avals = variant.folded.extra_avals
    if not added and not extra_avals:
        return execute(call, *args), []
    alone = single_device_sharding(call._local_devices[0])
    handler_for = private.global_aval_to_result_handler
    extra = [handler_for(aval, alone, True) for aval in extra_avals]
    changed: Any = copy.copy(call)
    changed.xla_executable = variant.executable
    changed.has_host_callbacks = bool(variant.folded.callbacks)
    changed.in_handler = lambda args: [*call.in_handler(args), *added]
    changed.out_handler = copy.copy(call.out_handler)
    changed.out_handler.handlers = call.out_handler.handlers + extra
    if call.mut:
        out_mut: Any = (*call.mut.out_mut, *[None] * len(extra))
        changed.mut = call.mut._replace(out_mut=out_mut)
    outputs = execute(changed, *args)
    count = len(outputs) - len(extra)
    return outputs[:count], outputs[count:]


def _make_replaceable(ref: jax.Ref) -> None:
    """JAX's own array type cannot take a `MeshArray` as a Ref's next value."""
    if mesh_array_in(ref) is None:
        owner, name, held = ref._refs, "_buf", ref._refs._buf
        if hasattr(held, "_base_array"):
            owner, name, held = held, "_base_array", held._base_array
        setattr(owner, name, MeshArray(held, label_of(held)))
