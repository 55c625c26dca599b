"""Digests of arrays and Python values that do not depend on the process.

`hash`, `repr` and pickles all do: they change with the hash seed, with addresses, and
with the order of a set.
"""

import collections
import dataclasses
import enum
import hashlib
import json
import math
import sys
import threading
import types
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from numpy.typing import NDArray

from faketools._asserts.common import leaves
from faketools._asserts.compare import device_copies
from faketools._asserts.placement.attributes import attributes_of, is_own
from faketools._asserts.placement.readable import why_unreadable
from faketools._asserts.placement.sharding_text import (
    devices_of,
    region_text,
    sharding_text,
)
from faketools._jax.tracing import without_derivatives
from faketools._jax.unknowns import Aspect, why_unknown
from faketools._util.first_difference import closure_fields
from faketools._util.text import brief, describe, device_names

STATIC = ".<static>"
ATTRIBUTES = ""  # It adds nothing to the paths of the attributes beneath it.
_OPAQUE = "cannot be looked into: leave it out, or pass its fields"
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_ATOMS = (type(None), int, float, complex, str, bytes, enum.Enum, np.dtype)
_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.Ref, jax.ShapeDtypeStruct)


def array_digest(values: NDArray[np.generic]) -> str:
    """Returns a digest of the elements' bytes, whatever their order in memory."""
    is_padded = values.dtype.char in "gG"  # A long double's spare bytes are arbitrary.
    if is_padded or values.dtype.kind in "OT":  # These hold pointers.
        return _text_digest(repr(values.tolist()))
    return _digest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def _text_digest(text: str) -> str:
    return _digest(text.encode(errors="backslashreplace"))


def _digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


class Node(NamedTuple):
    """One value, with the digests of its parts in their place.

    Attributes:
        text: What a message shows.
        content: What is compared besides the text and the parts.
        parts: The digest of each part, by what the part adds to a path.
        is_container: Whether users see the parts as leaves of their own.
    """

    text: str
    content: str
    parts: dict[str, str]
    is_container: bool


