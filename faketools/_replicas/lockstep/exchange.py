"""The collectives of lockstep's replicas. What they compute is in `core`."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from faketools._errors import CollectiveMismatchError
from faketools._jax import jaxprs, meshes, tracing
from faketools._jax.extend import source_info_util
from faketools._jax.hooks import shard_map
from faketools._jax.tracing import Differentiation
from faketools._replicas.core import collectives, point_to_point
from faketools._replicas.core.collectives import CollectiveRule, Params
from faketools._replicas.core.grid import Grid, Groups
from faketools._replicas.core.value import stack, zeros
from faketools._replicas.lockstep import error_text, placement
from faketools._replicas.lockstep.replica import (
    Arrays,
    PendingCollective,
    Replica,
    current_replica,
)
from faketools._replicas.lockstep.traced_calls import wait_for
from faketools._replicas.lockstep.tracer import LockstepTracer, ReplicaTrace
from faketools._replicas.stacked.program import Program
from faketools._util.prng_keys import is_key
from faketools._util.text import describe

_Result = TypeVar("_Result")

# The one axis of a group, whatever axes and `axis_index_groups` it was formed by.
_GROUP = "faketools_group"


def collective(
    trace: ReplicaTrace,
    name: str,
    params: Params,
    avals: Sequence[ShapedArray],
    values: Arrays,
) -> Arrays:
    """Waits for the rest of the group, and returns this replica's results."""
    if name == "psend":
        return [_send(trace, params, values[0])]
    if name == "precv":
        return [_receive(trace, params)]
    results = wait_for(trace, _pending(trace.replica, name, params, avals, values))
    assert results
    return results


def _options(rule: CollectiveRule, params: Params, grid: Grid) -> Params:
    """Returns `params` for the rule's plain primitive, among one group alone."""
    key = "axes" if "axes" in params else "axis_name"
    axes = params[key] if isinstance(params[key], tuple | list) else (params[key],)
    others = tuple(axis for axis in axes if axis not in grid.sizes)
    options = {**params, key: (*others, _GROUP)}
    if not rule.primitive.startswith(("ppermute", "pbroadcast")):
        options["axis_index_groups"] = None
    return options


@tracing.cached_per_settings
def _group_program(
    rule: CollectiveRule,
    options: tuple[tuple[str, object], ...],
    avals: tuple[ShapedArray, ...],
    size: int,
) -> Program:
    grid, primitive = Grid.of_pmap(_GROUP, size), shard_map.collective(rule.primitive)
    with grid.inside():
        jaxpr, _ = jaxprs.trace(
            lambda *operands: [primitive.bind(*operands, **dict(options))],
            [meshes.retyped(aval, aval.shape, grid.mesh) for aval in avals],
        )
    return Program(jaxpr, grid, (True,) * len(avals), (True,))


def _pending(
    replica: Replica,
    name: str,
    params: Params,
    avals: Sequence[ShapedArray],
    values: Arrays,
) -> PendingCollective:
    rule, grid = collectives.find(name, avals, params), replica.grid
    axes = grid.own(collectives.axis_names(params))
    details = tuple(
        (key, param)
        for key, param in sorted(params.items())
        if key not in ("axes", "axis_name", "axis_size") and param is not None
    )
    local = tuple(axis for axis in params.get("axes", ()) if axis not in axes)
    x64 = jax.config.jax_enable_x64
    source = source_info_util.current()
    origin = shard_map.marked_origin(source) if grid.check_vma else None
    members = _members(grid, name, axes, params.get("axis_index_groups"))[replica.index]

    def compute(calls: Sequence[PendingCollective]) -> Sequence[Arrays] | None:
        operands = [call.operands for call in calls]
        if all(call.is_constant for call in calls) and all(
            np.array_equal(own[0], values[0]) for own in operands
        ):
            return None  # JAX's own shortcut is right.
        # This is the caller's thread, so a `grad` or `vmap` around the map sees it.
        with meshes.no_mesh(), jax.enable_x64(x64):
            if rule.check:
                _check_operands(rule, params, operands, grid, members)
            program = _group_program(
                rule,
                tuple(_options(rule, params, grid).items()),
                tuple(meshes.retyped(aval, aval.shape) for aval in avals),
                len(members),
            )
            (results,) = program(*map(placement.stack, zip(*operands, strict=True)))
            if rule.common:
                return [[results[0]]] * len(members)
            return [[result] for result in placement.unstack(results)]

    def description() -> str:
        options = "".join(f" {key}={_shortened(param)}" for key, param in details)
        purpose = f" for the gradient of value {origin}" if origin else ""
        return f"{rule.public_name} {', '.join(map(describe, avals))}{options}{purpose}"

    kinds = tuple((aval.shape, aval.dtype) for aval in avals)
    signature = rule.primitive, kinds, details, local, origin
    return PendingCollective(
        axes,
        members,
        signature,
        description,
        source,
        values,
        compute=compute,
        sums_gradient=bool(origin),
    )


def _check_operands(
    rule: CollectiveRule,
    params: Params,
    operands: Sequence[Arrays],
    grid: Grid,
    members: Sequence[int],
) -> None:
    """Raises at once what the compiled collective would raise when it is read."""
    assert rule.check
    known = [list(map(tracing.without_derivatives, own)) for own in operands]
    if any(isinstance(x, jax.core.Tracer) for own in known for x in own):
        return
    with tracing.outside_traces(), jax.disable_jit(False):
        columns = map(stack, zip(*known, strict=True))
        plain = [jax.random.key_data(x) if is_key(x) else x for x in columns]
        found = np.asarray(_compiled(rule.check, tuple(params.items()))(*plain))
    if len(failed := np.flatnonzero(found[:, 0])):
        # The earlier problems of the list can be the cause of the later ones.
        member = int(min(failed, key=lambda i: found[i, 0]))
        problem, *quoted = found[member]
        raise CollectiveMismatchError(
            f"{rule.primitive}: {error_text.names_of(grid, [members[member]])} "
            f"{rule.problems[problem - 1].format(*quoted)}."
        )


