"""Reads the Python functions that a compiled program calls on the host."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType

import jax

# The parameters by which Pallas's interpreter is told of another device.
_OTHER_DEVICE = ("dst_device_id", "target_device_id")
# These put closures of their own around a callback.
_WRAPPING_MODULES = (
    "jax.",
    "faketools._jax.",
    "faketools._mesh.lowering",
    "faketools._asserts.compare.traced.runtime_checks",
)


def host_callbacks(executable: object) -> Sequence[object]:
    """Takes JAX's own executable, which a `Compiled` holds."""
    parts = getattr(executable, "_unloaded_executable", None)
    return getattr(parts, "host_callbacks", ())


def functions_behind(callback: object) -> list[Callable[..., object]]:
    """Returns the functions outside JAX that one of `host_callbacks` wraps."""
    held = (getattr(each, "callback_func", each) for each in _held(callback, set()))
    return [
        each
        for each in held
        if isinstance(each, FunctionType | MethodType) and not _is_a_wrapper(each)
    ]


def interprets_remote_kernel(compiled: jax.stages.Compiled) -> bool:
    """Whether a Pallas kernel copies or signals between devices, through callbacks."""
    held = _held(list(host_callbacks(compiled._executable)), set())
    return any(map(_names_other_device, held))


def _names_other_device(callback: object) -> bool:
    function, in_tree = (
        getattr(callback, a, None) for a in ("callback_func", "in_tree")
    )
    module = getattr(getattr(function, "func", function), "__module__", None)
    if not (function and in_tree and str(module).startswith("jax._src.pallas.")):
        return False
    args, kwargs = jax.tree.unflatten(in_tree, range(in_tree.num_leaves))
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    return any(given.get(name) is not None for name in _OTHER_DEVICE)


def _is_a_wrapper(function: FunctionType | MethodType) -> bool:
    return str(function.__module__).startswith(_WRAPPING_MODULES)


def _held(value: object, seen: set[int]) -> Iterator[object]:
    """Looks through the closures that JAX has put around a callback."""
    if id(value) in seen:
        return
    seen.add(id(value))
    parts: list[object] = []
    if type(value) is list or type(value) is dict:
        parts += value.values() if isinstance(value, dict) else value
    elif isinstance(value, FunctionType) and _is_a_wrapper(value):
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                parts.append(cell.cell_contents)
    elif isinstance(value, FunctionType) or type(value).__name__ == "_FlatCallback":
        yield value
    for part in parts:
        yield from _held(part, seen)
