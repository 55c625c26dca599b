"""Each collective, defined once, for all engines.

A rule takes the operands of one group of replicas, stacked in the group's order on a
new leading axis, and the primitive's parameters as keywords. It returns their results,
stacked likewise, or for a `common` collective the one result that all of them get. An
unknown collective raises.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from faketools._errors import InvalidGroupsError
from faketools._jax import meshes
from faketools._jax.types import Aval, Equation
from faketools._replicas.core import ragged
from faketools._replicas.core.grid import Grid, Groups
from faketools._replicas.core.groups import by_group, by_replica, for_each_member
from faketools._util.prng_keys import is_key

Params = Mapping[str, Any]
Rule = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class CollectiveRule:
    """What a collective computes for one group of replicas."""

    # The plain primitive, as pmap uses it.
    primitive: str
    rule: Rule
    common: bool = False
    # For a reduction, the method of `Array.at` that combines two values.
    combine: str | None = None
    # For operands that can be invalid, a rule that gives each replica a row of
    # integers: 0 or the number of one of `problems` (from 1), then what it quotes.
    check: Rule | None = None
    problems: tuple[str, ...] = ()

    @property
    def public_name(self) -> str:
        """The function of `jax.lax` that users call."""
        name = self.primitive.removesuffix("_dynamic")
        return name.replace("reduce_scatter", "psum_scatter")

    def __call__(self, operands: Sequence[jax.Array], params: Params) -> jax.Array:
        if is_key(first := operands[0]) and not self.combine:
            data = [jax.random.key_data(x) if is_key(x) else x for x in operands]
            moved = self.rule(*data, **params)
            return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(first))
        return self.rule(*operands, **params)


def _widened(x: jax.Array) -> jax.Array:
    """XLA adds float16 as it is, and the other narrow floats in float32."""
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(np.float32) if narrow and x.dtype != np.float16 else x


def _sum(stacked: jax.Array) -> jax.Array:
    if stacked.dtype == np.float16:
        # Rounding after each term shows at this precision, so the order matters.
        return lax.scan(lambda a, b: (a + b, None), stacked[0], stacked[1:])[0]
    return lax.reduce_sum(_widened(stacked), (0,)).astype(stacked.dtype)


def _reduction(
    reduce: Callable[[jax.Array, Sequence[int]], jax.Array],
    across: Callable[[jax.Array], jax.Array] | None = None,
) -> Rule:
    def rule(stacked: jax.Array, *, axes: Sequence[Hashable], **_: object) -> jax.Array:
        # An inner vmap turns its own axis name into a position.
        local = [axis + 1 for axis in axes if isinstance(axis, int)]
        stacked = reduce(stacked, local) if local else stacked
        return across(stacked) if across else reduce(stacked, (0,))

    return rule


def _unfold(x: jax.Array, axis: int, parts: int) -> jax.Array:
    shape = x.shape
    return x.reshape(*shape[:axis], parts, shape[axis] // parts, *shape[axis + 1 :])


def _fold(x: jax.Array, axis: int) -> jax.Array:
    return lax.collapse(x, axis, axis + 2)


def _not_empty(x: jax.Array, axis: int) -> jax.Array:
    if not x.shape[axis]:
        raise ValueError(f"XLA cannot gather or scatter along the empty axis {axis}.")
    return x


def _all_gather(
    stacked: jax.Array, *, all_gather_dimension: int, tiled: bool, **_: object
) -> jax.Array:
    axis = all_gather_dimension
    gathered = jnp.moveaxis(stacked, 0, axis)
    return _not_empty(_fold(gathered, axis), axis) if tiled else gathered


def scatter(
    total: jax.Array, replicas: int, *, scatter_dimension: int, tiled: bool, **_: object
) -> jax.Array:
    """Returns each replica's piece of the value that a `psum_scatter` has summed."""
    axis = scatter_dimension
    if axis < 0:
        raise ValueError(f"This JAX refuses scatter_dimension={axis}: it is < 0.")
    if tiled:
        total = _unfold(_not_empty(total, axis), axis, replicas)
    return jnp.moveaxis(total, axis, 0)


def _scattered(reduce: Callable[[jax.Array], jax.Array]) -> Rule:
    return lambda stacked, **params: scatter(reduce(stacked), len(stacked), **params)


