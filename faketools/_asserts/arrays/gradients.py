"""`assert_numerical_grads`: derivatives against finite differences.

One random direction is not enough: the change along it is a sum of terms of both
signs, which can hide a wrong gradient in the rounding of a large output. So the
directions come from the derivative itself too. Along the signs of the claimed
gradient all terms add up, and an error of 20% is 20% of the sum at any size.

Leaves are moved one by one, so that a large gradient cannot hide an error in a small
one. That is skipped if moving them all at once meets the tightest of their tolerances.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from faketools._asserts.arrays.finite_differences import (
    Arrays,
    Differences,
    Flat,
    Move,
    Tolerance,
)
from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.common.shape_patterns import checked_index
from faketools._asserts.compare.rules import checked_tolerance
from faketools._jax import tracing
from faketools._jax.arrays import from_host
from faketools._jax.patches.stop_gradient import stop_gradient_ignored
from faketools._util.text import brief, describe, table

_MODES = {"fwd": "jvp", "rev": "vjp", "lin": "linearize"}


@assertion
def assert_numerical_grads(
    f: Callable[..., Any],
    f_args: Sequence[Any],
    order: int,
    atol: float = 0.01,
    *,
    modes: Sequence[str] = ("fwd", "rev"),
    rtol: float | None = None,
    eps: float | None = None,
    **options: Unpack[Options],
) -> None:
    """Checks the derivatives of `f` at `f_args` against central differences.

    Args:
        f: A function from trees to trees. `stop_gradient` in it is ignored, since
            finite differences cannot respect it.
        f_args: Its arguments. Leaves that are not floats are held constant.
        order: The highest order of derivative to check.
        atol: The error allowed in the derivative along a direction whose elements
            are all 1 or -1. It does not grow with the size of the input.
        modes: Any of "fwd" (jvp), "rev" (vjp) and "lin" (linearize).
        rtol: The relative error allowed as well. The default suits the dtype.
        eps: The step. By default a few are tried, and one must agree.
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
    tolerance = Tolerance(checked_tolerance("atol", atol), rtol, eps)

    structure: Any
    flat, structure = jax.tree.flatten(tuple(f_args))
    varied = [i for i, leaf in enumerate(flat) if _is_inexact(leaf)]
    if not varied:
        raise Misuse("f_args holds no floats, so there is nothing to differentiate.")
    if tracing.is_staging() or any(isinstance(x, jax.core.Tracer) for x in flat):
        raise Misuse("it needs known values. Call it outside jit, grad and vmap.")

    def flat_f(*values: Any) -> Arrays:
        given = {i: _placed(x, flat[i]) for i, x in zip(varied, values, strict=True)}
        result = f(*structure.unflatten(given.get(i, x) for i, x in enumerate(flat)))
        outputs = [x for x in jax.tree.leaves(result) if _is_inexact(x)]
        if not outputs:
            raise Misuse("f returns no floats, so there is nothing to differentiate.")
        return list(map(_whole, outputs))

    point = [np.asarray(flat[i], jnp.result_type(flat[i])) for i in varied]
    with stop_gradient_ignored():
        found = dict(_problems(flat_f, point, order, modes, tolerance))
    if found:
        paths = leaves.paths(tuple(f_args))
        rows = (
            (f"f_args{paths[varied[i]]}", describe(point[i]), f"{how}: {problem}")
            for (i, how), problem in sorted(found.items())
        )
        summary = f"derivatives differ from finite differences (atol={atol:g})"
        raise Failure(summary, *table(rows, len(found)))


def _placed(value: Any, like: Any) -> Any:
    """Makes a JAX array of the type of `like`, which `f` is free to donate."""
    if isinstance(like, jax.Array) and any(jax.typeof(like).sharding.spec.partitions):
        return jax.sharding.reshard(value, like.sharding)
    if isinstance(value, np.ndarray):
        return from_host([value.copy()], value.shape, weak_type=False)
    return value


def _whole(y: Any) -> Any:
    """Takes explicit sharding out of the type, so that host weights fit it."""
    if isinstance(y, jax.Array) and any(
        (held := jax.typeof(y).sharding).spec.partitions
    ):
        return jax.sharding.reshard(y, held.update(spec=jax.P()))
    return y


