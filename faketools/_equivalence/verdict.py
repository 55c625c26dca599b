"""Decides whether two results agree, and tells rounding from a small wrong value.

A sum that cancels to nearly zero has the rounding errors of its terms, so the default
`atol` follows a leaf's large elements. That would also excuse a wrong value that is
simply small. Which of the two an element is can only be measured: the reference runs
again with its inputs moved by a few roundings, and a sum of large terms moves a lot.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from faketools._asserts.compare.rules import Close, Values, widened
from faketools._equivalence import half_precision, results
from faketools._equivalence.results import Leaf, Result, Run, Tolerance, Watch
from faketools._jax.hooks.jit_calls import JitCall, Proceed, on_jit_call

Row = tuple[str, str, str]

_SAMPLES = 4
# The other run may sum in an order that rounds worse than the reference's.
_MARGIN = 16


def differences(
    got: Result, wanted: Result, tolerance: Tolerance, runs: tuple[Run, Run], where: str
) -> list[Row]:
    """Returns a row for each leaf that differs. `where` names the side that got it."""
    rows = _rows(got, wanted, tolerance, runs[1], where)
    if rows and tolerance.rtol is None:
        with contextlib.suppress(Exception):  # Then the failure stands.
            if _is_mixed_precision(got, wanted, tolerance, *runs):
                return []
    return rows


def _is_mixed_precision(
    got: Result, wanted: Result, tolerance: Tolerance, run: Run, reference: Run
) -> bool:
    """Whether the rounding of 16-bit floats on the way is all that differs."""

    def agree(precision: float) -> bool:
        coarse = tolerance._replace(precision=max(precision, tolerance.precision))
        return results.are_same(got, wanted, coarse)

    if not agree(half_precision.COARSEST):
        return False
    exact = reference(widened_floats := half_precision.Widened())
    if not (widened_floats.precision and agree(widened_floats.precision)):
        return False

    def rerun(watch: Watch) -> Result:
        return reference(lambda function: widened_floats(lambda: watch(function)))

    return not _rows(run(widened_floats), exact, tolerance, rerun, "")


def _rows(
    got: Result, wanted: Result, tolerance: Tolerance, rerun: Run, where: str
) -> list[Row]:
    rows, rules = [], {}
    for path, leaf in {**got, **wanted}.items():
        if path not in got or path not in wanted:
            problem = f"{'missing' if path in wanted else 'only'} {where}"
        elif got[path].type != leaf.type:
            problem = f"is {got[path].type} {where}"
        elif got[path].is_lost:
            problem = "is computed from an array whose copies differ between devices"
        else:
            rules[path] = tolerance.rule(got[path], leaf)
            problem = results.mismatch(rules[path], got[path], leaf)
        if problem:
            rows.append((path, leaf.type, problem))
    if rows or tolerance.atol is not None:
        return rows
    sample = functools.cache(functools.partial(_sample, rerun))
    with np.errstate(all="ignore"):
        for path, rule in rules.items():
            if problem := _beyond_rounding(got[path], wanted[path], rule, path, sample):
                rows.append((path, wanted[path].type, problem))
    return rows


def _beyond_rounding(
    got: Leaf, wanted: Leaf, rule: Close, path: str, sample: Callable[..., Result]
) -> str:
    """Looks at the elements that only the default `atol` has let pass."""
    if not rule.atol:
        return ""
    reference = widened(wanted.whole())
    gap = np.zeros(reference.shape)
    for region, copies in got.parts.items():
        cut = results.index_of(region)
        for copy in copies:
            gap[cut] = np.fmax(gap[cut], np.abs(widened(copy.value) - reference[cut]))
    doubtful = gap > max(rule.rtol, rule.rtol**0.5) * np.abs(reference)
    noise, op_by_op, seed = np.zeros(reference.shape), False, 0
    while doubtful.any() and seed < _SAMPLES:
        other = sample(seed, op_by_op).get(path)
        if other is None or other.type != wanted.type:
            return ""  # The function does not stand a nudge, so nothing is known.
        noise = np.fmax(noise, np.abs(widened(other.whole()) - reference))
        if not noise.any():  # It makes its data inside jit, or outside JAX.
            if op_by_op:
                return ""
            op_by_op = True
            continue
        # A zero that is left of large terms may not move at all, but others will.
        is_all_noise = noise > np.abs(reference) / 4
        usual = np.median(noise[is_all_noise]) if is_all_noise.any() else 0
        doubtful &= gap > _MARGIN * np.where(noise > 0, noise, usual)
        seed += 1
    if not doubtful.any():
        return ""
    strict = dataclasses.replace(rule, atol=0.0)
    text = results.mismatch(strict, _only(got, doubtful), _only(wanted, doubtful))
    return text + ", which is more than the rounding of larger elements explains"


def _only(leaf: Leaf, chosen: Values) -> Leaf:
    parts = {}
    for region, copies in leaf.parts.items():
        keep = chosen[results.index_of(region)]
        values = (np.where(keep, c.value, np.zeros_like(c.value)) for c in copies)
        pairs = zip(copies, values, strict=True)
        parts[region] = [dataclasses.replace(c, value=value) for c, value in pairs]
    return leaf._replace(parts=parts)


def _sample(rerun: Run, seed: int, op_by_op: bool) -> Result:
    """Runs with the floats that each program is given moved in their last digits."""
    random = np.random.default_rng(seed)

    def nudged(x: object) -> object:
        is_array = isinstance(x, jax.Array | np.ndarray)
        if not is_array or getattr(x, "weak_type", False):
            return x
        assert isinstance(x, jax.Array | np.ndarray)
        if not (precision := results.precision_of(x.dtype)):
            return x
        factors = 1 + min(4 * precision, 0.01) * random.uniform(-1, 1, x.shape)
        moved = np.asarray(widened(np.asarray(x)) * factors).astype(x.dtype)
        is_placed = isinstance(x, jax.Array) and x.committed
        return (
            jax.device_put(moved, getattr(x, "sharding", None)) if is_placed else moved
        )

    def call_nudged(proceed: Proceed, call: JitCall) -> Sequence[jax.Array]:
        with jax.transfer_guard("allow"):
            return proceed(list(map(nudged, call.args)))

    def watch(function: Callable[[], object]) -> object:
        with on_jit_call(call_nudged, every_call=True), jax.disable_jit(op_by_op):
            return function()

    with contextlib.suppress(Exception):
        return rerun(watch)
    return {}
