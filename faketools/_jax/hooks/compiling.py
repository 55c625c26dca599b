"""Where JAX compiles a module, or loads its executable from the persistent cache."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import numpy as np

from faketools._jax.compiled.types import (
    Client,
    CompileOptions,
    LoadedExecutable,
    Module,
)
from faketools._jax.hooks.patch import wrapped
from faketools._jax.lookup import arguments_by_name
from faketools._jax.names import Names, private


class Compilation(NamedTuple):
    """What JAX asks a compiler for."""

    client: Client
    module: Module
    options: CompileOptions
    devices: Sequence[jax.Device]
    callbacks: Sequence[object]


Compile = Callable[[Compilation], LoadedExecutable]
Subscriber = Callable[[Compile, Compilation], object]


def on_compile(
    subscriber: Subscriber, *, runtime: bool = False
) -> AbstractContextManager[None]:
    wrapper = functools.partial(_notify, subscriber)
    return wrapped(Names.compile_or_get_cached, wrapper, innermost=runtime)


def _notify(
    subscriber: Subscriber,
    inner: Callable[..., LoadedExecutable],
    *args: object,
    **kwargs: object,
) -> object:
    given = arguments_by_name(inner, args, kwargs)
    # JAX keeps an executable while its module lives, and `proceed` may outlive this
    # call. So it must not hold the module.
    asked = Compilation(*(given.pop(name) for name in _ARGUMENTS))

    def proceed(compilation: Compilation) -> LoadedExecutable:
        devices = private.DeviceList(tuple(compilation.devices))
        values = compilation._replace(devices=devices)
        arguments = {**given, **dict(zip(_ARGUMENTS, values, strict=True))}
        if "devices" in given:  # JAX has them twice before 0.12.2.
            arguments["devices"] = np.array(list(devices), object)
        return inner(**arguments)

    return subscriber(proceed, asked)


# JAX's names for the fields of a `Compilation`.
_ARGUMENTS = (
    "backend",
    "computation",
    "compile_options",
    "executable_devices",
    "host_callbacks",
)


def cache_bypassed(applies: Callable[[Client], object]) -> AbstractContextManager[None]:
    """Keeps a compilation from reading or filling the persistent cache."""

    def is_used(original: Callable[[Client], bool], client: Client) -> bool:
        return not applies(client) and original(client)

    return wrapped(Names.is_cache_used, is_used)


def known_platforms() -> set[str]:
    """Returns the names that a platform can have here, plugins included."""
    names = private.known_platforms()
    return {"cpu", "gpu", "tpu", *(name.lower() for name in names)}
