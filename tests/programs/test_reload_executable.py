import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec as P
from support import run_code

import faketools
from faketools import reload_executable

X = np.arange(24.0, dtype=np.float32).reshape(4, 6)
RANKED = [28, 29, 130, 131, 232, 233, 334, 335]


def ranked(v):
    return v + lax.psum(v.sum(), "i") + 100 * lax.axis_index("i")


def compile_ranked(devices):
    mesh = Mesh(np.array(devices), "i")
    v = jax.device_put(np.arange(8.0), NamedSharding(mesh, P("i")))
    mapped = jax.shard_map(ranked, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    return jax.jit(mapped).lower(v).compile()


def run(compiled, *args):
    return compiled(*jax.device_put(args, compiled.input_shardings[0]))


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    "order", [(4, 5, 6, 7), (7, 6, 5, 4), (3, 2, 1, 0), (5, 0, 7, 2), (0, 1, 2, 3)]
)
def test_collectives_follow_the_new_order(devices, order):
    target = [devices[i] for i in order]
    original = compile_ranked(devices[:4])
    with compilations() as seen:
        reloaded = reload_executable(original, target)
        results = [run(reloaded, np.arange(8.0)) for _ in range(2)]  # Fast path too.
    assert not seen
    assert isinstance(reloaded, jax.stages.Compiled)
    assert reloaded.runtime_executable().local_devices() == target
    for result in results:
        held = {s.device: s.data.tolist() for s in result.addressable_shards}
        assert [value for device in target for value in held[device]] == RANKED
    assert run(original, np.arange(8.0)).tolist() == RANKED


def test_the_counter_sees_a_compilation():
    with compilations() as seen:
        jax.jit(lambda x: x)(X)
    assert len(seen) == 1


def test_an_executable_of_an_odd_order_moves_by_position(devices):
    original = compile_ranked([devices[i] for i in (6, 1, 4, 3)])
    result = run(reload_executable(original, devices[:4]), np.arange(8.0))
    assert result.tolist() == RANKED
    assert list(result.sharding.mesh.devices) == devices[:4]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_two_dimensional_mesh(devices, axis_type):
    def mesh_of(devices):
        return Mesh(np.array(devices).reshape(2, 2), ("a", "b"), (axis_type,) * 2)

    old, new = mesh_of(devices[:4]), mesh_of(devices[:3:-1])
    x = jax.device_put(X, NamedSharding(old, P("a", "b")))
    compiled = jax.jit(lambda x: (x.sum(0), x.T)).lower(x).compile()
    for form in new, new.devices, new.devices.tolist(), iter(new.devices.flat):
        total, turned = run(reload_executable(compiled, form), X)
        np.testing.assert_array_equal(total, X.sum(0))
        np.testing.assert_array_equal(turned, X.T)
        assert turned.sharding == NamedSharding(new, P("b", "a"))


def test_pytrees_keywords_keys_and_unused_arguments(devices):
    def f(state, unused, *, key):
        key, other = jax.random.split(key)
        return {"w": state["w"] + jax.random.bits(other, (4, 6)) % 7, "key": [key]}

    key = jax.random.key(3)
    compiled = jax.jit(f).lower({"w": X}, 1.0, key=key).compile()
    want = compiled({"w": X}, 1.0, key=key)
    got = reload_executable(compiled, devices[5])({"w": X}, 1.0, key=key)
    np.testing.assert_array_equal(got["w"], want["w"])
    assert got["key"][0] == jax.device_put(want["key"][0], devices[5])
    assert got["w"].devices() == got["key"][0].devices() == {devices[5]}
    assert (got["w"] + 1).devices() == {devices[5]}


def test_layouts_and_donation(devices):
    def column_major(device):
        return Format(Layout((1, 0)), jax.sharding.make_single_device_sharding(device))

    x = jax.device_put(X, column_major(devices[0]))
    step = jax.jit(lambda x: x + 1, donate_argnums=0, out_shardings=x.format)
    reloaded = reload_executable(step.lower(x).compile(), [devices[2]])
    with pytest.raises(ValueError, match="compiled for input layouts"):
        reloaded(jax.device_put(X, devices[2]))
    with pytest.raises(ValueError, match="compiled for input shardings"):
        reloaded(x)
    y = jax.device_put(X, reloaded.input_formats[0][0])
    address = y.unsafe_buffer_pointer()
    result = reloaded(y)
    assert y.is_deleted()
    assert result.unsafe_buffer_pointer() == address
    faketools.assert_layout(result, column_major(devices[2]))
    np.testing.assert_array_equal(result, X + 1)


def test_closed_over_constants(devices):
    constant = jnp.asarray(X)
    compiled = jax.jit(lambda x: x + constant).lower(X).compile()
    np.testing.assert_array_equal(reload_executable(compiled, devices[1])(X), 2 * X)


def test_constants_that_jax_passes_as_arguments():
    code = """
        import faketools, jax, numpy as np
        faketools.set_n_cpu_devices(2)
        x = np.ones((64, 64), "f4")
        constant = jax.device_put(2 * x, jax.devices()[0])
        compiled = jax.jit(lambda x: x + constant).lower(x).compile()
        assert "parameter(1)" in compiled.as_text()
        y = faketools.reload_executable(compiled, jax.devices()[1])(x)
        print(y.device.id, np.unique(y))
    """
    result = run_code(code, env={"JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS": "1"})
    assert result.stdout == "1 [3.]\n"


