"""Makes `jax.checkpoint` call its function, so that the values in it are known.

A checkpoint only trades memory for time, so results and derivatives stay the same.
Functions that were decorated earlier follow, since they look these names up per call.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from faketools._jax import tracing
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names

Function = Callable[..., object]


@dataclasses.dataclass(frozen=True)
class _Untraced:
    """Stands where JAX expects the jaxpr of the function."""

    function: Function
    in_tree: jax.tree_util.PyTreeDef


def _as_arrays(tree: object) -> object:
    """Tracing would turn Python and NumPy values into arrays, and so does this."""
    return jax.tree.map(
        lambda x: jnp.asarray(x) if tracing.is_host_value(x) else x, tree
    )


def _trace(
    original: Function,
    function: Function,
    in_tree: jax.tree_util.PyTreeDef,
    *rest: object,
) -> object:
    if tracing.is_staging():
        return original(function, in_tree, *rest)
    # The whole result of the call is handed back as one leaf.
    return _Untraced(function, in_tree), [], jax.tree.structure(0)


def _bind(original: Function, *leaves: object, **params: object) -> object:
    if not isinstance(call := params["jaxpr"], _Untraced):
        return original(*leaves, **params)
    args, kwargs = call.in_tree.unflatten(map(_as_arrays, leaves))
    return [_as_arrays(call.function(*args, **kwargs))]


@contextlib.contextmanager
def checkpoints_inlined() -> Iterator[None]:
    """Takes checkpoints away, unless a jaxpr is being built."""
    active = True

    # The implementation under `jax_remat3`. What it returns may outlive the patch.
    def remat3(
        original: Callable[..., Function], function: Function, **options: object
    ) -> Function:
        traced = original(function, **options)

        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> object:
            if tracing.is_staging() or not active:
                return traced(*args, **kwargs)
            if not (options.get("static_argnums") or options.get("static_argnames")):
                return _as_arrays(function(*map(_as_arrays, args), **kwargs))
            return _as_arrays(function(*args, **kwargs))

        return call

    try:
        with (
            wrapped(Names.checkpoint_trace, _trace),
            wrapped(Names.checkpoint_bind, _bind),
            wrapped(Names.remat3, remat3),
        ):
            yield
    finally:
        active = False
