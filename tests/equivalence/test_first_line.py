"""A line that is at fault ends in a comment, by which the test finds it."""

import functools
import gc
import pathlib
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType

import faketools as ft
from faketools._equivalence.first_line import graph, plans

X = np.random.default_rng(0).normal(size=(8, 4)).astype("f")
W = np.random.default_rng(1).normal(size=(3, 4, 4)).astype("f") / 2
LINES = pathlib.Path(__file__).read_text().splitlines()


def at(mark):
    (number,) = (i for i, line in enumerate(LINES, 1) if line.endswith(f"# {mark}"))
    return f"{__file__}:{number} "


def blamed(text):
    """Returns the line after the heading."""
    assert "The first operation whose" in text, text
    return text.partition("whose results do not")[2].splitlines()[1].strip()


@pytest.fixture
def on_mesh(failure):
    def check(fn, **options):
        run = lambda mesh: fn(jax.device_put(X, P("d")))
        return failure(ft.assert_mesh_invariant, run, [{"d": 4}], **options)

    return check


def centered(x, add=lax.pmean):
    body = lambda x: jnp.tanh(x - add(x.mean(0), "d"))
    return jax.shard_map(body, in_specs=P("d"), out_specs=P("d"))(x)  # centered


def test_the_whole_message(on_mesh):
    def fn(x):
        add = jax.shard_map(jnp.sum, in_specs=P("d"), out_specs=P(), check_vma=False)
        with jax.named_scope("head"):
            total = add(jnp.sin(x))  # total
        return jnp.exp(total)

    lines = on_mesh(jax.jit(fn)).splitlines()
    assert lines[3:5] == [
        "The first operation whose inputs agree and whose results do not, "
        "on mesh(d=4):",
        f"  {at('total')}in fn: shard_map, forward pass, scope 'head'",
    ]
    assert re.match(r"  f32\[\]  \S+ vs \S+ \(rtol=", lines[-2])
    assert lines[-1] == (
        "  The right result is the sum of the copies over 'd': a psum is missing."
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.grad,
        lambda f: jax.jit(jax.grad(f)),
        lambda f: jax.jit(jax.grad(jax.checkpoint(f))),
        lambda f: lambda x: float(jax.jit(f)(x)) + 1,
        lambda f: lambda x: lax.cond(x.sum() < 99, f, jnp.sum, x),
    ],
)
def test_through_transformations(on_mesh, transform):
    fn = lambda x: (centered(jnp.sin(x), lax.psum) ** 2).sum()
    line = blamed(on_mesh(transform(fn)))
    assert line.startswith(at("centered"))
    assert "forward pass" in line


@pytest.mark.parametrize("read", [float, lambda x: x])
def test_a_result_that_mixes_copies_which_differ(on_mesh, read):
    @jax.jit
    def step(x):
        add = functools.partial(jnp.sum, axis=0)
        add = jax.shard_map(add, in_specs=P("d"), out_specs=P(), check_vma=False)
        return (jnp.sin(x) * add(x)).sum()  # mixes

    text = on_mesh(lambda x: [read(step(x + i)) for i in range(2)])
    assert blamed(text).startswith(at("mixes") + "in step: shard_map")
    assert "a psum is missing" in text


def test_auto_axes_and_several_calls(on_mesh):
    right, wrong = jax.jit(centered), jax.jit(lambda x: centered(x, lax.psum))

    def fn(x):
        x = jax.device_put(np.asarray(right(x)) + 0, P("d"))
        return right(wrong(jnp.cos(x)))

    text = on_mesh(fn, axis_types=AxisType.Auto)
    assert "occurrence 2 of 3" in blamed(text)


@jax.custom_vjp
def summed_backward(x):
    return x


summed_backward.defvjp(lambda x: (x, None), lambda _, g: (g * lax.axis_size("d"),))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_the_backward_pass_of_a_scan(on_mesh, wrap):
    def layer(x, w):
        x = centered(x @ w)
        body = lambda x: jnp.sin(summed_backward(x))
        x = jax.shard_map(body, in_specs=P("d"), out_specs=P("d"))(x)  # backward
        return x, x.sum()

    loss = lambda x: lax.scan(wrap(layer), x, W)[1].sum()  # scan
    text = on_mesh(jax.jit(jax.grad(loss)))
    assert blamed(text).startswith(at("backward"))
    assert "backward pass" in blamed(text)
    assert f"in turn 2 of the scan at {at('scan')}" in text
    assert "4 times too large, the size of axis 'd'" in text


