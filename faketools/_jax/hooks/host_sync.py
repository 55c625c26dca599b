"""Where the host reads the value of an array, be it JAX's own or a stand-in."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import jax

from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names
from faketools._util.shared_patch import SharedPatch

Subscriber = Callable[[object, str], None]
"""Takes the array, and the method that reads it if that is known here."""


def on_read(subscriber: Subscriber) -> AbstractContextManager[None]:
    return _SUBSCRIBERS.on(subscriber)


def note_read(array: object, *, via: str = "") -> None:
    """A stand-in array calls this when its value is read."""
    for subscriber in _SUBSCRIBERS.settings():
        subscriber(array, via)


def _value(real: Callable[[jax.Array], object], array: jax.Array) -> object:
    note_read(array)
    return real(array)


def _export(real: Callable[..., object], array: object, /, **options: object) -> object:
    note_read(array, via="__dlpack__")
    return real(array, **options)


@contextlib.contextmanager
def _reads_noted(_: Subscriber) -> Iterator[None]:
    with wrapped(Names.array_value, _value), wrapped(Names.array_dlpack, _export):
        yield


_SUBSCRIBERS: SharedPatch[Subscriber] = SharedPatch(_reads_noted)
