"""Each bug of transformer.py, and the check that catches it. Run it with pytest.

Every check must pass on the right model, and fail once its bug is switched on. Each
runs no more of the model than it needs, on a small mesh.
"""

import contextlib
import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("flax.nnx")
pytest.importorskip("optax")

import transformer as t

import faketools

SMALL = t.Config(batch=4, length=8, width=8, heads=2, experts=2, layers=1)
MESH = {"fsdp": 2, "expert": 2, "seq": 4, "tp": 2}
ONE_DEVICE = dict.fromkeys(MESH, 1)
CHECKS = {}


def catches(bug, message):
    def register(check):
        CHECKS[bug] = check, message
        return check

    return register


def make_mesh(sizes, devices=None):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), devices=devices)


@contextlib.contextmanager
def on_mesh(sizes=MESH, fake=faketools.fake_mesh):
    with fake(math.prod(sizes.values())), jax.set_mesh(make_mesh(sizes)):
        yield


def activations(config):
    shape = config.batch, config.length, config.width
    values = np.random.default_rng(0).normal(size=shape)
    return jax.device_put(values.astype(jnp.dtype(config.dtype)), t.TOKENS)


@jax.jit
def call(layer, x):
    return layer(x)


def layer_and_input(kind, config):
    return kind(config, np.random.default_rng(0)), activations(config)


def step_arguments(config):
    return *t.initial_state(config), t.load_batch(config, 0), 0


# Results that depend on the mesh.


@catches("missing_psum", "Axis 'tp' alone breaks the result; axis 'expert' does not")
def experts_match_one_device(config):
    run = lambda mesh: call(*layer_and_input(t.Experts, config))
    faketools.assert_mesh_invariant(run, [{**ONE_DEVICE, "expert": 2, "tp": 2}])


@catches("ring_backwards", "Axis 'seq' alone breaks the result")
def attention_matches_one_device(config):
    run = lambda mesh: call(*layer_and_input(t.Attention, config))
    faketools.assert_mesh_invariant(run, [{**ONE_DEVICE, "seq": 4}])


def mask(config):
    return jax.jit(t.dropout_mask, static_argnums=0)(config, 0)


@catches("rbg_keys", "Axis 'fsdp' alone breaks the result")
def dropout_matches_one_device(config):
    faketools.assert_mesh_invariant(lambda _: mask(config), [{**ONE_DEVICE, "fsdp": 2}])


# Noise and weights in the wrong place.


@catches("same_dropout", "shards 0, 1, 2, 3 are equal")
def each_shard_has_its_own_mask(config):
    with on_mesh():
        faketools.assert_shards_differ(
            mask(dataclasses.replace(config, width=64)), "seq"
        )


@catches("lost_fsdp", r"attention\.out.* keeps 16 copies over axis 'fsdp'")
def every_weight_is_split_over_fsdp(config):
    with on_mesh(t.POD):
        model = t.Transformer(t.Config(bug=config.bug), seed=0)
        faketools.assert_tree_is_partitioned(model, axes=("fsdp",))


# A step that is slow, or does not run at all.


@catches("no_donation", "not donated")
def the_state_is_donated(config):
    config = dataclasses.replace(config, layers=0)
    # What the compiler makes of a program takes real devices, or fake_pod.
    with on_mesh({**ONE_DEVICE, "fsdp": 2}, faketools.fake_devices):
        step = t.make_step(config)
        faketools.assert_donated(step, *step_arguments(config), argnums=(0, 1))


@catches("host_sync", r"transformer\.py:\d+")
def the_loop_never_waits(config):
    with on_mesh(), faketools.assert_no_host_sync():
        t.train(dataclasses.replace(config, layers=0), steps=1)


@catches("float32_scalar", r"transformer\.py:\d+")
def products_are_in_bfloat16(config):
    config = dataclasses.replace(config, dtype="bfloat16")
    with on_mesh():
        program = call.trace(*layer_and_input(t.Block, config))
        faketools.assert_matmul_dtype(program, jnp.bfloat16)


@catches("gathered_batch", "axis 'fsdp'")
def only_weights_cross_the_slow_axis(config):
    config = dataclasses.replace(config, batch=64)
    with on_mesh({**ONE_DEVICE, "fsdp": 2, "tp": 2}, faketools.fake_devices):
        layer, x = layer_and_input(t.Attention, config)
        weights = sum(leaf.nbytes for leaf in jax.tree.leaves(layer))
        faketools.assert_collectives(call.lower(layer, x), max_bytes={"fsdp": weights})


@catches("cpu_only_metric", "does not lower for tpu")
def the_metric_runs_on_accelerators(config):
    with on_mesh():
        faketools.assert_lowers_for(t.embedding_norm, t.Transformer(config, seed=0))


@catches("coarse_lookup", "1 of 1 leaves differ")
def lookups_are_exact_on_a_tpu(config):
    with on_mesh(), faketools.fake_precision("tpu"):
        model, (tokens, _) = t.Transformer(config, seed=0), t.load_batch(config, 0)
        rows = np.asarray(model.embedding[...])[np.asarray(tokens)]
        faketools.assert_trees_all_close(
            jax.jit(t.Transformer.embed)(model, tokens), rows
        )


@pytest.mark.parametrize("bug", CHECKS)
def test_one_process(bug):
    check, message = CHECKS[bug]
    check(SMALL)
    with pytest.raises(AssertionError, match=message):
        check(dataclasses.replace(SMALL, bug=bug))


# Hosts that disagree. They start once, since that is what takes time.


def check_this_host(config):
    with jax.set_mesh(make_mesh(ONE_DEVICE, jax.local_devices())):
        faketools.assert_hosts_agree(t.Transformer(config, t.seed_of(config)))
    with jax.set_mesh(make_mesh({**ONE_DEVICE, "fsdp": 2})):
        tokens, _ = t.load_batch(config, 0)
        jax.jit(jnp.count_nonzero)(tokens)
        faketools.assert_shards_differ(tokens, "fsdp")


HOST_BUGS = {
    "seed_per_host": r"embedding.* host 1 differs from host 0",
    "same_batch": "shards 0, 1 are equal",
    "length_per_host": r"(?s)count_nonzero.*i32\[4,8\].*i32\[4,16\]",
}


def check_each_bug_in_turn():
    check = lambda bug: check_this_host(dataclasses.replace(SMALL, bug=bug))
    check(None)
    for bug in "seed_per_host", "same_batch":
        with pytest.raises(AssertionError, match=HOST_BUGS[bug]):
            check(bug)
    check("length_per_host")  # The hosts are stopped before they start the program.


def test_two_hosts():
    with pytest.raises(faketools.HostError, match=HOST_BUGS["length_per_host"]):
        faketools.run_on_hosts(check_each_bug_in_turn, check_programs=True)


def test_every_bug_has_a_check():
    assert sorted([*CHECKS, *HOST_BUGS]) == sorted(t.BUGS)
