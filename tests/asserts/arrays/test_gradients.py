import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import faketools as ft


def sine(error):
    fn = jax.custom_jvp(jnp.sin)
    fn.defjvps(lambda t, _, x: t * jnp.cos(x) * error)
    return fn


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("shape", [(), (64, 64), (512, 512)])
@pytest.mark.parametrize("reduce", [jnp.sum, jnp.mean, lambda y: y])
@pytest.mark.parametrize("mode", ["fwd", "rev", "lin"])
def test_error_is_seen_at_any_size(shape, reduce, mode):
    args = (normal(*shape),)
    ft.assert_numerical_grads(lambda x: reduce(sine(1)(x)), args, 1, modes=[mode])
    with pytest.raises(AssertionError, match=r"f_args\[0\].*by autodiff"):
        ft.assert_numerical_grads(lambda x: reduce(sine(1.2)(x)), args, 1, modes=[mode])


def test_trees_name_the_leaf():
    def loss(error):
        return lambda p, n: n * (jnp.sin(p["w"]).sum() + sine(error)(p["b"]))

    args = {"w": normal(64, 64), "b": 0.5}, 2
    ft.assert_numerical_grads(loss(1), args, order=2)
    with pytest.raises(AssertionError, match=r"\['b'\]") as caught:
        ft.assert_numerical_grads(loss(1.2), args, order=1)
    assert "['w']" not in str(caught.value)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jax.nn.relu(x).sum(),
        jax.nn.relu,
        lambda x: jax.nn.log_softmax(x)[:, 0].mean(),
        lambda x: (x**2).sum() * 100,
        lambda x: jnp.abs(jnp.exp(1j * x) + 2).sum(),
        lambda x: jnp.tanh(x @ x.T / 8),
    ],
)
def test_right_gradients_pass(fn):
    ft.assert_numerical_grads(fn, [normal(64, 64)], order=1)


def test_errors_in_two_leaves_do_not_cancel():
    def fn(x, y):
        return sine(1.2)(x) + sine(0.8)(y)

    with pytest.raises(AssertionError, match=r"(?s)f_args\[0\].*f_args\[1\]"):
        ft.assert_numerical_grads(fn, [0.5, 0.5], order=1)


def test_right_gradients_take_few_calls_for_many_leaves():
    calls = []

    def fn(xs):
        calls.append(xs)
        return sum(jnp.sin(x.at[0].set(1.0)) for x in xs)

    ft.assert_numerical_grads(fn, [list(normal(8, 3))], order=1)
    assert len(calls) < 30  # One by one, its 24 elements would take 48.


@pytest.mark.parametrize(
    ("fn", "x"), [(jnp.square, 1e6), (jnp.log, 1e-5), (lambda x: 1e4 + jnp.sin(x), 0.5)]
)
def test_rounding_does_not_decide(fn, x):
    ft.assert_numerical_grads(fn, [x], order=1, atol=0.03)
    flat = jax.custom_jvp(fn)
    flat.defjvps(lambda t, _, x: t * 0)
    with pytest.raises(AssertionError, match="0 by autodiff"):
        ft.assert_numerical_grads(flat, [x], order=1, atol=0.03)


def test_sharded_and_donated_arguments():
    def mapped(fn):
        split = jax.shard_map(fn, in_specs=jax.P("d"), out_specs=jax.P("d"))
        return jax.jit(split, donate_argnums=0)

    explicit = (jax.sharding.AxisType.Explicit,)
    with ft.fake_devices(2), jax.set_mesh(jax.make_mesh((2,), ("d",), explicit)):
        args = [jax.device_put(normal(4), jax.P("d"))]
        ft.assert_numerical_grads(mapped(sine(1)), args, order=1)
        with pytest.raises(AssertionError, match="by autodiff"):
            ft.assert_numerical_grads(mapped(sine(1.2)), args, order=1)


def test_traced_arguments_are_refused():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda x: ft.assert_numerical_grads(jnp.sin, [x], 1))(1.0)


def test_second_order_and_nan():
    fn = jax.custom_jvp(lambda x: -jnp.cos(x))
    fn.defjvps(lambda t, _, x: t * sine(2)(x))
    ft.assert_numerical_grads(fn, [0.5], order=1)
    with pytest.raises(AssertionError, match="jvp of jvp"):
        ft.assert_numerical_grads(fn, [0.5], order=2)
    with pytest.raises(AssertionError, match="nan"):
        ft.assert_numerical_grads(jnp.sqrt, [-1.0], order=1)


