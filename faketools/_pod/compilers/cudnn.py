"""Counts cuDNN's attention as one operation, since it compiles only with a GPU.

XLA's `--xla_gpu_cudnn_deviceless_compilation_mode` gets further, but then fails inside
cuDNN. So JAX's call keeps its operands, results and statistics, and gets another name,
for which both the GPU's compiler and the CPU's have a handler that does nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax

from faketools._jax.hooks.lowering import on_rule
from faketools._jax.names import Names, private
from faketools._jax.types import Jaxpr, LoweringRuleContext
from faketools._pod import runs

NOTE = (
    "cuDNN's attention is estimated: it counts as one operation with its operands, "
    "results and statistics, and without its workspace."
)
_TARGET = "__cudnn$fmhaEstimated"
_FFI = 4  # StableHLO's number for the typed calling convention.


def is_used(jaxpr: Jaxpr) -> bool:
    return bool(private.jaxpr_has_primitive(jaxpr.jaxpr, "dot_product_attention"))


@contextlib.contextmanager
def as_one_operation() -> Iterator[None]:
    """The rules run inside the compiler, which calls back to partition the kernel."""
    with contextlib.ExitStack() as stack:
        for kind in "fwd", "bwd", "fp8_fwd", "fp8_bwd":
            primitive = Names.cudnn_attention.member(
                f"_dot_product_attention_{kind}_p"
            ).value
            stack.enter_context(on_rule(primitive, _lower, "cuda"))
        yield


def _lower(
    original: Callable[..., object],
    context: LoweringRuleContext,
    *operands: object,
    **params: object,
) -> object:
    results = original(context, *operands, **params)
    if runs.run_on(context.module_context.backend):
        _register_target()
        ir = private.ir
        call = next(
            each.attributes
            for each in reversed(list(ir.InsertionPoint.current.block.operations))
            if "call_target_name" in each.attributes
            and each.attributes["call_target_name"].value.startswith("__cudnn$fmha")
        )
        call["call_target_name"] = ir.StringAttr.get(_TARGET)
        call["api_version"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _FFI)
        call["backend_config"] = ir.DictAttr.get({})
        call["called_computations"] = ir.ArrayAttr.get([])
    return results


@functools.cache
def _register_target() -> None:
    handler = private.custom_call_targets("cpu")["dce_sink"]
    for platform in "cpu", "CUDA":
        jax.ffi.register_ffi_target(_TARGET, handler, platform=platform)
