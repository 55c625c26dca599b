"""`ragged_all_to_all` for one group of replicas, as JAX documents it.

Every argument has a leading axis for the replica. Each of a replica's `K` slices goes
to one receiver, `K / replicas` to each. Time and memory are linear in the arguments.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Each quotes the numbers that `check` gives with it.
PROBLEMS = (
    "has send_sizes[{0}] = {1}, which is negative",
    "has send_sizes[{0}] = {1}, but its receiver, member {2} of the group, has "
    "recv_sizes[{3}] = {4}. Compute recv_sizes as all_to_all(send_sizes)",
    "sends {1} rows from input_offsets[{0}] = {2}, but the operand has {3} rows",
    "sends {1} rows to output_offsets[{0}] = {2}, but the output has {3} rows. "
    "output_offsets says where each slice goes on its receiver",
    "receives slices that overlap, so that devices would race to write {1} of its "
    "rows. output_offsets says where each slice goes on its receiver",
)
_MOST_QUOTED = 5


def _exchanged(table: jax.Array) -> jax.Array:
    """Turns a number for each slice sent into one for each slice received, or back."""
    replicas, slices = table.shape
    by_peer = table.reshape(replicas, replicas, slices // replicas)
    return jnp.swapaxes(by_peer, 0, 1).reshape(table.shape)


def _sources(
    starts: jax.Array, sizes: jax.Array, length: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each row of an output: its slice, its place there, and if it has one."""
    rows, slices = lax.iota(starts.dtype, length), lax.iota(np.int32, len(starts))
    starting = jnp.full(length, -1, np.int32)
    starting = starting.at[jnp.where(sizes > 0, starts, length)].max(
        slices, mode="drop"
    )
    last_start = lax.cummax(jnp.where(starting >= 0, rows, 0))
    source, place = starting[last_start], rows - last_start
    return source, place, (source >= 0) & (place < sizes[source])


def _tables(
    operand: jax.Array, output: jax.Array, tables: tuple[jax.Array, ...]
) -> list[jax.Array]:
    lengths = [table.shape[1] for table in tables]
    if len(set(lengths)) > 1 or lengths[0] % len(operand):
        raise ValueError(
            "ragged_all_to_all: the offsets and sizes must have one length, a multiple "
            f"of the {len(operand)} replicas of a group, but they have {lengths}."
        )
    kinds = [jax.core.ShapedArray(x.shape[1:], x.dtype) for x in (operand, output)]
    if len({(k.ndim, k.shape[1:], k.dtype) for k in kinds}) > 1 or not kinds[0].ndim:
        raise ValueError(
            "ragged_all_to_all: the operand and the output must have rows of one type, "
            f"but they are {kinds[0].str_short()} and {kinds[1].str_short()}."
        )
    return [table.astype(int) for table in tables]


def all_to_all(
    operand: jax.Array, output: jax.Array, *tables: jax.Array, **_: object
) -> jax.Array:
    """Returns each replica's `output`, with the slices that it receives written in."""
    input_offsets, _sent, output_offsets, recv_sizes = _tables(operand, output, tables)
    if not (operand.size and output.size):
        return output
    per_sender = recv_sizes.shape[1] // len(operand)

    def receive(
        old: jax.Array, origins: jax.Array, starts: jax.Array, sizes: jax.Array
    ) -> jax.Array:
        source, place, written = _sources(starts, sizes, len(old))
        new = operand[source // per_sender, origins[source] + place]
        return jnp.where(lax.broadcast_in_dim(written, old.shape, (0,)), new, old)

    return jax.vmap(receive)(
        output, _exchanged(input_offsets), _exchanged(output_offsets), recv_sizes
    )


def check(
    operand: jax.Array, output: jax.Array, *tables: jax.Array, **_: object
) -> jax.Array:
    """Returns for each replica the number of a problem or 0, then what it quotes."""
    input_offsets, sizes, output_offsets, recv_sizes = _tables(operand, output, tables)
    replicas, slices = sizes.shape
    per_peer, rows_in, rows_out = slices // replicas, operand.shape[1], output.shape[1]

    def first_problem(
        me: jax.Array,
        origins: jax.Array,
        sizes: jax.Array,
        targets: jax.Array,
        expected: jax.Array,
        overwritten: jax.Array,
    ) -> jax.Array:
        def outside(offsets: jax.Array, rows: int) -> jax.Array:
            return (sizes > 0) & ((offsets < 0) | (offsets > rows - sizes))

        faults = [
            sizes < 0,
            sizes != expected,
            outside(origins, rows_in),
            outside(targets, rows_out),
        ]
        problems = jnp.select(faults, [1, 2, 3, 4])
        i = jnp.argmax(problems > 0)
        there = me * per_peer + i % per_peer
        quoted: list[list[jax.Array | int]] = [
            [0],
            [1, i, sizes[i]],
            [2, i, sizes[i], i // per_peer, there, expected[i]],
            [3, i, sizes[i], origins[i], rows_in],
            [4, i, sizes[i], targets[i], rows_out],
            [5, 0, overwritten],
        ]
        table = jnp.array([[*q, *[0] * (_MOST_QUOTED + 1 - len(q))] for q in quoted])
        return table[jnp.where(problems[i] > 0, problems[i], 5 * (overwritten > 0))]

    def overwritten(starts: jax.Array, sizes: jax.Array) -> jax.Array:
        written = _sources(starts, sizes, rows_out)[2].sum() if rows_out else 0
        return sizes.sum() - written

    return jax.vmap(first_problem)(
        lax.iota(np.int32, replicas),
        input_offsets,
        sizes,
        output_offsets,
        _exchanged(recv_sizes),
        jax.vmap(overwritten)(_exchanged(output_offsets), recv_sizes),
    )
