import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import P

import faketools as ft


def noise(mesh, folded):
    def draw():
        key = jax.random.key(0)
        for axis in folded:
            key = jax.random.fold_in(key, jax.lax.axis_index(axis))
        return {"mask": jax.random.bits(key, (2, 4))}

    specs = {"in_specs": (), "out_specs": P("d", "m")}
    return jax.jit(jax.shard_map(draw, mesh=mesh, **specs))()


def test_a_key_that_lacks_one_axis(mesh, failure):
    ft.assert_shards_differ(noise(mesh, "dm"), ("d", "m"))
    masks = noise(mesh, "d")
    with ft.assert_max_compiles(0):
        ft.assert_shards_differ(masks, "d")
    assert failure(ft.assert_shards_differ, masks, "m").splitlines()[:2] == [
        "assert_shards_differ: 1 of 1 leaves have equal shards on axis 'm'",
        "  ['mask']  u32[4,8]  shards 0, 1 are equal",
    ]
    text = failure(ft.assert_shards_differ, masks, ["d", "m"])
    assert "shards 0, 1 are equal; so are 2, 3" in text


def test_equal_at_one_position_only(mesh, put, failure):
    x = put(mesh, P("d", "m"), np.array([[1, 5], [2, 5]], "f"))
    assert "shards 0, 1 are equal at m=1" in failure(ft.assert_shards_differ, x, "d")
    ft.assert_shards_differ(x, 0)


def test_shards_are_numbered_by_the_mesh(four_devices, put, failure):
    mesh = jax.sharding.Mesh(jax.devices()[::-1], "d")
    x = put(mesh, P("d"), np.array([7, 7, 1, 2]))
    assert "shards 0, 1 are equal" in failure(ft.assert_shards_differ, x, "d")


def test_a_leaf_that_is_not_split(mesh, put, failure):
    text = failure(ft.assert_shards_differ, put(mesh, P("m")), "d")
    assert "are equal: P('m') on mesh(" in text
    assert "is whole on axis 'd'" in text


@settings(max_examples=40)
@given(st.lists(st.integers(0, 1), min_size=16, max_size=16), st.integers(-3, 2))
def test_stacked_slices_against_numpy(bits, axis):
    value = np.reshape(bits, (4, 2, 2))
    pairs = itertools.combinations(np.moveaxis(value, axis, 0), 2)
    repeated = any(np.array_equal(*pair) for pair in pairs)
    with ft.fake_devices(4):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("d", "m"))
        for x in value, jax.device_put(value, jax.NamedSharding(mesh, P("d", "m"))):
            if repeated:
                with pytest.raises(AssertionError, match="are equal"):
                    ft.assert_shards_differ(x, axis)
            else:
                ft.assert_shards_differ(x, axis)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.complex64])
def test_zeros_and_nans_of_either_sign_are_equal(failure, dtype):
    x = np.array([[0.0, np.nan], [-0.0, -np.nan]]).astype(dtype)
    assert "shards 0, 1" in failure(ft.assert_shards_differ, x, 0)


def test_keys(line, put, failure):
    keys = jax.random.split(jax.random.key(0), 4)
    ft.assert_shards_differ([put(line, P("d"), keys), jax.nn.relu], "d")
    ft.assert_shards_differ(keys, 0)
    repeated = ft.replicate(jax.random.key(0), 4096)
    assert "and 4088 more are equal" in failure(ft.assert_shards_differ, repeated, 0)


def test_what_cannot_be_checked(line, put):
    gone = put(line, P("d"))
    gone.delete()
    alone = put(jax.sharding.Mesh(jax.devices()[:1], "d"), P("d"))
    for tree, axis, text in [
        ({}, 0, "no elements"),
        (np.ones((2, 0)), 0, "no elements"),
        ([jnp.sin], 0, "nothing would be checked"),
        (np.ones((1, 3)), 0, "only one slice"),
        ([np.arange(2), 1.0], 0, "has no axis 0"),
        (np.arange(2), "d", "not on a mesh"),
        (put(line, P("d")), "x", "has no axis 'x'"),
        (alone, "d", "only one device"),
        (gone, "d", "was deleted"),
        (jax.ShapeDtypeStruct((2,), "f"), 0, "has no values"),
        *((np.arange(2), axis, "axis must be") for axis in (None, True, (), [0], 1.0)),
    ]:
        with pytest.raises(ft.MisuseError, match=text):
            ft.assert_shards_differ(tree, axis)
    with pytest.raises(ft.MisuseError, match="is traced"):
        jax.jit(lambda x: ft.assert_shards_differ(x, 0))(np.arange(2))


def test_common_options():
    with pytest.raises(KeyError, match="in step 3"):
        ft.assert_shards_differ(
            np.ones(2), 0, custom_message="in step 3", exception_type=KeyError
        )
