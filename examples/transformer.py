"""Trains a small transformer on 1024 devices, and checks it against one device.

The model is written as for a pod: Flax NNX and Optax, weights split over "fsdp", heads
and hidden units over "tp", ring attention over "seq", a dropless mixture of experts
over "expert", and remat. Nothing but `main` knows of faketools.

`Config.bug` plants one of `BUGS`. None of them raises an error or shows in a plain test
on one CPU; test_transformer.py catches each. Try `--bug ring_backwards`.
"""

import argparse
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import P, lax

import faketools

BUGS = {
    "missing_psum": "the experts' partial sums are not added up",
    "ring_backwards": "keys and values go round the ring the wrong way",
    "rbg_keys": "under vmap, rbg keys give noise that depends on the sharding",
    "same_dropout": "every shard draws the same dropout mask",
    "same_batch": "every host loads the same batch",
    "lost_fsdp": "a weight is split over tp alone",
    "no_donation": "the optimizer's state is not donated",
    "host_sync": "the training loop waits for each loss",
    "float32_scalar": "a NumPy scalar turns bfloat16 products into float32",
    "gathered_batch": "attention gathers the whole batch over the slow axis",
    "cpu_only_metric": "a metric needs an operation that TPUs lack",
    "seed_per_host": "each host starts from its own weights",
    "length_per_host": "each host pads its batch to its own length",
    "coarse_lookup": "a TPU rounds the embeddings as it looks them up",
}

POD = {"fsdp": 16, "expert": 4, "seq": 4, "tp": 4}
BATCH = ("fsdp", "expert")
TOKENS = P(BATCH, "seq")
OPTIMIZER = optax.adamw(1e-2, eps=1e-4)


@dataclasses.dataclass(frozen=True)
class Config:
    batch: int = 64
    length: int = 16
    vocabulary: int = 32
    width: int = 32
    heads: int = 4
    experts: int = 4
    layers: int = 2
    dropout: float = 0.1
    dtype: str = "float32"
    bug: str | None = None

    def __post_init__(self):
        if self.bug is not None and self.bug not in BUGS:
            raise ValueError(f"bug must be one of {', '.join(BUGS)}, got {self.bug!r}")


def weight(rng, config, shape, spec):
    values = rng.normal(0, config.width**-0.5, shape).astype(np.float32)
    return nnx.Param(jax.device_put(values, spec))


def multiply(subscripts, x, param, spec):
    """Multiplies activations by a weight, in the dtype of the activations."""
    return jnp.einsum(subscripts, x, param[...].astype(x.dtype), out_sharding=spec)


def normalize(x):
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def dropout_mask(config, step):
    """Each token has its own key, so that the mask is the same on any mesh."""
    impl = "rbg" if config.bug == "rbg_keys" else "threefry2x32"
    key = jax.random.key(step, impl=impl)
    keep = lambda key: jax.random.bernoulli(key, 1 - config.dropout, (config.width,))

    @jax.shard_map(in_specs=(P(), TOKENS), out_specs=TOKENS)
    def draw(key, token_ids):
        if config.bug == "same_dropout":
            token_ids -= token_ids[0, 0]
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, token_ids.ravel())
        return jax.vmap(keep)(keys).reshape(*token_ids.shape, -1)

    token_ids = np.arange(config.batch * config.length).reshape(config.batch, -1)
    return draw(key, jax.reshard(token_ids, TOKENS))


def ring_attention(config, q, k, v):
    """Causal attention on one block of the sequence. The other blocks come by."""
    size, me, block = lax.axis_size("seq"), lax.axis_index("seq"), q.shape[1]
    step = -1 if config.bug == "ring_backwards" else 1
    ring = [(i, (i + step) % size) for i in range(size)]
    positions = jnp.arange(block)
    top, total, out = -jnp.inf, 0, 0  # A running softmax.
    for turn in range(size):
        if turn:
            k, v = lax.ppermute((k, v), "seq", ring)
        source = (me - turn) % size
        visible = source * block + positions <= me * block + positions[:, None]
        scores = jnp.einsum("bqhd,bkhd->bqhk", q, k)
        scores = jnp.where(visible[:, None], scores, -jnp.inf)
        new_top = lax.stop_gradient(jnp.maximum(top, scores.max(-1, keepdims=True)))
        shares, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        total = total * decay + shares.sum(-1, keepdims=True)
        out = out * decay + jnp.einsum("bqhk,bkhd->bqhd", shares, v)
        top = new_top
    return out / total


