"""Runs the replicas of a pmap or shard_map on one device.

A map has a replica for each point on its mesh's manual axes. `core` defines that grid
and each collective, once. Three engines run a map's body:

- `stacked` compiles one program for all replicas, for `fake_pmap` and `fake_mesh`;
- `eager` runs the Python body once, on all replicas' values, for an uncompiled pmap;
- `lockstep` runs the Python body once for each replica, on its own values.

Each gives what real devices give, or raises. None predicts speed, memory or the order
in which floats are added, and none spans processes.
"""

from faketools._jax.tracing import hide_our_frames

hide_our_frames()
