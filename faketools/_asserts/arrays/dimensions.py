"""`Dimensions`: shapes spelled with one letter for each axis."""

import math
import re
import string
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import jax

from faketools._util.text import brief

_LETTERS = frozenset(string.ascii_letters)
_AXIS = re.compile(r"\(([^()]+)\)|([^()])")
_SHAPE = re.compile(f"(?:{_AXIS.pattern})*")


class Dimensions:
    """Names the sizes of axes, so that shapes can be written as strings.

    In a key, a letter is a named size, a digit is itself, `*` is any size, and letters
    in parentheses are multiplied. Assigning a shape to a key stores its sizes, and `_`
    skips an axis.

    Args:
        **dim_sizes: Sizes by one-letter names. A size is an integer, a symbolic size,
            or None for any.

    Raises:
        KeyError: If a name is not one letter.
        TypeError: If a size is not an integer or None.

    Example:
        >>> dims = faketools.Dimensions(B=3, T=5)
        >>> dims["_N"] = (9, 7)
        >>> dims["(BT)1N*"], dims.N, dims.size("BT")
        ((15, 1, 7, None), 7, 15)
        >>> faketools.assert_shape(jnp.ones((3, 5, 7)), dims["BTN"])
    """

    __module__ = "faketools"

    def __init__(self, **dim_sizes: int | None) -> None:
        self._store(list(dim_sizes.items()))

    def size(self, key: str) -> int:
        """Returns the number of elements in the shape `key`."""
        shape: Any = self[key]
        if any(size is None or (type(size) is int and size < 0) for size in shape):
            raise ValueError(f"{key!r} is {shape}: a wildcard or -1 has no size.")
        count: int = math.prod(shape)
        return count

    def __getitem__(self, key: str) -> tuple[int | None, ...]:
        if _checked_key(key).isalpha():
            return tuple(map(vars(self).__getitem__, key))
        if not _SHAPE.fullmatch(key):
            raise ValueError(f"{key!r} has unmatched, nested or empty parentheses.")
        return tuple(
            self.size(group) if group else self._size_of(letter)
            for group, letter in _AXIS.findall(key)
        )

    def __setitem__(self, key: str, value: Collection[int | None]) -> None:
        if not isinstance(value, Collection):
            raise TypeError(f"expected a shape, such as (3,), got {brief(value)}.")
        if len(_checked_key(key)) != len(value):
            raise ValueError(f"{key!r} and {brief(value)} have different lengths.")
        self._store(list(zip(key, value, strict=True)))

    def __delitem__(self, key: str) -> None:
        names = set(_checked_key(key)) - {"_"}
        if missing := names - vars(self).keys():
            raise KeyError(min(missing))
        for name in names:
            delattr(self, name)

    def __setattr__(self, name: str, size: Any) -> None:
        super().__setattr__(
            name, _checked_size(name, size) if name in _LETTERS else size
        )

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __repr__(self) -> str:
        names = sorted(vars(self).keys() & _LETTERS)
        sizes = ", ".join(f"{name}={vars(self)[name]}" for name in names)
        return f"{type(self).__name__}({sizes})"

    def _size_of(self, letter: str) -> Any:
        if letter == "*":
            return None
        return int(letter) if letter in string.digits else vars(self)[letter]

    def _store(self, pairs: list[tuple[str, Any]]) -> None:
        """Stores all the sizes or, if any is wrong, none."""
        sizes: dict[str, Any] = {}
        for name, given in pairs:
            if name == "_":
                continue
            if name not in _LETTERS:
                raise KeyError(f"a name must be one letter, or _ to skip, got {name!r}")
            size = _checked_size(name, given)
            if sizes.setdefault(name, size) != size:
                raise ValueError(f"{name} cannot be both {sizes[name]} and {size}.")
        vars(self).update(sizes)


def _checked_key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key must be a string, such as 'BT', got {brief(key)}.")
    return key


def _checked_size(name: str, size: Any) -> Any:
    if size is None or (type(size) is not int and jax.export.is_symbolic_dim(size)):
        return size
    try:
        whole = int(size)
    except (TypeError, ValueError, OverflowError):
        whole = None
    if whole is None or whole != size:
        raise TypeError(f"{name} must be an integer or None, got {brief(size)}.")
    return whole
