"""Sends a host array through a program when it is put on devices with a layout.

From JAX 0.12.2 the runtime may lay it out directly, which the fakes would not see.
"""

import contextlib
from collections.abc import Callable

import jax
from jax.experimental.layout import Layout
from jax.sharding import Sharding

from faketools._jax.patches.patch import wrapped


def laid_out_by_a_program(
    applies: Callable[[Sharding, Layout], object],
) -> contextlib.AbstractContextManager[None]:
    if jax.__version_info__ < (0, 12, 2):
        return contextlib.nullcontext()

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

    return wrapped("dispatch", "_device_put_host_with_layout", put)