def test_stop_gradient_is_ignored_only_during_the_check():
    fn = jax.jit(lambda x: x * jax.lax.stop_gradient(x))
    assert jax.grad(fn)(np.float32(3)) == 3
    ft.assert_numerical_grads(fn, [np.float32(3)], order=1)
    assert jax.grad(fn)(np.float32(3)) == 3


@pytest.mark.parametrize(
    "bad",
    [
        {"order": 0},
        {"modes": []},
        {"f_args": normal(2)},
        {"f_args": [1]},
        {"f_args": [normal(0)]},
    ],
)
def test_nothing_to_check(bad):
    with pytest.raises(ValueError, match="must be|no floats"):
        ft.assert_numerical_grads(jnp.sin, **{"f_args": [1.0], "order": 1, **bad})


def with_gradient(fn, spoil):
    """Returns `fn`, a function to a scalar, with its gradient changed by `spoil`."""
    spoilt = jax.custom_jvp(fn)
    spoilt.defjvps(lambda t, _, x: jnp.vdot(spoil(jax.grad(fn)(x)), t))
    return spoilt


@pytest.mark.parametrize("modes", [["fwd"], ["rev"], ["fwd", "rev"]])
def test_errors_that_sum_to_zero(modes, failure):
    entropy = with_gradient(lambda z: -jax.nn.log_softmax(z)[0], jnp.zeros_like)
    bilinear = with_gradient(
        lambda w: (w * np.arange(9).reshape(3, 3)).sum(), jnp.transpose
    )
    for fn, x in (entropy, np.float32([0.3, 1.2])), (bilinear, normal(3, 3)):
        assert failure(ft.assert_numerical_grads, jax.jit(fn), [x], 1, modes=modes)


def test_every_swap_of_two_elements(failure):
    @jax.jit
    def fn(x, order):
        linear = jax.custom_jvp(lambda x, w: x @ np.arange(1, 9, dtype="f"))
        linear.defjvps(lambda t, _, x, w: t @ w, None)
        return linear(x, order + 1.0)

    ft.assert_numerical_grads(fn, [normal(8), np.arange(8)], 1)
    for i, j in itertools.combinations(range(8), 2):
        order = np.arange(8)
        order[[i, j]] = j, i
        assert failure(ft.assert_numerical_grads, fn, [normal(8), order], 1)


@pytest.mark.parametrize("cotangent", [jnp.ones_like, jnp.abs, jnp.sign])
def test_rule_that_mistreats_its_cotangent(cotangent, failure):
    fn = jax.custom_vjp(jnp.sin)
    fn.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (cotangent(g) * jnp.cos(x),))
    assert failure(ft.assert_numerical_grads, fn, [0.5], 1, modes=["rev"])


@pytest.mark.slow
def test_unrolled_descent_with_jumps():
    @jax.jit
    def fn(rate, x):
        for _ in range(10):
            kick = jnp.where((x > 3).any(), 100 * rate**2, rate - 100 * rate**2)
            x = x - rate * 2 * (x - 1) + kick
        return ((x - 1) ** 2).sum()

    random = np.random.default_rng(0)
    for _ in range(40):
        args = random.random((), np.float32), random.random((3, 5), np.float32)
        ft.assert_numerical_grads(fn, args, order=1)


@pytest.mark.parametrize("x", [0.5, 3.0, 1.0])
def test_double_precision_does_not_hide_a_single_precision_part(x, failure):
    fn = lambda x: x + sine(0)(x.astype(np.float32))
    assert failure(ft.assert_numerical_grads, fn, [x], order=1)


def test_steep_output_does_not_hide_another(failure):
    check = lambda error: ft.assert_numerical_grads(
        lambda x: (1e3 * x, sine(error)(x)), [normal(3)], 1, modes=["rev"]
    )
    check(1)
    assert failure(check, -1)


