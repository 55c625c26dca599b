"""Reads the text of a compiled XLA program, in time linear in its length.

Text is the one form that shows an instruction's attributes on every backend. An
instruction is `%name = shape opcode(operands), attribute=value, ...`, and a value may
span lines. Users choose names and strings, so nothing is ever decided by those. Nothing
is skipped: text that fits no rule is an error.
"""

import codecs
import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from faketools._jax.compiled.operations import Frame

_STRING = r'"(?:[^"\\]++|\\.)*+"'
QUOTED = rf"{_STRING}|'[^'\n]*+'"
# Each of these matches up to and including the next character that gives structure.
_NEXT_MARK = re.compile(rf"""(?:[^"'()\[\]{{}},\n]++|{QUOTED})*+(.|\Z)""", re.DOTALL)
_NEXT_BRACE = re.compile(rf'(?:[^"{{}}]++|{_STRING})*+([{{}}])', re.DOTALL)
# These can hold a user's text unescaped, in which only braces and strings must pair up.
_FREE_TEXT = ("frontend_attributes", "backend_config", "metadata")
_CLOSING = {"(": ")", "[": "]", "{": "}"}

_SPACE = re.compile(r"\s*")
_LINE_END = re.compile(r" *(?:\n|\Z)")
_MODULE = re.compile(r"HloModule [^\s,]+")
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
_TABLE = re.compile(rf"({'|'.join(_TABLES)})\n")
_TABLE_ROW = re.compile(rf"(\d+) ({_STRING}|\{{[\w= ]*\}})\n")
_COMPUTATION = re.compile(r"(ENTRY )?%?([^\s(=]+)(?: \(.*\) -> .*)? \{\n")
_COMPUTATION_END = re.compile(r"\}")
_NAME = re.compile(r"(ROOT )?%?([^\s=]+) = ")
_PLAIN_SHAPE = re.compile(r"\w+\[[^\]\n]*\](?:\{[^{}\n]*\})?(?= )")
_WORD = re.compile(r"\w*")
_OPCODE = re.compile(r" ([a-z][\w-]*)(?=\()")
_ATTRIBUTE = re.compile(r", ([\w-]+)=")
# Most instructions and attributes nest no brackets, and are read in one match.
_FLAT = r"""[^"'()\[\]{}\n]"""
_FLAT_INSTRUCTION = re.compile(
    rf"({_PLAIN_SHAPE.pattern}){_OPCODE.pattern}\(({_FLAT}*+)\)"
)
_FLAT_ATTRIBUTE = re.compile(
    rf", (?!device_ids=)([\w-]+)=([\w%.-]++|\{{(?:{_FLAT}++|{_STRING})*+\}})(?=, |\n)"
)
_FLAT_OPERANDS = re.compile(r"%?[\w.-]++(?:, %?[\w.-]++)*+")
_FIELD = re.compile(rf"(\w+)=({_STRING}|\w+)")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,<= ]*)\]")
_CALLS = (
    "calls",
    "to_apply",
    "body",
    "condition",
    "true_computation",
    "false_computation",
    "branch_computations",
    "called_computations",
)


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def bits(self) -> int:
        """The size of one element."""
        width = re.search(r"\d+", self.dtype)
        return int(width[0]) if width else 8

    @property
    def bytes(self) -> int:
        return (math.prod(self.shape) * self.bits + 7) // 8


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    inside: str
    """What stands between the parentheses: operands, a constant or a number."""
    attributes: dict[str, str]

    def callees(self) -> list[str]:
        found = (value for key, value in self.attributes.items() if key in _CALLS)
        return [name for names in found for name in re.findall(r"[^\s,{}%]+", names)]

    def operands(self) -> list[str]:
        if self.opcode in ("constant", "parameter"):
            return []
        if _FLAT_OPERANDS.fullmatch(self.inside):
            return self.inside.replace("%", "").split(", ")
        parts = _pieces(re.sub(r"/\*.*?\*/", "", self.inside))
        return [part.split()[-1].lstrip("%") for part in parts]

    def metadata(self) -> dict[str, str]:
        fields = _FIELD.findall(self.attributes.get("metadata", ""))
        return {key: _unescaped(value) for key, value in fields}


