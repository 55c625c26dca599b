"""Random sharded programs, and every operation, against real devices."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding

import faketools as ft
from faketools._hardware import partitioner

pytestmark = pytest.mark.filterwarnings(
    "ignore:Some donated buffers", "ignore:.*involuntary full rematerialization"
)

SPECS = [P(), P("a"), P("b"), P("a", "b"), P(None, "a"), P(("a", "b"))]


def unchecked(body, in_specs, out_specs):
    return jax.shard_map(body, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def drift(x, _):
    return unchecked(lambda x: x + lax.axis_index("a"), P(), P())(x)


# Small whole numbers stay exact, in whatever order they are summed.
OPERATIONS = [
    jnp.add,
    jnp.maximum,
    drift,
    lambda x, y: (x @ y) % 7,
    lambda x, y: jnp.square(x.T) % 5 - y,
    lambda x, y: x - y.sum(0) % 3,
    lambda x, _: lax.top_k(x, 8)[0],
    lambda x, _: jnp.cumsum(x, 1) % 9,
    lambda x, _: lax.with_sharding_constraint(x, P("a")),
    lambda x, y: lax.scan(lambda c, row: (c + row, c - row), y[0], x)[1],
    lambda x, y: lax.fori_loop(0, 2, lambda _, x: drift(x, y) * y % 5, x),
    lambda x, _: unchecked(lambda x: x + lax.psum(x, "a"), P(None, "b"), P(None, "b"))(
        x
    ),
    lambda x, y: unchecked(jnp.subtract, (P("a"), P("a")), P("a"))(x, y),
]
ENDINGS = [abs, abs, jnp.ravel, jnp.sum, lambda x: x[:2], lambda x: x.astype("int32")]


def shards_of(array):
    try:
        return array.tolist(), [each.data.tolist() for each in array.addressable_shards]
    except NotImplementedError:
        return None


def two_steps(fake, seed):
    """Returns the values, and then the shardings and deletions, of a random program."""
    rng = random.Random(seed)
    steps = [(rng.choice(OPERATIONS), rng.sample(range(3 + i), 2)) for i in range(3)]
    endings = rng.choices(ENDINGS, k=3)

    def program(*values):
        values = list(values)
        for operation, (i, j) in steps:
            values.append(operation(values[i], values[j]))
        return [end(value) for end, value in zip(endings, values[3:], strict=True)]

    with fake(8), jax.set_mesh(jax.make_mesh((4, 2), ("a", "b"), (AxisType.Auto,) * 2)):
        specs, drifts = rng.choices(SPECS, k=3), rng.random() < 0.4
        step = jax.jit(
            program,
            donate_argnums=rng.sample(range(3), rng.randrange(4)),
            out_shardings=[rng.choice([None, None, P()]) for _ in endings],
        )
        values, placement = [], []
        for turn in range(2):  # The second call may take jit's fast path.
            data = np.random.default_rng([seed, turn]).integers(5, size=(3, 8, 8))
            args = [
                jax.device_put(*x) for x in zip(data.astype("f"), specs, strict=True)
            ]
            if drifts:
                args[0] = jax.jit(drift)(args[0], None)
            results = jax.block_until_ready(step(*args))
            values += map(shards_of, results)
            placement += [repr(x.sharding) for x in results]
            placement += [x.is_deleted() for x in args]
    may_drift = drifts or any(op in (drift, OPERATIONS[10]) for op, _ in steps)
    return values, placement, may_drift


@pytest.mark.parametrize(
    "seed",
    [*range(6), *(pytest.param(i, marks=pytest.mark.slow) for i in range(6, 14))],
)
def test_values_shardings_and_deleted_arrays(seed):
    real, real_placement, may_drift = two_steps(ft.fake_devices, seed)
    fake, fake_placement, _ = two_steps(ft.fake_mesh, seed)
    assert fake_placement == real_placement
    for ours, theirs in zip(fake, real, strict=True):
        assert ours == theirs or (ours is None and may_drift)


def test_donation_is_predicted_where_the_partitioner_cannot_be_asked(monkeypatch):
    monkeypatch.setattr(partitioner, "refusal", lambda _: "too many devices")
    for seed in 20, 21:
        assert two_steps(ft.fake_mesh, seed)[1] == two_steps(ft.fake_devices, seed)[1]


# Shardy does not know these until XLA has expanded them, or knows them by their names.
EXPANDED = [
    *(lax.square, lax.erf, lax.erfc, lax.acos, lax.asinh, lax.cosh, lax.tan),
    *(jnp.var, jnp.linalg.cholesky, jax.nn.gelu, jax.nn.standardize),
    lambda x: jnp.polyadd(x, x),
    lambda x: lax.nextafter(x, x + 1),
    lambda x: lax.top_k(x, 2),
    lambda x: lax.approx_max_k(x, 2),
    lambda x: jnp.fft.rfft(x),
]


@pytest.mark.slow
def test_sharding_passes_through_operations_that_xla_expands():
    def shardings(fake):
        with fake(8):
            mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("a", "b"))
            x = jax.ShapeDtypeStruct(
                (8, 8, 8), "f", sharding=NamedSharding(mesh, P("a"))
            )
            program = jax.jit(lambda x: [operation(x) for operation in EXPANDED])
            return repr(program.lower(x).compile().output_shardings)

    assert shardings(ft.fake_mesh) == shardings(ft.fake_devices)
