"""`assert_numerical_grads`: derivatives against finite differences.

A derivative is tested along a few directions, and each test is of a sum of terms, in
which errors can cancel. So no two elements of a direction have the same length, and the
directions are of two kinds:

- Along the signs of the claimed gradient all terms add up, so that an error of 20% is
  20% of the sum at any size.
- Random signs show errors that sum to nothing, such as a transposed gradient.

Leaves are moved one by one, so that a large gradient cannot hide an error in a small
one. That is skipped if moving them all at once meets the tightest of their tolerances.

What passes these tests is then judged element by element, in `gradient_elements.py`,
unless the sums were so exact that no element can be wrong.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from faketools._asserts.arrays import gradient_elements
from faketools._asserts.arrays.finite_differences import (
    Arrays,
    Differences,
    Flat,
    Move,
    Tolerance,
    joined,
    push_forward,
)
from faketools._asserts.arrays.gradient_elements import Probe
from faketools._asserts.arrays.stop_gradient import stop_gradient_ignored
from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.common.shape_patterns import checked_index
from faketools._asserts.compare.device_copies import Array
from faketools._asserts.compare.rules import checked_tolerance
from faketools._jax import tracing
from faketools._jax.arrays import from_host
from faketools._jax.releases import partitions
from faketools._jax.unknowns import Aspect
from faketools._util.text import brief, describe, table

_MODES = {"fwd": "jvp", "rev": "vjp", "lin": "linearize"}
_RANDOM_DIRECTIONS = 2
# Not 1, so that a rule which ignores its cotangent, or drops its sign, is caught.
_LONE_WEIGHT = -2
_ELEMENT_RTOL = 0.02  # The most that half precision is allowed by default.
_SMALL = 4096  # Up to this many elements, the random numbers are kept for next time.
_Types = tuple[tuple[tuple[int, ...], np.dtype], ...]


@assertion
def assert_numerical_grads(
    f: Callable[..., object],
    f_args: Sequence[object],
    order: int,
    atol: float | None = None,
    *,
    modes: Sequence[str] = ("fwd", "rev"),
    rtol: float | None = None,
    eps: float | None = None,
    **options: Unpack[Options],
) -> None:
    """Checks the derivatives of `f` at `f_args` against central differences.

    Inputs of up to 5000 elements are judged element by element, and larger ones along
    a few directions and at a sample of elements.

    Args:
        f: A function from trees to trees. `stop_gradient` in it is ignored, since
            finite differences cannot respect it.
        f_args: Its arguments. Leaves that are not floats are held constant.
        order: The highest order of derivative to check.
        atol: The error allowed in the derivative along a direction whose elements
            are about 1 in size. It does not grow with the size of the input. By
            default each element is held to its own scale, however small that is.
        modes: Any of "fwd" (jvp), "rev" (vjp) and "lin" (linearize). A `custom_vjp`
            function has only "rev".
        rtol: The relative error allowed as well. The default suits the dtype.
        eps: The step. By default several are tried, the last in double precision,
            and one must agree.
        **options: The common options, such as `custom_message`.

    Raises:
        AssertionError: If a derivative is wrong. The message names the argument.
        MisuseError: If there is nothing to differentiate, or the call is traced.

    Example:
        >>> faketools.assert_numerical_grads(jnp.sin, (jnp.arange(3.0),), order=2)
        >>> wrong = jax.custom_jvp(jnp.sin)
        >>> wrong.defjvps(lambda t, y, x: t * y)
        >>> faketools.assert_numerical_grads(wrong, (jnp.arange(3.0),), order=1)
        Traceback (most recent call last):
        AssertionError: assert_numerical_grads: derivatives differ from finite ...
    """
    if not isinstance(f_args, list | tuple):
        raise Misuse(f"f_args must be a tuple, such as (x,), got {describe(f_args)}.")
    if checked_index("order", order) < 1:
        raise Misuse(f"order must be 1 or more, got {order}.")
    modes = [modes] if isinstance(modes, str) else list(modes)
    if not modes or not _MODES.keys() >= set(modes):
        raise Misuse(f"modes must be some of {list(_MODES)}, got {brief(modes)}.")
    if eps is not None and not checked_tolerance("eps", eps):
        raise Misuse("eps must be above 0.")
    rtol = None if rtol is None else checked_tolerance("rtol", rtol)
    atol = None if atol is None else checked_tolerance("atol", atol)
    tolerance = Tolerance(atol, rtol, eps)

    structure: jax.tree_util.PyTreeDef
    flat, structure = jax.tree.flatten(tuple(f_args))
    varied = [i for i, leaf in enumerate(flat) if _has_floats(leaf)]
    if not varied:
        raise Misuse("f_args holds no floats, so there is nothing to differentiate.")
    if tracing.is_staging() or any(isinstance(x, jax.core.Tracer) for x in flat):
        raise Misuse("it needs known values. Call it outside jit, grad and vmap.")

    leaves.refuse_unknown(tuple(f_args), Aspect.VALUES)
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in flat):
        raise Misuse("f_args holds an array that was deleted, perhaps by donation.")
    shardings = [_explicit_sharding(flat[i]) for i in varied]

    def flat_f(*values: Array) -> list[Array]:
        given = list(flat)
        for i, value, sharding in zip(varied, values, shardings, strict=True):
            given[i] = _placed(value, sharding)
        result = f(*structure.unflatten(given))
        outputs = [x for x in jax.tree.leaves(result) if _has_floats(x)]
        if not outputs:
            raise Misuse("f returns no floats, so there is nothing to differentiate.")
        return list(map(_whole, outputs))

    point = [
        np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype))
        for x in (np.asarray(flat[i]) for i in varied)
    ]
    with stop_gradient_ignored(), np.errstate(all="ignore"):
        found = dict(_problems(flat_f, point, order, modes, tolerance))
    if found:
        paths = leaves.paths(tuple(f_args))
        rows = (
            (f"f_args{paths[varied[i]]}", describe(point[i]), f"{how}: {problem}")
            for (i, how), problem in sorted(found.items())
        )
        summary = "derivatives differ from finite differences"
        summary += "" if atol is None else f" (atol={atol:g})"
        raise Failure(summary, *table(rows, len(found)))


def _explicit_sharding(x: object) -> jax.sharding.Sharding | None:
    if isinstance(x, jax.Array) and any(partitions(jax.typeof(x).sharding.spec)):
        return x.sharding
    return None


def _placed(value: Array, sharding: jax.sharding.Sharding | None) -> Array:
    """Makes a JAX array, which `f` is free to donate."""
    if sharding is not None:
        value = jax.sharding.reshard(value, sharding)
    elif isinstance(value, np.ndarray):
        value = from_host([value.copy()], value.shape, weak_type=False)
    return value


def _whole(y: Array) -> Array:
    """Takes explicit sharding out of the type, so that host weights fit it."""
    if isinstance(y, jax.Array) and any(
        partitions((held := jax.typeof(y).sharding).spec)
    ):
        y = jax.sharding.reshard(y, held.update(spec=jax.P()))
    return y


def _has_floats(leaf: object) -> bool:
    if 0 in (leaves.shape_of(leaf) or ()):
        return False
    dtype = leaves.dtype_of(leaf)
    if isinstance(dtype, np.dtype) and dtype.char in "fd":
        return True
    return dtype is not None and bool(jnp.issubdtype(dtype, jnp.inexact))


class _Derivatives:
    """What autodiff claims of `f` at one point, and the tests of those claims."""

    def __init__(
        self,
        f: Flat,
        point: list[np.ndarray],
        modes: Sequence[str],
        tolerance: Tolerance,
        seed: int,
    ) -> None:
        self._f, self._point, self._modes = f, point, modes
        self._tolerance = tolerance
        self._all_leaf_moves: list[Move] = []
        self._unlike_reverse: set[str] = set()  # Modes that need claims of their own.
        self._around = around = Differences(f, point, tolerance)
        self._one_output = sum(y.size for y in around.outputs) == 1
        inputs, outputs = (
            tuple((x.shape, x.dtype) for x in xs) for xs in (point, around.outputs)
        )
        is_small = sum(x.size for x in (*point, *around.outputs)) <= _SMALL
        self._drawn = (_draw_once if is_small else _draw)(inputs, outputs, seed)
        sizes, self.tangents, *self._other_tangents = self._drawn.directions
        self.weights = self._drawn.weights
        if len(self.weights) > 1:
            self.weights = around.balanced(self.weights, Move(dict(enumerate(sizes))))
        factor = _LONE_WEIGHT if self._one_output else 1
        if self._one_output and not any(y.dtype.kind == "c" for y in around.outputs):
            self.weights = list(map(np.ones_like, self.weights))
        self._joined_weights = joined(self.weights)
        self._gradients: list[np.ndarray] = []
        # Without "rev", the gradient is only a source of good directions.
        with contextlib.suppress(*[] if "rev" in modes else [Exception]):
            self._primal, pull_back = jax.vjp(f, *point)
            scaled = [np.asarray(w * factor, w.dtype) for w in self.weights]
            self._gradients = [np.asarray(g) / factor for g in pull_back(scaled)]
        self._slacks = list(map(around.slack, self._gradients)) or [0.0] * len(point)
        self._uphill = list(map(_uphill, self._gradients, sizes))

    def all_leaves_agree(self) -> bool:
        """A shortcut, which is right when it says yes."""
        if "rev" not in self._modes or self._around.primal_problem(self._primal):
            return False
        count, least = len(self._point), min(self._slacks)
        uphill = [
            np.asarray(x * n, x.dtype)
            for x, n in zip(self._uphill, self._drawn.lengths, strict=True)
        ]
        directions = [uphill, self.tangents, *self._other_tangents]
        if count == 1 and _is_one_real_number(self._point[0]):
            directions = [uphill]
        moves = [Move(dict(enumerate(d)), least, count == 1) for d in directions]
        if any(self._problem("rev", move) for move in moves):
            return False
        self._all_leaf_moves = moves
        # One output is a sum like the one that "rev" checks; several have no slack.
        climb = dataclasses.replace(moves[0], slack=least * self._one_output)
        return not any(self._problem(m, climb) for m in self._modes if m != "rev")

    @functools.cached_property
    def _moves_by_leaf(self) -> list[list[Move]]:
        found = []
        for i, x in enumerate(self._point):
            directions = [each[i] for each in (self.tangents, *self._other_tangents)]
            moves = [Move({i: each}, self._slacks[i]) for each in directions]
            if _is_one_real_number(x):
                moves = [Move({i: np.ones_like(x)}, self._slacks[i])]
            elif self._uphill:
                moves.insert(0, Move({i: self._uphill[i]}))
            found.append(moves)
        return found

    def problems(self, mode: str) -> Iterator[tuple[int, str]]:
        """Yields the position of each leaf whose derivative is wrong, and how."""
        primal = mode == "rev" and self._around.primal_problem(self._primal)
        for i, moves in enumerate(self._moves_by_leaf):
            found = (self._problem(mode, move) for move in moves)
            if problem := primal or next(filter(None, found), None):
                yield i, problem

    def _problem(self, mode: str, move: Move) -> str | None:
        if mode == "rev":
            return self._around.reverse(move, self._joined_weights, self._gradients)
        moved = [
            move.directions[i] if i in move.directions else np.zeros_like(x)
            for i, x in enumerate(self._point)
        ]
        values, changes = push_forward(mode, self._f, self._point, moved)
        if not self._repeats_reverse(moved, changes):
            self._unlike_reverse.add(mode)
        around = self._around
        return around.primal_problem(values) or around.forward(move, changes)

    def _repeats_reverse(self, tangents: Arrays, changes: Arrays) -> bool:
        if not self._gradients:
            return False
        terms = joined(self._gradients) * joined(tangents)
        gap = abs((joined(changes) @ self._joined_weights - terms.sum()).real)
        return bool(gap <= 1e-6 * np.abs(terms).sum())

    def element_problems(self) -> Iterator[tuple[int, str, str]]:
        """Yields a leaf's position, a mode and a problem. The sums must have passed."""
        tolerance = self._tolerance
        if tolerance.rtol is None:
            tolerance = tolerance._replace(rtol=min(self._around.rtol, _ELEMENT_RTOL))
        if self._sums_settle_it(tolerance):
            return
        modes = {m: m if m in self._unlike_reverse else "rev" for m in self._modes}
        probes = gradient_elements.probes_for(self._point, self._whole_moves)
        yield from gradient_elements.problems(
            self._f, self._point, self.weights, probes, modes, tolerance
        )

    def _sums_settle_it(self, tolerance: Tolerance) -> bool:
        """Whether each sum was right to within what the smallest element is allowed."""
        if self._unlike_reverse or not self._all_leaf_moves:
            return False
        gradient = joined(self._gradients)
        allowed = np.abs(gradient).min() * tolerance.rtol + (tolerance.atol or 0)
        for move in self._all_leaf_moves:
            claimed = gradient @ joined(list(move.directions.values()))
            measured = (self._joined_weights @ each for each in move.slopes.values())
            if not any(abs((claimed - each).real) < allowed for each in measured):
                return False
        return bool(self._around.precision < 1e-4)

    def _whole_moves(self, leaf: int) -> list[Probe]:
        return [
            Probe(leaf, slice(None), joined([move.directions[leaf]]), move.slack)
            for move in self._moves_by_leaf[leaf]
        ]


