"""Lists the operations of a traced or a lowered program, in one form for both."""

import functools
import re
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters import mlir

from faketools._jax import jaxprs, meshes
from faketools._jax.extend import source_info_util
from faketools._jax.names import private
from faketools._jax.types import Equation, Jaxpr, Primitive

_STRING = r'"((?:[^"\\]|\\.)*)"'
_FRAME_OR_NAME = re.compile(rf"{_STRING}\({_STRING}:(\d+)|{_STRING}")
_FFI_CALL = re.compile(r'loc\((?:"ffi_call:"\()?"(?:[^"]*/)?ffi_call"')
_TENSOR = re.compile(r"tensor<((?:[\d?]+x)*)(complex<\w+>|\w+)")
_DTYPES = {"i1": "bool", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint"}


class Frame(NamedTuple):
    file: str
    line: int
    function: str = ""


class Operand(NamedTuple):
    dtype: str
    """As NumPy spells it."""
    shape: tuple[object, ...]


class Origin(NamedTuple):
    stack: list[Frame]
    """Innermost first. It may end at the function that holds the operation."""
    scopes: str
    """Such as `jvp(encoder)/attention`."""


class Operation(NamedTuple):
    """All but the name are functions, since they are not always needed."""

    name: str
    """A JAX primitive, a StableHLO operation or the target of a custom call."""
    operands: Callable[[], list[Operand]]
    origin: Callable[[], Origin]
    callees: Callable[[], Sequence["Function"] | None]
    """None if what it runs cannot be seen."""


class Function(NamedTuple):
    key: Hashable
    """Equal for all the calls of one function."""
    operations: Callable[[], Iterator[Operation]]


def main_function(stage: jax.stages.Traced | jax.stages.Lowered) -> Function:
    if isinstance(stage, jax.stages.Traced):
        # As in a lowering, unused operations are dropped.
        used = [True] * len(stage.jaxpr.out_avals)
        return _traced_function(jaxprs.pruned(stage.jaxpr, used)[0])
    return _Module(stage.compiler_ir("stablehlo")).function("main")


def equations_being_lowered(error: BaseException) -> list[Equation]:
    """Returns the operation that JAX could not lower, after those that contain it."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    found = (frame.f_locals.get("eqn") for frame in frames)
    return [each for each in found if each is not None and hasattr(each, "source_info")]


def stack_of_failed_lowering(error: BaseException) -> list[Frame]:
    """Returns where the program has the operation that JAX could not lower."""
    equations = reversed(equations_being_lowered(error))
    return [frame for each in equations for frame in _traced_origin(each).stack]


def _traced_function(jaxpr: Jaxpr) -> Function:
    def operation(equation: Equation) -> Operation:
        return Operation(
            equation.primitive.name,
            lambda: _traced_operands(equation),
            lambda: _traced_origin(equation),
            lambda: _traced_callees(equation),
        )

    return Function(_Identity(jaxpr.eqns), lambda: map(operation, jaxpr.eqns))


class _Identity:
    """Compares by `is`, and keeps its object alive so that no other gets that id."""

    def __init__(self, held: object) -> None:
        self._held = held

    def __hash__(self) -> int:
        return id(self._held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._held is self._held


def _traced_callees(equation: Equation) -> list[Function] | None:
    name, params = equation.primitive.name, equation.params
    if name == "fake_pmap":
        return [_traced_function(params["program"].jaxpr)]
    if name == "call_exported":
        with mlir.make_ir_context():
            module = private.ir.Module.parse(params["exported"].mlir_module())
        return [_Module(module).function("main")]
    if name == "ffi_call":
        return None
    inner = jaxprs.inner_jaxprs(params)
    if inner or ("_prim" not in params and _is_jaxs_own(equation.primitive)):
        return list(map(_traced_function, inner))
    # What a library's primitive or a high-level one does shows only when it is lowered.

    @jax.jit
    def alone(*operands: jax.Array) -> list[jax.Array]:
        with source_info_util.user_context(equation.source_info.traceback):
            return jaxprs.bind(equation.primitive, params, *operands)

    try:
        types = [meshes.of_array(v.aval) for v in equation.invars]
        operands = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types)
        with jax.disable_jit(False), meshes.no_mesh():
            return [main_function(alone.lower(*operands))]
    except Exception:  # It needs a mesh, or another platform. The caller refuses it.
        return None


@functools.cache
def _is_jaxs_own(primitive: Primitive) -> bool:
    """JAX keeps each of its primitives in a module, but loads some of those late."""
    return primitive in jaxprs.primitives_of_jax() or any(
        value is primitive
        for name, module in list(sys.modules.items())
        if name.startswith("jax.")
        for value in list(getattr(module, "__dict__", {}).values())
    )


def _traced_operands(equation: Equation) -> list[Operand]:
    operands = [
        Operand(str(getattr(v.aval, "dtype", v.aval)), getattr(v.aval, "shape", ()))
        for v in equation.invars
    ]
    # A product's algorithm converts the operands that it cannot take as they are.
    for i, side in enumerate(("supported_lhs_types", "supported_rhs_types")):
        taken = getattr(equation.params.get("precision"), side, None) or ()
        names = [np.dtype(dtype).name for dtype in taken]
        if names and operands[i].dtype not in names:
            operands[i] = operands[i]._replace(dtype=names[0])
    return operands


def _traced_origin(equation: Equation) -> Origin:
    source = equation.source_info
    frames = getattr(source.traceback, "frames", ())
    stack = [Frame(f.file_name, f.line_num, f.function_name) for f in frames]
    return Origin(stack, str(source.name_stack))


class _Module:
    """jaxlib has no types for the MLIR objects that this reads."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._functions = {
            each.attributes["sym_name"].value: each
            for each in self._module.body.operations
            if each.operation.name == "func.func"
        }

    def function(self, name: str) -> Function:
        return Function((self, name), lambda: self._inside(self._functions[name]))

    def _inside(self, parent: Any) -> Iterator[Operation]:
        for region in parent.regions:
            for block in region.blocks:
                for each in block.operations:
                    yield self._operation(each.operation)
                    yield from self._inside(each.operation)

    def _operation(self, op: Any) -> Operation:
        name, callees, is_hidden = op.name, [], False
        if name == "stablehlo.custom_call":
            name = op.attributes["call_target_name"].value
            is_hidden = bool(_FFI_CALL.match(str(op.location)))
            if "called_computations" in op.attributes:
                callees = list(op.attributes["called_computations"])
        elif name == "func.call":
            callees = [op.attributes["callee"]]
        elif name == "stablehlo.composite":
            callees = [op.attributes["decomposition"]]
        return Operation(
            name,
            lambda: [_lowered_operand(str(value.type)) for value in op.operands],
            lambda: _lowered_origin(str(op.location)),
            lambda: None if is_hidden else [self.function(c.value) for c in callees],
        )


def _lowered_operand(text: str) -> Operand:
    """Reads `tensor<2x3xbf16>`."""
    if not (found := _TENSOR.match(text)):
        return Operand(text, ())
    dtype = re.sub(r"^[a-z]+", lambda kind: _KINDS.get(kind[0], kind[0]), found[2])
    dtype = _DTYPES.get(found[2], dtype.replace("E", "_e").lower())
    return Operand(dtype, tuple(found[1].split("x")[:-1]))


def _lowered_origin(location: str) -> Origin:
    """Reads `loc("scopes"(callsite("function"("file":1:2) at ...)))`."""
    stack, names = [], []
    for function, file, line, name in _FRAME_OR_NAME.findall(location):
        if file:
            stack.append(Frame(_unescaped(file), int(line), _unescaped(function)))
        else:  # The last part is the name of the operation itself.
            names.append(_unescaped(name).rpartition("/")[0])
    return Origin(stack, "/".join(names))


def _unescaped(text: str) -> str:
    def byte(escape: re.Match[bytes]) -> bytes:
        return bytes.fromhex(escape[1].decode()) if escape[1] else escape[2]

    return re.sub(rb"\\(?:([0-9A-F]{2})|(.))", byte, text.encode()).decode()
