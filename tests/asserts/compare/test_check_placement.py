"""A check runs or is refused, wherever it stands and whatever transforms it."""

import contextlib
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import checkify

import faketools as ft

GOOD = np.array([1, 2, 3, 4], np.float32)
BAD = np.array([1, 2, np.nan, 4], np.float32)


def finite(x):
    ft.assert_tree_all_finite(x)
    return x


def grad(f):
    return jax.grad(lambda x: f(x).sum())


def jvp(f):
    return lambda x: sum(jax.jvp(f, (x,), (x,)))


def with_jvp(rule, f=jnp.sin):
    custom = jax.custom_jvp(f)
    custom.defjvp(lambda primals, tangents: rule(*primals, *tangents))
    return custom


def with_vjp(f=jnp.sin, forward=jnp.sin, backward=jnp.multiply):
    custom = jax.custom_vjp(f)
    custom.defvjp(lambda x: (forward(x), x), lambda x, g: (backward(x, g),))
    return custom


def loop_test(check, turns, x, only_turn=None):
    def keep_going(carry):
        check(carry[1] if only_turn is None else carry[2] + carry[1] * 0)
        return carry[0] < turns

    def turn(carry):
        return carry[0] + 1, carry[1], jnp.where(carry[0] + 1 == only_turn, x, 0)

    if only_turn is None:
        return lax.while_loop(keep_going, lambda c: (c[0] + 1, c[1] * 2), (0, x))[1]
    return lax.while_loop(keep_going, turn, (0, jnp.ones_like(x), jnp.zeros_like(x)))[1]


def with_vmap_rule(check):
    custom = jax.custom_batching.custom_vmap(check)
    custom.def_vmap(lambda size, batched, x: (check(x), batched[0]))
    return custom


# Each takes the check, and returns a function that must apply it to its argument.
PLACES = {
    "plain": lambda c: c,
    "unused jit": lambda c: lambda x: (jax.jit(c)(x), x)[1],
    "loop test": lambda c: functools.partial(loop_test, c, 5),
    "loop test, no turn": lambda c: functools.partial(loop_test, c, 0),
    "loop test, one turn": lambda c: functools.partial(loop_test, c, 1),
    "loop test, midway": lambda c: functools.partial(loop_test, c, 5, only_turn=3),
    "loop test, last": lambda c: functools.partial(loop_test, c, 5, only_turn=5),
    "batched loop test, last": lambda c: (
        lambda x: jax.vmap(lambda n: loop_test(c, n, x, 5))(jnp.array([5]))[0]
    ),
    "unused loop": lambda c: (
        lambda x: (lax.while_loop(lambda i: i < 2, lambda i: (c(x), i + 1)[1], 0), x)[1]
    ),
    "scan of a constant": lambda c: (
        lambda x: lax.scan(lambda n, _: (n, (c(x), None)[1]), x, length=2)[0]
    ),
    "map": lambda c: lambda x: lax.map(c, x, batch_size=3),
    "switch": lambda c: lambda x: lax.switch(x[0].astype(int) * 0, [c, jnp.sin], x),
    "associative scan": lambda c: (
        lambda x: lax.associative_scan(lambda a, b: c(a + b), x)
    ),
    "platform": lambda c: lambda x: lax.platform_dependent(x, cpu=c, default=jnp.sin),
    "custom_jvp": lambda c: with_jvp(lambda x, t: (c(x), t), c),
    "tangent": lambda c: jvp(with_jvp(lambda x, t: (x, c(t * x)))),
    "custom_vjp": lambda c: with_vjp(c, c),
    "forward rule": lambda c: grad(with_vjp(forward=c)),
    "backward rule": lambda c: grad(with_vjp(backward=lambda x, g: c(x * g))),
    "custom_vmap": with_vmap_rule,
    "linear solve": lambda c: (
        lambda x: lax.custom_linear_solve(
            lambda v: v, x, lambda _, b: c(b), symmetric=True
        )
    ),
    "root": lambda c: (
        lambda x: lax.custom_root(lambda y: y - x, x, lambda _, y: c(y), lambda _, y: y)
    ),
}
# Reverse mode never computes these, so even good values are refused.
TANGENTS = {
    "tangent": lambda c: grad(with_jvp(lambda x, t: (x, c(t * x)))),
    "unused tangent": lambda c: grad(with_jvp(lambda x, t: (x, (c(t * x), t)[1]))),
    "tangent of an unused call": lambda c: grad(
        lambda x: (with_jvp(lambda x, t: (x, c(t * x)))(x), x)[1]
    ),
    "transposed": lambda c: lambda x: jax.linear_transpose(c, x)(x)[0],
}


def sharded(f):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
    mapped = jax.shard_map(
        f, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False
    )
    return lambda x: mapped(jnp.concatenate([jnp.ones_like(x), x]))[4:]