def test_offset_does_not_vouch_for_a_gradient_of_zero(failure):
    fn = lambda x: 1e7 + x.sum()
    ft.assert_numerical_grads(fn, [normal(3)], 1)
    lost = with_gradient(fn, jnp.zeros_like)
    assert failure(ft.assert_numerical_grads, lost, [normal(3)], 1)
    ft.assert_numerical_grads(lambda x: 1e7 + 0 * x.sum(), [normal(3)], 1)
    assert "no slope" in failure(ft.assert_numerical_grads, jnp.log, [-1.0], 1)


def sines(x):
    return jnp.sin(x).sum()


def lose_last(gradient):
    return gradient.at[-1].set(0)


def with_a_loop(x):
    """Reverse mode cannot go through this."""
    return jax.lax.while_loop(lambda s: s < 1e3, lambda s: 2 * s, 600 + sines(x))


@pytest.mark.parametrize(
    ("fn", "spoil", "x"),
    [
        (lambda x: 1e-9 * sines(x), jnp.negative, normal(3)),
        (lambda x: 1e3 + 1e-4 * sines(x), jnp.negative, normal(3)),
        (lambda x: 1e-9 * sines(x), lambda g: 1.1 * g, normal(6000)),
        (lambda x: x @ np.float32([1e7, 1]), lose_last, normal(2)),
        (sines, lose_last, np.ones(4096, "f")),
        (lambda x: sines(x.astype("f")), lose_last, np.ones(4096, "f")),
        (sines, lambda g: 1.05 * g, normal(3).astype(jnp.bfloat16)),
        (sines, lose_last, np.ones(300, np.float16)),
    ],
)
def test_each_element_is_judged_on_its_own_scale(fn, spoil, x, failure):
    ft.assert_numerical_grads(jax.jit(fn), [x], 1)
    spoilt = jax.jit(with_gradient(fn, spoil))
    assert "by autodiff" in failure(ft.assert_numerical_grads, spoilt, [x], 1)


def test_the_wrong_element_is_named_in_forward_mode_alone(failure):
    def fn(error):
        return lambda x: with_a_loop(1e-4 * sine(np.float32([1] * 19 + [error]))(x))

    args = [np.ones(20, "f")], 1
    ft.assert_numerical_grads(jax.jit(fn(1)), *args, modes="fwd")
    text = failure(ft.assert_numerical_grads, jax.jit(fn(0)), *args, modes="fwd")
    assert "jvp: 0 by autodiff, 0.00010806 numerically at [19]" in text


def test_a_given_atol_excuses_a_small_gradient():
    wrong = with_gradient(lambda x: 1e-4 * sines(x), jnp.negative)
    ft.assert_numerical_grads(wrong, [normal(3)], 1, atol=0.01)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, b: jax.nn.softmax(x + b)[0],
        lambda x, b: jax.nn.softmax((x + b).astype("f"))[0],
        lambda x, b: jax.nn.standardize(x * b).sum(),
    ],
)
def test_gradients_that_are_only_rounding_pass(fn):
    ft.assert_numerical_grads(jax.jit(fn), [normal(5), 0.3], 1)


def test_slope_that_rounding_hides_is_refused():
    with pytest.raises(ft.MisuseError, match="hides its slope"):
        ft.assert_numerical_grads(lambda x: 1e3 + 1e-6 * x.astype("f"), [0.5], 1)


def test_slope_that_another_argument_hides_is_refused():
    def fn(a, b):
        return 1e3 * a.astype("f") ** 2 + 1e-6 * jnp.sin(b.astype("f")).sum()

    with pytest.raises(ft.MisuseError, match=r"hides its slope .* f32\[2\]"):
        ft.assert_numerical_grads(fn, [0.5, normal(2)], 1, modes=["rev"])


def test_gradient_that_cancels_has_no_slope_to_hide():
    def fn(x, shift):
        return jnp.sin(5 * jax.nn.softmax(x.astype("f") + shift.astype("f"))).sum()

    shifts = np.linspace(0.1, 0.9, 17, dtype="f")
    rounded = [s for s in shifts if jax.grad(fn, 1)(normal(5), s) != 0]
    assert len(rounded) > 4
    for shift in rounded:
        ft.assert_numerical_grads(fn, [normal(5), shift], 1, modes=["rev"])


def test_forward_mode_on_a_custom_vjp_says_what_to_pass():
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
    with pytest.raises(TypeError) as caught:
        ft.assert_numerical_grads(f, (1.0,), order=1)
    assert any('modes=["rev"]' in note for note in caught.value.__notes__)
