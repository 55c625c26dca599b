"""Lists the operations of a traced or a lowered program, in one form for both."""

import re
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from faketools._jax import jaxprs
from faketools._jax.names import private
from faketools._jax.types import Equation

_STRING = r'"((?:[^"\\]|\\.)*)"'
_FRAME_OR_NAME = re.compile(rf"{_STRING}\({_STRING}:(\d+)|{_STRING}")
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
    """`operands` and `origin` are functions, since they are rarely needed."""

    name: str
    """A JAX primitive, a StableHLO operation or the target of a custom call."""
    operands: Callable[[], list[Operand]]
    origin: Callable[[], Origin]
    callees: Sequence["Function"]


class Function(NamedTuple):
    key: Hashable
    """Equal for all the calls of one function."""
    operations: Callable[[], Iterator[Operation]]


def main_function(stage: jax.stages.Traced | jax.stages.Lowered) -> Function:
    if isinstance(stage, jax.stages.Traced):
        jaxpr = stage.jaxpr.jaxpr  # As in a lowering, unused operations are dropped.
        without_unused = private.dce_jaxpr
        return _traced_function(without_unused(jaxpr, [True] * len(jaxpr.outvars))[0])
    return _Module(stage).function("main")


def equations_being_lowered(error: BaseException) -> list[Equation]:
    """Returns the operation that JAX could not lower, after those that contain it."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    found = (frame.f_locals.get("eqn") for frame in frames)
    return [each for each in found if each is not None and hasattr(each, "source_info")]


def stack_of_failed_lowering(error: BaseException) -> list[Frame]:
    """Returns where the program has the operation that JAX could not lower."""
    equations = reversed(equations_being_lowered(error))
    return [frame for each in equations for frame in _traced_origin(each).stack]


def _traced_function(jaxpr: object) -> Function:
    def operation(equation: Equation) -> Operation:
        return Operation(
            equation.primitive.name,
            lambda: _traced_operands(equation),
            lambda: _traced_origin(equation),
            list(map(_traced_function, jaxprs.inner_jaxprs(equation.params))),
        )

    equations = getattr(jaxpr, "eqns")  # noqa: B009
    return Function(id(equations), lambda: map(operation, equations))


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

    def __init__(self, lowered: jax.stages.Lowered) -> None:
        self._module = cast(Any, lowered.compiler_ir("stablehlo"))
        self._functions = {
            each.attributes["sym_name"].value: each
            for each in self._module.body.operations
            if each.operation.name == "func.func"
        }

    def function(self, name: str) -> Function:
        return Function(name, lambda: self._inside(self._functions[name]))

    def _inside(self, parent: Any) -> Iterator[Operation]:
        for region in parent.regions:
            for block in region.blocks:
                for each in block.operations:
                    yield self._operation(each.operation)
                    yield from self._inside(each.operation)

    def _operation(self, op: Any) -> Operation:
        name, callees = op.name, []
        if name == "stablehlo.custom_call":
            name = op.attributes["call_target_name"].value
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
            [self.function(callee.value) for callee in callees],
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
