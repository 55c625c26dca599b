import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import faketools as ft

pytestmark = pytest.mark.usefixtures("four_devices")


def make_tree():
    return {
        "w": np.arange(6.0).reshape(2, 3),
        "half": jax.device_put(np.ones(2, jnp.bfloat16), jax.devices()[2]),
        "rate": 0.5,
        "flag": True,
        "empty": np.ones((0, 2), "i"),
        "key": jax.random.key(7, impl="rbg"),
        "none": None,
    }


@pytest.mark.parametrize("devices", [None, 1, 512])
def test_round_trip_keeps_types_and_compiles_nothing(devices):
    tree = make_tree()
    with ft.assert_max_compiles(0):
        stacked = ft.replicate(tree, devices)
        back = ft.unreplicate(stacked)
    ft.assert_tree_shape_prefix(stacked, (devices or 4,))
    ft.assert_trees_all_equal(back, tree)
    for name in tree.keys() - {"none"}:
        assert jax.typeof(back[name]) == jax.typeof(tree[name])
        assert not back[name].committed
        assert stacked[name].committed == (devices is None)


def test_one_replica_on_each_device_in_order():
    devices = jax.devices()[::-1][:3]
    x = ft.replicate(np.ones(2), devices)
    assert {s.index[0].start: s.device for s in x.addressable_shards} == dict(
        enumerate(devices)
    )


@pytest.mark.parametrize(
    ("fake", "devices"),
    [
        (contextlib.nullcontext, None),
        (contextlib.nullcontext, 4),
        (ft.fake_pmap, None),
        (ft.fake_pmap, 16),
        (ft.lockstep, None),
        (ft.lockstep, 6),
    ],
)
def test_training_loop(fake, devices):
    def step(state, x):
        return {"w": state["w"] + lax.pmean(x, "i"), "key": state["key"]}

    count, w = devices or 4, np.zeros(16, "f")
    with fake():
        state = ft.replicate({"w": w, "key": jax.random.key(0)}, devices)
        mapped = jax.pmap(step, "i", donate_argnums=0)
        for _ in range(2):
            state = mapped(state, np.arange(count, dtype="f"))
    ft.assert_replicas_equal(state, axis=0)
    np.testing.assert_allclose(ft.unreplicate(state)["w"], count - 1)
    assert not w.any()


@pytest.mark.parametrize("name", [None, "i"])
def test_with_pmaps_axis_name_it_compiles_once(name):
    double = jax.pmap(lambda x: x * 2, name)
    with ft.assert_max_compiles(1):
        double(double(ft.replicate(np.ones(2), axis_name=name)))


def test_shares_no_memory_with_its_input():
    value = np.zeros(4096, "f")
    results = [ft.replicate(value), ft.replicate(value, 1)]
    value += 1
    assert not any(np.asarray(result).any() for result in results)


def test_unreplicate_takes_the_first_however_it_is_split(mesh, put):
    for spec in P(), P("d"), P(None, "m"), P("d", "m"):
        with jax.set_mesh(mesh):
            np.testing.assert_array_equal(ft.unreplicate(put(mesh, spec)), np.arange(4))
    assert ft.unreplicate(np.arange(3, 6)) == 3


def test_gradient_of_an_integer():
    stacked = ft.replicate(np.zeros(2, jax.dtypes.float0))
    ft.assert_replicas_equal(stacked, axis=0)
    assert (stacked.shape, ft.unreplicate(stacked).shape) == ((4, 2), (2,))


def test_traced():
    assert jax.grad(lambda x: ft.replicate(x, 3).sum())(1.0) == 3
    assert jax.jit(lambda x: ft.unreplicate(ft.replicate([x, 2])))(1) == [1, 2]


def test_tied_weights_and_shared_layers_stay_tied():
    nnx = pytest.importorskip("flax.nnx")
    layer, weight = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Param(jnp.ones(3))
    model = nnx.Dict(embed=weight, head=weight, layers=nnx.List([layer, layer]))
    stacked, alias = ft.replicate((model, weight))
    assert alias is stacked.embed and alias.shape == (4, 3)
    for copy in stacked, ft.unreplicate(stacked):
        assert copy.embed is copy.head and copy.layers[0] is copy.layers[1]
        assert len(jax.tree.leaves(nnx.state(copy))) == 3
    assert weight.shape == (3,)


def test_a_value_that_occurs_twice_can_be_donated():
    zeros = {"w": jnp.zeros(2)}
    state = ft.replicate({"mu": zeros, "nu": zeros})
    ft.assert_tree_shape_prefix(jax.pmap(lambda s: s, donate_argnums=0)(state), (4,))


def test_bad_input():
    device = jax.devices()[0]
    for devices in [], [device, device], 0:
        with pytest.raises(ValueError, match="devices must be"):
            ft.replicate(1.0, devices)
    for devices in device, "cpu", [0, 1], 2.0, True:
        with pytest.raises(TypeError, match="devices must be"):
            ft.replicate(1.0, devices)
    with pytest.raises(ValueError, match="no mesh axis to name 'i'"):
        ft.replicate(1.0, 4, axis_name="i")
    with pytest.raises(TypeError, match=r"tree\['name'\], str, is not an array"):
        ft.replicate({"name": "adam"})
    for odd in 1.0, np.ones(()), np.ones(0), np.ones(3):
        with pytest.raises(ValueError, match=r"tree\[2\].*unreplicated already"):
            ft.unreplicate([np.ones(4), np.ones(4), odd])
