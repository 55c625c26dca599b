"""Folds a program for a mesh onto one device, for `fake_mesh`."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from faketools._jax.compiled.fake_programs import SCOPE
from faketools._jax.types import Aval, Jaxpr
from faketools._mesh.lowering import Doubt, Results, Spread
from faketools._replicas.stacked import blocks, whole_program
from faketools._replicas.stacked.values import Axis, Stacked, whole_axes
from faketools._util.prng_keys import is_key, is_key_dtype


def fold(
    jaxpr: Jaxpr,
    args: Sequence[jax.Array],
    spreads: dict[int, Spread],
    platform: str,
    misleads: Callable[[bool], bool],
) -> Results:
    """Applies `jaxpr` to whole arrays, or where devices differ, to what each holds."""
    inputs = [
        _stacked(spreads[i], aval) if i in spreads else whole_program.unfolded(x, aval)
        for i, (x, aval) in enumerate(zip(args, jaxpr.in_avals, strict=True))
    ]
    drift = whole_program.Drift(misleads)
    with jax.named_scope(SCOPE):
        values = whole_program.evaluate(jaxpr, inputs, platform, drift)
    results = list(zip(values, jaxpr.out_avals, strict=True))
    spread = {
        index: _spread(value, aval)
        for index, (value, aval) in enumerate(results)
        if (value.axes or blocks.unreduced_axes(aval))
        and value.array.dtype != jax.dtypes.float0
    }
    wholes = [whole_program.folded(*each) for each in results]
    if not (drift.lost or drift.uses):
        return Results(wholes, spread, Doubt.NONE, None)
    # The arguments and results too, since nothing is seen of the inside of a loop.
    seen = [*zip(inputs, jaxpr.in_avals, strict=True), *results]
    copies = [*drift.sources, *((x, blocks.copy_axes(x, aval)) for x, aval in seen)]
    doubt = Doubt.ALL if drift.lost else Doubt.EXCHANGED
    return Results(wholes, spread, doubt, whole_program.any_differ(copies))


def _stacked(spread: Spread, aval: Aval) -> Stacked:
    array = spread.by_device
    if isinstance(aval, jax.core.ShapedArray) and is_key_dtype(aval.dtype):
        array = jax.random.wrap_key_data(array, dtype=aval.dtype)
    return Stacked(array, tuple(Axis(*axis) for axis in spread.axes))


def _spread(value: Stacked, aval: Aval) -> tuple[Spread, jax.Array]:
    if is_key(value.array):
        value = Stacked(jax.random.key_data(value.array), value.axes)
    value = value.widened(blocks.unreduced_axes(aval))
    axes = whole_axes([value])
    by_device = value.over(axes)
    spread = Spread(tuple((a.position, a.name, a.size) for a in axes), by_device)
    if blocks.unreduced_axes(aval):
        return spread, jnp.array(True)
    return spread, whole_program.any_differ([(value, axes)])
