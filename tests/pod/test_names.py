import math

import jax
import pytest

import faketools as ft
from faketools._hardware import names


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("v4-2", (1, 1, 1)),
        ("v4-64", (2, 4, 4)),
        ("v5p-256", (4, 4, 8)),
        ("v5p-384", (4, 4, 12)),
        ("v5p-1024", (8, 8, 8)),
        ("v5p-12288", (16, 16, 24)),
        ("v5p:8x4x4", (8, 4, 4)),
        ("v5litepod-128", (8, 16)),
        ("V6E-8", (2, 4)),
        ("tpu7x-18432", (16, 24, 24)),
    ],
)
def test_a_name_gives_its_topology(name, shape):
    assert names.parse("fake_pod", name).shape == shape


@pytest.mark.parametrize(
    ("name", "slices", "per_host"),
    [
        ("h100-4", 1, 4),
        ("b300-24", 3, 8),
        ("gb200-2", 1, 2),
        ("gb200-68", 1, 4),
        ("GB300-144", 2, 4),
        ("gb200-256", 4, 4),
        ("gb200-576", 8, 4),
    ],
)
def test_an_nvlink_domain_is_a_slice(name, slices, per_host):
    hardware = names.parse("fake_pod", name)
    assert (hardware.slices, hardware.per_host) == (slices, per_host)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("v5p-100", {}, ValueError, "nearest are v5p-64 and v5p-128. .* cores"),
        ("v5e-512", {}, ValueError, "nearest is v5e-256"),
        ("v6e-0", {}, ValueError, "nearest is v6e-1"),
        ("h100-12", {}, ValueError, "nearest are h100-8 and h100-16"),
        ("gb200-80", {}, ValueError, "nearest are gb200-72 and gb200-128"),
        ("v5p:4x4x5", {}, ValueError, "nearest are v5p:4x4x4"),
        ("v5e:4x4x4", {}, ValueError, "nearest are v5e:8x8"),
        ("v9-8", {}, ValueError, "no pod called 'v9-8'.* v5e, v5p"),
        ("", {}, ValueError, "no pod called"),
        (8, {}, TypeError, "name must be text"),
        (f"{__file__}x:8", {}, FileNotFoundError, "no file .*pyx. Give the file"),
        (f"{math.__name__}:8", {}, ValueError, "no pod called"),
        ("v5e-8", {"slices": 0}, ValueError, "slices must be from 1"),
        ("v5p-8192", {"slices": 17}, ValueError, "more than the 65536"),
        ("h100-8", {"slices": 2}, ValueError, "slices is for TPUs"),
        ("v5e-8", {"read_as": "0"}, TypeError, "read_as must be a number"),
    ],
)
def test_bad_arguments_are_refused_at_once(name, options, error, message):
    with pytest.raises(error, match=message):
        ft.fake_pod(name, **options)


def test_a_file_must_describe_a_gpu(tmp_path):
    (tmp_path / "notes.txt").write_text("H100")
    with pytest.raises(ValueError, match="does not describe a GPU"):
        ft.fake_pod(f"{tmp_path}/notes.txt:8")


@pytest.mark.parametrize("compiler", ["cpu", pytest.param(None, marks=pytest.mark.tpu)])
@pytest.mark.parametrize(
    ("name", "kind", "devices", "hosts", "gib"),
    [
        ("v4-64", "TPU v4", 32, 8, 31),
        ("v5e-1", "TPU v5 lite", 1, 1, 16),
        ("v5e-256", "TPU v5 lite", 256, 64, 16),
        ("v5p-2", "TPU v5", 1, 1, 96),
        ("v5p-256", "TPU v5", 128, 32, 96),
        ("v5p:4x4x8", "TPU v5", 128, 32, 96),
        ("v6e-8", "TPU v6 lite", 8, 1, 31),
        ("tpu7x-128", "TPU7x", 128, 16, 95),
    ],
)
def test_tpus_have_their_kind_hosts_and_memory(
    name, kind, devices, hosts, gib, compiler
):
    with ft.fake_pod(name, compiler=compiler) as pod:
        assert jax.default_backend() == "tpu"
        assert jax.devices() == jax.devices("tpu")
        assert {device.device_kind for device in jax.devices()} == {kind}
        assert (jax.device_count(), jax.process_count()) == (devices, hosts)
        assert jax.process_index() == 0
        assert jax.local_device_count() == len(jax.local_devices()) == devices // hosts
        assert pod.capacity_bytes / 2**30 == pytest.approx(gib, abs=1.5)
        mesh = jax.make_mesh((devices,), ("x",))
        x = jax.device_put(jax.numpy.ones(devices), jax.NamedSharding(mesh, jax.P("x")))
        assert x.sum().sharding.num_devices == devices
