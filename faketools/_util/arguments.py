"""Checks on the arguments of public functions."""

import numbers
import operator
from collections.abc import Iterable
from typing import TypeGuard, cast

# XLA numbers the CPU devices of process p from 2048 * p.
MAX_DEVICES = 2048
MAX_MESH_DEVICES = 65536
N_CPU_DEVICES_FLAG = "faketools_n_cpu_devices"


def is_integer(value: object) -> TypeGuard[int]:
    """Whether `value` is a Python or NumPy integer. True and False are not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def one_or_several(given: object) -> list[object]:
    """Returns the items of an iterable. A string, or anything else, is one item."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [given]


def check_booleans(function: str, **arguments: object) -> None:
    """Refuses anything but true or false, such as a decorated function."""
    for name, value in arguments.items():
        if callable(value):
            raise TypeError(
                f"{function}: {name} must be True or False, got {value!r}. As a "
                f"decorator it needs parentheses: @{function}()."
            )
        if value not in (True, False):
            raise TypeError(f"{function}: {name} must be True or False, got {value!r}.")


def checked_count(function: str, name: str, value: object, limit: int) -> int:
    """Returns `value` as an int, if it is a whole number from 1 to `limit`."""
    try:
        count = None if isinstance(value, bool) else operator.index(cast(int, value))
    except TypeError:
        count = None
    if count is None:
        raise TypeError(f"{function}: {name} must be an integer, got {value!r}.")
    if not 1 <= count <= limit:
        raise ValueError(f"{function}: {name} must be from 1 to {limit}, got {count}.")
    return count


def platform_name(given: object) -> str:
    """Spells a platform as its devices do: "TPU" gives "tpu", and "cuda" gives "gpu".

    What is no platform comes back as text, for the caller to refuse.
    """
    name = str(given).strip().lower()
    return "gpu" if name in ("cuda", "rocm") else name
