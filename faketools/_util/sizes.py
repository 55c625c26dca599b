"""Reads a number of bytes as people write it."""

import numbers
import re
from fractions import Fraction

from faketools._util.text import brief

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(i?))?B\s*", re.IGNORECASE)


def parse_size(size: object) -> int:
    """Reads a whole number, or text: a GiB is 2**30 bytes, and a GB 10**9."""
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        power = " KMGT".index((found[2] or " ").upper())
        return int(Fraction(found[1]) * (1024 if found[3] else 1000) ** power)
    is_whole = isinstance(size, numbers.Integral) and not isinstance(size, bool)
    if is_whole and (count := int(str(size))) >= 0:
        return count
    raise ValueError(
        "a size must be a whole number of bytes, 0 or more, or text such as '16GiB'; "
        f"got {brief(size)}."
    )
