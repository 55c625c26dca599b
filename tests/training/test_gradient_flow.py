import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import faketools as ft
from faketools import assert_gradients_flow as flows

PARAMS = {"w": np.float32([1, 2, 3, 4]), "b": np.float32([0.3, 1.4, 2.2, 0.9]), "n": 2}
X = np.ones(4, "f")


def with_bias(use):
    return lambda p, x: (jnp.sin(p["w"]) * x).sum() * p["n"] + use(p["b"]).sum()


dropped = jax.custom_vjp(jnp.sin)
dropped.defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (None,))
straight_through = jax.custom_jvp(lambda x: jnp.round(x))
straight_through.defjvps(lambda t, _, x: t)

CUTS = {
    "stop_gradient": lambda b: lax.stop_gradient(jnp.exp(b)),
    "round": lambda b: jnp.round(2 * b),
    "gt, whose result is bool,": lambda b: jnp.where(b > 1, 1.0, 0.0),
    "argmax, whose result is int32,": lambda b: jnp.argmax(b) * 1.0,
    "the custom_vjp rule": lambda b: dropped(b + 1),
    "floor": lambda b: jnp.floor(straight_through(b)),
}


@pytest.mark.parametrize("name", CUTS)
@pytest.mark.parametrize(
    "around",
    [
        jax.checkpoint,
        lambda f: (
            lambda b: lax.scan(
                lambda c, _: ((c[1], f(b).sum()), ()), (0.0, 0.0), length=2
            )[0][0]
        ),
    ],
)
def test_the_line_that_cuts_a_weight_off(failure, name, around):
    line = f"{__file__}:{inspect.getsourcelines(CUTS[name])[1]}"
    text = failure(flows, with_bias(around(CUTS[name])), PARAMS, X)
    assert text.splitlines() == [
        "assert_gradients_flow: 1 of 2 weights have a bad gradient",
        f"  ['b']  f32[4]  all zeros: {name} at {line} in <lambda> cuts it off",
    ]


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda b: X, "the loss never reads it"),
        (
            jax.jit(lambda b: (lax.stop_gradient(b), jnp.zeros_like(b))[1]),
            "never reads",
        ),
        (lambda b: jax.nn.relu(0.1 - b), "on this input only"),
        (lambda b: lax.stop_gradient(b) + 0 * b, "a factor of 0"),
        (lambda b: jnp.sqrt(b - b), "not finite: it holds nan"),
        (lambda b: jnp.round(b) if b[0] > 0 or True else b, "cannot be traced"),
    ],
)
def test_other_reasons(failure, use, reason):
    assert reason in failure(flows, with_bias(use), PARAMS, X)


@pytest.mark.parametrize(
    "frozen",
    ["b", ["['b']"], lambda path: "b" in path, {"w": False, "b": True, "n": False}],
)
def test_frozen_weights(failure, frozen):
    flows(with_bias(lax.stop_gradient), PARAMS, X, frozen=frozen)
    text = failure(flows, with_bias(straight_through), PARAMS, X, frozen=frozen)
    assert "['b']  f32[4]  is frozen, but gets a gradient of up to 1" in text


def test_on_a_mesh(failure):
    def loss(cut):
        body = lambda p: lax.psum((p["w"] * cut(p["b"])).sum(), "d")
        return jax.shard_map(body, in_specs=P("d"), out_specs=P())

    with ft.fake_mesh(4), jax.set_mesh(jax.make_mesh((4,), ("d",))):
        params = jax.device_put({"w": X, "b": X}, P("d"))
        flows(loss(jnp.sin), params)
        assert "ceil at" in failure(flows, loss(lambda b: jnp.ceil(b)), params)


@pytest.mark.slow
def test_models(failure):
    nnx, eqx = pytest.importorskip("flax.nnx"), pytest.importorskip("equinox")

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(2, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)
            self.used = nnx.Param(jnp.ones(2))
            self.tied, self.spare = self.used, nnx.Param(jnp.ones(2))

        def __call__(self, x):
            return jnp.sin(self.dropout(self.norm(x)) * self.used).sum(), "more"

    model, x = Model(nnx.Rngs(0)), np.arange(8, dtype="f").reshape(4, 2) ** 2
    flows(Model.__call__, model, x, frozen="spare")
    assert "1 of 4 weights" in failure(flows, Model.__call__, model, x)
    assert not model.norm.mean[...].any()

    layers = eqx.nn.MLP(2, 1, 2, 1, jnp.tanh, key=jax.random.key(0)), eqx.nn.Dropout()
    loss = lambda layers, x: layers[0](x).sum()
    flows(loss, layers, x[1])
    text = failure(flows, loss, layers, x[0] * 0)
    assert "layers[0].weight  f32[2,2]  all zeros: on this input only" in text


def test_wrong_calls():
    loss = with_bias(jnp.sin)
    for args, options, text in [
        ((1, PARAMS), {}, "loss must be a function"),
        ((loss, {"n": 1}), {}, "no weights"),
        ((lambda p: p["w"], PARAMS), {}, r"one float, got f32\[4\]"),
        ((loss, PARAMS, X), {"frozen": "bias"}, "in no weight's path"),
        ((loss, PARAMS, X), {"frozen": {"b": True}}, "frozen is not a prefix"),
        ((loss, PARAMS, X), {"frozen": 3}, "frozen must be"),
    ]:
        with pytest.raises(ft.MisuseError, match=text):
            flows(*args, **options)


def test_a_frozen_weight_behind_a_layer_of_zeros(failure):
    params = {"down": X, "up": 0 * X}
    loss = lambda p, mask: (p["down"] * p["up"] * mask + p["up"]).sum()
    text = failure(flows, loss, params, X, frozen="down")
    assert "['down']  f32[4]  is frozen, but gets a gradient once other" in text
    flows(loss, params, 0 * X, frozen="down")


def test_the_advice_on_a_nan_finds_it(failure):
    loss = lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum()
    assert "errors=ChexifyChecks.nan" in failure(flows, loss, -X)
    with pytest.raises(Exception, match="nan generated by primitive: sqrt"):
        ft.chexify(jax.grad(loss), async_check=False, errors=ft.ChexifyChecks.nan)(-X)


@pytest.mark.parametrize("term", [np.nan, np.inf])
def test_a_loss_that_is_not_finite_though_its_gradient_is(failure, term):
    assert f"but the loss is {term}" in failure(flows, lambda x: x.sum() + term, X)


def test_a_constant_gradient_with_no_mesh_set(failure):
    with ft.fake_devices(2):
        w = jax.device_put(X, jax.NamedSharding(jax.make_mesh((2,), ("d",)), P("d")))
        assert "a factor of 0" in failure(flows, lambda w: (w * 0).sum(), w)


def test_batch_with_names():
    batch = {"x": X, "names": np.array(["a", "b"])}
    flows(lambda w, batch: w @ batch["x"], PARAMS["w"], batch)


def test_refs_are_weights_and_stay_as_they_are(failure):
    def loss(p, count):
        count[...] += 1
        return p["w"] @ jnp.round(p["b"][...])

    params, count = {"w": X, "b": jax.new_ref(jnp.ones(4))}, jax.new_ref(jnp.int32(0))
    assert "['b']  f32[4]  all zeros: round" in failure(flows, loss, params, count)
    assert count[...] == 0
