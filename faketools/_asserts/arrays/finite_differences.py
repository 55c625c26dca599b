"""Central differences of a function, and whether a claimed derivative fits them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from faketools._asserts.compare.rules import float_info

Arrays = list[Any]
Flat = Callable[..., Arrays]


class Tolerance(NamedTuple):
    atol: float
    rtol: float | None
    eps: float | None


@dataclasses.dataclass
class Move:
    """A direction for each leaf that moves, and the error allowed beyond `atol`.

    `rtol` applies only if `relative`. `slopes` keeps the differences, by step.
    """

    directions: Mapping[int, Any]
    slack: float = 0.0
    relative: bool = True
    slopes: dict[float, Any] = dataclasses.field(default_factory=dict)

    def without_slack(self) -> Self:
        return dataclasses.replace(self, slack=0.0)


class Differences:
    """Takes finite differences of `f` at one point, each of them once."""

    def __init__(self, f: Flat, point: Arrays, tolerance: Tolerance) -> None:
        self._f, self._point, self._tolerance = f, point, tolerance
        self.outputs = [np.asarray(y) for y in f(*point)]
        dtypes = {x.dtype for x in point + self.outputs}
        self._precision = max(float(float_info(dtype).eps) for dtype in dtypes)
        default = min(0.1, max(1e-5, 6 * self._precision**0.5))
        self._rtol = default if tolerance.rtol is None else tolerance.rtol

    def slack(self, gradient: Any) -> float:
        """Terms may cancel, so `rtol` applies to their sizes, up to a point."""
        sizes = _finite_sizes(_joined([gradient]))
        return float(min(self._rtol * sizes.sum(), 0.1 * (sizes**2).sum() ** 0.5))

    def forward(self, move: Move, values: Arrays, changes: Arrays) -> str | None:
        """Checks the change that is claimed for each output element."""
        claimed = _joined(changes)
        slack = move.slack / max(claimed.size, 1) ** 0.5
        return self._primal_problem(values) or self._compare(
            claimed, move, lambda slopes: slopes, slack
        )

    def reverse(
        self, move: Move, values: Arrays, weights: Arrays, gradients: Arrays
    ) -> str | None:
        """Checks the change that is claimed for a weighted sum of the outputs."""
        moved = _joined([gradients[i] for i in move.directions])
        claimed = _dot(moved, _joined(list(move.directions.values())))
        weighted = functools.partial(_dot, _joined(weights))
        return self._primal_problem(values) or self._compare(
            claimed, move, weighted, move.slack
        )

    def _steps(self, move: Move) -> list[float]:
        if self._tolerance.eps is not None:
            return [self._tolerance.eps]
        step = self._precision ** (1 / 3)
        # Rounding spoils a small step, and curvature or a kink a large one.
        steps = [step / 5, step * 4, step / 50, step * 20]
        scale = self._scale(move)
        return steps if not scale or 0.05 < scale < 20 else [*steps, step * scale]

    def _scale(self, move: Move) -> float:
        return max(self._scales[i] for i in move.directions)

    @functools.cached_property
    def _scales(self) -> list[float]:
        return list(map(_largest, self._point))

    def _estimates(self, move: Move) -> Iterator[Any]:
        steps = self._steps(move)
        for step in steps:
            if step not in move.slopes:
                ends = self._moved(move, step), self._moved(move, -step)
                with np.errstate(all="ignore"):
                    move.slopes[step] = (ends[0] - ends[1]) / (2 * step)
            slopes = move.slopes[step]
            # A change that was rounded away must not vouch for a gradient of zero.
            if slopes.any() or step == max(steps) or self._resolves(move, step):
                yield slopes

    def _moved(self, move: Move, step: float) -> Any:
        moved = list(self._point)
        for i, direction in move.directions.items():
            x = self._point[i]
            moved[i] = np.asarray(x + step * direction, x.dtype)
        return _joined(self._f(*moved))

    def _resolves(self, move: Move, step: float) -> bool:
        rounding = self._precision * max(map(_largest, self.outputs))
        return (
            rounding <= 2 * step * self._tolerance.atol
            and self._precision * self._scale(move) < step
        )

    def _compare(
        self, claimed: Any, move: Move, view: Callable[[Any], Any], slack: float
    ) -> str | None:
        """Each element must agree with one estimate; the first is the one shown."""
        first, bad = None, np.True_
        for estimate in map(view, self._estimates(move)):
            first = estimate if first is None else first
            with np.errstate(all="ignore"):
                gap, allowed = np.abs(claimed - estimate), self._tolerance.atol + slack
                if move.relative:
                    allowed += self._rtol * np.abs(estimate)
                bad = bad & ~((gap <= allowed) & np.isfinite(gap))
            if not bad.any():
                return None
        assert first is not None
        worst = np.where(bad, np.abs(claimed - first), -1).argmax()
        return f"{claimed[worst]:.5g} by autodiff, {first[worst]:.5g} numerically"

    def _primal_problem(self, values: Arrays) -> str | None:
        if all(map(np.array_equal, values, self.outputs)):
            return None
        claimed, actual = _joined(values), _joined(self.outputs)
        if np.allclose(claimed, actual, self._rtol, self._tolerance.atol, True):
            return None
        return "the rule's output is not the function's"


def _joined(arrays: Arrays) -> Any:
    """Returns all elements in one vector of double precision."""
    parts = [np.asarray(x) for x in arrays]
    dtype = complex if any(x.dtype.kind == "c" for x in parts) else float
    return np.concatenate(parts, axis=None, dtype=dtype, casting="unsafe")


def _dot(x: Any, y: Any) -> Any:
    return np.array([np.einsum("i,i", x, y).real])


def _finite_sizes(x: Any) -> Any:
    sizes = np.abs(x)
    finite = np.isfinite(sizes)
    return sizes if finite.all() else sizes[finite]


def _largest(x: Any) -> float:
    return float(_finite_sizes(x).max(initial=0))
