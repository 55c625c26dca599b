import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

import faketools
from faketools import assert_executable_portable
from faketools._jax.compiled import executables

X = np.arange(48.0, dtype=np.float32).reshape(8, 6)
double = jax.jit(lambda x: {"y": x * 2})


def split(devices):
    return jax.device_put(X, NamedSharding(Mesh(np.array(devices), "i"), P("i")))


@pytest.fixture
def targets(monkeypatch):
    """Records where executables are reloaded."""
    seen, real = [], executables.reloaded

    def reloaded(compiled, devices):
        seen.append([device.id for device in devices])
        return real(compiled, devices)

    monkeypatch.setattr(executables, "reloaded", reloaded)
    return seen


def test_default_devices_all_change(devices, targets):
    assert_executable_portable(double, X)
    assert_executable_portable(double, split(devices[:4]))
    assert_executable_portable(double, split(devices))
    with faketools.fake_devices(5):
        assert_executable_portable(double, split(jax.devices()[:4]))
    assert targets == [[1], [4, 5, 6, 7], [1, 2, 3, 4, 5, 6, 7, 0], [1, 2, 3, 4]]


def test_collectives_on_chosen_devices_under_a_mesh(devices, targets):
    @jax.shard_map(in_specs=P("i"), out_specs=P("i"))
    def f(v):
        return lax.psum(v, "i") + lax.axis_index("i")

    x = split(devices[:4])
    with jax.set_mesh(x.sharding.mesh):
        assert_executable_portable(f, x, devices=devices[3::-1])
    assert targets == [[3, 2, 1, 0]]


def test_a_program_that_has_run_is_compiled_anew(devices):
    ordered = jax.jit(jnp.sort)  # XLA cannot serialize a sort after its first call.
    ordered(X)
    for _ in range(2):
        assert_executable_portable(ordered, X)


def test_a_sharding_that_only_the_compiler_can_name(devices):
    sharding = split(devices[:4]).sharding
    f = jax.jit(lambda x: lax.with_sharding_constraint(x, sharding))
    compiled = f.lower(X).compile()
    assert not isinstance(compiled.input_shardings[0][0], NamedSharding)
    assert_executable_portable(compiled, X)


def test_copies_that_differ_are_compared_device_by_device(devices, monkeypatch):
    x = split(devices[:4])
    drifting = jax.shard_map(
        lambda v: v,
        mesh=x.sharding.mesh,
        out_specs=P(),
        in_specs=P("i"),
        check_vma=False,
    )
    assert_executable_portable(drifting, x)

    other = jax.jit(lambda v: drifting(v.at[-1].set(0))).lower(x).compile()
    real = executables.reloaded
    monkeypatch.setattr(executables, "reloaded", lambda _, new: real(other, new))
    with pytest.raises(AssertionError, match="differ after a move"):
        assert_executable_portable(drifting, x)


def test_pmap(devices):
    assert_executable_portable(jax.pmap(lambda x: lax.psum(x, "i"), "i"), X[:4])


def test_static_donated_unused_and_key_arguments_are_left_intact(devices):
    @functools.partial(
        jax.jit, static_argnums=1, static_argnames="mode", donate_argnums=(0, 2, 3)
    )
    def step(x, n, key, unused, scale, mode):
        return x * n * scale * len(mode) * jnp.nan, jax.random.fold_in(key, 1)

    x, key, unused = jnp.asarray(X), jax.random.key(0), jnp.asarray(X)
    bound = functools.partial(step, scale=2.0, mode="train")
    assert_executable_portable(bound, x, 3, key, unused)
    assert not any(each.is_deleted() for each in (x, key, unused))
    np.testing.assert_array_equal(x, X)


def test_layouts(devices):
    x = jax.device_put(X, Format(Layout((1, 0)), jax.device_put(X).sharding))
    step = jax.jit(lambda x: x + 1, donate_argnums=0, out_shardings=x.format)
    assert_executable_portable(step, x)
    assert_executable_portable(step.lower(x).compile(), x)
    np.testing.assert_array_equal(x, X)


def test_under_other_fakes(devices):
    with faketools.fake_jit():
        assert_executable_portable(double, X)
    with faketools.fake_compilation_cache() as cache:
        double(X)
        cache.restart()
        double(X)
        assert_executable_portable(double, X)
    assert (cache.misses, cache.hits) == (1, 1)


def test_a_host_callback_fails(devices):
    def on_host(x):
        return jax.pure_callback(np.sin, x, x)

    with pytest.raises(AssertionError, match=r"on_host\) has a host call") as caught:
        assert_executable_portable(on_host, X)
    assert type(caught.value) is AssertionError


def reload_as(monkeypatch, substitute):
    """A real reload is right, so a failure needs one that is not."""
    real = executables.reloaded
    monkeypatch.setattr(executables, "reloaded", lambda *a: substitute(real, *a))


def test_other_values_fail(devices, monkeypatch):
    wrong = jax.jit(lambda x: {"y": (x * 2).at[1, 2].add(1)}).lower(X).compile()
    reload_as(monkeypatch, lambda real, _, new: real(wrong, new))
    with pytest.raises(AssertionError) as caught:
        assert_executable_portable(double, X, custom_message="Note.")
    assert str(caught.value) == (
        "assert_executable_portable: 1 of 1 leaves differ after a move from cpu:0 to "
        "cpu:1 (reloaded vs original)\n"
        "  ['y']  f32[8,6]  1 of 48 elements, worst at [1, 2]: 17.0 vs 16.0\n"
        "Note."
    )


def test_another_order_of_devices_fails(devices, monkeypatch):
    reload_as(monkeypatch, lambda real, compiled, new: real(compiled, new[::-1]))
    with pytest.raises(AssertionError, match="of cpu:3, cpu:2, expected .*2, cpu:3"):
        assert_executable_portable(double, split(devices[:2]))


def test_another_layout_fails(devices, monkeypatch):
    turned = Format(Layout((1, 0)), jax.device_put(X).sharding)
    wrong = jax.jit(double, out_shardings=turned).lower(X).compile()
    reload_as(monkeypatch, lambda real, _, new: real(wrong, new))
    with pytest.raises(AssertionError, match=r"Layout\(\(1, 0\)\) vs Layout\(\(0, 1"):
        assert_executable_portable(double, X)


def test_one_device_cannot_show_anything():
    with pytest.raises(ValueError, match="already on cpu:0.*fake_devices"):
        assert_executable_portable(double, X)


def test_calls_that_cannot_check_are_refused(devices):
    deleted = jnp.asarray(X)
    deleted.delete()
    compiled = double.lower(X).compile()
    for args, options, message in [
        ((double, X), {"devices": devices[:1]}, "already on cpu:0"),
        ((double, X), {"devices": devices[1:3]}, "compiled for 1 device"),
        ((double, X), {"devices": [1]}, "must be JAX devices"),
        ((X, X), {}, "fn must be a function"),
        ((lambda x: None, X), {}, "returns no array"),
        ((double, deleted), {}, "x was deleted"),
        ((double, jax.ShapeDtypeStruct((2,), int)), {}, "x is a ShapeDtypeStruct"),
        ((compiled, X, X), {}, "not those of the executable"),
        ((compiled, X.T), {}, r"is f32\[6,8\], but .* compiled for f32\[8,6\]"),
        ((faketools.reload_executable(compiled, devices[1]), X), {}, "again"),
    ]:
        with pytest.raises(AssertionError, match=message) as caught:
            assert_executable_portable(*args, **options)
        assert isinstance(caught.value, ValueError)
