"""Turns all of the patches on together, and says what they leave unknown."""

import contextlib
import functools
import weakref
from collections.abc import Iterator

import jax

from faketools._hardware import devices, partitioner
from faketools._jax import unknowns
from faketools._jax.names import private
from faketools._jax.unknowns import Aspect
from faketools._mesh import (
    array,
    assembly,
    calls,
    executables,
    live,
    lowering,
    placement,
)
from faketools._util.shared_patch import SharedPatch


@contextlib.contextmanager
def _apply(fold: lowering.Fold) -> Iterator[None]:
    _register(fold)
    with (
        devices.posing(),
        placement.placement_on_stand_ins(),
        assembly.assembly_on_stand_ins(),
        lowering.lowering_folded(fold),
        executables.compiling_folded(),
        calls.calling_folded(),
        live.counted_by_device(),
    ):
        yield


# They change nothing for the devices of any other client.
PATCHES: SharedPatch[lowering.Fold] = SharedPatch(_apply)


@functools.cache
def _register(fold: lowering.Fold) -> None:
    array.register_array_type(functools.partial(_keep_usable, fold))
    # An array on stand-ins may be moved to real devices at any later time.
    handlers = private.shard_arg_handlers
    handlers[array.MeshArray] = placement.shard_buffers
    unknowns.register(_why_unknown)


_outlived: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def _keep_usable(fold: lowering.Fold, used: array.MeshArray) -> None:
    """An array that is used after its fake has ended has the patches while it lives."""
    if len(PATCHES.settings()) <= len(_outlived) and id(used) not in _outlived:
        _outlived[id(used)] = used
        undo = contextlib.ExitStack()
        undo.enter_context(PATCHES.on(fold))
        weakref.finalize(used, undo.close)


def _why_unknown(subject: object, aspect: Aspect) -> str | None:
    if isinstance(subject, jax.stages.Lowered | jax.stages.Compiled):
        return _why_unknown_of_program(subject, aspect)
    found = array.mesh_array_in(subject)
    if found is None:
        return None
    if (
        aspect in (Aspect.COPIES, Aspect.VALUES)
        and Aspect.COPIES in found.label.unknown
    ):
        return array.COPIES_WERE_FOLDED
    if aspect is Aspect.SHARDING and aspect in found.label.unknown:
        return _SHARDING_WAS_GUESSED
    return None


_SHARDING_WAS_GUESSED = (
    "the compiler chooses this sharding on Auto axes, and on this JAX fake_mesh cannot "
    "ask it about so many devices. Use JAX 0.12 or later, or a smaller mesh"
)


def _why_unknown_of_program(
    program: jax.stages.Lowered | jax.stages.Compiled, aspect: Aspect
) -> str | None:
    if isinstance(program, jax.stages.Lowered):
        module = program._lowering.stablehlo()
        if aspect is not Aspect.COMPILED or lowering.program_of(module) is None:
            return None
        count = module.operation.attributes["mhlo.num_partitions"]
        return partitioner.refusal(private.ir.IntegerAttr(count).value)
    executable = getattr(program._executable, "xla_executable", None)
    if not isinstance(executable, executables.FoldedExecutable):
        return None
    if aspect is Aspect.SHARDING and executable.decisions.is_guess:
        return _SHARDING_WAS_GUESSED
    return executable.decisions.refusal if aspect is Aspect.COMPILED else None
