"""`fake_precision`: products are as coarse on a CPU as on an accelerator.

Which products an accelerator rounds is read from the output of its compiler, for a
TPU v5e and an H100. The tests compare these rules with that output.
"""

import contextlib
from collections.abc import Iterator
from typing import Literal

from jax import lax

from faketools._jax.cache_scopes import Scope
from faketools._precision.rounding import (
    MantissaBits,
    Model,
    Product,
    operands_rounded,
)
from faketools._util.lifecycle import Fake, PlainFake
from faketools._util.shared_patch import SharedPatch

# Bits of mantissa. Three bfloat16 passes carry an operand as the sum of two bfloat16s.
_BFLOAT16, _TENSORFLOAT32, _THREE_PASSES, _FLOAT32 = 7, 10, 15, 23
# Below this many elements in its operands, a GPU multiplies in a plain loop.
_SMALLEST_GPU_GEMM = 100

_TPU_LEVELS = {
    lax.Precision.DEFAULT: _BFLOAT16,
    lax.Precision.HIGH: _THREE_PASSES,
    lax.Precision.HIGHEST: _FLOAT32,
}
_TPU_ALGORITHMS = {
    "BF16_BF16_F32": _BFLOAT16,
    "BF16_BF16_F32_X3": _THREE_PASSES,
    "BF16_BF16_F32_X6": _FLOAT32,
}
_NOT_ON_TPU = ("TF32_TF32_F32", "TF32_TF32_F32_X3", "F16_F16_F32", "F32_F32_F32")
_GPU_ALGORITHMS = {
    **_TPU_ALGORITHMS,
    "BF16_BF16_F32_X9": _FLOAT32,
    "TF32_TF32_F32": _TENSORFLOAT32,
    "TF32_TF32_F32_X3": _FLOAT32,
}


def fake_precision(hardware: Literal["tpu", "gpu"]) -> PlainFake:
    """Rounds the operands of products and convolutions as an accelerator does.

    A CPU multiplies float32 exactly, so a test with a tight tolerance can pass on a
    laptop and fail on the pod. Under this fake it fails on the laptop too. It acts
    forward and backward, jitted or not, and under the other fakes, and it honours
    `precision=` and `jax.default_matmul_precision`. It models the rounding of the
    operands, and is not bit-exact.

    Args:
        hardware: `"tpu"` rounds to bfloat16 by default, and `"gpu"` to TensorFloat-32.

    Returns:
        A fake, to use in a `with` block or as a decorator.

    Raises:
        ValueError: `hardware` is neither of those.

    Example:
        >>> x = (1 + 2**-9) * jnp.eye(128)
        >>> with faketools.fake_precision("tpu"):
        ...     print((x @ jnp.eye(128))[0, 0])
        ...     print(jnp.dot(x, jnp.eye(128), precision="highest")[0, 0])
        1.0
        1.0019531
    """
    if not (isinstance(hardware, str) and hardware in _MODELS):
        raise ValueError(
            f"fake_precision: hardware must be 'tpu' or 'gpu', got {hardware!r}."
        )
    model = _MODELS[hardware]
    return Fake(f"fake_precision({hardware!r})", lambda: _ROUNDING.on(model))


def _levels(precision: object) -> tuple[lax.Precision, ...] | None:
    """Returns the level asked for each operand, or None if an algorithm is named."""
    if precision is None or precision is lax.DotAlgorithmPreset.DEFAULT:
        return lax.Precision.DEFAULT, lax.Precision.DEFAULT
    return precision if type(precision) is tuple else None


def _on_tpu(product: Product) -> MantissaBits | None:
    algorithm = getattr(product.precision, "name", "")
    if levels := _levels(product.precision):
        bits = _TPU_LEVELS[levels[0]], _TPU_LEVELS[levels[1]]
    elif algorithm in _TPU_ALGORITHMS:
        bits = _TPU_ALGORITHMS[algorithm], _TPU_ALGORITHMS[algorithm]
    elif algorithm in _NOT_ON_TPU:
        raise NotImplementedError(
            f"fake_precision('tpu'): a TPU does not have the algorithm {algorithm}. "
            f"Use a precision such as 'highest', or {', '.join(_TPU_ALGORITHMS)}."
        )
    else:
        return None
    if product.sizes:
        batch, rows, inner, columns = product.sizes
        # The matrix unit takes matrix-vector products only in batches.
        if inner < 2 or sum(size > 1 for size in (batch, rows, columns)) < 2:
            return _FLOAT32, _FLOAT32
    return bits


def _on_gpu(product: Product) -> MantissaBits | None:
    if (levels := _levels(product.precision)) is None:
        bits = _GPU_ALGORITHMS.get(getattr(product.precision, "name", ""))
        return None if bits is None else (bits, bits)
    exact = lax.Precision.HIGHEST in levels
    if product.sizes:
        _, rows, inner, columns = product.sizes
        exact |= min(rows, inner, columns) < 2
        exact |= (rows + columns) * inner < _SMALLEST_GPU_GEMM
    return (_FLOAT32, _FLOAT32) if exact else (_TENSORFLOAT32, _TENSORFLOAT32)


@contextlib.contextmanager
def _rounding(model: Model) -> Iterator[None]:
    with operands_rounded(model), _COMPILED_WITH[model].opened():
        yield


_MODELS: dict[str, Model] = {"tpu": _on_tpu, "gpu": _on_gpu}
_COMPILED_WITH = {model: Scope() for model in _MODELS.values()}
_ROUNDING: SharedPatch[Model] = SharedPatch(_rounding)
