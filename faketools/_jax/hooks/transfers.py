"""Where JAX puts values on devices, and moves them between devices."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from jax.experimental.layout import Layout
from jax.sharding import Sharding

from faketools._jax.hooks.patch import Wrapper, wrapped
from faketools._jax.names import Names


def on_arguments(subscriber: Wrapper) -> AbstractContextManager[None]:
    """For a runtime: each batch of values that is placed for a call or a `device_put`.

    It gets `(place, shardings, layouts, copy_semantics, values, canonicalize)`.
    """
    return wrapped(Names.shard_args, subscriber, innermost=True)


def on_device_puts(subscriber: Wrapper) -> AbstractContextManager[None]:
    """`subscriber(put, *values, devices=..., ...)` sees a `device_put` of a tree."""
    return wrapped(Names.device_put_batch, subscriber)


def on_device_put(
    subscriber: Wrapper, *, runtime: bool = False
) -> AbstractContextManager[None]:
    """`subscriber(put, value, aval, target, copy)` sees a `device_put` of one value."""
    return wrapped(Names.device_put_on_sharding, subscriber, innermost=runtime)


def on_layout_constraint(
    subscriber: Wrapper, *, runtime: bool = False
) -> AbstractContextManager[None]:
    """`subscriber(constrain, value, layout=...)` sees one that is not being traced."""
    return wrapped(Names.layout_constraint_impl, subscriber, innermost=runtime)


def laid_out_by_a_program(
    applies: Callable[[Sharding, Layout], object],
) -> AbstractContextManager[None]:
    """Sends a host array through a program when it is put on devices with a layout.

    From JAX 0.12.2 the runtime may lay it out directly, which the fakes would not see.
    """

    def put(
        directly: Callable[..., object],
        x: object,
        aval: object,
        sharding: Sharding,
        layout: Layout,
        *rest: object,
    ) -> object:
        if applies(sharding, layout):
            return None  # To JAX, this says that the runtime cannot do it.
        return directly(x, aval, sharding, layout, *rest)

    return wrapped(Names.put_with_layout, put)
