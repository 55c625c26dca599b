"""Looks up private JAX names late, so that a moved one breaks only its feature."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from faketools._errors import UnsupportedJaxError

TESTED_VERSIONS = ("0.10.2", "0.11.2", "0.12.1", "0.12.2")


def unsupported(missing: str) -> UnsupportedJaxError:
    return UnsupportedJaxError(
        f"This feature of faketools needs {missing}, which JAX {jax.__version__} does "
        f"not have. faketools is tested with JAX {', '.join(TESTED_VERSIONS)}: "
        "install one of those, or a newer faketools. Other features are not affected."
    )


def _full_name(module: str) -> str:
    return module if module.startswith("jax.") else f"jax._src.{module}"


@functools.cache
def private_module(module: str) -> Any:
    """Returns `jax._src.<module>`. A name that starts with `jax.` is taken as it is."""
    try:
        return importlib.import_module(_full_name(module))
    except ImportError as error:
        raise unsupported(_full_name(module)) from error


def private(module: str, name: str) -> Any:
    """Returns `jax._src.<module>.<name>`."""
    try:
        return getattr(private_module(module), name)
    except AttributeError as error:
        raise unsupported(f"{_full_name(module)}.{name}") from error


def member(owner: object, name: str) -> Any:
    """Returns what a class or an object of JAX itself holds under `name`, unbound."""
    try:
        return vars(owner)[name]
    except KeyError:
        raise unsupported(f"{name} of {owner}") from None


class _Arguments(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise unsupported(f"a private function's argument `{name}`")


def arguments_by_name(
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> dict[str, Any]:
    """Names the arguments of a call, since releases move their positions."""
    return _Arguments(inspect.signature(function).bind(*args, **kwargs).arguments)
