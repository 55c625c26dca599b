"""Watches JAX compile, and describes what each compilation was for.

The count comes from `jax.monitoring`, so nothing is patched. Its events carry only a
name; the rest is read from JAX's stack frames and caches. If a release moves those,
the description gets shorter and the count stays right. No function is kept alive
here, since that would change what JAX finds in its caches.
"""

import contextlib
import dataclasses
import gc
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import jax

from faketools._errors import UnsupportedJaxError
from faketools._jax import cache_marks, cache_scopes
from faketools._jax.compiled import fake_programs
from faketools._jax.private import private
from faketools._util.frames import PACKAGE_FOLDER, user_location
from faketools._util.shared_patch import SharedPatch

_MOVED = (AttributeError, LookupError, TypeError, ValueError, UnsupportedJaxError)
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_CACHE_HIT = "/jax/compilation_cache/cache_hits"
_PROBE = "/faketools/listening"
# faketools keeps JAX's caches apart with negative values of these options.
_BORROWED_SETTINGS = {
    cache_scopes.OPTION: "a fake was entered, left or restarted",
    cache_marks.OPTION: "assertions or chexify were switched on or off",
}
_TRANSFORMATIONS = {
    "_pjit_batcher": "vmap",
    "_pjit_jvp": "jvp",
    "_pjit_linearize": "grad (forward)",
    "_pjit_partial_eval": "grad (forward)",
    "_pjit_transpose_fancy": "grad (backward)",
}


class Argument(NamedTuple):
    """An array argument. Its sharding is None if it is uncommitted or unused."""

    aval: Any
    sharding: Any
    layout: Any
    donated: bool


@dataclasses.dataclass
class Function:
    """A Python function, and the parts of a call to it that are not arrays."""

    name: str
    code: Any
    reference: Callable[[], Any]
    """Returns the function object, or None once that is gone."""
    statics: dict[str, Any]
    structures: dict[str, Any]
    settings: dict[str, Any]
    keywords: Sequence[str] = ()
    """The arguments that were passed by keyword."""
    definition: str = ""
    leaf_names: list[str] | None = None
    """These two are given for pmap, which hides both from the jit inside it."""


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
    devices: tuple[Any, ...] = ()
    out_shardings: tuple[Any, ...] = ()
    compiler_options: tuple[Any, ...] = ()
    lowering: int = 0
    """The id of JAX's record of it, to tell it from those made before."""

    @property
    def is_jaxs_own(self) -> bool:
        return _JAX_FOLDER in self.definition


class Watch:
    """The compilations of all threads, while `watching` is entered."""

    def __init__(self) -> None:
        self.compilations: list[Compilation] = []
        self.was_interrupted = False
        self._older = set(map(id, _compiled_lowerings()))

    def compiled_before(self) -> list[Compilation]:
        """Returns what JAX still holds of the same functions, in no useful order."""
        # Real pmap calls every function `_fun`.
        names = {"_fun", *(c.name for c in self.compilations if not c.is_jaxs_own)}
        older, found = self._older - {c.lowering for c in self.compilations}, []
        with contextlib.suppress(*_MOVED):
            traces = _cached_traces()
            for lowering in _compiled_lowerings():
                compilation = Compilation(_without_jit(lowering._name))
                trace = traces.get(id(_debug_info(lowering)))
                if trace and id(lowering) in older and compilation.name in names:
                    _describe(compilation, lowering, _function(*trace))
                    found.append(compilation)
        return found


def definition_of(compiled: jax.stages.Compiled) -> str:
    """Returns `name at file:line` of the outermost function, or "" if unknown."""
    try:
        executable: Any = compiled._executable
        return str(executable._all_args_info.debug_info.func_src_info)
    except AttributeError:
        return ""


def own_change(setting: str, *values: Any) -> str | None:
    """Says what faketools did, if it is behind these different values of a setting."""
    is_ours = setting in _BORROWED_SETTINGS and min(values) < 0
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


def _compiled_lowerings() -> list[Any]:
    try:
        kind = private("interpreters.pxla", "MeshComputation")
        cached = gc.get_referents(private("pjit", "_pjit_lower"))
        return [each for each in cached if type(each) is kind and each._executable]
    except _MOVED:
        return []


