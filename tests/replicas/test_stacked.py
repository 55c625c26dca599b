"""The cost of the stacked engine: memory, program size and work at lowering."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import faketools
from faketools._jax import jaxprs
from faketools._replicas.stacked import interpreter, whole_program
from faketools._replicas.stacked.values import Stacked

REPLICAS = np.arange(4096)


def on_one_device(body, shape, in_specs, out_specs, *avals):
    """Returns `shard_map(body)` on a mesh of `shape`, as a program for one device."""
    mesh = jax.sharding.AbstractMesh(shape, ("data", "model"), (AxisType.Auto,) * 2)
    mapped = jax.shard_map(body, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    jaxpr = jax.make_jaxpr(mapped)(*avals)

    def run(*args):
        results = whole_program.evaluate(jaxpr, list(map(Stacked, args)), "cpu")
        return [result.array for result in results]

    return jax.jit(run)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


@pytest.mark.parametrize(
    "groups",
    [
        REPLICAS.reshape(2, -1),
        REPLICAS.reshape(-1, 2).T,
        np.random.default_rng(0).permutation(REPLICAS).reshape(2, -1),
    ],
    ids=["neighbours", "alternate", "shuffled"],
)
def test_a_grouped_gather_is_stored_once_for_each_group(groups):
    def body(x):
        gathered = lax.all_gather(x, "i", axis_index_groups=groups.tolist())
        return x @ (gathered.T @ gathered)

    x = np.random.default_rng(1).normal(size=(4096, 64)).astype(np.float32)
    with faketools.fake_pmap():
        compiled = jax.pmap(body, "i").lower(x).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 8 * x.nbytes
        got = compiled(x)
    for group in groups:
        np.testing.assert_allclose(
            got[group], x[group] @ (x[group].T @ x[group]), 0, 0.1
        )


def layer(x, w):
    size = lax.axis_size("data")
    x = lax.ppermute(x, "data", [(i, (i + 1) % size) for i in range(size)])
    hidden = x @ lax.all_gather(w, "data", tiled=True)
    return lax.psum(hidden * lax.axis_index("data"), "model")


def lowered_layer(data):
    x, w = floats(data, 1024), floats(1024, 1024)
    specs = (P("data"), P("data", "model")), P("data")
    return on_one_device(layer, (data, 8), *specs, x, w).lower(x, w)


def test_a_gather_over_one_axis_is_not_stored_along_it():
    memory = lowered_layer(512).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 3 * memory.argument_size_in_bytes


def test_the_program_does_not_grow_with_the_mesh():
    small, large = (lowered_layer(data).as_text() for data in (4, 512))
    assert small.count("\n") == large.count("\n")
    assert len(large) < 1.1 * len(small)


def nested(x, depth=12):
    def turn(carry, _):
        inner = lambda: nested(x, depth - 1) if depth else x
        return carry + lax.cond(carry >= 0, inner, lambda: 0.0), None

    return lax.scan(turn, 0.0, length=1)[0]


def shifting(x):
    turn = lambda carry, _: ([x, *map(jnp.sin, carry[:-1])], None)
    return lax.scan(turn, [0.0] * 40, length=40)[0][-1]


@pytest.mark.parametrize("body", [nested, shifting])
def test_lowering_visits_each_equation_about_once(body, monkeypatch):
    visits, real = [], interpreter.Interpreter._apply
    counted = lambda *args: (visits.append(1), real(*args))[1]
    monkeypatch.setattr(interpreter.Interpreter, "_apply", counted)
    with faketools.fake_pmap():
        jax.pmap(body).lower(np.ones(4, np.float32))
    assert 0 < len(visits) <= len(list(jaxprs.equations(jax.make_jaxpr(body)(1.0))))


def test_replicas_that_would_deadlock_are_named_with_their_coordinates():
    def body(x):
        alone = (lax.axis_index("data") == 1) & (lax.axis_index("model") == 2)
        return lax.cond(alone, lambda: x, lambda: x * lax.psum(x, "model"))

    x, spec = np.ones((2, 4), np.float32), P("data", "model")
    with pytest.raises(jax.errors.JaxRuntimeError) as raised:
        jax.block_until_ready(on_one_device(body, (2, 4), spec, spec, x)(x))
    jax._src.dispatch.runtime_tokens.clear()  # JAX would raise it again at exit.
    message = str(raised.value).rpartition("CollectiveMismatchError")[2]
    assert "replica 4 (data=1, model=0) reached psum at" in message
    assert "test_stacked.py" in message
    assert "but replica 6 (data=1, model=2) took another branch" in message


def test_a_gradient_is_not_stored_for_each_replica_before_its_sum():
    def gradient(x, w):
        def loss(w):
            whole = lax.all_gather(w, "data", tiled=True)
            return lax.psum(
                jnp.sum(jnp.sin(x @ whole) * (x @ whole)), ("data", "model")
            )

        return jax.grad(loss)(w)

    random, split = np.random.default_rng(0), P("data", "model")
    x, w = (random.normal(size=(n, 256)).astype(np.float32) / 8 for n in (128, 256))
    program = on_one_device(gradient, (128, 2), (P("data"), split), split, x, w)
    compiled = program.lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * w.nbytes
    expected = jax.grad(lambda w: jnp.sum(jnp.sin(x @ w) * (x @ w)))(w)
    np.testing.assert_allclose(compiled(x, w)[0], expected, atol=1e-5)


def scatter_over(axis):
    return lambda y: lax.psum_scatter(y, axis, tiled=True)


def sum_over(axis):
    return lambda y: lax.psum(y, axis)


def summed_in_steps(steps, x):
    y = x[0].T @ (x[0] + 1)
    for step in steps:
        y = step(y).T
    return y[None]


@pytest.mark.parametrize("shape", [(32, 16), (512, 1), (1, 512)])
@pytest.mark.parametrize("first", [sum_over, scatter_over])
@pytest.mark.parametrize("axes", [("data", "model"), ("model", "data")])
def test_a_product_summed_axis_by_axis_is_stored_for_neither(axes, first, shape):
    steps, spec = (first(axes[0]), scatter_over(axes[1])), P(("data", "model"))
    x, body = floats(512, 1, 512), lambda x: summed_in_steps(steps, x)
    out = spec if first is scatter_over else P(axes[1])
    memory = on_one_device(body, shape, spec, out, x).lower(x).compile()
    assert memory.memory_analysis().temp_size_in_bytes < 6 * 512 * 512 * 4


@pytest.mark.parametrize("seed", range(6))
def test_sums_of_sums_of_a_product_are_those_of_real_devices(seed):
    random, spec = np.random.default_rng(seed), P(("a", "b", "c", "d"))
    kinds = random.choice([sum_over, scatter_over], (4, 3))
    chains = [[kind(str(random.choice([*"abcd"]))) for kind in row] for row in kinds]
    x = np.float32(random.integers(-9, 9, (8, 3, 8)))

    def body(x):
        ends = [
            jax.jit(summed_in_steps, static_argnums=0)(tuple(c[:2]), x)
            for c in chains * 2
        ]
        return [
            chain[2](y[0] + y[0])[None]
            for chain, y in zip(chains * 2, ends, strict=True)
        ]

    def results(fake):
        with fake(8):
            mesh = jax.sharding.Mesh(
                np.reshape(jax.devices(), (2, 2, 1, 2)), (*"abcd",)
            )
            mapped = jax.shard_map(
                body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
            )
            return jax.device_get(jax.jit(mapped)(x))

    faketools.assert_trees_all_equal(
        results(faketools.fake_mesh), results(faketools.fake_devices)
    )


@pytest.mark.parametrize("seed", range(9))
def test_the_sum_of_a_product_with_any_dimensions(seed):
    random = np.random.default_rng(seed)
    sizes = dict(zip("abklmn", random.integers(2, 5, 6), strict=True))
    batch, contracted = "ab"[: seed % 3], "kl"[: seed // 3]
    left, right = (list(random.permutation([*batch, *contracted, x])) for x in "mn")
    numbers = [
        [[side.index(letter) for letter in letters] for side in (left, right)]
        for letters in (contracted, batch)
    ]
    x, y = (
        np.float32(random.integers(-9, 9, (3, *map(sizes.get, side))))
        for side in (left, right)
    )
    with faketools.fake_pmap():
        body = lambda x, y: lax.psum(lax.dot_general(x, y, numbers), "i")
        got = jax.pmap(body, "i")(x, y)
    expected = np.einsum(f"i{''.join(left)},i{''.join(right)}->{batch}mn", x, y)
    np.testing.assert_array_equal(got[0], expected)


def calls_of(block, count):
    def body(w, x):
        for _ in range(count):
            x = block(w, x)
        return lax.pmean(jnp.mean(x**2), "data")

    return jax.value_and_grad(body)


def residual(w, x):
    return x + jnp.tanh(x @ w) @ w.T


def test_a_jitted_layer_is_folded_once_and_its_gradient_is_still_one_product():
    rng = np.random.default_rng(0)
    w, x = rng.normal(0, 0.05, (64, 64)).astype("f"), rng.random((512, 64), "f")
    specs = (P(), P("data")), P()
    step = lambda block, n: on_one_device(calls_of(block, n), (512, 1), *specs, w, x)
    few, many = (step(jax.jit(residual), n).lower(w, x) for n in (4, 8))
    assert few.as_text().count("tanh") == many.as_text().count("tanh")
    compiled = many.compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * w.nbytes
    faketools.assert_trees_all_close(
        compiled(w, x), step(residual, 8)(w, x), rtol=1e-4, atol=1e-5
    )


def test_a_jitted_sum_of_products_made_outside_takes_no_memory_for_each_replica():
    total = jax.jit(lambda y: lax.psum(y.T, "data"))
    body = lambda x: [total(x.T @ (x + i)) for i in range(3)]
    step = on_one_device(body, (512, 1), P("data"), P(), floats(512, 64))
    memory = step.lower(floats(512, 64)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 512 * 64 * 64


def round_a_ring(perm, reverse, x):
    def turn(state, scale):
        block, total = state
        passed = lax.ppermute(block, "model", perm)
        return (passed, total * scale + block * x), block

    (_, total), blocks = lax.scan(turn, (x, x), jnp.linspace(1, 2, 5), reverse=reverse)
    return total + (blocks * jnp.arange(5.0)[:, None, None]).sum(0)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "perm", [[(0, 2), (2, 3), (3, 1), (1, 0)], [(0, 1), (1, 2)]], ids=["ring", "line"]
)
def test_blocks_that_go_round_a_ring_have_the_gradient_of_real_devices(perm, reverse):
    def gradient(fake):
        with fake(8):
            mesh = jax.sharding.Mesh(
                np.reshape(jax.devices(), (2, 4)), ("data", "model")
            )
            spec, body = P("data", "model"), lambda x: round_a_ring(perm, reverse, x)
            ring = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec)
            loss = lambda x: (ring(x) ** 2).sum()
            x = np.random.default_rng(0).random((4, 8), "f")
            return jax.device_get(jax.jit(jax.value_and_grad(loss))(x))

    wanted = gradient(faketools.fake_devices)
    faketools.assert_trees_all_close(gradient(faketools.fake_mesh), wanted, rtol=1e-5)


def test_the_backward_pass_of_a_ring_stores_no_block_for_each_turn():
    def body(x):
        def turn(state, _):
            passed = lax.ppermute(
                state[0], "model", [(i, (i + 1) % 64) for i in range(64)]
            )
            return (passed, state[1] + state[0] * x), None

        return lax.scan(turn, (x, x), length=64)[0][1].sum()

    x = floats(64, 256)
    step = on_one_device(jax.grad(body), (1, 64), P("model"), P("model"), x)
    assert (
        step.lower(x).compile().memory_analysis().temp_size_in_bytes < 16 * x.size * 4
    )
