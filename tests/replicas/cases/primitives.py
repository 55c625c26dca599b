"""A map's body for each primitive that holds a program or names an axis.

Each maps one replica's f32[4] to floats, along the axis "i" of four replicas. Most use
a collective inside the program that they hold. `test_primitives.py` runs them on every
engine. Real CPU devices cannot run a body that is marked `same_as`, and so they run the
ordinary code that JAX documents it to be equal to.
"""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import core, linear_util
from jax._src.lax import parallel, windowed_reductions
from jax._src.state.discharge import run_state
from jax.experimental import compute_on, hijax, xla_metadata
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.ode import odeint

RING = [(0, 1), (1, 2), (2, 3), (3, 0)]
CHAIN = RING[:3]
BODIES = {}


def body(
    function=None,
    *,
    needs=True,
    same_as=None,
    grad=True,
    check_vma=False,
    unreduced=None,
):
    """Lists a body, if this JAX has what it `needs`.

    With `unreduced`, which names a reduction, the argument is a part of such a value.
    """

    def add(function):
        function.same_as, function.grad = same_as or function, grad
        function.check_vma, function.unreduced = check_vma, unreduced
        if needs:
            BODIES[function.__name__] = function
        return function

    return add(function) if function else add


def mixed(x):
    return jnp.sin(x) * lax.pmean(x, "i")


def gathered(x):
    return lax.all_gather(x, "i", tiled=True)


def scattered(x):
    return lax.psum_scatter(x, "i", tiled=True)


def swapped(x):
    return lax.all_to_all(x, "i", 0, 0, tiled=True)


@body
def plain_collectives(x):
    moved = lax.ppermute(x, "i", RING), lax.ppermute(x, "i", CHAIN), swapped(x)
    return mixed(x), gathered(x), scattered(x), x * lax.axis_index("i"), moved


@body(grad=False)
def extremes(x):
    return lax.pmax(x, "i"), lax.pmin(x, "i")


@body(grad=False, needs=hasattr(parallel, "pmax_scatter"))
def scattered_extremes(x):
    both = parallel.pmax_scatter, parallel.pmin_scatter
    return [scatter(x, "i", tiled=True) for scatter in both]


@body(check_vma=True)
def typed_collectives(x):
    whole = lax.all_gather(x, "i", tiled=True, to="invarying")
    return x * lax.psum(x, "i"), x * whole[:4]


@body(check_vma=True)
def reduced_and_unreduced(x):
    parts = lax.pcast(x, "i", to="unreduced")
    total = lax.psum(parts, "i")
    whole = lax.all_gather(x, "i", tiled=True, to="reduced")
    varying = [
        lax.pcast(each, "i", to="varying")
        for each in (whole, lax.pcast(total, "i", to="reduced"))
    ]
    return scattered(parts), varying


HAS_KINDS = hasattr(jax.sharding, "UnreducedKind")


@body(check_vma=True, grad=False, unreduced="max", needs=HAS_KINDS)
def unreduced_maximum(x):
    return lax.pmax(x, "i")


@body(check_vma=True, grad=False, unreduced="min", needs=HAS_KINDS)
def unreduced_minimum(x):
    return lax.pmin(x, "i")


@body
def control_flow(x):
    x = lax.scan(lambda c, w: (mixed(c) * w, None), x, jnp.arange(1.0, 3))[0]
    return lax.cond(lax.axis_index("i") > 1, jnp.cos, jnp.sin, jax.jit(mixed)(x))


@body(grad=False)
def reversed_scan(x):
    return lax.scan(lambda c, y: (mixed(c) + y, c), x[0], x, reverse=True)


@body(grad=False)
def loop_whose_test_differs_by_example(x):
    def halve(v):
        return lax.while_loop(lambda c: c[0] > 0.2, lambda c: (c[0] / 2, c[1] + 1), v)

    return jax.vmap(halve)((x, x * 0)), jax.vmap(halve)((jnp.arange(4.0), x))


@body
def differential_equation(x):
    solve = lambda y: odeint(lambda y, t: -y * y, y, jnp.array([0.0, 1.0]), rtol=1e-5)
    return jax.vmap(solve)(jnp.abs(x))


