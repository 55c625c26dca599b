"""pmap and shard_map on the lock-step engine: split, run, compare and join."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from faketools._jax import jaxprs, meshes, tracing
from faketools._jax.extend import core
from faketools._jax.patches import shard_map
from faketools._jax.patches.pmap import PmapCall
from faketools._jax.patches.shard_map import ShardMapCall
from faketools._replicas.core.grid import Grid
from faketools._replicas.core.value import Value, stack
from faketools._replicas.lockstep import blocks, error_text, scheduler
from faketools._replicas.lockstep.trace import LockstepTrace
from faketools._replicas.maps.pmap import Outcome, grid_of
from faketools._replicas.stacked.program import as_outputs, replica_aval


class _Result(NamedTuple):
    values: list[Any]
    avals: list[Any]
    tree: Any
    extra: Any


def _run(
    grid: Grid,
    labels: Mapping[int, str],
    outside: meshes.Outside,
    avals: Sequence[Any],
    args: Sequence[Mapping[int, Any] | Sequence[Any]],
    body: Callable[..., tuple[list[Any], Any, Any]],
) -> list[_Result]:
    """Runs `body` on `args[i][replica]`. It returns leaves, their tree and an extra."""
    arg_origins = [hash(("argument", i)) for i in range(len(args))]

    def run_replica(replica: scheduler.Replica) -> _Result:
        trace = LockstepTrace(outside, replica)
        try:
            with grid.inside(), core.set_current_trace(trace):
                own = [arg[replica.index] for arg in args]
                leaves, tree, extra = body(*map(trace.tracer, avals, own, arg_origins))
                tracers = [trace.stage_value(leaf) for leaf in leaves]
        except Exception:
            trace.release_values()
            raise
        finally:
            if not trace.has_failed:
                trace.invalidate()
        return _Result([t.val for t in tracers], [t.aval for t in tracers], tree, extra)

    replicas = scheduler.run(grid, labels, run_replica)
    _check_outputs_agree(replicas)
    return [replica.result for replica in replicas]


def _check_outputs_agree(replicas: Sequence[scheduler.Replica]) -> None:
    results: list[_Result] = [replica.result for replica in replicas]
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
            shown = [jax.core.ShapedArray(*kind).str_short(True) for kind in kinds]
            raise error_text.different_outputs(f"output{path}", replicas, shown)


def run_pmap(call: PmapCall, args: list[Value]) -> Outcome:
    grid = grid_of(call)
    scheduler.check_size(grid)
    results = _run(
        grid,
        {i: f"replica {i} of {grid.size}" for i in range(grid.size)},
        meshes.Outside(),
        [replica_aval(arg, grid) for arg in args],
        [blocks.of_pmap_argument(arg, grid.size) for arg in args],
        call,
    )
    first = results[0]
    outputs = []
    for i, axis in enumerate(first.extra):
        rows = [result.values[i] for result in results]
        output = Value(stack(rows), True)
        if axis is None:
            (output,) = as_outputs([output], grid, [False])
        if all(result.avals[i].weak_type for result in results):
            output = output._replace(array=shard_map.as_weak(output.array))
        outputs.append(output)
    return outputs, first.tree, first.extra


def takes_shard_map() -> bool:
    """Where values are unknown, as under `eval_shape`, the real shard_map is used."""
    return not (tracing.is_staging() or tracing.is_batching_over_mesh())


def run_shard_map(call: ShardMapCall) -> Any:
    grid = Grid(call.inner_mesh(), call.check_vma)
    scheduler.check_size(grid)
    if any(jaxprs.is_ref(jax.typeof(arg)) for arg in call.args):
        raise NotImplementedError(
            "lockstep cannot pass a jax.Ref to shard_map. Pass its value and return "
            "the new one, or use fake_devices alone."
        )
    trace, parent = tracing.current_trace(), scheduler.current_replica()
    if parent is None:
        outside, fixed = meshes.Outside(), {}
    elif isinstance(trace, LockstepTrace):
        outside, fixed = trace.outside, parent.grid.position(parent.index)
    else:
        raise NotImplementedError(
            "lockstep cannot run a grad or vmap that lies between two nested "
            "shard_maps. Move it inside or outside both, or use fake_devices alone."
        )
    cutter = blocks.Cutter(grid, fixed, None if parent else call.concrete_mesh())
    pairs = list(zip(call.in_specs, call.args, strict=True))
    avals = [call.block_aval(spec, jax.typeof(arg)) for spec, arg in pairs]
    if parent:
        pairs = [(spec, trace.value_of(arg)) for spec, arg in pairs]
    args = [outside.call(cutter.split, arg, spec) for spec, arg in pairs]

    def body(*own: Any) -> tuple[list[Any], Any, shard_map.Returned]:
        returned = call(*own)
        return returned.leaves, returned.tree, returned

    labels = {
        i: f"replica {i} of {grid.size}, at {error_text.coordinates(grid, i)}"
        for i in cutter.replicas
    }
    results = _run(grid, labels, outside, avals, args, body)
    returned: shard_map.Returned = results[0].extra
    outputs = []
    for i, spec in enumerate(returned.specs):
        aval = call.whole_aval(spec, results[0].avals[i])
        own = {r: result.values[i] for r, result in zip(labels, results, strict=True)}
        whole = outside.call(cutter.join, own, spec, aval, f"output {i}")
        outputs.append(trace.tracer(aval, whole) if parent else whole)
    return returned.holding(outputs)
