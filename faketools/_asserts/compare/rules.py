"""What each value assertion requires of an element. Every verdict comes from here.

A rule works on NumPy arrays of one shape and rank 1 or more, under
`np.errstate(all="ignore")`. Traced values are judged by the same code, on the host.
`Close` is the comparison rule: it does NumPy's arithmetic in NumPy's precision, so
it agrees with `numpy.testing`, except that it never rounds a difference away.
"""

import cmath
import dataclasses
import enum
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Protocol, SupportsFloat, cast

import jax
import jax.numpy as jnp
import numpy as np

from faketools._asserts.common.assertion import Misuse
from faketools._jax.unknowns import Aspect, why_unknown
from faketools._util.first_difference import first_difference
from faketools._util.prng_keys import is_key
from faketools._util.text import brief

Values = np.ndarray
_NUMBERS = "biufc"
float_info = cast(Callable[[np.dtype], "np.finfo[np.float64]"], jnp.finfo)


class Typed(Protocol):
    """An array, or whatever else has its shape and dtype."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


@functools.cache
def working_dtype(dtype: np.dtype) -> np.dtype:
    """Returns a dtype that NumPy computes with and that holds every value exactly."""
    if dtype == jax.dtypes.float0:
        return np.dtype(bool)
    if dtype.isbuiltin == 2:  # bfloat16, float8, int4 and the like.
        if jnp.issubdtype(dtype, jnp.floating):
            return np.dtype(np.float32)
        if jnp.issubdtype(dtype, jnp.integer):
            return np.dtype(np.int8)
    return dtype


def widened(x: Values) -> Values:
    """Returns `x` in its `working_dtype`. A float0 array becomes zeros."""
    dtype = working_dtype(x.dtype)
    if dtype is x.dtype or dtype == x.dtype:
        return x
    return np.zeros(x.shape, dtype) if dtype.kind == "b" else x.astype(dtype)


def element_text(x: Values) -> str:
    """Shows the only element of `x`, with enough digits to tell it from others."""
    value = widened(x).flat[0]
    if isinstance(value, np.void) and not value.dtype.names and x.itemsize % 4 == 0:
        return f"key {np.frombuffer(value.tobytes(), np.uint32).tolist()}"
    if x.dtype.kind in "OSUT":
        return brief(value.item() if isinstance(value, np.generic) else value)
    return str(value)


def _element_texts(elements: Sequence[Values]) -> list[str]:
    """Floats of two dtypes can look alike and differ; float64 tells them apart."""
    texts = list(map(element_text, elements))
    if len(elements) == 2 and {x.dtype.kind for x in elements} <= set("OSUT"):
        found = first_difference(*(x.ravel().tolist()[0] for x in elements))
        return [found.text()]
    if len(set(texts)) == len(texts) or len({x.dtype for x in elements}) == 1:
        return texts
    return [
        element_text(x.astype(np.float64)) if widened(x).dtype.char in "ef" else text
        for x, text in zip(elements, texts, strict=True)
    ]


def checked_tolerance(name: str, value: object) -> float:
    """Returns a tolerance as a float, if it is one number that is not negative."""
    if reason := why_unknown(value, Aspect.VALUES):
        raise Misuse(f"{name} is not known: {reason}")
    try:
        if hasattr(value, "__float__") and (number := float(value)) >= 0:
            return number
    except (TypeError, ValueError):
        pass
    raise Misuse(f"{name} must be one known number, 0 or more, got {brief(value)}.")


def incomparable(a: object, b: object) -> Misuse:
    """Returns the error for two objects whose `==` compares arrays."""
    return Misuse(
        f"cannot compare {brief(a)} with {brief(b)}: `==` gives no single answer. "
        "If it holds arrays, register its class as a pytree."
    )


class Rule:
    """A condition on the elements at one position of one or more arrays."""

    def refusal(self, *operands: Typed) -> str | None:
        """Says what is wrong with the operands' shapes or dtypes, if anything is."""
        return None

    def holds(self, *values: Values) -> Values:
        """Returns where the condition is met."""
        raise NotImplementedError

    def holds_everywhere(self, *values: Values) -> bool:
        return bool(self.holds(*values).all())

    def badness(self, *values: Values) -> Values | None:
        """Ranks elements that fail, NaN highest. With None the first is shown."""
        return None

    def text(self, *elements: Values) -> str:
        """Shows one failing position, given as arrays of one element."""
        text = " vs ".join(_element_texts(elements))
        return f"{text}, and NaN equals nothing here" if text == "nan vs nan" else text