def _problems(
    f: Flat,
    point: list[np.ndarray],
    order: int,
    modes: Sequence[str],
    tolerance: Tolerance,
    of: str = "",
) -> Iterator[tuple[tuple[int, str], str]]:
    """Yields a leaf's position and a derivative's name, with what is wrong there."""
    claims = _Derivatives(f, point, modes, tolerance, seed=order)
    all_right = claims.all_leaves_agree()
    found = [
        (i, mode, problem)
        for mode in (() if all_right else modes)
        for i, problem in claims.problems(mode)
    ] or list(claims.element_problems())
    yield from (((i, _MODES[mode] + of), problem) for i, mode, problem in found)
    for mode in modes:
        how = _MODES[mode] + of
        if order > 1 and not found:
            derivative = functools.partial(
                _derivative, mode, f, claims.tangents, claims.weights
            )
            yield from _problems(
                derivative, point, order - 1, modes, tolerance, f" of {how}"
            )


def _derivative(
    mode: str, f: Flat, tangents: Arrays, weights: Arrays, *point: Array
) -> list[Array]:
    def like(arrays: Arrays, others: Arrays) -> Arrays:  # For double precision.
        pairs = zip(arrays, others, strict=True)
        return [x.astype(jnp.result_type(other)) for x, other in pairs]

    if mode == "rev":
        outputs, pull_back = jax.vjp(f, *point)
        return list(pull_back(like(weights, outputs)))
    return list(push_forward(mode, f, point, like(tangents, point))[1])


