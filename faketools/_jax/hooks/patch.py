"""The one way in which faketools changes JAX, and puts it back.

Each place (an attribute, or an entry in a table of rules) has one `_Place`, which keeps
the original and the changes that are in force. Whenever one begins or ends, the others
are applied to the original anew. So they may overlap, and end in any order.

A change must therefore take what it builds on as its argument. What it reads from JAX
beforehand may be another feature's change, which it would keep alive.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from faketools._jax.lookup import Name, unsupported
from faketools._jax.tracing import hide_our_frames

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")

Wrapper = Callable[..., object]
"""Is called in place of a function, with that function before the arguments."""

_ABSENT = object()
_lock = threading.RLock()

# Or a wrapper would be given as the source line of a program's operations.
hide_our_frames()


class _Layer(NamedTuple):
    change: Callable[[Any], object]
    innermost: bool


class _Place:
    def __init__(
        self, original: object, base: object, write: Callable[[object], None]
    ) -> None:
        """`base` differs from `original` if that is inherited, and so `_ABSENT`."""
        self._original, self._base, self._write = original, base, write
        self.layers: dict[object, _Layer] = {}

    def apply(self) -> None:
        value = self._base if self.layers else self._original
        for layer in sorted(self.layers.values(), key=lambda x: not x.innermost):
            value = layer.change(value)
        self._write(value)


_places: dict[tuple[int, Hashable], _Place] = {}


@contextlib.contextmanager
def _layered(
    key: tuple[int, Hashable], find: Callable[[], _Place], layer: _Layer
) -> Iterator[None]:
    use = object()
    with _lock:
        place = _places[key] = _places.get(key) or find()
        place.layers[use] = layer
    try:
        with _lock:
            place.apply()
        yield
    finally:
        with _lock:
            del place.layers[use]
            place.apply()
            if not place.layers:
                del _places[key]


def changed(
    place: Name,
    change: Callable[[Any], object],
    *,
    innermost: bool = False,
    is_new: bool = False,
) -> AbstractContextManager[None]:
    """Sets an attribute to `change(its value)`, for the whole process.

    A later change sees the result of an earlier one, but those that are `innermost`
    come before all others. With `is_new`, JAX need not have the attribute.
    """
    owner, name = place.place

    def write(value: object) -> None:
        if value is not _ABSENT:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)

    def find() -> _Place:
        original = vars(owner).get(name, _ABSENT)
        if inspect.isdatadescriptor(getattr(type(owner), name, None)):
            original = getattr(owner, name)  # It is the owner's own, but in no dict.
        base = getattr(owner, name, _ABSENT) if original is _ABSENT else original
        if base is _ABSENT and not is_new:
            raise unsupported(str(place))
        return _Place(original, base, write)

    return _layered((id(owner), name), find, _Layer(change, innermost))


def item_changed(
    table: MutableMapping[_Key, _Value], key: _Key, change: Callable[[_Value], object]
) -> AbstractContextManager[None]:
    """Like `changed`, for an entry in one of JAX's tables of rules."""

    def find() -> _Place:
        return _Place(table[key], table[key], functools.partial(_set_item, table, key))

    return _layered((id(table), key), find, _Layer(change, False))


def _set_item(table: MutableMapping[_Key, Any], key: _Key, value: object) -> None:
    table[key] = value


def patched(place: Name, value: object) -> AbstractContextManager[None]:
    """Sets an attribute to a value that does not depend on the present one."""
    return changed(place, lambda _: value)


def wrapped(
    place: Name, wrapper: Wrapper, *, innermost: bool = False
) -> AbstractContextManager[None]:
    """Makes a function, method or property run `wrapper(original, *args, **kwargs)`.

    It does nothing if the place is optional, and this JAX lacks it.
    """
    if place.optional and not place.exists:
        return contextlib.nullcontext()
    return changed(place, functools.partial(around, wrapper), innermost=innermost)


class Amended:
    """A view of an object or a module, in which some attributes are replaced."""

    def __init__(self, original: object, /, **replaced: object) -> None:
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["_original"], name)


def around(wrapper: Wrapper, inner: Any) -> object:
    """Returns what `wrapped` puts in the place of `inner`."""
    if isinstance(inner, property):
        return property(functools.partial(wrapper, inner.fget), inner.fset)
    if isinstance(inner, functools.cached_property):
        return property(functools.partial(wrapper, inner.__get__))

    # A function, not a partial, so that on a class it binds as a method.
    def call(*args: object, **kwargs: object) -> object:
        return wrapper(inner, *args, **kwargs)

    # Some of jaxlib's functions say that their name is None, which `wraps` cannot copy.
    named = isinstance(getattr(inner, "__qualname__", None), str)
    copied = functools.WRAPPER_ASSIGNMENTS if named else ()
    return functools.update_wrapper(call, inner, copied)
