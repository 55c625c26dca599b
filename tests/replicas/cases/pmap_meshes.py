"""pmap programs whose values have a mesh in their type. They need several devices."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from replicas.cases.pmap_basics import floats, run, uneven_sum
from replicas.cases.shard_map_basics import auto_mesh, put


def split(x):
    return put(x, auto_mesh(a=4), P("a"))


def replicated(x):
    return put(x, auto_mesh(a=4), P())


def step(x):
    # The constants are typed with pmap's own mesh.
    scale = lax.cond(x[0] > 0, lambda: x / 3, lambda: jnp.ones(3) / 2)
    mean = lax.pmean(x, "i") / 3 * scale
    return lax.scan(lambda total, _: (total + mean / 2, None), x * 0, length=2)[0]


def loss(x):
    return uneven_sum(run(step, x))


def case_split_argument_under_jit():
    return jax.jit(jax.pmap(step, "i"))(split(floats(4, 3)))


def case_argument_split_over_other_devices():
    x, devices = split(floats(4, 3)), jax.devices()
    return run(step, x, devices=devices[3::-1]), run(step, x, devices=devices[4:])


def case_rejects_argument_split_over_more_devices():
    return run(jnp.sin, put(floats(4, 2), auto_mesh(a=4, b=2), P("a", "b")))


def case_grad_of_split_argument():
    x = split(floats(4, 3))
    return jax.grad(loss)(x), jax.jit(jax.grad(loss))(x)


def case_split_cotangent():
    def pull_back(x, cotangent):
        return jax.vjp(jax.pmap(step, "i"), x)[1](cotangent)

    args = floats(4, 3), split(floats(4, 3, seed=1))
    return pull_back(*args), jax.jit(pull_back)(*args)


def case_closed_over_replicated_weight():
    w, x = replicated(floats(3, seed=1)), floats(4, 3)
    f = lambda x: step(w / 3 * x)
    return run(f, x), run(jax.jit(f), x)


def case_closed_over_replicated_key():
    key = replicated(jax.random.key(1))

    def noise():
        return jax.random.normal(jax.random.fold_in(key, lax.axis_index("i")), (3,))

    return run(jax.jit(lambda x: x + noise() / 3), floats(4, 3))


def with_shared(w):
    return run(lambda w, x: w.sum() * x, w, floats(4), in_axes=(None, 0))


def case_unmapped_argument_that_is_whole_on_other_devices():
    places = jax.devices()[5], jax.NamedSharding(auto_mesh(a=8), P())
    return [with_shared(jax.device_put(floats(8), place)) for place in places]


def case_rejects_unmapped_argument_that_is_split():
    return with_shared(split(floats(8)))


def case_uncommitted_argument_made_under_another_mesh():
    with jax.sharding.use_abstract_mesh(auto_mesh(a=2, b=2).abstract_mesh):
        x = jnp.arange(12.0).reshape(4, 3) - 4
    return run(step, x)
