"""The values of a dry run's small arrays, which are computed when they are read."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, Self

import numpy as np
import numpy.typing as npt

from faketools._jax.hooks.array_type import StandInArray
from faketools._pod.known.slicing import size_of

MAX_ARRAY_BYTES = 2**20
# A longer chain of values that wait for one another is computed at once, so that a
# loop does not hold all its inputs.
_MAX_WAITING = 64

Data = npt.NDArray[np.generic]

_lock = threading.RLock()


class Recipe(Protocol):
    """Makes numbered results from numbered arguments."""

    def arguments_for(self, result: int) -> Iterable[int]: ...

    def compute(
        self, arguments: Mapping[int, Data], wanted: tuple[int, ...]
    ) -> Mapping[int, Data]:
        """Leaves out the results that turn out to be unknown."""


class Value:
    """The data of one array: either at hand, or one of the results of a call.

    Attributes:
        is_local: Whether only the shards of this host are right.
    """

    def __init__(self, data: Data | None, is_local: bool = False) -> None:
        self._data, self.is_local = data, is_local
        self._call: _Call | None = None
        self._index = 0

    @classmethod
    def derived(
        cls, make: Callable[..., Data | None], *sources: Self, is_local: bool = False
    ) -> "Value":
        """Returns the value of `make(*data)`."""
        recipe = _Function(make, len(sources))
        return results_of(recipe, dict(enumerate(sources)), {0: is_local})[0]

    def get(self) -> Data | None:
        """Returns None if the CPU cannot run a program that it comes from."""
        _compute([self])
        if self._data is not None:
            self._data.flags.writeable = False
        return self._data


class DryArray(StandInArray):
    """An array of a dry run, whose value is None if it cannot be known."""

    value: Value | None


def is_small(aval: object) -> bool:
    return size_of(aval) <= MAX_ARRAY_BYTES


class _Call:
    def __init__(self, recipe: Recipe, arguments: Mapping[int, Value]) -> None:
        self.recipe, self.arguments = recipe, arguments
        earlier = (each._call for each in arguments.values())
        self.waiting: int = 1 + max((c.waiting for c in earlier if c), default=0)


class _Function:
    def __init__(self, make: Callable[..., Data | None], count: int) -> None:
        self._make, self._indices = make, range(count)

    def arguments_for(self, result: int) -> Sequence[int]:
        return self._indices

    def compute(
        self, arguments: Mapping[int, Data], wanted: tuple[int, ...]
    ) -> dict[int, Data]:
        data = self._make(*(arguments[each] for each in self._indices))
        return {} if data is None else {0: np.asarray(data)}


def results_of(
    recipe: Recipe, arguments: Mapping[int, Value], is_local: Mapping[int, bool]
) -> dict[int, Value]:
    """Returns a value for each result that `is_local` has."""
    call, results = _Call(recipe, arguments), {}
    for index, local in is_local.items():
        results[index] = value = Value(None, local)
        value._call, value._index = call, index
    if call.waiting > _MAX_WAITING:
        _compute(results.values())
    return results


def _compute(values: Iterable[Value]) -> None:
    """Runs each call that `values` wait for once, for the results that they need."""
    with _lock:
        pending, wanted = list(values), dict[_Call, dict[int, Value]]()
        while pending:
            value = pending.pop()
            call, index = value._call, value._index
            if call and index not in wanted.setdefault(call, {}):
                wanted[call][index] = value
                pending += (call.arguments[i] for i in call.recipe.arguments_for(index))
        for call in sorted(wanted, key=lambda each: each.waiting):
            recipe, arguments = call.recipe, call.arguments.items()
            known = {i: x._data for i, x in arguments if x._data is not None}
            possible = tuple(
                index
                for index in sorted(wanted[call])
                if all(each in known for each in recipe.arguments_for(index))
            )
            results = recipe.compute(known, possible) if possible else {}
            for index, value in wanted[call].items():
                value._data, value._call = results.get(index), None
