"""Results and gradients of `shard_map` lie on the mesh as they do in real JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import faketools

pytestmark = pytest.mark.fake_devices(4)
X = np.arange(1.0, 17, dtype="f").reshape(4, 4)
PARTS, COPIES = P(unreduced={"a"}), P(reduced={"a"})


def on_mesh(*types):
    return jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), types))


def described(tree):
    return [
        (x.sharding.spec, [shard.data.tolist() for shard in x.addressable_shards])
        for x in jax.tree.leaves(tree)
    ]


def same_as_real(function, *args):
    real = described(jax.jit(function)(*args))
    with faketools.lockstep():
        assert described(jax.jit(function)(*args)) == real


def with_gradient(function):
    return lambda x: (function(x), jax.grad(lambda x: function(x).sum())(x))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("check_vma", [False, True])
@pytest.mark.parametrize("spec", [P("a"), P("b", "a"), P(("b", "a"))])
def test_result_and_gradient(kind, check_vma, spec):
    f = jax.shard_map(
        lambda x: lax.psum(lax.psum(x * x, "a"), "b"),
        in_specs=spec,
        out_specs=P(),
        check_vma=check_vma,
    )
    with on_mesh(kind, kind):
        same_as_real(with_gradient(f), jax.device_put(X, spec))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("other", [AxisType.Auto, AxisType.Explicit])
def test_axis_that_is_left_outside_the_map(kind, other):
    if (kind, other) == (AxisType.Auto, AxisType.Explicit) and jax.__version__ < "0.11":
        pytest.skip("This JAX gathers the result, against its own type.")
    body = lambda x: x * lax.psum(x, "a")
    f = jax.shard_map(body, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    squared = lambda x: f(x) * x
    with on_mesh(kind, other):
        x = jax.device_put(X, P("a", "b"))
        same_as_real(lambda x: (f(x), with_gradient(squared)(x)), x)


def test_constraint_on_an_auto_axis_inside():
    body = lambda x: lax.with_sharding_constraint(x * x, P(None, "b")) + 1
    f = jax.shard_map(body, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    with on_mesh(AxisType.Auto, AxisType.Auto):
        same_as_real(with_gradient(f), jax.device_put(X, P("a")))


def test_constraint_on_a_manual_axis_is_refused():
    mesh = jax.sharding.Mesh(jax.devices(), "a")
    body = lambda x: lax.with_sharding_constraint(x, jax.NamedSharding(mesh, P("a")))
    f = jax.shard_map(body, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    with pytest.raises(ValueError, match="manual"):
        jax.jit(f)(X)
    with faketools.lockstep(), pytest.raises(ValueError, match="manual"):
        jax.jit(f)(X)


def through(after, body=lambda x: x, **options):
    return jax.shard_map(body, out_specs=after, **options)


def test_partial_sums_stay_on_their_devices():
    there = through(PARTS, check_vma=False)
    back = through(P("a"), check_vma=False)
    with on_mesh(AxisType.Explicit, AxisType.Explicit):
        same_as_real(lambda x: (there(x), back(there(x))), jax.device_put(X, P("a")))


@pytest.mark.parametrize(
    ("before", "after", "body"),
    [
        (P("a"), COPIES, lambda x: lax.all_gather(x, "a", tiled=True, to="reduced")),
        (P("a"), PARTS, lambda x: lax.pcast(x * x, "a", to="unreduced")),
        (P(), COPIES, lambda x: lax.pcast(x * x, "a", to="reduced")),
        (COPIES, P("a"), lambda x: x * (1.0 + lax.axis_index("a"))),
        (PARTS, P(), lambda x: lax.psum(x, "a") ** 2),
    ],
)
def test_gradient_with_reduced_and_unreduced_values(before, after, body):
    with on_mesh(AxisType.Explicit, AxisType.Explicit):
        x = jax.reshard(jax.device_put(X, P()), before)
        f = lambda x: jax.reshard(through(after, body)(x), P())
        same_as_real(with_gradient(f), x)


@pytest.mark.parametrize(("before", "after"), [(COPIES, P("a")), (PARTS, P("a"))])
def test_unchecked_gradient_with_reduced_and_unreduced_values(before, after):
    body = lambda x: x * (1.0 + lax.axis_index("a"))
    with on_mesh(AxisType.Explicit, AxisType.Explicit):
        x = jax.reshard(jax.device_put(X, P()), before)
        same_as_real(with_gradient(through(after, body, check_vma=False)), x)


def test_derivative_can_be_compiled_afterwards():
    mesh = jax.sharding.Mesh(jax.devices(), "a")
    f = jax.shard_map(
        lambda x: lax.psum(x * x, "a"), mesh=mesh, in_specs=P("a"), out_specs=P()
    )
    with faketools.lockstep():
        y, pull_back = jax.vjp(f, X)
    faketools.assert_trees_all_close(jax.jit(pull_back)(jnp.ones_like(y))[0], 2 * X)


def test_one_replica_of_a_fake_mesh_is_seen():
    seen = []

    def body(x):
        if lax.axis_index("a") == 5:
            seen.append(x.item())
        return lax.pmean(x * x, "a")

    with faketools.fake_mesh(32), faketools.lockstep():
        mesh = jax.make_mesh((8, 4), ("a", "b"), (AxisType.Auto,) * 2)
        f = jax.shard_map(body, mesh=mesh, in_specs=P("a"), out_specs=P())
        gradient = jax.grad(lambda x: f(x).sum())(jnp.arange(8.0))
    assert seen == [5] * 4
    assert gradient.sharding == jax.NamedSharding(mesh, P("a"))
    assert gradient.tolist() == [i / 4 for i in range(8)]
