"""Finds how many times the body of a compiled loop runs."""

import operator
import re

from faketools._programs.hlo import Computation, Instruction, Module

_KNOWN = re.compile(r'"known_trip_count":\{(?:"n":"(\d+)")?\}')
_TESTS = {"LT": operator.pos, "LE": lambda limit: limit + 1}


def trip_count(module: Module, loop: Instruction, scope: Computation) -> int | None:
    """Returns None unless the count is the same whatever the program's inputs."""
    if known := _KNOWN.search(loop.attributes.get("backend_config", "")):
        return int(known[1] or 0)
    try:
        return _counted(module, loop, scope)
    except (LookupError, ValueError):  # It is not of that form.
        return None


def _counted(module: Module, loop: Instruction, scope: Computation) -> int:
    """Reads `for (i = start; i < limit; i += step)`, on which a TPU notes no count."""
    condition, body = module.called(loop, "condition"), module.called(loop, "body")
    counter, limit = _operands(condition, condition.root, "compare")
    index = _carried(condition, counter)
    initial = _operands(scope, scope[loop.operands()[0]], "tuple")
    updated = _operands(body, body.root, "tuple")
    old, step = _operands(body, updated[index], "add")

    def value(instruction: Instruction, inside: Computation) -> int:
        """Reads a constant, which the loop may carry from turn to turn unchanged."""
        if instruction.opcode == "constant":
            return int(instruction.inside)
        position = _carried(inside, instruction)
        if _carried(body, updated[position]) != position:
            raise ValueError("it changes")
        return _constant(initial[position])

    if _carried(body, old) != index or value(step, body) < 1:
        raise ValueError("it does not count up")
    stop = _TESTS[condition.root.attributes["direction"]](value(limit, condition))
    return len(range(_constant(initial[index]), stop, value(step, body)))


def _operands(scope: Computation, user: Instruction, opcode: str) -> list[Instruction]:
    """Returns the operands of what must be an `opcode`, seen through copies."""
    user = _original(scope, user)
    if user.opcode != opcode:
        raise ValueError(f"it is not a {opcode}")
    return [_original(scope, scope[name]) for name in user.operands()]


def _original(scope: Computation, value: Instruction) -> Instruction:
    while value.opcode in ("copy", "copy-start", "copy-done"):
        value = scope[value.operands()[0]]
    return value


def _carried(scope: Computation, value: Instruction) -> int:
    """Returns which element of the loop's state `value` is."""
    (state,) = _operands(scope, value, "get-tuple-element")
    if state.opcode != "parameter":
        raise ValueError("it is not part of the state")
    return int(value.attributes["index"])


def _constant(value: Instruction) -> int:
    if value.opcode != "constant":
        raise ValueError("it is not a constant")
    return int(value.inside)