class Computation(dict[str, Instruction]):
    """The instructions of one function of a module, by name and in order."""

    root: Instruction

    @functools.cached_property
    def users(self) -> dict[str, list[Instruction]]:
        """The instructions that take each instruction as an operand."""
        users: dict[str, list[Instruction]] = {name: [] for name in self}
        for instruction in self.values():
            for name in dict.fromkeys(instruction.operands()):
                users[name].append(instruction)
        return users

    @functools.cached_property
    def parameters(self) -> dict[int, Instruction]:
        return {int(i.inside): i for i in self.values() if i.opcode == "parameter"}


@dataclasses.dataclass
class Module:
    attributes: dict[str, str]
    entry: str = ""
    computations: dict[str, Computation] = dataclasses.field(default_factory=dict)
    tables: dict[str, dict[int, str]] = dataclasses.field(default_factory=dict)

    @property
    def device_count(self) -> int:
        counts = "num_partitions", "replica_count"
        return math.prod(int(self.attributes.get(name, 1)) for name in counts)

    @functools.cached_property
    def dtypes(self) -> set[str]:
        """The element types of all instructions."""
        shapes = {i.shape for each in self.computations.values() for i in each.values()}
        return {dtype for shape in shapes for dtype, _ in _ARRAY.findall(shape)}

    def called(self, instruction: Instruction, attribute: str) -> Computation:
        return self.computations[instruction.attributes[attribute].lstrip("%")]

    def stack(self, instruction: Instruction) -> list[Frame]:
        """Returns the Python calls that an instruction comes from, innermost first."""
        metadata = instruction.metadata()
        files, _, locations, frames = (self.tables.get(name, {}) for name in _TABLES)
        # XLA prints parents one too high, which the first frame, having none, shows.
        offset = _field(frames.get(1, ""), "parent_frame_id")
        stack, frame = [], int(metadata.get("stack_frame_id", 0))
        while frame in frames:
            location = locations.get(_field(frames[frame], "file_location_id"), "")
            if file := files.get(_field(location, "file_name_id")):
                stack.append(Frame(_unescaped(file), _field(location, "line")))
            frame = min(_field(frames[frame], "parent_frame_id") - offset, frame - 1)
        if "source_file" in metadata and "source_line" in metadata:
            stack.append(Frame(metadata["source_file"], int(metadata["source_line"])))
        return stack


def parse(text: str) -> list[Module]:
    """Returns the modules in `text`; raises `ValueError` if it is not all HLO."""
    reader, modules = _Reader(text), []
    while reader.has_more():
        modules.append(reader.module())
    if not modules or not all(module.entry for module in modules):
        raise ValueError("its text is not an HLO module with an entry computation")
    return modules


