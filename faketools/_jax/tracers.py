"""Looks inside tracers, and at functions that JAX has transformed."""

import functools
from typing import Any, NamedTuple, cast

import jax
from jax.interpreters import ad

from faketools._jax.names import private
from faketools._jax.tracing import with_ancestors


class Level(NamedTuple):
    """A map over some values: a vmap or a fake pmap. Outer ones sort first."""

    depth: int
    identity: int = 0
    replicas: bool = False


Axes = tuple[int | Level, ...]
"""For each axis of a value, the map it belongs to or its place in one example."""


@functools.cache
def concrete_array_type() -> type:
    return cast(type, private.ArrayImpl)


def peel(value: Any) -> tuple[Any, Axes]:
    """Takes off the tracers of grad, vmap and the fakes, which hold a value.

    What is left is still a tracer if the value is not known yet.
    """
    axes: list[int | Level] = list(range(value.ndim))
    while isinstance(value, jax.core.Tracer):
        tracer: Any = value
        replicas = getattr(type(tracer), "holds_replicas", False)
        if replicas or isinstance(tracer, private.BatchTracer):
            if tracer.batch_dim is not None:
                trace = tracer._trace
                identity = id(getattr(trace, "tag", trace))
                depth = sum(1 for _ in with_ancestors(trace))
                axes.insert(tracer.batch_dim, Level(depth, identity, replicas))
            value = tracer.val
        elif isinstance(tracer, (ad.JVPTracer, private.LinearizeTracer)):
            value = cast(Any, tracer).primal
        else:
            break
    return value, tuple(axes)


def is_transformed(fn: object) -> bool:
    """Whether `fn` is the result of jit, pmap, vmap or grad, however wrapped."""
    while fn is not None:
        code = getattr(fn, "__code__", None)
        module = getattr(fn, "__globals__", {}).get("__name__", "") if code else ""
        if isinstance(fn, jax.stages.Wrapped) or (
            module.startswith("jax._src.") and hasattr(fn, "__wrapped__")
        ):
            return True
        inner = "func" if isinstance(fn, functools.partial) else "__wrapped__"
        fn = getattr(fn, inner, None)
    return False