class Summary:
    """A tree reduced to digests, so that two hosts can find where theirs differ.

    Attributes:
        root: Equal on two hosts if all is equal, apart from `shards`.
        nodes: The node behind each digest.
        shards: For each array that spans hosts, by path: its type, and the digests
            of this host's copies of each region that has more than one copy.
        unreadable: The path, type and trouble of each leaf that cannot be checked.
        has_values: Whether a leaf is a plain value or an array of this host's own.
        spans_hosts: Whether a leaf is an array that spans hosts.
    """

    def __init__(self, tree: object) -> None:
        self.nodes: dict[str, Node] = {}
        self.shards: dict[str, tuple[str, dict[str, list[str]]]] = {}
        self.unreadable: list[tuple[str, str, str]] = []
        self.has_values = self.spans_hosts = False
        # Holding each object keeps its id from being used again.
        self._seen: dict[int, tuple[object, str]] = {}
        self._cycle = self._store(Node("a reference to itself", "", {}, False))
        self.root = self._add(tree, "", in_tree=True)

    def _add(self, value: object, path: str, *, in_tree: bool) -> str:
        """Returns a value's digest. `in_tree` is false in leaves and static data."""
        is_new = id(value) not in self._seen
        if is_new:
            self._seen[id(value)] = value, self._cycle
        elif not in_tree:
            return self._seen[id(value)][1]
        node = self._tree_node(value, path) if in_tree else self._node(value, path)
        digest = self._store(self._with_attributes(node, value, path))
        if is_new:
            self._seen[id(value)] = value, digest
        return digest

    def _with_attributes(self, node: Node, value: object, path: str) -> Node:
        """Adds what an object holds beside its items, fields or children."""
        parts = {
            key: self._add(attribute, path + key, in_tree=False)
            for key, attribute in attributes_of(value).items()
            if key not in node.parts
        }
        if not parts:
            return node
        rest = self._store(Node("attributes", "", parts, node.is_container))
        return node._replace(parts=node.parts | {ATTRIBUTES: rest})

    def _store(self, node: Node) -> str:
        digest = _text_digest(json.dumps(node, sort_keys=True))
        self.nodes[digest] = node
        return digest

    def _tree_node(self, value: object, path: str) -> Node:
        if node := self._pytree_node(value, path, in_tree=True):
            return node
        spans_hosts = _spans_hosts(value)
        self.spans_hosts |= spans_hosts
        self.has_values |= not (spans_hosts or leaves.is_structure(value))
        node = self._node(value, path)
        if isinstance(value, jax.ShapeDtypeStruct):
            self.unreadable.append((path, node.text, "has no values"))
        elif isinstance(value, _LOCKS):
            self.unreadable.append((path, describe(value), _OPAQUE))
        return node

    def _pytree_node(self, value: object, path: str, *, in_tree: bool) -> Node | None:
        # JAX objects to an iterator as a leaf.
        if isinstance(value, Iterator) or (found := leaves.children(value)) is None:
            return None
        children, (kind, static) = found
        parts = {
            key: self._add(child, path + key, in_tree=in_tree)
            for key, child in children.items()
        }
        if static is not None and kind is not dict:  # A dict's keys are in the paths.
            parts[STATIC] = self._add(static, path + STATIC, in_tree=False)
        return Node(describe(value), kind.__qualname__, parts, True)

    def _node(self, value: object, path: str) -> Node:
        holds_more = isinstance(value, np.ma.MaskedArray) or (
            isinstance(value, np.ndarray) and value.dtype.kind == "O"
        )
        if isinstance(value, _ARRAYS) and not holds_more:
            return self._array_node(without_derivatives(value), path)
        if isinstance(value, _ATOMS):
            return Node(brief(value), _text_digest(repr(value)), {}, False)
        if isinstance(value, _LOCKS):  # It has no value that could differ.
            return Node(_name(value), "", {}, False)
        name = _importable_name(value)
        if name and not (isinstance(value, types.FunctionType) and is_own(value)):
            return Node(name, "", {}, False)
        if isinstance(value, jax.Device):
            return Node(device_names([value]), "", {}, False)
        if isinstance(value, Set):
            items = sorted(self._add(x, path, in_tree=False) for x in value)
            text = f"{{{', '.join(sorted(map(brief, value))[:8])}}}"
            return Node(text, _text_digest(repr(items)), {}, False)
        is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
        if not (is_record or isinstance(value, Mapping | tuple | list)) and (
            node := self._pytree_node(value, path, in_tree=False)
        ):
            return node
        text = name or _name(value)
        try:
            fields = dict(self._fields(value, path))
        except Exception:  # An open file, a generator or the like cannot be pickled.
            self.unreadable.append((path, describe(value), _OPAQUE))
            return Node(text, "", {}, False)
        parts = {k: self._add(x, path + k, in_tree=False) for k, x in fields.items()}
        code = _code_digest(value) if callable(value) else ""
        return Node(text, code, parts, is_record and not callable(value))

    def _fields(self, value: object, path: str) -> Iterator[tuple[str, object]]:
        if isinstance(value, type):
            return
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            yield from ((f".{name}", getattr(value, name, None)) for name in names)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                plain = isinstance(key, _ATOMS)
                name = repr(key) if plain else self._add(key, path, in_tree=False)
                yield f"[{name}]", item
            if isinstance(value, collections.OrderedDict):
                yield ".keys()", list(value)
        elif isinstance(value, tuple | list):
            yield from ((f"[{i}]", item) for i, item in enumerate(value))
        elif isinstance(value, np.ma.MaskedArray):
            yield ".data", value.data
            yield ".mask", np.ma.getmaskarray(value)
        elif isinstance(value, np.ndarray):
            yield ".tolist()", value.tolist()
        elif isinstance(value, PyTreeDef):
            yield STATIC, value.node_data()
            yield ".children", value.children()
        elif isinstance(value, types.FunctionType):
            yield ".__defaults__", (value.__defaults__, value.__kwdefaults__)
            yield from closure_fields(value).items()
        elif callable(value) and hasattr(value, "__wrapped__"):
            yield ".__wrapped__", value.__wrapped__
        else:
            yield from _pickled_state(value).items()

    def _array_node(self, array: object, path: str) -> Node:
        text = describe(array)
        if isinstance(array, jax.ShapeDtypeStruct):
            return Node(text, str(getattr(array.sharding, "spec", "")), {}, False)
        unknown = why_unknown(array, Aspect.VALUES) or why_unknown(array, Aspect.COPIES)
        if problem := why_unreadable(array) or unknown:
            self.unreadable.append((path, text, problem))
            return Node(text, "", {}, False)
        if isinstance(array, jax.Array) and _spans_hosts(array):
            return self._spanning_node(array, path)
        values = _whole(array if isinstance(array, jax.Array) else np.asarray(array))
        if values is None:
            problem = "has no single value: its copies on that host's devices differ"
            self.unreadable.append((path, text, problem))
            return Node(text, "", {}, False)
        return Node(text, array_digest(values), {}, False)

    def _spanning_node(self, array: jax.Array, path: str) -> Node:
        sharding = array.sharding
        held = math.prod(sharding.shard_shape(array.shape)) * sharding.num_devices
        if held > array.size:
            regions = {
                region_text(region): [array_digest(c.value) for c in copies]
                for region, copies in device_copies.read(array).items()
            }
            self.shards[path] = describe(array), regions
        order = _text_digest(repr([device.id for device in devices_of(sharding)]))
        return Node(f"{describe(array)} as {sharding_text(sharding)}", order, {}, False)


