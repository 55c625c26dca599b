import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import P

import faketools as ft

pytestmark = pytest.mark.usefixtures("four_devices")


def drifted(mesh, spec, value, changes):
    """An array whose shard on each device in `changes` is off by that much."""
    sharding = jax.NamedSharding(mesh, spec)
    shards = [
        jax.device_put((value[index] + changes.get(d.id, 0)).astype(value.dtype), d)
        for d, index in sharding.devices_indices_map(value.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(value.shape, sharding, shards)


@pytest.mark.parametrize("odd", range(4))
def test_names_the_odd_device(mesh, failure, odd):
    ones = np.ones(3, "f")
    tree = {
        "good": drifted(mesh, P(), ones, {}),
        "w": drifted(mesh, P(), ones, {odd: 1}),
    }
    others = ", ".join(f"cpu:{i}" for i in range(4) if i != odd)
    assert failure(ft.assert_replicas_equal, tree) == (
        "assert_replicas_equal: 1 of 2 leaves differ between devices (rtol=0, atol=0)\n"
        f"  ['w']  f32[3]  cpu:{odd} differs from {others}: 3 of 3 elements, worst at "
        "[0]: 2.0 vs 1.0"
    )
    ft.assert_replicas_equal(tree["good"])


def test_partly_replicated(mesh, failure):
    value = np.arange(8, dtype="f").reshape(4, 2)
    ft.assert_replicas_equal(drifted(mesh, P("d"), value, {}))
    text = failure(ft.assert_replicas_equal, drifted(mesh, P("d"), value, {3: 1}))
    assert "in [2:4, 0:2], cpu:3 differs from cpu:2" in text
    assert "at [2, 0]: 5.0 vs 4.0" in text
    both = drifted(mesh, P("d"), value, {0: 1, 3: 1})
    assert "and in 1 more shard" in failure(ft.assert_replicas_equal, both)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int32, np.complex64])
def test_tolerances(line, failure, dtype):
    x = drifted(line, P(), np.full((), 100, dtype), {2: 2})
    for loose, tight in ({"atol": 2}, {"atol": 1}), ({"rtol": 0.03}, {"rtol": 0.01}):
        ft.assert_replicas_equal(x, **loose)
        assert "cpu:2 differs" in failure(ft.assert_replicas_equal, x, **tight)


def test_nan_equals_only_nan(line, failure):
    ft.assert_replicas_equal(drifted(line, P(), np.full(2, np.nan, "f"), {}))
    x = drifted(line, P(), np.ones(2, "f"), {1: np.nan})
    assert "nan vs 1.0" in failure(ft.assert_replicas_equal, x, atol=np.inf)


def test_keys(line, failure):
    data = np.zeros(2, np.uint32)
    ft.assert_replicas_equal(jax.random.wrap_key_data(drifted(line, P(), data, {})))
    key = jax.random.wrap_key_data(drifted(line, P(), data, {1: 1}))
    assert "cpu:1 differs" in failure(ft.assert_replicas_equal, key)
    keys = ft.replicate(jax.random.key(0))
    ft.assert_replicas_equal(keys, axis=0)
    keys = jax.random.wrap_key_data(np.array([data, data, data + 1]))
    assert "replica 2 differs" in failure(
        ft.assert_replicas_equal, keys, axis=0, atol=9
    )


def test_nothing_to_check_is_an_error(mesh, put, failure):
    stacked = ft.replicate(np.ones(2))
    empty = put(mesh, P(), np.ones(0, "f"))
    for tree in {}, np.ones(3), jnp.ones(3), stacked, put(mesh, P("d", "m")), empty:
        assert "pass axis=0" in failure(ft.assert_replicas_equal, tree)
    for tree in {}, np.ones((1, 3)), np.ones((4, 0)):
        assert "nothing would be" in failure(ft.assert_replicas_equal, tree, axis=0)


def test_terms_of_an_unreduced_sum_are_not_copies(put, failure):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = put(mesh, P(None, "d"))
        terms = jnp.dot(x, x.T, out_sharding=P(unreduced={"d"}))
    assert "nothing would be checked" in failure(ft.assert_replicas_equal, terms)


