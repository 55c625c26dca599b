"""The record of a run: its operations, and the values that flow between them."""

import dataclasses
import pickle
import tempfile
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax

from faketools._asserts.compare.device_copies import Copy, Region
from faketools._equivalence.results import Leaf
from faketools._programs.places import Place

_IN_MEMORY = 32 << 20
_ON_DISK = 4 << 30
_MAX_VALUES = 200_000


class TooLarge(BaseException):
    """Ends a recorded run. No `except Exception` in the user's code may stop it."""


class Kind(NamedTuple):
    """What an operation does."""

    name: str
    # Whether equal inputs may give other results: a shard_map, a kernel, a callback.
    is_opaque: bool = False
    # Its static parameters.
    settings: Hashable = None
    # The spacing of the coarsest floats inside it.
    precision: float = 0.0
    # The call of a shard_map, and the part of its body that autodiff has put here.
    call: object = None
    part: object = None


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    number: int
    kind: Kind
    place: Place
    inputs: Sequence["Value"]
    outputs: list["Value"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    type: str
    shape: tuple[int, ...]
    # The spacing of the coarsest floats that it was computed from.
    precision: float
    producer: Operation | None = None
    # For an argument that nothing was seen to compute, its name and the call.
    argument: str = ""
    # Whether devices hold different copies of it.
    has_drifted: bool = False
    mesh: jax.sharding.Mesh | None = None
    # If it is a scan's stacked output, the value of each turn.
    turns: Sequence["Value"] = ()


class Graph:
    """Values go to a temporary file, which bounds the memory that they take."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.results: dict[str, Value] = {}
        # Whether the run ended where it read a value that `fake_mesh` does not know.
        self.is_cut_short = False
        # What jitted calls returned and no later call was given.
        self.unused: dict[Value, None] = {}
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._index: dict[
            Value, tuple[int, float, dict[Region, list[list[jax.Device]]]]
        ] = {}

    def close(self) -> None:
        self._file.close()

    def add(self, kind: Kind, place: Place, inputs: Sequence[Value]) -> Operation:
        self.operations.append(Operation(len(self.operations), kind, place, inputs))
        return self.operations[-1]

    def store(self, value: Value, leaf: Leaf) -> None:
        offset = self._file.seek(0, 2)
        if offset > _ON_DISK or len(self._index) > _MAX_VALUES:
            raise TooLarge
        devices = {r: [c.devices for c in copies] for r, copies in leaf.parts.items()}
        arrays = [copy.value for copies in leaf.parts.values() for copy in copies]
        pickle.dump(arrays, self._file, pickle.HIGHEST_PROTOCOL)
        self._index[value] = offset, leaf.precision, devices

    def load(self, value: Value) -> Leaf | None:
        if value not in self._index:
            return None
        offset, precision, devices = self._index[value]
        self._file.seek(offset)
        arrays = iter(pickle.load(self._file))
        parts = {
            r: [Copy(next(arrays), d) for d in each] for r, each in devices.items()
        }
        return Leaf(value.type, parts, precision)
