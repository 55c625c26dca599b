"""Judges a gradient element by element, each on its own scale.

`finite_differences.py` tests sums over many elements, in which a small one is lost.
Here each element is nudged alone, in the widest precision that the function takes.

Some of thousands of elements always lie near a kink or drown in rounding. So each
estimate comes with its uncertainty, and an element is wrong only if it lies outside.

Everything here runs under `np.errstate(all="ignore")`.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from faketools._asserts.arrays.finite_differences import (
    Arrays,
    Flat,
    Tolerance,
    joined,
    push_forward,
    same_in_precision,
)
from faketools._asserts.common.assertion import Misuse
from faketools._asserts.compare.rules import float_info
from faketools._jax import jaxprs
from faketools._jax.types import Jaxpr
from faketools._util.text import describe

_MAX_ELEMENTS = 5000  # The smallest leaves are taken whole, up to this many in all.
_SAMPLE = 8  # Elements that are tried of each other leaf.
_NUDGES = 12  # Rounding has few values, so one nudge may well give the same again.
_MAX_BATCH = 256
_MIN_BATCH = 6  # For fewer probes, calls are cheaper than compiling a batch.
_BATCH_ELEMENTS = 1 << 24  # Bounds the intermediate values of a batch.
# Each is a multiple of the ideal step, and says whether it scales with the element.
_STEPS = (1, True), (4.3, False), (1 / 17, True), (1 / 7.3, False), (21, True)


class Probe(NamedTuple):
    """A direction in one leaf: `amounts` at the flat positions `where`."""

    leaf: int
    where: int | slice
    amounts: complex | np.ndarray
    slack: float = 0.0


def probes_for(
    point: Sequence[np.ndarray], whole_moves: Callable[[int], list[Probe]]
) -> list[Probe]:
    """Returns each element, or for a large leaf a sample and `whole_moves(leaf)`."""
    probes: list[Probe] = []
    left, random = _MAX_ELEMENTS, np.random.default_rng(0)
    for leaf, x in sorted(enumerate(point), key=lambda pair: pair[1].size):
        left -= x.size
        positions = range(x.size) if left >= 0 else random.integers(0, x.size, _SAMPLE)
        units = (1, 1j) if x.dtype.kind == "c" else (1,)
        probes += [Probe(leaf, int(i), unit) for i in positions for unit in units]
        probes += whole_moves(leaf) if left < 0 else []
    return probes


def problems(
    f: Flat,
    point: Sequence[np.ndarray],
    weights: Arrays,
    probes: list[Probe],
    modes: dict[str, str],
    tolerance: Tolerance,
) -> Iterator[tuple[int, str, str]]:
    """Yields a leaf's position, a mode, and the worst element of its gradient.

    The gradient is that of the outputs' sum with `weights`. `modes` maps each mode to
    the one that gives its claims, since forward mode often repeats reverse mode.
    """
    subject, narrow = _widest(f, point, weights), _Subject(f, point, weights)
    for source in dict.fromkeys(modes.values()):
        try:
            claims = (claimant := subject).claims(source, probes)
        except Exception:  # The rule may be written for the given dtype alone.
            claims = (claimant := narrow).claims(source, probes)
        found, hidden = _judge(subject, probes, *claims, tolerance)
        # A gradient that cancels, as that of attention's key bias, has no slope to
        # hide. What autodiff claims for it is rounding, and changes with most nudges.
        for seed in range(0 if hidden.all() else _NUDGES):
            if hidden.any():
                again, _ = claimant.nudged(claims[1], seed).claims(source, probes)
                change, size = (_by_leaf(probes, x) for x in (again - claims[0], again))
                hidden &= change < size / 4
        if hidden.any():
            argument = describe(point[probes[hidden.argmax()].leaf])
            raise Misuse(
                f"the rounding of f hides its slope in an argument of type {argument}, "
                "which would not be checked. Let f compute in the dtype of its "
                "arguments, or say with atol what is enough."
            )
        for leaf, text in found.items():
            yield from ((leaf, m, text) for m in modes if modes[m] == source)


def _by_leaf(probes: list[Probe], values: np.ndarray) -> np.ndarray:
    """Returns for each probe the sum of the magnitudes of its leaf's `values`."""
    leaves = [probe.leaf for probe in probes]
    return np.bincount(leaves, np.abs(values))[leaves]


def _widest(f: Flat, point: Sequence[np.ndarray], weights: Arrays) -> "_Subject":
    for dtype in np.float64, np.float32:
        if wider := same_in_precision(f, point, dtype):
            return _Subject(f, wider, weights, x64=dtype is np.float64)
    return _Subject(f, point, weights)


