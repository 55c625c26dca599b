"""Lets `checkify.check` run as a probe, and repairs checkify around shard_map."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from faketools._jax.patches import runtime_checks
from faketools._jax.patches.patch import patched_item
from faketools._jax.private import private
from faketools._jax.tracers import Axes

Sink = Callable[[object, Exception], None]
"""Takes something that identifies a failed check, and its error."""


def exception_of(error: checkify.Error) -> Exception | None:
    """Returns what `error.throw()` would raise, waiting for the device if need be."""
    cause = jax.device_get(error).get_exception()
    if cause is None:
        return None
    exception: Exception = checkify.JaxRuntimeError(str(cause))
    if cause.traceback_info is not None:
        frames = cause.traceback_info.as_python_traceback()
        shown = private("traceback_util", "filter_traceback")(frames)
        exception.__cause__ = cause.with_traceback(shown)
    return exception


@dataclasses.dataclass(eq=False)
class _UserCheck:
    structure: Any
    sink: Sink
    after_run: Callable[[], None] | None = None

    def suspects(self, values: Sequence[Any], axes: Sequence[Axes]) -> Any:
        failed = self.structure.unflatten(values)._pred.values()
        return jnp.array([jnp.any(flag) for flag in failed], bool).any()

    def inspect(self, values: Sequence[Any], axes: Any, origin: Any) -> None:
        if exception := exception_of(self.structure.unflatten(map(np.array, values))):
            self.sink(self, exception)


@contextlib.contextmanager
def adapted(current_sink: Callable[[], Sink | None]) -> Iterator[None]:
    """Changes checkify for each thread in which `current_sink` returns a sink."""
    check_p = private("checkify", "check_p")
    shard_map_p = private("shard_map", "shard_map_p")

    def lower(original: Any, ctx: Any, *operands: Any, **params: Any) -> Any:
        if (sink := current_sink()) is None:
            return original(ctx, *operands, **params)
        probe = _UserCheck(params["err_tree"], sink)
        return runtime_checks.lower(ctx, *operands, probe=probe, axes=())

    def check_shard_map(original: Any, *args: Any, **params: Any) -> Any:
        if current_sink() is None:
            return original(*args, **params)
        return _check_shard_map(original, *args, **params)

    with contextlib.ExitStack() as stack:
        platforms = private("interpreters.mlir", "_platform_specific_lowerings")
        for table in list(platforms.values()):
            if entry := table.get(check_p):
                rule = functools.partial(lower, entry.rule)
                entry = dataclasses.replace(entry, rule=rule)
                stack.enter_context(patched_item(table, check_p, entry))
        rules = private("checkify", "error_checks")
        rule = functools.partial(check_shard_map, rules[shard_map_p])
        stack.enter_context(patched_item(rules, shard_map_p, rule))
        yield


def _check_shard_map(original: Any, *args: Any, **params: Any) -> Any:
    """Keeps the error a scalar: JAX's rule returns one per device, and cannot go on."""
    at = next(i for i, arg in enumerate(args) if isinstance(arg, checkify.Error))
    error, none = args[at], private("checkify", "init_error")
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:  # JAX's rule mixes up the mesh inside with the one set.
        mesh = private("mesh", "empty_abstract_mesh")
    with jax.sharding.use_abstract_mesh(mesh):
        inner, outputs = original(*args[:at], none, *args[at + 1 :], **params)
    for effect, failed in inner._pred.items():
        # Sums, unlike indexing, work however the errors are sharded.
        order = np.arange(len(failed), dtype=np.int32)
        first = order == jnp.where(failed, order, len(failed)).min()

        def pick(x: Any, first: Any = first) -> Any:
            mask = first.reshape(-1, *[1] * (x.ndim - 1))
            return jnp.where(mask, x, jnp.zeros((), x.dtype)).sum(0).astype(x.dtype)

        code, payload = jax.tree.map(
            pick, (inner._code[effect], inner._payload[effect])
        )
        error = private("checkify", "update_error")(
            error, failed.any(), code, inner._metadata, payload, effect
        )
    return error, outputs
