"""The sharding assertions: linear in leaves and program size, and no data copied."""

import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from timing import best_times, describe_machine, print_table

import faketools as ft
from faketools._asserts.placement.digests import Summary

GROWTH = 10


def tree_of(count, sharding, shape=(8, 8)):
    arrays = jax.device_put([np.ones(shape, "f")] * count, sharding)
    return jax.block_until_ready({f"w{i}": x for i, x in enumerate(arrays)})


def program_of(layers, mesh):
    def forward(x):
        for _ in range(layers):
            x = jnp.sin(x) + jax.lax.psum(x, "d")
        return x

    mapped = jax.shard_map(forward, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    x = jax.device_put(np.ones((8, 8), "f"), jax.NamedSharding(mesh, P("d")))
    program = jax.jit(mapped).lower(x).compile()
    ft.assert_collectives(program, all_reduce=layers)
    return program


def scaling_row(name, unit, size, make, check):
    sizes = size, size * GROWTH
    calls = {n: functools.partial(check, make(n)) for n in sizes}
    small, large = best_times(calls, rounds=5).values()
    each = f"{large / sizes[1] * 1e6:.1f} us"
    return name, f"{sizes[0]} -> {sizes[1]} {unit}", f"{large / small:.1f}x", each


def data_row(name, check, small, large):
    calls = {"small": lambda: check(small), "large": lambda: check(large)}
    times = best_times(calls, rounds=5)
    tracemalloc.start()  # It sees NumPy's buffers, and so any gather.
    check(large)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return name, f"{times['large'] / times['small']:.2f}x", f"{peak / 1024:.0f} KiB"


@ft.fake_devices(4)
def main():
    mesh = jax.sharding.Mesh(jax.devices(), "d")
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (P("d"), P()))
    split_tree, whole_tree = (
        functools.partial(tree_of, sharding=sharding) for sharding in (split, whole)
    )
    sharding = functools.partial(ft.assert_tree_sharding, expected=P("d"))
    stacked = functools.partial(ft.assert_replicas_equal, axis=0)
    partitioned, copies = ft.assert_tree_is_partitioned, ft.assert_replicas_equal
    shards = functools.partial(ft.assert_shards_differ, axis="d")
    rows = jax.device_put(np.arange(64, dtype="f").reshape(8, 8), split)
    distinct_tree = lambda count: [rows] * count
    constant_result = lambda count: (
        lambda mesh: [jax.device_put(np.ones((8, 8), "f"), P("d"))] * count
    )
    invariant = functools.partial(ft.assert_mesh_invariant, meshes=[{"d": 4}])
    program = functools.partial(program_of, mesh=mesh)
    cases = [
        ("assert_tree_sharding", "leaves", 400, split_tree, sharding),
        ("assert_tree_is_partitioned", "leaves", 400, split_tree, partitioned),
        ("assert_replicas_equal", "leaves", 200, whole_tree, copies),
        ("assert_replicas_equal(axis=0)", "leaves", 200, split_tree, stacked),
        ("assert_shards_differ", "leaves", 200, distinct_tree, shards),
        ("digests of assert_hosts_agree", "leaves", 200, whole_tree, Summary),
        ("assert_mesh_invariant", "leaves", 200, constant_result, invariant),
        ("collectives_of", "collectives", 30, program, ft.collectives_of),
    ]
    print(describe_machine(), end="\n\n")
    print_table(
        ("call, on 4 devices", "size", "time grows", "each"),
        [scaling_row(*case) for case in cases],
    )
    small, large = split_tree(4), split_tree(4, shape=(4096, 4096))
    print()
    print_table(
        ("call", "time for 256 MiB / for 1 KiB", "peak allocation for 256 MiB"),
        [
            data_row("assert_tree_sharding", sharding, small, large),
            data_row("assert_tree_is_partitioned", partitioned, small, large),
            data_row("a copy, for contrast", copy_to_host, small, large),
        ],
    )


def copy_to_host(tree):
    return jax.tree.map(np.array, tree)


if __name__ == "__main__":
    main()
