"""Trains a small transformer on 1024 devices, and checks it against one device.

The model is written as for a pod: Flax NNX and Optax, weights split over "fsdp", heads
and hidden units over "tp", ring attention over "seq", a dropless mixture of experts
over "expert", and remat. Nothing but `main` knows of faketools.

`Config.bug` plants one of `BUGS`, in every layer or only in `bug_layer`. None of them
raises an error or shows in a plain test on one CPU; test_transformer.py catches each.
Try `--bug ring_backwards --bug-layer 1`.
"""

import argparse
import dataclasses
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import P, lax
from jax.experimental import multihost_utils

import faketools

BUGS = {
    "missing_psum": "the experts' partial sums are not added up",
    "ring_backwards": "keys and values go round the ring the wrong way",
    "pmean_for_psum": "the experts' partial sums are averaged",
    "wrong_expert": "every device uses the gates of the first expert",
    "local_positions": "the causal mask ignores where a block lies in the sequence",
    "scale_by_shard": "attention is scaled by the width of one shard",
    "ring_gradient": "in the backward pass, the ring does not turn round",
    "detached_ring": "keys and values that come from a neighbour get no gradient",
    "double_psum": "a gradient that JAX sums over tp is summed by hand as well",
    "local_token_count": "the loss is divided by one shard's number of tokens",
    "averaged_twice": "gradients of the mean loss are averaged over fsdp again",
    "local_clipping": "each shard clips gradients by its own norm",
    "seed_by_size": "the data's seed depends on the number of devices",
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
    "lost_moments": "a checkpoint leaves out the optimizer's state",
    "frozen_router": "a stop_gradient keeps the router from training",
    "kept_weights": "the log keeps an array of each step",
    "mean_of_means": "microbatches count alike, however many tokens they have",
    "padding_counts": "padding rows count in the mean of the loss",
    "logger_gathers": "the logger's thread gathers the loss from all hosts",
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
    bug_layer: int | None = None

    def __post_init__(self):
        if self.bug is not None and self.bug not in BUGS:
            raise ValueError(f"bug must be one of {', '.join(BUGS)}, got {self.bug!r}")

    def of_layer(self, layer):
        has_bug = self.bug_layer in (None, layer)
        return self if has_bug else dataclasses.replace(self, bug=None)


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


def with_gradient(function, backward):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda x: (function(x), None), lambda _, g: (backward(g),))
    return custom


def ring_attention(config, q, k, v):
    """Causal attention on one block of the sequence. The other blocks come by."""
    size, me, block = lax.axis_size("seq"), lax.axis_index("seq"), q.shape[1]
    step = -1 if config.bug == "ring_backwards" else 1
    ring = [(i, (i + step) % size) for i in range(size)]
    pass_on = lambda blocks: lax.ppermute(blocks, "seq", ring)
    if config.bug == "ring_gradient":
        pass_on = with_gradient(pass_on, pass_on)
    positions = jnp.arange(block)
    top, total, out = -jnp.inf, 0, 0  # A running softmax.
    for turn in range(size):
        if turn:
            k, v = pass_on((k, v))
        if turn and config.bug == "detached_ring":
            k, v = lax.stop_gradient((k, v))
        source = me if config.bug == "local_positions" else (me - turn) % size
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
        if self.config.bug == "scale_by_shard":
            scale *= jax.sharding.get_abstract_mesh().shape["tp"] ** 0.5
        q *= scale
        attend = functools.partial(ring_attention, self.config)
        heads = jax.shard_map(attend, in_specs=spec, out_specs=spec)(q, k, v)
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
    if config.bug == "double_psum":
        tokens = with_gradient(lambda x: x, lambda g: lax.psum(g, "tp"))(tokens)
    first = 0 if config.bug == "wrong_expert" else me * own
    gates = lax.dynamic_slice_in_dim(gates, first, own, axis=1)
    hidden = jax.nn.gelu(jnp.einsum("tw,ewf->tef", tokens, up)) * gates[..., None]
    out = jnp.einsum("tef,efw->tw", hidden, down)
    if config.bug != "missing_psum":
        out = (lax.pmean if config.bug == "pmean_for_psum" else lax.psum)(out, "tp")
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
        if self.config.bug == "frozen_router":
            gates = lax.stop_gradient(gates)
        specs = P("expert", None, "tp"), P("expert", "tp")
        up, down = jax.reshard((self.up[...], self.down[...]), specs)
        apply = jax.shard_map(
            functools.partial(apply_experts, self.config),
            in_specs=(TOKENS, TOKENS, *specs),
            out_specs=TOKENS,
            check_vma=False,
        )
        return apply(x, gates, up.astype(x.dtype), down.astype(x.dtype))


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
        self.blocks = nnx.List(
            Block(config.of_layer(i), rng) for i in range(config.layers)
        )

    def embed(self, tokens):
        chosen = jax.nn.one_hot(tokens, self.config.vocabulary, dtype=self.config.dtype)
        precision = "default" if self.config.bug == "coarse_lookup" else "highest"
        with jax.default_matmul_precision(precision):
            return multiply("bsv,vw->bsw", chosen, self.embedding, TOKENS)

    def __call__(self, tokens, step):
        x = self.embed(tokens) * dropout_mask(self.config, step)
        x /= 1 - self.config.dropout
        for i, block in enumerate(self.blocks):
            with jax.named_scope(f"block{i}"):
                x = jax.checkpoint(Block.__call__)(block, x)
        return multiply("bsw,vw->bsv", normalize(x), self.embedding, TOKENS)


