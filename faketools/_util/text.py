"""The wording that failures share. Nothing here grows with the size of its input."""

import itertools
import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

MAX_ROWS = 10
_MAX_CELL = 200

_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 80
_REPR.maxlevel = 3
_REPR.maxtuple = _REPR.maxlist = 8
_SHORT_KINDS = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}


class _Device(Protocol):
    @property
    def platform(self) -> str: ...

    @property
    def id(self) -> int: ...


def brief(value: object) -> str:
    """Returns a short, one-line `repr`."""
    return clip(one_line(_REPR.repr(value)))


def one_line(text: str) -> str:
    return re.sub(r"\s*\n\s*", " ", text)


def clip(text: str, limit: int = _MAX_CELL) -> str:
    """Shortens `text` to `limit` characters, with `...` in place of its middle."""
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]}...{text[3 - half :]}"


def around_difference(a: str, b: str, before: int, limit: int) -> tuple[str, str]:
    """Clips two texts, keeping at most `before` characters of their common start."""
    common = sum(itertools.takewhile(bool, map(str.__eq__, a, b)))
    if (start := common - before) > 0:
        a, b = f"...{a[start:]}", f"...{b[start:]}"
    return clip(a, limit), clip(b, limit)


def dtype_name(dtype: object) -> str:
    """Returns `f32` for float32, and so on."""
    if isinstance(dtype, np.dtype) and dtype.names == ("float0",):
        return "float0"
    return re.sub(r"^[a-z]+(?=\d)", lambda m: _SHORT_KINDS.get(m[0], m[0]), str(dtype))


def array_name(dtype: object, shape: Iterable[object]) -> str:
    return f"{dtype_name(dtype)}[{','.join(map(str, shape))}]"


def describe(value: object) -> str:
    """Returns `f32[2,3]` for anything like an array, and otherwise the type."""
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple | list):
        return array_name(getattr(value, "dtype", type(value).__name__), shape)
    return "None" if value is None else type(value).__name__


def show(value: object) -> str:
    """Returns the type of an array, and the value of anything else."""
    return describe(value) if hasattr(value, "shape") else brief(value)


def listing(items: Sequence[object], limit: int = 8) -> str:
    """Returns `a, b, c`, with a count in place of those past the limit."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + rest


def device_names(devices: Iterable[_Device]) -> str:
    """Returns `cpu:0, cpu:1`, in the order given."""
    return listing([f"{device.platform}:{device.id}" for device in devices])


def is_chosen_name(axis: object) -> bool:
    """Whether the user named an axis. JAX makes up a name for pmap if they did not."""
    return isinstance(axis, str) and not axis.startswith(("_", "<"))


def replica_name(number: int, axis: object) -> str:
    """Returns `replica 2 of axis 'batch'`."""
    return f"replica {number}" + (f" of axis {axis!r}" if is_chosen_name(axis) else "")


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """Returns `host 2` or `hosts 0, 1`."""
    return f"{noun}{'s' * (len(numbers) > 1)} {listing(sorted(numbers))}"


def table(rows: Iterable[Sequence[str]], total: int) -> list[str]:
    """Returns indented, aligned lines for the first few of `total` rows.

    Only the rows shown are taken from `rows`, and empty columns are left out.
    """
    shown = [
        [*(clip(cell) for cell in row[:-1]), clip(row[-1], 2 * _MAX_CELL)]
        for row in itertools.islice(rows, MAX_ROWS)
    ]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = [
        "".join(f"  {c:{w}}" for c, w in zip(row, widths, strict=True) if w).rstrip()
        for row in shown
    ]
    if total > len(shown):
        lines.append(f"  ... and {total - len(shown)} more")
    return lines


def bytes_text(count: int) -> str:
    size, unit = float(count), "B"
    for larger in "KiB", "MiB", "GiB", "TiB":
        if size >= 1024:
            size, unit = size / 1024, larger
    return f"{count} B" if unit == "B" else f"{size:.1f} {unit}"
