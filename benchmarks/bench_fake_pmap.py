"""A data-parallel step under fake_pmap, beside jit(vmap), chex and real pmap."""

import contextlib
import statistics
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from timing import best_times, describe_machine, print_table
from training_step import GROUP_SIZE, arguments, make_step, pmap_step

import faketools


def by_hand(groups):
    """What one would write without a fake. vmap has no groups, so they are an axis."""
    if not groups:
        return jax.jit(jax.vmap(pmap_step(groups=False), axis_name="batch"))
    step = make_step(
        lambda x: lax.pmean(x, "member"), lambda x: lax.pmean(x, ("group", "member"))
    )
    mapped = jax.vmap(jax.vmap(step, axis_name="member"), axis_name="group")

    def grouped(*args):
        args = jax.tree.map(lambda x: x.reshape(-1, GROUP_SIZE, *x.shape[1:]), args)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), mapped(*args))

    return jax.jit(grouped)


def contenders(replicas, groups):
    """Yields (name, context, function that makes the mapped step)."""
    pmapped = lambda: jax.pmap(pmap_step(groups), "batch")
    yield "jit(vmap)", contextlib.nullcontext, lambda: by_hand(groups)
    yield "fake_pmap", faketools.fake_pmap, pmapped
    if not groups:  # chex has no groups.
        yield "chex", chex.fake_pmap, pmapped
    if replicas <= 8:  # On 512 CPU devices it takes minutes.
        yield "real pmap", lambda: faketools.fake_devices(replicas), pmapped


def first_call(context, make, args):
    jax.clear_caches()
    with context():
        step, start = make(), time.perf_counter()
        jax.block_until_ready(step(*args))
        return time.perf_counter() - start


def repeated_call(context, make, args):
    with context():
        step = make()
        # Real pmap gets the state where it left it, as in a training loop.
        args = jax.pmap(lambda *xs: xs)(*args) if jax.device_count() > 1 else args
        call = lambda: jax.block_until_ready(step(*args))
        call()
    while True:
        with context():
            seconds = best_times({"call": call}, rounds=1)["call"]
        yield seconds


def compare(replicas, groups):
    args, first, repeated = arguments(replicas), {}, {}
    entries = list(contenders(replicas, groups))
    for turn in range(5):
        for name, context, make in entries:
            if name in ("jit(vmap)", "fake_pmap") or turn == 0:
                first.setdefault(name, []).append(first_call(context, make, args))
    timers = {
        name: repeated_call(context, make, args) for name, context, make in entries
    }
    for turn in range(15):
        for name, timer in timers.items():
            if name in ("jit(vmap)", "fake_pmap") or turn < 2:
                repeated.setdefault(name, []).append(next(timer))
    for kind, times in ("repeated", repeated), ("first", first):
        times = {name: statistics.median(each) for name, each in times.items()}
        base = times["jit(vmap)"]
        ratios = [
            f"{times[name] / base:.2f}" if name in times else "-"
            for name in ("fake_pmap", "chex", "real pmap")
        ]
        yield replicas, "yes" if groups else "no", kind, f"{base * 1e3:.2f} ms", *ratios


def small_step():
    """Four 32x32 layers on 8 replicas, where the cost of a call itself shows most."""

    def loss(layers, x):
        for layer in layers:
            x = jnp.tanh(x @ layer["w"] + layer["b"])
        return (x**2).mean()

    def step(layers, x):
        value, grads = lax.pmean(jax.value_and_grad(loss)(layers, x), "batch")
        return jax.tree.map(lambda p, g: p - 0.1 * g, layers, grads), value

    normal = lambda *shape: jax.random.normal(jax.random.key(0), (8, *shape)) / 8
    layers = [{"w": normal(32, 32), "b": normal(32)} for _ in range(4)]
    x = normal(8, 32)
    steps = {
        "jit(vmap)": jax.jit(jax.vmap(step, axis_name="batch")),
        "fake_pmap": jax.pmap(step, "batch"),
    }
    calls = {
        name: lambda step=step: jax.block_until_ready(step(layers, x))
        for name, step in steps.items()
    }
    with faketools.fake_pmap():
        base, faked = best_times(calls, rounds=25, seconds=0.05).values()
    return "4 layers of 32x32", f"{base * 1e6:.0f} us", f"{faked / base:.2f}"


def growth(replicas):
    shuffled = np.random.default_rng(0).permutation(replicas)
    groups = shuffled.reshape(-1, 4).tolist()
    uneven = [shuffled[:3].tolist(), shuffled[3:].tolist()]
    ring = [(i, (i + 1) % replicas) for i in range(replicas - 1)]

    def step(x):
        x = lax.ppermute(lax.psum(x, "i", axis_index_groups=groups), "i", ring)
        x = lax.pmax(x, "i", axis_index_groups=uneven) * x
        return lax.all_gather(x, "i", axis_index_groups=groups)

    with faketools.fake_pmap():
        lowered = jax.pmap(step, "i").lower(jnp.ones((replicas, 64)))
        memory = lowered.compile().memory_analysis()
    total = sum(
        getattr(memory, f"{part}_size_in_bytes")
        for part in ("argument", "temp", "output")
    )
    return replicas, lowered.as_text().count("\n"), f"{total / replicas:.0f}"


if __name__ == "__main__":
    print(describe_machine())
    print_table(
        ["replicas", "groups", "call", "jit(vmap)", "fake_pmap", "chex", "real pmap"],
        [
            row
            for n in (8, 512)
            for groups in (False, True)
            for row in compare(n, groups)
        ],
    )
    print()
    print_table(["small step, 8 replicas", "jit(vmap)", "fake_pmap"], [small_step()])
    print()
    print_table(
        ["replicas", "lines of StableHLO", "bytes per replica"],
        [growth(replicas) for replicas in (8, 64, 512, 4096)],
    )
