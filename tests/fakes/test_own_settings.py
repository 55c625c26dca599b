"""A fake holds whatever the program under test sets, and leaves nothing behind."""

import contextlib
import signal
import sys

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from support import run_code

import faketools
from faketools._util.lifecycle import running_fakes


@pytest.mark.parametrize("by_name", [True, False])
def test_a_default_device_does_not_keep_an_old_trace(by_name):
    share = jax.jit(lambda total: total / jax.device_count())
    with jax.default_device("cpu" if by_name else jax.devices()[0]):
        for n in 2, 8:
            with faketools.fake_devices(n):
                assert share(8.0) == 8 / n
                assert jax.numpy.ones(3).device == jax.devices()[0]
        assert share(8.0) == 8


def test_clear_backends_keeps_the_devices():
    run_code("""
        import faketools, jax, jax.extend
        with faketools.fake_devices(8):
            jax.extend.backend.clear_backends()
            assert jax.pmap(abs)(jax.numpy.ones(8)).sharding.num_devices == 8
        assert jax.device_count() == 1
    """)


def test_jit_stays_off():
    with faketools.fake_jit():
        jax.config.update("jax_disable_jit", False)
        assert jax.jit(float)(2) == 2
    assert not jax.config.jax_disable_jit


@pytest.mark.parametrize("reset", [False, True])
def test_the_programs_own_cache_is_left_alone(tmp_path, reset):
    step = jax.jit(lambda x: x * 3 + 1)
    with faketools.fake_compilation_cache() as cache:
        compilation_cache.set_cache_dir(str(tmp_path))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 100)
        if reset:
            compilation_cache.reset_cache()
        assert jax.config.jax_compilation_cache_dir == str(tmp_path)
        step(1.0)
        cache.restart()
        step(1.0)
    assert (cache.misses, cache.hits) == (1, 1)
    assert jax.config.jax_compilation_cache_dir is None
    assert not any(tmp_path.iterdir())


def is_anything_faked():
    try:
        jax.pmap(lambda x: x)(np.zeros(3))
    except ValueError:
        return jax.config.jax_disable_jit
    return True


@pytest.mark.parametrize("name", ["fake_pmap", "lockstep"])
def test_ctrl_c_at_any_moment_of_entering_or_leaving(name):
    fake = getattr(faketools, name)()

    def run(interrupt_at):
        steps = 0

        def count(*_):
            nonlocal steps
            steps += 1
            if steps == interrupt_at:
                signal.raise_signal(signal.SIGINT)

        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(count)
                with fake:
                    pass
            finally:
                sys.setprofile(None)
            assert not 0 < interrupt_at < steps - 1, "The interrupt was lost."
        return steps

    run(0)
    total = run(0)
    for moment in {*range(1, total, total // 60), *range(total - 30, total)}:
        run(moment)
        # Just before `__exit__` starts, it can only stay on, and must then be listed.
        assert is_anything_faked() == bool(running_fakes()), moment
        fake.stop()
    assert not is_anything_faked()
