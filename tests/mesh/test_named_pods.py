"""`fake_mesh` with a pod's name: identity, start-up, branches and refusals."""

import gc
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import mesh_utils, multihost_utils
from jax.experimental.pallas import tpu as pltpu

import faketools as ft


def rows():
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), P("d"))


@pytest.mark.parametrize(
    ("name", "platform", "kind", "count", "gib"),
    [
        ("v4-16", "tpu", "TPU v4", 8, 32),
        ("V5E-256", "tpu", "TPU v5 lite", 256, 16),
        ("v5p-256", "tpu", "TPU v5", 128, 95),
        ("tpu7x-16", "tpu", "TPU7x", 16, 96),
        ("h100-16", "gpu", "NVIDIA H100 80GB HBM3", 16, None),
    ],
)
def test_all_that_a_program_can_ask_says_the_accelerator(
    name, platform, kind, count, gib
):
    with ft.fake_mesh(name):
        devices = jax.devices()
        assert jax.default_backend() == devices[0].client.platform == platform
        assert devices == jax.devices(platform) == jax.local_devices()
        assert [(d.id, d.platform, d.device_kind) for d in devices] == [
            (i, platform, kind) for i in range(count)
        ]
        assert (jax.process_count(), jax.process_index()) == (1, 0)
        ft.assert_devices_available(count, platform)
        for device in devices[0], devices[-1]:
            assert "pinned_host" in {m.kind for m in device.addressable_memories()}
            limit = device.memory_stats()["bytes_limit"] / 2**30
            assert limit == gib if gib else 59 < limit < 80
        for array in jnp.ones(count), jax.device_put(np.ones(count), rows()):
            assert (
                {d.platform for d in array.devices()}
                == {array.platform()}
                == {platform}
            )
        assert rows().mesh.abstract_mesh.abstract_device.device_kind == kind
        on_cpu = jax.device_put(np.ones(2), jax.devices("cpu")[0]) + 1
        assert (on_cpu.device.platform, on_cpu.tolist()) == ("cpu", [2, 2])
    assert jax.default_backend() == "cpu"


@pytest.mark.fake_mesh("v5p-256")
def test_a_tpu_has_coordinates_and_meshes_follow_the_links():
    assert {tuple(d.coords) for d in jax.devices()} == set(np.ndindex(4, 4, 8))
    assert repr(jax.devices()[5]) == (
        "TpuDevice(id=5, process_index=0, coords=(1,1,0), core_on_chip=0)"
    )
    info = pltpu.get_tpu_info()
    assert (info.generation, info.num_cores) == (5, 2)
    ft.assert_tpu_available()
    line = jax.make_mesh((16, 8), ("data", "model")).devices[0]
    assert [d.coords for d in line] == [[0, 0, z] for z in range(8)]
    with pytest.raises(NotImplementedError, match="Failed to find assignment"):
        jax.make_mesh((64, 2), ("data", "model"))


@pytest.mark.parametrize(
    ("name", "slices", "size"), [("v5e-16", 2, 16), ("h100-16", 1, 8)]
)
def test_slices(name, slices, size):
    with ft.fake_mesh(name, slices=slices):
        assert [d.slice_index for d in jax.devices()] == [0] * size + [1] * size
        hybrid = mesh_utils.create_hybrid_device_mesh((1, size), (2, 1))
        assert [{d.slice_index for d in row} for row in hybrid] == [{0}, {1}]
        with pytest.raises((ValueError, AssertionError)):
            jax.make_mesh((2 * size,), ("data",))


@pytest.mark.parametrize(
    ("n", "error", "message"),
    [
        ("v5p-100", ValueError, "fake_mesh: there is no v5p-100; the nearest"),
        ("tpu", ValueError, "no pod called 'tpu'"),
        (2.5, TypeError, "must be an integer"),
    ],
)
def test_bad_names(n, error, message):
    with pytest.raises(error, match=message):
        ft.fake_mesh(n)


