"""What all placement assertions share: callable leaves, and what a fake cannot know."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import faketools as ft
from faketools._jax import unknowns
from faketools._jax.unknowns import Aspect

CHECKS = {
    "sharding": functools.partial(ft.assert_tree_sharding, expected=P("d")),
    "partitioned": functools.partial(ft.assert_tree_is_partitioned, axes="d"),
    "replicas": ft.assert_replicas_equal,
    "shards": functools.partial(ft.assert_shards_differ, axis="d"),
    "host": functools.partial(ft.assert_tree_is_on_host, allow_sharded_arrays=True),
    "sharded": lambda tree: ft.assert_tree_is_sharded(tree, devices=jax.devices()),
}


@pytest.fixture(params=["equinox", "nnx"])
def model(request):
    if request.param == "equinox":
        eqx = pytest.importorskip("equinox")
        return eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
    nnx = pytest.importorskip("flax.nnx")
    layer = nnx.Linear(2, 2, bias_init=nnx.initializers.normal(), rngs=nnx.Rngs(0))
    return nnx.Sequential(layer, nnx.relu)


def test_models_pass(four_devices, model, put):
    ft.assert_tree_is_on_device(model, platform="cpu")
    stacked = ft.replicate(model)
    ft.assert_replicas_equal(stacked, axis=0)
    ft.assert_trees_all_equal(ft.unreplicate(stacked), model)
    mesh = jax.make_mesh((2, 2), ("d", "m"))
    placed = jax.tree.map(lambda x: x if callable(x) else put(mesh, P("d"), x), model)
    for check in CHECKS.values():
        check(placed)


@pytest.mark.parametrize("name", ["sharding", "partitioned"])
def test_a_setting_among_the_leaves_is_explained(line, put, failure, name):
    text = failure(CHECKS[name], {"w": put(line, P("d")), "rate": 0.5})
    assert "pass the model's arrays alone" in text


@pytest.mark.parametrize("name", CHECKS)
def test_callables_alone_are_refused(name):
    with pytest.raises(ft.MisuseError, match="nothing would be checked"):
        CHECKS[name]({"activation": jax.nn.relu})


@pytest.mark.parametrize("function", [ft.replicate, ft.unreplicate])
def test_replicate_needs_live_arrays(function):
    with pytest.raises(TypeError, match="is not an array"):
        function([jax.nn.relu])
    gone = jnp.ones(2)
    gone.delete()
    with pytest.raises(RuntimeError, match=r"tree\['w'\], f32\[2\], was deleted"):
        function({"w": gone})


def test_a_deleted_array_is_not_said_to_be_misplaced(failure):
    gone = jax.device_put(np.ones(2))
    gone.delete()
    text = failure(ft.assert_tree_is_on_host, [gone])
    assert "cannot be checked" in text
    assert "was deleted, perhaps by donation" in text


@pytest.mark.parametrize(
    ("aspect", "refusing"),
    [
        (Aspect.SHARDING, {"sharding", "partitioned", "replicas", "shards"}),
        (Aspect.VALUES, {"replicas", "shards"}),
        (Aspect.COPIES, {"replicas", "shards"}),
    ],
)
def test_what_a_fake_cannot_know_is_refused(mesh, put, monkeypatch, aspect, refusing):
    x = put(mesh, P("d"))
    explain = lambda *asked: (
        "use fake_x" if asked[0] is x and asked[1] is aspect else None
    )
    monkeypatch.setattr(unknowns, "_explainers", [explain])
    for name, check in CHECKS.items():
        if name in refusing:
            with pytest.raises(ft.MisuseError, match="use fake_x"):
                check({"x": x})
        else:
            check({"x": x})
