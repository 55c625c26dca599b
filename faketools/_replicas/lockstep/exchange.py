"""What lock-step replicas do together. The maths is in `collectives.py`."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from faketools._jax import jaxprs, meshes, tracing
from faketools._jax.extend import source_info_util
from faketools._jax.patches import shard_map
from faketools._replicas.core import collectives
from faketools._replicas.core.grid import Grid, Groups
from faketools._replicas.core.value import stack, unstack
from faketools._replicas.lockstep.scheduler import (
    ALONE,
    PendingCollective,
    Replica,
    current_replica,
)
from faketools._replicas.stacked.program import Program

# The one axis of a group that has met, whatever axes and groups brought it together.
_GROUP = "faketools_group"


class _Constant(NamedTuple):
    """An operand of psum that JAX would not have sent to the collective."""

    value: Any


def collective(replica: Replica, name: str, params: Any, aval: Any, value: Any) -> Any:
    """Waits for the rest of the group, and returns this replica's result."""
    return replica.meet(_meeting(replica, name, params, aval, value))


def _options(params: Any, grid: Grid) -> tuple[tuple[str, Any], ...]:
    """Returns `params` for the same collective among one group alone."""
    key = "axes" if "axes" in params else "axis_name"
    axes = params[key] if isinstance(params[key], tuple | list) else (params[key],)
    others = tuple(axis for axis in axes if axis not in grid.sizes)
    options = {**params, key: (*others, _GROUP)}
    if "perm" not in params:
        options["axis_index_groups"] = None
    return tuple(options.items())


@tracing.cached_per_settings
def _group_program(
    rule: collectives.CollectiveRule,
    options: tuple[tuple[str, Any], ...],
    aval: Any,
    size: int,
) -> Program:
    grid, primitive = Grid.of_pmap(_GROUP, size), shard_map.collective(rule.primitive)
    with grid.inside():
        jaxpr, _ = jaxprs.trace(
            lambda x: [primitive.bind(x, **dict(options))],
            [meshes.retyped(aval, aval.shape, grid.mesh)],
        )
    return Program(jaxpr, grid, (True,), (True,))


def _meeting(
    replica: Replica, name: str, params: Any, aval: Any, value: Any
) -> PendingCollective:
    rule = collectives.find(name, [aval], params)
    axes = replica.grid.own(collectives.axis_names(params))
    details = tuple(
        (key, param)
        for key, param in sorted(params.items())
        if key not in ("axes", "axis_name", "axis_size") and param is not None
    )
    local = tuple(axis for axis in params.get("axes", ()) if axis not in axes)
    x64 = jax.config.jax_enable_x64
    source = source_info_util.current()
    origin = shard_map.marked_origin(source) if replica.grid.check_vma else None

    def compute(operands: list[Any]) -> Sequence[Any]:
        values = [x.value if type(x) is _Constant else x for x in operands]
        if all(
            type(x) is _Constant and np.array_equal(x.value, values[0])
            for x in operands
        ):
            return [ALONE] * len(values)
        # This is the caller's thread, so a `grad` or `vmap` around the map sees it.
        with meshes.no_mesh(), jax.enable_x64(x64):
            program = _group_program(
                rule,
                _options(params, replica.grid),
                meshes.retyped(aval, aval.shape),
                len(values),
            )
            (results,) = program(stack(values))
            return [results[0]] * len(values) if rule.common else unstack(results)

    def description() -> str:
        options = "".join(f" {key}={_shortened(param)}" for key, param in details)
        shape = jax.core.ShapedArray(aval.shape, aval.dtype).str_short(True)
        public_name = rule.primitive.replace("reduce_scatter", "psum_scatter")
        purpose = f" for the gradient of value {origin}" if origin else ""
        return f"{public_name} {shape}{options}{purpose}"

    within = params.get("axis_index_groups")
    members = _members(replica.grid, name, axes, within)[replica.index]
    signature = rule.primitive, aval.shape, aval.dtype, details, local, origin
    return PendingCollective(
        axes, members, signature, description, source, value, compute
    )


def _shortened(param: Any) -> str:
    text = str(param)
    return text if len(text) <= 60 else f"{text[:57]}..."


@functools.lru_cache(maxsize=256)
def _members(
    grid: Grid, name: str, axes: tuple[Hashable, ...], within: Groups | None
) -> dict[int, tuple[int, ...]]:
    groups = collectives.groups_in(grid, name, axes, within)
    return {member: group for group in groups for member in group}


def psum_of_constant(
    constant: Any, axes: Sequence[Any], groups: Any, as_jax_would: Callable[..., Any]
) -> Any:
    """JAX takes `psum(c)` to be `c * size`, but here `c` may differ by replica.

    `as_jax_would(value, axes, groups)` is JAX's own psum.
    """
    replica = current_replica()
    if replica is None or not (own := replica.grid.own(axes)):
        return as_jax_would(constant, axes, groups)
    within = groups and tuple(map(tuple, groups))
    params = {"axes": own, "axis_index_groups": within}
    aval = jax.typeof(constant)
    if aval.dtype == np.bool_:  # JAX casts it, and so it reaches the collective.
        return as_jax_would(constant, axes, groups)
    meeting = _meeting(replica, "psum", params, aval, _Constant(constant))
    # `psum(1, axis)` asks for the size, which one replica may do without the others.
    meeting.optional = type(constant) is int and constant == 1
    total = replica.meet(meeting)
    if total is ALONE:
        return as_jax_would(constant, axes, groups)
    if not (isinstance(constant, jax.Array) or isinstance(total, jax.core.Tracer)):
        # As in JAX, a Python or NumPy value stays one.
        total = np.asarray(total) if hasattr(constant, "dtype") else total.item()
    return as_jax_would(total, [axis for axis in axes if axis not in own], None)
