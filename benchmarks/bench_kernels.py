"""What a kernel costs under fake_mesh, beside runs of it in Pallas's interpreter."""

import functools
import time

import jax
import numpy as np
from jax import P, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention
from timing import describe_machine, print_table

import faketools

DEVICES = 4, 32, 128
ROUNDS = 3
BLOCK = jax.ShapeDtypeStruct((1, 256, 128), "f")


def splash(interpret):
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((256, 256))])
    attend = splash_attention.make_splash_mha(
        mask, head_shards=1, q_seq_shards=1, interpret=interpret
    )
    return lambda q: attend(q, q, q)


def copy(interpret, talks=False):
    def kernel(x, out, sent, received):
        if talks:
            to = (lax.axis_index("d") + 1) % lax.axis_size("d")
            pltpu.async_remote_copy(x, out, sent, received, device_id=(to,)).wait()
        else:
            pltpu.async_copy(x, out, sent).wait()

    return pl.pallas_call(
        kernel,
        BLOCK,
        scratch_shapes=[pltpu.SemaphoreType.DMA] * 2,
        interpret=interpret and pltpu.InterpretParams(),
    )


def seconds(function, *args):
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def compile_and_run(function, x):
    """Returns the seconds to trace, lower and compile, and those of a later call."""
    start = time.perf_counter()
    compiled = jax.jit(function).lower(x).compile()
    compiling = time.perf_counter() - start
    return compiling, min(seconds(compiled, x) for _ in range(ROUNDS))


def on_devices(make, count):
    with faketools.fake_mesh(f"v5p-{2 * count}"):
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), P("d"))
        specs = {"in_specs": rows.spec, "out_specs": rows.spec}
        mapped = jax.shard_map(make(False), mesh=rows.mesh, check_vma=False, **specs)
        x = jax.device_put(np.ones((count, *BLOCK.shape[1:]), "f"), rows)
        return compile_and_run(mapped, x)


def rows():
    for name, alone, make in (
        ("splash attention", splash, splash),
        ("a local copy", copy, copy),
        ("a copy to the next device", copy, functools.partial(copy, talks=True)),
    ):
        _, once = compile_and_run(
            alone(True), jax.device_put(np.ones(BLOCK.shape, "f"))
        )
        on_devices(make, DEVICES[0])  # The first use imports modules.
        for count in DEVICES:
            compiling, running = on_devices(make, count)
            ratio = f"{running / (count * once):.2f}"
            yield name, count, f"{compiling:.2f} s", f"{running * 1e3:.0f} ms", ratio


if __name__ == "__main__":
    print(describe_machine())
    print_table(("Kernel", "n", "Compile", "Call", "Call / n single runs"), [*rows()])
