"""Names for more of JAX's types in annotations. At run time they import nothing."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax._src.array import ArrayImpl, Shard
    from jax._src.dispatch import _DeferredShardArg as Transfer
    from jax._src.interpreters.mlir import LoweringParameters, LoweringResult
    from jax._src.interpreters.pxla import (
        ExecuteReplicated as Call,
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
    Operation = PassManager = Shard = SymbolTable = Transfer = (
        UnloadedMeshExecutable
    ) = object

__all__ = [
    "ArrayImpl",
    "Call",
    "Client",
    "CompileOptions",
    "FastPath",
    "HloSharding",
    "LoadedExecutable",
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
