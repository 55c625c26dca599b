"""Gives each replica its own version of the calling thread's `threading.local` state.

Real JAX runs a map's body once, in the caller's thread. Libraries rely on that: they
keep the current module, its parameters or a counter of names in thread-local objects.
So every replica starts from the caller's state, sees no other replica's changes, and
the caller is left with the changes of one replica.

Objects are not copied, since libraries compare them by identity. Only one replica runs
at a time, so their contents are instead swapped in place between turns.
"""

import collections
import contextlib
import gc
import itertools
import operator
import pickle
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

Attributes = list[tuple[threading.local, dict[str, object]]]

# Larger NumPy arrays are taken to be data, and are not compared at every turn.
MAX_ARRAY_SIZE = 1024
_UNSET = object()
_PLAIN = (str, int, float, bool, bytes, type(None))
_SEQUENCES = (list, collections.deque, set)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
# What the objects of these packages hold is no state of a model.
_OPAQUE = sys.stdlib_module_names | {"faketools", "jax", "jaxlib", "numpy", "_pytest"}


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


class _LocalFinder:
    """Lists the live `threading.local` objects, seldom by searching the heap.

    Each instance holds a reference to its class. So while the reference counts of the
    classes stay as they were, and no known instance has died, there is no new one.
    """

    def __init__(self) -> None:
        self._known: tuple[object, list[weakref.ref[threading.local]]] = None, []

    def __call__(self) -> list[threading.local]:
        counts = [
            (id(kind), sys.getrefcount(kind))
            for kind in _with_subclasses(threading.local)
        ]
        last_counts, references = self._known
        found = [local for each in references if (local := each()) is not None]
        if counts != last_counts or len(found) < len(references):
            found = [
                each
                for each in gc.get_objects()
                if issubclass(type(each), threading.local)
                and _package_of(type(each)) != "faketools"
            ]
            self._known = counts, list(map(weakref.ref, found))
        return found


_live_locals = _LocalFinder()


def _attributes_of(local: threading.local) -> dict[str, object]:
    """On first use in a thread this runs the object's `__init__`, which may raise."""
    with contextlib.suppress(Exception):
        return cast(
            dict[str, object], threading.local.__getattribute__(local, "__dict__")
        )
    return {}


def attributes_in_this_thread() -> Attributes:
    return [(local, _attributes_of(local).copy()) for local in _live_locals()]


def set_in_this_thread(attributes: Attributes) -> None:
    for local, wanted in attributes:
        own = _attributes_of(local)
        own.clear()
        own.update(wanted)


class _Mapping:
    """A dict, or the attributes of an object. It runs no code of a subclass."""

    def __init__(self, mapping: dict[object, object]) -> None:
        ordered = isinstance(mapping, collections.OrderedDict)
        self._base: type[dict[object, object]]
        self._base = collections.OrderedDict if ordered else dict
        self._mapping = mapping
        self.views = self._base.keys(mapping), self._base.values(mapping)

    def read(self) -> list[object]:
        return [*self.views[0], *self.views[1]]

    def write(self, contents: Sequence[object]) -> None:
        half = len(contents) // 2
        self._base.clear(self._mapping)
        for key, value in zip(contents[:half], contents[half:], strict=True):
            self._base.__setitem__(self._mapping, key, value)


class _Sequence:
    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence
        self._add = sequence.update if type(sequence) is set else sequence.extend
        self.views = (sequence,)

    def read(self) -> list[object]:
        return list(self._sequence)

    def write(self, contents: Sequence[object]) -> None:
        self._sequence.clear()
        self._add(contents)


class _Slots:
    """The `__slots__` of an object."""

    views = ()

    def __init__(self, owner: object, slots: list[types.MemberDescriptorType]) -> None:
        self.owner, self._slots = owner, slots

    def read(self) -> list[object]:
        contents = [_UNSET] * len(self._slots)
        for i, slot in enumerate(self._slots):
            with contextlib.suppress(AttributeError):
                contents[i] = slot.__get__(self.owner)
        return contents

    def write(self, contents: Sequence[object]) -> None:
        for slot, old, new in zip(self._slots, self.read(), contents, strict=True):
            if new is not _UNSET:
                slot.__set__(self.owner, new)
            elif old is not _UNSET:
                slot.__delete__(self.owner)


