"""What each variant does to a function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import faketools
from faketools import ChexVariantType, all_variants, variants

only_pmap = variants(with_pmap=True)


def is_traced(x):
    return isinstance(x, jax.core.Tracer)


@all_variants
def test_what_the_function_is_given(variant):
    seen = []

    def add(a, b, *, c):
        seen.extend([a, b["b"], c])
        return a + b["b"] + c

    assert variant(add)(1.0, {"b": np.float32(2)}, c=jnp.float32(3)) == 6
    kinds = [
        "tracer" if is_traced(x) else "device" if isinstance(x, jax.Array) else "host"
        for x in seen
    ]
    assert kinds == {
        ChexVariantType.WITH_JIT: ["tracer"] * 3,
        ChexVariantType.WITHOUT_JIT: ["host", "host", "device"],
        ChexVariantType.WITH_DEVICE: ["device"] * 3,
        ChexVariantType.WITHOUT_DEVICE: ["host"] * 3,
        ChexVariantType.WITH_PMAP: ["tracer"] * 3,
    }[variant.type]  # fmt: skip


@all_variants
@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"static_argnums": 1}, {"static_argnums": [1]}, {"static_argnames": "shape"}],
    ids=str,
)
def test_a_static_argument_arrives_untouched(variant, options, by_keyword):
    wanted = (2, 3)

    @variant(**options)
    def fill(x, shape):
        assert shape is wanted
        return x + np.zeros(shape)

    result = fill(1.0, shape=wanted) if by_keyword else fill(1.0, wanted)
    np.testing.assert_array_equal(result, np.ones(wanted))


@all_variants
def test_static_arguments_of_every_form(variant):
    def f(mode, x, last, *, scale):
        assert (mode, type(last), type(scale)) == ("up", int, int)
        return x * scale + last

    wrapped = variant(f, static_argnums=(0, -1), static_argnames=["scale"])
    assert wrapped("up", 2, 1, scale=3) == 7


@all_variants
def test_equal_static_values_of_other_types_are_told_apart(variant):
    f = variant(lambda x, k: x + isinstance(k, bool), 1)
    assert (f(0, 1), f(0, True)) == (0, 1)


@all_variants
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"static_argnum": 0}, r"Unknown arguments.*\['static_argnum'\]"),
        ({"static_argnames": "y"}, "static_argnames"),
        ({"static_argnums": 3}, "static_argnums"),
    ],
)
def test_a_wrong_option_is_refused(variant, options, message):
    with pytest.raises(ValueError, match=message):
        variant(**options)(lambda x: x)


@variants(with_jit=True)
def test_only_a_function_can_be_wrapped(variant):
    with pytest.raises(TypeError, match="needs a function"):
        variant(3)


@all_variants
def test_awkward_functions_and_values(variant):
    key = jax.random.key(0)
    identity = variant(functools.partial(lambda _, t: t, "bound"))
    # Two calls, since XLA of JAX 0.11.2 crashes on a key beside an empty array.
    assert identity({"key": key})["key"] == key
    result = identity({"none": None, "empty": np.zeros((0, 2), np.float32)})
    assert (result["none"], result["empty"].shape) == (None, (0, 2))
    assert variant(lambda: 3)() == 3
    assert variant(jnp.add)(1, 2) == 3
    assert jax.grad(variant(lambda x: x**2))(3.0) == 6


@all_variants
def test_a_python_scalar_stays_weak(variant):
    assert variant(jnp.multiply)(2.0, np.ones(2, np.float16)).dtype == np.float16


@variants(with_jit=True, with_pmap=True)
def test_a_second_call_does_not_trace(variant):
    traces = []
    f = variant(lambda x: traces.append(x) or x)
    assert (f(1.0), f(2.0), len(traces)) == (1, 2, 1)


@variants(with_device=True)
def test_with_device_leaves_alone_what_it_is_told_to_or_cannot_move(variant):
    a, b, text = variant(lambda *args: args, ignore_argnums=0)(1, 2, "text")
    assert (type(a), isinstance(b, jax.Array), text) == (int, True, "text")


@variants(with_jit=True, with_device=True)
def test_device_and_backend(variant):
    with faketools.fake_devices(4):
        first, _, third, _ = jax.devices()
        x = jax.device_put(1.0, first)
        assert variant(jnp.negative, device=third)(x).devices() == {third}
        moved = variant(jnp.negative, backend="cpu")(jax.device_put(x, third))
        assert moved.devices() == {first}
        with pytest.raises(ValueError, match="not both"):
            variant(jnp.negative, device=first, backend="cpu")


@only_pmap
def test_pmap_has_as_many_replicas_as_the_test_sees_devices(variant):
    assert variant(lambda x: lax.psum(x, "i"))(1.5) == 1.5 * jax.device_count() == 6


def test_pmap_uses_the_devices_that_there_are_and_leaves_them_so():
    counts = []
    test = only_pmap(lambda variant: counts.append(variant(lambda: lax.psum(1, "i"))()))
    test()
    assert jax.device_count() == 1
    with faketools.fake_devices(3):
        test()
    assert counts == [4, 3]


@only_pmap
@pytest.mark.parametrize("n", [1, 2, 64])
@pytest.mark.parametrize("reduce_fn", [None, "identity"])
def test_n_devices_need_not_exist(variant, n, reduce_fn):
    f = variant(
        lambda x: x + lax.axis_index("batch"),
        n_devices=n,
        axis_name="batch",
        reduce_fn=reduce_fn,
    )
    np.testing.assert_array_equal(f(10), 10 + np.arange(n))


@only_pmap
@pytest.mark.parametrize("n", [1, 4, 6])
def test_arguments_that_are_split_give_the_number_of_replicas(variant, n):
    @variant(
        broadcast_args_to_devices=False,
        in_axes=[1, None, None],
        static_broadcasted_argnums=2,
        reduce_fn=np.asarray,
    )
    def f(x, shared, name, *, offset):
        return lax.psum(x.sum(), name) * shared + offset

    result = f(np.ones((2, n)), 10, "i", offset=np.arange(n))
    np.testing.assert_array_equal(result, 20 * n + np.arange(n))


@only_pmap
def test_chosen_devices(variant):
    devices = jax.devices()[2:]
    assert variant(lambda: 1, devices=devices, reduce_fn=None)().devices() == {*devices}


def test_committed_arrays_from_before_the_test_work_with_pmap():
    x = jax.device_put(jnp.ones(2), jax.devices()[0])
    results = []
    only_pmap(lambda variant: results.append(variant(jnp.negative)(x) + x))()
    np.testing.assert_array_equal(results, [[0, 0]])


@only_pmap
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_axes": 1}, "broadcast_args_to_devices=False"),
        ({"reduce_fn": "mean"}, "reduce_fn must be"),
        ({"n_devices": 0}, "n_devices must be from 1"),
        ({"n_devices": 2, "broadcast_args_to_devices": False}, r"2 replicas.*\[3\]"),
        ({"n_devices": 2, "devices": jax.devices}, "needs 2 devices"),
        ({"devices": list}, "needs some devices"),
    ],
)
def test_wrong_pmap_options(variant, options, message):
    if "devices" in options:
        options = {**options, "devices": options["devices"]()[:1]}
    with pytest.raises(ValueError, match=message):
        variant(jnp.negative, **options)(np.ones(3))


@only_pmap
@pytest.mark.parametrize(
    "fake", ["fake_pmap", "fake_pmap_and_jit", "fake_jit", "lockstep"]
)
def test_pmap_under_a_fake(variant, fake):
    with getattr(faketools, fake)():
        assert variant(lambda x: lax.psum(x + lax.axis_index("i"), "i"))(1) == 10


@only_pmap
def test_lockstep_is_not_displaced_when_devices_run_out(variant):
    seen = []
    with faketools.lockstep():
        variant(lambda: seen.append(int(lax.axis_index("i"))), n_devices=5)()
    assert seen == [0, 1, 2, 3, 4]


@pytest.fixture
def total(variant):
    return variant(lambda x: lax.psum(x, "i"))(1)


@only_pmap
def test_a_fixture_can_use_the_variant(total):
    assert total == 4
