"""Reads the parts of a compiled executable, and joins them on other devices."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import Mesh, NamedSharding, Sharding

from faketools._errors import UnportableError
from faketools._jax.compiled.buffers import executable_of, returned
from faketools._jax.compiled.types import UnloadedMeshExecutable
from faketools._jax.names import private
from faketools._jax.releases import single_device_sharding
from faketools._util import wire


def without_jit(name: str) -> str:
    """Returns `step` for `jit(step)`, which is how JAX names its program."""
    return name[4:-1] if name.startswith("jit(") else name


def definition_of(compiled: jax.stages.Compiled) -> str:
    """Returns `name at file:line` of the outermost function, or "" if unknown."""
    info = getattr(compiled._executable, "_all_args_info", None)
    return str(info.debug_info.func_src_info) if info else ""


def platform(compiled: jax.stages.Compiled) -> str | None:
    """Returns the platform whose compiler has made it."""
    parts = getattr(compiled._executable, "_unloaded_executable", None)
    if parts and hasattr(parts.xla_executable, "stands_in_for"):
        return "cpu"
    return str(parts.backend.platform) if parts else None


def instructions(compiled: jax.stages.Compiled) -> list[dict[str, set[str]]]:
    """Returns the names of the instructions of each computation of each module."""
    executable = getattr(compiled._executable, "xla_executable", None)
    return [
        {c.name: {i.name for i in c.instructions()} for c in module.computations()}
        for module in (executable.hlo_modules() if executable else ())
    ]


def mesh_shapes(compiled: jax.stages.Compiled) -> list[dict[Hashable, int]]:
    """Returns the sizes of the axes of each mesh that the program's arrays lie on."""
    shardings = [
        sharding
        for side in ("_in_shardings", "_out_shardings")
        for sharding in getattr(compiled._executable, side, ())
    ]
    meshes = {s.mesh.shape_tuple: None for s in shardings if hasattr(s, "mesh")}
    return [dict(shape) for shape in meshes if shape]


def used_arguments(compiled: jax.stages.Compiled) -> dict[int, int]:
    """Maps each leaf of the arguments that is used to its place among those used."""
    parts, constants = executable_of(compiled), len(compiled._params.const_args)
    numbered = enumerate(sorted(parts.kept_var_idx))
    return {i - constants: number for number, i in numbered if i >= constants}


def formats(compiled: jax.stages.Compiled) -> tuple[list[Format], list[Format]]:
    """Returns `input_formats` and `output_formats` as flat lists, even with Refs."""
    parts, constants = executable_of(compiled), len(compiled._params.const_args)
    given = map(Format, parts.xla_in_layouts, parts.input_shardings)
    used = dict(zip(sorted(parts.kept_var_idx), given, strict=False))
    count = len(jax.tree.leaves(compiled.args_info))
    results = map(Format, parts.xla_out_layouts, parts.output_shardings)
    arguments = [used.get(constants + i, Format()) for i in range(count)]
    return arguments, returned(parts, results)


def assigned_devices(compiled: jax.stages.Compiled) -> list[jax.Device]:
    """Returns the devices in the order in which the program numbers them."""
    return list(executable_of(compiled).device_list)


def moved(sharding: Sharding, new_device: Mapping[jax.Device, jax.Device]) -> Sharding:
    """Returns `sharding` with each of its devices replaced."""
    devices = [new_device[device] for device in sharding._device_assignment]
    if isinstance(sharding, NamedSharding):
        mesh = sharding.mesh
        grid = np.array(devices).reshape(mesh.axis_sizes)
        return sharding.update(mesh=Mesh(grid, mesh.axis_names, mesh.axis_types))
    memory = sharding.memory_kind
    if len(devices) == 1:
        return single_device_sharding(devices[0], memory)
    tiling = getattr(sharding, "_hlo_sharding")  # noqa: B009
    result: Sharding = private.GSPMDSharding(devices, tiling, memory_kind=memory)
    return result


def reloaded(
    compiled: jax.stages.Compiled, devices: Sequence[jax.Device]
) -> jax.stages.Compiled:
    """`devices` must be distinct, as many as before and of one client, or XLA aborts.

    JAX's own `deserialize_and_load` passes no compile options, so XLA would keep the
    device assignment that is stored with the program.
    """
    parts = executable_of(compiled)
    client = devices[0].client
    device_list = private.DeviceList(tuple(devices))
    options = private.get_compile_options(
        num_replicas=1,
        num_partitions=len(devices),
        device_assignment=np.array([devices]),
        backend=client,
    )
    loaded = client.deserialize_executable(_serialized(parts), device_list, options)
    new_device = dict(zip(parts.device_list, devices, strict=True))
    parts = dataclasses.replace(
        parts,
        xla_executable=loaded,
        backend=client,
        device_list=device_list,
        input_shardings=[moved(s, new_device) for s in parts.input_shardings],
        output_shardings=[moved(s, new_device) for s in parts.output_shardings],
        committed=True,  # Or the next operation would take results off `devices`.
        pgle_profiler=None,
    )
    call = compiled._params
    # Closed-over constants, if JAX passes them as arguments, come first.
    constants = [
        jax.device_put(constant, sharding)
        for constant, sharding in zip(
            call.const_args, parts.input_shardings, strict=False
        )
    ]
    return jax.stages.Compiled(
        parts.load(),
        constants,
        compiled.args_info,
        compiled.out_tree,
        call.no_kwargs,
        call.in_types,
        call.out_types,
    )


def _serialized(parts: UnloadedMeshExecutable) -> bytes:
    if parts.host_callbacks:
        raise UnportableError(
            f"{parts.name} has a host callback (from jax.debug.print, "
            "jax.pure_callback, io_callback or the like), which points into this "
            "process and cannot be serialized. Take it out of the compiled function."
        )
    if parts.mut and parts.mut.in_mut:
        raise UnportableError(
            f"{parts.name} closes over a jax.Ref, which stays on its own devices and "
            "cannot be serialized. Pass the Ref as an argument."
        )
    try:
        payload: bytes = parts.xla_executable.serialize()
    except jax.errors.JaxRuntimeError as error:
        raise ValueError(
            f"{parts.name} cannot be serialized again ({error}). XLA can serialize "
            "some programs, such as those that sort, only until their first call: "
            "reload the executable before it has run."
        ) from None
    if parts.backend.platform == "cpu" and _lacks_machine_code(payload):
        raise ValueError(
            f"{parts.name} cannot be serialized again: it was itself deserialized, by "
            "a reload or from the persistent compilation cache, and XLA no longer has "
            "its machine code. Start from the executable that was first compiled."
        )
    return payload


def _lacks_machine_code(payload: bytes) -> bool:
    """XLA would load such a payload without complaint, and fail on the first call.

    It is a header and then a protocol buffer whose field 1 is XLA's CPU program. In
    that, field 6 lists the steps to run, each with its kind, and 8 is the code.
    """
    try:
        header_size, start = wire.varint(payload, 0)
        program = wire.Message(wire.Message(payload[start + header_size :]).string(1))
    except (LookupError, ValueError):  # A format of another release: let XLA judge.
        return False
    steps, code = program.string(6), program.string(8)
    return not code and (b"\n\x06kernel" in steps or b"\n\x04sort" in steps)
