"""Finds where two values differ, when their short `repr`s would read the same."""

import contextlib
import dataclasses
import functools
import os
import types
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from faketools._util.text import around_difference, brief, clip, describe, show

_Fields = dict[str, object]
_ABSENT = object()
_ATOMS = (str, bytes, int, float, complex, type, types.ModuleType, np.generic)
_OPEN = (types.FunctionType, functools.partial, dict, list, tuple)


class Difference(NamedTuple):
    """A field, such as `.optimizer['rate']`, and what each side has there.

    The path is empty for the values themselves. If nothing tells the two sides apart
    but that they are two objects, `by_identity` is true and `left` equals `right`.
    """

    path: str
    left: str
    right: str
    by_identity: bool = False

    def text(self, between: str = " vs ") -> str:
        sides = f"{self.left}{between}{self.right}"
        if self.by_identity:
            sides = f"two objects that differ only by identity: {self.left}"
        return f"{clip(self.path)}: {sides}" if self.path else sides


def equal(a: object, b: object) -> bool:
    """Returns `a == b`, or False where that has no single answer, as with arrays."""
    try:
        return a is b or bool(a == b)
    except (TypeError, ValueError):
        return False


def first_difference(a: object, b: object) -> Difference:
    """Says where two unequal values, or two unequal tree structures, differ.

    It looks inside containers, dataclasses, plain objects, partials and closures. A
    field whose value differs is preferred to one that differs only by identity.
    """
    by_identity = None
    # Holding the objects keeps their ids from being used again.
    seen: dict[tuple[int, int], object] = {}
    # A better path for a pair that is still on the stack.
    known_as: dict[tuple[int, int], str] = {}
    stack = [("", a, b)]
    while stack:
        path, x, y = stack.pop()
        if (pair := (id(x), id(y))) in seen:
            continue
        seen[pair], path = (x, y), known_as.get(pair, path)
        if isinstance(x, PyTreeDef) and isinstance(y, PyTreeDef):
            if _node_type(x) is not _node_type(y):
                return _contrast(path, x, y)
            nodes = seen[pair] = _rebuilt(x), _rebuilt(y), x, y
            ours, theirs = _node_fields(x, nodes[0]), _node_fields(y, nodes[1])
            # Static data is a bare tuple, but the node's attributes have names.
            for name, u, v in _unequal(_fields(nodes[0]), _fields(nodes[1])):
                known_as.setdefault((id(u), id(v)), path + name)
        elif type(x) is not type(y) or not _same_kind(x, y):
            difference = _contrast(path, x, y)
            if not difference.by_identity:
                return difference
            by_identity = by_identity or difference
            continue
        else:
            ours, theirs = _fields(x), _fields(y)
        inside = [(path + name, u, v) for name, u, v in _unequal(ours, theirs)]
        if not inside or _is_equal_only_to_itself(x):
            difference = _contrast(path, x, y)
            if not inside and not difference.by_identity:
                return difference
            by_identity = by_identity or Difference(path, _name(x), _name(x), True)
        stack += reversed(inside)
    return by_identity or _contrast("", a, b)


def holds_arrays(value: object, depth: int = 6) -> bool:
    """Whether an object keeps arrays in its attributes. Functions are not opened."""
    if isinstance(value, np.ndarray | jax.Array):
        return True
    if not depth or isinstance(value, (*_ATOMS, types.FunctionType, functools.partial)):
        return False
    return any(holds_arrays(part, depth - 1) for part in _fields(value).values())


def captured_arrays(function: object) -> Iterator[tuple[str, object]]:
    """Yields the arrays in a closure or a partial, at any nesting, with their paths.

    Pytrees are opened too, but no other object: it may have nothing to do with a model.
    """
    pending = [("", function)]
    seen: dict[int, object] = {}
    while pending:
        path, value = pending.pop()
        if id(value) in seen or isinstance(value, _ATOMS):
            continue
        seen[id(value)] = value
        if isinstance(value, np.ndarray | jax.Array):
            yield path, value
        elif isinstance(value, _OPEN) or _wraps(value):
            pending += [(path + name, part) for name, part in _fields(value).items()]
        else:
            flat = jax.tree.leaves_with_path(value)
            pending += [(path + jax.tree_util.keystr(key), part) for key, part in flat]


