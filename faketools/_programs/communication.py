"""Finds the instructions of a compiled program that move data between devices.

One collective has many spellings. It may stand alone, be split into `-start` and
`-done`, or sit in a computation that a fusion or an `async-start` calls. TPUs also
repeat it in each step of an overlapped fusion, and write a reduce-scatter as a fused
all-reduce and slice. Each of these gives one record.
"""

import dataclasses
import re
from collections.abc import Hashable, Sequence

from faketools._programs import device_groups, hlo, loops, widening
from faketools._programs.device_groups import Groups, MeshShape
from faketools._programs.sources import own_line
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
_COLLECTIVE_ATTRIBUTES = {"replica_groups", "source_target_pairs", "channel_id"}
_COLLECTIVE_TARGET = re.compile(
    r"(?<![a-z])all[-_]?(reduce|gather|to[-_]?all)|(?-i:All(Reduce|Gather|ToAll))|"
    r"reduce[-_]?scatter|collective|nccl|rccl|shmem",
    re.IGNORECASE,
)
# How Pallas marks a TPU or a GPU kernel that talks to other devices.
_COMMUNICATING_KERNEL = re.compile(
    r"(has_communication|uses_xla_collective_metadata)\W+true"
)
_WITH_GLOBAL_IDS = ("all_reduce", "all_gather", "reduce_scatter")
_SEND_PAIRS = re.compile(r'_xla_send_recv_source_target_pairs="?([\d{}, ]*)')
_FUSION_START, _FUSION_DONE = '"AsyncCollectiveStart"', '"AsyncCollectiveDone"'