class Attention(nnx.Module):
    def __init__(self, config, rng):
        self.config = config
        width, heads = config.width, (config.heads, config.width // config.heads)
        fsdp = None if config.bug == "lost_fsdp" else "fsdp"
        self.qkv = weight(rng, config, (3, width, *heads), P(None, "fsdp", "tp"))
        self.out = weight(rng, config, (*heads, width), P("tp", None, fsdp))

    def __call__(self, x):
        batch = None if self.config.bug == "gathered_batch" else BATCH
        spec = P(batch, "seq", "tp")
        q, k, v = multiply("bsw,nwhd->nbshd", x, self.qkv, P(None, *spec))
        scale = q.shape[-1] ** -0.5
        if self.config.bug == "float32_scalar":
            scale = np.float32(scale)
        attend = functools.partial(ring_attention, self.config)
        heads = jax.shard_map(attend, in_specs=spec, out_specs=spec)(q * scale, k, v)
        return multiply("bshd,hdw->bsw", heads, self.out, TOKENS)


def send_rows(rows, counts, capacity):
    """Device i sends its next `counts[i, j]` rows to device j, along "expert"."""
    me = lax.axis_index("expert")
    return lax.ragged_all_to_all(
        rows,
        jnp.zeros((capacity, rows.shape[1]), rows.dtype),
        input_offsets=(counts.cumsum(1) - counts)[me],
        send_sizes=counts[me],
        output_offsets=(counts.cumsum(0) - counts)[me],
        recv_sizes=counts[:, me],
        axis_name="expert",
    )


def apply_experts(config, x, gates, up, down):
    """Sends each token to the device that has its expert, and brings it back."""
    size, me, own = lax.axis_size("expert"), lax.axis_index("expert"), len(up)
    rows = jnp.concatenate([x, gates], -1).reshape(-1, config.width + config.experts)
    target = gates.argmax(-1).ravel() // own
    order = jnp.argsort(target)
    counts = lax.all_gather(jnp.bincount(target, length=size), "expert")
    arrived = send_rows(rows[order], counts, size * len(rows))

    tokens, gates = jnp.split(arrived, [config.width], axis=1)
    gates = lax.dynamic_slice_in_dim(gates, me * own, own, axis=1)
    hidden = jax.nn.gelu(jnp.einsum("tw,ewf->tef", tokens, up)) * gates[..., None]
    out = jnp.einsum("tef,efw->tw", hidden, down)
    if config.bug != "missing_psum":
        out = lax.psum(out, "tp")
    return send_rows(out, counts.T, len(rows))[jnp.argsort(order)].reshape(x.shape)


class Experts(nnx.Module):
    def __init__(self, config, rng):
        self.config = config
        shape = config.experts, config.width, config.width
        self.router = weight(rng, config, (config.width, config.experts), P("fsdp"))
        self.up = weight(rng, config, shape, P("expert", "fsdp", "tp"))
        self.down = weight(rng, config, shape, P("expert", "tp", "fsdp"))

    def __call__(self, x):
        gates = jax.nn.softmax(multiply("bsw,we->bse", x, self.router, TOKENS))
        gates *= gates == gates.max(-1, keepdims=True)
        specs = P("expert", None, "tp"), P("expert", "tp")
        up, down = jax.reshard((self.up[...], self.down[...]), specs)
        return jax.shard_map(
            functools.partial(apply_experts, self.config),
            in_specs=(TOKENS, TOKENS, *specs),
            out_specs=TOKENS,
            check_vma=False,
        )(x, gates, up.astype(x.dtype), down.astype(x.dtype))


class Block(nnx.Module):
    def __init__(self, config, rng):
        self.attention = Attention(config, rng)
        self.experts = Experts(config, rng)

    def __call__(self, x):
        x += self.attention(normalize(x))
        return x + self.experts(normalize(x))


class Transformer(nnx.Module):
    def __init__(self, config, seed):
        self.config = config
        rng = np.random.default_rng(seed)
        shape = config.vocabulary, config.width
        self.embedding = weight(rng, config, shape, P("tp", "fsdp"))
        self.blocks = nnx.List(Block(config, rng) for _ in range(config.layers))

    def embed(self, tokens):
        chosen = jax.nn.one_hot(tokens, self.config.vocabulary, dtype=self.config.dtype)
        precision = "default" if self.config.bug == "coarse_lookup" else "highest"
        with jax.default_matmul_precision(precision):
            return multiply("bsv,vw->bsw", chosen, self.embedding, TOKENS)

    def __call__(self, tokens, step):
        x = self.embed(tokens) * dropout_mask(self.config, step)
        x /= 1 - self.config.dropout
        for block in self.blocks:
            x = jax.checkpoint(Block.__call__)(block, x)
        return multiply("bsw,vw->bsv", normalize(x), self.embedding, TOKENS)


def seed_of(config):
    return jax.process_index() if config.bug == "seed_per_host" else 0


def load_batch(config, step):
    """Returns tokens and their successors, in sequences that count up in threes."""
    host, rows = jax.process_index(), config.batch // jax.process_count()
    rng = np.random.default_rng([step, 0 if config.bug == "same_batch" else host])
    length = config.length * (1 + host if config.bug == "length_per_host" else 1)
    starts = rng.integers(config.vocabulary, size=(rows, 1))
    text = (starts + 3 * np.arange(length + 1)).astype(np.int32) % config.vocabulary
    sharding = jax.NamedSharding(jax.sharding.get_mesh(), TOKENS)
    batch = text[:, :-1], text[:, 1:]
    return jax.make_array_from_process_local_data(sharding, batch)


def loss_of(model, batch, step):
    tokens, successors = batch
    logits = model(tokens, step).astype(jnp.float32)
    labels = jax.nn.one_hot(successors, model.config.vocabulary)
    return optax.softmax_cross_entropy(logits, labels).mean()


def embedding_norm(model):
    """Returns the largest singular value of the embeddings, to watch for blow-ups."""
    table = jax.reshard(model.embedding[...], P())
    symmetric = model.config.bug != "cpu_only_metric"
    eigenvalues = jnp.linalg.eigvalsh if symmetric else jnp.linalg.eigvals
    return jnp.sqrt(jnp.abs(eigenvalues(table.T @ table)).max())


@functools.cache
def make_step(config):
    def train_step(model, moments, batch, step):
        loss, grads = jax.value_and_grad(loss_of)(model, batch, step)
        updates, moments = OPTIMIZER.update(grads, moments, model)
        return optax.apply_updates(model, updates), moments, loss

    donated = (0,) if config.bug == "no_donation" else (0, 1)
    return jax.jit(train_step, donate_argnums=donated)


def initial_state(config):
    model = Transformer(config, seed_of(config))
    return model, jax.jit(OPTIMIZER.init)(model)


def train(config, steps):
    """Trains on the current mesh, and returns the model and each step's loss."""
    model, moments = initial_state(config)
    losses = []
    for step in range(steps):
        batch = load_batch(config, step)
        model, moments, loss = make_step(config)(model, moments, batch, step)
        losses.append(float(loss) if config.bug == "host_sync" else loss)
    return model, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--bug", choices=BUGS)
    config = Config(bug=parser.parse_args().bug)

    def run(mesh):
        model, losses = train(config, steps=4)
        print(f"{mesh.size:4} devices, losses:", *(f"{loss:.5f}" for loss in losses))
        print(f"{'':14}norm of the embeddings: {jax.jit(embedding_norm)(model):.5f}")
        return {"model": model, "losses": losses}

    faketools.assert_mesh_invariant(run, [POD])
    print(f"The losses and the trained weights on {POD} match those on one device.")


if __name__ == "__main__":
    main()
