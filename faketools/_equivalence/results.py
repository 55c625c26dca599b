"""Reads what a run returned, and says where it differs from another run's result."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Misuse
from faketools._asserts.compare import device_copies, mismatches
from faketools._asserts.compare.device_copies import Copy, Parts, Region
from faketools._asserts.compare.rules import (
    Close,
    Values,
    checked_tolerance,
    float_info,
    widened,
)
from faketools._asserts.placement.host_exchange import gathered
from faketools._asserts.placement.readable import why_unreadable
from faketools._jax.unknowns import Aspect, why_unknown
from faketools._util.text import describe

# The default tolerance asks that this share of a dtype's digits agree.
_DIGITS = 0.6
# For 8-bit floats that would let a factor of 2 pass.
_MAX_DEFAULT_RTOL = 0.125


class Leaf(NamedTuple):
    """An array that has been read from its devices."""

    type: str
    parts: Parts
    # The spacing of its floats at 1, or 0 if it holds none.
    precision: float
    # Whether `fake_mesh` has no values for it, since it comes from copies that differ.
    is_lost: bool = False

    def whole(self) -> Values:
        """Returns the first copy of each part, joined."""
        first = next(iter(self.parts.values()))[0].value
        if len(self.parts) == 1:
            return first
        joined = np.zeros([stop for _, stop in max(self.parts)], first.dtype)
        for region, copies in self.parts.items():
            joined[index_of(region)] = copies[0].value
        return joined


def index_of(region: Region) -> tuple[slice, ...]:
    return tuple(slice(*ends) for ends in region)


Result = Mapping[str, Leaf]
"""The leaves of a tree, by path."""
Watch = Callable[[Callable[[], object]], object]
"""Calls the user's function, with whatever it needs switched on around that."""
Run = Callable[[Watch], Result]
"""One side of a comparison. It can be run again and again."""


def unwatched(function: Callable[[], object]) -> object:
    return function()


def by_path(tree: object) -> dict[str, object]:
    """Returns the leaves that hold data."""
    found: dict[str, object] = {}
    pairs = zip(leaves.paths(tree), leaves.measured(tree), strict=True)
    for i, (path, leaf) in enumerate(pairs):
        if leaf is not None:  # A class may give two of its leaves one path.
            found[path + f"#{i}" * (path in found)] = leaf
    return found


def why_lost(leaf: object) -> str:
    return why_unknown(leaf, Aspect.VALUES) or why_unknown(leaf, Aspect.COPIES) or ""


def read(result: object, function: str, *, may_be_lost: bool = False) -> Result:
    flat = {i: x for i, x in enumerate(leaves.measured(result)) if x is not None}
    if problems := {i: text for i, x in flat.items() if (text := why_unreadable(x))}:
        verdict = f"of the result of {function} cannot be read"
        raise Misuse(str(leaves.failure(result, problems, verdict)))
    if not may_be_lost:
        leaves.refuse_unknown(result, Aspect.VALUES, Aspect.COPIES)
    return {path: _read_leaf(leaf) for path, leaf in by_path(result).items()}


def _read_leaf(leaf: object) -> Leaf:
    if why_lost(leaf):
        return Leaf(describe(leaf), {}, 0.0, is_lost=True)
    array = gathered(leaf) if isinstance(leaf, jax.Array) else np.asarray(leaf)
    # Copied, since a later call of the function may donate or change it.
    parts = {
        region: [Copy(copy.value.copy(), copy.devices) for copy in copies]
        for region, copies in device_copies.read(array).items()
    }
    typed: jax.Array | np.ndarray = array
    if type(leaf) in (int, float, complex):  # As `float(loss)`, or a step outside jit.
        typed = np.zeros((), jnp.result_type(type(leaf)))
    return Leaf(describe(typed), parts, precision_of(typed.dtype))


def refuse_empty(result: Result, function: str) -> None:
    values = (leaf.whole() for leaf in result.values())
    if not any(x.size and x.dtype.kind not in "OSU" for x in values):
        raise Misuse(f"{function} returned no numbers, so nothing would be checked.")


def has_nan(result: Result) -> bool:
    values = (widened(leaf.whole()) for leaf in result.values())
    return any(x.dtype.kind in "fc" and np.isnan(x).any() for x in values)


def precision_of(dtype: object) -> float:
    if isinstance(dtype, np.dtype) and dtype.kind in "fcV" and not dtype.names:
        return float(float_info(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0
    return 0.0


class Tolerance(NamedTuple):
    """What the user allows. Floats count as no finer than `precision`."""

    rtol: float | None
    atol: float | None
    precision: float = 0.0

    @classmethod
    def checked(cls, rtol: float | None, atol: float | None) -> "Tolerance":
        return cls(
            None if rtol is None else checked_tolerance("rtol", rtol),
            None if atol is None else checked_tolerance("atol", atol),
        )

    def rule(self, got: Leaf, wanted: Leaf) -> Close:
        precision = wanted.precision and max(wanted.precision, self.precision)
        default = min(math.pow(precision, _DIGITS), _MAX_DEFAULT_RTOL)
        rtol = default if self.rtol is None else self.rtol
        atol = self.atol
        if atol is None:
            atol = min(rtol, default) and min(rtol, default) * _magnitude(got, wanted)
        return Close(rtol, atol, equal_nan=False)


def mismatch(rule: Close, got: Leaf, wanted: Leaf) -> str:
    """Words the worst element that breaks `rule`, or returns "" if none does."""
    found = mismatches.find(rule, [got.parts, wanted.parts])
    limits = f"rtol={rule.rtol:.2g}, atol={rule.atol:.2g}"
    return found.text(0, limits if rule.rtol or rule.atol else "") if found else ""


def are_same(got: Result, wanted: Result, tolerance: Tolerance) -> bool:
    pairs = [(got[path], leaf) for path, leaf in wanted.items() if path in got]
    return len(got) == len(pairs) == len(wanted) and not any(
        a.type != b.type or mismatch(tolerance.rule(a, b), a, b) for a, b in pairs
    )


@np.errstate(all="ignore")
def _magnitude(got: Leaf, wanted: Leaf) -> float:
    """Returns the size of the terms whose rounding may show in a sum near zero.

    That is the mean magnitude of the elements that differ at all, since a mask such
    as -1e9 is the same in both results, and must not excuse errors in the others.
    In case only tiny ones differ, it is at least the lower quartile of all the
    distinct magnitudes.
    """
    reference = widened(wanted.whole())
    sizes = np.abs(reference)
    usable = np.isfinite(sizes) & (sizes > 0)
    if not usable.any():
        return 0.0
    chosen = sizes[usable & (widened(got.whole()) != reference)]
    mean = (chosen / np.float64(chosen.size)).sum()
    return float(max(mean, np.quantile(np.unique(sizes[usable]), 0.25, method="lower")))
