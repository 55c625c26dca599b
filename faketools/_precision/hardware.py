"""Which products a TPU and a GPU round, and to how many bits.

This is read from the output of their compilers, for a TPU v5e and an H100. The tests
compare these rules with that output.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

# Bits of mantissa. Three bfloat16 passes carry an operand as the sum of two bfloat16s.
_BFLOAT16, _TENSORFLOAT32, _THREE_PASSES, _FLOAT32 = 7, 10, 15, 23
# With fewer elements in its operands, a GPU multiplies in a plain loop: two matrices,
# and a matrix with a vector.
_SMALLEST_GPU_GEMM, _SMALLEST_GPU_GEMV = 100, 10_000_000

_TPU_LEVELS = {
    lax.Precision.DEFAULT: _BFLOAT16,
    lax.Precision.HIGH: _THREE_PASSES,
    lax.Precision.HIGHEST: _FLOAT32,
}
_ALGORITHMS = {
    "BF16_BF16_BF16": _BFLOAT16,
    "BF16_BF16_F32": _BFLOAT16,
    "BF16_BF16_F32_X3": _THREE_PASSES,
    "BF16_BF16_F32_X6": _FLOAT32,
    "BF16_BF16_F32_X9": _FLOAT32,
    "F16_F16_F16": _TENSORFLOAT32,
    "F16_F16_F32": _TENSORFLOAT32,
    "F32_F32_F32": _FLOAT32,
    "TF32_TF32_F32": _TENSORFLOAT32,
    "TF32_TF32_F32_X3": _FLOAT32,
}
_NOT_ON_TPU = ("TF32_TF32_F32", "TF32_TF32_F32_X3", "F16_F16_F32", "F32_F32_F32")


class Sizes(NamedTuple):
    """A product as `batch` matrix products of [rows, inner] by [inner, columns]."""

    batch: int
    rows: int
    inner: int
    columns: int


MantissaBits = tuple[int, int]
Model = Callable[[object, Sizes | None], MantissaBits | None]
"""Takes a product's `precision` and its sizes, which a convolution lacks.

It says how many bits each operand keeps. With None, JAX treats the product as usual.
"""


def _levels(precision: object) -> tuple[lax.Precision, ...] | None:
    """Returns the level asked for each operand, or None if an algorithm is named."""
    if precision is None or precision is lax.DotAlgorithmPreset.DEFAULT:
        return lax.Precision.DEFAULT, lax.Precision.DEFAULT
    return precision if type(precision) is tuple else None


def _algorithm_name(precision: object) -> str:
    """Names a custom algorithm like the preset with the same types and passes."""
    if not isinstance(precision, lax.DotAlgorithm):
        return str(precision)
    types = (np.dtype(each) for each in precision[:3])
    name = "_".join(f"{'B' * (t == jnp.bfloat16)}F{8 * t.itemsize}" for t in types)
    passes = precision.num_primitive_operations
    return name if passes == 1 else f"{name}_X{passes}"


def _on_tpu(precision: object, sizes: Sizes | None) -> MantissaBits | None:
    if levels := _levels(precision):
        bits = _TPU_LEVELS[levels[0]], _TPU_LEVELS[levels[1]]
    elif (algorithm := _algorithm_name(precision)) in _NOT_ON_TPU:
        raise NotImplementedError(
            f"A TPU does not have the algorithm {algorithm}. Use a precision such as "
            "'highest', or BF16_BF16_F32, BF16_BF16_F32_X3 or BF16_BF16_F32_X6."
        )
    elif algorithm in _ALGORITHMS:
        bits = _ALGORITHMS[algorithm], _ALGORITHMS[algorithm]
    else:
        return None
    if sizes:
        batch, rows, inner, columns = sizes
        # The matrix unit takes matrix-vector products only in batches.
        if inner < 2 or sum(size > 1 for size in (batch, rows, columns)) < 2:
            return _FLOAT32, _FLOAT32
    return bits


def _on_gpu(precision: object, sizes: Sizes | None) -> MantissaBits | None:
    if (levels := _levels(precision)) is None:
        bits = _ALGORITHMS.get(_algorithm_name(precision))
        return None if bits is None else (bits, bits)
    exact = lax.Precision.HIGHEST in levels
    if sizes:
        _, rows, inner, columns = sizes
        least = _SMALLEST_GPU_GEMM if min(rows, columns) > 1 else _SMALLEST_GPU_GEMV
        exact |= min(inner, max(rows, columns)) < 2 or (rows + columns) * inner < least
    return (_FLOAT32, _FLOAT32) if exact else (_TENSORFLOAT32, _TENSORFLOAT32)


MODELS: dict[str, Model] = {"tpu": _on_tpu, "gpu": _on_gpu}
