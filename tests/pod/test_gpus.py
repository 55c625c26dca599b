import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import faketools as ft
from faketools._pod.compilers import cuda

pytestmark = pytest.mark.gpu
GIB = 2**30


@pytest.mark.parametrize(
    ("name", "devices", "hosts", "gib"),
    [
        ("a100-8", 8, 1, 79),
        ("a100-40gb-1", 1, 1, 39),
        ("h100-64", 64, 8, 79),
        ("h200-16", 16, 2, 141),
        ("b200-16", 16, 2, 178),
        ("b300-2", 2, 1, 268),
        ("gb200-72", 72, 18, 184),
        ("gb300-128", 128, 32, 277),
    ],
)
def test_gpus_have_their_kind_hosts_and_memory(name, devices, hosts, gib):
    with ft.fake_pod(name) as pod:
        assert jax.default_backend() == "gpu"
        assert jax.devices() == jax.devices("gpu") == jax.devices("cuda")
        assert name[:4].upper() in jax.devices()[0].device_kind
        assert (jax.device_count(), jax.process_count()) == (devices, hosts)
        assert jax.local_device_count() == devices // hosts
        assert round(pod.capacity_bytes / GIB) == gib
        assert jax.random.randint(jax.random.key(0), (), 3, 4) == 3


def test_a_file_can_describe_the_gpu(tmp_path):
    path = tmp_path / "gpu_target_config.pbtxt"
    path.write_text(cuda.gpu_description("NVIDIA RTX A6000"))
    with ft.fake_pod(f"{path}:2"):
        assert [d.device_kind for d in jax.devices()] == ["NVIDIA RTX A6000"] * 2
    path.write_text("gpu_device_info { nonsense")
    with pytest.raises(ValueError, match="cannot use"), ft.fake_pod(f"{path}:2"):
        pass


def test_a_sharded_step_is_compiled_reported_and_serialized():
    def step(w, x):
        jax.debug.print("step")
        return w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)

    def mesh():
        return jax.sharding.Mesh(
            jax.devices(), "data", (jax.sharding.AxisType.Explicit,)
        )

    with ft.fake_pod("h100-16") as pod, jax.set_mesh(mesh()):
        w = jnp.ones((128, 128))
        rows = jax.NamedSharding(w.sharding.mesh, jax.P("data"))
        x = jax.make_array_from_process_local_data(rows, np.ones((32, 128), "f"))
        new = jax.jit(step, donate_argnums=0)(w, x)
        assert w.is_deleted()
        with pytest.raises(ft.NoDataError):
            np.asarray(new)
        ft.assert_collectives(pod.programs[-1].compiled, all_reduce=1)
        assert serialize_executable.serialize(pod.programs[0].compiled)[0]
    assert "data: 64.0 KiB" in str(pod)


def test_memory_is_held_to_jaxs_share_of_the_gpu(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")
    with ft.fake_pod("h100-1") as pod:
        x = jnp.zeros((32 * 256, 1024, 1024))
        with pytest.raises(ft.PodMemoryError, match="(?s)needs 64.0 GiB.*FRACTION"):
            jnp.sin(x)
        monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
        jnp.sin(x)
    monkeypatch.undo()
    assert pod.peak_bytes == 64 * GIB < pod.capacity_bytes
