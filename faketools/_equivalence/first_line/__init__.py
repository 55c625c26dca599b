"""Names the first operation whose inputs agree in two runs, and whose results do not.

Only after a failure, both sides run once more:

- `recorder` takes over each jitted call and keeps every value in it, as a `graph`.
  `plans` prepares a jaxpr for that.
- `search` walks back from the results that differ, through values that differ. So a
  difference that cancels out later is never blamed.
- `report` words what it found, with any `causes` that the numbers give away.

A `shard_map` or a kernel is one operation, since the values inside it have no
counterparts on another mesh.
"""