@dataclasses.dataclass(frozen=True)
class Close(Rule):
    """`|a - b| <= atol + rtol * |b|`; by default, equality.

    An infinity is close only to itself, and what is not a number must be equal.
    Shapes must be equal, except that a scalar broadcasts unless `strict`, which also
    requires equal dtypes.
    """

    rtol: float = 0.0
    atol: float = 0.0
    equal_nan: bool = True
    strict: bool = False

    def refusal(self, *operands: Typed) -> str | None:
        a, b = operands
        if a.shape != b.shape and (self.strict or (a.shape and b.shape)):
            return "shapes differ"
        if a.dtype != b.dtype and (self.strict or is_key(a) or is_key(b)):
            return "dtypes differ"
        return None

    def holds(self, *values: Values) -> Values:
        a, b = map(widened, values)
        if a.dtype.kind not in _NUMBERS or b.dtype.kind not in _NUMBERS:
            return self._holds_for_others(a, b)
        gap = _gap(a, b)
        good: Values = (a == b) & ~(gap > 0)  # `==` rounds 64-bit integers.
        if self.rtol or self.atol:
            good |= (gap <= self._allowed(b)) & (gap < np.inf)
            overflowed = np.isinf(gap) & np.isfinite(a) & np.isfinite(b)
            if overflowed.any():
                scaled = dataclasses.replace(self, atol=self.atol / 4)
                good[overflowed] = scaled.holds(a[overflowed] / 4, b[overflowed] / 4)
        if self.equal_nan:
            good |= np.isnan(a) & np.isnan(b)
        return good

    def holds_everywhere(self, *values: Values) -> bool:
        a, b = map(widened, values)
        if a.dtype.kind in _NUMBERS and b.dtype.kind in _NUMBERS:
            tolerant = self.rtol or self.atol
            if tolerant and a.dtype.kind in "fc":
                excess = _gap(a, b)
                excess -= self._allowed(b)  # NaN or infinite if either value is.
                if excess.max(initial=0) == 0:
                    return True
            elif not _rounds(a, b) and (a == b).all():
                return True
        return super().holds_everywhere(a, b)

    def badness(self, *values: Values) -> Values | None:
        a, b = map(widened, values)
        if a.dtype.kind in _NUMBERS and b.dtype.kind in _NUMBERS:
            return _gap(a, b)
        return None

    def _allowed(self, b: Values) -> Values:
        allowed: Values = np.abs(_inexact(b))
        if b.dtype.kind == "c":  # A finite number's modulus may overflow.
            halved = np.abs(b / 2) * self.rtol * 2
            allowed = np.where(np.isinf(allowed), halved, allowed * self.rtol)
        else:
            allowed *= self.rtol
        if self.atol:
            allowed += self.atol
        return allowed

    def _holds_for_others(self, a: Values, b: Values) -> Values:
        if "O" in (a.dtype.kind, b.dtype.kind):
            pairs = zip(a.ravel().tolist(), b.ravel().tolist(), strict=True)
            good = [self._holds_for_objects(x, y) for x, y in pairs]
            return np.array(good, bool).reshape(a.shape)
        try:
            equal: Values = a == b
        except TypeError:
            return np.zeros(a.shape, bool)
        return equal | ((a != a) & (b != b)) if self.equal_nan else equal

    def _holds_for_numbers(self, a: numbers.Complex, b: numbers.Complex) -> bool:
        if a != a or b != b:
            return bool(self.equal_nan and a != a and b != b)
        if not (_is_finite(a) and _is_finite(b)):
            return bool(a == b)
        # Python would round a large integer before it subtracts a float.
        x, y = (_exact(a.real), _exact(a.imag)), (_exact(b.real), _exact(b.imag))
        if x == y or math.inf in (self.rtol, self.atol):
            return True
        gap = _modulus(x[0] - y[0], x[1] - y[1])
        return gap <= Fraction(self.atol) + Fraction(self.rtol) * _modulus(*y)

    def _holds_for_objects(self, a: object, b: object) -> bool:
        if isinstance(a, numbers.Complex) and isinstance(b, numbers.Complex):
            return self._holds_for_numbers(a, b)
        if isinstance(a, np.ndarray | jax.Array) or isinstance(b, np.ndarray):
            x, y = np.asarray(a), np.asarray(b)  # From a ragged array.
            return x.shape == y.shape and self.holds_everywhere(x.ravel(), y.ravel())
        try:
            return a is b or bool(a == b)
        except ValueError:  # An object that is not a pytree compared its arrays.
            raise incomparable(a, b) from None


