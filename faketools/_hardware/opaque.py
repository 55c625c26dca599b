"""Makes an accelerator's module acceptable to the CPU's compiler, though not runnable.

What only the accelerator has (kernels, library calls, transfers to the host) becomes a
custom call with the same operands and results, whose handler does nothing.
"""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from faketools._hardware import ragged
from faketools._jax.compiled.types import Module, Operation
from faketools._jax.names import private

_TARGET, _BATCHED_TARGET = "faketools_opaque", "faketools_opaque_batched"
# Shardy keeps the placement of a callback only under one of the names that it knows.
_CALLBACK = "xla_ffi_python_cpu_callback"
_PARTITIONED_CALLBACK = "xla_ffi_partitioned_python_cpu_callback"
_CALLBACKS = {
    "host_callback": _CALLBACK,
    **{
        name.replace("cpu", device): name
        for name in (_CALLBACK, _PARTITIONED_CALLBACK)
        for device in ("cpu", "gpu")
    },
}
_IN_TEXT = re.compile(
    r"custom-call(\(.*\)), custom_call_target="
    rf'"(?:{_TARGET}\w*|{_CALLBACK}|{_PARTITIONED_CALLBACK})"'
    r"((?s:.*?)), "  # A kernel's metadata takes several lines.
    r"backend_config=\{index = (\d+) : ui64\}"
)
# XLA's passes know these by name, on every platform.
_BUILT_IN = re.compile(
    r"(mhlo|stablehlo|xla\.sdy)\..*|Sharding|SPMD\w+|CustomSPMDPartitioning"
    r"|InspectSharding|LayoutConstraint|annotate_device_placement|shape_assertion"
    r"|(Approx)?TopK|Qr|Eigh|ProductOfElementaryHouseholderReflectors"
)
_NOT_ON_CPUS = {
    "stablehlo.send": "collective_send",
    "stablehlo.recv": "collective_recv",
    "stablehlo.collective_broadcast": "collective_broadcast",
}
# The collectives that a CPU lacks, by their names in HLO.
_OPCODES = {
    "ragged_all_to_all": "ragged-all-to-all",
    "collective_broadcast": "collective-broadcast",
}
_TILES = re.compile(r":[^}]*")
_FFI = 4  # StableHLO's number for the typed calling convention.


class Original(NamedTuple):
    """What an opaque call stands for, as XLA would print it."""

    opcode: str
    attributes: str


def for_the_cpu(module: Module, originals: list[Original]) -> Module:
    """Returns a copy of `module` that a CPU compiles, and lists what was taken out."""
    _register_targets()
    copy = copy_of(module)
    with module.context, module.operation.location:
        for operation in _operations(copy):
            attributes = operation.attributes
            if operation.name in _NOT_ON_CPUS:
                operation = _as_custom_call(operation)
            if operation.name in ("stablehlo.dot_general", "stablehlo.convolution"):
                with private.ir.InsertionPoint(operation), operation.location:
                    result = operation.results[0].type.element_type
                    for i, x in enumerate(widened(list(operation.operands), result)):
                        operation.operands[i] = x
            if operation.name == "stablehlo.custom_call":
                if not _BUILT_IN.fullmatch(
                    _attributes(operation)["call_target_name"].value
                ):
                    _make_opaque(operation, originals)
            elif operation.name == "chlo.ragged_dot":
                ragged.replace(operation)
            elif operation.name == "chlo.scan":
                _as_reduce_window(operation)
            elif operation.name == "stablehlo.all_reduce":
                _without_xor(operation)
            elif operation.name == "func.func":
                _drop_tiles(operation)
            elif "algorithm" in attributes and "dot" in operation.name:
                del attributes["algorithm"]  # A CPU has few of them.
    return copy