class _Reader:
    """A position in the text. Each method consumes what it is named for, or raises."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def has_more(self) -> bool:
        self._take(_SPACE)
        return self._at < len(self._text)

    def module(self) -> Module:
        self._need(_MODULE)
        module = Module(self._attributes())
        while self.has_more() and not _MODULE.match(self._text, self._at):
            if title := self._take(_TABLE):
                table = module.tables[title[1]] = {}
                while row := self._take(_TABLE_ROW):
                    table[int(row[1])] = row[2]
                continue
            is_entry, name = self._need(_COMPUTATION).groups()
            module.computations[name] = self._computation()
            if is_entry:
                module.entry = name
        return module

    def _computation(self) -> Computation:
        computation, root = Computation(), None
        while not (self.has_more() and computation and self._take(_COMPUTATION_END)):
            is_root, name = self._need(_NAME).groups()
            if name in computation:
                self._fail()
            flat = self._take(_FLAT_INSTRUCTION)
            shape, opcode, inside = flat.groups() if flat else self._operation()
            computation[name] = Instruction(
                name, shape, opcode, inside, self._attributes()
            )
            root = name if is_root else root
        computation.root = computation[root or next(reversed(computation))]
        self._attributes()
        return computation

    def _operation(self) -> tuple[str, str, str]:
        """Reads `shape opcode(operands)`."""
        start = self._at
        if not self._take(_PLAIN_SHAPE):  # A tuple, or a buffer: `b(f32[4])`.
            self._take(_WORD)
            self._parenthesised()
        shape = self._text[start : self._at]
        return shape, self._need(_OPCODE)[1], self._parenthesised()

    def _attributes(self) -> dict[str, str]:
        """Reads to the end of the line on which the last value ends."""
        attributes: dict[str, str] = {}
        while key := self._take(_FLAT_ATTRIBUTE) or self._take(_ATTRIBUTE):
            if key.re is _FLAT_ATTRIBUTE:
                attributes[key[1]] = key[2]
                continue
            start = self._at
            if key[1] in _FREE_TEXT and self._text.startswith("{", start):
                depth = 0
                while depth := depth + (1 if self._need(_NEXT_BRACE)[1] == "{" else -1):
                    pass
            else:
                self._value()
            value = self._text[start : self._at]
            if key[1] == "device_ids" and attributes:  # The rest of a `mesh[...]`.
                attributes[next(reversed(attributes))] += f" device_ids={value}"
            else:
                attributes[key[1]] = value
        self._need(_LINE_END)
        return attributes

    def _value(self) -> None:
        """Stops before the first comma or line end that is outside all brackets."""
        while (mark := self._need(_NEXT_MARK)[1]) in _CLOSING:
            self._close(mark)
        self._at -= len(mark)

    def _parenthesised(self) -> str:
        start = self._at
        if not self._text.startswith("(", start):
            self._fail()
        self._at += 1
        self._close("(")
        return self._text[start + 1 : self._at - 1]

    def _close(self, opening: str) -> None:
        expected = [_CLOSING[opening]]
        while expected:
            mark = self._need(_NEXT_MARK)[1]
            if mark in _CLOSING:
                expected.append(_CLOSING[mark])
            elif mark != "," and mark != expected.pop():
                self._at -= len(mark)
                self._fail()

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _need(self, pattern: re.Pattern[str]) -> re.Match[str]:
        return self._take(pattern) or self._fail()

    def _fail(self) -> NoReturn:
        start = self._text.rfind("\n", 0, self._at) + 1
        line = self._text[start : start + 200].partition("\n")[0].strip()
        number = self._text.count("\n", 0, start) + 1
        raise ValueError(f"cannot read line {number} of its HLO text: {line!r}")


def _pieces(text: str) -> Iterator[str]:
    """Splits at the commas that are outside all brackets and strings."""
    depth = start = 0
    for token in _NEXT_MARK.finditer(text):
        if token[1] in _CLOSING:
            depth += 1
        elif token[1] in _CLOSING.values():
            depth -= 1
        elif token[1] == "," and not depth:
            yield text[start : token.start(1)].strip()
            start = token.end()
    if last := text[start:].strip():
        yield last


def elements(shape: str) -> list[str]:
    """Returns the parts of a tuple shape, or else the shape alone."""
    return list(_pieces(shape[1:-1])) if shape.startswith("(") else [shape]


def arrays(shape: str) -> list[Array]:
    """Returns the arrays in a shape. A dynamic size is given as its bound."""
    return [
        Array(dtype, tuple(map(int, re.findall(r"\d+", sizes))))
        for dtype, sizes in _ARRAY.findall(shape)
        if dtype != "token"
    ]


@functools.lru_cache(maxsize=1024)  # Many instructions share their outer frames.
def _field(entry: str, name: str) -> int:
    found = re.search(rf"\b{name}=(\d+)", entry)
    return int(found[1]) if found else 0


def _unescaped(value: str) -> str:
    if not value.startswith('"'):
        return value
    if "\\" not in value:
        return value[1:-1]
    raw = codecs.decode(value[1:-1].encode(), "unicode_escape").encode("latin-1")
    return raw.decode(errors="replace")
