"""Lets every host see a small message from each of the others, or their shards."""

import json
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from faketools._jax.tracing import outside_traces

_Message = TypeVar("_Message")

_FIRST_ROUND = 1024  # Bytes. Most messages fit, and need no second round.
_HEADER = 8


def exchange(message: _Message) -> list[_Message]:
    """Returns each host's message, by process index. Every host must call it.

    Messages travel as JSON, so tuples come back as lists.
    """
    data = json.dumps(message, separators=(",", ":")).encode()
    framed = len(data).to_bytes(_HEADER) + data
    rows = _rows_of(framed, _FIRST_ROUND)
    ends = [_HEADER + int.from_bytes(row[:_HEADER].tobytes()) for row in rows]
    if max(ends) > _FIRST_ROUND:
        # A power of two, so that few sizes are ever compiled.
        rows = _rows_of(framed, 1 << max(ends).bit_length())
    return [
        json.loads(row[_HEADER:end].tobytes())
        for row, end in zip(rows, ends, strict=True)
    ]


def gathered(array: jax.Array) -> jax.Array:
    """Replicates an array that is split between hosts. Every host must call it."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return array
    sharding = array.sharding
    assert isinstance(sharding, NamedSharding)
    whole: jax.Array = jax.device_put(array, sharding.update(spec=PartitionSpec()))
    return whole


def _rows_of(data: bytes, size: int) -> NDArray[np.uint8]:
    """Returns one row for each host: its data, cut or padded to `size`."""
    one_per_host = {device.process_index: device for device in jax.devices()}
    mesh = Mesh(np.array([one_per_host[i] for i in sorted(one_per_host)]), ("hosts",))
    row = np.frombuffer(data[:size].ljust(size), np.uint8)[None]
    with (
        outside_traces(),
        jax.set_mesh(mesh),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
    ):
        split = NamedSharding(mesh, PartitionSpec("hosts"))
        rows = jax.make_array_from_callback((mesh.size, size), split, lambda _: row)
        rows = jax.jit(exchange_digests, out_shardings=PartitionSpec())(rows)
        return np.asarray(rows.addressable_data(0))


def exchange_digests(rows: jax.Array) -> jax.Array:
    """The output's sharding does the work. Users see this name in a `HostError`."""
    return rows
