"""Each bug of transformer.py, and the check that catches it. Run it with pytest.

Every check must pass on the right model, and fail once its bug is switched on. Each
runs no more of the model than it needs, on a small mesh.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import math
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import multihost_utils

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


@catches("seed_by_size", r"outside JAX:\n  argument batch\[0\] of loss_of")
def the_data_is_the_same_on_any_mesh(config):
    config = dataclasses.replace(config, layers=0)
    run = lambda mesh: jax.jit(t.loss_of)(
        t.Transformer(config, 0), t.load_batch(config, 0), 0
    )
    faketools.assert_mesh_invariant(run, [{**ONE_DEVICE, "fsdp": 2}])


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


# Bugs of a long run.


@catches("lost_moments", r"different code.*\n  in f: .*transformer\.py:\d+ in resumed")
def a_resumed_run_matches_an_unbroken_one(config):
    run = functools.partial(t.train, dataclasses.replace(config, layers=0), 2)
    with on_mesh({**ONE_DEVICE, "fsdp": 2}):
        faketools.assert_equivalent(lambda: run(resume_at=1), run)


@catches("frozen_router", r"router.* stop_gradient at .*transformer\.py:\d+")
def every_weight_trains(config):
    with on_mesh({**ONE_DEVICE, "expert": 2}):
        loss = lambda layer, x: (layer(x) ** 2).sum()
        faketools.assert_gradients_flow(loss, *layer_and_input(t.Experts, config))


@catches("kept_weights", r"f32\[32,8\]  1 array and 1.0 KiB a call .* in log_weights")
def the_log_keeps_no_arrays(config):
    with on_mesh():
        model, history = t.Transformer(config, seed=0), []
        faketools.assert_no_leak(lambda: t.log_weights(config, history, model))


def loss_in_parts(config, rows, padding=0, parts=1):
    """The loss of a batch's first `rows` rows, followed by rows of padding."""
    config = dataclasses.replace(config, layers=0, dropout=0.0)
    batch = [
        np.pad(np.asarray(x)[:rows], ((0, padding), (0, 0)), constant_values=-1)
        for x in t.load_batch(config, 0)
    ]
    microbatches = list(zip(*(np.split(x, parts) for x in batch), strict=True))
    model = t.Transformer(
        dataclasses.replace(config, batch=(rows + padding) // parts), 0
    )
    return jax.jit(t.accumulated_loss)(model, jax.device_put(microbatches, t.TOKENS), 0)


@catches("mean_of_means", "1 of 1 leaves differ")
def microbatches_match_the_whole_batch(config):
    loss = functools.partial(loss_in_parts, config, rows=3, padding=1)
    with on_mesh(ONE_DEVICE):
        faketools.assert_equivalent(lambda: loss(parts=2), loss)


@catches("padding_counts", r"transformer\.py:\d+ in loss_of: div(.|\n)*32.0 vs 16.0")
def padding_changes_nothing(config):
    loss = functools.partial(loss_in_parts, config, rows=2)
    with on_mesh(ONE_DEVICE):
        faketools.assert_equivalent(lambda: loss(padding=2), loss)


@pytest.mark.parametrize("bug", CHECKS)
def test_one_process(bug):
    check, message = CHECKS[bug]
    check(SMALL)
    with pytest.raises(AssertionError, match=message):
        check(dataclasses.replace(SMALL, bug=bug))


# The first line that differs, in the whole model.

ATTENTION, EXPERTS = "jax.shard_map(attend", "return apply(x"
# For each bug: the axis that shows it, the layer that gets it, the pass, and the line.
LINES = {
    "missing_psum": ("tp", 0, "forward", EXPERTS),
    "pmean_for_psum": ("tp", 1, "forward", EXPERTS),
    "wrong_expert": ("expert", 1, "forward", EXPERTS),
    "ring_backwards": ("seq", 1, "forward", ATTENTION),
    "local_positions": ("seq", 0, "forward", ATTENTION),
    "scale_by_shard": ("tp", 1, "forward", "q *= scale"),
    "ring_gradient": ("seq", 0, "backward", ATTENTION),
    "detached_ring": ("seq", 1, "backward", ATTENTION),
    "double_psum": ("tp", 1, "backward", EXPERTS),
    "rbg_keys": ("fsdp", None, "forward", "return draw(key"),
    "same_dropout": ("fsdp", None, "forward", "return draw(key"),
    "local_token_count": ("fsdp", None, "forward", "return total / count"),
    "averaged_twice": ("fsdp", None, "forward", "gradient / replicas"),
    "local_clipping": ("fsdp", None, "forward", "jax.shard_map(clip"),
}


def verdict_on_the_line(bug):
    """Returns "right", "false" or "none"."""
    axis, layer, direction, code = LINES[bug]
    layers = 0 if layer is None else 2
    config = dataclasses.replace(SMALL, bug=bug, bug_layer=layer, layers=layers)
    needs_gradients = direction == "backward" or layer is None
    program = jax.jit(t.loss_and_gradients if needs_gradients else t.loss_of)
    run = lambda mesh: program(t.Transformer(config, 0), t.load_batch(config, 0), 0)
    with pytest.raises(AssertionError) as caught:
        faketools.assert_mesh_invariant(run, [{**ONE_DEVICE, axis: MESH[axis]}])
    print(caught.value)
    named = re.search(
        r"results do not.*\n.*transformer\.py:(\d+) (.*)", str(caught.value)
    )
    if named is None:
        return "none" if "No line can be named" in str(caught.value) else "false"
    line = inspect.getsource(t).splitlines()[int(named[1]) - 1]
    facts = f"{direction} pass" + ("" if layer is None else f", scope 'block{layer}'")
    return "right" if code in line and facts in named[2] else "false"


def test_every_line_is_right():
    """Each bug compiles the model four times, so it takes ALL_BUGS=1 to try all."""
    bugs = LINES if os.getenv("ALL_BUGS") else ["double_psum", "local_token_count"]
    verdicts = {bug: verdict_on_the_line(bug) for bug in bugs}
    print(collections.Counter(verdicts.values()))
    assert verdicts == dict.fromkeys(bugs, "right")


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
        faketools.run_on_hosts(check_each_bug_in_turn)


def log_with_and_without_the_bug():
    for bug in None, "logger_gathers":
        config = dataclasses.replace(SMALL, bug=bug)
        logger = t.log_in_the_background(config, print, np.ones(1))
        multihost_utils.sync_global_devices("step")
        logger.join()


def test_a_logger_that_races_the_loop():
    with pytest.raises(faketools.HostError, match="(?s)two threads at once.*<lambda>"):
        faketools.run_on_hosts(log_with_and_without_the_bug)


def test_every_bug_has_a_check():
    assert {*CHECKS, *LINES, *HOST_BUGS, "logger_gathers"} == {*t.BUGS}