class _Hidden:
    """State that an object keeps in C: a random generator's, or an array's numbers."""

    def __init__(self, get: Callable[[], object], put: Callable[..., object]) -> None:
        self._get, self._put = get, put
        # Contents are compared by identity, so equal states must be one object.
        self._states: dict[bytes, bytes] = {}
        self.views = (self,)

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[object]:
        state = pickle.dumps(self._get())
        yield self._states.setdefault(state, state)

    def read(self) -> list[object]:
        return list(self)

    def write(self, contents: Sequence[object]) -> None:
        self._put(pickle.loads(cast(bytes, contents[0])))


def _hidden_state(value: object) -> _Hidden | None:
    if type(value) is random.Random:
        return _Hidden(value.getstate, value.setstate)
    if type(value) is np.random.RandomState:
        return _Hidden(lambda: value.get_state(legacy=False), value.set_state)
    if type(value) is np.random.Generator:
        bits = value.bit_generator
        return _Hidden(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if (
        type(value) is np.ndarray
        and value.nbytes > 0
        and value.size <= MAX_ARRAY_SIZE
        and value.flags.writeable
        and not value.dtype.hasobject
    ):
        return _Hidden(value.tobytes, lambda data: _fill(value, data))
    return None


def _fill(array: NDArray[np.generic], data: bytes) -> None:
    array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


_Container = _Mapping | _Sequence | _Slots | _Hidden


def _slots_of(kind: type) -> list[types.MemberDescriptorType]:
    return [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _containers_of(value: object) -> list[_Container]:
    """Returns the mutable parts of one object."""
    kind = type(value)
    if kind in _SEQUENCES:
        return [_Sequence(value)]
    if hidden := _hidden_state(value):
        return [hidden]
    opaque = _package_of(kind) in _OPAQUE and kind is not types.SimpleNamespace
    found: list[_Container] = []
    if not (opaque or issubclass(kind, type | types.ModuleType | threading.local)):
        with contextlib.suppress(AttributeError, TypeError):
            found.append(_Mapping(object.__getattribute__(value, "__dict__")))
        if slots := _slots_of(kind):
            found.append(_Slots(value, slots))
        # What has a lock is shared with other threads, whose changes must stay.
        if any(issubclass(type(x), _LOCKS) for each in found for x in each.read()):
            return []
    if issubclass(kind, dict) and isinstance(value, dict):
        found.append(_Mapping(value))
    return found


def _reachable(roots: Iterable[object]) -> list[tuple[_Container, list[object]]]:
    """Returns the containers that `roots` lead to, each with its contents."""
    pending, seen, found = list(roots), set(), []
    while pending:
        value = pending.pop()
        if type(value) in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), tuple) and isinstance(value, tuple):
            pending.extend(tuple.__iter__(value))
        for container in _containers_of(value):
            found.append((container, contents := container.read()))
            pending.extend(contents)
    return found


def _identical(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class ThreadState:
    """The calling thread's state, for the replicas of one call of a map."""

    def __init__(self) -> None:
        self.attributes = [pair for pair in attributes_in_this_thread() if pair[1]]
        self._start = _reachable(x for _, own in self.attributes for x in own.values())
        containers = [container for container, _ in self._start]
        self._views = [view for container in containers for view in container.views]
        self._slotted = [each.owner for each in containers if isinstance(each, _Slots)]
        self._replica: int | None = None
        # For each replica, what it has put into containers, by their place in `_start`.
        self._changes: dict[int | None, dict[int, list[object]]] = {}
        self._at_start = self._at_switch = self._summary()

    def _summary(self) -> tuple[list[int], list[object]]:
        """All contents at once, read with no loop in Python."""
        contents = list(itertools.chain.from_iterable(self._views))
        return list(map(len, self._views)), contents + gc.get_referents(*self._slotted)

    def switch_to(self, replica: int) -> None:
        """Puts away what the last replica has changed, and restores this one's."""
        if replica == self._replica:
            return
        sizes, contents = self._summary()
        if sizes != self._at_switch[0] or not _identical(contents, self._at_switch[1]):
            self._changes[self._replica] = {
                i: now
                for i, (container, start) in enumerate(self._start)
                if not _identical(now := container.read(), start)
            }
        old, new = (self._changes.get(each, {}) for each in (self._replica, replica))
        for i in old.keys() | new.keys():
            container, start = self._start[i]
            container.write(new.get(i, start))
        self._replica = replica
        self._at_switch = self._summary() if new else self._at_start
