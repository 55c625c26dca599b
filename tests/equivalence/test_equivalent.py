import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import faketools as ft
from faketools import assert_equivalent as equivalent


def test_each_side_has_its_own_arguments():
    def spoil(state, ref):
        state["log"].append(1)
        state["host"] += 1
        ref[...] += 1
        return jax.jit(jnp.sin, donate_argnums=0)(state["x"]), state["host"], ref[...]

    state = {"x": jnp.ones(2), "host": np.zeros(2), "log": [], "key": jax.random.key(0)}
    ref = jax.new_ref(jnp.zeros(()))
    equivalent(spoil, spoil, state, ref)
    assert (state["x"].sum(), state["host"].sum(), state["log"], ref[...]) == (
        2,
        0,
        [],
        0,
    )


@pytest.mark.parametrize("fake", [ft.fake_mesh, ft.fake_devices])
def test_on_a_mesh(failure, fake):
    def scaled(factor):
        def fn(x, mesh):
            assert x.sharding == jax.NamedSharding(mesh, P("d"))
            return jax.jit(lambda x: jnp.sin(x * factor), donate_argnums=0)(x)

        return fn

    with fake(4), jax.set_mesh(mesh := jax.make_mesh((4,), ("d",))):
        x = jax.device_put(np.arange(8, dtype="f"), P("d"))
        equivalent(scaled(2), scaled(2.0), x, mesh)
        text = failure(equivalent, scaled(2), scaled(3), x, mesh)
    assert "A constant differs: f32[]  2.0 vs 3.0" in text


@pytest.mark.slow
def test_a_model_that_changes_its_state(failure):
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    call, x = nnx.jit(lambda model, x: model(x)), jnp.ones(64)
    equivalent(call, lambda model, x: model(x), model, x)
    text = failure(equivalent, lambda m, x: (call(m, x), call(m, x))[1], call, model, x)
    assert "raised" not in text


def test_tolerances_and_other_verdicts(failure):
    one, more = (lambda: {"y": np.float32(1)}), lambda: {"y": np.float32(1.01)}
    assert "['y']  f32[]  1.01 vs 1.0" in failure(equivalent, more, one)
    equivalent(more, one, rtol=0.02)
    equivalent(more, one, atol=0.02)
    assert "is f16[] in f" in failure(equivalent, lambda: {"y": np.float16(1)}, one)
    assert "missing in f" in failure(equivalent, dict, one)
    assert "has a NaN" in failure(equivalent, lambda: np.nan, lambda: np.nan)
    count = itertools.count().__next__
    assert "Two calls of g differ" in failure(equivalent, count, count)


def test_wrong_calls():
    gone = jnp.ones(2)
    gone.delete()
    for args, text in [
        ((1, jnp.sin), "f must be a function"),
        ((list, list), "returned no numbers"),
        ((jnp.sin, jnp.sin, gone), "deleted"),
        ((id, id, threading.Lock()), "close over"),
    ]:
        with pytest.raises(ft.MisuseError, match=text):
            equivalent(*args)
    with pytest.raises(ft.MisuseError, match="outside jit"):
        jax.jit(lambda x: equivalent(jnp.sin, jnp.sin, x))(1.0)


def test_python_numbers_have_the_types_that_jit_gives_them(failure):
    step = lambda count, rate: (count + 1, rate / 2)
    equivalent(jax.jit(step), step, 0, 0.1)
    assert "2 vs 1" in failure(equivalent, jax.jit(lambda: 2), lambda: 1)


@pytest.mark.parametrize(
    "wrap", [jax.jit, pytest.param(lambda f: f, marks=pytest.mark.slow)]
)
def test_mixed_precision_is_told_from_a_small_bug(failure, wrap):
    @jax.grad
    @jax.checkpoint
    def gradient(w, x):
        return jnp.tanh(x.astype("bfloat16") @ w.astype("bfloat16")).astype("f").mean()

    whole = wrap(gradient)

    def in_halves(count):
        return lambda w, x: (whole(w, x[:4]) + whole(w, x[4:])) / count

    w, x = np.split(np.random.default_rng(0).normal(size=(12, 4)).astype("f"), [4])
    assert not np.allclose(in_halves(2)(w, x), whole(w, x), rtol=1e-3)
    equivalent(in_halves(2), whole, w, x)
    assert failure(equivalent, in_halves(2.002), whole, w, x)


def test_half_precision_that_the_reference_lacks(failure):
    narrow = jax.jit(lambda x: jnp.sin(x.astype("bfloat16")).astype("f"))
    assert failure(equivalent, narrow, jnp.sin, np.float32([0.3, 1.1]))
