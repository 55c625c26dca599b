"""Marks what `read_as` makes up, so that it is not later taken for data."""

import operator
from collections.abc import Sequence
from typing import Any, Self, cast

import jax
import numpy as np
import numpy.typing as npt

from faketools._jax.compiled.types import ArrayImpl
from faketools._jax.hooks.array_type import StandInArray
from faketools._pod.known.values import Data

# A float cannot be marked, so one object stands for each number that has been made up.
_floats: dict[str, float] = {}


class MadeUp(np.ndarray[tuple[int, ...], np.dtype[np.generic]]):
    """NumPy gives this type to what is computed from it, too."""

    __array_priority__ = 1.0

    def __float__(self) -> float:
        return _marked_float(float(self.view(np.ndarray)))

    def item(self, *index: Any) -> object:
        return _marked(super().item(*index))

    def tolist(self) -> object:
        return _marked(super().tolist())

    def __getitem__(self, index: object) -> "MadeUp":
        """One element stays an array, since NumPy's scalars cannot be marked."""
        return np.asarray(super().__getitem__(index)).view(MadeUp)  # type: ignore[call-overload]

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


class KeepsTheMark(StandInArray):
    """An array whose `_value` may be made up. JAX's own methods would drop the mark."""

    @property
    def _value(self) -> Data:
        raise NotImplementedError

    def __array__(
        self,
        dtype: npt.DTypeLike | None = None,
        context: None = None,
        copy: bool | None = None,
    ) -> Data:
        data = np.array(self._value, dtype, copy=copy, subok=True)
        # NumPy drops a view from a chain of bases, unless that is itself on a `MadeUp`.
        return data.view() if type(data) is MadeUp else data

    def item(self, *index: int) -> Any:
        return self._value.item(*index)


class MadeUpArray(KeepsTheMark):
    """Made-up values on real devices. JAX's own array type can carry no mark."""

    def __init__(self, array: ArrayImpl) -> None:
        self.unmarked = array

    @property
    def _value(self) -> Data:
        return cast(Data, self.unmarked._value.view(MadeUp))

    @property
    def _arrays(self) -> list["MadeUpArray"]:
        return list(map(MadeUpArray, self.unmarked._arrays))

    def _fully_replicated_shard(self) -> "MadeUpArray":
        return self._arrays[0]

    def _replace_with(self, other: jax.Array) -> None:
        """Gives the array of a Ref its next value."""
        vars(self).clear()
        self.unmarked = unmarked(other)

    def real_buffers(self) -> list[jax.Array]:
        return [self.unmarked]

    def block_until_ready(self) -> Self:
        self.unmarked.block_until_ready()
        return self


for _name in (
    *("aval", "_committed", "_sharding", "format", "platform", "traceback"),
    *("delete", "is_deleted", "is_ready", "copy_to_host_async"),
    *("on_device_size_in_bytes", "unsafe_buffer_pointer", "__dlpack__"),
):
    setattr(MadeUpArray, _name, property(operator.attrgetter(f"unmarked.{_name}")))


def unmarked(array: object) -> ArrayImpl:
    return array.unmarked if type(array) is MadeUpArray else cast(ArrayImpl, array)


def _marked_float(number: float) -> float:
    return _floats.setdefault(repr(number), number)


def _marked(value: object) -> object:
    if isinstance(value, list):
        return list(map(_marked, value))
    return _marked_float(value) if type(value) is float else value


def filled(number: complex, shape: Sequence[int], dtype: npt.DTypeLike) -> Data:
    """Returns an array that is all `number`, and takes no memory."""
    with np.errstate(invalid="ignore"):  # NaN, read from integers.
        element = np.asarray(number).astype(dtype)
    return np.broadcast_to(element, tuple(shape)).view(MadeUp)


def is_made_up(value: object) -> bool:
    if type(value) is float:
        return _floats.get(repr(value)) is value
    # `np.asarray` gives a plain view, whose base has the mark.
    while isinstance(value, np.ndarray) and type(value) is not MadeUp:
        value = value.base
    return type(value) in (MadeUp, MadeUpArray)