@dataclasses.dataclass(frozen=True)
class WithinUlps(Rule):
    """At most `maxulp` steps between floats of the wider of the two dtypes."""

    maxulp: float
    equal_nan: bool = True

    def refusal(self, *operands: Typed) -> str | None:
        a, b = operands
        return "shapes differ" if a.shape != b.shape else Close().refusal(a, b)

    def holds(self, *values: Values) -> Values:
        equal = Close(equal_nan=self.equal_nan)
        steps = _ulps(*values)
        if steps is None or not self.maxulp:  # Counting rounds 64-bit integers.
            return equal.holds(*values)
        a, b = map(widened, values)
        finite = np.isfinite(a) & np.isfinite(b)
        near = steps <= self.maxulp
        return near if finite.all() else np.where(finite, near, equal.holds(a, b))

    def badness(self, *values: Values) -> Values | None:
        steps = _ulps(*values)
        if steps is None:
            return Close().badness(*values)
        a, b = map(widened, values)
        return np.where(np.isnan(a) | np.isnan(b), np.nan, steps)

    def text(self, *elements: Values) -> str:
        steps = _ulps(*elements)
        if steps is None or not all(np.isfinite(widened(x)).all() for x in elements):
            return super().text(*elements)
        return f"{super().text(*elements)}, {steps.item()} ULP apart"


@dataclasses.dataclass(frozen=True)
class Finite(Rule):
    """No NaN and no infinity. An opaque object fails, since it could hide either."""

    def is_opaque(self, value: object) -> bool:
        return not isinstance(value, numbers.Complex | str | bytes | enum.Enum)

    def holds(self, *values: Values) -> Values:
        x = widened(values[0])
        if x.dtype.kind == "O":
            return np.array(list(map(_is_finite, x.flat)), bool).reshape(x.shape)
        if x.dtype.names:
            fields = (self.holds(x[name]) for name in x.dtype.names)
            each = [ok.all(tuple(range(x.ndim, ok.ndim))) for ok in fields]
            return np.asarray(np.all(each, axis=0))
        return np.isfinite(x) if x.dtype.kind in "fcmM" else np.ones(x.shape, bool)

    def holds_everywhere(self, *values: Values) -> bool:
        (x,) = values
        good = np.isfinite(x) if x.dtype.char in "fde" else self.holds(x)
        return bool(np.count_nonzero(good) == good.size)

    def text(self, *elements: Values) -> str:
        (x,) = elements
        opaque = x.dtype.kind == "O" and self.is_opaque(x.flat[0])
        return element_text(x) + (" is not an array or a number" if opaque else "")


@dataclasses.dataclass(frozen=True)
class Between(Rule):
    """`low < x < high`. Each end is included if true, and absent if None."""

    low: bool | None
    high: bool | None

    def holds(self, *values: Values) -> Values:
        # Python compares integers and floats of any size exactly.
        x, low, high = (widened(value).astype(object) for value in values)
        good = np.ones(x.shape, bool)
        for a, b, included in (low, x, self.low), (x, high, self.high):
            if included is not None:
                good &= a <= b if included else a < b
        return good

    def text(self, *elements: Values) -> str:
        x, low, high = _element_texts(elements)
        if self.high is None:
            return f"{x} is not {'>=' if self.low else '>'} {low}"
        if self.low is None:
            return f"{x} is not {'<=' if self.high else '<'} {high}"
        ends = "[]" if self.low else "()"
        return f"{x} is not in {ends[0]}{low}, {high}{ends[1]}"