@dataclasses.dataclass(frozen=True)
class Collective:
    """One communicating instruction of a compiled program.

    Attributes:
        kind: Such as `all_reduce`; the keyword that `assert_collectives` takes.
        shapes: The shape of each result on one device. There are several where the
            compiler has combined collectives.
        dtypes: The element type of each result, as XLA spells it: `f32`, `s32`. A
            `bf16` that only the CPU's compiler widens is given as `bf16`.
        operand_shapes: The shape of each input on one device.
        bytes: The size of the results on one device, for one run.
        group_size: How many devices take part in one exchange, if that is known.
        source: The `file:line` that it comes from, if that is known.
        op_name: The JAX operation that it comes from, with its scopes, or "".
        in_loop: Whether it is in a loop, and so may run many times.
        axes: The mesh axes along which its devices differ, if the mesh is known.
        runs: How many times one call of the program runs it, at most: the product of
            the lengths of its loops. None if that depends on the data.

    Example:
        >>> with faketools.fake_devices(2):
        ...     total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")
        ...     (found,) = faketools.collectives_of(total.lower(np.ones((2, 8), "f")))
        >>> found.kind, found.bytes, found.axes
        ('all_reduce', 32, ('i',))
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
    axes: tuple[Hashable, ...] | None = None
    runs: int | None = None
    # For a pod's report: the devices that exchange data (pairs, for a permute), by
    # their place in the program, and whether a cond may skip it.
    _groups: Groups | None = dataclasses.field(default=None, compare=False, repr=False)
    _in_branch: bool = dataclasses.field(default=False, compare=False, repr=False)


def find(
    module: hlo.Module, meshes: Sequence[MeshShape], *, on_cpu: bool
) -> list[Collective]:
    """Lists the collectives in program order, once for each place that calls them."""
    return _Search(module, meshes, on_cpu).within(module.entry)


_Devices = tuple[int | None, tuple[Hashable, ...] | None, Groups | None]
"""The size of the largest group, the mesh axes that groups cross, and the groups."""


class _Search:
    def __init__(
        self, module: hlo.Module, meshes: Sequence[MeshShape], on_cpu: bool
    ) -> None:
        self._module, self._meshes, self._on_cpu = module, meshes, on_cpu
        self._found: dict[str, list[Collective]] = {}
        self._groups: dict[tuple[str, bool], _Devices] = {}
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
            target = instruction.attributes.get("custom_call_target", "")
            source = own_line(self._module.stack(instruction))
            what = clip(f"{instruction.opcode} {target}".strip())
            place = f" at {source}" if source else ""
            raise NotImplementedError(
                "it has a collective that faketools does not know, so the list would "
                f"be incomplete: {what}{place}. A kernel that talks to other devices "
                "hides what it sends. Check the parts around it."
            )
        if instruction.opcode.endswith(("-update", "-done")):
            return []
        if opcode in _KIND_OF:
            if instruction.attributes.get("is_host_transfer") == "true":
                return []  # A callback or an offload, with no other device involved.
            return [self._record(_KIND_OF[opcode], instruction, scope)]
        found = []
        for callee in instruction.callees():
            inner = self.within(callee)
            if inner and opcode == "fusion":
                inner = self._fused(instruction, callee, inner)
            if inner and opcode in ("while", "scan"):
                inner = self._repeated(instruction, scope, callee, inner)
            if opcode == "conditional":
                inner = [dataclasses.replace(each, _in_branch=True) for each in inner]
            found += inner
        if opcode != "while" and any(each.source is None for each in found):
            source = own_line(self._module.stack(instruction))
            name = instruction.metadata().get("op_name", "")
            return [
                dataclasses.replace(
                    each, source=each.source or source, op_name=each.op_name or name
                )
                for each in found
            ]
        return found

    def _repeated(
        self,
        loop: hlo.Instruction,
        scope: hlo.Computation,
        callee: str,
        inner: list[Collective],
    ) -> list[Collective]:
        turns = loops.trip_count(self._module, loop, scope)
        if turns is not None and loop.attributes["condition"].lstrip("%") == callee:
            turns += 1
        return [
            dataclasses.replace(
                each,
                in_loop=True,
                runs=None if turns is None or each.runs is None else turns * each.runs,
            )
            for each in inner
        ]

    def _fused(
        self, fusion: hlo.Instruction, callee: str, inner: list[Collective]
    ) -> list[Collective]:
        body = self._module.computations[callee].values()
        targets = {
            each.attributes.get("custom_call_target")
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
        if self._on_cpu and instruction.opcode in _KIND_OF:
            results = widening.as_asked(self._module, instruction, scope)
        else:
            results = hlo.arrays(_result_shape(kind, instruction))
        shapes = (scope[name].shape for name in instruction.operands() if name in scope)
        group_size, axes, groups = self._devices(kind, instruction)
        return Collective(
            kind,
            shapes=tuple(result.shape for result in results),
            dtypes=tuple(result.dtype for result in results),
            operand_shapes=tuple(a.shape for text in shapes for a in hlo.arrays(text)),
            bytes=sum(result.bytes for result in results),
            group_size=group_size,
            source=own_line(self._module.stack(instruction)),
            op_name=instruction.metadata().get("op_name", ""),
            axes=axes,
            runs=1,
            _groups=groups,
        )

    def _devices(self, kind: str, instruction: hlo.Instruction) -> _Devices:
        attributes = instruction.attributes
        in_pairs = kind in ("send", "recv", "collective_permute")
        if kind == "collective_permute":
            text = attributes.get("source_target_pairs", "")
        elif in_pairs:
            found = _SEND_PAIRS.search(attributes.get("frontend_attributes", ""))
            text = found[1] if found else ""
        else:
            text = attributes.get("replica_groups", "{}")
            # Without global ids these list replicas, of which jit has one.
            by_replica = kind in _WITH_GLOBAL_IDS and "channel_id" in attributes
            by_replica &= attributes.get("use_global_device_ids") != "true"
            if text == "{}" or (by_replica and text == "{{0}}"):
                text = f"[1,{self._module.device_count}]<=[{self._module.device_count}]"
        if (text, in_pairs) not in self._groups:
            self._groups[text, in_pairs] = self._read_groups(text, in_pairs)
        return self._groups[text, in_pairs]

    def _read_groups(self, text: str, in_pairs: bool) -> _Devices:
        listed = device_groups.replica_groups(text)
        groups = device_groups.linked_groups(text) if in_pairs else listed
        if not groups:
            return None, None, None
        axes = device_groups.axes_crossed(groups, self._meshes)
        return max(map(len, groups)), axes, listed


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
    attributes = instruction.attributes
    if _COLLECTIVE_OPCODE.search(opcode) or _COLLECTIVE_ATTRIBUTES & attributes.keys():
        return True
    if opcode != "custom-call":
        return False
    target = attributes.get("custom_call_target", "")
    return target not in (_FUSION_START, _FUSION_DONE) and bool(
        _COLLECTIVE_TARGET.search(target)
        or _COMMUNICATING_KERNEL.search(attributes.get("backend_config", ""))
    )