def widened(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    """Converts a product's operands to its element type, if they are like int4.

    The CPU's compiler fails when it has to widen both from less than a byte.
    """

    def is_packed(element: object) -> bool:
        return 1 < getattr(element, "width", 8) < 8

    if is_packed(result) or not all(is_packed(x.type.element_type) for x in operands):
        return operands
    tensor = private.ir.RankedTensorType.get
    return [private.hlo.convert(tensor(x.type.shape, result), x) for x in operands]


def copy_of(module: Module) -> Module:
    with module.context, module.operation.location:
        copy: Module = private.ir.Module.create()
        for name in module.operation.attributes:
            copy.operation.attributes[name] = module.operation.attributes[name]
        for each in module.body.operations:
            each.operation.clone(private.ir.InsertionPoint(copy.body))
    return copy


def text_of(module: Module) -> str:
    """Leaves out large constants."""
    return str(module.operation.get_asm(large_elements_limit=8, assume_verified=True))


def restored(text: str, originals: list[Original]) -> str:
    """Gives the opaque calls in a compiled program's text their own names back."""

    def restore(call: re.Match[str]) -> str:
        opcode, attributes = originals[int(call[3])]
        return f"{opcode}{call[1]}, {attributes}{call[2]}"

    return _IN_TEXT.sub(restore, text) if originals else text


@functools.cache
def _register_targets() -> None:
    handler = private.custom_call_targets("cpu")["dce_sink"]
    for name in (_TARGET, _BATCHED_TARGET):
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
    jax.ffi.register_ffi_target_as_batch_partitionable(_BATCHED_TARGET)


def _attributes(operation: Operation) -> Any:
    """MLIR gives each attribute its own class, which its stubs do not say."""
    return operation.attributes


def _operations(module: Module) -> list[Operation]:
    found, advance = [], private.ir.WalkResult.ADVANCE

    def note(operation: Operation) -> Any:
        found.append(operation)
        return advance

    module.operation.walk(note)
    return found


def _as_custom_call(operation: Operation) -> Operation:
    ir, old = private.ir, _attributes(operation)
    name = _NOT_ON_CPUS[operation.name]
    if "is_host_transfer" in old and old["is_host_transfer"].value:
        name = "host_callback"
    attributes = {
        "call_target_name": ir.StringAttr.get(name),
        "has_side_effect": ir.BoolAttr.get(name not in _OPCODES),
    }
    if "sdy.sharding" in old:
        attributes["sdy.sharding"] = old["sdy.sharding"]
    if "replica_groups" in old:
        groups = {"replica_groups": old["replica_groups"]}
        attributes["backend_config"] = ir.DictAttr.get(groups)
    call: Operation = ir.Operation.create(
        "stablehlo.custom_call",
        [result.type for result in operation.results],
        list(operation.operands),
        attributes,
        loc=operation.location,
        ip=ir.InsertionPoint(operation),
    ).operation
    for before, after in zip(operation.results, call.results, strict=True):
        before.replace_all_uses_with(after)
    operation.erase()
    return call


def _as_reduce_window(scan: Operation) -> None:
    """Gives `cumsum` and its like the form that they have on other platforms.

    For a GPU they are lowered to a scan, on which the CPU's compiler can abort.
    """
    ir, hlo = private.ir, private.hlo
    values, start = scan.operands
    axis, shape = _attributes(scan)["dimension"].value, values.type.shape
    scalar = ir.RankedTensorType.get([], values.type.element_type)
    if start.type != scalar:
        [start] = cast(Operation, start.owner).operands  # What is broadcast.
    window = [size if i == axis else 1 for i, size in enumerate(shape)]
    padding = np.array([(size - 1, 0) for size in window], np.int64)
    with ir.InsertionPoint(scan), scan.location:
        reduction = hlo.ReduceWindowOp(
            [values.type],
            [values],
            [start],
            ir.DenseI64ArrayAttr.get(window),
            padding=ir.DenseIntElementsAttr.get(padding),
        )
        body = reduction.regions[0].blocks.append(scalar, scalar)
        combine = scan.regions[0].blocks[0].operations[0].operation.name
        with ir.InsertionPoint(body):
            combined = ir.Operation.create(combine, [scalar], list(body.arguments))
            hlo.return_([combined.result])
    scan.results[0].replace_all_uses_with(reduction.results[0])
    scan.erase()


def _without_xor(all_reduce: Operation) -> None:
    """A CPU cannot reduce by xor between devices. A maximum sends the same bytes."""
    combine = all_reduce.regions[0].blocks[0].operations[0].operation
    if combine.name == "stablehlo.xor":
        with private.ir.InsertionPoint(combine), combine.location:
            combine.result.replace_all_uses_with(private.hlo.maximum(*combine.operands))
        combine.erase()


def _make_opaque(call: Operation, originals: list[Original]) -> None:
    ir, attributes = private.ir, _attributes(call)
    number = ir.IntegerAttr.get(ir.IntegerType.get_unsigned(64), len(originals))
    originals.append(_original(call))
    if "mhlo.backend_config" in attributes:
        del attributes["mhlo.backend_config"]
    if "called_computations" in attributes:
        del attributes["called_computations"]
    # JAX gives this to the library calls that XLA may split along their batch.
    is_batched = "mhlo.frontend_attributes" in attributes and (
        "num_batch_dims" in attributes["mhlo.frontend_attributes"]
    )
    target = _BATCHED_TARGET if is_batched else _TARGET
    target = _CALLBACKS.get(attributes["call_target_name"].value, target)
    attributes["call_target_name"] = ir.StringAttr.get(target)
    attributes["api_version"] = ir.IntegerAttr.get(
        ir.IntegerType.get_signless(32), _FFI
    )
    attributes["backend_config"] = ir.DictAttr.get({"index": number})


def _original(call: Operation) -> Original:
    attributes = _attributes(call)
    target = attributes["call_target_name"].value
    if target in _OPCODES:
        groups = np.array(attributes["backend_config"]["replica_groups"]).tolist()
        listed = str(groups).replace(" ", "").replace("[", "{").replace("]", "}")
        return Original(_OPCODES[target], f"channel_id=1, replica_groups={listed}")
    names = "mhlo.backend_config", "backend_config"
    config = next((_config_text(attributes[n]) for n in names if n in attributes), "")
    text = f'custom_call_target="{target}"'
    return Original("custom-call", text + (config and f", backend_config={config}"))


def _config_text(config: object) -> str:
    if not isinstance(config, private.ir.StringAttr):
        return str(config)
    text: str = config.value_bytes.decode("latin-1")
    return text.replace("\n", " ") if text[:1] in "{" else json.dumps(text)


def _drop_tiles(function: Operation) -> None:
    """The CPU's compiler can abort on a tiled layout. The order of dimensions stays."""
    ir = private.ir

    def untiled(name: str, value: object) -> object:
        if name != "mhlo.layout_mode":
            return value
        return ir.StringAttr.get(_TILES.sub("", ir.StringAttr(value).value))

    for side in ("arg_attrs", "res_attrs"):
        if side in function.attributes:
            function.attributes[side] = ir.ArrayAttr.get(
                [
                    ir.DictAttr.get({a.name: untiled(a.name, a.attr) for a in each})
                    for each in _attributes(function)[side]
                ]
            )
