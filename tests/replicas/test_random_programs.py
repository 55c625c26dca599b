"""Random programs of collectives, control flow and transformations, against real JAX.

Set RANDOM_PROGRAMS to a number of examples for a longer run.
"""

import contextlib
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies as st
from jax import P, lax
from jax.sharding import AxisType

import faketools

# The axis "i" has SIZE replicas. Under shard_map there is also "j", which has two.
SIZE = 4
examples = settings(
    max_examples=int(os.environ.get("RANDOM_PROGRAMS", 8)),
    phases=[Phase.generate],  # Shrinking would compile hundreds of programs.
)


def _cut(order, sizes):
    return [list(part) for part in np.split(np.array(order), np.cumsum(sizes)[:-1])]


orders = st.permutations(range(SIZE))
even_groups = st.none() | st.builds(_cut, orders, st.sampled_from([[2, 2], [4]]))
any_groups = even_groups | st.builds(_cut, orders, st.just([1, 3]))
perms = st.builds(lambda to, n: list(enumerate(to))[:n], orders, st.integers(0, SIZE))

local = st.sampled_from([("sin",), ("index",), ("shared",), ("clip",)])
# Replicas may part ways only where there is no collective.
diverging = st.tuples(st.just("own_cond"), local, local)
REDUCTIONS, MOVES = ["psum", "pmax"], ["gather", "scatter", "all_to_all"]
WRAPPERS = ["scan", "jit", "remat", "grad", "vmap", "custom_vjp", "custom_jvp"]
in_groups = st.tuples(
    st.sampled_from(REDUCTIONS), st.just("i"), any_groups
) | st.tuples(st.sampled_from(MOVES), st.just("i"), even_groups)
on_a_mesh = st.tuples(
    st.sampled_from(REDUCTIONS + MOVES), st.sampled_from(["i", "j"]), st.none()
) | st.tuples(
    st.sampled_from([*REDUCTIONS, "gather"]),
    st.sampled_from([("i", "j"), ("j", "i")]),
    st.none(),
)


def programs(collectives):
    part = st.recursive(
        collectives | st.tuples(st.just("ppermute"), perms) | diverging | local,
        lambda inner: (
            st.tuples(st.sampled_from(["then", "times", "cond"]), inner, inner)
            | st.tuples(st.sampled_from(WRAPPERS), inner)
        ),
        max_leaves=4,
    )
    return st.tuples(st.just("then"), part, part)


@jax.custom_jvp
def clip_slope(x):
    return x


clip_slope.defjvps(lambda t, _, x: t * jnp.tanh(x))


def run(program, x, w):
    """Every program maps f32[SIZE] to the same type, and stays of order one."""
    if program[0] == "own_cond":  # In a branch, the cast's gradient would be a psum.
        w = varying_like(x, w)
    return varying_like(x, _run(program, x, w))


def varying_like(x, value):
    missing = jax.typeof(x).mat.varying - jax.typeof(value).mat.varying
    return lax.pcast(value, tuple(sorted(missing)), to="varying")


def _run(program, x, w):
    name, *args = program
    first, second = (functools.partial(run, p, w=w) for p in (args * 2 or [0, 0])[:2])
    if name in REDUCTIONS + MOVES:
        on = {"axis_name": args[0], "axis_index_groups": args[1]}
    match name:
        case "sin":
            return jnp.sin(2 * x)
        case "index":
            return x + lax.axis_index("i") / 4
        case "shared":
            return w
        case "clip":
            return clip_slope(x)
        case "psum":
            return lax.psum(x, **on) / 2
        case "pmax":
            return x - lax.pmax(lax.stop_gradient(x), **on)
        case "gather":
            return lax.all_gather(x, **on)[1]
        case "scatter":
            return jnp.resize(lax.psum_scatter(x, tiled=True, **on), SIZE) / 2
        case "all_to_all":
            return lax.all_to_all(x, split_axis=0, concat_axis=0, tiled=True, **on)
        case "ppermute":
            return lax.ppermute(x, "i", args[0])
        case "own_cond":
            return lax.cond(lax.axis_index("i") % 3 == 0, first, second, x)
        case "cond":
            return lax.cond(lax.psum(lax.axis_index("i"), "i") > 0, first, second, x)
        case "then":
            return second(first(x))
        case "times":
            return jnp.tanh(first(x) * second(x))
        case "scan":
            return lax.scan(lambda c, _: (jnp.tanh(first(c)), None), x, length=2)[0]
        case "jit":
            return jax.jit(first)(x)
        case "remat":
            return jax.checkpoint(first)(x)
        case "grad":
            return jax.grad(lambda x: jnp.sin(first(x)) @ w)(x)
        case "vmap":
            return jax.vmap(first)(jnp.stack([x, x * w])).mean(0)
        case "custom_vjp":
            f = jax.custom_vjp(functools.partial(run, args[0]))
            f.defvjp(
                lambda x, w: (f(x, w), (x, w)),
                lambda saved, g: (g * run(args[0], *saved), None),
            )
            return f(x, w)
        case "custom_jvp":
            f = jax.custom_jvp(functools.partial(run, args[0]))
            f.defjvps(lambda t, y, *_: t * jnp.cos(y), lambda t, y, *_: t * y)
            return f(x, w)


