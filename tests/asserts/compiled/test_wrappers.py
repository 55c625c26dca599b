"""Flax's and Equinox's wrappers of jit, and models with functions as leaves."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental.layout import Layout

import faketools as ft

nnx, eqx, optax = map(pytest.importorskip, ["flax.nnx", "equinox", "optax"])
X = np.ones((8, 4), "f")


def nnx_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda m: m(x).sum())(model)
    optimizer.update(model, grads)
    return loss


def nnx_state(**options):
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0), **options)
    return model, nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)


def eqx_step(x, model):
    grads = eqx.filter_grad(lambda m: jax.vmap(m)(x).sum())(model)
    return eqx.apply_updates(model, grads)


@pytest.fixture
def mlp():
    return eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0))


@pytest.mark.parametrize("graph", [True, False])
def test_nnx_donation(graph, failure):
    model, optimizer = nnx_state()
    step = nnx.jit(nnx_step, donate_argnums=(0, 1), graph=graph)
    for function in step, step.lower(model, optimizer, X).compile():
        ft.assert_donated(function, model, optimizer, X, argnums=(0, 1))
        ft.assert_layout_preserved(function, model, optimizer, X)
    half = nnx.jit(nnx_step, donate_argnums=0, graph=graph)
    text = failure(ft.assert_donated, half, model, optimizer, X, argnums=(0, 1))
    assert "3 of 5 leaves" in text
    assert "\n  optimizer.step" in text
    step(model, optimizer, X)
    assert optimizer.step[...] == 1


@pytest.mark.parametrize("graph", [True, False])
def test_nnx_leaf_that_changed(graph, failure):
    def widen(model):
        model.a.set_value(jnp.float32(model.a[...]))
        model.b[...] *= 2

    model = nnx.Dict({name: nnx.Param(jnp.ones(8, jnp.bfloat16)) for name in "ab"})
    step = nnx.jit(widen, donate_argnums=0, graph=graph)
    for text in (
        failure(ft.assert_layout_preserved, step, model),
        failure(ft.assert_donated, step, model, argnums=0),
    ):
        assert "model.a" in text and "model.b" not in text


def test_equinox_donation(mlp, failure):
    step = eqx.filter_jit(eqx_step, donate="all-except-first")
    for function in step, step.lower(X, mlp).compile():
        ft.assert_donated(function, X, mlp, argnums=1)
        ft.assert_layout_preserved(function, X, mlp)
    text = failure(ft.assert_donated, eqx.filter_jit(eqx_step), X, mlp, argnums=1)
    assert "model.layers[0].weight  f32[4,4]  64 B  is not donated" in text


def test_equinox_method(failure):
    class Counter(eqx.Module):
        @eqx.filter_jit(donate="all")
        def step(self, count):
            return count + 1

    ft.assert_donated(Counter().step, jnp.ones(3), argnums=0)


def test_collectives(line, put, mlp):
    x = put(line, P("d"))
    step = nnx.jit(nnx_step)
    lowered = step.lower(*nnx_state(), x), eqx.filter_jit(eqx_step).lower(x, mlp)
    traced = step.trace(*nnx_state(), x)
    for program in traced, *lowered, *(each.compile() for each in lowered):
        ft.assert_collectives(program, all_reduce=range(1, 5))
        assert all(__file__ in each.source for each in ft.collectives_of(program))


def test_an_object_that_only_owns_a_program_is_refused():
    class Trainer:
        def __init__(self):
            self.program = jax.jit(jnp.sin).lower(1.0)

    with pytest.raises(TypeError, match="must be a Lowered"):
        ft.collectives_of(Trainer())


def test_products(mlp, failure):
    step, state = nnx.jit(nnx_step), nnx_state(dtype=jnp.bfloat16)
    for program in step.trace(*state, X), step.lower(*state, X):
        ft.assert_matmul_dtype(program, jnp.bfloat16)
        number = inspect.getsourcelines(nnx_step)[1] + 1
        text = failure(ft.assert_matmul_dtype, program, jnp.float32)
        assert f"test_wrappers.py:{number}  dot_general" in text
    ft.assert_matmul_dtype(eqx.filter_jit(eqx_step).lower(X, mlp), jnp.float32)


def test_lowering(mlp, failure):
    for step in nnx_step, nnx.jit(nnx_step):
        ft.assert_lowers_for(step, *nnx_state(), X)
    for step in eqx_step, eqx.filter_jit(eqx_step):
        ft.assert_lowers_for(step, X, mlp)

    def update(model):
        model.kernel[...] = jax.scipy.linalg.schur(model.kernel[...])[0]

    for step in update, nnx.jit(update), eqx.filter_jit(lambda m: (update(m), m)):
        assert "schur" in failure(ft.assert_lowers_for, step, nnx_state()[0])


def test_executables(four_devices, mlp):
    for step in eqx_step, eqx.filter_jit(eqx_step):
        ft.assert_executable_portable(step, X, mlp)
    ft.assert_executable_portable(nnx.jit(nnx_step), *nnx_state(), X)
    device = jax.devices()[2]
    reloaded = ft.reload_executable(eqx.filter_jit(jnp.sin).lower(X).compile(), device)
    assert reloaded(X).device == device
    ft.assert_layout([mlp.layers[0].weight, mlp.activation], Layout((0, 1)))


def test_training_makes_no_host_sync(mlp):
    state = nnx_state()
    with ft.assert_no_host_sync():
        nnx.jit(nnx_step)(*state, X)
        eqx.filter_jit(eqx_step)(X, mlp)


def test_a_new_optimizer_is_explained():
    step = nnx.jit(nnx_step)
    step(*nnx_state(), X)
    state = nnx_state()
    with pytest.raises(AssertionError) as caught, ft.assert_max_compiles(0):
        step(*state, X)
    text = str(caught.value)
    assert "tx" in text and "differ only by identity" in text
    assert "again at test_wrappers.py" in text
    assert "nnx_step (test_wrappers.py:" in text

    counted = nnx.jit(ft.assert_max_traces(nnx_step, n=1))
    counted(*nnx_state(), X)
    with pytest.raises(AssertionError, match=r"(?s)optimizer.*tx.*only by identity"):
        counted(*nnx_state(), X)
