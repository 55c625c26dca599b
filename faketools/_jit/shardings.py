"""Keeps the shardings and types that JAX loses, or raises on, when jit is off."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from faketools._jax.hooks.patch import wrapped
from faketools._jax.hooks.transfers import on_device_put
from faketools._jax.names import Names, private

_Tree = TypeVar("_Tree")


@contextlib.contextmanager
def shardings_kept() -> Iterator[None]:
    """Gives values the shardings and the types that they have under jit."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(wrapped(Names.full, _full))
        stack.enter_context(wrapped(Names.make_jitted, _jit))
        stack.enter_context(on_device_put(_with_jit))
        stack.enter_context(wrapped(Names.sharding_constraint_impl, _constrain))
        if Names.relayout_bind.exists:
            stack.enter_context(wrapped(Names.relayout_bind, _relayout))
        yield


def _full(
    original: Callable[..., jax.Array],
    *args: object,
    sharding: object = None,
    **kwargs: object,
) -> jax.Array:
    """JAX drops a concrete sharding unless the fill value is already on a device."""
    result = original(*args, sharding=sharding, **kwargs)
    if not (jax.config.jax_disable_jit and isinstance(sharding, jax.NamedSharding)):
        return result
    mesh = sharding.mesh
    if mesh.manual_axes or not mesh.explicit_axes:
        return result
    wanted = jax.typeof(jax.ShapeDtypeStruct(result.shape, "f", sharding=sharding))
    if jax.typeof(result).sharding.spec == wanted.sharding.spec:
        return result
    placed: jax.Array = jax.device_put(result, sharding)
    return placed


def _relayout(original: Callable[..., object], x: object, **params: object) -> object:
    """Only a compiled program keeps a layout in a type. The values are the same."""
    return x if jax.config.jax_disable_jit else original(x, **params)


def _with_jit(
    original: Callable[..., object], *args: object, **kwargs: object
) -> object:
    """`device_put` reorders devices and makes unreduced arrays by way of jit."""
    with jax.disable_jit(False):
        return original(*args, **kwargs)


def _constrain(original: Callable[..., object], x: object, **params: object) -> object:
    """JAX applies a sharding constraint by way of jit, and so would ignore it."""
    if not jax.config.jax_disable_jit or params["layout"] is not None:
        return original(x, **params)
    return private.apply_primitive(jax.lax.sharding_constraint_p, x, **params)


def _jit(
    original: Callable[..., object], function: Callable[..., object], info: Any
) -> object:
    """Makes a function that is jitted from now on get what jit would give it.

    With jit off, its shardings would be ignored. A NumPy argument would stay one, and
    be computed with by NumPy: in 64 bits, in place, and out of every fake's reach.
    """
    leaves = *info.in_shardings_leaves, *info.out_shardings_leaves
    has_shardings = any(map(_is_sharding, leaves))
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    if package in ("jax", "faketools"):
        return original(function, info)
    inputs = info.in_shardings_treedef.unflatten(info.in_shardings_leaves)
    outputs = info.out_shardings_treedef.unflatten(info.out_shardings_leaves)

    @functools.wraps(function)
    def placing(*args: object, **kwargs: object) -> object:
        if not jax.config.jax_disable_jit:
            return function(*args, **kwargs)
        static = {i + len(args) if i < 0 else i for i in info.static_argnums}
        args = tuple(x if i in static else _on_device(x) for i, x in enumerate(args))
        for name in kwargs.keys() - set(info.static_argnames):
            kwargs[name] = _on_device(kwargs[name])
        if not has_shardings or jax.sharding.get_abstract_mesh().manual_axes:
            return function(*args, **kwargs)
        dynamic = tuple(arg for i, arg in enumerate(args) if i not in static)
        placed = iter(_placed(dynamic, "in_shardings", inputs))
        args = tuple(arg if i in static else next(placed) for i, arg in enumerate(args))
        return _placed(function(*args, **kwargs), "out_shardings", outputs)

    return original(placing, info)


def _on_device(tree: object) -> object:
    if not any(map(_is_numpy, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: jnp.array(x) if _is_numpy(x) else x, tree)


def _is_numpy(leaf: object) -> bool:
    # What JAX cannot hold, such as strings or a float0 gradient, is left as it is.
    return isinstance(leaf, np.ndarray | np.generic) and (
        leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.number)
    )


def _is_sharding(leaf: object) -> bool:
    return isinstance(leaf, jax.sharding.Sharding | jax.P)


def _placed(tree: _Tree, option: str, shardings: object) -> _Tree:
    """Passes the leaves that have a sharding through a real jit and its checks."""

    def place(sharding: object, subtree: object) -> object:
        if not _is_sharding(sharding):
            return subtree
        return jax.tree.map(_identity(option, sharding), subtree)

    with jax.disable_jit(False):
        placed: _Tree = jax.tree.map(
            place, shardings, tree, is_leaf=lambda x: x is None
        )
    return placed


def _unchanged(x: object) -> object:
    return x


def _identity(option: str, sharding: object) -> Callable[[object], object]:
    options: dict[str, Any] = {option: sharding, "out_shardings": sharding}
    return jax.jit(_unchanged, **options)
