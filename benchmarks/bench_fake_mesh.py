"""What fake_mesh costs: beside one device, with a pod's name, and for many calls."""

import statistics
import time

import jax
import numpy as np
import ring_transformer
from jax import P, lax
from timing import describe_machine, print_table

import faketools

ROUNDS = 3
# The fake's argument and the mesh. Each is compared with the one that its label names.
CASES = {
    "1x1": (1, (1, 1)),
    "4x2": (8, (4, 2)),
    "128x1": (128, (128, 1)),
    "128x32": (4096, (128, 32)),
    "32x4": (128, (32, 4)),
    "32x4 of v5p-256": ("v5p-256", (32, 4)),
    "32x4 of h100-128": ("h100-128", (32, 4)),
}


def seconds(function, *args):
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def first_and_later_call(n, shape):
    jax.clear_caches()
    with faketools.fake_mesh(n):
        step, args = ring_transformer.make_step(shape)
        return seconds(step, *args), min(seconds(step, *args) for _ in range(3))


def steps():
    times = {label: [] for label in CASES}
    for _ in range(ROUNDS):
        for label, case in CASES.items():
            times[label].append(first_and_later_call(*case))
    medians = {
        label: [statistics.median(column) for column in zip(*rows, strict=True)]
        for label, rows in times.items()
    }
    for label, own in medians.items():
        base = label.partition(" of ")[0] if " of " in label else "1x1"
        pairs = zip(own, medians[base], strict=True)
        yield label, base, *(f"{a / b:.2f} ({a * 1e3:.0f} ms)" for a, b in pairs)


@jax.jit
def layer(w, x):
    w = lax.all_gather(w, "data", tiled=True)
    return x + jax.nn.softmax(jax.nn.gelu(ring_transformer.normalize(x) @ w) @ w.T)


def lowering_of_many_calls(fake):
    def model(w, x):
        for _ in range(100):
            x = layer(w, x)
        return x

    jax.clear_caches()
    with fake(8):
        mesh = jax.sharding.Mesh(jax.devices(), "data")
        mapped = jax.shard_map(
            model, mesh=mesh, in_specs=P("data"), out_specs=P("data")
        )
        x = jax.device_put(np.ones((64, 64), "f"), jax.NamedSharding(mesh, P("data")))
        return seconds(jax.jit(mapped).lower, x, x)


def many_calls():
    real, fake = (
        min(lowering_of_many_calls(each) for _ in range(ROUNDS))
        for each in (faketools.fake_devices, faketools.fake_mesh)
    )
    return f"{real * 1e3:.0f} ms", f"{fake / real:.1f}"


def time_to_enter(n):
    start = time.perf_counter()
    with faketools.fake_mesh(n):
        jax.make_mesh((n // 8, 8), ("data", "model"))
        return n, f"{(time.perf_counter() - start) * 1e3:.0f} ms"


if __name__ == "__main__":
    print(describe_machine())
    print_table(
        ["devices", "entering and making a mesh"],
        [time_to_enter(n) for n in (16384, 65536)],
    )
    print()
    print_table(["mesh", "compared with", "first call", "later call"], steps())
    print()
    print_table(["lowering 100 calls on real devices", "fake_mesh"], [many_calls()])