def seed_of(config):
    return jax.process_index() if config.bug == "seed_per_host" else 0


def load_batch(config, step):
    """Returns tokens and their successors, in sequences that count up in threes."""
    host, rows = jax.process_index(), config.batch // jax.process_count()
    size = jax.device_count() if config.bug == "seed_by_size" else 0
    rng = np.random.default_rng([step, 0 if config.bug == "same_batch" else host, size])
    length = config.length * (1 + host if config.bug == "length_per_host" else 1)
    starts = rng.integers(config.vocabulary, size=(rows, 1))
    text = (starts + 3 * np.arange(length + 1)).astype(np.int32) % config.vocabulary
    sharding = jax.NamedSharding(jax.sharding.get_mesh(), TOKENS)
    batch = text[:, :-1], text[:, 1:]
    return jax.make_array_from_process_local_data(sharding, batch)


def count_tokens(batch):
    """Padding has a successor of -1."""
    return (batch[1] >= 0).sum()


def loss_of(model, batch, step):
    tokens, successors = batch
    logits = model(tokens, step).astype(jnp.float32)
    labels = jax.nn.one_hot(successors, model.config.vocabulary)
    total, count = (
        optax.softmax_cross_entropy(logits, labels).sum(),
        count_tokens(batch),
    )
    if model.config.bug == "padding_counts":
        count = tokens.size
    if model.config.bug == "local_token_count":
        count = np.prod(jax.typeof(tokens).sharding.shard_shape(tokens.shape))
    return total / count


def accumulated_loss(model, microbatches, step):
    losses = [loss_of(model, each, step) for each in microbatches]
    if model.config.bug == "mean_of_means":
        return sum(losses) / len(losses)
    counts = [count_tokens(each) for each in microbatches]
    return sum(map(jnp.multiply, losses, counts)) / sum(counts)


def clipped(config, gradient):
    """Bounds the norm of the embeddings' gradient, which is the first to blow up."""

    def clip(block):
        square = (block * block).sum()
        if config.bug != "local_clipping":
            square = lax.psum(square, ("tp", "fsdp"))
        return block * jnp.minimum(1, 0.1 * lax.rsqrt(square))

    return jax.shard_map(clip, out_specs=P("tp", "fsdp"))(gradient)


def loss_and_gradients(model, batch, step):
    loss, grads = jax.value_and_grad(loss_of)(model, batch, step)
    grads.embedding = jax.tree.map(
        functools.partial(clipped, model.config), grads.embedding
    )
    if model.config.bug == "averaged_twice":
        replicas = jax.sharding.get_abstract_mesh().shape["fsdp"]
        grads = jax.tree.map(lambda gradient: gradient / replicas, grads)
    return loss, grads


def embedding_norm(model):
    """Returns the largest singular value of the embeddings, to watch for blow-ups."""
    table = jax.reshard(model.embedding[...], P())
    symmetric = model.config.bug != "cpu_only_metric"
    eigenvalues = jnp.linalg.eigvalsh if symmetric else jnp.linalg.eigvals
    return jnp.sqrt(jnp.abs(eigenvalues(table.T @ table)).max())


@functools.cache
def make_step(config):
    def train_step(model, moments, batch, step):
        loss, grads = loss_and_gradients(model, batch, step)
        updates, moments = OPTIMIZER.update(grads, moments, model)
        return optax.apply_updates(model, updates), moments, loss

    donated = (0,) if config.bug == "no_donation" else (0, 1)
    return jax.jit(train_step, donate_argnums=donated)


def initial_state(config):
    model = Transformer(config, seed_of(config))
    return model, jax.jit(OPTIMIZER.init)(model)


def resumed(config, model, moments):
    """Returns the state as it comes back from a checkpoint."""
    restore = lambda x: jax.device_put(np.array(x), x.sharding)
    model = jax.tree.map(restore, model)
    if config.bug == "lost_moments":
        return model, jax.jit(OPTIMIZER.init)(model)
    return model, jax.tree.map(restore, moments)


def log_weights(config, history, model):
    magnitudes = jnp.abs(model.embedding[...])
    history.append(
        magnitudes if config.bug == "kept_weights" else float(magnitudes.max())
    )


def log_in_the_background(config, write, loss):
    """Starts a thread that writes every host's loss, and returns it."""
    gather = multihost_utils.process_allgather
    if config.bug == "logger_gathers":
        thread = threading.Thread(target=lambda: write(gather(loss)), name="logger")
    else:
        thread = threading.Thread(target=write, args=[gather(loss)], name="logger")
    thread.start()
    return thread


def train(config, steps, resume_at=None):
    """Trains on the current mesh, and returns the model and each step's loss."""
    model, moments = initial_state(config)
    losses = []
    for step in range(steps):
        if step == resume_at:
            model, moments = resumed(config, model, moments)
        batch = load_batch(config, step)
        model, moments, loss = make_step(config)(model, moments, batch, step)
        losses.append(float(loss) if config.bug == "host_sync" else loss)
    return model, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--bug", choices=BUGS)
    parser.add_argument("--bug-layer", type=int)
    config = Config(**vars(parser.parse_args()))

    def run(mesh):
        model, losses = train(config, steps=4)
        print(f"{mesh.size:4} devices, losses:", *(f"{loss:.5f}" for loss in losses))
        print(f"{'':14}norm of the embeddings: {jax.jit(embedding_norm)(model):.5f}")
        return {"model": model, "losses": losses}

    faketools.assert_mesh_invariant(run, [POD])
    print(f"The losses and the trained weights on {POD} match those on one device.")


if __name__ == "__main__":
    main()