def _all_to_all(
    stacked: jax.Array, *, split_axis: int, concat_axis: int, **_: object
) -> jax.Array:
    split, concat = split_axis + 1, concat_axis + 1
    by_receiver = jnp.moveaxis(_unfold(stacked, split, len(stacked)), split, 0)
    return _fold(jnp.moveaxis(by_receiver, 1, concat), concat)


def _ppermute(
    stacked: jax.Array, *, perm: Sequence[tuple[int, int]], **_: object
) -> jax.Array:
    size = len(stacked)
    pairs = np.array(perm, np.int32).reshape(-1, 2)
    if any(len(np.unique(column % size)) < len(pairs) for column in pairs.T):
        raise ValueError(f"ppermute: a replica sends or receives twice in {perm}.")
    if np.any((pairs >= size) | (pairs < -size)):
        raise IndexError(f"ppermute: there are only {size} replicas, but got {perm}.")
    sender = np.full(size, size, np.int32)  # Out of range, so filled with zeros.
    sender[pairs[:, 1]] = pairs[:, 0] % size
    # A ring or a pipeline needs no table, which would grow with the mesh.
    shift = int(pairs[0, 1] % size - pairs[0, 0] % size) if len(pairs) else 0
    shifted = np.arange(size) - shift
    if np.array_equal(sender, shifted % size):
        return jnp.roll(stacked, shift, axis=0)
    if np.array_equal(sender, np.where(shifted % size == shifted, shifted, size)):
        widths = [(shift, -shift, 0), *[(0, 0, 0)] * (stacked.ndim - 1)]
        return lax.pad(stacked, lax.full_like(stacked, 0, shape=()), widths)
    return jnp.take(stacked, sender, axis=0, mode="fill", fill_value=0)


def _pbroadcast(stacked: jax.Array, *, source: int, **_: object) -> jax.Array:
    if not 0 <= source < len(stacked):
        raise IndexError(
            f"pbroadcast: source={source} is not one of the {len(stacked)} replicas."
        )
    return stacked[source]


def _check_sources(stacked: jax.Array, sources: jax.Array, **_: object) -> jax.Array:
    missing = (sources < 0) | (sources >= len(stacked))
    problem = jnp.select([missing, sources != sources[0]], [1, 2])
    row = jnp.broadcast_arrays(problem, sources, sources[0], len(stacked))
    return jnp.stack(row, axis=1)


PSUM = CollectiveRule(
    "psum", _reduction(lax.reduce_sum, _sum), common=True, combine="add"
)
_PLAIN = [
    PSUM,
    CollectiveRule("pmax", _reduction(lax.reduce_max), common=True, combine="max"),
    CollectiveRule("pmin", _reduction(lax.reduce_min), common=True, combine="min"),
    CollectiveRule("pxor", _reduction(lax.reduce_xor), common=True),
    CollectiveRule("all_gather", _all_gather, common=True),
    CollectiveRule("reduce_scatter", _scattered(_sum)),
    CollectiveRule("pmax_scatter", _scattered(lambda x: lax.reduce_max(x, (0,)))),
    CollectiveRule("pmin_scatter", _scattered(lambda x: lax.reduce_min(x, (0,)))),
    CollectiveRule("all_to_all", _all_to_all),
    CollectiveRule("ppermute", _ppermute),
    CollectiveRule("pbroadcast", _pbroadcast, common=True),
    CollectiveRule(
        "pbroadcast_dynamic",
        lambda stacked, sources, **_: stacked[sources[0]],
        common=True,
        check=_check_sources,
        problems=(
            "has source={0}, which is not one of the {2} replicas",
            "has source={0}, but the first replica of its group has source={1}",
        ),
    ),
    CollectiveRule(
        "ragged_all_to_all",
        ragged.all_to_all,
        check=ragged.check,
        problems=ragged.PROBLEMS,
    ),
]
# By primitive. The variants differ only in shard_map's varying types. An asynchronous
# collective is computed at its start, and its `done` only hands the result over.
_COLLECTIVES = {
    variant.format(collective.primitive) + suffix: collective
    for collective in _PLAIN
    for variant in ("{}", "{}_invariant", "{}_reduced", "unreduced_{}")
    for suffix in ("", "_start")
}


