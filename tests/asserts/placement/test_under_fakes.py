"""The placement assertions on thousands of stand-in devices, and on a pod."""

import jax
import numpy as np
import pytest
from jax import P, lax

import faketools as ft


def test_4096_devices(axis_type, put, failure):
    with ft.fake_mesh(4096):
        mesh = jax.make_mesh((512, 8), ("d", "m"), (axis_type,) * 2)
        rows = np.arange(1024, dtype="f").reshape(512, 2)
        x = jax.jit(lambda x: x * 2)(put(mesh, P("d"), rows))
        ft.assert_tree_sharding(x, P("d"))
        ft.assert_tree_is_sharded(x, devices=mesh.devices)
        ft.assert_tree_is_partitioned(x, axes="d")
        ft.assert_replicas_equal(x)
        ft.assert_shards_differ(x, "d")
        assert "8 copies" in failure(ft.assert_tree_is_partitioned, x, axes="m")
        assert "is whole on axis 'm'" in failure(ft.assert_shards_differ, x, "m")
        assert "only one host" in failure(ft.assert_hosts_agree, x)
        rows[300] = rows[7]
        text = failure(ft.assert_shards_differ, put(mesh, P("d"), rows), "d")
        assert "shards 7, 300 are equal" in text
        state = ft.replicate({"w": rows[0], "key": jax.random.key(0)})
        ft.assert_replicas_equal(state, axis=0)
        np.testing.assert_array_equal(ft.unreplicate(state)["w"], rows[0])


def test_copies_that_differ_on_stand_ins(put, failure):
    with ft.fake_mesh(8):
        mesh = jax.make_mesh((4, 2), ("d", "m"))
        specs = {"in_specs": P(), "out_specs": P(), "check_vma": False}
        drift = jax.shard_map(lambda x: x + lax.axis_index("d"), mesh=mesh, **specs)
        x = jax.jit(drift)(put(mesh, P()))
        ft.assert_shards_differ(x, "d")
        assert "shards 0, 1 are equal" in failure(ft.assert_shards_differ, x, "m")
        assert "differ between devices" in failure(ft.assert_replicas_equal, x)
        keys = jax.random.split(jax.random.key(0), 4)
        ft.assert_shards_differ(put(mesh, P("d"), keys), "d")


def test_on_a_pod(put, failure):
    with ft.fake_pod("v5e-16", compiler="cpu"):
        mesh = jax.make_mesh((4, 4), ("d", "m"))
        x = put(mesh, P("d"))
        ft.assert_tree_sharding(x, P("d"))
        ft.assert_tree_is_partitioned(x, axes="d")
        ft.assert_tree_is_sharded(x, devices=mesh.devices)
        assert "4 copies" in failure(ft.assert_tree_is_partitioned, x, axes="m")
        for check, args in [
            (ft.assert_replicas_equal, [x]),
            (ft.assert_shards_differ, [x, "d"]),
            (ft.assert_shards_differ, [x, 0]),
            (ft.assert_hosts_agree, [x]),
            (ft.assert_hosts_agree, [{"rate": 0.1}]),
        ]:
            with pytest.raises(ft.MisuseError, match="fake_pod"):
                check(*args)
        state = ft.replicate({"w": np.ones(2, "f")})
        assert ft.unreplicate(state)["w"].shape == (2,)
        assert ft.replicate(ft.unreplicate(state), 3)["w"].shape == (3, 2)
        assert ft.replicate(ft.unreplicate(state))["w"].sharding == state["w"].sharding
        summed = lambda mesh: put(mesh, P("d")).sum()
        ft.assert_mesh_invariant(summed, [{"d": 4}])
        text = failure(
            ft.assert_mesh_invariant, lambda m: summed(m) * m.size, [{"d": 4}]
        )
        assert "Axis 'd' alone" in text
