"""Compares a dry run under fake_pod with bare lowering and compiling of its programs.

Then it dry-runs the example of 70 billion parameters with each compiler. Each
measurement is a fresh process, timed in CPU seconds from after its imports, and before
the compiler loads.
Needs the GPU compiler: scripts/benchmark pod
"""

import contextlib
import functools
import io
import json
import os
import pathlib
import resource
import runpy
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh
from timing import describe_machine, print_table

from faketools import assert_max_compiles, fake_pod
from faketools._hardware import names, partitioner
from faketools._jax.names import private
from faketools._pod.compilers import cuda

WIDTH, STEPS = 4096, 10
# The number of H100s, and the layers of the model.
CASES = (16, 16), (4096, 65536)
COMPILERS = {"GPU": None, "CPU": "cpu"}
EXAMPLE = pathlib.Path(__file__).parents[1] / "examples" / "llama_on_a_pod.py"


def programs(mesh, layers):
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


def bare(compiler, count, layers):
    if compiler:
        mesh = AbstractMesh((count,), ("fsdp",), (AxisType.Auto,))
    else:
        mesh = Mesh(cuda.client_for(names.parse("", f"h100-{count}")).devices(), "fsdp")
    init, step, rows = programs(mesh, layers)
    shaped = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    stacked = jax.NamedSharding(mesh, jax.P(None, "fsdp"))
    weights = shaped((layers, WIDTH, WIDTH), sharding=stacked)
    x = shaped((8 * count, WIDTH), sharding=rows)
    for traced in init.trace(), step.trace(weights, x):
        lowered = traced.lower(lowering_platforms=("cuda",))
        if compiler:
            options = private.get_compile_options(1, count)
            options.executable_build_options.use_shardy_partitioner = True
            partitioner.partition(lowered.compiler_ir(), options, "cuda")
        else:
            lowered.compile()


def dry_run(compiler, count, layers):
    with fake_pod(f"h100-{count}", compiler=compiler) as pod:
        init, step, rows = programs(Mesh(jax.devices(), "fsdp"), layers)
        local = np.zeros((8 * jax.local_device_count(), WIDTH), jnp.bfloat16)
        weights = step(init(), jax.make_array_from_process_local_data(rows, local))
        with assert_max_compiles(0):
            for _ in range(STEPS - 1):
                x = jax.make_array_from_process_local_data(rows, local)
                weights = step(weights, x)
    str(pod)


def example(compiler):
    with fake_pod("gb200-32", compiler=compiler) as pod:
        runpy.run_path(str(EXAMPLE))["train"](length=128)
    str(pod)


def measure(function, *case):
    """Returns the CPU seconds and the peak memory of a process that calls it."""
    command = [sys.executable, __file__, json.dumps([function.__name__, *case])]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    seconds, memory = json.loads(subprocess.check_output(command, env=environment))
    return seconds, f"{memory / 1e9:.2f} GB"


def main():
    print(f"{describe_machine()}; an init, {STEPS} steps and the report\n")
    rows = []
    for title, compiler in COMPILERS.items():
        for count, layers in CASES:
            base, _ = measure(bare, compiler, count, layers)
            seconds, memory = measure(dry_run, compiler, count, layers)
            size = f"{layers * WIDTH**2 / 1e9:.1f} billion"
            figures = f"{base:.1f} s", f"{seconds:.1f} s", f"{seconds / base:.2f}"
            rows.append((title, count, size, *figures, memory))
    header = "Compiler", "GPUs", "Parameters", "Bare", "Dry run", "Ratio", "Memory"
    print_table(header, rows)
    print("The ratio is to be at most 1.3.\n\n70 billion parameters on gb200-32\n")
    runs = {title: measure(example, each) for title, each in COMPILERS.items()}
    rows = [(title, f"{run[0]:.1f} s", run[1]) for title, run in runs.items()]
    print_table(("Compiler", "Dry run", "Memory"), rows)
    print("With the CPU's compiler it is to be no slower, and to stay under 2 GB.")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        function, *case = json.loads(sys.argv[1])
        if function == "bare" and case[0]:
            jax.devices(
                "cpu"
            )  # This loads the CUDA plugin, which the dry run does not.
        start = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            {f.__name__: f for f in (bare, dry_run, example)}[function](*case)
        memory = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps([time.process_time() - start, memory]))
