"""Describes a multi-host program as lines of text, which the parent can compare."""

import hashlib
import os
import re

from faketools._asserts.placement.sharding_text import sharding_text
from faketools._hosts.launches import Executable
from faketools._hosts.protocol import Program
from faketools._util.text import describe

_MAX_LINE = 2000
# One of HLO, up to where it says which line of Python it came from.
_INSTRUCTION = re.compile(r"^ +((?:ROOT )?\S+ = .*?)(?:, metadata=.*)?$", re.M)
_TENSOR = re.compile(r"tensor<((?:\d+x)*)(\w+|complex<\w+>)>")
_DEFINITION = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.M)
_REFERENCE = re.compile(r"#loc\d*")
_FILE_AND_LINE = re.compile(r'"([^"]*)":(\d+)')


def described(executable: Executable) -> Program:
    signature = {"the function": executable.name}
    for i, text in enumerate(executable.constants):
        signature[f"constant {i} that it closes over"] = text
    for word, values in ("argument", executable.inputs), ("result", executable.outputs):
        for i, (aval, sharding) in enumerate(values):
            signature[f"{word} {i}"] = describe(aval)
            signature[f"the sharding of {word} {i}"] = sharding_text(sharding)
    signature["the order of devices"] = str([d.id for d in executable.devices])
    fingerprint = executable.fingerprint if executable.has_collectives else None
    compiled = _digest("".join(_INSTRUCTION.findall(executable.hlo)))
    if executable.stablehlo is None:
        return Program(signature, [], [], fingerprint, compiled)
    plain, with_locations = executable.stablehlo
    lines = [_readable(line) for line in plain.splitlines() if line]
    sources = _sources(with_locations)
    is_aligned = len(sources) == len(lines)
    return Program(
        signature, lines, sources if is_aligned else [], fingerprint, compiled
    )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _readable(line: str) -> str:
    """Writes types as JAX does, and a digest in place of most of a large constant."""
    if len(line) > _MAX_LINE:
        half = _MAX_LINE // 2
        line = f"{line[:half]}...(digest {_digest(line)})...{line[-half:]}"
    return _TENSOR.sub(
        lambda match: f"{match[2]}[{match[1][:-1].replace('x', ',')}]", line.strip()
    )


def _sources(with_locations: str) -> list[str]:
    """Returns the `file:line` that made each line of a module, or "" if none did."""
    definitions = dict(_DEFINITION.findall(with_locations))

    def source(line: str) -> str:
        # The first reference of each definition leads to the innermost frame.
        references = _REFERENCE.findall(line)[-1:]
        while references:
            definition = definitions.get(references[0], "")
            if place := _FILE_AND_LINE.match(definition):
                return f"{os.path.basename(place[1])}:{place[2]}"
            references = _REFERENCE.findall(definition)
        return ""

    lines = with_locations.splitlines()
    return [source(line) for line in lines if line and not line.startswith("#loc")]
