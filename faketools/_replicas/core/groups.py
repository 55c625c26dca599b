"""Arranges the replicas' rows into `axis_index_groups` of one size, and back.

Groups of neighbours, and groups of every n-th replica, are a reshape. Only other
groups need a table of replicas.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from faketools._replicas.core.grid import Groups


def _in_order(table: np.ndarray) -> bool:
    return np.array_equal(table.ravel(), np.arange(table.size))


def by_group(rows: jax.Array, groups: Groups) -> jax.Array:
    """Turns `[replica, ...]` into `[group, member, ...]`."""
    table = np.array(groups, np.int32)
    if _in_order(table):
        return rows.reshape(*table.shape, *rows.shape[1:])
    if _in_order(table.T):
        return jnp.swapaxes(rows.reshape(*table.T.shape, *rows.shape[1:]), 0, 1)
    return rows[table]


def by_replica(grouped: jax.Array, groups: Groups) -> jax.Array:
    """Turns `[group, member, ...]` into `[replica, ...]`."""
    table = np.array(groups, np.int32)
    if _in_order(table):
        return lax.collapse(grouped, 0, 2)
    if _in_order(table.T):
        return lax.collapse(jnp.swapaxes(grouped, 0, 1), 0, 2)
    return lax.collapse(grouped, 0, 2)[np.argsort(table, axis=None).astype(np.int32)]


def for_each_member(per_group: jax.Array, groups: Groups) -> jax.Array:
    """Turns `[group, ...]` into `[replica, ...]`."""
    shape = (len(groups), len(groups[0]), *per_group.shape[1:])
    kept = (0, *range(2, len(shape)))
    return by_replica(lax.broadcast_in_dim(per_group, shape, kept), groups)
