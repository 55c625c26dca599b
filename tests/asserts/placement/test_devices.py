import jax
import numpy as np
import pytest

import faketools as ft


def fails(text):
    return pytest.raises(AssertionError, match=text)


def test_available():
    with ft.fake_devices(4):
        ft.assert_devices_available(4, "CPU")
        ft.assert_devices_available(2, "cpu", not_less_than=True)
        with fails("expected 2 CPU devices, found 4"):
            ft.assert_devices_available(2, "cpu")
    with fails("at least 1 GPU"):
        ft.assert_gpu_available()
    with fails("not available"):
        ft.assert_tpu_available("tpu")
    with fails("devtype"):
        ft.assert_devices_available(0, "npu")


def test_places():
    with ft.fake_devices(4):
        devices = jax.devices()
        host, single = np.ones(4), jax.device_put(np.ones(4), devices[1])
        spread = jax.pmap(lambda x: x)(host)
        ft.assert_tree_is_on_host([host, single])
        ft.assert_tree_is_on_host(spread, allow_sharded_arrays=True)
        ft.assert_tree_is_on_device(single, platform="cpu")
        ft.assert_tree_is_on_device(single, device=devices[1])
        ft.assert_tree_is_sharded(spread, devices=devices)
        ft.assert_tree_is_sharded(jax.pmap(lambda x: x)(host[:1]), devices=devices[:1])
        with fails("2 of 2 leaves"):
            ft.assert_tree_is_on_host([spread, 1.0])
        with fails("allow_cpu_device"):
            ft.assert_tree_is_on_host(single, allow_cpu_device=False)
        with fails("3 of 3 leaves"):
            ft.assert_tree_is_on_device([host, single, spread], device=devices[0])
        with fails("expected one gpu or tpu"):
            ft.assert_tree_is_on_device(single)
        with fails("expected one cpu,gpu"):
            ft.assert_tree_is_on_device(single, platform="cpu,gpu")
        with fails("expected cpu:3, cpu:2"):
            ft.assert_tree_is_sharded(spread, devices=devices[::-1])
        with fails("not sharded"):
            ft.assert_tree_is_sharded(single, devices=devices[1:2])
        with fails("being traced"):
            jax.jit(ft.assert_tree_is_on_host)(host)


def test_restrict_backends():
    compiled = jax.jit(lambda x: x + 1)
    compiled(1)
    with ft.restrict_backends(forbidden="cpu"), ft.restrict_backends(allowed=["cpu"]):
        assert int(compiled(2)) == 3
        with pytest.raises(RuntimeError, match="compiling for cpu"):
            compiled(2.0)
    with ft.restrict_backends(forbidden=["gpu"]):
        assert compiled(2.0) == 3


@pytest.mark.parametrize(
    "bad", [{}, {"forbidden": "cpus"}, {"allowed": "cpu", "forbidden": ["CPU"]}]
)
def test_bad_restriction(bad):
    with pytest.raises(ValueError, match="restrict_b"), ft.restrict_backends(**bad):
        pass


def test_platforms_as_people_type_them():
    ft.assert_devices_available(0, "CUDA", "Cuda")
    ft.assert_devices_available(1, "CPU", "CPU", not_less_than=True)
    ft.assert_tree_is_on_device(jax.numpy.ones(1), platform=["TPU", "CPU"])
    with fails("expected one gpu"):
        ft.assert_tree_is_on_device(jax.numpy.ones(1), platform="cuda")
