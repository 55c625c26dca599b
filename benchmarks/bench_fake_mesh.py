"""An FSDP and tensor-parallel step under fake_mesh, beside nested vmaps and devices."""

import contextlib
import math
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from timing import best_times, describe_machine, print_table

import faketools

MESHES = [(4, 2), (128, 8), (512, 8)]
MOST_REAL_DEVICES = 1024
WIDTH, HIDDEN, LAYERS = 512, 128, 2
ROWS_PER_DEVICE = 2
# The two matrices of a layer are split by column and by row over "model".
LAYER_SPECS = P("data", "model"), P("model", "data")
SPECS = [LAYER_SPECS] * LAYERS, P("data", None)


def forward(params, x):
    """What one device does. It gathers each matrix just before it needs it."""
    for up, down in params:
        up = lax.all_gather(up, "data", axis=0, tiled=True)
        down = lax.all_gather(down, "data", axis=1, tiled=True)
        x = x + lax.psum(jax.nn.relu(x @ up) @ down, "model")
    return x


def train(params, x):
    grads = jax.grad(lambda params: jnp.mean(forward(params, x) ** 2))(params)
    return jax.tree.map(lambda w, g: w - 1e-4 * g, params, grads)


OUT_SPECS = {train: SPECS[0], forward: SPECS[1]}


def arguments(shape):
    rng = np.random.default_rng(0)
    matrix = lambda *size: rng.standard_normal(size, np.float32) / math.sqrt(size[0])
    params = [(matrix(WIDTH, HIDDEN), matrix(HIDDEN, WIDTH)) for _ in range(LAYERS)]
    return params, matrix(shape[0] * ROWS_PER_DEVICE, WIDTH)


def on_a_mesh(body, shape):
    mesh = jax.make_mesh(shape, ("data", "model"))
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), SPECS)
    # Unchecked, so that the gradient is the one that the vmaps compute.
    step = jax.shard_map(
        body, mesh=mesh, in_specs=SPECS, out_specs=OUT_SPECS[body], check_vma=False
    )
    return jax.jit(step), jax.device_put(arguments(shape), shardings)


def by_hand(body, shape):
    """Keeps each array in blocks, with a leading dimension for each mesh axis."""
    data, model = shape
    params, x = arguments(shape)
    blocks = lambda w, rows, columns: w.reshape(rows, len(w) // rows, columns, -1)
    params = [
        (
            blocks(up, data, model).transpose(0, 2, 1, 3),
            blocks(down, model, data).transpose(2, 0, 1, 3),
        )
        for up, down in params
    ]
    step = jax.vmap(body, (0, None), axis_name="model")
    step = jax.jit(jax.vmap(step, axis_name="data"))
    return step, jax.device_put((params, x.reshape(data, -1, WIDTH)))


class Contender:
    def __init__(self, context, make, *setting):
        self.context, self.make, self.setting = context, make, setting
        self.first, self.repeated = [], []

    def time_first_call(self):
        jax.clear_caches()
        with self.context:
            self.step, self.args = self.make(*self.setting)
            start = time.perf_counter()
            self.call()
            self.first.append(time.perf_counter() - start)

    def time_repeated_call(self):
        with self.context:
            self.repeated += best_times({"call": self.call}, rounds=1).values()

    def call(self):
        return jax.block_until_ready(self.step(*self.args))

    def compiled(self):
        with self.context:
            return self.step.lower(*self.args).compile()

    def memory(self):
        memory = self.compiled().memory_analysis()
        parts = ("argument", "temp", "output")
        return sum(getattr(memory, f"{part}_size_in_bytes") for part in parts)


def compare(body, shape):
    n = math.prod(shape)
    hand = Contender(contextlib.nullcontext(), by_hand, body, shape)
    fake = Contender(faketools.fake_mesh(n), on_a_mesh, body, shape)
    real = None
    if n <= MOST_REAL_DEVICES and body is train:
        real = Contender(faketools.fake_devices(n), on_a_mesh, body, shape)
        real.time_first_call()
        real.time_repeated_call()
    for measure in Contender.time_first_call, Contender.time_repeated_call:
        for _ in range(3):
            measure(hand)
            measure(fake)
    for kind in "repeated", "first":
        base = statistics.median(getattr(hand, kind))
        ratios = [
            f"{statistics.median(getattr(each, kind)) / base:.2f}" if each else "-"
            for each in (fake, real)
        ]
        yield n, f"{kind} call", f"{base * 1e3:.1f} ms", *ratios
    base = hand.memory()
    yield n, "memory", f"{base / 2**20:.1f} MiB", f"{fake.memory() / base:.2f}", "-"
    lines = [each.compiled().as_text().count("\n") for each in (hand, fake)]
    yield n, "size of program", f"{lines[0]} lines", f"{lines[1] / lines[0]:.2f}", "-"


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
    for body in OUT_SPECS:
        print()
        print_table(
            ["devices", body.__name__, "jit(vmap(vmap))", "fake_mesh", "fake_devices"],
            [row for shape in MESHES for row in compare(body, shape)],
        )
