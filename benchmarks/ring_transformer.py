"""A two-layer transformer with FSDP and ring attention, for a mesh of any shape."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

WIDTH, HEADS, LAYERS, SEQUENCES, TOKENS = 128, 4, 2, 128, 32
SHAPES = {
    "qkv": (WIDTH, 3 * WIDTH),
    "out": (WIDTH, WIDTH),
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
}


def ring_attention(q, k, v):
    size, me, block = lax.axis_size("seq"), lax.axis_index("seq"), q.shape[1]
    ring = [(i, (i + 1) % size) for i in range(size)]
    positions = jnp.arange(block)

    def turn(state, number):
        k, v, top, total, out = state
        source = (me - number) % size
        visible = source * block + positions <= me * block + positions[:, None]
        scores = jnp.einsum("bqhd,bkhd->bqhk", q, k)
        scores = jnp.where(visible[:, None], scores, -1e9)
        new_top = lax.stop_gradient(jnp.maximum(top, scores.max(-1, keepdims=True)))
        shares, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        total = total * decay + shares.sum(-1, keepdims=True)
        out = out * decay + jnp.einsum("bqhk,bkhd->bqhd", shares, v)
        return (*lax.ppermute((k, v), "seq", ring), new_top, total, out), None

    column = jnp.zeros_like(q[..., :1])
    start = k, v, column - 1e9, column, jnp.zeros_like(q)
    (*_, total, out), _ = lax.scan(turn, start, jnp.arange(size))
    return out / total


def normalize(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def layer(shards, x):
    w = jax.tree.map(lambda w: lax.all_gather(w, "data", tiled=True), shards)
    qkv = (normalize(x) @ w["qkv"]).reshape(*x.shape[:2], 3, HEADS, -1)
    heads = ring_attention(*jnp.moveaxis(qkv, 2, 0))
    x += heads.reshape(x.shape) @ w["out"]
    return x + jax.nn.gelu(normalize(x) @ w["up"]) @ w["down"]


def loss_on_a_device(params, x):
    for shards in params:
        x = layer(shards, x)
    return lax.pmean(jnp.mean(x * x), ("data", "seq"))


def make_step(shape):
    """Returns a jitted training step for the first devices, and its arguments."""
    devices = np.reshape(jax.devices()[: shape[0] * shape[1]], shape)
    mesh = jax.sharding.Mesh(devices, ("data", "seq"))
    specs = P("data"), P("data", "seq")
    loss = jax.shard_map(loss_on_a_device, mesh=mesh, in_specs=specs, out_specs=P())

    def step(params, x):
        grads = jax.grad(loss)(params, x)
        return jax.tree.map(lambda w, g: w - 1e-3 * g, params, grads)

    rng = np.random.default_rng(0)
    random = lambda size: rng.standard_normal(size, np.float32) * WIDTH**-0.5
    params = [{k: random(size) for k, size in SHAPES.items()} for _ in range(LAYERS)]
    args = params, random((SEQUENCES, TOKENS, WIDTH))
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    return jax.jit(step), jax.device_put(args, shardings)
