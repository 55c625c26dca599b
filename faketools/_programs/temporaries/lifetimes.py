"""Follows the buffers of a compiled program from where they are made to their last use.

A compiled module lists its instructions in the order in which they run, and the
compiler has inserted every copy that it needs. So tuples and bitcasts only rename
buffers, and a loop updates its state in place. Time counts instructions, with the body
of each loop, branch and call in its caller's place.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from faketools._programs import hlo
from faketools._programs.hlo import Array, Computation, Instruction, Module

LAYOUT_ONLY = {"bitcast", "reshape", "transpose", "copy"}
_RENAMES = ("bitcast", "opt-barrier", "add-dependency", "domain")
# In `output_to_operand_aliasing`: `{result's index}: (operand, {its index})`.
_IN_PLACE = re.compile(r"\{([\d,]*)\}: \((\d+), \{\}\)")
_ON_THE_HOST = "S(5)"


class Site(NamedTuple):
    """An element of an instruction's result."""

    scope: Computation
    instruction: Instruction
    element: tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Buffer:
    """Some memory that is in use from the time `start` to the time `end`.

    Attributes:
        writes: What fills it, in order. There are several if it is updated in place.
        reads: The name of each JAX operation that reads it, with its scopes.
        copy_of: The buffer whose elements it holds in another order, if there is one.
        copies: The buffers that are copies of this one.
        part_of: The buffer that this one turned out to be, such as a loop's state.
    """

    array: Array
    start: float
    end: float
    writes: list[Site]
    reads: set[str] = dataclasses.field(default_factory=set)
    first_read: float = math.inf
    is_argument: bool = False
    copy_of: "Buffer | None" = None
    copies: list["Buffer"] = dataclasses.field(default_factory=list)
    part_of: "Buffer | None" = None

    def whole(self) -> "Buffer":
        return self if self.part_of is None else self.part_of.whole()

    def absorb(self, other: "Buffer") -> None:
        mine, other = self.whole(), other.whole()
        if mine is not other:
            other.part_of = mine
            mine.start = min(mine.start, other.start)
            mine.end = max(mine.end, other.end)
            mine.writes += other.writes
            mine.reads |= other.reads
            mine.copies += other.copies
            mine.is_argument |= other.is_argument


Value = tuple[Buffer, ...] | list["Value"]
"""The buffers that an array needs (a constant needs none), or a tuple's values."""


def buffers_of(value: Value) -> Iterator[Buffer]:
    if isinstance(value, tuple):
        yield from (each.whole() for each in value)
    else:
        for element in value:
            yield from buffers_of(element)


