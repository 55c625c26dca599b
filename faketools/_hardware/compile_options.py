"""Lets JAX make the options of a compilation for stand-in devices."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from faketools._jax.compiled.types import CompileOptions
from faketools._jax.hooks.patch import wrapped
from faketools._jax.lookup import arguments_by_name
from faketools._jax.names import Names, private


def taking_stand_ins() -> AbstractContextManager[None]:
    return wrapped(Names.get_compile_options, _options)


def _options(
    original: Callable[..., CompileOptions], *args: object, **kwargs: object
) -> CompileOptions:
    """From JAX 0.12.2 it gets a `DeviceList`, whose stand-ins jaxlib cannot number."""
    given = arguments_by_name(original, args, kwargs)
    if isinstance(devices := given.get("device_assignment"), private.DeviceList):
        ids = np.array([device.id for device in devices or ()])
        given["device_assignment"] = ids.reshape(given["num_replicas"], -1)
    return original(**given)
