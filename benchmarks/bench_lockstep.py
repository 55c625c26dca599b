"""A warm training step in lockstep, beside unjitted steps and JAX's eager pmap."""

import jax
from timing import best_times, describe_machine, print_table
from training_step import arguments, make_step, pmap_step

import faketools


def timed(replicas, with_eager_pmap):
    args = arguments(replicas)
    alone = make_step(lambda x: x, lambda x: x)
    rows = [jax.tree.map(lambda x, i=i: x[i], args) for i in range(replicas)]
    step = jax.pmap(pmap_step(), "batch")

    def one_by_one():
        with jax.disable_jit():
            jax.block_until_ready([alone(*row) for row in rows])

    def in_lockstep():
        with faketools.lockstep():
            jax.block_until_ready(step(*args))

    def eager_pmap():
        with faketools.fake_devices(replicas), jax.disable_jit():
            jax.block_until_ready(step(*args))

    candidates = {"alone": one_by_one, "lockstep": in_lockstep}
    if with_eager_pmap:
        candidates["eager"] = eager_pmap
    times = best_times(candidates, rounds=5 if with_eager_pmap else 1)
    ratios = [
        f"{times[name] / times['alone']:.2f}" if name in times else "not run"
        for name in ("lockstep", "eager")
    ]
    per_replica = f"{times['lockstep'] / replicas * 1e3:.1f} ms"
    return replicas, f"{times['alone'] * 1e3:.0f} ms", *ratios, per_replica


if __name__ == "__main__":
    print(describe_machine())
    print_table(
        [
            "replicas",
            "unjitted steps",
            "lockstep",
            "eager pmap",
            "lockstep per replica",
        ],
        [timed(replicas, replicas == 8) for replicas in (8, 64)],
    )
