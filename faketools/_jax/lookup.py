"""Looks up names in JAX late, so that one that has moved breaks only its feature."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, overload

import jax

from faketools._errors import UnsupportedJaxError

TESTED_VERSIONS = ("0.10.2", "0.11.2", "0.12.1", "0.12.2")


def unsupported(missing: str) -> UnsupportedJaxError:
    return UnsupportedJaxError(
        f"This feature of faketools needs {missing}, which JAX {jax.__version__} does "
        f"not have. faketools is tested with JAX {', '.join(TESTED_VERSIONS)}: "
        "install one of those, or a newer faketools. Other features are not affected."
    )


class Name:
    """Something in JAX that faketools reads or changes.

    Args:
        path: `module:attribute`, where the module is under `jax._src` unless it starts
            with `jax`. If releases differ, ` or ` joins the paths to try.
        purpose: What it is needed for.
        takes: The parameters of a function that faketools wraps. One that only some
            releases have ends in `?`.
        optional: Whether some supported release lacks it.
    """

    def __init__(
        self, path: str, purpose: str, *, takes: str = "", optional: bool = False
    ) -> None:
        self.path, self.purpose = path, purpose
        self.takes, self.optional = takes, optional

    def __str__(self) -> str:
        module, _, attribute = self.path.partition(" or ")[0].partition(":")
        return f"{_full_name(module)}.{attribute}".rstrip(".")

    @overload
    def __get__(self, table: None, kind: type) -> Self: ...

    @overload
    def __get__(self, table: object, kind: type) -> Any: ...

    def __get__(self, table: object, kind: type) -> Any:
        """The table's class gives the `Name`, and its instance what that names."""
        return self if table is None else self.value

    @functools.cached_property
    def place(self) -> tuple[object, str]:
        """The object that holds it, and under which name. That may not be there."""
        places = []
        for path in self.path.split(" or "):
            module, _, attribute = path.partition(":")
            *owners, last = attribute.split(".")
            try:
                found = importlib.import_module(_full_name(module))
                places.append((functools.reduce(getattr, owners, found), last))
            except (ImportError, AttributeError):
                continue
        if not places:
            raise unsupported(str(self))
        return next((each for each in places if hasattr(*each)), places[0])

    @property
    def value(self) -> Any:
        """What is there now, with any change that is in force."""
        owner, name = self.place
        try:
            return getattr(owner, name) if name else owner
        except AttributeError as error:
            raise unsupported(str(self)) from error

    @property
    def unbound(self) -> Any:
        """What a class itself holds, such as a `staticmethod`."""
        return member(*self.place)

    @property
    def exists(self) -> bool:
        try:
            return self.value is not self
        except UnsupportedJaxError:
            return False

    def member(self, name: str) -> "Name":
        """Returns one of a module's names, for a family of them that is not fixed."""
        return _member_of(self.path, name)


@functools.cache
def _member_of(module: str, name: str) -> Name:
    return Name(module + name, "")


def _full_name(module: str) -> str:
    return module if module.partition(".")[0] == "jax" else f"jax._src.{module}"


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
