"""Finds the instructions of a compiled program that move data between devices.

One collective has many spellings. It may stand alone, be split into `-start` and
`-done`, or sit in a computation that a fusion or an `async-start` calls. TPUs also
repeat it in each step of an overlapped fusion, and write a reduce-scatter as a fused
all-reduce and slice. Each of these gives one record.
"""

import dataclasses
import re

from faketools._programs import hlo
from faketools._util.text import clip

KINDS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "ragged_all_to_all",
    "collective_permute",
    "collective_broadcast",
    "collective_reduce",
    "send",
    "recv",
)
_KIND_OF = {kind.replace("_", "-"): kind for kind in KINDS}
_PHASE = re.compile(r"-(start|update|done)$")
_COLLECTIVE_OPCODE = re.compile(r"^all-|-all-|collective|reduce-scatter")
_COLLECTIVE_ATTRIBUTE = re.compile(
    r", (replica_groups|source_target_pairs|channel_id)="
)
_COLLECTIVE_TARGET = re.compile(
    r"(?<![a-z])all[-_]?(reduce|gather|to[-_]?all)|(?-i:All(Reduce|Gather|ToAll))|"
    r"reduce[-_]?scatter|collective|nccl|rccl|shmem",
    re.IGNORECASE,
)
# How Pallas marks a TPU or a GPU kernel that talks to other devices.
_COMMUNICATING_KERNEL = re.compile(
    r"(has_communication|uses_xla_collective_metadata)\W+true"
)
_FUSION_START, _FUSION_DONE = '"AsyncCollectiveStart"', '"AsyncCollectiveDone"'


@dataclasses.dataclass(frozen=True)
class Collective:
    """One communicating instruction of a compiled program.

    Attributes:
        kind: Such as `all_reduce`; the keyword that `assert_collectives` takes.
        shapes: The shape of each result on one device. There are several where the
            compiler has combined collectives.
        dtypes: The element type of each result, as XLA spells it: `f32`, `s32`.
        operand_shapes: The shape of each input on one device.
        bytes: The size of the results on one device.
        group_size: How many devices take part in one exchange, if that is known.
        source: The `file:line` that it comes from, if that is known.
        op_name: The JAX operation that it comes from, with its scopes, or "".
        in_loop: Whether it is in a loop, and so may run many times.
    """

    __module__ = "faketools"

    kind: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    operand_shapes: tuple[tuple[int, ...], ...]
    bytes: int
    group_size: int | None
    source: str | None
    op_name: str
    in_loop: bool = False


def find(module: hlo.Module) -> list[Collective]:
    """Lists the collectives in program order, once for each place that calls them."""
    return _Search(module).within(module.entry)


class _Search:
    def __init__(self, module: hlo.Module) -> None:
        self._module = module
        self._found: dict[str, list[Collective]] = {}
        self._fusion_started = False

    def within(self, name: str) -> list[Collective]:
        if name not in self._module.computations:
            raise NotImplementedError(f"the computation {name!r} cannot be read")
        if name not in self._found:
            computation = self._module.computations[name]
            self._found[name] = [
                collective
                for instruction in computation.values()
                for collective in self._of(instruction, computation)
            ]
        return self._found[name]

    def _of(
        self, instruction: hlo.Instruction, scope: hlo.Computation
    ) -> list[Collective]:
        opcode = _PHASE.sub("", instruction.opcode)
        if opcode not in _KIND_OF and _communicates(opcode, instruction):
            raise NotImplementedError(
                "it has a collective that faketools does not know, so the list would "
                f"be incomplete: {clip(instruction.opcode + instruction.rest, 300)}"
            )
        if instruction.opcode.endswith(("-update", "-done")):
            return []
        if opcode in _KIND_OF:
            if instruction.attribute("is_host_transfer") == "true":
                return []  # A callback or an offload, with no other device involved.
            return [self._record(_KIND_OF[opcode], instruction, scope)]
        found = []
        for callee in instruction.callees():
            inner = self.within(callee)
            if inner and opcode == "fusion":
                inner = self._fused(instruction, callee, inner)
            found += inner
        if opcode in ("while", "scan"):
            return [dataclasses.replace(each, in_loop=True) for each in found]
        if any(each.source is None for each in found):
            source = self._module.source(instruction.metadata())
            return [dataclasses.replace(c, source=c.source or source) for c in found]
        return found

    def _fused(
        self, fusion: hlo.Instruction, callee: str, inner: list[Collective]
    ) -> list[Collective]:
        body = self._module.computations[callee].values()
        targets = {
            each.attribute("custom_call_target")
            for each in body
            if each.opcode == "custom-call"
        }
        if _FUSION_START in targets:
            self._fusion_started = True
        elif self._fusion_started and (
            _FUSION_DONE in targets or callee.startswith("async_collective_fusion")
        ):
            return []
        if callee.startswith("all-reduce-scatter") and len(inner) == 1:
            results = hlo.arrays(fusion.shape)
            return [
                dataclasses.replace(
                    inner[0],
                    kind="reduce_scatter",
                    shapes=tuple(result.shape for result in results),
                    dtypes=tuple(result.dtype for result in results),
                    bytes=sum(result.bytes for result in results),
                )
            ]
        return inner

    def _record(
        self, kind: str, instruction: hlo.Instruction, scope: hlo.Computation
    ) -> Collective:
        results = hlo.arrays(_result_shape(kind, instruction))
        shapes = (scope[name].shape for name in instruction.operands() if name in scope)
        metadata = instruction.metadata()
        return Collective(
            kind,
            shapes=tuple(result.shape for result in results),
            dtypes=tuple(result.dtype for result in results),
            operand_shapes=tuple(a.shape for text in shapes for a in hlo.arrays(text)),
            bytes=sum(result.bytes for result in results),
            group_size=self._group_size(kind, instruction),
            source=self._module.source(metadata),
            op_name=metadata.get("op_name", ""),
        )

    def _group_size(self, kind: str, instruction: hlo.Instruction) -> int | None:
        if kind in ("send", "recv"):
            return hlo.linked_size(instruction.attribute("frontend_attributes") or "")
        if kind == "collective_permute":
            return hlo.linked_size(instruction.attribute("source_target_pairs") or "")
        groups = instruction.attribute("replica_groups")
        if groups is None or groups == "{}":
            return self._module.device_count
        return hlo.group_size(groups)


def _result_shape(kind: str, instruction: hlo.Instruction) -> str:
    """Leaves out the operands and the state that an asynchronous start carries."""
    parts = hlo.elements(instruction.shape)
    if kind in ("send", "recv"):
        return parts[0]
    if not instruction.opcode.endswith("-start") or len(parts) == 1:
        return instruction.shape
    carries_operands = kind != "all_reduce" or parts[0].startswith("(")
    return parts[1] if carries_operands else instruction.shape


def _communicates(opcode: str, instruction: hlo.Instruction) -> bool:
    if _COLLECTIVE_OPCODE.search(opcode):
        return True
    if _COLLECTIVE_ATTRIBUTE.search(instruction.rest) and _COLLECTIVE_ATTRIBUTE.search(
        instruction.unquoted()
    ):
        return True
    if opcode != "custom-call":
        return False
    target = instruction.attribute("custom_call_target") or ""
    return target not in (_FUSION_START, _FUSION_DONE) and bool(
        _COLLECTIVE_TARGET.search(target)
        or _COMMUNICATING_KERNEL.search(instruction.attribute("backend_config") or "")
    )
