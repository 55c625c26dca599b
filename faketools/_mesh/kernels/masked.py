"""Loads, stores and atomic updates with a mask, for the plain interpreter.

JAX's rules shift a slice that starts below zero, show what a mask hides, and keep only
one update of a repeated index. These read and write as `plain.py` does instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from faketools._jax import jaxprs
from faketools._jax.hooks.patch import Wrapper
from faketools._jax.names import private
from faketools._mesh.kernels.faults import garbage, raise_unless

_ATOMICS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "xchg": lambda _, new: new,
    "add": jnp.add,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
}


def _load(_: Wrapper, *args: object, args_tree: Any, **__: object) -> object:
    count = args_tree.num_leaves
    array, transforms, mask, other = args_tree.unflatten(args[-count:])
    value = private.transformed(array, transforms)
    if mask is not None:
        hidden = garbage(value.dtype) if other is None else other
        value = jnp.where(mask, value, jnp.asarray(hidden, value.dtype))
    return (None,) * count, value


def _swap(_: Wrapper, *args: object, args_tree: Any, **__: object) -> object:
    count = args_tree.num_leaves
    array, transforms, value, mask = args_tree.unflatten(args[-count:])
    if mask is None:
        old, new = private.write_ref(array, transforms, value)
    elif all(isinstance(each, private.Indexer) for each in transforms):
        places = _places(array, transforms, mask)
        flat = jnp.ravel(array)
        old = jnp.where(mask, flat[places], value)
        new = flat.at[places].set(value, mode="drop").reshape(array.shape)
    else:
        value = jnp.where(mask, value, private.transformed(array, transforms))
        old, new = private.write_ref(array, transforms, value)
    return (new, *[None] * (count - 1)), old


def _atomic(_: Wrapper, *args: object, args_tree: Any, atomic_type: Any) -> object:
    count = args_tree.num_leaves
    array, transforms, value, mask = args_tree.unflatten(args[-count:])
    places = _places(array, transforms, True if mask is None else mask)
    values = jnp.broadcast_to(jnp.asarray(value, array.dtype), places.shape)

    def update(
        flat: jax.Array, element: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        place, operand = element
        old = jnp.where(place < flat.size, flat[place], garbage(flat.dtype))
        new = _ATOMICS[atomic_type.value](old, operand)
        return flat.at[place].set(new, mode="drop"), old

    new, old = lax.scan(update, jnp.ravel(array), (places.ravel(), values.ravel()))
    return (new.reshape(array.shape), *[None] * (count - 1)), old.reshape(places.shape)


def _places(array: jax.Array, indexers: Sequence[object], mask: ArrayLike) -> jax.Array:
    """Returns where to write in the flat array: past its end, where `mask` is false."""
    numbers = jnp.arange(array.size, dtype=jnp.int32).reshape(array.shape)
    places = private.transformed(numbers, indexers)  # Negative if out of bounds.
    text = (
        f"A kernel writes out of bounds at {jaxprs.source_line()}, in a reference of "
        f"shape {array.shape}. Check the indices, or hide them with the mask."
    )
    raise_unless(jnp.all(jnp.where(mask, places >= 0, True)), lambda: text)
    return jnp.asarray(jnp.where(mask, places, array.size))


RULES: dict[str, Wrapper] = {
    "atomic_rmw": _atomic,
    "masked_load": _load,
    "masked_swap": _swap,
}
