"""Reads a number of bytes as people write it."""

import math
import numbers
import re
from fractions import Fraction

from faketools._util.text import brief

_SIZE = re.compile(
    r"\s*((?:\d+\.?\d*|\.\d+)(?:e\+?\d\d?)?)\s*(?:([KMGT])(i?))?B\s*", re.IGNORECASE
)


def parse_size(size: object) -> int:
    """Reads a number, or text: a GiB is 2**30 bytes, and a GB 10**9. It rounds down."""
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        power = " KMGT".index((found[2] or " ").upper())
        return int(Fraction(found[1]) * (1024 if found[3] else 1000) ** power)
    # Such as the sum of some arrays' sizes, or 0.9 of a device's memory.
    is_scalar_array = getattr(size, "shape", None) == () and hasattr(size, "item")
    number = getattr(size, "item")() if is_scalar_array else size  # noqa: B009
    if (
        isinstance(number, numbers.Real)
        and not isinstance(number, bool)
        and 0 <= float(number) < math.inf
    ):
        return int(float(number))
    raise ValueError(
        "a size must be a number of bytes, 0 or more, or text such as '16GiB'; "
        f"got {brief(size)}."
    )