@dataclasses.dataclass(frozen=True)
class Divisible(Rule):
    """`a` is a whole multiple of `b`, which is not 0."""

    def holds(self, *values: Values) -> Values:
        a, b = (widened(value).ravel().tolist() for value in values)
        return np.array(list(map(_divides, b, a)), bool).reshape(values[0].shape)

    def text(self, *elements: Values) -> str:
        return " is not divisible by ".join(map(element_text, elements))


def _divides(b: float, a: float) -> bool:
    if not (b and _is_finite(a) and _is_finite(b)):
        return a == 0 and abs(b) == math.inf
    return _exact(a) % _exact(b) == 0


def _exact(x: object) -> Fraction:
    """Returns a finite real number of any type as a fraction."""
    if isinstance(x, numbers.Rational):
        return Fraction(int(x.numerator), int(x.denominator))
    if isinstance(x, np.floating):
        return Fraction(*x.as_integer_ratio())
    assert isinstance(x, SupportsFloat)
    return Fraction(float(x))


def _modulus(real: Fraction, imaginary: Fraction) -> Fraction:
    small, large = sorted((abs(real), abs(imaginary)))
    return large and large * Fraction(math.hypot(1, small / large))


def _is_finite(value: object) -> bool:
    if isinstance(value, numbers.Rational | str | bytes | enum.Enum):
        return True
    return isinstance(value, numbers.Complex) and cmath.isfinite(value)


def _inexact(x: Values) -> Values:
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


def _is_long(x: Values) -> bool:
    return x.dtype.kind in "iu" and x.itemsize == 8


def _rounds(a: Values, b: Values) -> bool:
    """Whether `a == b` may round a 64-bit integer to find a common dtype."""
    return a.dtype != b.dtype and (_is_long(a) or _is_long(b))


def _gap(a: Values, b: Values) -> Values:
    """Returns `|a - b|`, which is zero only for equal numbers."""
    if _is_long(a) or _is_long(b):
        # A float64 holds the high and the low bits exactly, but not both at once.
        low_a, low_b = (x & 0xFFFF if _is_long(x) else False for x in (a, b))
        high_a, high_b = (
            _inexact(x ^ low if _is_long(x) else x)
            for x, low in ((a, low_a), (b, low_b))
        )
        gap = (high_a - high_b) + np.subtract(low_a, low_b, dtype=np.float64)
    else:
        gap = a - _inexact(b)
    result: Values = np.abs(gap) if gap.dtype.kind == "c" else np.abs(gap, out=gap)
    return result


def _ulps(*values: Values) -> Values | None:
    """Counts the floats from one value to the other; None if neither is a float."""
    a, b = values
    kinds = {working_dtype(x.dtype).kind for x in values}
    if not kinds <= set(_NUMBERS) or not kinds & set("fc"):
        return None
    if a.dtype != b.dtype:
        dtype = np.result_type(widened(a), widened(b))
        a, b = widened(a).astype(dtype), widened(b).astype(dtype)
    if a.dtype.kind == "c":
        real, imaginary = _ulps(a.real, b.real), _ulps(a.imag, b.imag)
        return None if real is None or imaginary is None else real.clip(imaginary)
    if a.itemsize > 8:
        raise Misuse(f"cannot count ULPs of {a.dtype}; cast to float64.")
    # Without its sign, a float's bits count the floats between it and zero.
    x, y = (np.abs(v).view(f"u{v.itemsize}") for v in (a, b))
    opposite = (widened(a) < 0) != (widened(b) < 0)
    steps: Values = np.where(opposite, x + y, np.maximum(x, y) - np.minimum(x, y))
    return steps
