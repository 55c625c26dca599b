"""Runs `checkify.check` as a runtime check, and repairs checkify around shard_map.

JAX's rule for shard_map returns one error for each device, and cannot go on from there.
Here the error of the device that failed first stands for all: the others may only have
received its NaN. To tell which was first, and to name it, two entries that are no
failures ride along in checkify's `Error`: `_Clock` and `_Place`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.tree_util import PyTreeDef

from faketools._asserts.compare.traced import runtime_checks
from faketools._errors import MisuseError
from faketools._jax.hooks.lowering import on_rule, platforms_with_rule
from faketools._jax.hooks.patch import Wrapper, around, item_changed, wrapped
from faketools._jax.names import Names, private
from faketools._jax.tracers import Axes
from faketools._jax.types import LoweringRuleContext
from faketools._util.text import device_names, replica_name

Sink = Callable[[object, Exception], None]
"""Takes something that identifies a failed check, and its error."""
_SinkFinder = Callable[[], Sink | None]


# Checkify reports the failure with the lowest code, so never an entry with this one.
_LAST_CODE = np.int32(2**30)
_meshes: list[jax.sharding.AbstractMesh] = []


class _Clock:
    """How many checks a device has passed before its first failure."""


class _Place:
    """A failure's code, its mesh's number in `_meshes`, and its device's position."""


@functools.cache
def _entry(kind: type) -> Hashable:
    numbers = (jax.ShapeDtypeStruct((), np.int32),) * (3 if kind is _Place else 1)
    entry: Hashable = private.ErrorEffect(kind, numbers)
    return entry


def exception_of(error: checkify.Error) -> Exception | None:
    """Returns what `error.throw()` would raise, waiting for the device if need be."""
    on_host = jax.device_get(error)
    cause = on_host.get_exception()
    if cause is None:
        return None
    exception: Exception = checkify.JaxRuntimeError(f"{cause}{_where(error, on_host)}")
    if cause.traceback_info is not None:
        frames = cause.traceback_info.as_python_traceback()
        shown = private.filter_traceback(frames)
        exception.__cause__ = cause.with_traceback(shown)
    return exception


def _where(error: checkify.Error, on_host: checkify.Error) -> str:
    """Names the device on which the first failure happened, if it was in a map."""
    flags = on_host._pred
    place = next((entry for entry in flags if entry == _entry(_Place)), None)
    if place is None or np.ndim(flags[place]) or not flags[place]:
        return ""
    code, number, position = map(int, jax.tree.leaves(on_host._payload[place]))
    if code != min(int(on_host._code[entry]) for entry in flags if flags[entry]):
        return ""
    mesh = _meshes[number]
    coordinates = map(int, np.unravel_index(position, mesh.axis_sizes))
    replica = ", ".join(map(replica_name, coordinates, mesh.axis_names))
    ran_on = getattr(getattr(error._pred[place], "sharding", None), "mesh", None)
    if not isinstance(ran_on, jax.sharding.Mesh) or ran_on.size != mesh.size:
        return f"\nFirst in {replica}"
    device = device_names([ran_on.devices.flat[position]])
    return f"\nFirst on device {device} ({replica})"


@dataclasses.dataclass(eq=False)
class _UserCheck:
    structure: PyTreeDef
    sink: Sink
    after_run: Callable[[], None] | None = None

    def refusal(self, reason: str) -> BaseException:
        return MisuseError(f"chexify: checkify.check cannot run: {reason}")

    def may_fail(self, values: Sequence[jax.Array], axes: Sequence[Axes]) -> jax.Array:
        failed = self.structure.unflatten(values)._pred.values()
        return jnp.array([jnp.any(flag) for flag in failed], bool).any()

    def inspect(self, values: Sequence[object], axes: object, origin: object) -> None:
        if exception := exception_of(self.structure.unflatten(map(np.array, values))):
            self.sink(self, exception)


@contextlib.contextmanager
def adapted(current_sink: _SinkFinder) -> Iterator[None]:
    """Changes checkify for each thread in which `current_sink` returns a sink."""
    check_p = private.check_p
    shard_map_p = private.shard_map_p
    with contextlib.ExitStack() as stack:
        run, lower, rule = _wrappers(current_sink)
        stack.enter_context(wrapped(Names.check_impl, run))
        for platform in platforms_with_rule(check_p):
            stack.enter_context(on_rule(check_p, lower, platform))
        rules = private.checkify_rules
        stack.enter_context(
            item_changed(rules, shard_map_p, functools.partial(around, rule))
        )
        yield