def _is_inexact(leaf: Any) -> bool:
    dtype = leaves.dtype_of(leaf)
    return dtype is not None and bool(jnp.issubdtype(dtype, jnp.inexact))


def _problems(
    f: Flat,
    point: Arrays,
    order: int,
    modes: Sequence[str],
    tolerance: Tolerance,
    of: str = "",
) -> Iterator[tuple[tuple[int, str], str]]:
    random = np.random.default_rng(order)
    around = Differences(f, point, tolerance)
    weights = [_random_signs(random, y) for y in around.outputs]
    tangents = [_random_signs(random, x) for x in point]
    gradients = []
    # Without "rev", the gradient is only a source of good directions.
    with contextlib.nullcontext() if "rev" in modes else contextlib.suppress(Exception):
        primal, pull_back = jax.vjp(f, *point)
        gradients = [np.asarray(g) for g in pull_back(weights)]
    slacks = [around.slack(g) for g in gradients] or [0.0] * len(point)
    uphill = [_signs(np.conj(gradient)) for gradient in gradients]

    def problem(mode: str, move: Move) -> str | None:
        if mode == "rev":
            return around.reverse(move, primal, weights, gradients)
        moved = [move.directions.get(i, np.zeros_like(x)) for i, x in enumerate(point)]
        return around.forward(move, *_push_forward(mode, f, point, moved))

    def together(directions: Arrays) -> dict[int, Any]:
        # Unequal lengths keep the errors of two leaves from cancelling.
        lengths = (2 ** (random.permutation(len(point)) / len(point))).tolist()
        scaled = zip(directions, lengths, strict=True)
        return {i: np.asarray(x * n, x.dtype) for i, (x, n) in enumerate(scaled)}

    def all_leaves_agree() -> bool:
        least = min(slacks)
        # One output is a sum like the one that "rev" checks; several have no slack.
        summed = sum(y.size for y in around.outputs) == 1
        climb = Move(together(uphill), least, relative=len(point) == 1)
        wander = Move(together(tangents), least, relative=len(point) == 1)
        return not (
            problem("rev", climb)
            or problem("rev", wander)
            or any(
                problem(mode, climb if summed else climb.without_slack())
                for mode in modes
                if mode != "rev"
            )
        )

    suspects = []
    if "rev" not in modes or not all_leaves_agree():
        for i, tangent in enumerate(tangents):
            moves = [Move({i: tangent}, slacks[i])]
            if uphill and (tangent.size > 1 or tangent.dtype.kind == "c"):
                moves.insert(0, Move({i: uphill[i]}))  # Else it is the same line.
            suspects.append(moves)
    for mode in modes:
        how, right = _MODES[mode] + of, True
        for i, moves in enumerate(suspects):
            if found := next(filter(None, (problem(mode, m) for m in moves)), None):
                right = False
                yield (i, how), found
        if order > 1 and right:
            derivative = functools.partial(_derivative, mode, f, tangents, weights)
            yield from _problems(
                derivative, point, order - 1, modes, tolerance, f" of {how}"
            )


def _push_forward(mode: str, f: Flat, point: Any, tangents: Arrays) -> Any:
    if mode == "fwd":
        return jax.jvp(f, list(point), tangents)
    values, linear = jax.linearize(f, *point)
    return values, linear(*tangents)


def _derivative(
    mode: str, f: Flat, tangents: Arrays, weights: Arrays, *point: Any
) -> Arrays:
    if mode == "rev":
        return list(jax.vjp(f, *point)[1](weights))
    return list(_push_forward(mode, f, point, tangents)[1])


def _random_signs(random: np.random.Generator, like: Any) -> Any:
    if like.dtype.kind == "c":
        return np.asarray(np.exp(2j * np.pi * random.random(like.shape)), like.dtype)
    return np.asarray(
        random.integers(2, size=like.shape, dtype="i1") * 2 - 1, like.dtype
    )


def _signs(x: Any) -> Any:
    """Returns numbers of modulus 1; just 1 where `x` is 0 or NaN."""
    if x.dtype.kind == "c":
        return np.asarray(np.exp(1j * np.nan_to_num(np.angle(x))), x.dtype)
    return np.asarray(1 - 2 * (x < 0).astype(np.int8), x.dtype)
