"""Value assertions on known values: odd leaves, device copies, maps, messages."""

import collections
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

import faketools as ft

NAN = float("nan")
COMPARISONS = [
    ft.assert_trees_all_equal,
    ft.assert_trees_all_close,
    ft.assert_trees_all_close_ulp,
    ft.assert_equal,
]


def message(check, *args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        check(*args, **kwargs)
    return str(caught.value)


def traced(check, **options):
    return ft.chexify(jax.jit(lambda *a: check(*a, **options)), async_check=False)


def odd_arrays(n):
    return {
        "key": jax.random.key(n),
        "keys": jax.random.split(jax.random.key(n, impl="rbg")),
        "bf16": np.full(2, n, jnp.bfloat16),
        "f8": np.full(2, n, jnp.float8_e4m3fn),
        "i4": np.full(2, n, jnp.int4),
        "complex": np.full(2, n * 1j, np.complex64),
        "bool": np.array(n > 1),
        "python": float(n),
    }


def odd_leaves(n):
    others = {"text": f"run {n}", "huge": 2**70 * n, "names": np.array(["a" * n])}
    return odd_arrays(n) | others | {"numpy": np.float16(n)}


@pytest.mark.parametrize("check", COMPARISONS)
def test_odd_leaves(check):
    alike = {"empty": jnp.zeros((0, 3)), "float0": np.zeros(2, jax.dtypes.float0)}
    check(odd_leaves(1) | alike, odd_leaves(1) | alike)
    ft.assert_tree_all_finite(odd_leaves(1) | alike)
    for a, b in zip(odd_leaves(1).values(), odd_leaves(2).values(), strict=True):
        assert message(check, a, b)
    assert message(check, jax.random.key(0), np.zeros((), np.uint32))
    assert message(check, "1", 1)


def test_odd_leaves_traced():
    check = traced(ft.assert_trees_all_close)
    check(odd_arrays(1), odd_arrays(1))
    assert "8 of 8 leaves differ" in message(check, odd_arrays(1), odd_arrays(2))
    traced(ft.assert_tree_all_finite)(odd_arrays(1))


@pytest.mark.parametrize("wrap", [lambda f, **k: lambda *a: f(*a, **k), traced])
def test_one_rule_for_structure_shape_and_dtype(wrap):
    x = np.ones(3, np.float32)
    assert "extra in tree 1" in message(wrap(ft.assert_trees_all_equal), [x], [x, x])
    assert "shapes differ" in message(wrap(ft.assert_trees_all_close), x[:, None], x)
    assert "shapes differ" in message(wrap(ft.assert_trees_all_close_ulp), x, x[0])
    strict = wrap(ft.assert_trees_all_close, strict=True)
    assert "dtypes differ" in message(strict, x, x.astype(jnp.bfloat16))
    assert "shapes differ" in message(strict, x, x[0])
    wrap(ft.assert_trees_all_equal)(x, 1)
    wrap(ft.assert_trees_all_equal)(x * NAN, x * NAN)
    assert message(wrap(ft.assert_trees_all_equal, equal_nan=False), x * NAN, x * NAN)
    assert "(trees 0, 2)" in message(wrap(ft.assert_trees_all_equal), x, x, x + 1)
    assert "5 is not divisible by 2" in message(wrap(ft.assert_is_divisible), 5, 2)
    compare = lambda a, b: ft.assert_trees_all_equal_comparator(
        lambda a, b: a == b, lambda a, b: "unequal", a, b
    )
    wrap(compare)(x, x)
    assert message(wrap(compare), x, x + 1)


def test_no_difference_is_rounded_away():
    big = np.array([2**53 + 1])
    for other in big - 1, big.astype(float), (big - 1).astype(np.uint64):
        assert message(ft.assert_trees_all_close, big, other, rtol=0)
        assert message(ft.assert_trees_all_equal, big, other)
    top = np.float32(3e38)
    assert message(ft.assert_trees_all_close, top, -top, rtol=1.5)
    ft.assert_trees_all_close(top, -top, rtol=2.5)
    one = np.ones(1, jnp.bfloat16)
    assert "2 ULP" in message(ft.assert_trees_all_close_ulp, one, one + one / 64)
    assert "not an array" in message(ft.assert_tree_all_finite, object())


def test_message():
    a = {"w": np.full((4, 8), 0.5, np.float32), "b": np.ones(3), "c": 1}
    b = jax.tree.map(np.array, a)
    b["w"][1, 2], b["w"][3, 0], b["b"][2] = 0.75, 0.51, NAN
    assert message(ft.assert_trees_all_close, a, b) == (
        "assert_trees_all_close: 2 of 3 leaves differ (rtol=1e-06, atol=0)\n"
        "  ['b']  f64[3]    1 of 3 elements, worst at [2]: 1.0 vs nan\n"
        "  ['w']  f32[4,8]  2 of 32 elements, worst at [1, 2]: 0.5 vs 0.75"
    )
    huge = message(ft.assert_trees_all_equal, [0] * 2000, [1] * 2000)
    assert "and 1990 more" in huge
    assert len(huge) < 600


def test_large_arrays_are_compared_in_blocks():
    a = np.ones((3, 700_000), np.float32)
    b = a.copy()
    b[0, 5], b[2, 600_001] = 2, 3
    tracemalloc.start()
    text = message(ft.assert_trees_all_close, a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "2 of 2100000 elements, worst at [2, 600001]: 1.0 vs 3.0" in text
    assert peak < a.nbytes / 2


def test_every_copy_is_read():
    with ft.fake_devices(4):
        mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
        held = [jax.device_put(NAN if d.id == 2 else 1.0, d) for d in jax.devices()]
        x = jax.make_array_from_single_device_arrays((), NamedSharding(mesh, P()), held)
        checks = [lambda x, c=c: c(x, np.float32(1)) for c in COMPARISONS]
        for check in ft.assert_tree_all_finite, ft.assert_scalar_positive, *checks:
            assert "(copy on cpu:2)" in message(check, x)
        grid = np.arange(16.0).reshape(4, 4)
        rows = jax.device_put(grid, NamedSharding(mesh, P("a")))
        grid = np.where(grid == 14, 0, grid)
        columns = jax.device_put(grid, NamedSharding(mesh, P(None, ("b", "a"))))
        text = message(ft.assert_trees_all_equal, rows, columns)
        assert text.endswith("1 of 16 elements, worst at [3, 2]: 14.0 vs 0.0")
        ft.assert_trees_all_equal(rows, np.asarray(rows))


def test_unreduced_array_is_its_sum():
    with ft.fake_devices(2):
        mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))
        with jax.set_mesh(mesh):
            x = jax.device_put(np.ones((4, 2), np.float32), P("d"))
            terms = jnp.einsum("ij,ik->jk", x, x, out_sharding=P(unreduced={"d"}))
            for check in ft.assert_trees_all_equal, traced(ft.assert_trees_all_equal):
                check(terms, 4)
                assert "4.0 vs 2" in message(check, terms, 2)


