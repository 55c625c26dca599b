"""Rounds the operands of products and convolutions as JAX lowers them for a CPU.

Lowering comes after `grad` and `vmap`, and is the same for jitted and eager code, so
one hook reaches them all.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from faketools._jax.compiled.fake_programs import SCOPE
from faketools._jax.extend import source_info_util
from faketools._jax.hooks.lowering import on_rule
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names, private
from faketools._jax.types import LoweringRuleContext

_EXACT = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
_Axes = tuple[Sequence[int], Sequence[int]]


class Sizes(NamedTuple):
    """A product as `batch` matrix products of [rows, inner] by [inner, columns]."""

    batch: int
    rows: int
    inner: int
    columns: int


class Product(NamedTuple):
    """A product or, if it has no sizes, a convolution."""

    dtype: np.dtype[np.generic]
    precision: object
    sizes: Sizes | None


MantissaBits = tuple[int, int]
Model = Callable[[Product], MantissaBits | None]
"""Says how many bits each operand keeps. With None, JAX treats the product as usual."""


@contextlib.contextmanager
def operands_rounded(model: Model) -> Iterator[None]:
    lower = functools.partial(_lower, model)
    with (
        on_rule(lax.dot_general_p, lower, "cpu"),
        on_rule(lax.conv_general_dilated_p, lower, "cpu"),
        wrapped(Names.dot_general_bind, functools.partial(_bind, model)),
    ):
        yield


def _product(
    lhs: jax.core.ShapedArray, rhs: jax.core.ShapedArray, params: dict[str, Any]
) -> Product:
    dtype = max(lhs.dtype, rhs.dtype, key=lambda t: (t.kind in "fc", t.itemsize))
    if "window_strides" in params:
        return Product(dtype, params["precision"], None)
    summed: _Axes
    summed, paired = params["dimension_numbers"]

    def free(aval: jax.core.ShapedArray, side: int) -> int:
        used = {*summed[side], *paired[side]}
        return math.prod(n for i, n in enumerate(aval.shape) if i not in used)

    batch, inner = (math.prod(lhs.shape[i] for i in a[0]) for a in (paired, summed))
    sizes = Sizes(batch, free(lhs, 0), inner, free(rhs, 1))
    return Product(dtype, params["precision"], sizes)


def _bind(
    model: Model,
    bind: Callable[..., object],
    lhs: object,
    rhs: object,
    **params: object,
) -> object:
    """Judges a replica's product by its own shape, before a fake stacks the replicas.

    Otherwise one vector for each replica would count as a matrix, and be rounded.
    """
    if SCOPE in str(source_info_util.current_name_stack()):
        product = _product(jax.typeof(lhs), jax.typeof(rhs), params)
        if product.dtype in _BITS and _keeps_all(model(product), product.dtype):
            params["precision"] = _EXACT
    return bind(lhs, rhs, **params)


# The types that may be rounded, and the bits of their mantissas.
_BITS = {np.dtype(t): np.finfo(t).nmant for t in (np.float16, np.float32, np.complex64)}


def _keeps_all(bits: MantissaBits | None, dtype: np.dtype[np.generic]) -> bool:
    return bits is not None and min(bits) >= _BITS[dtype]


def _lower(
    model: Model,
    lower: Callable[..., object],
    context: LoweringRuleContext,
    *operands: object,
    **params: object,
) -> object:
    lhs, rhs = avals = [
        aval for aval in context.avals_in if isinstance(aval, jax.core.ShapedArray)
    ]
    product = _product(lhs, rhs, params)
    if product.dtype not in _BITS or (bits := model(product)) is None:
        return lower(context, *operands, **params)
    rounded = map(_rounded, operands, [aval.dtype for aval in avals], bits)
    return lower(context, *rounded, **{**params, "precision": _EXACT})


def _rounded(value: object, dtype: np.dtype[np.generic], bits: int) -> object:
    hlo = private.hlo
    if bits >= _BITS.get(dtype, 0):
        return value
    if dtype.kind == "c":
        parts = hlo.real(value), hlo.imag(value)
        return hlo.complex(*(_rounded(x, np.dtype(np.float32), bits) for x in parts))
    return hlo.reduce_precision(value, exponent_bits=8, mantissa_bits=bits)