def with_own_loop(program, x, w):
    shrunk = lax.while_loop(lambda v: jnp.abs(v).sum() > 1.9, lambda v: v / 2, x)
    return run(program, shrunk, w)


def around(outer, program, mapped, x, w):
    """Calls `mapped(body)` under a transformation."""
    f = mapped(functools.partial(run if "grad" in outer else with_own_loop, program))
    if "remat" in outer:
        f = jax.checkpoint(f)
    if "vmap" in outer:
        f = functools.partial(
            lambda f, x, w: jax.vmap(f, (0, None))(jnp.stack([x, x / 2]), w).mean(0), f
        )
    if "grad" in outer:
        return jax.value_and_grad(lambda *a: jnp.sum(f(*a) * x), (0, 1))(x, w)
    return f(x, w)


outers = st.sampled_from(["", "grad", "vmap", "grad remat", "grad vmap"])


def inputs(*shapes):
    random = np.random.default_rng(0)
    return [random.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


def assert_agree(call, fakes):
    with faketools.fake_devices(2 * SIZE):
        real = jax.device_get(call())
    for fake in fakes:
        with contextlib.ExitStack() as stack:
            for each in fake:
                stack.enter_context(each)
            got = jax.device_get(call())
        for leaf, real_leaf in zip(*map(jax.tree.leaves, (got, real)), strict=True):
            np.testing.assert_allclose(leaf, real_leaf, 1e-4, 1e-4, err_msg=str(fake))


@pytest.mark.slow
@examples
@given(programs(in_groups), outers)
def test_fakes_agree_with_real_pmap(program, outer):
    mapped = functools.partial(jax.pmap, axis_name="i", in_axes=(0, None))
    assert_agree(
        lambda: around(outer, program, mapped, *inputs((SIZE, SIZE), SIZE)),
        [
            [faketools.fake_pmap()],
            [faketools.fake_pmap_and_jit()],
            [faketools.lockstep()],
        ],
    )


@pytest.mark.slow
@examples
@given(
    # JAX's varying types do not allow reductions in groups.
    st.tuples(programs(on_a_mesh), st.just(True))
    | st.tuples(programs(on_a_mesh | in_groups), st.just(False)),
    outers,
    st.tuples(*[st.sampled_from([AxisType.Auto, AxisType.Explicit])] * 2),
    st.sampled_from([P("i", "j"), P(("j", "i")), P("j", "i")]),
    st.sampled_from([P(), P("j")]),
)
def test_fakes_agree_with_real_shard_map(checked, outer, types, x_spec, w_spec):
    program, check_vma = checked
    blocks = {P("i", "j"): (4, 8), P(("j", "i")): (8, 4), P("j", "i"): (2, 16)}

    def mapped(body):
        return jax.shard_map(
            lambda x, w: body(x[0], w)[None],
            in_specs=(x_spec, w_spec),
            out_specs=x_spec,
            check_vma=check_vma,
        )

    def call():
        with jax.set_mesh(jax.make_mesh((SIZE, 2), ("i", "j"), types)):
            x, w = inputs(blocks[x_spec], SIZE * (2 if w_spec == P("j") else 1))
            x, w = jax.device_put(x, x_spec), jax.device_put(w, w_spec)
            return jax.jit(functools.partial(around, outer, program, mapped))(x, w)

    in_lockstep = [faketools.fake_devices(2 * SIZE), faketools.lockstep()]
    assert_agree(call, [[faketools.fake_mesh(2 * SIZE)], in_lockstep])
