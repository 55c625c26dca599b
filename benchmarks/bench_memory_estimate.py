"""Compares the temporaries that `compiler="cpu"` estimates with the H100 compiler's.

Each case is a training step with Adam on 8 GPUs, whose state is donated. The figures
are bytes, not times, so they repeat exactly. TPUs are not compared.
Needs the GPU compiler: scripts/benchmark memory_estimate
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.sharding import AxisType
from timing import describe_machine, print_table

import faketools

BF16, F32 = jnp.bfloat16, jnp.float32
WIDTH, HEAD, VOCABULARY = 1024, 128, 8192


def shaped(*shape, dtype=F32, spec=()):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=P(*spec))


def by_example(x):
    return lax.with_sharding_constraint(x, P("data"))


def normalized(x):
    wide = x.astype(F32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(BF16)


def cross_entropy(logits, labels):
    scores = jax.nn.log_softmax(logits.astype(F32))
    return -jnp.take_along_axis(scores, labels[..., None], -1).mean()


def dense(x, weights):
    return jax.nn.gelu(x @ weights["up"]) @ weights["down"]


def experts(x, weights):
    """Sends each token to one expert, which takes up to twice its share."""
    count = len(weights["up"])
    gates = jax.nn.softmax((x @ weights["router"]).astype(F32))
    chosen = jax.nn.one_hot(gates.argmax(-1), count, dtype=jnp.int32)
    place = jnp.cumsum(chosen, 1) * chosen - 1
    route = jax.nn.one_hot(place, 2 * x.shape[1] // count, dtype=BF16)
    sent = jnp.einsum("btec,btd->ebcd", route, x)
    done = jax.vmap(dense)(by_example(sent), {k: weights[k] for k in ("up", "down")})
    return jnp.einsum("btec,ebcd->btd", route * gates[..., None].astype(BF16), done)


def transformer(*, length=1024, remat=False, scan=True, mix=dense):
    layers = 8 if scan else 2
    sizes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH)}
    sizes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    if mix is experts:
        sizes |= {name: (8, *sizes[name]) for name in ("up", "down")}
        sizes["router"] = WIDTH, 8
    blocks = {
        name: shaped(layers, *size, spec=(None, "data", "model"))
        for name, size in sizes.items()
    }
    table = shaped(VOCABULARY, WIDTH, spec=("model", "data"))

    def block(x, weights):
        weights = jax.tree.map(lambda w: w.astype(BF16), weights)
        heads = (normalized(x) @ weights["qkv"]).reshape(*x.shape[:2], -1, 3, HEAD)
        mixed = jax.nn.dot_product_attention(
            *jnp.unstack(heads, axis=3), is_causal=True
        )
        x = by_example(x + mixed.reshape(x.shape) @ weights["out"])
        return by_example(x + mix(normalized(x), weights)), None

    def loss(params, tokens):
        table, layer = params["table"].astype(BF16), block
        if remat:
            layer = jax.checkpoint(block)
        x = by_example(table[tokens])
        if scan:
            x, _ = lax.scan(layer, x, params["blocks"])
        else:
            for i in range(layers):
                x, _ = layer(x, {k: w[i] for k, w in params["blocks"].items()})
        return cross_entropy(normalized(x) @ table.T, jnp.roll(tokens, -1, 1))

    tokens = shaped(32, length, dtype=jnp.int32, spec=["data"])
    return loss, {"blocks": blocks, "table": table}, tokens


def mlp(dtype, batch=65536):
    def loss(params, x):
        for w in params:
            x = by_example(jax.nn.relu(x @ w))
        return jnp.mean(x.astype(F32) ** 2)

    params = [shaped(4096, 4096, dtype=dtype, spec=["data"])] * 4
    return loss, params, shaped(batch, 4096, dtype=dtype, spec=["data"])


def convolutional(dtype):
    def loss(params, x):
        for i, kernel in enumerate(params["kernels"]):
            x = lax.conv_general_dilated(
                x,
                kernel.astype(dtype),
                (1 + i % 2,) * 2,
                "SAME",
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            )
            x = jax.nn.relu(x - x.mean((0, 1, 2)))
        logits = x.mean((1, 2)) @ params["head"].astype(dtype)
        return cross_entropy(logits, jnp.zeros(len(x), jnp.int32))

    widths = 8, 64, 128, 128, 256
    kernels = [shaped(3, 3, a, b) for a, b in itertools.pairwise(widths)]
    params = {"kernels": kernels, "head": shaped(256, 1000)}
    return loss, params, shaped(512, 128, 128, 8, dtype=dtype, spec=["data"])


case = functools.partial
# The model, and how many GPUs share each of its matrices along the axis "model".
CASES = {
    "Transformer, bf16": (transformer, 1),
    "Transformer, bf16, remat": (case(transformer, remat=True), 1),
    "Transformer, bf16, remat, long": (case(transformer, remat=True, length=4096), 1),
    "Transformer, bf16, unrolled, 2x4": (case(transformer, scan=False), 4),
    "Experts, bf16, remat": (case(transformer, remat=True, mix=experts), 1),
    "MLP, bf16": (case(mlp, BF16), 1),
    "MLP, bf16, small batch": (case(mlp, BF16, batch=4096), 1),
    "MLP, f32": (case(mlp, F32), 1),
    "Convolutional, bf16": (case(convolutional, BF16), 1),
    "Convolutional, f32": (case(convolutional, F32), 1),
}


def adam_step(loss, state, batch):
    params, first, second = state
    value, grads = jax.value_and_grad(loss)(params, batch)
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
    second = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, second, grads)
    params = jax.tree.map(
        lambda w, m, v: w - 1e-3 * m * lax.rsqrt(v + 1e-8), params, first, second
    )
    return (params, first, second), value


def temporary_bytes(model, shared, **options):
    with faketools.fake_pod("h100-8", **options) as pod:
        sizes, names = (8 // shared, shared), ("data", "model")
        with jax.set_mesh(jax.make_mesh(sizes, names, (AxisType.Auto,) * 2)):
            loss, params, batch = model()
            state = params, params, params
            step = jax.jit(
                functools.partial(adam_step, loss),
                out_shardings=(jax.tree.map(lambda x: x.sharding, state), None),
                donate_argnums=0,
            )
            zeros = functools.partial(
                jax.tree.map, lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding)
            )
            step(zeros(state), zeros(batch))
    return pod.programs[-1].temporary_bytes


def main():
    print(f"{describe_machine()}; temporaries on a device of h100-8\n")
    rows = []
    for name, (model, shared) in CASES.items():
        real = temporary_bytes(model, shared)
        estimate = temporary_bytes(model, shared, compiler="cpu")
        sizes = (f"{size / 2**20:,.0f} MiB" for size in (real, estimate))
        rows.append((name, *sizes, f"{estimate / real:.2f}"))
    print_table(("Step", "H100 compiler", "Estimate", "Ratio"), rows)


if __name__ == "__main__":
    main()
