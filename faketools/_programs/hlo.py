"""Reads the text of a compiled XLA program, in time linear in its length.

Text is the one form of a compiled program that every backend gives. An instruction
is a line, `%name = shape opcode(operands), attribute=value, ...`. Users choose names
and strings, so nothing is ever decided by those.
"""

import codecs
import dataclasses
import functools
import math
import re
import sysconfig
from collections.abc import Iterator
from typing import NamedTuple

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_QUOTED = re.compile(rf"{_STRING}|'[^']*'")
_TOKEN = re.compile(rf"{_QUOTED.pattern}|[(\[{{]|[)\]}}]|,")
_COMPUTATION = re.compile(r"\s*(ENTRY )?%?([^\s(=]+)(?: \(.*\) -> .*)? \{$")
# No shape has a space before a word that is followed by a parenthesis.
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%?(\S+) = (.*?) ([a-z][\w-]*)\(")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,<= ]*)\]")
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
_CALLS = re.compile(
    r", (?:calls|to_apply|body|condition|true_computation|false_computation|"
    r"branch_computations|called_computations)=(\{[^}]*\}|[^,\s]+)"
)
_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        width = re.search(r"\d+", self.dtype)
        return math.ceil(math.prod(self.shape) * (int(width[0]) if width else 8) / 8)


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    rest: str
    """From the parenthesis after the opcode to the end of the line."""

    def unquoted(self) -> str:
        return _QUOTED.sub('""', self.rest)

    def callees(self) -> list[str]:
        found = _CALLS.findall(self.unquoted()) if _CALLS.search(self.rest) else ()
        return [name for names in found for name in re.findall(r"[^\s,{}%]+", names)]

    def operands(self) -> list[str]:
        inside = next(pieces(self.rest))[1:-1]
        return [
            re.sub(r"/\*.*?\*/", "", piece).split()[-1].lstrip("%")
            for piece in pieces(inside)
        ]

    def attribute(self, name: str) -> str | None:
        found = list(pieces(self.rest))[1:]
        for i, piece in enumerate(found):
            if piece.startswith(f"{name}="):
                # The devices of a mesh follow it after a comma.
                more = [p for p in found[i + 1 : i + 2] if p.startswith("device_ids=")]
                return " ".join([piece[len(name) + 1 :], *more])
        return None

    def metadata(self) -> dict[str, str]:
        fields = re.findall(rf"(\w+)=({_STRING}|\w+)", self.attribute("metadata") or "")
        return {key: _unescaped(value) for key, value in fields}


Computation = dict[str, Instruction]


