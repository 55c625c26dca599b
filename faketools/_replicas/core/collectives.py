"""Each collective, defined once, for all engines.

A rule takes the operands of one group of replicas, stacked in the group's order on a
new leading axis. It returns their results, stacked likewise, or for a `common`
collective the one result that all of them get. An unknown collective raises.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from faketools._errors import InvalidGroupsError
from faketools._jax import meshes
from faketools._replicas.core.grid import Grid, Groups
from faketools._util.prng_keys import is_key

Params = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class CollectiveRule:
    # The plain primitive, as pmap uses it.
    primitive: str
    rule: Callable[[Any, Params], Any]
    common: bool = False
    # For a reduction, the method of `Array.at` that combines two values.
    combine: str | None = None

    def __call__(self, stacked: Any, params: Params) -> Any:
        if is_key(stacked) and not self.combine:
            moved = self.rule(jax.random.key_data(stacked), params)
            return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(stacked))
        return self.rule(stacked, params)


def sum_dtype(dtype: Any) -> Any:
    """XLA adds float16 as it is, and the other narrow floats in float32."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if narrow and dtype != np.float16 else dtype


def _sum(stacked: Any) -> Any:
    if stacked.dtype == np.float16:
        # Rounding after each term shows at this precision, so the order matters.
        return lax.scan(lambda a, b: (a + b, None), stacked[0], stacked[1:])[0]
    total = lax.reduce_sum(stacked.astype(sum_dtype(stacked.dtype)), (0,))
    return total.astype(stacked.dtype)


def _reduction(
    reduce: Callable[[Any, Sequence[int]], Any],
    across: Callable[[Any], Any] | None = None,
) -> Callable[[Any, Params], Any]:
    def rule(stacked: Any, params: Params) -> Any:
        # An inner vmap turns its own axis name into a position.
        local = [axis + 1 for axis in params["axes"] if isinstance(axis, int)]
        stacked = reduce(stacked, local) if local else stacked
        return across(stacked) if across else reduce(stacked, (0,))

    return rule