@pytest.mark.parametrize("faked", [False, True])
def test_forgotten_pmean_in_pmap(failure, faked):
    x = np.array([1, 1, 3, 1], "f")
    with ft.fake_pmap(faked):
        good, bad = jax.pmap(lambda x: (jax.lax.pmean(x, "i"), x), "i")(x)
    text = failure(ft.assert_replicas_equal, {"good": good, "bad": bad}, axis=0)
    assert text.endswith(
        "['bad']  f32[4]  replica 2 differs from replicas 0, 1, 3: 3.0 vs 1.0"
    )


@settings(max_examples=40)
@given(st.data())
def test_any_changed_element_is_found_and_blamed(data):
    shape = (4, 6, 4)
    axis = data.draw(st.integers(-3, 2))
    index = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    spec = data.draw(st.permutations(["d", "m", None]))[: data.draw(st.integers(0, 3))]
    sharding = jax.NamedSharding(jax.make_mesh((2, 2), ("d", "m")), P(*spec))
    value = (
        np.arange(96, dtype="f")
        .reshape(shape)
        .take([0], axis)
        .repeat(shape[axis], axis)
    )
    ft.assert_replicas_equal(jax.device_put(value.copy(), sharding), axis=axis)
    value[index] += 0.5
    x = jax.device_put(value, sharding)
    ft.assert_replicas_equal(x, axis=axis, atol=0.5)
    with pytest.raises(AssertionError) as caught:
        ft.assert_replicas_equal(x, axis=axis, atol=0.25)
    assert f"replica {index[axis]} differs" in str(caught.value)
    assert f"at {np.delete(index, axis).tolist()}" in str(caught.value)


def test_axis_also_sees_drifted_copies(line, failure):
    x = drifted(line, P(), np.ones((3, 2), "f"), {2: 1})
    assert "copy on cpu:2" in failure(ft.assert_replicas_equal, x, axis=0)


def test_masks_and_masked_elements_are_compared():
    same, other = [[1, 2], [1, 2]], [[1, 2], [1, 3]]
    ft.assert_replicas_equal(np.ma.array(same, mask=[[0, 1], [0, 1]]), axis=0)
    with pytest.raises(AssertionError, match="in the mask, replica 1 differs"):
        ft.assert_replicas_equal(np.ma.array(same, mask=[[0, 0], [0, 1]]), axis=0)
    with pytest.raises(AssertionError, match="3 vs 2"):
        ft.assert_replicas_equal(np.ma.array(other, mask=[[0, 1], [0, 1]]), axis=0)


def test_leaves_that_are_not_stacked(failure):
    tree = {"a": np.ones(4), "b": np.ones((4, 2)), "c": np.ones(3), "d": 1.0}
    text = failure(ft.assert_replicas_equal, tree, axis=0)
    assert "has 3 replicas, and others 4" in text
    assert "has no axis 0" in text


def test_many_replicas_give_a_short_message(failure):
    text = failure(ft.assert_replicas_equal, np.arange(512.0), axis=0)
    assert "and 503 more differ from replica 0" in text


def test_traced(failure):
    def check(x, **options):
        ft.assert_replicas_equal({"w": x}, **options)
        return x.sum()

    same, odd = np.ones((3, 2), "f"), np.array([[1, 1], [1, 1], [1, 5]], "f")
    assert "is traced" in failure(jax.jit(check), same)
    stacked = lambda x: check(x, axis=0)
    with pytest.raises(RuntimeError, match="chexify"):
        jax.jit(stacked)(same)
    checked = ft.chexify(jax.jit(stacked), async_check=False)
    checked(same)
    assert "worst at [2, 1]: 5.0 vs 1.0" in failure(checked, odd)
    assert "replica 2 differs" in failure(jax.grad(stacked), odd)


def test_unreadable_leaves(line, put, failure):
    good, gone = put(line, P()), put(line, P())
    gone.delete()
    text = failure(
        ft.assert_replicas_equal, [good, gone, jax.ShapeDtypeStruct((), "f")]
    )
    assert "deleted" in text
    assert "has no values" in text
    assert "could hide arrays" in failure(ft.assert_replicas_equal, [good, object()])
    ft.assert_replicas_equal([good, "adam", jnp.tanh, 3, np.ones(2)])


@pytest.mark.parametrize("bad", [{"axis": "i"}, {"axis": True}, {"rtol": -1}])
def test_bad_arguments(failure, bad):
    assert "must be" in failure(ft.assert_replicas_equal, np.ones(2), **bad)