def test_a_difference_that_cancels_is_not_blamed(on_mesh):
    @jax.jit
    def fn(x):
        size = jax.sharding.get_abstract_mesh().size
        x = lax.fori_loop(0, 2, lambda _, x: x * size / size, x)
        x = lax.while_loop(lambda x: x.max() < 9, lambda x: 2 * x, x)
        return jnp.sin(x / size)  # constant

    text = on_mesh(fn)
    assert blamed(text).startswith(at("constant"))
    assert "A constant differs: f32[]  4.0 vs 1.0" in text


def test_an_argument_from_the_host(on_mesh):
    scale = jax.jit(lambda x, rate: jnp.sin(x) * rate)
    text = on_mesh(lambda x: scale(x, 0.1 * jax.device_count()))  # argument
    assert f"outside JAX:\n  argument rate of <lambda>, at {at('argument')}" in text


def test_values_of_each_device_widen_the_answer(on_mesh):
    @jax.jit
    def fn(x):
        body = lambda x: x.mean(0, keepdims=True)
        means = jax.shard_map(body, in_specs=P("d"), out_specs=P("d"))(x)  # means
        return means.sum(0)  # sum

    text = on_mesh(fn)
    assert "in one of these lines" in text
    assert at("means") in text
    assert at("sum") in text


def test_no_line_for_rounding_that_grows_or_for_the_host(on_mesh):
    @jax.jit
    def chaotic(x):
        x = jnp.abs(jnp.sin(x)) * (1 - 1e-6 * jax.device_count())
        return lax.fori_loop(0, 30, lambda _, x: 3.9 * x * (1 - x), x)

    assert "No line can be named" in on_mesh(chaotic)
    on_the_host = lambda x: np.asarray(jnp.sin(x)) * jax.device_count()
    assert "No line can be named" in on_mesh(on_the_host)


def test_large_runs(on_mesh, monkeypatch):
    fn = jax.jit(lambda x: jnp.cos(centered(jnp.sin(x), lax.psum)))
    monkeypatch.setattr(plans, "_SEGMENT_BYTES", 0)
    monkeypatch.setattr(graph, "_IN_MEMORY", 1)
    assert blamed(on_mesh(fn)).startswith(at("centered"))
    monkeypatch.setattr(graph, "_ON_DISK", 1)
    assert "too many values" in on_mesh(fn)


# Two functions.


def model(activation, x, wrap=lambda f: f):
    for w in W:
        x = wrap(lambda x, w: activation(jnp.sin(x) @ w))(x, w)  # layer
    return (x**2).sum()


def test_a_kernel_and_its_reference(failure):
    def kernel(x, slope):
        def body(x_ref, y_ref):
            y_ref[...] = jnp.maximum(x_ref[...], slope * x_ref[...])

        return pl.pallas_call(body, x, interpret=True)(x)  # kernel

    def reference(x):
        return jax.nn.leaky_relu(x, 0.1)  # reference

    right, wrong = (functools.partial(kernel, slope=slope) for slope in (0.1, 0.2))
    run = lambda activation: jax.jit(functools.partial(model, activation))
    ft.assert_equivalent(run(right), run(reference), X)
    text = failure(ft.assert_equivalent, run(wrong), run(reference), X)
    assert f"in f: {at('kernel')}in kernel\n  in g: {at('reference')}" in text


def test_remat_on_and_off(failure):
    def run(wrap, slope):
        backward = lambda x, g: (g * jnp.cos(x) * slope,)  # slope
        fn = jax.custom_vjp(jnp.tanh)
        fn.defvjp(lambda x: (jnp.tanh(x), x), backward)
        return jax.jit(jax.grad(lambda x: model(fn, x, wrap)))

    ft.assert_equivalent(run(jax.checkpoint, 2), run(lambda f: f, 2), X)
    text = failure(ft.assert_equivalent, run(jax.checkpoint, 3), run(lambda f: f, 2), X)
    # Before 0.12.2, JAX gives a backward rule's operations the line of the call.
    line = "slope" if jax.__version_info__ >= (0, 12, 2) else "layer"
    assert blamed(text).startswith(at(line))
    assert "backward pass" in blamed(text)
    assert "3.0 vs 2.0" in text


