"""The shortcuts in comparing values never hide a bad element."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import faketools as ft
from faketools._asserts.compare import device_copies, rules
from faketools._asserts.compare.traced.device_prefilter import surely_holds

BLOCK = device_copies.BLOCK


@pytest.mark.parametrize("odd", [0, 63, 64, 127, 128, 129])
def test_bad_leaf_in_a_full_batch(odd, failure):
    same = [np.zeros(BLOCK // 64, np.float32)] * 130
    other = [x + (i == odd) for i, x in enumerate(same)]
    text = failure(ft.assert_trees_all_equal, same, other)
    assert f"1 of 130 leaves differ\n  [{odd}]" in text
    assert "128 of 128" in failure(
        ft.assert_trees_all_equal, same[2:], [same[0] + 1] * 128
    )


def test_subnormals_are_seen_from_inside_a_program(failure):
    # JAX 0.10.2 calls back with the processor set to treat them as zero.
    check = lambda x: ft.assert_trees_all_equal(x, np.zeros(2, x.dtype))
    checked = ft.chexify(jax.jit(check), async_check=False)
    checked(np.float32([0, -0.0]))
    assert "worst at [1]: 1e-40 vs 0.0" in failure(checked, np.float32([0, 1e-40]))


@pytest.mark.parametrize(
    "shape", [(BLOCK * 2 + 1,), (3, BLOCK // 2), (2, 2, BLOCK + 1)]
)
def test_blocks_cover_each_element_once(shape):
    counts = np.zeros(shape, np.int8)
    for cut in device_copies.blocks(shape):
        assert counts[cut].size <= BLOCK
        counts[cut] += 1
    assert (counts == 1).all()


@pytest.mark.parametrize("size", [3, BLOCK + 3])
@pytest.mark.parametrize("at", [0, -1])
def test_bytes_that_differ_anywhere(size, at):
    a, b = np.ones(size, np.int8), np.ones(size, np.int8)
    assert device_copies.same_bytes(a, b)
    b[at] = 2
    assert not device_copies.same_bytes(a, b)
    assert not device_copies.same_bytes(b, a)


def edge_values(dtype):
    """Returns 24 numbers near the limits of `dtype`, and near each other."""
    if jnp.issubdtype(dtype, jnp.integer):
        top = min(jnp.iinfo(dtype).max, 2**31 - 1)
        values = [0, 1, 2, 3, 6, 100, 101, top, top - 1, top // 2, top // 2 + 1, 7]
    else:
        info = jnp.finfo(dtype)
        eps, tiny, top = float(info.eps), float(info.tiny), float(info.max)
        near_one = [1 + n * eps for n in (0, 1, 2, 3)]
        values = [0, tiny * eps, tiny, *near_one, 1.1, 1.112, top, np.inf, np.nan]
    both = np.array([*values, *(-x for x in values)], np.float64)
    if np.dtype(dtype).kind == "c":
        return np.where(np.arange(24) % 3, both, both + 1j * both).astype(dtype)
    return both.astype(dtype)


COMPARISONS = [
    rules.Close(),
    rules.Close(equal_nan=False),
    rules.Close(rtol=0.1),
    rules.Close(rtol=2**-23),
    rules.Close(atol=1e-45),
    rules.Close(atol=0.0999),
    rules.Close(rtol=1e-9, atol=0.99),
    rules.Close(rtol=1.9),
    rules.WithinUlps(1),
    rules.WithinUlps(2, equal_nan=False),
]
RANGES = [
    rules.Between(*ends) for ends in itertools.product([True, False, None], repeat=2)
]


@np.errstate(all="ignore")
def check_prefilter(rule, *operands, on_host=()):
    given = [x if i in on_host else jnp.asarray(x) for i, x in enumerate(operands)]
    with jax.numpy_rank_promotion("allow"):
        sure = np.asarray(surely_holds(rule, given))
    assert not (sure & ~rule.holds(*operands)).any(), rule
    return sure


@np.errstate(all="ignore")
def all_pairs(first, second):
    grids = np.meshgrid(edge_values(first), edge_values(second))
    return [x.ravel() for x in grids]


@pytest.mark.parametrize(
    "dtypes",
    [
        (np.float32, np.float32),
        (np.float16, np.float16),
        (jnp.bfloat16, np.float32),
        (np.int32, np.int32),
        (np.int32, np.float32),
        (np.complex64, np.complex64),
    ],
    ids=lambda pair: "-".join(np.dtype(d).name for d in pair),
)
def test_the_device_passes_nothing_that_the_rule_fails(dtypes):
    a, b = all_pairs(*dtypes)
    for rule in COMPARISONS:
        check_prefilter(rule, a, b)
    assert check_prefilter(rules.Close(rtol=0.1), a, b).any()
    assert check_prefilter(rules.Finite(), a).any()
    if a.dtype.kind != "c":
        check_prefilter(rules.Divisible(), a, b)
        low, high = np.full_like(b, -100), np.full_like(b, 100)
        for rule in RANGES[:-1]:
            check_prefilter(rule, a, b, high)
            check_prefilter(rule, a, low, b)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.int64])
def test_constants_are_not_rounded_to_pass(dtype):
    a, b = all_pairs(np.float32, dtype)
    nudged = b + (
        1 if dtype is np.int64 else 1e-12j if dtype is np.complex128 else 1e-12
    )
    for rule in COMPARISONS:
        check_prefilter(rule, a, nudged, on_host=[1])
        check_prefilter(rule, nudged, a, on_host=[0])


def test_half_precision_is_judged_as_the_rule_rounds_it():
    a = np.arange(1024, 2048, dtype=np.float16) / 1024
    for rtol in 0.00099, 0.0029, 0.01:
        for steps in 1, 3, 11:
            check_prefilter(rules.Close(rtol=rtol), a + np.float16(steps / 1024), a)
    tiny = np.arange(1024).astype(np.uint16).view(np.float16)
    check_prefilter(rules.Close(atol=8.9e-8, rtol=4e-4), np.roll(tiny, 1), tiny)
    check_prefilter(rules.Close(atol=6e-8, rtol=8e-8), np.roll(tiny, 1), tiny)
    check_prefilter(rules.Close(rtol=8e-8), np.float32(a) * np.float32(1 + 7e-8), a)


def test_traced_number_is_not_a_string(failure):
    check = jax.jit(lambda x: ft.assert_trees_all_equal(x, "1"))
    assert failure(ft.chexify(check, async_check=False), 1)


def objects(*items):
    array = np.empty(len(items), object)
    array[:] = items
    return array


NAN, INF, BIG, TINY = np.nan, np.inf, 2**70, np.float32(1e-45)
TOP, DAY, NO_DAY = np.float32(3e38), np.datetime64(1, "D"), np.datetime64("NaT", "D")
close, ulp = ft.assert_trees_all_close, ft.assert_trees_all_close_ulp


@pytest.mark.parametrize(
    ("check", "a", "b", "options", "passes"),
    [
        (ulp, TINY, -TINY, {"maxulp": 1}, False),
        (ulp, -TINY, TINY, {"maxulp": 2}, True),
        (ulp, np.complex64(TINY * 1j), np.complex64(0), {}, True),
        (ulp, np.complex64(TINY * 2j), np.complex64(0), {}, False),
        (ulp, np.complex64(TINY * 2), np.complex64(0), {}, False),
        (close, 1.0, INF, {}, False),
        (close, -INF, INF, {"atol": INF}, False),
        (close, TOP, -TOP, {"rtol": 0, "atol": 5.9e38}, False),
        (close, TOP, -TOP, {"rtol": 0, "atol": 6.1e38}, True),
        (close, TOP, -TOP, {"rtol": 1.99}, False),
        (close, objects(3 + 4j), objects(3 - 4j), {}, False),
        (close, objects(3 + 4j), objects(0), {"atol": 4.99}, False),
        (close, objects(3 + 4j), objects(0), {"atol": 5.01}, True),
        (close, BIG, NAN, {}, False),
        (close, BIG, np.nextafter(np.longdouble(BIG), 0), {"rtol": 0}, False),
        (close, NAN, BIG, {}, False),
        (close, objects(NAN), NAN, {}, True),
        (close, objects(NAN), NAN, {"equal_nan": False}, False),
        (close, DAY, NO_DAY, {}, False),
        (close, NO_DAY, DAY, {}, False),
        (close, NO_DAY, NO_DAY, {}, True),
        (close, NO_DAY, NO_DAY, {"equal_nan": False}, False),
        (close, objects(np.ones(2), 1), objects(np.ones(2), 1), {}, True),
        (close, objects(np.ones(2), 1), objects(np.zeros(2), 1), {}, False),
        (close, objects(np.ones(2), 1), objects(np.ones((1, 2)), 1), {}, False),
        (close, objects(np.ones(1), 1), objects(1, 1), {}, False),
        (ft.assert_is_divisible, 1, INF, {}, False),
        (ft.assert_is_divisible, 0, INF, {}, True),
    ],
)
def test_corners_of_the_rules(check, a, b, options, passes):
    with contextlib.nullcontext() if passes else pytest.raises(AssertionError):
        check(a, b, **options)


def test_key_is_not_its_bytes(failure):
    assert "dtypes differ" in failure(close, jax.random.key(0), np.zeros((), "V8"))


def test_each_field_of_a_record_must_be_finite(failure):
    records = np.zeros(3, [("a", "f4"), ("b", "f4", 2)])
    ft.assert_tree_all_finite(records)
    records["b"][2, 1] = NAN
    assert "first at [2]" in failure(ft.assert_tree_all_finite, records)


@pytest.mark.parametrize("specs", [("d", "d"), ("d", ("d", "m")), (("d", "m"), "d")])
@pytest.mark.parametrize("at", [0, 3, 5, 7])
def test_bad_element_in_any_shard(specs, at, four_devices, put, failure):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("d", "m"))
    values = np.arange(8.0), np.where(np.arange(8) == at, -1, np.arange(8.0))
    a, b = (put(mesh, jax.P(s), x) for s, x in zip(specs, values, strict=True))
    assert f"1 of 8 elements, worst at [{at}]" in failure(close, a, b)


def test_second_of_two_copies_is_read(four_devices, failure):
    pair = jax.devices()[:2]
    sharding = jax.NamedSharding(jax.sharding.Mesh(pair, "d"), jax.P())
    held = list(map(jax.device_put, [1.0, NAN], pair))
    x = jax.make_array_from_single_device_arrays((), sharding, held)
    assert "copy on cpu:1" in failure(ft.assert_tree_all_finite, x)
    assert "copy on cpu:1" in failure(close, x, np.float32(1))


def test_keys_in_one_buffer(failure):
    with ft.fake_mesh(8):
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
        keys = jax.random.split(jax.random.key(0), 8)
        a, b = jax.device_put([keys, keys.at[5].set(keys[0])], sharding)
        close(a, keys)
        assert "1 of 8 elements, first at [5]: key" in failure(close, a, b)