@functools.lru_cache(maxsize=64)
def _compiled(
    check: collectives.Rule, params: tuple[tuple[str, object], ...]
) -> collectives.Rule:
    return jax.jit(functools.partial(check, **dict(params)))


def _shortened(param: object) -> str:
    text = str(param)
    return text if len(text) <= 60 else f"{text[:57]}..."


@functools.lru_cache(maxsize=256)
def _members(
    grid: Grid, name: str, axes: tuple[Hashable, ...], within: Groups | None
) -> dict[int, tuple[int, ...]]:
    groups = collectives.groups_in(grid, name, axes, within)
    return {member: group for group in groups for member in group}


def _routes(replica: Replica, name: str, params: Params) -> dict[int, int]:
    """Returns the receiver of each sender in the replica's group."""
    axes = replica.grid.own(collectives.axis_names(params))
    group = _members(replica.grid, name, axes, None)[replica.index]
    perm = params["perm"]
    if any(not -len(group) <= i < len(group) for pair in perm for i in pair):
        raise IndexError(
            f"{name}: there are only {len(group)} replicas, but got {perm}."
        )
    routes = {group[sender]: group[receiver] for sender, receiver in perm}
    if len(set(routes.values())) < len(perm):
        raise ValueError(f"{name}: a replica sends or receives twice in {perm}.")
    return routes


def _send(trace: ReplicaTrace, params: Params, value: jax.Array) -> jax.Array:
    """Leaves a value for its receiver, without waiting."""
    replica = trace.replica
    receiver = _routes(replica, "psend", params).get(replica.index)
    if receiver is not None:
        mailbox = replica.caller.mailboxes[point_to_point.route(params), receiver]
        value = trace.outside.call(jnp.asarray, value)
        mailbox.append((value, source_info_util.current()))
    token: jax.Array = trace.outside.call(lax.create_token)
    return token


def _receive(trace: ReplicaTrace, params: Params) -> jax.Array:
    """Takes the oldest value that was sent with the same axes and `perm`."""
    replica, wanted = trace.replica, params["out_shape"]
    axes, perm = params["axis_name"], params["perm"]
    routes = _routes(replica, "precv", params)
    senders = [sender for sender in routes if routes[sender] == replica.index]
    if not senders:
        return trace.outside.call(zeros, wanted)
    mailbox = replica.caller.mailboxes[point_to_point.route(params), replica.index]
    call = PendingCollective(
        axes,
        members=(replica.index, *senders),
        signature=("precv", perm),
        description=lambda: f"precv {describe(wanted)} perm={_shortened(perm)}",
        source=source_info_util.current(),
        can_go_on=lambda: bool(mailbox),
    )
    if not mailbox:
        wait_for(trace, call)
    value, _ = mailbox.popleft()
    point_to_point.check_pair(params, jax.typeof(value), jaxprs.source_line())
    return value


def psum_of_constant(
    constant: jax.Array,
    axes: Sequence[Hashable],
    groups: Groups | None,
    as_jax_would: Callable[..., object],
) -> object:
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
    call = _pending(replica, "psum", params, [aval], [constant])
    call.is_constant = True
    # `psum(1, axis)` asks for the size, which one replica may do without the others.
    asks_for_size = type(cast(object, constant)) is int and bool(constant == 1)
    call.can_go_on = lambda: asks_for_size
    if (results := replica.wait_for(call)) is None:
        return as_jax_would(constant, axes, groups)
    total: object = results[0]
    if not (isinstance(constant, jax.Array) or isinstance(total, jax.core.Tracer)):
        # As in JAX, a Python or NumPy value stays one.
        total = np.asarray(total) if hasattr(constant, "dtype") else results[0].item()
    return as_jax_would(total, [axis for axis in axes if axis not in own], None)


def take_branch(selector: jax.Array, run: Callable[[], _Result]) -> _Result:
    """Runs a `lax.cond` or `lax.switch`, and raises if devices would get it wrong.

    With `grad` around the map, JAX sums a replicated value's gradient where that is
    cast to varying. In a branch that only some replicas take, the sum hangs. After it,
    the sum mixes the gradients of different values. Lockstep needs no such sum, and so
    would hide both faults.
    """
    traces = tracing.with_ancestors(tracing.current_trace())
    trace = next((each for each in traces if isinstance(each, ReplicaTrace)), None)
    if (
        trace is None
        or trace.alone
        or not isinstance(selector, LockstepTracer)
        or tracing.differentiation(trace.parent_trace) is Differentiation.FORWARD
    ):
        return run()
    grid, before = trace.replica.grid, trace.casts.copy()
    result = run()
    differentiated = [
        x
        for x in jax.tree.leaves(result)
        if isinstance(x, LockstepTracer) and tracing.has_derivative(x.val)
    ]
    for axis in grid.sizes:
        if axis not in jax.typeof(selector).mat.varying:
            continue
        replicated = [
            x for x in differentiated if axis not in jax.typeof(x).mat.varying
        ]
        if trace.casts[axis] > before[axis]:
            what = f"in branch {selector}"
        elif replicated:
            what = f"of value {hash(tuple(x.origin for x in replicated)) % 2**32:08x}"
        else:
            continue
        members = _members(grid, "psum", (axis,), None)[trace.replica.index]
        description = functools.partial("psum for the gradient {}".format, what)
        source = source_info_util.current()
        trace.replica.wait_for(
            PendingCollective(
                (axis,), members, what, description, source, sums_gradient=True
            )
        )
    return result
