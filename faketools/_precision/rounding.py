"""Rounds the operands of products and convolutions as JAX lowers them for a CPU.

Lowering comes after `grad` and `vmap`, and is the same for jitted and eager code, so
one hook reaches them all.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jax.typing import DTypeLike

from faketools._hardware.devices import hardware_of
from faketools._hardware.opaque import widened
from faketools._jax import meshes
from faketools._jax.cache_scopes import Scope
from faketools._jax.hooks.lowering import on_rule
from faketools._jax.names import private
from faketools._jax.types import Aval, Equation, LoweringRuleContext
from faketools._precision.hardware import MODELS, Sizes
from faketools._replicas.stacked.rewrites import REWRITES
from faketools._util.shared_patch import SharedPatch

_EXACT = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
_ALGORITHM = lax.DotAlgorithm | lax.DotAlgorithmPreset
# The types that a precision level may round, and the bits of their mantissas.
_BITS = {np.dtype(t): np.finfo(t).nmant for t in (np.float16, np.float32, np.complex64)}


class _Rounding(NamedTuple):
    platform: str
    # If false, only the programs for devices that stand for `platform` are rounded.
    everywhere: bool


def rounding_everywhere(platform: str) -> AbstractContextManager[None]:
    """Rounds every program as on `platform`, which is "tpu" or "gpu"."""
    return _requested(_Rounding(platform, everywhere=True))


def rounding_on_stand_ins(platform: str) -> AbstractContextManager[None]:
    """Rounds the programs for devices that stand for `platform`, unless it is "cpu"."""
    if platform not in MODELS:
        return contextlib.nullcontext()
    return _requested(_Rounding(platform, everywhere=False))


@contextlib.contextmanager
def _requested(rounding: _Rounding) -> Iterator[None]:
    with _ROUNDING.on(rounding), _WHILE_OPEN[rounding].opened():
        yield


@contextlib.contextmanager
def _hooks(latest: _Rounding) -> Iterator[None]:
    with (
        on_rule(lax.dot_general_p, _lower, "cpu"),
        on_rule(lax.conv_general_dilated_p, _lower, "cpu"),
        REWRITES.on(_with_exactness_kept),
        _WHILE_LATEST[latest].opened(),
    ):
        yield


# The latest request decides what is compiled or, where it does not apply, the others.
_WHILE_OPEN = collections.defaultdict[_Rounding, Scope](Scope)
_WHILE_LATEST = collections.defaultdict[_Rounding, Scope](Scope)
_ROUNDING: SharedPatch[_Rounding] = SharedPatch(_hooks)


def _on_one_device(aval: Aval) -> Sequence[int]:
    """Only a split over Explicit axes is known before the program is partitioned."""
    shape, sharding = meshes.of_array(aval).shape, meshes.sharding_in_type(aval)
    if sharding is None or not sharding.mesh.explicit_axes:
        return tuple(shape)
    return tuple(sharding.shard_shape(shape))


def _sizes(lhs: Aval, rhs: Aval, result: Aval, params: Mapping[str, Any]) -> Sizes:
    summed, (paired, _) = params["dimension_numbers"]
    # If only one operand is split where they are summed, it is gathered first.
    inner = max(
        math.prod(_on_one_device(aval)[i] for i in dims)
        for aval, dims in zip((lhs, rhs), summed, strict=True)
    )
    shape, rows_end = _on_one_device(result), meshes.of_array(lhs).ndim - len(summed[0])
    batch, rows = math.prod(shape[: len(paired)]), shape[len(paired) : rows_end]
    return Sizes(batch, math.prod(rows), inner, math.prod(shape[rows_end:]))


def _with_exactness_kept(equation: Equation) -> Equation:
    """Judges a replica's product by its own shape, before a fake stacks the replicas.

    Otherwise one vector for each replica would count as a matrix, and be rounded.
    Stacking only makes a product larger, so one that is rounded stays so.
    """
    roundings, params = _ROUNDING.settings(), equation.params
    if equation.primitive is not lax.dot_general_p or not roundings:
        return equation
    lhs, rhs, result = (each.aval for each in (*equation.invars, *equation.outvars))
    model, precision = MODELS[roundings[-1].platform], params["precision"]
    bits = model(precision, _sizes(lhs, rhs, result, params))
    # With an algorithm, JAX itself may convert the operands, whatever their sizes.
    converts = any(
        _converted_to(precision, meshes.of_array(lhs).dtype, i) for i in (0, 1)
    )
    if converts or bits != model(_EXACT, None):
        return equation
    exact: Equation = equation.replace(params={**params, "precision": _EXACT})
    return exact


def _lower(
    lower: Callable[..., Sequence[object]],
    context: LoweringRuleContext,
    *operands: object,
    **params: Any,
) -> object:
    hardware = hardware_of(context.module_context.backend)
    platforms = [
        each.platform
        for each in _ROUNDING.settings()
        if each.everywhere or (hardware and hardware.chip.platform == each.platform)
    ]
    lhs, rhs = avals = list(map(meshes.of_array, context.avals_in))
    out = meshes.of_array(context.avals_out[0]).dtype
    wide = widened(operands, mlir.dtype_to_ir_type(out)) if hardware else operands
    if wide is not operands:
        context = context.replace(avals_in=[each.update(dtype=out) for each in avals])
        return lower(context, *wide, **params)
    dtype = max(lhs.dtype, rhs.dtype, key=lambda t: (t.kind in "fc", t.itemsize))
    precision, sizes = params["precision"], None
    if "window_strides" not in params:
        sizes = _sizes(lhs, rhs, context.avals_out[0], params)
    elif isinstance(precision, _ALGORITHM):
        precision = None  # JAX drops an algorithm when it lowers a convolution.
    if precision is lax.DotAlgorithmPreset.DEFAULT:
        precision = None
    is_algorithm = isinstance(precision, _ALGORITHM)
    may_round = dtype in _BITS or (is_algorithm and jnp.issubdtype(dtype, jnp.floating))
    if not (
        platforms and may_round and (bits := MODELS[platforms[-1]](precision, sizes))
    ):
        return lower(context, *operands, **params)
    rounded = []
    for side, (value, aval) in enumerate(zip(operands, avals, strict=True)):
        if narrower := _converted_to(precision, aval.dtype, side):
            value = _narrowed(value, aval.dtype, narrower)
        rounded.append(_rounded(value, aval.dtype, bits[side]))
    (result,) = lower(context, *rounded, **{**params, "precision": _EXACT})
    if is_algorithm:
        result = _narrowed(result, out, precision.accumulation_type)
    return [result]


def _converted_to(
    precision: object, dtype: np.dtype[np.generic], side: int
) -> DTypeLike | None:
    """Returns the type to which JAX converts an operand for a product's algorithm."""
    taken: Sequence[DTypeLike] = ()
    if isinstance(precision, lax.DotAlgorithm):
        taken = [(precision.lhs_precision_type, precision.rhs_precision_type)[side]]
    elif isinstance(precision, lax.DotAlgorithmPreset):
        taken = precision.supported_lhs_types or ()
    return taken[0] if taken and dtype not in taken else None


def _narrowed(value: Any, dtype: np.dtype[np.generic], narrower: DTypeLike) -> object:
    """Keeps a value's type, but only what `narrower` can hold."""
    if dtype == narrower or not jnp.issubdtype(dtype, jnp.floating):
        return value
    element = mlir.dtype_to_ir_type(np.dtype(narrower))
    there = private.ir.RankedTensorType.get(value.type.shape, element)
    # XLA may drop a pair of conversions, but not across a barrier.
    kept = private.hlo.optimization_barrier([private.hlo.convert(there, value)])
    return private.hlo.convert(value.type, kept)


def _rounded(value: object, dtype: np.dtype[np.generic], bits: int) -> object:
    hlo = private.hlo
    if bits >= _BITS.get(dtype, 0):
        return value
    if dtype.kind == "c":
        parts = hlo.real(value), hlo.imag(value)
        return hlo.complex(*(_rounded(x, np.dtype(np.float32), bits) for x in parts))
    return hlo.reduce_precision(value, exponent_bits=8, mantissa_bits=bits)