def test_a_ref_as_argument(devices):
    def bump(ref):
        ref[...] += 1

    compiled = jax.jit(bump).lower(jax.new_ref(jnp.asarray(X))).compile()
    ref = jax.new_ref(jax.device_put(X, devices[1]))
    reload_executable(compiled, devices[1])(ref)
    np.testing.assert_array_equal(ref[...], X + 1)


def test_devices_of_another_client(devices):
    compiled = compile_ranked(devices[4:])
    with faketools.fake_devices(4):
        result = run(reload_executable(compiled, jax.devices()), np.arange(8.0))
        assert result.devices() == set(jax.devices())
    assert result.tolist() == RANKED


def test_bad_devices_are_refused_and_never_abort():
    # In a process of its own, because XLA aborts on some of these.
    printed = run_code("""
        import faketools, jax, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        outer = jax.devices()[0]
        with faketools.fake_devices(4):
            d = jax.devices()
            x = jax.device_put(np.ones(2), NamedSharding(Mesh(d[:2], "i"), P("i")))
            compiled = jax.jit(lambda x: x.sum()).lower(x).compile()
            for bad in (
                d[:3], d[0], [], [d[2], d[2]], [outer, d[1]], [2, 3], None, "cpu",
                set(d[2:]), [d[0], [d[1]]],
            ):
                try:
                    faketools.reload_executable(compiled, bad)
                except (TypeError, ValueError) as error:
                    print(type(error).__name__, error)
    """).stdout.splitlines()
    wrong_count = "ValueError reload_executable: the executable was compiled for 2 "
    not_devices = "TypeError reload_executable: devices must be JAX devices or a Mesh"
    expected = [
        wrong_count + "devices (cpu:0, cpu:1), but got 3.",
        wrong_count + "devices (cpu:0, cpu:1), but got 1.",
        wrong_count + "devices (cpu:0, cpu:1), but got 0.",
        "must be distinct, but these are repeated: cpu:2.",
        "must all belong to one backend",
        *[not_devices] * 3,
        "a set has none",
        not_devices,
    ]
    for line, text in zip(printed, expected, strict=True):
        assert text in line


def test_only_an_executable_is_taken(devices):
    jitted = jax.jit(jnp.sin)
    for wrong in jitted, jitted.lower(X), None:
        with pytest.raises(TypeError, match=r"must be the result of .*\.compile\(\)"):
            reload_executable(wrong, devices[1])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jax.pure_callback(np.sin, x, x),
        lambda x: jax.debug.print("{}", x, ordered=True),
    ],
)
def test_host_callbacks_are_refused(devices, f):
    with pytest.raises(ValueError, match="has a host callback"):
        reload_executable(jax.jit(f).lower(X).compile(), devices[1])


def test_a_closed_over_ref_is_refused(devices):
    ref = jax.new_ref(jnp.asarray(X))
    compiled = jax.jit(lambda x: x + ref[...]).lower(X).compile()
    with pytest.raises(ValueError, match="closes over a jax.Ref"):
        reload_executable(compiled, devices[1])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x + 1,
        jnp.sort,
        lambda x: lax.fori_loop(0, 3, lambda i, x: x * 2, x),
        lambda x: x,
        lambda x: x @ x.T,
        lambda x: lax.top_k(x, 2)[0],
        lambda x: lax.sort(x.astype(int)),
        lambda x: lax.sort(x, is_stable=False),
    ],
)
def test_a_second_reload_is_refused_or_right(devices, f):
    compiled = jax.jit(f).lower(X).compile()
    once = reload_executable(compiled, devices[1])
    try:
        twice = reload_executable(once, devices[2])
    except ValueError as error:
        assert "cannot be serialized again" in str(error)
    else:  # The program has no machine code of its own to lose.
        np.testing.assert_array_equal(twice(X), compiled(X))
    np.testing.assert_array_equal(once(X), compiled(X))


def test_a_sort_that_has_run_is_refused_or_right(devices):
    compiled = jax.jit(lambda x: jnp.sort(-x)).lower(X).compile()
    expected = np.asarray(compiled(X))
    try:
        reloaded = reload_executable(compiled, devices[1])
    except ValueError as error:
        assert "before it has run" in str(error)
    else:
        np.testing.assert_array_equal(reloaded(X), expected)


def test_executables_from_jax_own_loaders_are_refused(devices):
    f = jax.jit(lambda x: x * 3)
    payload = serialize_executable.serialize(f.lower(X).compile())
    loaded = serialize_executable.deserialize_and_load(
        *payload, execution_devices=devices[:1]
    )
    with faketools.fake_compilation_cache() as cache:
        f(X)
        cache.restart()
        cached = f.lower(X).compile()
    assert cache.hits == 1
    for compiled in loaded, cached:
        with pytest.raises(ValueError, match="cannot be serialized again"):
            reload_executable(compiled, devices[1])
