"""Watches JAX compile, and describes what each compilation was for.

The count comes from `jax.monitoring`, so nothing is patched. Its events carry only a
name; the rest comes from `compile_stack` and `jit_caches`. If a release breaks those,
the description gets shorter and the count stays right. No function is kept alive
here, since that would change what JAX finds in its caches.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax

from faketools._jax import cache_marks, cache_scopes
from faketools._jax.compiled import compile_stack, jit_caches
from faketools._jax.compiled.executables import without_jit
from faketools._jax.compiled.jit_caches import MOVED
from faketools._jax.compiled.traced_functions import Function, function_of
from faketools._jax.names import private
from faketools._jax.tracing import JAX_FOLDER
from faketools._jax.types import Aval
from faketools._util.frames import user_location
from faketools._util.shared_patch import SharedPatch

if TYPE_CHECKING:
    from jax.extend.core import DebugInfo

_CACHE_HIT = "/jax/compilation_cache/cache_hits"
_PROBE = "/faketools/listening"
# faketools keeps JAX's caches apart with negative values of these options.
_BORROWED_SETTINGS = {
    cache_scopes.OPTION: "a fake was entered, left or restarted",
    cache_marks.OPTION: "assertions or chexify were switched on or off",
}


class Argument(NamedTuple):
    """An array argument. Its sharding is None if it is uncommitted or unused."""

    aval: Aval
    sharding: jax.sharding.Sharding | None
    layout: object
    donated: bool


@dataclasses.dataclass(eq=False)
class Compilation:
    name: str
    definition: str = ""
    """`name at file:line` of the function, if known."""
    call_site: str = ""
    transformation: str = ""
    from_disk: bool = False
    function: Function | None = None
    arguments: dict[str, Argument] | None = None
    devices: tuple[jax.Device, ...] = ()
    out_shardings: tuple[jax.sharding.Sharding | None, ...] = ()
    compiler_options: tuple[tuple[str, object], ...] = ()
    lowering: int = 0
    """The id of JAX's record of it, to tell it from those made before."""

    @property
    def is_jaxs_own(self) -> bool:
        return JAX_FOLDER in self.definition


class Watch:
    """The compilations of all threads, while `watching` is entered."""

    def __init__(self) -> None:
        self.compilations: list[Compilation] = []
        self.was_interrupted = False
        self._older = set(map(id, jit_caches.compiled_lowerings()))

    def compiled_before(self) -> list[Compilation]:
        """Returns what JAX still holds of the same functions, in no useful order."""
        # Real pmap calls every function `_fun`.
        names = {"_fun", *(c.name for c in self.compilations if not c.is_jaxs_own)}
        older, found = self._older - {c.lowering for c in self.compilations}, []
        with contextlib.suppress(*MOVED):
            traces = jit_caches.traces()
            for lowering in jit_caches.compiled_lowerings():
                compilation = Compilation(without_jit(lowering._name))
                trace = traces.get(id(_debug_info(lowering)))
                if trace and id(lowering) in older and compilation.name in names:
                    _describe(compilation, lowering, function_of(trace))
                    found.append(compilation)
        return found


def own_change(setting: str, *values: object) -> str | None:
    """Says what faketools did, if it is behind these different values of a setting."""
    is_ours = setting in _BORROWED_SETTINGS and any(
        isinstance(v, int) and v < 0 for v in values
    )
    return _BORROWED_SETTINGS[setting] if is_ours else None


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    watch = Watch()
    with _LISTENING.on(True):
        _watches.append(watch)
        try:
            yield watch
            _thread.heard_the_probe = False
            jax.monitoring.record_event(_PROBE)
            watch.was_interrupted = not _thread.heard_the_probe
        finally:
            _watches.remove(watch)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For what a fake compiles in this thread, and real devices would not."""
    before, _thread.is_counted = _thread.is_counted, False
    try:
        yield
    finally:
        _thread.is_counted = before


class _Thread(threading.local):
    is_counted = True
    hit_the_disk = False
    heard_the_probe = False


_thread = _Thread()
_watches: list[Watch] = []


def _on_event(event: str, **_: object) -> None:
    if event == _CACHE_HIT:
        _thread.hit_the_disk = True
    elif event == _PROBE:
        _thread.heard_the_probe = True


def _on_duration(event: str, duration_secs: float, **details: object) -> None:
    if event != private.BACKEND_COMPILE_EVENT or not _thread.is_counted:
        return
    compilation = Compilation(without_jit(str(details.get("fun_name", "?"))))
    compilation.from_disk, _thread.hit_the_disk = _thread.hit_the_disk, False
    compilation.call_site = user_location(skip_libraries=True)
    with contextlib.suppress(*MOVED):
        cause = compile_stack.cause_of(compilation.name)
        compilation.transformation = cause.transformation
        trace = cause.trace or jit_caches.traces().get(id(_debug_info(cause.lowering)))
        _describe(compilation, cause.lowering, function_of(trace) if trace else None)
    for watch in tuple(_watches):
        watch.compilations.append(compilation)


def _debug_info(lowering: Any) -> object:
    return lowering.compile_args["all_args_info"].debug_info


def _describe(
    compilation: Compilation, lowering: Any, function: Function | None
) -> None:
    details = lowering.compile_args
    debug_info = cast("DebugInfo", _debug_info(lowering))
    compilation.lowering, compilation.function = id(lowering), function
    compilation.definition = debug_info.func_src_info or ""
    avals = details["all_args_info"].in_avals
    names: Sequence[str] = debug_info.safe_arg_names(len(avals))
    if function and function.leaf_names is not None:
        compilation.name, compilation.definition = function.name, function.definition
        names = function.leaf_names
    kept = zip(
        details["in_shardings"],
        details["in_layouts"],
        lowering._donated_invars,
        strict=True,
    )
    placed = dict(zip(sorted(details["kept_var_idx"]), kept, strict=False))
    arguments = {}
    for i, (name, aval) in enumerate(zip(names, avals, strict=True)):
        sharding, layout, donated = placed.get(i, (None, None, False))
        # JAX has by now given uncommitted scalars a sharding without a mesh.
        filled_in = type(sharding).__name__ == "GSPMDSharding" and not aval.ndim
        if filled_in or not isinstance(sharding, jax.sharding.Sharding):
            sharding = None
        arguments[name or f"argument {i}"] = Argument(aval, sharding, layout, donated)
    compilation.arguments = arguments
    compilation.devices = tuple(lowering._device_list or ())
    compilation.out_shardings = tuple(
        s if isinstance(s, jax.sharding.Sharding) else None
        for s in details["out_shardings"]
    )
    compilation.compiler_options = lowering._compiler_options_kvs


@contextlib.contextmanager
def _listening(_: object) -> Iterator[None]:
    _ = private.BACKEND_COMPILE_EVENT  # Raises now, not in a listener, if it is gone.
    jax.monitoring.register_event_listener(_on_event)
    jax.monitoring.register_event_duration_secs_listener(_on_duration)
    try:
        yield
    finally:
        with contextlib.suppress(AssertionError, ValueError):  # Cleared meanwhile.
            jax.monitoring.unregister_event_listener(_on_event)
            jax.monitoring.unregister_event_duration_listener(_on_duration)


_LISTENING: SharedPatch[bool] = SharedPatch(_listening)