def _unfold(x: Any, axis: int, parts: int) -> Any:
    shape = x.shape
    return x.reshape(*shape[:axis], parts, shape[axis] // parts, *shape[axis + 1 :])


def _fold(x: Any, axis: int) -> Any:
    return lax.collapse(x, axis, axis + 2)


def _not_empty(x: Any, axis: int) -> Any:
    if not x.shape[axis]:
        raise ValueError(f"XLA cannot gather or scatter along the empty axis {axis}.")
    return x


def _all_gather(stacked: Any, params: Params) -> Any:
    axis = params["all_gather_dimension"]
    gathered = jnp.moveaxis(stacked, 0, axis)
    return _not_empty(_fold(gathered, axis), axis) if params["tiled"] else gathered


def _scattered(reduce: Callable[[Any], Any]) -> Callable[[Any, Params], Any]:
    def rule(stacked: Any, params: Params) -> Any:
        axis = params["scatter_dimension"]
        if axis < 0:
            raise ValueError(f"This JAX refuses scatter_dimension={axis}: it is < 0.")
        total = reduce(stacked)
        if params["tiled"]:
            total = _unfold(_not_empty(total, axis), axis, len(stacked))
        return jnp.moveaxis(total, axis, 0)

    return rule


def _all_to_all(stacked: Any, params: Params) -> Any:
    split, concat = params["split_axis"] + 1, params["concat_axis"] + 1
    by_receiver = jnp.moveaxis(_unfold(stacked, split, len(stacked)), split, 0)
    return _fold(jnp.moveaxis(by_receiver, 1, concat), concat)


def _ppermute(stacked: Any, params: Params) -> Any:
    size, perm = len(stacked), params["perm"]
    pairs = np.array(perm, np.int32).reshape(-1, 2)
    if any(len(set(column % size)) < len(pairs) for column in pairs.T):
        raise ValueError(f"ppermute: a replica sends or receives twice in {perm}.")
    if np.any((pairs >= size) | (pairs < -size)):
        raise IndexError(f"ppermute: there are only {size} replicas, but got {perm}.")
    sender = np.full(size, size, np.int32)  # Out of range, so filled with zeros.
    sender[pairs[:, 1]] = pairs[:, 0] % size
    return jnp.take(stacked, sender, axis=0, mode="fill", fill_value=0)


PSUM = CollectiveRule(
    "psum", _reduction(lax.reduce_sum, _sum), common=True, combine="add"
)
_PLAIN = [
    PSUM,
    CollectiveRule("pmax", _reduction(lax.reduce_max), common=True, combine="max"),
    CollectiveRule("pmin", _reduction(lax.reduce_min), common=True, combine="min"),
    CollectiveRule("all_gather", _all_gather, common=True),
    CollectiveRule("reduce_scatter", _scattered(_sum)),
    CollectiveRule("pmax_scatter", _scattered(lambda x: lax.reduce_max(x, (0,)))),
    CollectiveRule("pmin_scatter", _scattered(lambda x: lax.reduce_min(x, (0,)))),
    CollectiveRule("all_to_all", _all_to_all),
    CollectiveRule("ppermute", _ppermute),
]
# By primitive. The variants differ only in shard_map's varying types.
_COLLECTIVES = {
    variant.format(collective.primitive): collective
    for collective in _PLAIN
    for variant in ("{}", "{}_invariant", "{}_reduced", "unreduced_{}")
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


def find(name: str, operands: Sequence[Any], params: Params) -> CollectiveRule:
    """Returns the collective for a primitive, if real devices would accept the call."""
    if name not in _COLLECTIVES:
        raise NotImplementedError(
            f"faketools cannot run the collective {name}, which it has not seen work "
            "on CPU devices. Test this code on an accelerator."
        )
    names = axis_names(params)
    if len(set(names)) < len(names):
        raise ValueError(f"{name}: an axis is named twice in {names}.")
    collective = _COLLECTIVES[name]
    if collective.combine in ("max", "min") and np.dtype(operands[0].dtype).kind == "c":
        raise NotImplementedError(f"{name}: XLA cannot order complex numbers.")
    return collective


def groups_in(grid: Grid, name: str, axes: Sequence[Hashable], within: Any) -> Groups:
    """Returns who meets whom. `within` is the call's `axis_index_groups`."""
    if name == "ppermute":
        axes = meshes.ppermute_axes(tuple(axes), tuple(grid.sizes))
    if within is not None:
        within = _checked_groups(name, within, grid.size_along(axes))
    return grid.groups(axes, within)


def _checked_groups(name: str, given: Any, size: int) -> Groups:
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


def in_groups(
    collective: CollectiveRule, stacked: Any, params: Params, groups: Groups
) -> Any:
    """Applies a collective to all groups at once, in memory linear in their size."""
    order = np.concatenate(groups).astype(np.int32)
    sizes = [len(group) for group in groups]
    place = np.argsort(order).astype(np.int32)
    group_at = np.repeat(np.arange(len(groups), dtype=np.int32), sizes)
    ordered = _rows(stacked, order)
    if len(set(sizes)) > 1:
        assert collective.combine
        dtype = sum_dtype(stacked.dtype)
        starts = np.cumsum([0, *sizes[:-1]])
        others = np.delete(np.arange(len(order)), starts)
        results = _rows(ordered, starts).astype(dtype).at[group_at[others]]
        results = getattr(results, collective.combine)(ordered[others].astype(dtype))
        return _rows(results.astype(stacked.dtype), group_at[place])
    results = jax.vmap(lambda group: collective(group, params))(
        _unfold(ordered, 0, len(groups))
    )
    if collective.common:
        shape = (len(groups), sizes[0], *results.shape[1:])
        results = jnp.broadcast_to(results[:, None], shape)
    return _rows(_fold(results, 0), place)


def _rows(x: Any, indices: Any) -> Any:
    return x if np.array_equal(indices, np.arange(len(x))) else x[indices]
