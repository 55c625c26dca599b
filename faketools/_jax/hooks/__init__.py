"""The places where features meet JAX on a program's way to the devices.

Each module owns one: `devices`, `lowering`, `compiling`, `launching`, `transfers` and
`array_type`, and the two maps, `pmap` and `shard_map`. A feature subscribes for as long
as it is on. Its function is called in JAX's place, with the rest of the chain as its
first argument.

A later subscriber is asked first. A *runtime*, which takes the place of real devices,
is always asked last, so that every other feature sees what real devices would be given.
"""