@dataclasses.dataclass
class Module:
    header: str
    entry: str = ""
    computations: dict[str, Computation] = dataclasses.field(default_factory=dict)
    tables: dict[str, dict[int, str]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def device_count(self) -> int:
        counts = re.findall(r", (?:num_partitions|replica_count)=(\d+)", self.header)
        return math.prod(map(int, counts))

    def source(self, metadata: dict[str, str]) -> str | None:
        """Returns `file:line`, outside installed libraries if the stack allows."""
        lines = self._stack(int(metadata.get("stack_frame_id", 0)))
        if "source_file" in metadata and "source_line" in metadata:
            lines.append(f"{metadata['source_file']}:{metadata['source_line']}")
        own = (line for line in lines if not line.startswith(_LIBRARIES))
        return next(own, lines[0] if lines else None)

    def _stack(self, frame: int) -> list[str]:
        files, _, locations, frames = (self.tables.get(name, {}) for name in _TABLES)
        # XLA prints parents one too high, which the first frame, having none, shows.
        offset = _field(frames.get(1, ""), "parent_frame_id")
        lines = []
        while frame in frames:
            location = locations.get(_field(frames[frame], "file_location_id"), "")
            if file := files.get(_field(location, "file_name_id")):
                lines.append(f"{_unescaped(file)}:{_field(location, 'line')}")
            frame = min(_field(frames[frame], "parent_frame_id") - offset, frame - 1)
        return lines


def parse(text: str) -> list[Module]:
    """Returns the modules in `text`; raises `ValueError` if it is not all HLO."""
    modules: list[Module] = []
    computation: Computation | None = None
    table: dict[int, str] = {}
    for line in text.split("\n"):
        if computation is not None:
            if found := _INSTRUCTION.match(line):
                name, shape, opcode = found.groups()
                rest = line[found.end() - 1 :]
                computation[name] = Instruction(name, shape, opcode, rest)
            elif re.match(r"\s*\}(, execution_thread=.*)?$", line):
                computation = None
            elif re.match(r"\s*(ROOT )?%\S+ = ", line):
                raise ValueError(f"cannot read the instruction {line.strip()[:200]!r}")
        elif line.lstrip().startswith("HloModule "):
            modules.append(Module(line))
        elif not modules:
            continue
        elif line in _TABLES:
            table = modules[-1].tables[line] = {}
        elif found := _COMPUTATION.match(line):
            computation = modules[-1].computations[found[2]] = {}
            if found[1]:
                modules[-1].entry = found[2]
        elif found := re.match(r"(\d+) (.*)", line):
            table[int(found[1])] = found[2]
    if not modules or not all(m.computations.get(m.entry) for m in modules):
        raise ValueError("its text is not an HLO module with an entry computation")
    return modules


def pieces(text: str) -> Iterator[str]:
    """Splits at the commas that are outside all brackets and strings."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        if token[0] in "([{":
            depth += 1
        elif token[0] in ")]}":
            depth -= 1
        elif token[0] == "," and not depth:
            yield text[start : token.start()].strip()
            start = token.end()
    if last := text[start:].strip():
        yield last


def elements(shape: str) -> list[str]:
    """Returns the parts of a tuple shape, or else the shape alone."""
    return list(pieces(shape[1:-1])) if shape.startswith("(") else [shape]


def arrays(shape: str) -> list[Array]:
    """Returns the arrays in a shape. A dynamic size is given as its bound."""
    return [
        Array(dtype, tuple(map(int, re.findall(r"\d+", sizes))))
        for dtype, sizes in _ARRAY.findall(shape)
        if dtype != "token"
    ]


def group_size(groups: str) -> int | None:
    """Returns the size of the largest group in `replica_groups`, in any format."""
    if iota := re.match(r"\[\d+,(\d+)\]<=", groups):
        return int(iota[1])
    if re.fullmatch(r"\{[\d,{} ]*\}", groups):
        lists = re.findall(r"\{([\d, ]+)\}", groups)
        return max((ids.count(",") + 1 for ids in lists), default=None)
    name = rf"({_QUOTED.pattern}|\w+)"
    mesh = re.fullmatch(
        rf"mesh\[((?:{_QUOTED.pattern}|[^\]'\"])*)\][^{{]*\{{(.*)\}}", groups
    )
    if not mesh:
        return None
    sizes = dict(re.findall(rf"{name}=(\d+)", mesh[1]))
    # `'x':(1)2` is a part of size 2 of the axis 'x'.
    used = re.findall(rf"{name}(?::\(\d+\)(\d+))?", mesh[2])
    if not all(part or axis in sizes for axis, part in used):
        return None
    return math.prod(int(part or sizes[axis]) for axis, part in used)


def linked_size(pairs: str) -> int | None:
    """Returns the most devices that `source_target_pairs` link to each other."""
    linked: dict[str, set[str]] = {}
    for pair in re.findall(r"\{(\d+), ?(\d+)\}", pairs):
        small, large = sorted((linked.setdefault(d, {d}) for d in pair), key=len)
        if small is not large:
            large |= small
            linked.update(dict.fromkeys(small, large))
    return max(map(len, linked.values()), default=None)


def _field(entry: str, name: str) -> int:
    found = re.search(rf"\b{name}=(\d+)", entry)
    return int(found[1]) if found else 0


def _unescaped(value: str) -> str:
    if not value.startswith('"'):
        return value
    raw = codecs.decode(value[1:-1].encode(), "unicode_escape").encode("latin-1")
    return raw.decode(errors="replace")
