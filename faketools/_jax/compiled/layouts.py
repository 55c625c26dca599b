"""Reads and changes the layouts of arrays."""

import jax
from jax.experimental.layout import Format, Layout

from faketools._jax.names import private
from faketools._jax.types import Jaxpr


def row_major(rank: int) -> Layout:
    return Layout(tuple(range(rank)))


def is_plain(layout: Layout) -> bool:
    """Whether `layout` is what a CPU gives an array by default."""
    order = layout.major_to_minor
    return not layout.tiling and order == row_major(len(order)).major_to_minor


def stored_layout(array: object) -> Layout | None:
    """Returns the layout of an array or a `ShapeDtypeStruct`, if it has one.

    That of a key array has the axes of the keys' data too.
    """
    stored = getattr(array, "_base_array", array)
    layout = getattr(getattr(stored, "format", None), "layout", None)
    return layout if isinstance(layout, Layout) else None


def laid_out(array: jax.Array, layout: Layout) -> jax.Array:
    """Returns `array` in `layout`, on the devices that it is on."""
    with jax.disable_jit(False), jax.set_mesh(None):
        result: jax.Array = jax.device_put(array, Format(layout, array.sharding))
    return result


def constrained_layouts(jaxpr: Jaxpr) -> tuple[Layout | None, ...]:
    """Returns, for each result that comes straight from a constraint, its layout."""
    return tuple(private.get_out_layouts_via_propagation(jaxpr))