def _is_one_real_number(x: np.ndarray) -> bool:
    """Then all directions lie on one line."""
    return x.size == 1 and x.dtype.kind != "c"


class _Draws(NamedTuple):
    """The random numbers of a check. Each has any sign, and a size from 0.5 to 1.5.

    `lengths` has one from 1 to 2 for each leaf, which keeps the errors of two large
    leaves from cancelling.
    """

    directions: list[list[np.ndarray]]
    weights: list[np.ndarray]
    lengths: list[float]


def _draw(inputs: _Types, outputs: _Types, seed: int) -> _Draws:
    random = np.random.default_rng(seed)

    def one(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        x = random.random(shape, np.float32) * 2 - 1
        x += np.copysign(np.float32(0.5), x)
        if dtype.kind == "c":
            x = x * np.exp(2j * np.pi * random.random(shape))
        return np.asarray(x, dtype)

    return _Draws(
        [[one(*each) for each in inputs] for _ in range(1 + _RANDOM_DIRECTIONS)],
        [one(*each) for each in outputs],
        (2 ** (random.permutation(len(inputs)) / len(inputs))).tolist(),
    )


_draw_once = functools.lru_cache(maxsize=64)(_draw)


def _uphill(gradient: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Turns `sizes` so that each element adds to the derivative."""
    if sizes.dtype.kind == "c":
        turn = np.exp(-1j * np.nan_to_num(np.angle(gradient)))
        return np.asarray(turn * np.abs(sizes), sizes.dtype)
    lengths = np.abs(sizes)
    return np.asarray(np.where(gradient < 0, -lengths, lengths), sizes.dtype)
