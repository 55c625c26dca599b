"""Reads from XLA's buffer assignment where each temporary of a program lies.

The CPU's compiler gives the assignment with its memory statistics. A plugin's does not,
as PJRT's C interface has no field for it, but the GPU's saves it in the executable. The
only other way to it is `--xla_dump_to`, which writes files and compiles again.

The numbers below are those of fields in XLA's xla/service/hlo.proto.
"""

from typing import NamedTuple

import jax

from faketools._jax.compiled.types import LoadedExecutable
from faketools._util import wire
from faketools._util.wire import Message

_HOST_MEMORY = 5
_GPU_PROGRAM = b"xla.gpu.GpuExecutableProto"


Place = tuple[str, tuple[int, ...]]
"""An instruction's name, and the index of an element of its result."""


class Slot(NamedTuple):
    """Some bytes of one of the blocks of memory that hold temporaries."""

    block: int
    offset: int
    size: int


def slots_of(executable: LoadedExecutable, platform: str) -> dict[Place, Slot] | None:
    """Returns None if this compiler, or this release of it, does not tell."""
    stats = executable.get_compiled_memory_stats()
    try:
        if data := stats.serialized_buffer_assignment_proto:
            module = executable.hlo_modules()[0].as_serialized_hlo_module_proto()
            return _read(Message(data), Message(module))
        return None if platform == "tpu" else _read(*_of_gpu(executable.serialize()))
    except (LookupError, ValueError, jax.errors.JaxRuntimeError):
        return None


def _of_gpu(serialized: bytes) -> tuple[Message, Message]:
    """Returns the buffer assignment and the HLO module in a saved GPU executable."""
    header_size, start = wire.varint(serialized, 0)
    # A file's first record names its message, and the others are parts of that.
    _, program, *_ = wire.records(serialized[start + header_size :])
    title, *_, rest = wire.records(program)
    if Message(title).string(1) != _GPU_PROGRAM:
        raise ValueError("it is not a GPU's program")
    fields = Message(rest)
    return Message(fields.string(2)), Message(Message(fields.string(1)).string(1))


def _read(assignment: Message, module: Message) -> dict[Place, Slot] | None:
    slots = {
        each.integer(1): Slot(block.integer(1), each.integer(2), each.integer(3))
        for block in assignment.messages(3)
        # The others are for each thread, arguments, results, constants and the host.
        if not any(map(block.integer, (3, 5, 7, 12)))
        and block.integer(8) != _HOST_MEMORY
        for each in block.messages(9)
    }
    places, found = _places(module), {}
    for buffer in assignment.messages(1):
        if slot := slots.get(buffer.integer(1)):
            defined_at = Message(buffer.string(3))
            name, index = places[defined_at.integer(4)]
            found[name, (*index, *wire.varints(defined_at.string(3)))] = slot
    return found or None


def _places(module: Message) -> dict[int, Place]:
    """Returns where the module's text shows each instruction's result, by its id."""
    bodies = {each.integer(5): list(each.messages(2)) for each in module.messages(3)}
    instructions = [each for body in bodies.values() for each in body]
    places: dict[int, Place] = {
        each.integer(35): (each.string(1).decode(), ()) for each in instructions
    }
    for start in instructions:
        if start.string(2) == b"async-start":
            # The text has no line for what it calls, whose result is its element 1.
            for each in bodies[next(wire.varints(start.string(38)))]:
                places[each.integer(35)] = start.string(1).decode(), (1,)
    return places
