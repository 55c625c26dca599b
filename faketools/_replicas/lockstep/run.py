"""pmap and shard_map under lockstep: split, run, compare and join."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from faketools._jax import jaxprs, meshes, tracing
from faketools._jax.arrays import as_weak
from faketools._jax.hooks.pmap import PmapCall
from faketools._jax.hooks.shard_map import Returned, ShardMapCall
from faketools._jax.types import Aval
from faketools._replicas.core.grid import Grid
from faketools._replicas.core.value import Value, stack, unstack
from faketools._replicas.lockstep import blocks, error_text, placement, scheduler
from faketools._replicas.lockstep.replica import Arrays, Replica, current_replica
from faketools._replicas.lockstep.trace import LockstepTrace
from faketools._replicas.lockstep.traced_calls import NeedsTracingError
from faketools._replicas.maps.pmap import Outcome, grid_of, trace_and_bind
from faketools._replicas.stacked.program import as_outputs, replica_aval
from faketools._util.prng_keys import is_key

_Extra = TypeVar("_Extra")


class _Result(NamedTuple, Generic[_Extra]):
    values: Arrays
    avals: Sequence[ShapedArray]
    tree: PyTreeDef
    extra: _Extra


def _run(
    grid: Grid,
    labels: Mapping[int, str],
    outside: meshes.Outside,
    auto_axes: placement.AutoAxes,
    avals: Sequence[Aval],
    args: Sequence[Arrays],
    body: Callable[..., tuple[Arrays, PyTreeDef, _Extra]],
) -> list[_Result[_Extra]]:
    """Runs `body` in each replica of `labels`. Each of `args` has a value for each."""
    arg_origins = [hash(("argument", i)) for i in range(len(args))]
    own_args = {index: [arg[i] for arg in args] for i, index in enumerate(labels)}
    by_index: dict[int, _Result[_Extra]] = {}

    def run_replica(replica: Replica) -> None:
        trace = LockstepTrace(outside, replica, auto_axes)
        with trace.entered():
            own = map(trace.tracer, avals, own_args[replica.index], arg_origins)
            leaves, tree, extra = body(*own)
            tracers = [trace.stage_value(leaf) for leaf in leaves]
        values, types = [t.val for t in tracers], list(map(jax.typeof, tracers))
        by_index[replica.index] = _Result(values, types, tree, extra)

    replicas = scheduler.run(grid, labels, run_replica)
    results = [by_index[index] for index in labels]
    _check_outputs_agree(replicas, results)
    return results


def _check_outputs_agree(
    replicas: Sequence[Replica], results: Sequence[_Result[_Extra]]
) -> None:
    first = results[0]
    if any(result.tree != first.tree for result in results):
        trees = [str(result.tree) for result in results]
        raise error_text.different_outputs(
            "the structure of the output", replicas, trees
        )
    for i in range(len(first.avals)):
        kinds = [(result.avals[i].shape, result.avals[i].dtype) for result in results]
        if len(set(kinds)) > 1:
            numbered = first.tree.unflatten(range(len(first.avals)))
            path = jax.tree_util.keystr(jax.tree.leaves_with_path(numbered)[i][0])
            shown = [ShapedArray(*kind).str_short(True) for kind in kinds]
            raise error_text.different_outputs(f"output{path}", replicas, shown)


def _rows(arg: Value, size: int) -> Arrays:
    array = placement.for_replicas(jnp.asarray(arg.array))
    if arg.stacked:
        return unstack(array)
    # Each replica may use a shared key once, under `jax.debug_key_reuse`.
    return [jax.random.clone(array) if is_key(array) else array for _ in range(size)]


def run_pmap(call: PmapCall, args: list[Value]) -> Outcome:
    """Runs the body in each replica, or else traces it and runs it as `fake_pmap`."""
    try:
        return _pmap_in_replicas(call, args)
    except NeedsTracingError:
        with jax.disable_jit(False):
            return trace_and_bind(call, args)


def _pmap_in_replicas(call: PmapCall, args: list[Value]) -> Outcome:
    grid = grid_of(call)
    scheduler.check_size(grid)
    results = _run(
        grid,
        {i: f"replica {i} of {grid.size}" for i in range(grid.size)},
        meshes.Outside(),
        placement.NO_AUTO_AXES,
        [replica_aval(arg, grid) for arg in args],
        [_rows(arg, grid.size) for arg in args],
        call,
    )
    first = results[0]
    outputs = []
    for i, axis in enumerate(first.extra):
        output = Value(stack([result.values[i] for result in results]), True)
        if axis is None:
            (output,) = as_outputs([output], grid, [False])
        if all(result.avals[i].weak_type for result in results):
            output = output._replace(array=as_weak(output.array))
        outputs.append(output)
    return outputs, first.tree, first.extra


def run_shard_map(call: ShardMapCall) -> object:
    """Runs the body in each replica, or else traces it and lets JAX run it."""
    trace = tracing.current_trace()
    if tracing.is_staging():  # As under `eval_shape`, there are no values to show.
        return call.run_in_jax()
    if any(jaxprs.is_ref(jax.typeof(arg)) for arg in call.args):
        raise NotImplementedError(
            "lockstep cannot pass a jax.Ref to shard_map. Pass its value and return "
            "the new one, or use fake_devices alone."
        )
    if isinstance(trace, LockstepTrace):
        return _shard_map_in_replicas(call, trace)
    if any(isinstance(each, LockstepTrace) for each in tracing.with_ancestors(trace)):
        return call.run_in_jax()  # It comes to `LockstepTrace.process_shard_map`.
    try:
        if tracing.is_batching_over_mesh():
            raise NeedsTracingError("a map under a vmap whose axis is sharded")
        return _shard_map_in_replicas(call, None)
    except NeedsTracingError:
        return call.run_compiled()


def _check_are_arrays(avals: Sequence[Aval], specs: Sequence[object]) -> None:
    if not all(isinstance(aval, ShapedArray) for aval in avals) or not all(
        isinstance(spec, PartitionSpec) for spec in specs
    ):
        raise NeedsTracingError("a map that takes or returns other things than arrays")


def _shard_map_in_replicas(
    call: ShardMapCall, enclosing: LockstepTrace | None
) -> object:
    grid = Grid(call.inner_mesh(), call.check_vma)
    scheduler.check_size(grid)
    wholes = list(map(jax.typeof, call.args))
    _check_are_arrays(wholes, call.in_specs)
    if enclosing:
        parent = enclosing.replica
        if parent is not current_replica() or enclosing.alone:
            raise NeedsTracingError("a shard_map in the rule of a custom derivative")
        outside, fixed = enclosing.outside, parent.grid.position(parent.index)
        mesh, auto_axes = None, enclosing.auto_axes
        args = [enclosing.stage_value(arg).val for arg in call.args]
    else:
        outside, fixed, args = meshes.Outside(), {}, list(call.args)
        mesh = call.concrete_mesh()
        auto_axes = placement.AutoAxes.left_by(mesh, grid.sizes)
    new_axes = tuple(axis for axis in grid.sizes if axis not in fixed)

    def layout(spec: PartitionSpec, whole: ShapedArray) -> blocks.BlockLayout:
        return blocks.BlockLayout(grid, new_axes, mesh, spec, whole)

    def body(*own: jax.Array) -> tuple[Arrays, PyTreeDef, Returned]:
        returned = call(*own)
        _check_are_arrays(list(map(jax.typeof, returned.leaves)), returned.specs)
        return returned.leaves, returned.tree, returned

    labels = {
        i: f"replica {i} of {grid.size}, at {error_text.coordinates(grid, i)}"
        for i in range(grid.size)
        if fixed.items() <= grid.position(i).items()
    }
    avals = list(map(call.block_aval, call.in_specs, wholes))
    layouts = map(layout, call.in_specs, wholes)
    own = [outside.call(x.split, arg) for x, arg in zip(layouts, args, strict=True)]
    results = _run(grid, labels, outside, auto_axes, avals, own, body)
    returned, outputs = results[0].extra, []
    for i, spec in enumerate(returned.specs):
        output = layout(spec, call.whole_aval(spec, results[0].avals[i]))
        parts = [result.values[i] for result in results]
        if grid.check_vma:
            outside.call(blocks.check_copies_agree, output, parts, f"output {i}")
        whole = outside.call(output.join, parts)
        outputs.append(enclosing.tracer(output.whole, whole) if enclosing else whole)
    return returned.holding(outputs)