@pytest.mark.parametrize("n", [4, "v5e-4", "h100-4"])
def test_start_up_waits_for_nobody(n, monkeypatch):
    initialize = jax.distributed.initialize  # As if imported before the fake.
    monkeypatch.setattr(socket, "socket", None)
    for arguments in (
        {},
        {"coordinator_address": "127.0.0.1:1", "num_processes": 4, "process_id": 0},
    ):
        with ft.fake_mesh(n):
            assert not jax.distributed.is_initialized()
            initialize(**arguments)
            assert jax.distributed.is_initialized()
            with pytest.raises(RuntimeError, match="only once"):
                initialize(**arguments)
            multihost_utils.sync_global_devices("start")
            assert multihost_utils.broadcast_one_to_all(np.int32(3)) == 3
            assert not multihost_utils.reached_preemption_sync_point(1)
        assert not jax.distributed.is_initialized()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Orbax uses old names.
@pytest.mark.fake_mesh("v5e-4")
def test_orbax_saves_and_restores(tmp_path):
    import orbax.checkpoint as ocp

    jax.distributed.initialize()
    state = {"w": jax.device_put(np.arange(8.0), rows())}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.StandardSave(state))
        manager.wait_until_finished()
        restored = manager.restore(1, args=ocp.args.StandardRestore(state))
    ft.assert_trees_all_equal(restored, state)
    assert restored["w"].sharding == rows()


def by_platform(x):
    return lax.platform_dependent(x, tpu=lambda x: x + 1, cuda=lambda x: x + 2, cpu=abs)


def test_each_platform_takes_its_own_branch():
    jitted = jax.jit(
        lambda x: lax.scan(lambda x, _: (by_platform(x), 0), x, length=1)[0]
    )
    for n, wanted in (4, 0), ("v5e-4", 1), ("h100-4", 2), (4, 0):
        with ft.fake_mesh(n):
            x = jax.device_put(np.zeros(4, "f"), rows())
            mapped = jax.shard_map(
                jitted, mesh=rows().mesh, in_specs=P("d"), out_specs=P("d")
            )
            results = jitted(x), jitted(np.zeros(4, "f")), mapped(x), by_platform(x)
            assert [each.tolist() for each in results] == [[wanted] * 4] * 4
            assert jitted(jax.device_put(0.0, jax.devices("cpu")[0])) == 0


@pytest.mark.fake_mesh("v5e-4")
def test_what_a_tpu_refuses_raises():
    with pytest.raises(NotImplementedError, match="'eig' not found for platform tpu"):
        jnp.linalg.eigvals(np.eye(3))
    uneven = lambda x: lax.psum(x, "i", axis_index_groups=[[0], [1, 2, 3]])
    with pytest.raises(ValueError, match="same size for TPU"):
        jax.pmap(uneven, "i")(np.ones(4))


@pytest.mark.parametrize("name", ["v5e-4", "h100-4"])
def test_what_an_accelerator_lowers_in_its_own_way_has_values(name, capsys):
    def step(x):
        jax.debug.print("sum {}", x.sum())
        negative = jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, "f"), x)
        return negative, jnp.linalg.eigvalsh(x), jax.random.uniform(jax.random.key(0))

    x = np.diag(np.arange(4, dtype="f"))
    wanted = jax.device_get(step(x))
    with ft.fake_mesh(name):
        for placed in x, jax.device_put(x, rows()):
            ft.assert_trees_all_close(jax.jit(step)(placed), wanted)
    jax.effects_barrier()
    assert capsys.readouterr().out == "sum 6.0\n" * 3


@pytest.mark.fake_mesh("v5e-4")
def test_a_tpus_options_and_its_tuple_of_many_arguments():
    options = {"xla_tpu_scoped_vmem_limit_kib": 65536}
    first = jax.jit(lambda xs: xs[0] + 1, compiler_options=options, keep_unused=True)
    assert first([np.float32(1)] * 2001) == 2


