"""Names for more of JAX's types in annotations. At run time they import nothing."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax._src.array import ArrayImpl, Shard
    from jax._src.dispatch import _DeferredShardArg as Transfer
    from jax._src.interpreters.mlir import LoweringParameters, LoweringResult
    from jax._src.interpreters.pxla import (
        ExecuteReplicated as Call,
        MeshComputation as Lowering,
        MeshExecutableFastpathData as FastPath,
        UnloadedMeshExecutable,
    )
    from jaxlib.mlir.ir import Module, Operation, SymbolTable
    from jaxlib.mlir.passmanager import PassManager
    from jaxlib.xla_client import (
        Client,
        CompileOptions,
        HloSharding,
        LoadedExecutable,
        Memory,
    )
else:
    ArrayImpl = Call = Client = CompileOptions = FastPath = HloSharding = object
    LoadedExecutable = LoweringParameters = LoweringResult = Memory = Module = object
    Lowering = Operation = PassManager = Shard = SymbolTable = Transfer = object
    UnloadedMeshExecutable = object

__all__ = [
    "ArrayImpl",
    "Call",
    "Client",
    "CompileOptions",
    "FastPath",
    "HloSharding",
    "LoadedExecutable",
    "Lowering",
    "LoweringParameters",
    "LoweringResult",
    "Memory",
    "Module",
    "Operation",
    "PassManager",
    "Shard",
    "SymbolTable",
    "Transfer",
    "UnloadedMeshExecutable",
]
