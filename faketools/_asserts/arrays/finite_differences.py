"""Central differences of a function, and whether a claimed derivative fits them.

No one step suits every function: rounding spoils a small step, and curvature or a kink
a large one. So a derivative is right if it agrees with any of several estimates, which
are taken only as they are needed. The last resort is to run the function in double
precision, where a step can be too short to cross a kink.

Everything here runs under `np.errstate(all="ignore")`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from faketools._asserts.common import leaves
from faketools._asserts.compare.device_copies import Array
from faketools._asserts.compare.rules import float_info
from faketools._jax.unknowns import Aspect

Arrays = Sequence[Array]
Flat = Callable[..., list[Array]]
"""A function from arrays of floats to a list of them."""


# What the tests of sums allow by default. `gradient_elements.py` needs no such number.
_DEFAULT_ATOL = 0.01


class Tolerance(NamedTuple):
    atol: float | None
    rtol: float | None
    eps: float | None


@dataclasses.dataclass
class Move:
    """A direction for each leaf that moves, and the error allowed beyond `atol`.

    `rtol` applies only if `relative`. `slopes` keeps the differences, by step.
    """

    directions: Mapping[int, np.ndarray]
    slack: float = 0.0
    relative: bool = True
    slopes: dict[float, np.ndarray] = dataclasses.field(default_factory=dict)
    precise_slopes: list[np.ndarray] | None = None


class Differences:
    """Takes finite differences of `f` at one point, each of them once."""

    def __init__(
        self, f: Flat, point: Sequence[np.ndarray], tolerance: Tolerance
    ) -> None:
        self._f, self._point, self._tolerance = f, point, tolerance
        outputs = f(*point)
        leaves.refuse_unknown(outputs, Aspect.VALUES)
        self.outputs = [np.asarray(y) for y in outputs]
        dtypes = {x.dtype for x in (*point, *self.outputs)}
        self.precision = max(float(float_info(dtype).eps) for dtype in dtypes)
        default = min(0.1, max(1e-5, 6 * self.precision**0.5))
        self.rtol = default if tolerance.rtol is None else tolerance.rtol
        self._atol = _DEFAULT_ATOL if tolerance.atol is None else tolerance.atol

    def slack(self, gradient: np.ndarray) -> float:
        """Terms may cancel, so `rtol` applies to their sizes, up to a point."""
        sizes = _finite_sizes(joined([gradient]))
        return float(min(self.rtol * sizes.sum(), 0.1 * sizes.dot(sizes) ** 0.5))

    def balanced(self, weights: list[np.ndarray], move: Move) -> list[np.ndarray]:
        """Shrinks the weights of steep outputs, which would hide errors in others."""
        ends = np.cumsum([y.size for y in self.outputs])[:-1]
        slopes = self._slopes(move, self.precision ** (1 / 3))
        sizes = list(map(_largest, np.split(slopes, ends)))
        level = max(1.0, min(sizes))
        return [
            np.asarray(w * (level / max(size, level)), w.dtype)
            for w, size in zip(weights, sizes, strict=True)
        ]

    def forward(self, move: Move, changes: Arrays) -> str | None:
        """Checks the change that is claimed for each output element."""
        claimed = joined(changes)
        slack = move.slack / max(claimed.size, 1) ** 0.5
        return self._compare(claimed, move, lambda slopes: slopes, slack)

    def reverse(self, move: Move, weights: np.ndarray, gradients: Arrays) -> str | None:
        """Checks the change that is claimed for a weighted sum of the outputs."""
        moved = joined([gradients[i] for i in move.directions])
        claimed = _dot(moved, joined(list(move.directions.values())))
        return self._compare(
            claimed, move, functools.partial(_dot, weights), move.slack
        )

    def primal_problem(self, values: Arrays) -> str | None:
        """Checks the function's value, as a rule of differentiation gave it."""
        if all(map(np.array_equal, values, self.outputs)):
            return None
        claimed, actual = joined(values), joined(self.outputs)
        if np.allclose(claimed, actual, self.rtol, self._atol, True):
            return None
        return "the rule's output is not the function's"

    def _compare(
        self,
        claimed: np.ndarray,
        move: Move,
        view: Callable[[np.ndarray], np.ndarray],
        slack: float,
    ) -> str | None:
        """Each element must agree with one estimate."""
        first, bad = None, np.True_
        for slopes in self._estimates(move):
            estimate = view(slopes)
            excess = np.abs(claimed - estimate) - (self._atol + slack)
            if move.relative:
                excess -= self.rtol * np.abs(estimate)
            bad = bad & ~(excess <= 0)  # NaN if either side is NaN or infinite.
            if not bad.any():
                return None
            first = slopes if first is None else first
        if first is None:
            return "every step was lost in rounding"
        best = view(first)
        for precise in map(view, move.precise_slopes or ()):
            best = np.where(np.isnan(precise), best, precise)
        worst = np.where(bad, np.abs(claimed - best), -1).argmax()
        if not np.isfinite(best[worst]):
            return "f is nan or infinite at or near this input, so it has no slope"
        return f"{claimed[worst]:.5g} by autodiff, {best[worst]:.5g} numerically"

    def _estimates(self, move: Move) -> Iterator[np.ndarray]:
        if self._tolerance.eps is not None:
            yield self._slopes(move, self._tolerance.eps)
            return
        base = self.precision ** (1 / 3)
        yield from self._trusted(move, base / 5)
        steps = [base * 4, base / 50, base * 20]
        scale = self._scale(move)
        if scale and not 0.05 < scale < 20:
            steps.append(base * scale)
        # Moving several leaves is a shortcut, so it must cost less than one by one.
        count = len(move.directions)
        for step in steps if count == 1 else steps[: count // 3]:
            yield from self._trusted(move, step)
        if count > 1:
            return
        for step in base, base / 15:
            yield from self._trusted(move, step)
        if move.precise_slopes is None:
            move.precise_slopes = self._in_double_precision(move)
        # With no sign of any change, the function is taken to be constant.
        yield from move.precise_slopes or [self._slopes(move, max(steps))]

    def _trusted(self, move: Move, step: float) -> Iterator[np.ndarray]:
        slopes = self._slopes(move, step)
        # A change that was rounded away must not vouch for a gradient of zero.
        if slopes.any() or self._resolves(move, step):
            yield slopes

    def _slopes(self, move: Move, step: float) -> np.ndarray:
        if step not in move.slopes:
            move.slopes[step] = self._difference(self._point, move, step)
        return move.slopes[step]

    def _difference(
        self, point: Sequence[np.ndarray], move: Move, step: float
    ) -> np.ndarray:
        ahead, behind = list(point), list(point)
        for i, direction in move.directions.items():
            x = point[i]
            shift = step * direction.astype(x.dtype, copy=False)
            ahead[i] = np.asarray(x + shift, x.dtype)
            behind[i] = np.asarray(x - shift, x.dtype)
        ends = self._f(*ahead), self._f(*behind)
        slopes: np.ndarray = (joined(ends[0]) - joined(ends[1])) / (2 * step)
        return slopes

    def _in_double_precision(self, move: Move) -> list[np.ndarray]:
        """Returns an estimate if two short steps agree on it, and otherwise none.

        They do not if the function rounds to single precision inside.
        """
        if self._precise_point is None:
            return []
        scale = self._scale(move) or 1.0
        take = functools.partial(self._difference, self._precise_point, move)
        with jax.enable_x64(True):
            # No step is too short for float32, or a part of the function that
            # computes in float32 would seem constant.
            slopes = take(5e-4 * scale)
            for step in 3e-5, 2e-6, 1.5e-7:
                previous, slopes = slopes, take(step * scale)
                allowed = 1e-4 * _largest(slopes) + self._atol / 20
                agree = np.abs(slopes - previous) <= allowed
                if agree.all():
                    break
        # A zero may be a change that was rounded away.
        agree &= slopes != 0
        return [np.where(agree, slopes, np.nan)] if agree.any() else []

    @functools.cached_property
    def _precise_point(self) -> list[np.ndarray] | None:
        return same_in_precision(self._f, self._point, np.float64)

    def _scale(self, move: Move) -> float:
        return max(self._scales[i] for i in move.directions)

    @functools.cached_property
    def _scales(self) -> list[float]:
        return list(map(_largest, self._point))

    def _resolves(self, move: Move, step: float) -> bool:
        rounding = self.precision * max(map(_largest, self.outputs))
        return (
            rounding <= 2 * step * self._atol
            and self.precision * self._scale(move) < step
        )


def same_in_precision(
    f: Flat, point: Sequence[np.ndarray], dtype: type[np.floating]
) -> list[np.ndarray] | None:
    """Returns the point in `dtype`, if that is wider and `f` is the same there."""
    wider = [x.astype(np.promote_types(x.dtype, dtype)) for x in point]
    if all(x.dtype == y.dtype for x, y in zip(point, wider, strict=True)):
        return None
    outputs = f(*point)
    precision = max(float(float_info(x.dtype).eps) for x in (*point, *outputs))
    with contextlib.suppress(Exception), jax.enable_x64(dtype is np.float64):
        precise, actual = joined(f(*wider)), joined(outputs)
        allowed = min(0.1, 6 * precision**0.5) * _largest(actual) + 100 * precision
        if np.abs(precise - actual).max() <= allowed:
            return wider
    return None


def push_forward(
    mode: str, f: Flat, point: Arrays, tangents: Arrays
) -> tuple[Arrays, Arrays]:
    if mode == "fwd":
        try:
            values, changes = jax.jvp(f, list(point), list(tangents))
        except TypeError as error:
            error.add_note(
                "assert_numerical_grads: this was in forward mode. If f has a "
                'custom_vjp, pass modes=["rev"].'
            )
            raise
        return values, changes
    values, linear = jax.linearize(f, *point)
    return values, linear(*tangents)


def joined(arrays: Arrays) -> np.ndarray:
    """Returns all elements in one vector of double precision."""
    parts = [np.asarray(x) for x in arrays]
    if len(parts) == 1 and parts[0].dtype.kind == "f":
        return parts[0].astype(float).ravel()
    dtype = complex if any(x.dtype.kind == "c" for x in parts) else float
    return np.concatenate(parts, axis=None, dtype=dtype, casting="unsafe")


def _dot(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.array([np.einsum("i,i", x, y).real])


def _finite_sizes(x: np.ndarray) -> np.ndarray:
    sizes: np.ndarray = np.abs(x)
    finite = np.isfinite(sizes)
    return sizes if finite.all() else sizes[finite]


def _largest(x: np.ndarray) -> float:
    return float(_finite_sizes(x).max(initial=0))