def normalized_loss(x, mask):
    x = jnp.tanh(x @ W[0])
    x = x - x.mean(0)  # leak
    return (x**2 * mask[:, None]).sum() / mask.sum()


def test_padding_that_leaks(failure):
    loss = jax.jit(normalized_loss)
    padded = lambda x: loss(jnp.pad(x, ((0, 3), (0, 0))), jnp.arange(11) < 8)
    text = failure(ft.assert_equivalent, padded, lambda x: loss(x, np.ones(8, bool)), X)
    assert blamed(text).startswith(at("leak"))


def test_microbatches(failure):
    def in_parts(loss, count, x):
        return lax.map(loss, x.reshape(count, -1, 4)).mean()  # microbatches

    def compare(loss):
        f, g = (jax.jit(functools.partial(in_parts, loss, count)) for count in (2, 1))
        return failure(ft.assert_equivalent, f, g, X)

    assert blamed(compare(lambda x: (x**2).sum())).startswith(at("microbatches"))
    assert "No line can be named" in compare(lambda x: ((x - x.mean(0)) ** 2).mean())


def test_a_resume_that_loses_the_momentum(failure):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(w, momentum):
        momentum = 0.9 * momentum + jnp.sin(w)  # momentum
        return w - 0.1 * momentum, momentum

    def train(w, resume=False):
        momentum = jnp.zeros_like(w)
        for i in range(4):
            if resume and i == 2:
                w, momentum = np.array(w), np.zeros_like(w)
            w, momentum = step(w, momentum)
        return w

    w = jnp.asarray(X)
    ft.assert_equivalent(train, train, w)
    text = failure(ft.assert_equivalent, lambda w: train(w, True), train, w)
    assert "in f: argument momentum of step" in text
    assert f"in g: {at('momentum')}" in text
    assert not w.is_deleted()


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
@pytest.mark.parametrize("inputs", [(X, 2 * X), (2.0, 3.0)])
def test_calls_in_another_order_are_not_blamed(failure, wrap, inputs):
    def tower(x):
        return jnp.sin(jnp.cos(X) * x)

    def wrong():
        b, a = map(tower, inputs[::-1])
        return a - 2 * b

    def right():
        a, b = map(tower, inputs)
        return a - b

    assert "in another order" in failure(ft.assert_equivalent, wrap(wrong), wrap(right))


def test_batches_that_repeat_are_not_another_order(failure):
    def train(order):
        return functools.reduce(lambda w, i: jnp.sin(w + X[i]), order, X[7])

    resumed = lambda: train([0, 1, 0, 1, 2]) * 1
    unbroken = lambda: train([0, 1, 2, 3, 4]) + 0
    assert "comes from outside JAX" in failure(ft.assert_equivalent, resumed, unbroken)


@pytest.mark.parametrize("change", [lambda x: 8 * x, lambda x: x[::-1]])
def test_code_that_should_undo_a_difference_is_named_too(failure, change):
    def shared(x):
        return x @ W[0]

    def wrong(x):
        y = shared(change(x))
        return y / 4  # undo

    text = failure(ft.assert_equivalent, jax.jit(wrong), jax.jit(shared), X)
    assert f"only one run has: {at('undo')}" in text


def test_a_second_failure_compiles_nothing(on_mesh):
    fn = jax.jit(lambda x: centered(jnp.sin(x), add=lax.psum))
    first = on_mesh(fn)
    with ft.assert_max_compiles(0):
        second = on_mesh(fn)
    assert blamed(first) == blamed(second)


def test_what_was_compiled_for_a_failure_goes_with_the_function(on_mesh):
    before = set(plans._plans.values())
    fn = jax.jit(lambda x: centered(jnp.cos(x), add=lax.psum))
    on_mesh(fn)
    made = weakref.WeakSet(set(plans._plans.values()) - before)
    assert made
    del fn
    jax.clear_caches()
    gc.collect()
    assert not made


def test_in_shardings_that_are_not_in_the_types(failure):
    def fn(mesh):
        add = jax.shard_map(lambda x: x.sum() / mesh.size, out_specs=jax.P())
        return jax.jit(add, in_shardings=jax.P("d"))(np.arange(4, dtype="f"))

    assert "shard_map, forward" in failure(ft.assert_mesh_invariant, fn, [{"d": 2}])