def axis_names(params: Params) -> tuple[Hashable, ...]:
    """Returns the named axes that a primitive with these parameters acts on."""
    axes = params.get("axis_name", params.get("axes", ()))
    if not isinstance(axes, tuple | list):
        axes = (axes,)
    return tuple(
        axis
        for axis in axes
        if not (axis is None or isinstance(axis, int | np.integer))
    )


def find(name: str, operands: Sequence[Aval], params: Params) -> CollectiveRule:
    """Returns the collective for a primitive, if real devices would accept the call."""
    if name not in _COLLECTIVES:
        raise NotImplementedError(
            f"faketools has no rule for the collective {name}. Test this code under "
            "fake_devices alone, or on an accelerator."
        )
    names = axis_names(params)
    if len(set(names)) < len(names):
        raise ValueError(f"{name}: an axis is named twice in {names}.")
    collective = _COLLECTIVES[name]
    orders = collective.combine in ("max", "min")
    if orders and meshes.of_array(operands[0]).dtype.kind == "c":
        raise NotImplementedError(f"{name}: XLA cannot order complex numbers.")
    return collective


def is_exchange(equation: Equation) -> bool:
    """Whether an equation moves data between replicas."""
    return equation.primitive.name in _COLLECTIVES


def is_common(name: str, params: Params) -> bool:
    """Whether all replicas along the collective's axes get the same result."""
    common = name in _COLLECTIVES and _COLLECTIVES[name].common
    return common and params.get("axis_index_groups") is None


def numbering(grid: Grid, name: str, axes: Sequence[Hashable]) -> Sequence[Hashable]:
    """Returns `axes` in the order in which a collective numbers its replicas."""
    if name.startswith(("ppermute", "psend", "precv")):
        return meshes.ppermute_axes(tuple(axes), tuple(grid.sizes))
    return axes


def groups_in(
    grid: Grid, name: str, axes: Sequence[Hashable], within: Groups | None
) -> Groups:
    """Returns the groups of replicas that exchange data in a collective.

    `within` is the call's `axis_index_groups`.
    """
    if within is not None:
        within = checked_groups(name, within, grid.size_along(axes))
    return grid.groups(numbering(grid, name, axes), within)


def checked_groups(name: str, given: Sequence[Sequence[int]], size: int) -> Groups:
    """Returns a call's `axis_index_groups`, if real devices would accept them."""
    groups = tuple(tuple(map(int, group)) for group in given)
    members = sorted(member for group in groups for member in group)
    if members and members[-1] >= size:
        raise IndexError(
            f"{name}: axis_index_groups names replica {members[-1]}, but there are "
            f"only {size} replicas."
        )
    if members != list(range(size)) or not all(groups):
        missing = sorted(set(range(size)) - set(members))
        problem = (
            f"replica {missing[0]} is left out"
            if missing
            else "a group is empty or overlaps another"
        )
        raise InvalidGroupsError(
            f"{name}: axis_index_groups must hold each of the {size} replicas exactly "
            f"once, but {problem}."
        )
    if len(set(map(len, groups))) > 1 and not _COLLECTIVES[name].combine:
        raise InvalidGroupsError(f"{name}: axis_index_groups must all be of one size.")
    return groups


def for_each_group(
    collective: CollectiveRule,
    operands: Sequence[jax.Array],
    params: Params,
    groups: Groups,
) -> jax.Array:
    """Applies a collective to groups of one size. The result has a row for each."""
    rule = functools.partial(collective, params=params)
    return jax.vmap(rule)([by_group(operand, groups) for operand in operands])


def in_groups(
    collective: CollectiveRule,
    operands: Sequence[jax.Array],
    params: Params,
    groups: Groups,
) -> jax.Array:
    """Applies a collective to all groups at once, with a result for each replica."""
    if len(set(map(len, groups))) == 1:
        results = for_each_group(collective, operands, params, groups)
        return (for_each_member if collective.common else by_replica)(results, groups)
    assert collective.combine
    (stacked,) = operands
    group_of = np.empty(len(stacked), np.int32)
    for number, group in enumerate(groups):
        group_of[list(group)] = number
    firsts = np.array([group[0] for group in groups])
    others = np.concatenate([np.array(group[1:], np.int32) for group in groups])
    terms = _widened(stacked)
    combine = getattr(terms[firsts].at[group_of[others]], collective.combine)
    totals: jax.Array = combine(terms[others])
    return totals.astype(stacked.dtype)[group_of]
