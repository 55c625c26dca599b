import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import run_code

import faketools


def test_arrays_cross_in_both_directions():
    before = jnp.arange(4.0)
    with faketools.fake_devices(4):
        inside = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(before)
        assert inside.devices() == set(jax.devices())
        plain = before + 1
        assert plain.devices() == {jax.devices()[0]}
    assert (inside + before).tolist() == [6, 7, 8, 9]
    assert (plain * before).tolist() == [0, 2, 6, 12]


def test_nothing_is_compiled_again_afterwards():
    f, x = jax.jit(lambda x: x * 3), jnp.ones(2)
    f(x)
    with faketools.fake_devices(2):
        f(x)
    with faketools.assert_max_compiles(0):
        assert f(x).devices() == {jax.devices()[0]}
        with faketools.fake_devices(2):
            f(x)


@pytest.mark.parametrize("fake", [faketools.fake_pmap, faketools.lockstep])
def test_replicated_state_runs_under_a_fake_pmap(fake):
    step = jax.pmap(lambda s: jax.lax.psum(s, "i"), "i", donate_argnums=0)
    with faketools.fake_devices(4), fake():
        mesh = jax.sharding.Mesh(jax.local_devices(), "d")
        state = jax.device_put(
            np.ones(jax.local_device_count()), jax.NamedSharding(mesh, jax.P("d"))
        )
        kept = state + 0
        assert (step(step(state)) - kept).tolist() == [15] * 4
        assert state.is_deleted()
        with pytest.raises(ValueError, match=r"args\[0\] is committed"):
            step(jax.device_put(np.ones(4), jax.NamedSharding(mesh, jax.P())))


@pytest.mark.parametrize(
    "function", [faketools.fake_devices, faketools.set_n_cpu_devices]
)
@pytest.mark.parametrize(
    ("n", "error"),
    [(0, ValueError), (2049, ValueError), (2.0, TypeError), (True, TypeError)],
)
def test_bad_counts(function, n, error):
    with pytest.raises(error, match="n must be"):
        function(n)
    assert jax.device_count() == 1


@pytest.mark.skipif(jax.__version_info__ < (0, 10, 2), reason="Needs fake_mesh.")
@pytest.mark.parametrize("size", [4, "v5e-4"])
def test_a_mesh_stays_whatever_count_the_program_asks_for(size):
    with faketools.fake_mesh(size):
        devices = jax.devices()
        faketools.set_n_cpu_devices(2)
        jax.config.update("jax_num_cpu_devices", 2)
        assert jax.devices() == devices
    assert jax.device_count() == 1


def test_a_program_may_ask_jax_for_devices_under_the_fake():
    before = jax.config.jax_num_cpu_devices
    with faketools.fake_devices(4):
        for count in 4, 2:
            jax.config.update("jax_num_cpu_devices", count)
            assert (jax.config.jax_num_cpu_devices, jax.device_count()) == (count, 4)
    assert (jax.config.jax_num_cpu_devices, jax.device_count()) == (before, 1)


@pytest.mark.slow
def test_repeated_use_leaks_no_threads():
    run_code("""
        import os, jax, faketools
        threads = []
        for _ in range(3):
            for n in range(1, 19):  # More counts than there are kept clients.
                with faketools.fake_devices(n):
                    jax.jit(abs)(-n)
                threads.append(len(os.listdir("/proc/self/task")))
        assert max(threads[36:]) < 1.5 * max(threads[:18]), threads
    """)


def test_set_n_cpu_devices_early_late_and_from_the_flag():
    code = """
        import sys, faketools, jax
        from absl import flags
        from jax._src.xla_bridge import backends_are_initialized
        flags.FLAGS(sys.argv)
        fakes = faketools.fake_devices(2), faketools.fake_pmap(), faketools.lockstep()
        with fakes[0], fakes[1], fakes[2]:
            assert jax.device_count() == 2
        faketools.set_n_cpu_devices()
        assert not backends_are_initialized()
        assert jax.device_count() == 3
        faketools.set_n_cpu_devices(5)
        jax.config.parse_flags_with_absl()
        assert jax.pmap(abs)(jax.numpy.ones(5)).devices() == set(jax.devices())
        with faketools.fake_devices(2):
            faketools.set_n_cpu_devices(3)
            assert jax.device_count() == 3
        assert jax.device_count() == 3
    """
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=7"}
    run_code(code, "--faketools_n_cpu_devices=3", env=env)
