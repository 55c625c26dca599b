"""Marks what `read_as` makes up, so that it is not later taken for data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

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


def for_numpy(data: Data) -> Data:
    """NumPy drops a view from a chain of bases, unless that is itself on a `MadeUp`."""
    return data.view() if type(data) is MadeUp else data


def is_made_up(value: object) -> bool:
    if type(value) is float:
        return _floats.get(repr(value)) is value
    # `np.asarray` gives a plain view, whose base has the mark.
    while isinstance(value, np.ndarray) and type(value) is not MadeUp:
        value = value.base
    return type(value) is MadeUp
