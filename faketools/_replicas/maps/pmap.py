"""What pmap means apart from its body: sizes, axes, placement and donation."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import PyTreeDef

from faketools._errors import InvalidAxisNameError
from faketools._jax import meshes, tracing
from faketools._jax.arrays import (
    committed_positions,
    is_split_in_order,
    uncommitted_copy,
)
from faketools._jax.compiled.fake_programs import mark_as_pmap, mark_replicas
from faketools._jax.hooks.jit_off import note_uncompiled_call
from faketools._jax.hooks.pmap import PmapCall, with_call_wrapped
from faketools._replicas.core.errors import NEEDS_A_VALUE
from faketools._replicas.core.grid import Grid
from faketools._replicas.core.value import Value
from faketools._replicas.maps.replica_shards import adapt_orbax
from faketools._replicas.stacked.program import refuse_ref, trace_replica

# What the body returned: flat values, their tree, and the `out_axes` of each.
Outcome = tuple[list[Value], PyTreeDef, list[int | None]]
# Runs the Python body of a call on values that are known.
Engine = Callable[[PmapCall, list[Value]], Outcome]

_USE_LOCKSTEP = (
    "\nThe value differs between replicas or is not known yet. To branch on it or "
    "convert it, run under `with faketools.lockstep():`, where each replica has its "
    "own concrete values."
)


class FakePmapped:
    """Stands where JAX keeps the jitted function of a pmap call."""

    def __init__(self, call: PmapCall, engine: Engine | None) -> None:
        self._call, self._engine = call, engine
        _check_axis_name(call)
        adapt_orbax()  # Under `--fake-pmap`, it is imported after the fake has started.
        self._devices = _checked_devices(call)
        request = call.request
        self._needs_context = bool(
            request.devices
            or request.backend
            or not jax.sharding.get_abstract_mesh().empty
        )
        self._out_axes: dict[PyTreeDef, list[int | None]] = {}
        self._donated = [i for i, donated in enumerate(call.donated) if donated]

        def traced(*flat_args: jax.Array) -> object:  # JAX's errors show this name.
            if request.at_top_level:
                return self._run(trace_and_bind, flat_args)
            # `grad` must not keep a donated buffer for the backward pass.
            pairs = zip(flat_args, call.donated, strict=True)
            args = [jnp.copy(arg) if gone else arg for arg, gone in pairs]
            return self._run(trace_and_bind, args)

        traced.__name__ = getattr(call.user_function, "__name__", "pmapped")
        mark_as_pmap(traced, call.pmapped)
        self._jitted = jax.jit(traced, donate_argnums=self._donated)

    def trace(self, *args: jax.Array) -> object:
        with jax.disable_jit(False):
            traced = self._jitted.trace(*map(_without_placement, args))
        # The fast path would gather a split argument, but neither check nor donate it.
        several = len(self._devices) > 1
        return with_call_wrapped(
            traced, len(args), self._on_one_device, every_time=several
        )

    def __call__(self, *args: jax.Array) -> object:
        if not self._needs_context:
            return self._on_one_device(None, args)
        with jax.default_device(self._devices[0]), meshes.no_mesh():
            return self._on_one_device(None, args)

    def _on_one_device(
        self, compiled: Callable[..., object] | None, given: Sequence[jax.Array]
    ) -> object:
        args = list(given)
        for i in committed_positions(given):
            self._check_sharding(i, given[i])
            args[i] = uncommitted_copy(given[i])
        if compiled:
            result = compiled(*args)
        elif self._engine is None or tracing.is_staging():
            result = self._jitted(*args)
        else:
            note_uncompiled_call()
            result = self._donate(args, self._run(self._engine, args))
        for i in self._donated:
            if args[i] is not given[i] and args[i].is_deleted():
                given[i].delete()
        leaves, tree = jax.tree_util.default_registry.flatten(result)
        if not compiled and (known := self._out_axes):
            # Hashing a tree is slow, and most functions return only one.
            axes = next(iter(known.values())) if len(known) == 1 else known.get(tree)
            if axes and len(axes) == len(leaves):
                mark_replicas(leaves, axes)
        return result

    def _run(self, engine: Engine, args: Sequence[jax.Array]) -> object:
        call = self._call
        fake_axis = call.request.mode.fake_parallel_axis
        values = [
            self._mapped(i, arg, None if fake_axis else axis)
            for i, (arg, axis) in enumerate(zip(args, call.in_axes, strict=True))
        ]
        try:
            results, tree, axes = engine(call, values)
        except NEEDS_A_VALUE as error:
            if not call.request.mode.gives_concrete_values:
                error.args = (f"{error.args[0]}{_USE_LOCKSTEP}", *error.args[1:])
            raise
        self._out_axes[tree] = [
            axis if axis is None or axis >= 0 else None for axis in axes
        ]
        return jax.tree.unflatten(
            tree,
            [
                _placed(result, axis, call.request.size)
                for result, axis in zip(results, axes, strict=True)
            ],
        )

    def _name(self, index: int) -> str:
        tree = self._call.pmapped.in_tree
        leaves = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
        kind, *path = leaves[index][0]
        return ("kwargs" if kind.idx else "args") + jax.tree_util.keystr(tuple(path))

    def _mapped(self, index: int, arg: jax.Array, axis: int | None) -> Value:
        size, aval = self._call.request.size, jax.typeof(arg)
        if axis is None:
            return Value(arg)
        # JAX splits axis 0 for a negative axis, and then fails unless they agree.
        negative = axis < 0 and size > 1 and axis != -aval.ndim
        if negative or not -aval.ndim <= axis < aval.ndim or aval.shape[axis] != size:
            raise ValueError(
                f"pmap cannot map {self._name(index)}, {aval.str_short()}, over {size} "
                f"replicas with in_axes={axis}. Each mapped axis must have one entry "
                "per replica, and in_axes cannot be negative."
            )
        return Value(jnp.moveaxis(arg, axis, 0) if axis else arg, True)

    def _check_sharding(self, index: int, array: jax.Array) -> None:
        """Real pmap moves a committed argument only if it is whole and unmapped."""
        request, axis = self._call.request, self._call.in_axes[index]
        if not request.at_top_level or request.mode.fake_parallel_axis:
            return
        if axis is None:
            if array.sharding.is_fully_replicated:
                return
            raise ValueError(
                f"pmap: {self._name(index)} has in_axes=None, but is split as "
                f"{array.sharding}. Real pmap refuses to gather it: pass an array that "
                "is uncommitted, on one device or replicated."
            )
        if len(self._devices) < request.size:
            sharding = array.sharding
            fits = isinstance(sharding, jax.NamedSharding) and bool(
                sharding.mesh.axis_names
            )
        else:
            # Which devices hold the slices does not matter: real pmap moves them.
            fits = axis >= array.ndim or is_split_in_order(array, axis, request.size)
        if not fits:
            raise ValueError(
                f"pmap: {self._name(index)} is committed to {array.sharding}, which "
                f"does not split axis {axis} over {request.size} devices. Real pmap "
                "refuses to move it: pass an array that is uncommitted or so split."
            )

    def _donate(self, args: Sequence[jax.Array], result: object) -> object:
        """Lets XLA decide which donated buffers are used up, as for compiled code."""
        if not (self._donated and self._call.request.at_top_level):
            return result
        with jax.disable_jit(False):
            fresh = jax.tree.map(jnp.copy, result)
            return _reuse_buffers([args[i] for i in self._donated], fresh)


_reuse_buffers = jax.jit(lambda _, result: result, donate_argnums=0, keep_unused=True)


def _check_axis_name(call: PmapCall) -> None:
    name = call.axis_name
    if call.request.size > 1 and not (isinstance(name, str) and name):
        raise InvalidAxisNameError(
            f"pmap: axis_name must be a non-empty string, got {name!r}. JAX cannot "
            "compile another kind of name for several devices."
        )


def _checked_devices(call: PmapCall) -> Sequence[jax.Device]:
    request = call.request
    if jax.process_count(request.backend) > 1:
        raise NotImplementedError("A fake pmap cannot span hosts. Use real pmap here.")
    if request.stated_size not in (None, request.size):
        raise ValueError(
            f"pmap was given axis_size={request.stated_size}, but the mapped axis has "
            f"size {request.size}."
        )
    if request.size == 0:
        raise ValueError(
            "pmap needs at least one replica, but the mapped axis is empty."
        )
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes:
        raise ValueError(
            "pmap cannot be called inside pmap or shard_map: JAX does not support it. "
            "Use shard_map over a mesh with two axes, or vmap for the inner map."
        )
    own_mesh = mesh.shape == {call.axis_name: request.size} and not mesh.explicit_axes
    if not (mesh.empty or own_mesh):
        raise ValueError(f"pmap makes its own mesh, and cannot run under {mesh}.")
    if request.devices is None:
        return list(jax.local_devices(backend=request.backend))
    if len(set(request.devices[: request.size])) < request.size:
        raise ValueError(
            f"pmap needs {request.size} distinct devices, but got devices="
            f"{list(request.devices)}. Leave `devices` out, or make enough of them "
            f"with faketools.fake_devices({request.size})."
        )
    return request.devices


def _without_placement(arg: object) -> object:
    if isinstance(arg, jax.Array | jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(
            arg.shape, arg.dtype, weak_type=jax.typeof(arg).weak_type
        )
    return arg


def grid_of(call: PmapCall) -> Grid:
    return Grid.of_pmap(call.axis_name, call.request.size)


def trace_and_bind(call: PmapCall, values: list[Value]) -> Outcome:
    """The engine that traces the body once, and runs it as one program."""
    structures: list[tuple[PyTreeDef, list[int | None]]] = []

    def body(*args: jax.Array) -> list[jax.Array]:
        leaves, tree, axes = call(*args)
        structures.append((tree, axes))
        return leaves

    program, captured = trace_replica(
        body, values, grid_of(call), like=call.user_function
    )
    for value in captured:
        refuse_ref(jax.typeof(value))
    ((tree, axes),) = structures
    stacked = tuple(axis is not None for axis in axes)
    results = dataclasses.replace(program, out_stacked=stacked)(
        *captured, *(value.array for value in values)
    )
    return list(map(Value, results, stacked)), tree, axes


def _placed(result: Value, axis: int | None, size: int) -> jax.Array:
    if axis is None:
        return result.of_first()
    stacked = result.per_replica(size)
    if axis >= 0:
        return jnp.moveaxis(stacked, 0, axis) if axis else stacked
    # JAX inserts a negative axis with size 1, but joins the replicas along axis 0.
    return lax.collapse(jax.vmap(lambda x: lax.expand_dims(x, [axis]))(stacked), 0, 2)