def _spans_hosts(value: object) -> bool:
    value = without_derivatives(value)
    if isinstance(value, jax.core.Tracer) or not isinstance(value, jax.Array):
        return False
    return not value.is_fully_addressable


def _whole(array: jax.Array | NDArray[np.generic]) -> NDArray[np.generic] | None:
    """Returns a local array's value, or None if its devices disagree about it."""
    parts = device_copies.read(array)
    if any(len(copies) > 1 for copies in parts.values()):
        return None
    first = next(iter(parts.values()))[0].value
    if len(parts) == 1:
        return first
    values = np.empty(array.shape, first.dtype)
    for region, (copy,) in parts.items():
        values[tuple(slice(*ends) for ends in region)] = copy.value
    return values


def _importable_name(value: object) -> str | None:
    """Returns the name of a module, or of a function or class at a module's top."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    if not callable(value):
        return None
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    if getattr(sys.modules.get(str(module)), str(name), None) is value:
        return f"{module}.{name}"
    return None


def _name(value: object) -> str:
    name = getattr(value, "__qualname__", None) if callable(value) else None
    return name if isinstance(name, str) else type(value).__qualname__


def _code_digest(value: object) -> str:
    """Tells apart two lambdas, or other functions that share a name."""
    if isinstance(value, types.FunctionType):
        return _code_digest(value.__code__)
    if isinstance(value, types.CodeType):
        constants = list(map(_code_digest, value.co_consts))
        return _text_digest(repr((value.co_code, value.co_names, constants)))
    if isinstance(value, tuple | frozenset):  # As constants of the code.
        items = list(map(_code_digest, value))
        return _text_digest(repr(items if isinstance(value, tuple) else sorted(items)))
    return repr(value) if isinstance(value, _ATOMS) else ""


def _pickled_state(value: object) -> dict[str, object]:
    """Returns what `pickle` would save of an object, by attribute where it can."""
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return {".<name>": reduced}
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    fields: dict[str, object] = {
        ".<arguments>": [each for each in arguments or () if each is not type(value)]
    }
    if isinstance(state, dict):
        fields |= {f".{name}": field for name, field in state.items()}
    else:
        fields[".<state>"] = state
    return fields | {".<items>": list(items or ()), ".<pairs>": dict(pairs or ())}
