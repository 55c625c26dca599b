"""What JAX is tracing at the moment, and caches that depend on it."""

import contextlib
import enum
import functools
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import TypeVar, cast

import jax
import numpy as np
from jax.interpreters import ad

from faketools._errors import UnsupportedJaxError
from faketools._jax.extend import core
from faketools._jax.names import private
from faketools._jax.types import Aval, Primitive, Trace
from faketools._util.frames import PACKAGE_FOLDER, package_of

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep

_Function = TypeVar("_Function", bound=Callable[..., object])
_Value = TypeVar("_Value")

# These make a Python int of an integer whose value is known, and so forget its dtype
# and the axes that it varies over. Given an unknown one, they do as in a real map.
_SHORTCUTS = {
    ("jax._src.lax.control_flow.loops", "fori_loop"),
    ("jax._src.numpy.lax_numpy", "roll"),
    ("jax._src.numpy.ufuncs", "power"),
}
# The modules that pass such a request on.
_INTERMEDIATE = {"jax._src.api_util", "jax._src.core", "jax._src.interpreters.ad"}


def current_trace() -> Trace:
    return cast(Trace, core.find_top_trace(()))


def with_ancestors(trace: Trace | None) -> Iterator[Trace]:
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def outside_traces() -> AbstractContextManager[object]:
    """Operations on known values are run, even while a function is being traced."""
    return cast(AbstractContextManager[object], jax.core.eval_context())


def mapped_axes() -> list[Hashable]:
    """Returns the names of the enclosing pmap, shard_map and named vmap axes."""
    return list(private.get_axis_env().axis_sizes)


def is_staging() -> bool:
    """Whether a jaxpr is being built, as under `jit`, so that values are unknown."""
    staging = private.DynamicJaxprTrace
    return any(isinstance(trace, staging) for trace in with_ancestors(current_trace()))


def is_batching_over_mesh() -> bool:
    """Whether a `vmap` is active whose axis is sharded, so that it needs the mesh."""
    batching = private.BatchTrace
    return any(
        isinstance(trace, batching)
        and (trace.axis_data.spmd_name or trace.axis_data._ema)
        for trace in with_ancestors(current_trace())
    )


def is_differentiating(trace: Trace) -> bool:
    """Whether anything but `vmap` may be transforming what `trace` is given."""
    harmless = private.EvalTrace, private.BatchTrace
    return not all(isinstance(each, harmless) for each in with_ancestors(trace))


class Differentiation(enum.Enum):
    FORWARD = enum.auto()
    REVERSE = enum.auto()


def differentiation(trace: Trace) -> Differentiation | None:
    """Returns the innermost one, or None if its result may yet be used either way."""
    traces = list(with_ancestors(trace))
    partial_evaluation = private.JaxprTrace, private.DynamicJaxprTrace
    if any(isinstance(each, partial_evaluation) for each in traces):
        return None
    for each in traces:
        if isinstance(each, ad.JVPTrace):
            return Differentiation.FORWARD
        if isinstance(each, private.LinearizeTrace):
            return Differentiation.REVERSE if each.is_vjp else None
    return None


def is_high_level(
    primitive: Primitive, avals: Sequence[Aval], params: Mapping[str, object]
) -> bool:
    """Whether a primitive has no rule of its own to run it, as those of hijax.

    Newer releases also say so of ordinary ones that take or give an unreduced array.
    """
    if not primitive.is_high(*avals, **params):
        return False
    plain = [
        jax.core.ShapedArray(aval.shape, aval.dtype)
        if isinstance(aval, jax.core.ShapedArray)
        else aval
        for aval in avals
    ]
    if "axes" in params or "axis_name" in params or primitive.name == "device_put":
        return False
    unsharded = {
        name: None if isinstance(param, jax.NamedSharding) else param
        for name, param in params.items()
    }
    return bool(primitive.is_high(*plain, **unsharded))


def is_host_value(value: object) -> bool:
    """Whether it is a Python or NumPy value that JAX could hold as an array."""
    if isinstance(value, np.ndarray | np.generic):
        return bool(value.dtype != jax.dtypes.float0)
    return isinstance(value, int | float | complex)


def literal_without_mesh(value: _Value) -> _Value:
    """A Python or NumPy operand has in its type the mesh under which it was first used.

    If JAX ran a primitive on it, that type would stay in a cache for other callers.
    """
    aval = getattr(value, "aval", None)
    if not isinstance(aval, jax.core.ShapedArray) or aval.sharding.mesh.empty:
        return value
    array = np.asarray(value, aval.dtype)
    return cast(_Value, private.TypedNdArray(array, _without_mesh(aval)))


@functools.lru_cache(maxsize=1024)
def _without_mesh(aval: jax.core.ShapedArray) -> jax.core.ShapedArray:
    with jax.sharding.use_abstract_mesh(private.empty_abstract_mesh):
        return jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type)


def is_batched(value: object) -> bool:
    value = without_derivatives(value)
    return isinstance(value, private.BatchTracer) and value.batch_dim is not None


def value_is_asked_for_a_shortcut() -> bool:
    """For `to_concrete_value`: whether its caller does better without the value."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") in _INTERMEDIATE:
        frame = frame.f_back
    return frame is not None and (
        (frame.f_globals.get("__name__"), frame.f_code.co_name) in _SHORTCUTS
    )


def cached_per_settings(function: _Function) -> _Function:
    """A bounded cache that, like `jit`'s, is also keyed on JAX's settings."""
    try:
        cached = private.cache_per_settings(max_size=1024)(function)
    except UnsupportedJaxError:  # This runs on import, and only a call should raise.
        cached = lambda *_, **__: private.cache_per_settings
    return cast(_Function, cached)


@functools.cache
def hide_our_frames() -> None:
    """Makes JAX treat faketools as part of itself, in tracebacks and source lines."""
    with contextlib.suppress(UnsupportedJaxError):  # Only messages would suffer.
        private.exclude_from_tracebacks(PACKAGE_FOLDER)
        private.exclude_from_sources(PACKAGE_FOLDER)


def is_user_file(path: str) -> bool:
    return bool(private.is_user_filename(path))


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


def has_derivative(value: object) -> bool:
    return without_derivatives(value) is not value


def without_derivatives(value: _Value) -> _Value:
    """Returns the primal value under any number of `grad`s and `jvp`s."""
    # The class is asked, because a tracer is slow to say that it lacks an attribute.
    while isinstance(value, jax.core.Tracer) and hasattr(type(value), "primal"):
        value = value.primal
    return value