class _Thread(threading.local):
    hit_the_disk = False
    heard_the_probe = False


_thread = _Thread()
_watches: list[Watch] = []


def _on_event(event: str, **_: Any) -> None:
    if event == _CACHE_HIT:
        _thread.hit_the_disk = True
    elif event == _PROBE:
        _thread.heard_the_probe = True


def _on_duration(event: str, duration_secs: float, **details: Any) -> None:
    if event != private("dispatch", "BACKEND_COMPILE_EVENT"):
        return
    compilation = Compilation(_without_jit(str(details.get("fun_name", "?"))))
    compilation.from_disk, _thread.hit_the_disk = _thread.hit_the_disk, False
    with contextlib.suppress(*_MOVED):
        _describe_from_stack(compilation, sys._getframe(1))
    for watch in tuple(_watches):
        watch.compilations.append(compilation)


def _without_jit(name: str) -> str:
    return name[4:-1] if name.startswith("jit(") else name


def _describe_from_stack(compilation: Compilation, frame: FrameType | None) -> None:
    lowering, call = None, None
    while frame and frame.f_code.co_filename.startswith((_JAX_FOLDER, PACKAGE_FOLDER)):
        name = frame.f_code.co_name
        if name == "compile" and lowering is None:
            lowering = frame.f_locals.get("self")
        elif name == "cache_miss" and call is None:
            call = frame.f_locals
        elif name in _TRANSFORMATIONS and not compilation.transformation:
            compilation.transformation = _TRANSFORMATIONS[name]
        frame = frame.f_back
    compilation.call_site = user_location(skip_libraries=True)

    if call and compilation.name == private("util", "fun_name")(call["fun"]):
        info, kwargs = call["jit_info"], call["kwargs"]
        signature, _ = private("lib", "jax_jit").parse_arguments(
            call["args"],
            tuple(kwargs.values()),
            tuple(kwargs),
            info.static_argnums,
            info.static_argnames,
            private("tree_util", "tracing_registry"),
        )
        trace = call["fun"], private("config", "trace_context")(), info, signature
    else:  # Compiled ahead of time, or a backward pass.
        trace = _cached_traces().get(id(_debug_info(lowering)))  # type: ignore[assignment]
    _describe(compilation, lowering, _function(*trace) if trace else None)


def _debug_info(lowering: Any) -> Any:
    return lowering.compile_args["all_args_info"].debug_info


def _cached_traces() -> dict[int, tuple[Any, Any, Any, Any]]:
    """Maps the id of a traced function's debug info to the arguments of `_function`."""
    traces = {}
    function = context = info = signature = previous = None
    # The cache shows the garbage collector each key's parts and then its value.
    for part in gc.get_referents(private("pjit", "_infer_params_cached")):
        kind = type(part).__name__
        if isinstance(part, weakref.ref):
            function = part()
        elif kind == "PjitInfo":
            info, context = part, previous
        elif kind == "ArgumentSignature":
            signature = part
        elif kind == "InferParamsCacheEntry" and part.pjit_params and function:
            debug_info = part.pjit_params.params["jaxpr"].debug_info
            traces[id(debug_info)] = function, context, info, signature
        previous = part
    return traces


def _describe(
    compilation: Compilation, lowering: Any, function: Function | None
) -> None:
    details, debug_info = lowering.compile_args, _debug_info(lowering)
    compilation.lowering, compilation.function = id(lowering), function
    compilation.definition = debug_info.func_src_info or ""
    avals = details["all_args_info"].in_avals
    names = debug_info.safe_arg_names(len(avals))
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


def _settings(context: Any) -> dict[str, Any]:
    names = private("config", "trace_context_names")()
    values = context if isinstance(context, tuple) else ()
    settings: dict[str, Any] = {}
    for i, (name, value) in enumerate(zip(names, values, strict=False)):
        # Everything from `jax.make_user_context` has the same name.
        earlier = names[:i].count(name)
        settings[f"{name} {earlier + 1}" if earlier else name] = value
    return settings


