"""The engine of `lockstep`: each replica runs the Python body on its own values.

The model:

- Each replica is a thread, and only one runs at a time (`replica`, `scheduler`). It
  runs until a collective, which is computed once its whole group has arrived
  (`exchange`). Each has its own version of the caller's `thread_state`.
- A replica's value is a plain array, wrapped in a tracer that has the type JAX would
  give it inside the map (`tracer`, `trace`). Every operation is computed at once.
- A `grad` or `vmap` around the map sees only ordinary operations on those arrays, so
  replicas may take different Python branches. `blocks` is the boundary with the mesh,
  and `custom_derivatives` keeps the rules that stepping into a function would lose.
- What cannot run step by step is traced and runs compiled: one function in
  `traced_calls`, or a whole `shard_map` in `run`.

Non-goals: speed beyond that of unjitted JAX, replicas that run at the same time, and
anything that only a compiler decides, such as fusion, memory or layouts.
"""