def _judge(
    subject: "_Subject",
    probes: list[Probe],
    claimed: np.ndarray,
    precision: float,
    tolerance: Tolerance,
) -> tuple[dict[int, str], np.ndarray]:
    """Returns each bad leaf's worst element, and marks the probes of hidden leaves."""
    assert tolerance.rtol is not None
    leaves = np.array([probe.leaf for probe in probes])
    is_element = np.array([isinstance(probe.where, int) for probe in probes])
    largest = np.zeros(leaves.max() + 1)
    np.fmax.at(largest, leaves[is_element], np.abs(claimed[is_element]))
    # An element whose terms cancel is rounded on the scale of the others.
    floor = min(32 * precision, 0.02) * largest[leaves] + (tolerance.atol or 0)
    floor += [probe.slack for probe in probes]

    ideal = subject.precision ** (1 / 3)
    steps = [(min(ideal * factor, 0.5), scales) for factor, scales in _STEPS]
    if tolerance.eps is not None:
        steps = [(tolerance.eps, False)]
    slopes, doubts = np.full((2, len(steps), len(probes)), np.nan)
    pending = np.arange(len(probes))
    for row, step in enumerate(steps):
        slope, doubt = subject.slopes([probes[i] for i in pending], *step)
        slopes[row, pending], doubts[row, pending] = slope, doubt
        allowed = tolerance.rtol * np.abs(slope) + floor[pending]
        # Short of double precision, a zero may be a change that was rounded away.
        is_seen = (slope != 0) | (subject.precision < 1e-10)
        pending = pending[~(is_seen & (np.abs(claimed[pending] - slope) <= allowed))]
        if not pending.size:
            return {}, np.zeros(len(probes), bool)

    slope, doubt = _best(slopes[:, pending], doubts[:, pending])
    error = np.abs(claimed[pending] - slope)
    wrong = error > tolerance.rtol * np.abs(slope) + floor[pending] + doubt
    is_judged = np.ones(len(probes))
    is_judged[pending] = doubt < np.abs(claimed[pending]) / 2
    is_coarse = subject.precision > 1e-10 and tolerance.atol is None
    hidden = (_by_leaf(probes, is_judged) == 0) & (_by_leaf(probes, claimed) > 0)
    hidden &= is_coarse and not wrong.any()
    found = {}
    for k in sorted(
        np.flatnonzero(wrong), key=lambda k: (is_element[pending[k]], error[k])
    ):
        leaf, where, *_ = probes[pending[k]]
        text = f"{claimed[pending[k]]:.5g} by autodiff, {slope[k]:.5g} numerically"
        if isinstance(where, int) and (shape := subject.point[leaf].shape):
            text += f" at {list(map(int, np.unravel_index(where, shape)))}"
        found[leaf] = text
    return found, hidden


