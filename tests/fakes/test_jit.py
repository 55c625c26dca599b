"""With jit off, code on an Explicit mesh gives the values and types that jit gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.experimental import layout

import faketools

X = np.random.default_rng(0).uniform(0.1, 0.9, (4, 4)).astype("f")
FUNCTIONS = {
    "log_softmax": nn.log_softmax,
    "softmax": nn.softmax,
    "logsumexp": lambda x: nn.logsumexp(x, -1),
    "maximum": lambda x: jnp.maximum(x, 0.5) + jnp.minimum(0.3, x),
    "clip": lambda x: jnp.clip(x, 0.2, 0.7) + lax.clamp(0.2, x, 0.7),
    "activations": lambda x: nn.relu(x) + nn.gelu(x) + nn.elu(x) + nn.softplus(x),
    "powers": lambda x: x**x + 2.0**x + x**2.5 + abs(x),
    "where": lambda x: jnp.where(x > 0.5, x, 0.0) + jnp.full_like(x, 2.0),
    "full_of_a_tracer": lambda x: jnp.full_like(lax.stop_gradient(x), x.sum()) * x,
    "statistics": lambda x: nn.standardize(x) * x.max(-1, keepdims=True),
    "cumulative": lambda x: lax.cummax(x, 1) + jnp.cumsum(x, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_on_an_explicit_mesh(name, four_devices):
    def loss(x):
        return (FUNCTIONS[name](x) ** 2).sum()

    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        x = jax.device_put(X, jax.P("d"))
        real = jax.jit(jax.grad(loss))(x)
        with faketools.fake_jit():
            got = jax.jit(jax.grad(loss))(x)
    assert jax.typeof(got) == jax.typeof(real)
    np.testing.assert_allclose(got, real, rtol=1e-3, atol=1e-5)


@pytest.mark.skipif(not hasattr(layout, "explicit_layout"), reason="Needs a newer JAX.")
def test_explicit_layout():
    in_layouts = (layout.Layout((1, 0)),)
    step = jax.jit(layout.explicit_layout(jnp.sin, in_layouts=in_layouts))
    gradient = jax.grad(lambda x: step(x).sum())
    with faketools.fake_jit():
        np.testing.assert_allclose(step(X), np.sin(X), rtol=1e-6)
        np.testing.assert_allclose(gradient(X), np.cos(X), rtol=1e-6)


@pytest.mark.parametrize("fake", ["fake_jit", "lockstep"])
def test_the_shardings_that_a_program_asks_for(fake, mesh):
    rows, columns = (jax.NamedSharding(mesh, s) for s in (jax.P("d"), jax.P(None, "m")))

    def run():
        init = jax.jit(
            lambda: {"w": jnp.ones((4, 4)), "n": 0},
            out_shardings={"w": rows, "n": None},
        )
        scale = jax.jit(lambda n, x: n * x, static_argnums=0, in_shardings=(columns,))
        move = jax.jit(lambda x: 2 * x, out_shardings=jax.P("m"))
        results = [init()["w"], scale(2, X)]
        with jax.set_mesh(mesh):
            results += jax.vjp(move, jax.device_put(X, rows))[:1]
        if not mesh.explicit_axes:
            results.append(jax.jit(lambda x: lax.with_sharding_constraint(x, rows))(X))
        with pytest.raises(ValueError, match="does not match"):
            scale(2, results[0])
        return results

    real = run()
    with getattr(faketools, fake)():
        got = run()
    for ours, theirs in zip(got, real, strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, 2)
        np.testing.assert_array_equal(ours, theirs)


def test_device_put_to_another_order_of_devices(line):
    backwards = jax.sharding.Mesh(line.devices[::-1], "d")
    there = jax.NamedSharding(backwards, jax.P("d"))
    with faketools.fake_jit():
        x = jax.device_put(
            jax.device_put(X, jax.NamedSharding(line, jax.P("d"))), there
        )
    assert x.sharding == there
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("fake", ["fake_jit", "fake_pmap_and_jit", "lockstep"])
def test_loops_and_branches_make_arrays_of_numbers(fake, four_devices):
    def body(x):
        return (
            lax.fori_loop(0, 2, lambda i, c: c + ~(i == 0), x),
            lax.scan(lambda c, _: (False, ~c), True, length=2)[1],
            lax.cond(True, lambda n: n.astype("f"), lambda n: 0.0, 1),
            ~lax.switch(1, [lambda: True, lambda: False]),
        )

    real = jax.device_get(jax.pmap(body)(X))
    with getattr(faketools, fake)():
        faketools.assert_trees_all_equal(jax.pmap(body)(X), real, strict=True)


LOOPS = {
    "scan": lambda f, c: lax.scan(lambda c, _: (f(c), None), c, length=2)[0],
    "fori_loop": lambda f, c: lax.fori_loop(0, 2, lambda _, c: f(c), c),
    "while_loop": lambda f, c: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, c)
    )[1],
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
@pytest.mark.parametrize(
    "body",
    [
        lambda c: {"w": c["w"] * np.float32(2)},
        lambda c: {"w": c["w"][None]},
        lambda c: c.update(b=c["w"]) or c,
    ],
    ids=["dtype", "shape", "structure"],
)
def test_a_carry_that_changes_its_type_is_refused(loop, body):
    for fake in faketools.fake_jit(False), faketools.fake_jit():
        with fake, pytest.raises(TypeError, match="carry"):
            loop(body, {"w": jnp.ones(2, jnp.bfloat16)})


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
@pytest.mark.parametrize("start", [0, np.float64(1)])
def test_a_carry_that_jax_converts_is_accepted(loop, start):
    def body(c):
        return c + jnp.float32(0.5)

    real = loop(body, start)
    with faketools.fake_jit():
        faketools.assert_trees_all_equal(loop(body, start), real, strict=True)


def test_numpy_arguments_become_jax_arrays():
    def step(state, size, *, scale, repeats):
        assert isinstance(size, np.integer) and isinstance(repeats, np.integer)
        w = state["w"]
        w += 1
        return w[7], w.at[0].set(scale), scale * 2, w.astype(jnp.bfloat16) * 0.5

    def run():
        state, two = {"w": np.arange(3.0)}, np.int64(2)
        jitted = jax.jit(step, static_argnames=("size", "repeats"))
        return jitted(state, two, scale=np.float64(3), repeats=two), state

    real = run()
    with faketools.fake_jit():
        faketools.assert_trees_all_equal(run(), real, strict=True)


def test_a_product_of_numpy_arguments_is_rounded():
    x = np.eye(16, dtype="f") * (1 + 2**-9)
    with faketools.fake_jit(), faketools.fake_precision("tpu"):
        assert jax.jit(lambda x: x @ x)(x)[0, 0] == 1
