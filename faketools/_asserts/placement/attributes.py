"""Finds the attributes of an object, which its items or its fields may not cover."""

import enum
import inspect
import sys
import types
from collections.abc import Iterator, Mapping, Set
from dataclasses import is_dataclass

import jax
import numpy as np

from faketools._util.frames import is_users

# Types that are compared by their contents, and whose subclasses can hold more.
_CONTENTS = (Mapping, Set, list, tuple, str, bytes, int, float, complex, np.ndarray)


def is_own(definition: object) -> bool:
    """Whether a module, a class or a function is the user's, and not a library's."""
    module = definition
    if not isinstance(definition, types.ModuleType):
        module = sys.modules.get(getattr(definition, "__module__", ""))
    if file := getattr(module, "__file__", None):
        return is_users(file)
    # What came to a host by value may be of a module that is not imported there.
    return module is None or getattr(module, "__name__", "") == "__main__"


def attributes_of(value: object) -> dict[str, object]:
    """Returns attributes by what they add to a path, such as `.seed`."""
    kind = type(value)
    if isinstance(value, type | types.ModuleType):
        found = _settings(value)
    elif isinstance(value, types.FunctionType):
        found = dict(vars(value)) if is_own(value) else {}
    elif isinstance(value, enum.Enum):
        found = {}
    elif is_own(kind):
        found = _settings(kind) | _stored(value)
    elif _pickles_its_attributes(value):
        found = _stored(value)
    else:
        found = {}
    return {f".{name}": attribute for name, attribute in found.items()}


def _pickles_its_attributes(value: object) -> bool:
    """Whether a library's container does. One that does not may keep caches in them."""
    is_container = (
        isinstance(value, _CONTENTS)
        or is_dataclass(value)
        or not (isinstance(value, Iterator) or jax.tree_util.all_leaves([value]))
    )
    return is_container and not inspect.isfunction(type(value).__reduce__)


def _stored(value: object) -> dict[str, object]:
    """Returns what an instance holds, less what its `__getstate__` leaves out."""
    try:
        state = value.__getstate__()
    except Exception:  # It refuses to be pickled, but its attributes can be read.
        state = ()
    if not isinstance(state, dict):
        state = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def _settings(owner: type | types.ModuleType) -> dict[str, object]:
    """Returns the public data in the user's module, or class and its bases."""
    owners = owner.__mro__[::-1] if isinstance(owner, type) else (owner,)
    return {
        name: value
        for each in filter(is_own, owners)
        for name, value in vars(each).items()
        if not (
            name.startswith("_")
            or isinstance(value, types.ModuleType)
            or hasattr(type(value), "__get__")  # A method or a property.
            or (callable(value) and not (isinstance(value, type) and is_own(value)))
        )
    }