def test_array_that_spans_hosts():
    def on_host():
        mesh = Mesh(jax.devices(), "d")
        outcomes = []
        for spec, values in (P(), [1, 1]), (P("d"), [1, 1]), (P("d"), [NAN, 1]):
            data = np.array(values, np.float32)
            sharding = NamedSharding(mesh, spec)
            x = jax.make_array_from_callback((2,), sharding, data.__getitem__)
            try:
                outcomes.append(ft.assert_tree_all_finite(x))
            except AssertionError as error:
                outcomes.append(str(error))
        return outcomes

    (whole, part, bad), (_, _, elsewhere) = ft.run_on_hosts(on_host)
    assert whole is None
    assert "1 of 2 elements are on other hosts" in part
    assert "process_allgather" in elsewhere
    assert "[0]: nan" in bad


def test_deleted_array_fails():
    x = jnp.ones(2)
    x.delete()
    assert "deleted" in message(ft.assert_tree_all_finite, x)


@pytest.mark.parametrize("wrap", [lambda f: f, traced])
def test_operands_batched_differently(wrap):
    x = np.arange(6.0, dtype=np.float32).reshape(2, 3)
    equal = ft.assert_trees_all_equal
    wrap(jax.vmap(equal, (0, 1)))(x, x.T)
    text = message(wrap(jax.vmap(equal, (0, None))), x, x[0])
    assert "3 of 6 elements, worst at [0]: 3.0 vs 0.0 (vmap index 1)" in text
    grid = jax.vmap(jax.vmap(equal, (None, 0)), (0, None))
    text = message(wrap(grid), np.array([1, 1, 7]), np.array([1, 1]))
    assert "2 of 6 elements: 7 vs 1 (vmap index 2, vmap index 0)" in text
    assert "shapes differ" in message(wrap(jax.vmap(equal, (0, None))), x, x)


def test_known_values_need_no_wrapper():
    def loss(x):
        ft.assert_scalar_positive(x)
        return x * x

    assert jax.grad(jax.grad(loss))(1.0) == 2
    assert "-1.0 is not > 0" in message(jax.grad(loss), -1.0)
    assert "vmap index 1" in message(jax.vmap(jax.grad(loss)), np.array([1.0, -1.0]))
    with ft.fake_jit():
        assert message(jax.jit(loss), jnp.array(-1.0))
    with pytest.raises(RuntimeError, match="chexify"):
        jax.jit(loss)(1.0)


def test_nothing_is_compiled():
    trees = [jax.device_put(np.ones((3, n), np.float32)) for n in (17, 19)]
    with ft.restrict_backends(forbidden="cpu"):
        for x in trees:
            ft.assert_tree_all_finite(x)
            jax.vmap(ft.assert_trees_all_close, 1)(x, x)
            assert message(ft.assert_trees_all_close_ulp, x, np.asarray(x) * 2)


def test_overflow_is_not_within_an_ulp():
    largest, infinity = np.finfo(np.float32).max, np.float32(np.inf)
    ft.assert_trees_all_close_ulp(infinity, infinity)
    with pytest.raises(AssertionError, match="inf vs"):
        ft.assert_trees_all_close_ulp(infinity, largest)


def test_python_bounds_are_rounded_like_the_scalar():
    ft.assert_scalar_in(jnp.clip(1.0, 0, 0.1), 0, 0.1)
    with pytest.raises(AssertionError):
        ft.assert_scalar_in(np.float32(0.1), 0.1, 1, included=False)
    with pytest.raises(AssertionError):
        ft.assert_scalar_in(np.float32(0), 1e-60, 1)
    with pytest.raises(AssertionError):
        ft.assert_equal(jnp.float16(np.inf), 1e10)


def test_floats_that_differ_never_look_alike():
    with pytest.raises(AssertionError, match="0.1 vs 0.10000000149"):
        ft.assert_trees_all_equal(0.1, np.float32(0.1))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: collections.deque([x])])
def test_a_mapping_that_is_a_leaf_is_not_judged_by_its_keys(wrap):
    one, two, nan = (wrap(collections.UserDict(x=x)) for x in (1.0, 2.0, NAN))
    for comparison in ft.assert_trees_all_close, ft.assert_trees_all_equal:
        comparison(one, wrap(collections.UserDict(x=1.0)))
        with pytest.raises(AssertionError):
            comparison(one, two)
    with pytest.raises(AssertionError):
        ft.assert_tree_all_finite(nan)
