"""Notices what makes a host wait for a device: reads of arrays, and callbacks."""

import contextlib
import ctypes
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

import jax

from faketools._jax.compiled.callbacks import functions_behind, host_callbacks
from faketools._jax.hooks.launching import on_compiled_call
from faketools._jax.hooks.patch import wrapped
from faketools._jax.lookup import unsupported
from faketools._jax.names import Names, private
from faketools._util.frames import package_of, user_location
from faketools._util.shared_patch import SharedPatch
from faketools._util.text import describe

_BF_GETBUFFER = 1  # Its number in CPython's typeslots.h.
_FAKES = tuple(f"faketools.{package}." for package in ("_replicas", "_pod", "_mesh"))
# A constant is read once, to be compiled in, and a callback is noted at its launch.
_NOT_COUNTED = ("jax._src.interpreters.mlir", "jax._src.callback")


class Read(NamedTuple):
    line: str
    method: str
    """The function of JAX that was called for it, such as `__float__`."""
    array: str


class Syncs(NamedTuple):
    reads: list[Read]
    calls_back: dict[object, str]
    """Each executable that has callbacks, and the line that first ran it."""


@contextlib.contextmanager
def watching() -> Iterator[Syncs]:
    """Records what all threads do."""
    syncs = Syncs([], {})
    with _PATCHES.on(syncs):
        yield syncs


def note_read(array: object, *, via: str = "") -> None:
    """Records that the value of `array` is being read, if anything is watching."""
    if not (watchers := _PATCHES.settings()):
        return
    method, is_in_jax = "", True
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__") in _NOT_COUNTED:
            return
        is_in_jax &= package_of(frame) in ("jax", "faketools")
        if is_in_jax and not frame.f_code.co_name.startswith(("reraise", "wrapper")):
            method = frame.f_code.co_name
    read = Read(user_location(skip_libraries=True), via or method, describe(array))
    for syncs in watchers:
        syncs.reads.append(read)


def _is_a_fakes_own(frame: FrameType) -> bool:
    """A fake reads arrays to do what real devices would do among themselves."""
    while frame.f_back and package_of(frame) in ("jax", "numpy"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(_FAKES)


def is_a_fakes_callback(callback: object) -> bool:
    """The engine reports through callbacks what would hang real devices."""
    modules = [str(function.__module__) for function in functions_behind(callback)]
    return any(module.startswith("faketools._replicas.") for module in modules)


def _note_run(executable: object) -> None:
    if not all(map(is_a_fakes_callback, host_callbacks(executable))):
        for syncs in _PATCHES.settings():
            if executable not in syncs.calls_back:
                syncs.calls_back[executable] = user_location(skip_libraries=True)


@contextlib.contextmanager
def _patches(_: Syncs) -> Iterator[None]:
    array_type = private.ArrayImpl

    def value(real_value: Callable[[jax.Array], object], array: jax.Array) -> object:
        if not _is_a_fakes_own(sys._getframe(1)):
            note_read(array)
        return real_value(array)

    def export(
        real: Callable[..., object], array: object, /, **options: object
    ) -> object:
        note_read(array, via="__dlpack__")
        return real(array, **options)

    def run_jitted(
        real: Callable[..., tuple[object, ...]], /, *args: object, **kwargs: object
    ) -> object:
        outcome = real(*args, **kwargs)
        _note_run(outcome[1])
        return outcome

    def run_compiled(
        real: Callable[..., object],
        compiled: jax.stages.Compiled,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        _note_run(compiled._executable)
        return real(compiled, *args, **kwargs)

    with (
        wrapped(Names.array_value, value),
        wrapped(Names.array_dlpack, export),
        _without_buffer_protocol(array_type),
        wrapped(Names.run_jitted, run_jitted),
        on_compiled_call(run_compiled),
    ):
        # Each function's next call then passes through Python. Nothing is recompiled.
        private.fast_paths.clear()
        private.fast_paths_with_options.clear()
        private.PjitFunctionCache.clear_all()
        yield


_PATCHES: SharedPatch[Syncs] = SharedPatch(_patches)


@contextlib.contextmanager
def _without_buffer_protocol(array_type: type) -> Iterator[None]:
    """Makes NumPy ask an array on a CPU for its value, as it must on an accelerator.

    Otherwise NumPy takes the memory from C, unseen. Python offers no way to take that
    ability from a type, so the pointer to the C function is cleared in the type itself.
    """
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    function = signature(("PyType_GetSlot", ctypes.pythonapi))(
        array_type, _BF_GETBUFFER
    )
    count = type.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
    words = (ctypes.c_void_p * count).from_address(id(array_type))
    places = [i for i in range(count) if words[i] == function]
    if not function or len(places) != 1:
        raise unsupported("the buffer protocol of its arrays")
    try:
        words[places[0]] = None
        yield
    finally:
        words[places[0]] = function
