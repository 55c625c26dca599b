"""Reads the Python functions that a compiled program calls on the host."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax

# The parameters by which Pallas's interpreter is told of another device.
_OTHER_DEVICE = ("dst_device_id", "target_device_id")


class Callback(NamedTuple):
    function: Callable[..., object]
    in_tree: jax.tree_util.PyTreeDef
    """The structure of its `(args, kwargs)`."""


def host_callbacks(executable: object) -> Sequence[object]:
    """Takes JAX's own executable, which a `Compiled` holds."""
    parts = getattr(executable, "_unloaded_executable", None)
    return getattr(parts, "host_callbacks", ())


def interprets_remote_kernel(compiled: jax.stages.Compiled) -> bool:
    """Whether a Pallas kernel copies or signals between devices, through callbacks."""
    for wrapper in host_callbacks(compiled._executable):
        for function, in_tree in _inside(wrapper, set()):
            module = getattr(getattr(function, "func", function), "__module__", None)
            if not str(module).startswith("jax._src.pallas."):
                continue
            args, kwargs = jax.tree.unflatten(in_tree, range(in_tree.num_leaves))
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            if any(given.get(name) is not None for name in _OTHER_DEVICE):
                return True
    return False


def _inside(wrapper: object, seen: set[int]) -> Iterator[Callback]:
    """Finds the callback in the closures that JAX has put around it."""
    if type(wrapper).__name__ == "_FlatCallback":
        yield Callback(*(getattr(wrapper, a) for a in ("callback_func", "in_tree")))
    elif inspect.isfunction(wrapper) and id(wrapper) not in seen:
        seen.add(id(wrapper))
        for cell in wrapper.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                yield from _inside(cell.cell_contents, seen)