@pytest.mark.fake_mesh("v5e-4")
def test_memory_in_use_is_that_of_the_live_shards():
    def in_use():
        return np.array([d.memory_stats()["bytes_in_use"] for d in jax.devices()])

    gc.collect()
    before, value = in_use(), np.ones(64, np.float32)
    split = jax.device_put(value, rows())
    shared = jax.device_put(split, rows()), split.addressable_data(1)
    on_host = jax.device_put(value, rows().with_memory_kind("pinned_host"))
    alone = [jax.device_put(value, jax.devices()[i]) for i in (0, 2)]
    assert list(in_use() - before) == [320, 64, 320, 64]
    del split, shared, on_host
    alone[1].delete()
    assert list(in_use() - before) == [256, 0, 0, 0]
    with pytest.raises(KeyError, match="assert_max_memory"):
        jax.devices()[1].memory_stats()["peak_bytes_in_use"]


@pytest.mark.fake_mesh("h100-8")
def test_the_transfer_guard_sees_reads():
    split, alone = jax.device_put(np.arange(8.0), rows()), jnp.float32(2)
    on_cpu = jax.device_put(3.0, jax.devices("cpu")[0])
    with jax.transfer_guard_device_to_host("disallow"):
        for read in lambda: np.asarray(split), lambda: float(alone), split.sum().item:
            with pytest.raises(jax.errors.JaxRuntimeError, match="device-to-host"):
                read()
        assert jax.device_get((split, alone))[1] + float(on_cpu) == 5
        assert split.addressable_data(1).shape == (1,)


@pytest.mark.parametrize("platforms", [None, ["cpu", "tpu"]])
@pytest.mark.fake_mesh("v5e-4")
def test_an_exported_function_runs_unless_it_would_be_rounded(platforms):
    def called(function):
        x = np.full((2, 2), 1.001, np.float32)
        return jax.export.export(jax.jit(function), platforms=platforms)(x).call(x)

    branch = lambda x: lax.platform_dependent(x, tpu=jnp.negative, cpu=jnp.abs)
    assert called(branch)[0, 0] < 0
    with pytest.raises(NotImplementedError, match="highest"):
        called(lambda x: x @ x)
    with pytest.raises(NotImplementedError, match="highest"):
        called(lambda x: lax.conv(x[None, None], x[None, None], (1, 1), "SAME"))
    with jax.default_matmul_precision("highest"):
        assert float(called(lambda x: x @ x)[0, 0]) == pytest.approx(2 * 1.001**2)


@pytest.mark.fake_mesh("v5e-4")
def test_what_the_fake_cannot_run_still_lowers_for_the_accelerator():
    x = jnp.ones((2, 2))
    call = jax.jit(jax.export.export(jax.jit(lambda x: x @ x))(x).call)
    ft.assert_lowers_for(call, x, platforms="tpu")
    with pytest.raises(NotImplementedError, match="highest"):
        call(x)


@pytest.mark.parametrize(("dtype", "result"), [("int4", "i"), ("float4_e2m1fn", "f")])
@pytest.mark.fake_mesh("tpu7x-8")
def test_a_product_of_four_bit_numbers(dtype, result):
    x = np.full((8, 8), -3).astype(getattr(jnp, dtype))
    wide = {"preferred_element_type": np.dtype(result)}
    square = jax.jit(lambda x: lax.dot(x, x, **wide))
    assert (np.asarray(square(x)) == 72).all()
    assert (np.asarray(square(jax.device_put(x, rows()))) == 72).all()
    image = x[None, None]
    assert lax.conv(image, image, (1, 1), "VALID", **wide).item() == 576


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.fake_mesh("v5e-4")
def test_what_a_step_has_offloaded_can_be_fetched_back(count):
    mesh = jax.sharding.Mesh(jax.devices()[:count], "d")
    on_device = jax.NamedSharding(mesh, jax.P("d"))
    on_host = on_device.with_memory_kind("pinned_host")
    step = jax.jit(lambda x: jax.device_put(x + 1, on_host), out_shardings=on_host)
    offloaded = step(jax.device_put(np.arange(4.0), on_device))
    for target in on_device, on_host:
        moved = jax.device_put(offloaded, target, may_alias=False)
        assert (moved.sharding, moved.tolist()) == (target, [1, 2, 3, 4])
