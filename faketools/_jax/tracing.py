"""What JAX is tracing at the moment, and caches that depend on it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, TypeVar, cast

import jax

from faketools._jax.extend import core
from faketools._jax.private import private
from faketools._util.frames import package_of

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These make a Python int of an integer whose value is known, and so forget its dtype
# and the axes that it varies over. Given an unknown one, they do as in a real map.
_SHORTCUTS = {
    ("jax._src.lax.control_flow.loops", "fori_loop"),
    ("jax._src.numpy.lax_numpy", "roll"),
    ("jax._src.numpy.ufuncs", "power"),
}
_GO_BETWEENS = {"jax._src.api_util", "jax._src.core", "jax._src.interpreters.ad"}


def current_trace() -> Any:
    return core.find_top_trace(())


def with_ancestors(trace: Any) -> Iterator[Any]:
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def outside_traces() -> AbstractContextManager[object]:
    """Operations on known values are run, even while a function is being traced."""
    return cast(AbstractContextManager[object], jax.core.eval_context())


def mapped_axes() -> list[Any]:
    """Returns the names of the enclosing pmap, shard_map and named vmap axes."""
    return list(private("core", "get_axis_env")().axis_sizes)


def is_staging() -> bool:
    """Whether a jaxpr is being built, as under `jit`, so that values are unknown."""
    staging = private("interpreters.partial_eval", "DynamicJaxprTrace")
    return any(isinstance(trace, staging) for trace in with_ancestors(current_trace()))


def is_batching_over_mesh() -> bool:
    """Whether a `vmap` is active whose axis is sharded, so that it needs the mesh."""
    batching = private("interpreters.batching", "BatchTrace")
    return any(
        isinstance(trace, batching)
        and (trace.axis_data.spmd_name or trace.axis_data._ema)
        for trace in with_ancestors(current_trace())
    )


def is_differentiating(trace: Any) -> bool:
    """Whether anything but `vmap` may be transforming what `trace` is given."""
    harmless = (
        private("core", "EvalTrace"),
        private("interpreters.batching", "BatchTrace"),
    )
    return not all(isinstance(each, harmless) for each in with_ancestors(trace))


def is_batched(value: Any) -> bool:
    tracer = private("interpreters.batching", "BatchTracer")
    value = without_derivatives(value)
    return isinstance(value, tracer) and value.batch_dim is not None


def value_is_asked_for_a_shortcut() -> bool:
    """For `to_concrete_value`: whether its caller does better without the value."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return frame is not None and (
        (frame.f_globals.get("__name__"), frame.f_code.co_name) in _SHORTCUTS
    )


def cached_per_settings(function: _Function) -> _Function:
    """A bounded cache that, like `jit`'s, is also keyed on JAX's settings."""
    cached = private("util", "cache")(max_size=1024)(function)
    return cast(_Function, cached)


def hide_frames_under(package_file: str) -> None:
    """Makes JAX treat a package as its own, in tracebacks and source lines."""
    folder = os.path.dirname(package_file)
    private("traceback_util", "register_exclusion")(folder)
    private("source_info_util", "register_exclusion")(folder)


def is_user_file(path: str) -> bool:
    return bool(private("source_info_util", "is_user_filename")(path))


def end_traceback_in_user_code(error: BaseException) -> None:
    """Drops JAX's frames and ours from the end, so that a debugger lands usefully."""
    if jax.config.jax_traceback_filtering == "off":
        return
    last, entry = None, error.__traceback__
    while entry:
        if package_of(entry.tb_frame) not in ("jax", "jaxlib", "faketools"):
            last = entry
        entry = entry.tb_next
    if last:
        last.tb_next = None


def without_derivatives(value: Any) -> Any:
    """Returns the primal value under any number of `grad`s and `jvp`s."""
    # The class is asked, because a tracer is slow to say that it lacks an attribute.
    while isinstance(value, jax.core.Tracer) and hasattr(type(value), "primal"):
        value = value.primal
    return value
