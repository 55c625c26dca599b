"""Quick tests, run on the device, that spare passing values a trip to the host.

They never decide that a check fails. They answer "surely fine" or "ask the rule",
and leave a margin for everything in which XLA differs from NumPy: subnormal numbers
count as zero, conversions round, and multiplications are fused.
"""

import jax
import jax.numpy as jnp
import numpy as np

from faketools._asserts.compare import rules
from faketools._asserts.compare.device_copies import Array
from faketools._util.prng_keys import is_key_dtype

Mask = Array | bool


def surely_holds(rule: rules.Rule, operands: list[Array]) -> Mask:
    """Takes traced or NumPy arrays that broadcast together; returns a traced mask."""
    all_traced = not any(isinstance(x, np.ndarray) for x in operands)
    if all_traced and is_key_dtype(operands[0].dtype):
        words = list(map(jax.random.key_data, operands))
        return words[0] == words[-1]
    if not all(_is_numeric(x.dtype) for x in operands):
        return False
    traced = next(x for x in operands if not isinstance(x, np.ndarray))
    with np.errstate(all="ignore"):
        operands = [_like(x, traced.dtype) for x in operands]
    match rule:
        case rules.Finite():
            return jnp.isfinite(operands[0])
        case rules.Close():
            return _close(rule, *operands)
        case rules.WithinUlps():
            return _within_ulps(rule, *operands)
        case rules.Between():
            x, low, high = operands
            return _ordered(low, x, rule.low) & _ordered(x, high, rule.high)
        case rules.Divisible() if all(x.dtype == traced.dtype for x in operands):
            a, b = operands
            return (a % b == 0) & (b != 0) if traced.dtype.kind in "iu" else False
    return False


def _is_numeric(dtype: np.dtype) -> bool:
    return not is_key_dtype(dtype) and rules.working_dtype(dtype).kind in "biufc"


def _like(x: Array, dtype: np.dtype) -> Array:
    """Gives a host constant the traced operand's dtype, if no value changes."""
    if isinstance(x, np.ndarray):
        x = rules.widened(x)
        if x.dtype.kind != "c" and rules.Close().holds_everywhere(
            x.ravel(), x.ravel().astype(dtype)
        ):
            return x.astype(dtype)
    return x


def _is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _bits(x: Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, f"uint{rules.float_info(x.dtype).bits}")


def _identical(a: Array, b: Array, equal_nan: bool) -> Mask:
    if a.dtype != b.dtype:
        return False
    if a.dtype.kind == "c":
        return _identical(a.real, b.real, equal_nan) & _identical(
            a.imag, b.imag, equal_nan
        )
    if not _is_float(a):
        return jnp.equal(a, b)
    return (_bits(a) == _bits(b)) & (equal_nan | ~jnp.isnan(a))


def _floats(*operands: Array) -> tuple[list[jax.Array], jax.Array]:
    """Returns the operands in one float dtype, and a bound on what that lost."""
    kinds = [x.dtype.kind for x in operands]
    wide = jax.dtypes.canonicalize_dtype(complex if "c" in kinds else float)
    if all(x.dtype.itemsize <= 4 for x in operands):
        wide = np.dtype(np.float32)
    with np.errstate(all="ignore"):
        floats = [jnp.asarray(x.astype(wide)) for x in operands]
    info = rules.float_info(wide)
    lost = jnp.asarray(4 * info.tiny)
    for x, converted in zip(operands, floats, strict=True):
        if x.dtype != wide and x.dtype.itemsize >= 4:
            lost += jnp.abs(converted) * info.eps
    return floats, lost


def _close(rule: rules.Close, a: Array, b: Array) -> Mask:
    same = _identical(a, b, rule.equal_nan)
    if not (rule.rtol or rule.atol):
        return same
    rtol, atol, margin = rule.rtol, rule.atol, 0.9999
    (x, y), lost = _floats(a, b)
    if np.float16 in (a.dtype, b.dtype):  # The rule then computes in float16.
        with np.errstate(all="ignore"):
            rtol, atol = (min(t, float(np.float16(t))) for t in (rtol, atol))
        margin, lost = 0.99, lost + 2e-7
    size = jnp.abs(y)  # Infinite for some complex numbers that are not.
    near = jnp.abs(x - y) + lost < margin * (atol + rtol * size)
    return same | (near & jnp.isfinite(size))


def _within_ulps(rule: rules.WithinUlps, a: Array, b: Array) -> Mask:
    if a.dtype != b.dtype or not _is_float(a) or a.dtype.itemsize < 2:
        return _identical(a, b, rule.equal_nan)
    x, y = _bits(a), _bits(b)
    near = jnp.maximum(x, y) - jnp.minimum(x, y) <= int(min(rule.maxulp, 100))
    return near & jnp.isfinite(a) & jnp.isfinite(b)


def _ordered(a: Array, b: Array, or_equal: bool | None) -> Mask:
    if or_equal is None:
        return True
    (x, y), lost = _floats(a, b)
    return (x + lost < y) | (or_equal & _identical(a, b, equal_nan=False))
