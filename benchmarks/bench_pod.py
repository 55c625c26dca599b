"""Compares a dry run under fake_pod with bare `.lower().compile()` of its programs.

Each measurement is a fresh process, timed in CPU seconds from before the compiler
loads. Needs the TPU compiler: scripts/benchmark pod
"""

import json
import resource
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType
from timing import describe_machine, print_table

import faketools
from faketools._hardware import names
from faketools._pod import libtpu

WIDTH, STEPS = 4096, 10
# The pod, and the layers of the model.
CASES = ("v5p-16", 16), ("v5p-8192", 16), ("v5p-8192", 65536)


def programs(devices, layers):
    mesh = jax.make_mesh((len(devices),), ("fsdp",), (AxisType.Auto,), devices=devices)
    rows = jax.NamedSharding(mesh, jax.P("fsdp"))
    stacked = jax.NamedSharding(mesh, jax.P(None, "fsdp"))

    def init():
        return jnp.full((layers, WIDTH, WIDTH), 0.01, jnp.bfloat16)

    def loss(weights, x):
        def layer(x, w):
            return jax.lax.with_sharding_constraint(jnp.tanh(x @ w), rows), None

        return jax.lax.scan(jax.checkpoint(layer), x, weights)[0].mean()

    def step(weights, x):
        return weights - 0.1 * jax.grad(loss)(weights, x)

    return (
        jax.jit(init, out_shardings=stacked),
        jax.jit(step, out_shardings=stacked, donate_argnums=0),
        rows,
    )


def bare(name, layers):
    devices = libtpu.client_for(names.parse("bench", name)).devices()
    init, step, rows = programs(devices, layers)
    weights = init.lower().compile().out_info
    x = jax.ShapeDtypeStruct((8 * len(devices), WIDTH), jnp.bfloat16, sharding=rows)
    step.lower(weights, x).compile()


def dry_run(name, layers):
    with faketools.fake_pod(name) as pod:
        init, step, rows = programs(jax.devices(), layers)
        local = np.zeros((8 * jax.local_device_count(), WIDTH), jnp.bfloat16)
        weights = step(init(), jax.make_array_from_process_local_data(rows, local))
        with faketools.assert_max_compiles(0):
            for _ in range(STEPS - 1):
                x = jax.make_array_from_process_local_data(rows, local)
                weights = step(weights, x)
    str(pod)


def measure(function, *case):
    command = [sys.executable, __file__, json.dumps([function.__name__, *case])]
    return json.loads(subprocess.check_output(command))


def main():
    print(f"{describe_machine()}; an init, {STEPS} steps and the report\n")
    rows = []
    for name, layers in CASES:
        base, _ = measure(bare, name, layers)
        seconds, memory = measure(dry_run, name, layers)
        chips = int(name.partition("-")[2]) // 2
        size = f"{layers * WIDTH**2 / 1e9:.1f} billion"
        figures = f"{base:.1f} s", f"{seconds:.1f} s", f"{seconds / base:.2f}"
        rows.append((chips, size, *figures, f"{memory / 1e9:.2f} GB"))
    print_table(("Chips", "Parameters", "Bare", "Dry run", "Ratio", "Memory"), rows)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        function, *case = json.loads(sys.argv[1])
        start = time.process_time()
        {"bare": bare, "dry_run": dry_run}[function](*case)
        memory = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps([time.process_time() - start, memory]))
