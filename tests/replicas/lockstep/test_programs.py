"""Primitives that hold a program, and derivatives around the map, against real JAX."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax._src.state.discharge import run_state
from jax.experimental import checkify, hijax
from replicas.oracle import assert_same, outcome

import faketools

pytestmark = pytest.mark.fake_devices(4)
X = np.arange(1.0, 9, dtype="f").reshape(4, 2) / 4


def same_as_real(program):
    real = outcome(jax.jit(program))
    assert not isinstance(real, Exception), real
    with faketools.lockstep():
        got = outcome(program)
    assert_same(got, real)


def mapped(body, **options):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
    return jax.shard_map(body, mesh=mesh, in_specs=P("d"), out_specs=P("d"), **options)


def gradient(function):
    weights = jnp.arange(8.0).reshape(4, 2)
    return jax.value_and_grad(lambda x: (function(x) * weights).sum())(X)


def with_backward(backward, **options):
    function = jax.custom_vjp(jnp.sin)
    function.defvjp(
        lambda x: (jnp.sin(x), x), lambda x, g: (backward(x, g),), **options
    )
    return function


def with_tangent(tangent):
    function = jax.custom_jvp(lambda x: x * x)
    function.defjvps(lambda t, _, x: tangent(x, t))
    return function


def root(x):
    total = lax.psum(x, "d") + x
    solve = lambda g, y: y / g(jnp.ones_like(y))
    return lax.custom_root(lambda y: y**3 - total, x, lambda *_: jnp.cbrt(total), solve)


def doubled_in_place(x):
    def double(ref):
        ref[...] *= lax.psum(ref[...], "d")

    return run_state(double)(x)


def checked(x):
    error, y = checkify.checkify(lambda v: jnp.log(v), checkify.float_checks)(x)
    del error
    return y * lax.pmean(y, "d")


# Each is made when it is called, so that an upgrade flag applies to it.
BODIES = {
    "relu": lambda x: jax.nn.relu(x - 1),
    "custom_jvp": lambda x: with_tangent(lambda x, t: 5 * t * x)(x),
    "custom_vjp": lambda x: with_backward(lambda x, g: -g * x)(x),
    "rule_with_axis": lambda x: with_backward(
        lambda x, g: g * (lax.axis_size("d") + lax.axis_index("d"))
    )(x),
    "rule_with_psum": lambda x: with_backward(lambda x, g: lax.psum(g, "d") * x)(x),
    "optimize_remat": lambda x: with_backward(lambda x, g: -g, optimize_remat=True)(x),
    "checkpoint": lambda x: jax.checkpoint(lambda v: v * lax.pmean(v, "d"))(x),
    "scan": lambda x: lax.scan(lambda c, v: (c * v, c + v), x[0], x, reverse=True)[1],
    "custom_root": root,
    "solve": lambda x: jnp.linalg.solve(x + jnp.eye(2), x),
    "checkify": checked,
}


@pytest.mark.parametrize("name", BODIES)
def test_grad_around_the_map(name):
    same_as_real(lambda: gradient(mapped(BODIES[name])))


@pytest.mark.parametrize("name", ["custom_vjp", "optimize_remat", "checkpoint"])
def test_grad_inside_the_map(name):
    same_as_real(lambda: mapped(jax.grad(lambda x: BODIES[name](x).sum()))(X))


@pytest.mark.parametrize("name", ["custom_jvp", "custom_vjp"])
def test_second_derivative_around_the_map(name):
    total = lambda x: (mapped(BODIES[name])(x) ** 2).sum()
    same_as_real(lambda: jax.grad(lambda x: (jax.grad(total)(x) ** 2).sum())(X))


@pytest.mark.parametrize("name", ["custom_jvp", "solve"])
def test_forward_mode_around_the_map(name):
    def program():
        x = jnp.asarray(X)
        value, linear = jax.linearize(mapped(BODIES[name]), x)
        return value, linear(x), jax.jvp(mapped(BODIES[name]), (x,), (x,))

    same_as_real(program)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("custom_jvp3", "relu"),
        ("custom_jvp3", "custom_jvp"),
        ("custom_vjp3", "custom_vjp"),
        ("custom_vjp3", "rule_with_psum"),
        ("remat3", "checkpoint"),
        ("scan3", "scan"),
    ],
)
def test_upgrade_flags(flag, name):
    option = getattr(jax._src.config, flag, None)
    if option is None:
        pytest.skip(f"This JAX has no jax_{flag}.")
    body = BODIES[name]
    with option(True):
        if flag == "scan3":  # It has no derivative yet.
            same_as_real(lambda: mapped(body, check_vma=False)(X))
        else:
            inside = mapped(jax.grad(lambda x: body(x).sum()))
            same_as_real(lambda: (gradient(mapped(body)), inside(X)))


Primitive = getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive


class Square(Primitive):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, x):
        return x * x

    def vjp_fwd(self, _, x):
        return self(x), x

    def vjp_bwd_retval(self, x, g):
        return (7 * x * g,)


def test_hijax_primitive_keeps_its_rule():
    square = mapped(lambda x: Square(jax.typeof(x))(x))
    same_as_real(lambda: (square(X), gradient(square)))


@dataclasses.dataclass(frozen=True)
class Rounded:
    integers: jax.Array


@dataclasses.dataclass(frozen=True)
class RoundedType(hijax.HiType):
    floats: jax.core.ShapedArray

    def lo_ty(self):
        return [self.floats.update(dtype=np.dtype("int32"))]

    def lower_val(self, value):
        return [value.integers]

    def raise_val(self, integers):
        return Rounded(integers)

    def to_tangent_aval(self):
        return self.floats

    to_ct_aval = to_tangent_aval


hijax.register_hitype(
    Rounded, lambda x: RoundedType(jax.typeof(x.integers).update(dtype=np.dtype("f")))
)


class Convert(Primitive):
    """To or from `Rounded`, with a gradient that passes straight through."""

    def __init__(self, aval):
        self.in_avals, self.params = (aval,), {}
        self.out_aval = getattr(aval, "floats", None) or RoundedType(aval)
        super().__init__()

    def expand(self, x):
        is_rounded = isinstance(x, Rounded)
        return x.integers.astype("f") if is_rounded else Rounded(x.astype("int32"))

    def vjp_fwd(self, _, x):
        return self(x), None

    def vjp_bwd_retval(self, _, g):
        return (g,)


@pytest.mark.parametrize("parallel", [mapped, jax.pmap])
def test_hijax_type_keeps_its_gradient(parallel):
    convert = lambda x: Convert(jax.typeof(x))(x)
    f = parallel(lambda x: convert(convert(3 * x)))
    same_as_real(lambda: (f(X), gradient(f)))


def test_run_state_with_a_collective():
    same_as_real(lambda: mapped(doubled_in_place)(X))


def test_integers_pass_through_a_custom_vjp_and_have_empty_gradients():
    pair = jax.custom_vjp(lambda x, i: (x * i, i))
    pair.defvjp(lambda x, i: (pair(x, i), i), lambda i, g: (g[0] * i * 2, None))
    counts = np.arange(8).reshape(4, 2)
    same_as_real(lambda: gradient(lambda x: mapped(pair)(*mapped(pair)(x, counts))[0]))
    with faketools.lockstep():
        empty = mapped(jax.grad(lambda i: 1.0 * i.sum(), allow_int=True))(counts)
        passed_on = jax.pmap(lambda x: x)(empty)
    assert (empty.shape, empty.dtype) == ((4, 2), jax.float0)
    assert (passed_on.shape, passed_on.dtype) == ((4, 2), jax.float0)


def test_a_backward_rule_may_branch_on_its_values():
    flip = with_backward(lambda x, g: -g if x[0, 0] > 1 else g)
    with faketools.lockstep():
        _, got = gradient(mapped(flip))
    assert got.tolist() == [[0, 1], [2, 3], [-4, -5], [-6, -7]]


def test_a_rule_that_branches_cannot_also_communicate():
    both = with_backward(lambda x, g: g * lax.psum(x, "d") if x[0, 0] > 0 else g)
    with faketools.lockstep(), pytest.raises(NotImplementedError, match="jnp.where"):
        gradient(mapped(both))


@pytest.mark.parametrize("between", [jax.grad, jax.vmap])
def test_transformation_between_two_maps(between):
    def outer(x):
        spec = P("b") if between is jax.vmap else P(None, "b")
        inner = jax.shard_map(
            lambda v: v * lax.psum(v, "b"),
            in_specs=spec,
            out_specs=spec,
            axis_names={"b"},
        )
        return between(inner if between is jax.vmap else lambda v: inner(v).sum())(x)

    with jax.set_mesh(
        jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    ):
        f = jax.shard_map(outer, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
        if between is jax.vmap:
            same_as_real(lambda: f(X))
            return
        with faketools.lockstep():  # JAX 0.10 cannot compile this.
            got = f(X)
    faketools.assert_trees_all_close(got, 2 * X.sum(1, keepdims=True).repeat(2, 1))


def test_map_in_a_backward_rule():
    specs = {"in_specs": P(None, "b"), "out_specs": P(None, "b"), "axis_names": {"b"}}
    inner = jax.shard_map(lambda g: g * lax.psum(g, "b"), **specs, check_vma=False)
    outer = jax.shard_map(
        with_backward(lambda x, g: inner(g)),
        in_specs=P("a"),
        out_specs=P("a"),
        axis_names={"a"},
        check_vma=False,
    )
    with jax.set_mesh(jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))):
        same_as_real(lambda: gradient(outer))


def test_vmap_of_grad_over_a_mesh_axis():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    body = lambda v: jnp.sin(v) * lax.psum(v, "b")
    f = jax.shard_map(body, mesh=mesh, in_specs=P("b"), out_specs=P("b"))
    same_as_real(
        lambda: jax.vmap(jax.grad(lambda v: f(v).sum()), spmd_axis_name="a")(X)
    )


def test_traced_loop_that_varies_along_a_vmap_outside():
    @jax.jit
    def halve(v):
        return lax.while_loop(lambda v: v.sum() > 1, lambda v: v / 2, v)

    def body(v):
        with jax.disable_jit(False):
            return halve(v)

    same_as_real(lambda: jax.vmap(mapped(body))(np.stack([X, 8 * X])))


@pytest.mark.parametrize("remat3", [False, True])
@pytest.mark.parametrize("around", [False, True])
def test_values_are_known_under_checkpoint(around, remat3):
    seen = []

    def body(x):
        seen.append(bool(x[0, 0] > 1))
        return x * lax.pmean(x, "d")

    with jax._src.config.remat3(remat3), faketools.lockstep():
        layer = jax.checkpoint(mapped(body)) if around else mapped(jax.checkpoint(body))
        got = gradient(layer)
    assert seen == [False, True]
    expected = gradient(lambda x: x * jnp.tile((x[:2] + x[2:]) / 2, (2, 1)))
    faketools.assert_trees_all_close(got, expected)


def test_checkpoint_made_earlier_follows_and_is_restored():
    @functools.partial(jax.checkpoint, static_argnums=1)
    def layer(x, power, *, scale):
        return scale.astype("f") * x**power if x > 0 else 0.0

    with faketools.lockstep():
        assert layer(3.0, 2, scale=2).item() == 18
        assert layer(-3.0, 2, scale=2).shape == ()
        assert "remat" in repr(
            jax.make_jaxpr(jax.checkpoint(abs))(1.0).eqns[0].primitive
        )
    with pytest.raises(jax.errors.TracerBoolConversionError):
        layer(3.0, 2, scale=2)


@pytest.mark.slow
def test_no_type_of_the_map_is_left_in_the_caches():
    """Literals are typed with the mesh of the map, and JAX caches by shape alone."""
    interpolate = lambda x: jnp.interp(x, jnp.arange(3.0), jnp.arange(3.0))
    with faketools.lockstep():
        evaluated = lambda x: jax.core.eval_jaxpr(
            (traced := jax.make_jaxpr(interpolate)(x)).jaxpr, traced.consts, x
        )[0]
        jax.pmap(jax.grad(lambda x: evaluated(x).sum()))(X)
        results = [gradient(mapped(evaluated))[1], interpolate(X[0])]
    results.append(interpolate(X[0]))
    with jax.disable_jit():
        results.append(interpolate(X[0]))
    assert all(jax.typeof(x).sharding.mesh.empty for x in results[1:])
    faketools.assert_trees_all_close(*results[1:], X[0])
