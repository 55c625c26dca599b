"""Notices that functions run without being compiled, in any thread."""

import contextlib
import threading
from collections.abc import Iterator

import jax

from faketools._jax.hooks.patch import Wrapper, wrapped
from faketools._jax.names import Names, private
from faketools._util.shared_patch import SharedPatch


@contextlib.contextmanager
def watching() -> Iterator[threading.Event]:
    """Gives an event that is set if jit is off at any time in the block.

    With jit off, jaxlib calls a jitted function directly, so only the option shows.
    """
    was_off = threading.Event()
    if jax.config.jax_disable_jit:
        was_off.set()
    with _WATCHES.on(was_off):
        yield was_off


def note_uncompiled_call() -> None:
    """For a fake that leaves jit on, but runs the Python body of a function."""
    for was_off in _WATCHES.settings():
        was_off.set()


def _on_set(
    real: Wrapper, option: object, /, *args: object, **kwargs: object
) -> object:
    is_jits = option is private.config_states["jax_disable_jit"]
    if is_jits and all((*args, *kwargs.values())):
        note_uncompiled_call()
    return real(option, *args, **kwargs)


@contextlib.contextmanager
def _hooks(_: threading.Event) -> Iterator[None]:
    with wrapped(Names.set_in_thread, _on_set), wrapped(Names.set_in_process, _on_set):
        yield


_WATCHES: SharedPatch[threading.Event] = SharedPatch(_hooks)
