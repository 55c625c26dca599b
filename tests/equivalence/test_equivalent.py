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