def closure_fields(function: types.FunctionType) -> _Fields:
    """Returns the variables that a function has captured, as `.<closure>.name`."""
    found: _Fields = {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    for name, cell in cells:
        with contextlib.suppress(ValueError):  # Not assigned yet.
            found[f".<closure>.{name}"] = cell.cell_contents
    return found


def _wraps(value: object) -> bool:
    return callable(value) and hasattr(value, "__wrapped__")


def _unequal(ours: _Fields, theirs: _Fields) -> Iterator[tuple[str, object, object]]:
    for name in {**ours, **theirs}:
        x, y = ours.get(name, _ABSENT), theirs.get(name, _ABSENT)
        if hasattr(x, "shape") or hasattr(y, "shape"):
            if x is not y:
                yield name, x, y
        elif not equal(x, y):
            yield name, x, y


def _is_equal_only_to_itself(value: object) -> bool:
    method: object = type(value).__eq__
    return method is object.__eq__


def _same_kind(a: object, b: object) -> bool:
    """Whether the fields of two objects of one type are worth comparing."""
    if isinstance(a, types.FunctionType) and isinstance(b, types.FunctionType):
        return a.__code__ == b.__code__
    if hasattr(a, "__wrapped__"):
        return _name(a) == _name(b)
    return not isinstance(a, (*_ATOMS, Set, np.ndarray, jax.Array))


def _fields(value: object) -> _Fields:
    """Returns the parts of a value, by the text that each adds to a path."""
    if isinstance(value, Mapping) and not dataclasses.is_dataclass(value):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, tuple | list):
        return _items(value)
    if isinstance(value, types.FunctionType):
        return {
            ".__defaults__": value.__defaults__,
            ".__kwdefaults__": value.__kwdefaults__,
            **closure_fields(value),
        }
    if isinstance(value, functools.partial):
        names = ["func", "args", "keywords"]
    elif isinstance(value, types.MethodType):
        names = ["__func__", "__self__"]
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.compare]
    elif hasattr(value, "__wrapped__"):
        names = ["__wrapped__"]
    else:
        names = list(getattr(value, "__dict__", ()))
        for cls in type(value).__mro__:
            slots = vars(cls).items()
            names += [n for n, s in slots if isinstance(s, types.MemberDescriptorType)]
    return {f".{name}": getattr(value, name, _ABSENT) for name in names}


def _items(items: tuple[object, ...] | list[object]) -> _Fields:
    if names := getattr(items, "_fields", None):
        return {f".{name}": item for name, item in zip(names, items, strict=True)}
    found: _Fields = {}
    for i, item in enumerate(items):
        match item:
            case tuple([str(name), value]) if f"[{name!r}]" not in found:
                found[f"[{name!r}]"] = value  # Static data often lists (name, value).
            case _:
                found[f"[{i}]"] = item
    return found


def _node_type(structure: PyTreeDef) -> type | None:
    data = structure.node_data()
    return None if data is None else data[0]


def _rebuilt(structure: PyTreeDef) -> object:
    """Returns a tree of this structure, or None if its classes want real leaves."""
    try:
        return structure.unflatten([_ABSENT] * structure.num_leaves)
    except Exception:
        return None


def _node_fields(structure: PyTreeDef, node: object) -> _Fields:
    children = structure.children()
    names = [f"[{i}]" for i in range(len(children))]
    if node is not None:
        flat = jax.tree.leaves_with_path(node, lambda child: child is not node)
        names = [jax.tree_util.keystr(path) for path, _ in flat]
    fields: _Fields = dict(zip(names, children, strict=False))
    data = structure.node_data()
    if data and data[0] is not dict:
        fields[".<static>"] = data[1]
    return fields


def _name(value: object) -> str:
    """Describes a value without its address, which tells a reader nothing."""
    if value is _ABSENT:
        return "absent"
    if isinstance(value, PyTreeDef):
        kind = _node_type(value)
        if kind is None or kind is type(None):
            return "a leaf" if kind is None else "None"
        return f"{kind.__name__} of {len(value.children())}"
    if isinstance(value, functools.partial):
        return f"partial({_name(value.func)})"
    if callable(value) and isinstance(name := getattr(value, "__qualname__", 0), str):
        return clip(name, 80)
    method: object = type(value).__repr__
    if method is object.__repr__ or " at 0x" in repr(value):
        return f"a {type(value).__qualname__}"
    return show(value) if isinstance(value, np.ndarray | jax.Array) else brief(value)


def _contrast(path: str, a: object, b: object) -> Difference:
    """Words two values that are not taken apart, with as much detail as they need."""
    for words in _name, _in_full, _origin:
        left, right = words(a), words(b)
        if left != right:
            return Difference(
                path, *around_difference(left, right, before=40, limit=120)
            )
    if isinstance(a, float | np.floating) and a != a:
        return Difference(path, "nan", "another nan")
    if type(a) is not type(b):
        name = f"the class {type(a).__qualname__}"
        return Difference(path, name, name, True)
    return Difference(path, _name(a), _name(b), True)


def _in_full(value: object) -> str:
    if isinstance(value, np.ndarray | jax.Array):
        # A tracer or a deleted array has no values to show.
        with contextlib.suppress(TypeError, RuntimeError):
            return f"{describe(value)} {np.asarray(value).tolist()}"
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    text = "" if isinstance(value, PyTreeDef) else repr(value)
    return "" if " at 0x" in text and not isinstance(value, str) else text


def _origin(value: object) -> str:
    """Tells apart two functions or classes of one name."""
    if code := getattr(value, "__code__", None):
        instructions = hash((code.co_code, code.co_consts, code.co_names)) % 16**4
        place = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
        return f"{_name(value)} at {place} (code {instructions:04x})"
    kind = value if isinstance(value, type) else type(value)
    return f"{_name(value)} ({kind.__module__}.{kind.__qualname__})"