def _best(slopes: np.ndarray, doubts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's surest estimate. Another step must bear it out."""
    if len(slopes) > 1:
        gaps = np.abs(slopes[:, None] - slopes)
        gaps[np.diag_indices(len(slopes))] = np.nan
        doubts = doubts + 2 * np.fmin.reduce(gaps, axis=1)
    doubts = np.where(np.isnan(doubts), np.inf, doubts)
    best = doubts.argmin(0), np.arange(slopes.shape[1])
    return slopes[best], doubts[best]


class _Subject:
    """The weighted sum of a function's outputs, near one point."""

    def __init__(
        self, f: Flat, point: Sequence[np.ndarray], weights: Arrays, x64: bool = False
    ) -> None:
        self._f, self.point, self._weights = f, point, weights
        self._x64 = functools.partial(jax.enable_x64, x64 or jax.config.jax_enable_x64)

    @functools.cached_property
    def precision(self) -> float:
        return self._precision_of(self._program)

    def nudged(self, precision: float, seed: int) -> "_Subject":
        """Returns the same function at a point that is a few roundings away."""
        other, random = copy.copy(self), np.random.default_rng(seed)
        reach = min(16 * precision, 0.02)
        other.point = [
            np.asarray(x * (1 + reach * random.uniform(-1, 1, x.shape)), x.dtype)
            for x in self.point
        ]
        return other

    def claims(self, mode: str, probes: list[Probe]) -> tuple[np.ndarray, float]:
        """Returns the slope that autodiff gives each probe, and its precision."""

        def gradient(*point: jax.Array | np.ndarray) -> Arrays:
            outputs, pull_back = jax.vjp(self._f, *point)
            pairs = zip(self._weights, outputs, strict=True)
            return list(pull_back([w.astype(y.dtype) for w, y in pairs]))

        def change(*tangents: jax.Array) -> Arrays:
            return push_forward(mode, self._f, self.point, tangents)[1]

        if mode == "rev":
            with self._x64():
                flat = [joined([g]) for g in gradient(*self.point)]
            slopes = [np.sum(flat[p.leaf][p.where] * p.amounts) for p in probes]
        else:
            zeros, slopes = list(map(np.zeros_like, self.point)), []
            for batch in self._batches(probes):
                changes = self._map(change, _moved(zeros, batch, [1] * len(batch)))
                slopes.extend(changes @ joined(self._weights))
        program = self._traced(gradient if mode == "rev" else change)
        return np.real(slopes)[: len(probes)], self._precision_of(program)

    def slopes(
        self, probes: list[Probe], step: float, scales: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns central differences, and how far from the truth each may be."""
        weights, found = joined(self._weights), []
        center, noise = self._center_and_noise
        rounding = self.precision * np.abs(center)
        for batch in self._batches(probes):
            sizes = [np.mean(self._scales[p.leaf][p.where]) for p in batch]
            steps = step * (np.array(sizes) if scales else np.ones(len(batch)))
            ahead, behind = (
                self._map(self._f, _moved(self.point, batch, each)) - center
                for each in (steps, -steps)
            )
            changed = ahead != behind
            # Where no output has changed, any of them may have lost the change.
            errors = np.where(
                changed.any(1)[:, None], changed * noise, noise + rounding
            )
            doubt = 4 * np.linalg.norm(errors * weights, axis=1)
            doubt += np.abs((ahead + behind) @ weights)  # A curve or a kink.
            doubt[steps < self.precision * np.array(sizes)] = np.inf
            found.append([((ahead - behind) @ weights).real / 2, doubt] / steps)
        slope, doubt = np.concatenate(found, axis=1)[:, : len(probes)]
        return slope, doubt

    @functools.cached_property
    def _scales(self) -> list[np.ndarray]:
        sizes = [np.nan_to_num(np.abs(joined([x])), posinf=0) for x in self.point]
        return [x + (np.median(x) or x.max() or 10) / 10 for x in sizes]

    @functools.cached_property
    def _center_and_noise(self) -> tuple[np.ndarray, np.ndarray]:
        """Over steps too short for any curve, fourth differences are all rounding."""
        random, step = np.random.default_rng(0), max(4.7 * self.precision, 1e-6)
        shifts = [
            (step * scale * random.uniform(-1, 1, x.size)).reshape(x.shape)
            for x, scale in zip(self.point, self._scales, strict=True)
        ]
        pairs = list(zip(self.point, shifts, strict=True))
        points = (
            [np.asarray(x + k * d, x.dtype) for x, d in pairs] for k in range(-4, 5)
        )
        with self._x64():
            outputs = [self._f(*point) for point in points]
        values = np.array(list(map(joined, outputs)))
        last_digit = max(_eps(y.dtype) for y in outputs[0]) * np.abs(values[4])
        return values[4], np.abs(np.diff(values, 4, axis=0)).max(0) / 4 + last_digit

    def _batches(self, probes: list[Probe]) -> Iterator[list[Probe]]:
        """Batches are padded to a few sizes, since each size is compiled."""
        size = 1
        if self._program is not None and len(probes) > _MIN_BATCH:
            results = (v for e in jaxprs.equations(self._program) for v in e.outvars)
            elements = sum(math.prod(getattr(v.aval, "shape", ())) for v in results)
            room = _BATCH_ELEMENTS // (elements + sum(x.size for x in self.point))
            size = max(1, min(_MAX_BATCH if len(probes) > 64 else 64, room))
        for start in range(0, len(probes), size):
            batch = probes[start : start + size]
            yield batch + batch[-1:] * (size - len(batch))

    def _map(self, f: Callable[..., Arrays], rows: list[np.ndarray]) -> np.ndarray:
        """Returns all outputs of `f` in one row, for each row of its arguments."""
        count = len(rows[0])
        with self._x64():
            if count > 1:
                with contextlib.suppress(Exception):  # Not all functions take vmap.
                    outputs = jax.vmap(f)(*rows)
                    return np.hstack([joined([y]).reshape(count, -1) for y in outputs])
            calls = (f(*(x[i, ...] for x in rows)) for i in range(count))
            return np.array(list(map(joined, calls)))

    @functools.cached_property
    def _program(self) -> Jaxpr | None:
        return self._traced(self._f)

    def _traced(self, f: Callable[..., Arrays]) -> Jaxpr | None:
        with contextlib.suppress(Exception), self._x64():  # It may branch on values.
            return jax.make_jaxpr(lambda *args: f(*args))(*self.point)
        return None

    def _precision_of(self, program: Jaxpr | None) -> float:
        """Returns the spacing of the coarsest floats that values are rounded to."""
        narrowed = _narrowed_to(program) if program else 0.0
        return max(narrowed, *(_eps(x.dtype) for x in self.point))


def _narrowed_to(program: Jaxpr) -> float:
    found = [0.0]
    for equation in jaxprs.equations(program):
        given = [v.aval for v in equation.invars if not getattr(v.aval, "weak_type", 1)]
        spacings = [
            each for aval in given if (each := _eps(getattr(aval, "dtype", None)))
        ]
        made = (_eps(getattr(v.aval, "dtype", None)) for v in equation.outvars)
        found += [each for each in made if each > min(spacings, default=1)]
    return max(found)


def _eps(dtype: object) -> float:
    if isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.inexact):
        return float(float_info(dtype).eps)
    return 0.0


def _moved(
    point: Sequence[np.ndarray],
    probes: list[Probe],
    steps: Sequence[float] | np.ndarray,
) -> list[np.ndarray]:
    """Returns a copy of the point for each probe, moved along it."""
    rows = [np.repeat(x[None], len(probes), axis=0) for x in point]
    for i, (probe, step) in enumerate(zip(probes, steps, strict=True)):
        flat = rows[probe.leaf].reshape(len(probes), -1)
        flat[i, probe.where] = flat[i, probe.where] + step * probe.amounts
    return rows
