"""Recovers the element type that a program asks of a collective compiled for a CPU.

XLA's CPU backend has no collectives for bfloat16 or 8-bit floats. It converts their
operands to a wider type and their results back, which an accelerator does not. Those
conversions differ from the program's own in that no JAX operation is named for them.
"""

import re
from collections.abc import Iterator

from faketools._programs import hlo
from faketools._programs.hlo import Array, Computation, Instruction, Module

_REARRANGES = ("bitcast", "broadcast", "copy", "reshape")
_REDUCTIONS = ("all-reduce", "reduce-scatter")
_NARROW = re.compile(r"bf16|f[468]e\w+")


def as_asked(
    module: Module, collective: Instruction, scope: Computation
) -> list[Array]:
    """Returns the results of `collective`, with the types that they had at first."""
    results, operands = hlo.arrays(collective.shape), collective.operands()
    if not any(map(_NARROW.fullmatch, module.dtypes)):
        return results
    users: list[list[Instruction]] = [[] for _ in results]
    if collective.shape.startswith("("):
        for user in scope.users[collective.name]:
            if user.opcode == "get-tuple-element":
                users[int(user.attributes["index"])].append(user)
    else:
        users = [[collective]]
    asked = []
    for result, operand, values in zip(results, operands, users, strict=False):
        after = {t for v in values for t in _types_after(module, scope, v)}
        dtype = after.pop() if len(after) == 1 else None
        # Where the program itself widens the result, XLA drops both conversions. It
        # keeps them after a sum, whose operand may on the other hand never be narrow.
        if dtype is None and collective.opcode not in _REDUCTIONS:
            dtype = _type_before(module, scope, scope[operand])
        is_narrow = dtype and _NARROW.fullmatch(dtype)
        asked.append(result._replace(dtype=dtype) if dtype and is_narrow else result)
    return asked + results[len(asked) :]


def _is_xlas_conversion(instruction: Instruction) -> bool:
    return (
        instruction.opcode == "convert"
        and instruction.name.partition(".")[0] == "convert"
        and "convert_element_type" not in instruction.metadata().get("op_name", "")
    )


def _types_after(
    module: Module, scope: Computation, value: Instruction
) -> Iterator[str | None]:
    """Yields the type to which XLA converts `value` at each use, or else None."""
    for user in scope.users[value.name]:
        if _is_xlas_conversion(user):
            yield hlo.arrays(user.shape)[0].dtype
        elif user.opcode in (*_REARRANGES, "transpose") and user is not scope.root:
            yield from _types_after(module, scope, user)
        elif user.opcode == "fusion":
            body = module.called(user, "calls")
            inner = body.parameters[user.operands().index(value.name)]
            yield from _types_after(module, body, inner)
        else:
            yield None


def _type_before(module: Module, scope: Computation, value: Instruction) -> str | None:
    """Returns the type from which XLA has converted `value`, if it has."""
    callers: list[tuple[Computation, Instruction]] = []
    while not _is_xlas_conversion(value) or value.metadata():
        is_xlas_transpose = value.opcode == "transpose" and not value.metadata()
        if value.opcode in _REARRANGES or is_xlas_transpose:
            value = scope[value.operands()[0]]
        elif value.opcode == "fusion":
            callers.append((scope, value))
            scope = module.called(value, "calls")
            value = scope.root
        elif value.opcode == "parameter" and callers:
            scope, fusion = callers.pop()
            value = scope[fusion.operands()[int(value.inside)]]
        else:
            return None
    return hlo.arrays(scope[value.operands()[0]].shape)[0].dtype
