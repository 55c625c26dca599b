"""Flax, Haiku, Equinox and Optax programs give under each fake what real JAX gives."""

import functools

import jax
import numpy as np
import pytest
from jax import P, lax
from replicas.oracle import outcome

import faketools

eqx = pytest.importorskip("equinox")
hk = pytest.importorskip("haiku")
nn = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")
optax = pytest.importorskip("optax")

DEVICES = 2
BATCHES = np.random.default_rng(0).normal(size=(DEVICES, 4, 4)).astype("f")
ROWS = BATCHES.reshape(-1, 4)


def mapped(function, in_specs, out_specs, shard_map=jax.shard_map):
    mesh = jax.sharding.Mesh(jax.devices()[:DEVICES], "data")
    return shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, axis_name="data", rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jax.nn.relu(self.norm(self.linear(x))))


def numbers_of(*nodes):
    return jax.tree.leaves(nnx.state(nodes))


def nnx_pmap_step():
    model = Block(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

    @functools.partial(nnx.pmap, axis_name="data", in_axes=(None, None, 0))
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda m: (m(x) ** 2).mean())(model)
        optimizer.update(model, lax.pmean(grads, "data"))
        return loss

    return step(model, optimizer, BATCHES), numbers_of(model, optimizer)


def nnx_grad_around_shard_map_with_remat():
    model = Block(nnx.Rngs(0))
    layer = nnx.remat(lambda model, x: model(x))
    apply = mapped(layer, (P(), P("data")), P("data"), nnx.shard_map)
    loss, grads = nnx.jit(nnx.value_and_grad(lambda m: (apply(m, ROWS) ** 2).mean()))(
        model
    )
    return loss, jax.tree.leaves(grads), numbers_of(model)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False, axis_name="data")(nn.Dense(4)(x))
        return nn.Dropout(0.25, deterministic=False)(nn.relu(x))


def linen_pmap_step():
    model, key = nn.remat(LinenBlock)(), jax.random.key(0)

    def step(x):
        variables = model.init(key, x)

        def loss(params):
            given = {**variables, "params": params}
            y, stats = model.apply(given, x, rngs=key, mutable=["batch_stats"])
            return (y**2).mean(), stats

        return lax.pmean(jax.grad(loss, has_aux=True)(variables["params"]), "data")

    return jax.pmap(step, "data")(BATCHES)


class LinenWithMapInside(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(4, name="first")(x)

        def body(x):
            axes = nn.logical_to_mesh_axes(("batch",))[0]
            return x - lax.pmean(x, axes) + (self.is_initializing() or self.scaled(x))

        return mapped(body, P("data"), P("data"))(x)

    def scaled(self, x):
        return nn.Dense(4, name="inner")(x)


def linen_rules_and_a_submodule_inside_shard_map():
    model = LinenWithMapInside()
    with nn.logical_axis_rules([("batch", "data")]):
        first = model.init(jax.random.key(0), ROWS)["params"]["first"]
        params = {"params": {"first": first, "inner": first}}
        return jax.jit(jax.grad(lambda p: (model.apply(p, ROWS) ** 2).mean()))(params)


def haiku_pmap_step():
    @hk.transform_with_state
    def model(x):
        norm = hk.BatchNorm(True, True, 0.9, cross_replica_axis="data")
        return hk.dropout(hk.next_rng_key(), 0.25, norm(hk.Linear(4)(x), True))

    def step(x):
        key = jax.random.key(0)
        params, state = model.init(key, x)

        def loss(params):
            y, new_state = model.apply(params, state, key, x)
            return (y**3).mean(), new_state

        return jax.grad(loss, has_aux=True)(params)

    return jax.pmap(step, "data")(BATCHES)


def haiku_modules_inside_shard_map():
    def layers(x):
        for _ in range(2):  # Haiku numbers them with a counter.
            x = hk.Linear(4)(x)
            x -= lax.pmean(x, "data") / 2
        return x

    @hk.transform
    def model(x):
        inside = mapped(layers, P("data"), P("data"))
        x = hk.Linear(4)(hk.Linear(4)(x)) if hk.running_init() else inside(x)
        return hk.Linear(2)(x)

    params = model.init(jax.random.key(0), ROWS)
    return jax.grad(lambda p: (model.apply(p, None, ROWS) ** 2).mean())(params)


def equinox_pmap_step():
    model = eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0))

    @eqx.filter_pmap(in_axes=(None, 0), axis_name="data")
    def step(model, x):
        loss = lambda m: (jax.vmap(eqx.filter_checkpoint(m))(x) ** 2).mean()
        return lax.pmean(eqx.filter_grad(loss)(model), "data")

    return jax.tree.leaves(step(model, BATCHES))


def equinox_and_optax_in_shard_map():
    model = eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    optimizer = optax.apply_if_finite(
        optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.1, eps=1e-3)), 3
    )

    def step(params, state, x):
        def loss(params):
            return lax.pmean(
                (jax.vmap(eqx.combine(params, static))(x) ** 2).mean(), "data"
            )

        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    step = jax.jit(mapped(step, (P(), P(), P("data")), P()))
    return jax.tree.leaves(step(params, optimizer.init(params), ROWS))


PMAP_PROGRAMS = [nnx_pmap_step, linen_pmap_step, haiku_pmap_step, equinox_pmap_step]
MESH_PROGRAMS = [
    nnx_grad_around_shard_map_with_remat,
    linen_rules_and_a_submodule_inside_shard_map,
    haiku_modules_inside_shard_map,
    equinox_and_optax_in_shard_map,
]
FAKES = {
    "fake_pmap": [faketools.fake_pmap()],
    "fake_jit": [faketools.fake_devices(DEVICES), faketools.fake_jit()],
    "lockstep": [faketools.fake_devices(DEVICES), faketools.lockstep()],
    "fake_mesh": [faketools.fake_mesh(DEVICES)],
}


def under(fakes, program):
    for fake in reversed(fakes):
        program = fake(program)
    result = outcome(program)
    if isinstance(result, Exception):
        raise result
    return result


@functools.cache
def real(program):
    return under([faketools.fake_devices(DEVICES)], program)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "fake"),
    [
        (program, fake)
        for program in PMAP_PROGRAMS + MESH_PROGRAMS
        for fake in FAKES
        if fake != "fake_pmap" or program in PMAP_PROGRAMS
    ],
)
def test_same_as_real(program, fake):
    (tree, leaves), (real_tree, real_leaves) = (
        under(FAKES[fake], program),
        real(program),
    )
    assert tree == real_tree
    for (dtype, value), (real_dtype, real_value) in zip(
        leaves, real_leaves, strict=True
    ):
        assert dtype == real_dtype
        np.testing.assert_allclose(value, real_value, rtol=1e-4, atol=1e-5, strict=True)


class Noise(nn.Module):
    def __call__(self, carry, _):
        return carry, jax.random.bits(self.make_rng("noise"))


def test_linen_scan_draws_other_numbers_with_jit_off():
    """docs/fidelity.md lists this. It is so under JAX's own `disable_jit` too."""

    def draw():
        model = nn.scan(Noise, split_rngs={"noise": True}, length=3)()
        return model.apply({}, 0, None, rngs={"noise": jax.random.key(0)})[1].tolist()

    with jax.disable_jit():
        without_jit = draw()
    assert faketools.fake_jit()(draw)() == faketools.lockstep()(draw)() == without_jit
    assert draw() != without_jit
