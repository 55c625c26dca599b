"""Mends what JAX gets wrong on Explicit meshes and layouts when jit is off."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax

from faketools._jax.patches.patch import patched, wrapped
from faketools._jax.private import private_module


@contextlib.contextmanager
def explicit_types_kept() -> Iterator[None]:
    """Gives values the types that they have under jit, which JAX's rules rely on."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(wrapped("lax.lax", "full", _full))
        if relayout := getattr(private_module("pjit"), "relayout_p", None):
            bind = functools.partial(_relayout, relayout.bind)
            stack.enter_context(patched(relayout, "bind", bind))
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