def _function(fun: Any, context: Any, info: Any, signature: Any) -> Function:
    settings = _settings(context)
    if getattr(fun, "_apply_primitive", False):
        closure = inspect.getclosurevars(fun).nonlocals
        primitive = closure["prim"]
        return Function(
            primitive.name,
            primitive,
            weakref.ref(primitive),
            closure["params"],
            {},
            settings,
        )
    if pmapped := _pmapped(fun):
        return _pmapped_function(*pmapped, settings)

    by_position = len(signature.static_args) - len(signature.static_arg_names)
    count = (
        by_position
        + len(signature.dynamic_arg_treedefs)
        - len(signature.dynamic_arg_names)
    )
    static = {i % count for i in info.static_argnums if -count <= i < count}
    static_names, dynamic_names = _parameter_names(fun, count, static)
    static_names += signature.static_arg_names
    dynamic_names += signature.dynamic_arg_names
    return Function(
        private("util", "fun_name")(fun),
        _code(fun),
        weakref.ref(fun),
        dict(zip(static_names, signature.static_args, strict=True)),
        dict(zip(dynamic_names, signature.dynamic_arg_treedefs, strict=True)),
        settings,
        (*signature.static_arg_names, *signature.dynamic_arg_names),
    )


def _code(fun: Any) -> Any:
    """What the functions made by one `def`, `lambda` or `partial` have in common."""
    return getattr(getattr(fun, "func", fun), "__code__", None)


def _pmapped(fun: Any) -> tuple[Any, Any] | None:
    """Returns what pmap wrapped and its arguments' structure, if `fun` is pmap's."""
    inner = inspect.unwrap(fun)
    if not inspect.isfunction(inner):
        return None
    if inner.__module__ == "jax._src.pmap":
        closure = inspect.getclosurevars(inner).nonlocals
        return closure["fun"], closure["in_tree"]
    return fake_programs.pmapped_by(inner)


def _pmapped_function(wrapped: Any, tree: Any, settings: dict[str, Any]) -> Function:
    positional, keywords = tree.children()
    all_dynamic = range(len(positional.children())), ()
    dynamic, fixed = wrapped.transforms[0][1] if wrapped.transforms else all_dynamic
    count = len(dynamic) + len(fixed)
    static_names, names = _parameter_names(
        wrapped.f, count, {*range(count)} - {*dynamic}
    )
    names += keywords.node_data()[1]
    structures = dict(
        zip(names, [*positional.children(), *keywords.children()], strict=True)
    )
    leaf_names = [
        name + jax.tree_util.keystr(path)
        for name, part in structures.items()
        for path, _ in jax.tree.leaves_with_path(part.unflatten(range(part.num_leaves)))
    ]
    return Function(
        private("util", "fun_name")(wrapped.f),
        _code(wrapped.f),
        weakref.ref(wrapped.f),
        {name: value.val for name, value in zip(static_names, fixed, strict=True)},
        structures,
        settings,
        keywords.node_data()[1],
        private("api_util", "fun_sourceinfo")(wrapped.f),
        leaf_names,
    )


def _parameter_names(
    fun: Any, count: int, static: set[int]
) -> tuple[list[str], list[str]]:
    """Names the static and the other ones of `count` positional arguments."""
    names: list[str] = []
    rest = "args"
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(fun).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), rest)
    names += (f"{rest}[{i}]" for i in range(count - len(names)))
    return (
        [names[i] for i in range(count) if i in static],
        [names[i] for i in range(count) if i not in static],
    )


@contextlib.contextmanager
def _listening(_: object) -> Iterator[None]:
    private("dispatch", "BACKEND_COMPILE_EVENT")
    jax.monitoring.register_event_listener(_on_event)
    jax.monitoring.register_event_duration_secs_listener(_on_duration)
    try:
        yield
    finally:
        with contextlib.suppress(AssertionError, ValueError):  # Cleared meanwhile.
            jax.monitoring.unregister_event_listener(_on_event)
            jax.monitoring.unregister_event_duration_listener(_on_duration)


_LISTENING: SharedPatch[bool] = SharedPatch(_listening)
