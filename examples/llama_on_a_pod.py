"""Dry-runs the training of a Llama-style model with 70 billion parameters.

`train` is an ordinary Flax NNX and Optax program that knows nothing of faketools.
`main` runs it on pods that are not there: with three mistakes, and then mended.

Run it with scripts/example-pod. It needs no accelerator's compiler.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType

import faketools

LAYERS, WIDTH, HIDDEN, VOCABULARY = 80, 8192, 28672, 128256
HEADS, KV_HEADS, HEAD = 64, 8, 128
ROWS = jax.P("fsdp")


def weight(rngs, *shape):
    return nnx.Param(0.02 * jax.random.normal(rngs.params(), shape))


def gathered(parameter):
    """Weights are kept in float32 shards, and used whole in bfloat16."""
    return jax.lax.with_sharding_constraint(
        parameter[...].astype(jnp.bfloat16), jax.P()
    )


def rms_norm(x, scale):
    size = jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True)
    return (x * jax.lax.rsqrt(size + 1e-5) * scale[...]).astype(x.dtype)


def rotated(x):
    half = x.shape[-1] // 2
    angle = jnp.arange(x.shape[1])[:, None, None] * 5e5 ** (-jnp.arange(half) / half)
    cos, sin, a, b = jnp.cos(angle), jnp.sin(angle), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.attention_norm = nnx.Param(jnp.ones(WIDTH))
        self.qkv = weight(rngs, WIDTH, (HEADS + 2 * KV_HEADS) * HEAD)
        self.out = weight(rngs, WIDTH, WIDTH)
        self.mlp_norm = nnx.Param(jnp.ones(WIDTH))
        self.gate_up = weight(rngs, WIDTH, 2 * HIDDEN)
        self.down = weight(rngs, HIDDEN, WIDTH)

    def __call__(self, x):
        h = rms_norm(x, self.attention_norm) @ gathered(self.qkv)
        heads = h.reshape(*x.shape[:2], -1, HEAD)
        query, key, value = jnp.split(heads, [HEADS, HEADS + KV_HEADS], axis=2)
        h = jax.nn.dot_product_attention(
            rotated(query), rotated(key), value, is_causal=True
        )
        x += h.reshape(x.shape) @ gathered(self.out)
        gate, up = jnp.split(rms_norm(x, self.mlp_norm) @ gathered(self.gate_up), 2, -1)
        x += (jax.nn.silu(gate) * up) @ gathered(self.down)
        return jax.lax.with_sharding_constraint(x, ROWS)


class Llama(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.embedding = weight(rngs, VOCABULARY, WIDTH)
        # A loop, because under vmap these random numbers take minutes to compile.
        self.blocks = jax.lax.map(Block, jax.random.split(rngs.params(), LAYERS))
        self.norm = nnx.Param(jnp.ones(WIDTH))
        self.head = weight(rngs, WIDTH, VOCABULARY)

    def __call__(self, tokens, remat):
        def layer(x, block):
            return block(x), None

        x = jax.lax.with_sharding_constraint(gathered(self.embedding)[tokens], ROWS)
        x, _ = jax.lax.scan(jax.checkpoint(layer) if remat else layer, x, self.blocks)
        return rms_norm(x, self.norm) @ gathered(self.head)


def fsdp(leaf):
    """Shards an array along its last axis."""
    return jax.P(*[None] * (leaf.ndim - 1), "fsdp") if leaf.ndim else jax.P()


OPTIMIZER = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-4, 100, 10_000))


def init(key):
    params = nnx.to_pure_dict(nnx.state(Llama(key)))
    return {"params": params, "optimizer": OPTIMIZER.init(params)}


def train(length, remat=True, donate=True):
    key = jax.random.key(0)
    graph, _ = nnx.split(jax.eval_shape(Llama, key))

    def loss_of(params, tokens):
        logits = nnx.merge(graph, params)(tokens[:, :-1], remat).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean()

    def step(state, tokens):
        params = state["params"]
        loss, grads = jax.value_and_grad(loss_of)(params, tokens)
        updates, moments = OPTIMIZER.update(grads, state["optimizer"], params)
        params = optax.apply_updates(params, updates)
        return {"params": params, "optimizer": moments}, loss

    mesh = jax.sharding.Mesh(jax.devices(), "fsdp", (AxisType.Auto,))
    with jax.set_mesh(mesh):
        shapes = jax.eval_shape(init, key)
        specs = jax.tree.map(fsdp, shapes)
        count = sum(leaf.size for leaf in jax.tree.leaves(shapes["params"]))
        print(f"{count / 1e9:.1f} billion parameters on {mesh.size} devices")
        state = jax.jit(init, out_shardings=specs)(key)
        donated = "state" if donate else ()
        step = jax.jit(step, out_shardings=(specs, None), donate_argnames=donated)
        for _ in range(3):
            local = np.zeros((jax.local_device_count(), length + 1), np.int32)
            tokens = jax.make_array_from_process_local_data(ROWS, local)
            state, loss = step(state, tokens)
    return loss


RUNS = {
    "small-pod": ("v5p-16", {}),
    "no-donation": ("v5p-32", {"donate": False}),
    "no-remat": ("v5p-32", {"remat": False}),
    "mended": ("v5p-32", {}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RUNS, help="Make only this run.")
    parser.add_argument(
        "--length", type=int, default=128, help="Longer sequences compile more slowly."
    )
    given = parser.parse_args()
    for title in [given.only] if given.only else RUNS:
        name, mistake = RUNS[title]
        print(f"\n=== {title}, on {name}")
        try:
            with faketools.fake_pod(name, compiler="cpu") as pod:
                train(given.length, **mistake)
        except faketools.PodMemoryError as error:
            if title == "mended":
                raise
            print(f"PodMemoryError: {error}")
        else:
            print(pod)
            assert title == "mended", "This run was expected not to fit."


if __name__ == "__main__":
    main()