@functools.cache
def _wrappers(current_sink: _SinkFinder) -> tuple[Wrapper, ...]:
    """Cached, since new wrappers would be new rules, which miss in JAX's caches."""
    wrappers = _run, _lower, _shard_map_rule
    return tuple(functools.partial(each, current_sink) for each in wrappers)


def _run(
    current_sink: _SinkFinder,
    original: Callable[..., object],
    *operands: object,
    debug: bool,
    **params: object,
) -> object:
    """Outside `checkify` JAX skips a `debug_check`, which `chexify` must not."""
    return original(*operands, debug=debug and current_sink() is None, **params)


def _lower(
    current_sink: _SinkFinder,
    original: Callable[..., object],
    ctx: LoweringRuleContext,
    *operands: object,
    err_tree: PyTreeDef,
    **params: object,
) -> object:
    if (sink := current_sink()) is None:
        return original(ctx, *operands, err_tree=err_tree, **params)
    check = _UserCheck(err_tree, sink)
    return runtime_checks.lower(ctx, *operands, check=check, axes=())


def _shard_map_rule(
    current_sink: _SinkFinder,
    original: Callable[..., object],
    *args: object,
    **params: object,
) -> object:
    if current_sink() is None:
        return original(*args, **params)
    with (
        wrapped(Names.update_error, _update_and_count),
        wrapped(Names.add_placeholder_effects, _prepare_to_carry),
    ):
        return _check_shard_map(original, *args, **params)


def _update_and_count(original: Callable[..., Any], *args: object) -> object:
    """Adds the result of a check to an error, and advances its clock if it has one."""
    error, clock = original(*args), _entry(_Clock)
    if clock not in error._pred:
        return error
    failed = functools.reduce(jnp.logical_or, error._pred.values())
    (count,) = error._payload[clock]
    count = jnp.where(failed, count, count + np.int32(1))
    return error._update(clock, error._pred[clock], error._code[clock], {}, [count])


def _prepare_to_carry(original: Callable[..., checkify.Error], *args: object) -> object:
    """Types an error as differing by device before a loop or cond, as it is after."""
    error = original(*args)
    if _entry(_Clock) not in error._pred:
        return error
    by_device = jax.lax.axis_index(jax.sharding.get_abstract_mesh().manual_axes) < 0
    return jax.tree.map(lambda x: jnp.where(by_device, x, x), error)


def _check_shard_map(original: Callable[..., Any], *args: Any, **params: Any) -> object:
    at = next(i for i, arg in enumerate(args) if isinstance(arg, checkify.Error))
    error, clock, place = args[at], _entry(_Clock), _entry(_Place)
    start = private.init_error
    start = start._update(clock, np.False_, _LAST_CODE, {}, [np.int32(0)])
    outer = jax.sharding.get_abstract_mesh()
    if not outer.manual_axes:  # JAX's rule mixes up the mesh inside with the one set.
        outer = private.empty_abstract_mesh
    with jax.sharding.use_abstract_mesh(outer):
        inner, outputs = original(*args[:at], start, *args[at + 1 :], **params)
    kinds = [entry for entry in inner._pred if entry not in (clock, place)]
    if not kinds:
        return error, outputs
    failed = functools.reduce(jnp.logical_or, (inner._pred[kind] for kind in kinds))
    times = jnp.where(failed, inner._payload[clock][0], np.iinfo(np.int32).max)
    # A NumPy range would be a constant, which JAX's rule for checkpoint cannot take.
    order = jax.lax.iota(np.int32, len(failed))
    position = jnp.where(times == times.min(), order, len(failed)).min()

    def pick(x: jax.Array) -> jax.Array:
        # Sums, unlike indexing, work however the errors are sharded.
        mask = (order == position).reshape(-1, *[1] * (x.ndim - 1))
        return jnp.where(mask, x, jnp.zeros((), x.dtype)).sum(0).astype(x.dtype)

    update, lowest = private.update_error, jnp.asarray(_LAST_CODE)
    for kind in kinds:
        flag, code, payload = jax.tree.map(
            pick, (inner._pred[kind], inner._code[kind], inner._payload[kind])
        )
        error = update(error, flag, code, inner._metadata, payload, kind)
        lowest = jnp.where(flag, jnp.minimum(lowest, code), lowest).astype(np.int32)
    mesh = params["mesh"].abstract_mesh
    if mesh not in _meshes:
        _meshes.append(mesh)
    where = [lowest, np.int32(_meshes.index(mesh)), position]
    return update(error, failed.any(), _LAST_CODE, {}, where, place), outputs
