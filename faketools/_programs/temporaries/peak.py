"""Lists the temporaries that a program holds when it needs the most memory."""

import dataclasses

from faketools._programs.hlo import Module
from faketools._programs.sources import own_line
from faketools._programs.temporaries import lifetimes, origins
from faketools._programs.temporaries.assignment import Place, Slot
from faketools._programs.temporaries.lifetimes import Buffer

# The scopes that JAX gives the two passes of `grad`.
_FORWARD, _BACKWARD = "jvp(", "transpose("


@dataclasses.dataclass(frozen=True)
class Temporary:
    """A buffer that is alive at a program's peak, and is no argument or result.

    Attributes:
        bytes: What it takes on one device.
        shape: Its shape on one device.
        dtype: Its element type, as XLA spells it: `f32`, `s32`.
        source: The `file:line` that computes it, if that is known.
        op_name: The JAX operation that computes it, with its scopes, or "".
        saved_for_backward: Whether the forward pass of a gradient makes it, and the
            backward pass reads it. `jax.checkpoint` can recompute such a buffer.
    """

    bytes: int
    shape: tuple[int, ...]
    dtype: str
    source: str | None
    op_name: str
    saved_for_backward: bool


def sizes_as_compiled(
    module: Module, slots: dict[Place, Slot] | None
) -> dict[Buffer, int]:
    """Sizes the temporaries by XLA's assignment, or without one by their shapes."""
    buffers = lifetimes.Lifetimes(module).temporaries()
    if slots is None:
        return {each: each.array.bytes for each in buffers}
    sizes: dict[Buffer, int] = {}
    latest: dict[Slot, Buffer] = {}
    for each in buffers:
        found = (
            slots.get((site.instruction.name, site.element)) for site in each.writes
        )
        if slot := next(filter(None, found), None):
            earlier = latest.get(slot)
            if earlier and earlier.end >= each.start:  # This one overwrites it.
                each.end = max(each.end, earlier.end)
                earlier.end = max(earlier.start, each.start - 0.5)
            sizes[each], latest[slot] = slot.size, each
    return sizes


def described(module: Module, sizes: dict[Buffer, int]) -> tuple[Temporary, ...]:
    """Returns those of the buffers that are alive at the peak, the largest first."""
    alive = [each for each in lifetimes.alive_at_the_peak(sizes) if sizes[each]]
    alive.sort(key=lambda each: -sizes[each])
    return tuple(_described(module, each, sizes[each]) for each in alive)


def _described(module: Module, buffer: Buffer, size: int) -> Temporary:
    # A loop's state starts as a copy too, but is then overwritten.
    original = buffer
    while original.copy_of and len(original.writes) == 1:
        original = original.copy_of.whole()
    # That state may start as zeros, and is named for what the first loop puts in it.
    writes = original.writes[1:2] + original.writes[:1] + original.writes[2:]
    makers = (origins.namesake(module, each) for each in writes)
    maker = next(filter(None, makers), None)
    name = maker.metadata().get("op_name", "") if maker else ""
    reads = _reads(buffer)
    backward = {each for each in reads if _BACKWARD in each}
    is_forward = any(_FORWARD in each for each in (name, *(reads - backward)))
    is_saved = bool(backward) and is_forward and _BACKWARD not in name
    if maker is None and len(writes) == 1:
        *_, first = origins.chain(module, writes[0])
        if first.opcode == "parameter" and (path := first.metadata().get("op_name")):
            name, is_saved = f"copy of {path}", False  # An argument, gathered perhaps.
    source = own_line(module.stack(maker)) if maker else None
    array = buffer.array
    return Temporary(size, array.shape, array.dtype, source, name, is_saved)


def _reads(buffer: Buffer) -> set[str]:
    """Returns the operations that read a buffer, or a copy that is only read."""
    copies = (each for each in buffer.copies if len(each.whole().writes) == 1)
    return buffer.reads.union(*map(_reads, copies))
