"""Start-up code, memory kinds and libraries meet the rules of a real cluster."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import mesh_utils, multihost_utils
from jax.experimental.multihost_utils import assert_equal, broadcast_one_to_all

import faketools as ft
from faketools._hardware import partitioner

MIB = 2**20


def rows(*spec):
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), P(*spec))


def in_use():
    return jax.local_devices()[-1].memory_stats()["bytes_in_use"]


def test_each_nvlink_domain_is_a_slice(gpus):
    with gpus("h100-16"):
        assert [device.slice_index for device in jax.devices()] == [0] * 8 + [1] * 8
        assert mesh_utils.create_hybrid_device_mesh((1, 8), (2, 1)).shape == (2, 8)
        with pytest.raises(ValueError, match="slice"):
            jax.make_mesh((16,), ("d",))
    with gpus("gb200-72"):
        assert jax.make_mesh((72,), ("d",)).size == 72
        assert jnp.ones(72, device=rows("d")).sum().sharding.num_devices == 72


def test_start_up_comes_once_and_first(pod_of):
    with pod_of(16):
        assert not jax.distributed.is_initialized()
        jax.distributed.initialize()
        assert jax.distributed.is_initialized()
        with pytest.raises(RuntimeError, match="once"):
            jax.distributed.initialize()
        multihost_utils.sync_global_devices("start")
        jax.distributed.shutdown()
        assert not jax.distributed.is_initialized()
    with pod_of(16):
        jax.device_count()
        with pytest.raises(RuntimeError, match="must be called before"):
            jax.distributed.initialize()


def test_the_memory_of_another_host_cannot_be_read(pod):
    x = jnp.ones((16, MIB), device=rows("d"))
    assert in_use() >= 4 * MIB
    assert [each is x for each in jax.live_arrays()] == [True]
    with pytest.raises(jax.errors.JaxRuntimeError, match="local_devices"):
        jax.devices()[-1].memory_stats()


def test_an_array_moves_to_the_devices_of_other_hosts(pod):
    halves = np.reshape(jax.devices(), (2, 8))
    here, there = (jax.NamedSharding(jax.sharding.Mesh(x, "d"), P("d")) for x in halves)
    assert jax.device_put(jax.device_put(np.ones(8), here), there).sharding == there


def test_a_broadcast_has_the_types_of_devices_under_any_name(pod):
    found = broadcast_one_to_all({"ids": np.arange(2**20), "rate": 0.5, "go": True})
    assert jax.tree.map(lambda x: x.dtype, found) == {
        "ids": np.int32,
        "rate": np.float32,
        "go": bool,
    }
    assert (found["ids"][-1], found["rate"]) == (2**20 - 1, 0.5)
    assert_equal(found)
    with pytest.raises(TypeError):
        broadcast_one_to_all("run name")
    with pytest.raises(ft.NoDataError, match="is_source"):
        broadcast_one_to_all(1, is_source=False)


def test_on_one_host_a_broadcast_changes_nothing(pod_of):
    code = broadcast_one_to_all.__code__
    with pod_of(4):
        assert broadcast_one_to_all("run name") == "run name"
    assert broadcast_one_to_all.__code__ is code


def test_as_on_accelerators_a_lowering_has_no_cost_analysis(gpus):
    with gpus("h100-8"):
        lowered = jax.jit(jnp.sin).lower(jnp.ones(8, device=rows("d")))
        assert lowered.cost_analysis() is None


def test_arrays_in_pinned_host_memory_take_none_of_a_devices(pod):
    host = rows("d").with_memory_kind("pinned_host")
    x = jnp.ones((16 * 256, 1024), device=rows("d"))
    parked = jax.device_put(x, host), jax.jit(jnp.sin, out_shardings=host)(x)
    assert {each.sharding for each in parked} == {host}
    assert in_use() == MIB
    back = jax.jit(lambda x: jax.device_put(x, rows("d")) + 1)(parked[0])
    assert (back.sharding.memory_kind, in_use()) == ("device", 2 * MIB)


@pytest.mark.parametrize("is_sharded", [True, False])
def test_cudnn_attention_is_one_operation_without_scores(gpus, is_sharded):
    def loss(q):
        out = jax.nn.dot_product_attention(q, q, q, implementation="cudnn")
        return out.astype("f").sum()

    with gpus("h100-8") as pod:
        where = rows("d") if is_sharded else None
        q = jnp.ones((8 if is_sharded else 1, 8192, 8, 64), jnp.bfloat16, device=where)
        assert jax.jit(jax.grad(loss))(q).sharding.is_equivalent_to(q.sharding, 4)
        ft.assert_collectives(pod.programs[-1].compiled)
    # One operand takes 8 MiB, and the scores would take 1 GiB.
    assert 32 * MIB <= pod.peak_bytes < 200 * MIB
    assert "cuDNN's attention is estimated" in str(pod)


@pytest.mark.parametrize("order", [iter, reversed])
def test_what_has_no_effect_says_so(order):
    fakes = [ft.fake_pod("v5e-4", compiler="cpu"), ft.fake_precision("tpu")]
    with contextlib.ExitStack() as stack, jax.debug_nans(True):
        pod = {fake: stack.enter_context(fake) for fake in order(fakes)}[fakes[0]]
        with pytest.warns(UserWarning, match="fake_precision has no effect"):
            jnp.ones(3)
    assert "jax_debug_nans has no effect" in str(pod)


@pytest.mark.parametrize("order", [iter, reversed])
def test_a_fake_mesh_and_a_dry_run_leave_each_other_alone(order):
    def total():
        return jax.jit(jnp.sum)(jnp.ones((4, MIB), device=rows("d")))

    fakes = [ft.fake_pod("v5e-4", compiler="cpu"), ft.fake_mesh("v5e-4")]
    outer, inner = order(fakes)
    with outer, inner:
        assert ("no data" in repr(total())) == (inner is fakes[0])


def test_a_pod_beyond_the_cpus_compiler_is_refused_at_the_start():
    fake = ft.fake_pod("h100-4096", compiler="cpu")
    if partitioner.needs_devices():
        with pytest.raises(ft.UnsupportedJaxError, match="at most 2048"):
            fake.start()
        return
    with fake:
        assert int(jnp.ones(4096, device=rows("d")).sum()) == 4096
