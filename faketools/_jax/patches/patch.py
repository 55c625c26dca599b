"""The one way in which faketools changes JAX, and puts it back.

Overlapping patches of one name would restore it wrongly. So a name is patched from one
`SharedPatch` only; a function that several features change goes through `wrapped`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import TypeVar

from faketools._jax.private import member, private_module, unsupported

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_INHERITED = object()


@contextlib.contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Sets an attribute for the whole process.

    `owner` is a class, an object, a module, or the name of a module under `jax._src`.
    """
    owner = private_module(owner) if isinstance(owner, str) else owner
    original = vars(owner).get(name, _INHERITED)
    if original is _INHERITED and not hasattr(owner, name):
        raise unsupported(f"{getattr(owner, '__name__', owner)}.{name}")
    try:
        setattr(owner, name, replacement)
        yield
    finally:
        if original is not _INHERITED:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)


@contextlib.contextmanager
def patched_item(
    table: MutableMapping[_Key, _Value], key: _Key, replacement: _Value
) -> Iterator[None]:
    """Replaces an entry of one of JAX's tables of rules."""
    original = table[key]
    try:
        table[key] = replacement
        yield
    finally:
        table[key] = original


class _Wrappers:
    """The wrappers around one function. It is patched for as long as there are any."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._wrappers: list[Callable[..., object]] = []
        self._applied = contextlib.ExitStack()

    def change(self, wrapper: Callable[..., object], *, add: bool) -> None:
        with _lock:
            if add:
                self._wrappers.append(wrapper)
            elif wrapper in self._wrappers:
                self._wrappers.remove(wrapper)
            self._applied.close()
            if self._wrappers:
                function = member(self._owner, self._name)
                for each in self._wrappers:
                    function = _around(function, each)
                self._applied.enter_context(patched(self._owner, self._name, function))


_lock = threading.RLock()
_wrappers_of = functools.cache(_Wrappers)


def _around(
    inner: Callable[..., object], wrapper: Callable[..., object]
) -> Callable[..., object]:
    # A function, not a partial, so that on a class it binds as a method.
    @functools.wraps(inner)
    def call(*args: object, **kwargs: object) -> object:
        return wrapper(inner, *args, **kwargs)

    return call


@contextlib.contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., object]) -> Iterator[None]:
    """Makes calls of a function or method run `wrapper(original, *args, **kwargs)`.

    The latest wrapper is the outermost. Uses may overlap, and end in any order.
    """
    owner = private_module(owner) if isinstance(owner, str) else owner
    member(owner, name)
    wrappers = _wrappers_of(owner, name)
    try:
        wrappers.change(wrapper, add=True)
        yield
    finally:
        wrappers.change(wrapper, add=False)