TRANSFORMATIONS = {
    "jit": jax.jit,
    "grad": grad,
    "jvp": jvp,
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([jnp.ones_like(x), x]))[1],
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda x, _: (x, f(x)), x, length=2)[1][0],
    "while": lambda f: (
        lambda x: lax.while_loop(lambda c: c[0] < 1, lambda c: (1, f(c[1])), (0, x))[1]
    ),
    "cond": lambda f: lambda x: lax.cond(x[0] > -9, f, jnp.sin, x),
    "discard": lambda f: lambda x: (f(x), x * x)[1],
    "shard_map": sharded,
}


def outcome(f, x, **options):
    try:
        ft.chexify(jax.jit(f), async_check=False, **options)(x)
    except ft.MisuseError:
        return "refused"
    except AssertionError:
        return "failed"
    return "passed"


def stacked(place, names, check):
    f = place(check)
    for name in names:
        f = TRANSFORMATIONS[name](f)
    return f


def random_stack(place, seed):
    """Returns the first stack that JAX itself can lower with a callback."""
    effect = lambda x: (jax.debug.callback(len, x), x)[1]
    rng = random.Random(seed)
    while True:
        names = rng.choices(list(TRANSFORMATIONS), k=rng.randint(1, 4))
        with contextlib.suppress(Exception):
            jax.jit(stacked(place, names, effect)).lower(GOOD)
            return names


def check_place(name, names):
    place = PLACES[name]
    f = jax.jit(stacked(place, names, finite))
    outcomes = outcome(f, GOOD), outcome(f, BAD)
    assert outcomes == ("passed", "failed") or (
        outcomes == ("refused", "refused") and name == "tangent" and "grad" in names
    ), names


@pytest.mark.parametrize("name", PLACES)
def test_every_place(name):
    check_place(name, [])


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", PLACES)
def test_under_random_transformations(four_devices, name, seed):
    check_place(name, random_stack(PLACES[name], f"{name} {seed}"))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", TANGENTS)
def test_tangents_are_refused_in_reverse_mode(four_devices, name, seed):
    names = random_stack(TANGENTS[name], f"{name} {seed}")
    assert outcome(stacked(TANGENTS[name], names, finite), BAD) == "refused", names


@pytest.mark.parametrize("name", TANGENTS)
def test_tangents_are_refused_without_jit(name):
    with pytest.raises((ft.MisuseError, RuntimeError), match="tangents|chexify"):
        TANGENTS[name](finite)(BAD)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: lax.reduce(x, np.float32(0), lambda a, b: finite(a + b), [0]),
        lambda x: lax.reduce_window(x, 0.0, lambda a, b: finite(a), [1], [1], "VALID"),
        lambda x: x.at[jnp.arange(4)].apply(finite),
    ],
)
def test_bodies_that_cannot_call_the_host_are_refused(f):
    assert outcome(TRANSFORMATIONS["discard"](f), GOOD) == "refused"


def test_linearized_function_checks_its_own_calls():
    _, linear = jax.linearize(with_jvp(lambda x, t: (x, finite(t))), GOOD)
    linear(GOOD)
    with pytest.raises(AssertionError, match="nan"):
        linear(BAD)


def test_function_that_is_transposed_only_just_in_case():
    def solve(x):
        inverse = lambda matvec, b: b / matvec(jnp.ones(4))
        return lax.custom_linear_solve(lambda v: finite(v * x), x, inverse, inverse)

    assert (outcome(solve, GOOD), outcome(solve, BAD)) == ("passed", "failed")


@pytest.mark.parametrize("errors", [ft.ChexifyChecks.user, ft.ChexifyChecks.all])
def test_checkify_in_a_loop_test(errors):
    check = lambda x: checkify.check((x != 3).all(), "three")
    with pytest.raises(checkify.JaxRuntimeError, match="three"):
        outcome(lambda x: loop_test(check, 5, x, 4), GOOD, errors=errors)


def test_loop_test_still_runs_once_for_each_turn():
    seen = []
    check = lambda x: jax.debug.callback(seen.append, finite(x)[0])
    result = ft.chexify(jax.jit(lambda x: loop_test(check, 3, x)), False)(GOOD)
    np.testing.assert_array_equal(result, GOOD * 8)
    assert sorted(map(float, seen)) == [1, 2, 4, 8]


def in_a_kernel(x):
    from jax.experimental import pallas

    def kernel(source, target):
        target[...] = finite(source[...])

    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pallas.pallas_call(kernel, like, interpret=True)(x)


@pytest.mark.parametrize("call", [lax.composite(finite, "test.finite"), in_a_kernel])
@pytest.mark.parametrize("is_used", [True, False])
def test_a_check_in_a_call_that_hides_its_effects(call, is_used):
    checked = ft.chexify(jax.jit(lambda x: (x, call(x))[is_used]), async_check=False)
    checked(GOOD)
    with pytest.raises(AssertionError, match="not finite"):
        checked(BAD)


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap, grad, jax.jit])
def test_debug_check_runs_whether_or_not_it_is_compiled(transform):
    def f(x):
        checkify.debug_check(jnp.all(x > 0), "not positive")
        return x

    checked = ft.chexify(transform(f), async_check=False)
    checked(GOOD)
    with pytest.raises(checkify.JaxRuntimeError, match="not positive"):
        checked(-GOOD)
    transform(f)(-GOOD)  # Outside chexify it does nothing, as in JAX.