class Lifetimes:
    """The buffers of a module.

    Attributes:
        arguments: What the module takes, in order.
        result: What the module returns.
    """

    def __init__(self, module: Module) -> None:
        self.module = module
        self.now = 0
        self._made: dict[Buffer, None] = {}
        self._kinds: dict[str, set[str]] = {}
        entry = module.computations[module.entry]
        self.arguments = [
            self.allocate(Site(entry, each, ()), each.shape)
            for _, each in sorted(entry.parameters.items())
        ]
        for buffer in buffers_of(self.arguments):
            buffer.is_argument = True
        self.result = self._run(entry, self.arguments, "")

    def temporaries(self) -> list[Buffer]:
        results = set(buffers_of(self.result))
        return [
            each
            for each in self._made
            if not (each.part_of or each.is_argument or each in results)
        ]

    def _run(self, scope: Computation, arguments: list[Value], caller: str) -> Value:
        values: dict[str, Value] = {}
        for name, each in scope.items():
            self.now += 1
            operands = [values[operand] for operand in each.operands()]
            if each.opcode == "parameter":
                values[name] = arguments[int(each.inside)]
            elif each.opcode == "get-tuple-element":
                whole, index = operands[0], int(each.attributes["index"])
                values[name] = whole[index] if isinstance(whole, list) else whole
            elif each.opcode == "tuple":
                values[name] = operands
            elif each.opcode in _RENAMES:
                values[name] = operands[0]
            elif each.opcode == "constant":
                values[name] = ()
            else:
                operation = each.metadata().get("op_name") or caller
                values[name] = self._step(Site(scope, each, ()), operands, operation)
        return values[scope.root.name]

    def _step(self, site: Site, operands: list[Value], operation: str) -> Value:
        module, instruction = self.module, site.instruction
        if instruction.opcode == "while":
            for part in "condition", "body":
                state = self._run(module.called(instruction, part), operands, operation)
            _join(operands[0], state)
            self._hold(state)
            return operands[0]
        if instruction.opcode == "call":
            body = module.called(instruction, "to_apply")
            return self._run(body, operands, operation)
        if instruction.opcode == "conditional":
            self._hold(operands[0])
            first, *others = (
                self._run(module.computations[name], [operand], operation)
                for name, operand in zip(
                    instruction.callees(), operands[1:], strict=True
                )
            )
            for other in others:
                _join(first, other)
            return first
        for buffer in buffers_of(operands):
            buffer.reads.add(operation)
            buffer.first_read = min(buffer.first_read, self.now)
        self._hold(operands)
        result = self.compute(site, operands)
        changes = self.kinds(instruction) - LAYOUT_ONLY
        # A conversion that no JAX operation is named for is the compiler's own.
        is_copy = not changes or (changes == {"convert"} and not instruction.metadata())
        if is_copy and isinstance(result, tuple):
            for source, copy in zip(buffers_of(operands), result, strict=False):
                if copy is not source:
                    copy.copy_of = source
                    source.copies.append(copy)
        return result

    def kinds(self, instruction: Instruction) -> set[str]:
        """Returns an instruction's opcode, or those that a fusion is made of."""
        if instruction.opcode != "fusion":
            return {instruction.opcode}
        if instruction.name not in self._kinds:
            body = self.module.called(instruction, "calls").values()
            self._kinds[instruction.name] = {
                kind
                for each in body
                if each.opcode not in ("parameter", "tuple")
                for kind in self.kinds(each)
            }
        return self._kinds[instruction.name]

    def _hold(self, value: Value) -> None:
        for buffer in buffers_of(value):
            buffer.end = self.now

    def compute(self, site: Site, operands: list[Value]) -> Value:
        """Returns the result of an operation, which has just read its operands."""
        instruction = site.instruction
        opcode = instruction.opcode
        if opcode.endswith(("-done", "-update")) and operands:
            state = operands[0]
            if opcode.endswith("-update") or not isinstance(state, list):
                return state
            # A start gives its operands, its results and then any scratch space.
            if opcode != "all-reduce-done" or not instruction.shape.startswith("("):
                return state[0 if opcode in ("copy-done", "recv-done") else 1]
            return state
        result = self.allocate(site, instruction.shape)
        holds_operands = opcode.endswith("-start") and opcode != "all-reduce-start"
        if holds_operands and isinstance(result, list):
            held = 1 if opcode == "copy-start" else 0
            for buffer in buffers_of(result[held]):
                del self._made[buffer]
            result[held] = operands
        aliases = instruction.attributes.get("output_to_operand_aliasing", "")
        for index, operand in _IN_PLACE.findall(aliases):
            element = result
            for position in map(int, filter(None, index.split(","))):
                element = element[position] if isinstance(element, list) else element
            _join(operands[int(operand)], element)
        return result

    def allocate(self, site: Site, shape: str) -> Value:
        if shape.startswith("("):
            return [
                self.allocate(site._replace(element=(*site.element, i)), element)
                for i, element in enumerate(hlo.elements(shape))
            ]
        arrays = [] if _ON_THE_HOST in shape else hlo.arrays(shape)
        made = tuple(Buffer(each, self.now, self.now, [site]) for each in arrays)
        self._made.update(dict.fromkeys(made))
        return made


def _join(first: Value, second: Value) -> None:
    """Notes that two values of one shape lie in the same memory."""
    if isinstance(first, list) and isinstance(second, list):
        for pair in zip(first, second, strict=False):
            _join(*pair)
    else:
        for one, other in zip(buffers_of(first), buffers_of(second), strict=False):
            one.absorb(other)


def alive_at_the_peak(sizes: dict[Buffer, int]) -> list[Buffer]:
    changes = sorted(
        change
        for buffer, size in sizes.items()
        for change in ((buffer.start, False, size), (buffer.end, True, -size))
    )
    totals = itertools.accumulate(size for _, _, size in changes)
    _, (time, _, _) = max(
        zip(totals, changes, strict=True),
        key=lambda pair: pair[0],
        default=(0, (0, False, 0)),
    )
    return [each for each in sizes if each.start <= time <= each.end]