@body
def checkpoint(x):
    policy = jax.checkpoint_policies.dots_saveable
    return jax.checkpoint(lambda x: mixed(x * (x @ x)), policy=policy)(x)


@body
def custom_jvp(x):
    f = jax.custom_jvp(mixed)
    f.defjvps(lambda t, _, x: 3 * lax.psum(t * x, "i"))
    return f(x), jax.nn.relu(x)


def _with_custom_vjp(**options):
    f = jax.custom_vjp(mixed)
    f.defvjp(lambda x: (mixed(x), x), lambda x, g: (-lax.psum(g * x, "i"),), **options)
    return f


@body
def custom_vjp(x):
    return _with_custom_vjp()(x)


@body
def optimized_remat(x):
    return _with_custom_vjp(optimize_remat=True)(x)


@body(grad=False)
def inner_gradients(x):
    functions = optimized_remat, custom_vjp, high_level_primitive
    return [jax.grad(lambda x, f=f: jnp.sum(jnp.array(f(x))))(x) for f in functions]


@body(grad=False)
def custom_vmap(x):
    f = jax.custom_batching.custom_vmap(mixed)
    f.def_vmap(lambda size, batched, xs: (-lax.psum(xs, "i"), True))
    return f(x), jax.vmap(f)(x)


@body
def linear_solve(x):
    scale = 2 + lax.pmean(x * x, "i")
    return lax.custom_linear_solve(
        lambda v: v * scale, x, lambda _, b: b / scale, symmetric=True
    )


@body
def root(x):
    total = lambda: lax.psum(x * x, "i")
    tangent_solve = lambda g, y: y / g(jnp.ones_like(y))
    solve = lambda f, y: jnp.cbrt(total())
    return lax.custom_root(lambda y: y**3 - total(), x, solve, tangent_solve)


@body(grad=False)
def linear_call(x):
    spread = lambda scale, v: scale * lax.psum(v, "i")
    return jax.custom_derivatives.linear_call(spread, spread, x, x)


@body(grad=False)
def composite(x):
    return lax.composite(mixed, name="tests.mixed")(x)


@body(grad=False)
def references(x):
    def update(refs):
        refs[0][...] += lax.psum(refs[1][...], "i")

    return run_state(update)((x, 2 * x))


@body
def computed_on(x):
    decorate = getattr(compute_on, "compute_on2", compute_on.compute_on)
    space = jax.memory.Space.Device
    return decorate(mixed, compute_type="device", out_memory_spaces=space)(x)


@body(needs=hasattr(xla_metadata, "xla_metadata_call"))
def with_metadata(x):
    return xla_metadata.xla_metadata_call(mixed, tag="a")(x)


@body(grad=False, needs=importlib.util.find_spec("jax.experimental.overlap"))
def in_program_order(x):
    from jax.experimental.overlap import program_order

    free = program_order(mixed, enforce=False)
    return program_order(lambda x: mixed(free(x) + 1), enforce=True)(x)


@body(grad=False)
def partitioned(x):
    f = custom_partitioning(lambda x: jnp.cumsum(x))
    f.def_partition(partition=None, sharding_rule="i -> i")
    return f(x)


@body
def evaluated_jaxpr(x):
    jaxpr = jax.make_jaxpr(mixed)(x)
    if hasattr(core, "eval_jaxpr_p"):
        return core.eval_jaxpr_p.bind(x, call_jaxpr=jaxpr)
    from jax._src.lax.eval_jaxpr import eval_jaxpr_p

    function = lambda: linear_util.wrap_init(
        core.jaxpr_as_fun(jaxpr), debug_info=jaxpr.jaxpr.debug_info
    )
    return (
        eval_jaxpr_p.bind(x, jaxpr=jaxpr),
        core.call_p.bind(x, subfuns=(function(),)),
        core.closed_call_p.bind(x, subfuns=(function(),), call_jaxpr=jaxpr),
    )


class _HighLevel(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, x):
        return mixed(x) + lax.axis_index("i")

    def vjp_fwd(self, _, x):
        return self(x), x

    def vjp_bwd_retval(self, x, g):
        return (lax.psum(g * x, "i"),)


