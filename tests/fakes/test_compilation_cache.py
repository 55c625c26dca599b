import threading

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from support import run_code

import faketools
from faketools import fake_compilation_cache

X = np.arange(8.0, dtype=np.float32)


def affine(x):
    return 2 * x + 1


step = jax.jit(affine)


@pytest.mark.parametrize(("share", "counts"), [(False, (2, 0)), (True, (1, 1))])
def test_another_device_hits_only_with_sharing(devices, share, counts):
    with fake_compilation_cache(share_across_devices=share) as cache:
        for device in devices[0], devices[3]:
            result = jax.jit(affine)(jax.device_put(X, device))
            assert result.devices() == {device}
            np.testing.assert_array_equal(result, 2 * X + 1)
    assert (cache.misses, cache.hits) == counts


def test_collectives_are_shared_between_meshes(devices):
    def ranked(v):
        return v + jax.lax.psum(v.sum(), "i") + 100 * jax.lax.axis_index("i")

    with fake_compilation_cache(share_across_devices=True) as cache:
        for some in devices[:4], devices[4:], devices[3::-1]:
            mesh = Mesh(np.array(some), "i")
            f = jax.shard_map(ranked, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
            result = jax.jit(f)(jax.device_put(X, NamedSharding(mesh, P("i"))))
            assert result.tolist() == [28, 29, 130, 131, 232, 233, 334, 335]
            assert [shard.device for shard in result.addressable_shards] == some
    assert (cache.misses, cache.hits) == (1, 2)


def test_a_second_start_compiles_nothing():
    step(X)  # What was compiled before does not count.
    with fake_compilation_cache() as cache:
        step(X), step(X)
        assert (cache.misses, cache.hits) == (1, 0)
        assert [path.name[:11] for path in cache.path.iterdir()] == ["jit_affine-"]
        for restarts in 1, 2:
            cache.restart()
            np.testing.assert_array_equal(step(X), 2 * X + 1)
            assert (cache.misses, cache.hits) == (1, restarts)
    assert isinstance(cache, faketools.CompilationCache)
    assert repr(cache) == "CompilationCache(hits=2, misses=1, missed=('jit_affine',))"
    assert not cache.path.exists()
    with pytest.raises(RuntimeError, match="inside the `with` block"):
        cache.restart()


def test_a_constant_that_changes_between_starts_misses():
    started = iter([1.0, 2.0])

    @jax.jit
    def stamped(x):
        return x + next(started)

    with fake_compilation_cache() as cache:
        stamped(X)
        cache.restart()
        stamped(X)
    assert cache.missed == ("jit_stamped", "jit_stamped")


def test_every_lookup_counts_even_if_jax_cannot_store_the_program():
    f = jax.jit(lambda x: jax.pure_callback(np.negative, x, x))
    with fake_compilation_cache() as cache:
        f(X)
        cache.restart()
        np.testing.assert_array_equal(f(X), -X)
    assert cache.misses >= 1
    assert cache.misses + cache.hits == 2


def test_compiled_functions_and_settings_outlive_the_fake():
    traces = []
    f = jax.jit(lambda x: traces.append(1) or x + 1)
    before, settings = f.lower(X).compile(), dict(jax.config.values)
    with pytest.raises(KeyError), fake_compilation_cache(True) as cache:
        f(X)
        cache.restart()
        f(X)
        raise KeyError
    assert f.lower(X).compile().runtime_executable() is before.runtime_executable()
    assert len(traces) == 3
    assert jax.config.values == settings


def test_the_users_own_cache_is_untouched(tmp_path):
    code = """
        import os, sys, faketools, jax, numpy as np
        folder = sys.argv[1]
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        def own(x): return x + 1
        def inner(x): return x + 2
        def later(x): return x + 3
        jax.jit(own)(1.0)
        with faketools.fake_compilation_cache() as cache:
            jax.jit(own)(1.0), jax.jit(inner)(1.0)
        jax.jit(later)(1.0)
        print(cache.misses, cache.hits)
    """
    assert run_code(code, tmp_path).stdout == "2 0\n"
    stored = sorted(path.name.split("-")[0] for path in tmp_path.iterdir())
    assert stored == ["jit_later", "jit_own"]


def test_it_works_where_the_cache_is_turned_off():
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        with fake_compilation_cache() as cache:
            step(X)
        assert not jax.config.jax_enable_compilation_cache
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert cache.misses == 1


def test_each_use_and_each_nested_use_starts_empty():
    fake = fake_compilation_cache()
    with fake as outer:
        step(X)
        with fake as inner:
            step(X)
        outer.restart()
        step(X)
    assert (outer.misses, outer.hits, inner.misses, inner.hits) == (1, 1, 1, 0)


def test_overlapping_uses_restore_everything():
    settings = dict(jax.config.values)
    first, second = fake_compilation_cache(), fake_compilation_cache()
    first.start()
    cache = second.start()
    first.stop()
    thread = threading.Thread(target=step, args=(X,))
    thread.start()
    thread.join()
    second.stop()
    assert cache.misses == 1
    assert jax.config.values == settings


def test_a_decorator_without_parentheses_is_refused():
    with pytest.raises(TypeError, match="needs parentheses"):
        fake_compilation_cache(affine)
