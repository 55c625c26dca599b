"""Walks back from a compiled value, through fusions, to the operations that made it."""

from collections.abc import Iterator

from faketools._programs.hlo import Computation, Instruction, Module
from faketools._programs.temporaries.lifetimes import Site

# The operations that only move data, and which of their operands that is.
MOVES = dict.fromkeys(
    (
        *("bitcast", "reshape", "transpose", "copy", "broadcast", "reverse", "pad"),
        *("slice", "dynamic-slice", "gather", "concatenate"),
        *("all-gather", "all-to-all", "collective-permute"),
    ),
    0,
) | {"dynamic-update-slice": 1}


def chain(module: Module, site: Site) -> Iterator[Instruction]:
    """Yields a value's instruction, and while that only moves or converts, its input's.

    A fusion comes just before its root.
    """
    scope, value, index = site
    callers: list[tuple[Computation, Instruction]] = []
    while True:
        yield value
        opcode, operands = value.opcode.removesuffix("-start"), value.operands()
        if opcode != value.opcode:
            index = index[1:]
        if opcode == "fusion" and "calls" in value.attributes:
            callers.append((scope, value))
            scope = module.called(value, "calls")
            value = scope.root
        elif opcode == "parameter" and callers:
            scope, fusion = callers.pop()
            value = scope[fusion.operands()[int(value.inside)]]
        elif opcode == "get-tuple-element":
            value, index = scope[operands[0]], (int(value.attributes["index"]), *index)
        elif index and (opcode == "tuple" or opcode in MOVES):
            value, index = scope[operands[min(index[0], len(operands) - 1)]], index[1:]
        elif opcode in MOVES or opcode == "convert":
            value = scope[operands[MOVES.get(opcode, 0)]]
        else:
            return


def namesake(module: Module, site: Site) -> Instruction | None:
    """Returns the instruction whose line tells a user best what a value is.

    That is the one which computed its elements, or else the last that has a line. So
    what a scan stacks is named for the layer's operation, and not for the scan.
    """
    named = [each for each in chain(module, site) if module.stack(each)]
    if not named:
        return None
    moved = named[-1].opcode in (*MOVES, "fusion", "get-tuple-element", "while")
    return named[0] if moved or named[-1].opcode == "constant" else named[-1]