@body
def high_level_primitive(x):
    shared = jnp.ones(4)
    return _HighLevel(jax.typeof(x))(x), _HighLevel(jax.typeof(shared))(shared)


@body(grad=False)
def combiners(x):
    where = (jnp.abs(x) * 7).astype(np.int32) % 4
    updates = [getattr(x.at[where], how)(x) for how in ("add", "subtract", "multiply")]
    updates += [x.at[where].min(-x), x.at[where].max(-x), x.at[where[0]].set(0)]
    combine = lambda a, b: jnp.maximum(a, b) + 0
    pool = lambda x: lax.reduce_window(x, -np.inf, lax.max, (2,), (2,), "VALID")
    return (
        updates,
        lax.reduce(x, np.float32(-9), combine, (0,)),
        lax.reduce_window(x, np.float32(-9), combine, (2,), (1,), "SAME"),
        jax.grad(lambda x: pool(x).sum())(x),
        windowed_reductions._select_and_scatter(
            x, lax.ge, (2,), (2,), ((0, 0),), x[:2], np.float32(0), lax.add
        ),
    )


@body(grad=False)
def high_level_primitives_in_a_linear_solve(x):
    solve = lambda _, b: jnp.frexp(_HighLevel(jax.typeof(b))(b))[0]
    return lax.custom_linear_solve(lambda v: v, jnp.ones(4), solve) * x


# Collectives that a CPU lacks.


@body(same_as=lambda x: gathered(x)[8])
def broadcast(x):
    return lax.pbroadcast(x[0], "i", 2)  # JAX transposes it for scalars only.


@body(same_as=lambda x: gathered(x)[8], needs=hasattr(parallel, "pbroadcast_dynamic_p"))
def broadcast_from_a_computed_source(x):
    return lax.pbroadcast(x[0], "i", lax.pmax(lax.axis_index("i"), "i") - 1)


@body(same_as=lambda x: lax.ppermute(x, "i", CHAIN), grad=False)
def send_and_receive(x):
    return parallel.precv(parallel.psend(x, "i", CHAIN), x, "i", CHAIN)


@body(
    same_as=lambda x: lax.psum((x > 0).astype(np.int32), "i") % 2,
    grad=False,
    needs=hasattr(parallel, "pxor_p"),
)
def parity(x):
    return parallel._pxor((x > 0).astype(np.int32), "i")


@body(same_as=swapped)
def ragged(x):
    ones, here = jnp.ones(4, np.int32), jnp.full(4, lax.axis_index("i"))
    return lax.ragged_all_to_all(
        x, 0 * x, jnp.arange(4), ones, here, ones, axis_name="i"
    )


def _each(x, suffix="", done=lambda result: result):
    """Calls every collective that has an asynchronous form, as the types allow."""

    def call(name, x, *args, **options):
        return done(getattr(parallel, name + suffix)(x, "i", *args, **options))

    results = [
        call("all_gather", x, tiled=True),
        call("psum_scatter", x, tiled=True),
        call("all_to_all", x, 0, 0, tiled=True),
        call("ppermute", x, RING),
    ]
    typed, older = jax.typeof(x).mat.varying, hasattr(parallel, "psum_start_p")
    if typed or older:
        results.append(call("psum", x) * x)
    if typed:
        whole = call("all_gather", x, tiled=True, to="reduced")
        results.append(lax.pcast(whole, "i", to="varying"))
    if typed and older:
        parts = lax.pcast(x, "i", to="unreduced")
        results += [call("psum", parts) * x, call("psum_scatter", parts, tiled=True)]
    return results


@body(same_as=_each, grad=False, check_vma=True)
def asynchronous(x):
    return _each(x, "_start", lambda future: future.done())


@body(same_as=_each, grad=False)
def asynchronous_without_types(x):
    return asynchronous(x)


@body(
    same_as=lambda x: gathered(x)[8:12],
    grad=False,
    needs=hasattr(parallel, "pbroadcast_start"),
)
def asynchronous_broadcast(x):
    return parallel.pbroadcast_start(x, "i", 2).done()
