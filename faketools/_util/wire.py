"""Decodes the formats in which XLA saves a program, for which jaxlib has no reader.

They are protocol buffers, and for a GPU also Riegeli files, compressed with Snappy.
Data of any other form raises `ValueError` or `LookupError`.
"""

import collections
from collections.abc import Iterator

_RIEGELI_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 2**16, 24, 40


def varint(data: bytes, at: int) -> tuple[int, int]:
    """Returns the integer at a position, and the position after it."""
    value = shift = 0
    while True:
        byte = data[at]
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return value, at


def varints(data: bytes) -> Iterator[int]:
    at = 0
    while at < len(data):
        value, at = varint(data, at)
        yield value


class Message:
    """The fields of a protocol buffer, by number. One that is absent is 0 or empty."""

    def __init__(self, data: bytes) -> None:
        self._integers: dict[int, int] = {}
        self._strings = collections.defaultdict[int, list[bytes]](list)
        at = 0
        while at < len(data):
            tag, at = varint(data, at)
            field, kind = divmod(tag, 8)
            if kind == 0:
                self._integers[field], at = varint(data, at)
            elif kind == 2:
                size, at = varint(data, at)
                self._strings[field].append(data[at : at + size])
                at += size
            else:
                at += {1: 8, 5: 4}[kind]  # A number of a fixed width.

    def integer(self, field: int) -> int:
        return self._integers.get(field, 0)

    def string(self, field: int) -> bytes:
        return b"".join(self._strings[field])

    def messages(self, field: int) -> Iterator["Message"]:
        return map(Message, self._strings[field])


def records(file: bytes) -> Iterator[bytes]:
    """Yields the records of a Riegeli file."""
    blocks = range(0, len(file), _RIEGELI_BLOCK)
    data = b"".join(file[at + _BLOCK_HEADER : at + _RIEGELI_BLOCK] for at in blocks)
    at = 0
    while at < len(data):
        header, at = data[at : at + _CHUNK_HEADER], at + _CHUNK_HEADER
        size = int.from_bytes(header[8:16], "little")
        if header[24:25] == b"r":  # The others are signatures and padding.
            yield from _records_of_chunk(data[at : at + size])
        at += size


def _records_of_chunk(chunk: bytes) -> Iterator[bytes]:
    length, at = varint(chunk, 1)
    sizes, values = chunk[at : at + length], chunk[at + length :]
    if chunk[:1] == b"s":
        sizes, values = (
            _expanded(part[varint(part, 0)[1] :]) for part in (sizes, values)
        )
    elif chunk[0]:
        raise ValueError(f"unknown compression {chunk[:1]!r}")
    at = 0
    for size in varints(sizes):
        yield values[at : at + size]
        at += size


def _expanded(data: bytes) -> bytes:
    """Undoes Snappy, whose items are literal bytes or repeats of earlier ones."""
    _, at = varint(data, 0)
    result = bytearray()
    while at < len(data):
        (high, kind), at = divmod(data[at], 4), at + 1
        width = (max(0, high - 59), 1, 2, 4)[kind]
        number, at = int.from_bytes(data[at : at + width], "little"), at + width
        if kind == 0:
            length = 1 + (number if width else high)
            result += data[at : at + length]
            at += length
            continue
        length, back = high + 1, number
        if kind == 1:
            length, back = 4 + high % 8, number + (high // 8 << 8)
        start = len(result) - back
        earlier = result[start : start + length]
        # A repeat may overlap its own output.
        result += earlier if back >= length else (earlier * length)[:length]
    return bytes(result)
