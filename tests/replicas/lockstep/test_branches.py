"""With `grad` around the map, a branch gives the gradient of real devices or raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import faketools

pytestmark = pytest.mark.usefixtures("four_devices")

APART, TOGETHER = np.array([-1.0, 2.0], "f"), np.array([1.0, 2.0], "f")


def traced(branch):
    def run(w, x):
        jaxpr = jax.make_jaxpr(branch)(w, x)
        return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, w, x)[0]

    return run


FAULTY = {
    "after": lambda w, x: lax.cond(x[0] > 0, lambda: w * 2, lambda: w * 3) * x,
    "inside": lambda w, x: lax.cond(x[0] > 0, lambda: w * x, lambda: w * x * x),
    "switch": lambda w, x: lax.switch(
        jnp.int32(x[0] > 0), [lambda w: 0 * x, lambda w: w * x], w
    ),
}
FAULTY["traced"] = traced(FAULTY["inside"])


def loss(body, x):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
    mapped = jax.shard_map(body, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i"))
    return jax.jit(lambda w: mapped(w, x).sum())


def assert_like_devices(function):
    real = function(3.0)
    with faketools.lockstep():
        np.testing.assert_allclose(function(3.0), real)


@pytest.mark.parametrize("body", FAULTY.values(), ids=FAULTY)
def test_a_gradient_that_devices_get_wrong_is_refused(body):
    refused = pytest.raises(faketools.CollectiveMismatchError, match="pcast")
    with faketools.lockstep(), refused:
        jax.grad(loss(body, APART))(3.0)


@pytest.mark.parametrize("body", FAULTY.values(), ids=FAULTY)
def test_what_devices_get_right_runs(body):
    def cast_first(w, x):
        return body(lax.pcast(w, "i", to="varying"), x)

    assert_like_devices(jax.grad(loss(cast_first, APART)))
    assert_like_devices(jax.grad(loss(body, TOGETHER)))
    assert_like_devices(lambda w: jax.jvp(loss(body, APART), (w,), (1.0,)))


def test_a_weight_may_pass_through_every_branch():
    def body(w, x):
        w, x = lax.cond(x[0] > 0, lambda: (w, x), lambda: (w, 2 * x))
        return w * x

    assert_like_devices(jax.grad(loss(body, APART)))
