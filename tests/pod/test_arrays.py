"""Arrays without data behave as real ones do, until their values are read."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.experimental.layout import Format, Layout, with_layout_constraint

import faketools as ft


@pytest.fixture
def x(on):
    """It comes from an array that is too large to have a value."""
    return jax.jit(lambda x: x[:, :256], out_shardings=on("data", "model"))(
        np.ones((16, 2**15), "f")
    )


def test_results_have_the_compilers_type_sharding_and_layout(on, x):
    y = jax.jit(lambda x: (x.T * 2).astype(jnp.bfloat16))(x)
    assert isinstance(y, jax.Array)
    assert (y.shape, y.dtype, y.nbytes) == ((256, 16), jnp.bfloat16, 8192)
    assert y.sharding == on("model", "data")
    assert y.format.layout.tiling[-1:] == (((2, 1),) if y.platform() == "tpu" else ())
    assert not y.is_fully_addressable
    assert jax.block_until_ready([x, y])[1] is y
    assert {shard.data.shape for shard in y.addressable_shards} == {(64, 4)}
    assert {shard.device for shard in y.addressable_shards} == {*jax.local_devices()}
    assert repr(y) == "Array(shape=(256, 16), dtype=bfloat16, no data under fake_pod)"


def test_eager_operations_and_transformations_take_them(x):
    assert (np.float32(1) + x[1:3, None].at[0].set(2)).shape == (2, 1, 256)
    assert jnp.asarray(x) is x
    assert jnp.array([x, x]).shape == (2, 16, 256)
    assert copy.deepcopy(x).sharding == jnp.zeros_like(x).sharding == x.sharding
    assert jax.grad(lambda x: jax.jit(jnp.sin)(x).sum() + x[0, 0])(x).shape == x.shape
    total = jax.shard_map(
        lambda x: jax.lax.psum(x, "data"),
        mesh=x.sharding.mesh,
        in_specs=x.sharding.spec,
        out_specs=jax.P(None, "model"),
    )(x)
    assert total.shape == (4, 256)


@pytest.mark.parametrize(
    "read",
    [float, bool, str, np.asarray, jax.device_get, pickle.dumps, "{:.2f}".format],
)
def test_reading_a_value_names_the_fake_and_the_line(x, read):
    loss = x.sum()
    with pytest.raises(
        ft.NoDataError, match=r"test_arrays.py:\d+ .* fake_pod.*read_as"
    ):
        read(loss)


def test_moving_to_a_real_device_is_reading(x):
    cpu = jax.devices("cpu")[0]
    with pytest.raises(ft.NoDataError):
        jax.device_put(x.addressable_data(0), cpu)
    assert jax.device_put(jnp.arange(3), cpu).tolist() == [0, 1, 2]


def test_read_as_lets_logging_pass_but_no_assertion(pod_of):
    with pod_of(16, read_as=7):
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
        x = jnp.ones(2**20, device=rows)
        loss = x.sum()
        assert f"{loss:.1f} {loss.item()} {int(loss)}" == "7.0 7.0 7"
        with pytest.raises(ft.NoDataError, match="spans non-addressable"):
            np.asarray(x)
        for check in (
            lambda: ft.assert_tree_all_finite(loss),
            lambda: ft.assert_trees_all_close(loss, 7.0),
            lambda: ft.assert_trees_all_equal(loss, loss),
            lambda: ft.assert_replicas_equal(loss),
        ):
            with pytest.raises(ft.MisuseError, match="fake_pod"):
                check()


def test_small_results_of_known_inputs_have_their_values(pod_of):
    def program():
        key = jax.random.key(0)
        for _ in range(200):
            key, other = jax.random.split(key)
        rate = jnp.where(jnp.asarray(3) < 10, jnp.cos(0.5), 0)
        table = jnp.arange(4)
        picked = jax.jit(lambda i: table[i], donate_argnums=0)(jnp.int32(2))
        return jax.random.key_data(other), rate, picked, jax.random.bits(key, (2,))

    expected = program()
    with pod_of(16):
        found = program()
        assert {x.device.platform for x in found} == {jax.default_backend()} != {"cpu"}
        ft.assert_trees_all_equal(found, expected)
    ft.assert_trees_all_equal(jax.device_get(found), expected)


def test_linear_algebra_gets_its_values_from_the_cpus_kernels(pod):
    solution = jnp.linalg.solve(np.diag(np.float32([2, 4])), np.ones(2, "f"))
    assert solution.tolist() == [0.5, 0.25]


def test_values_end_at_the_stated_sizes(pod):
    assert np.asarray(jnp.ones(2**18)).sum() == 2**18
    hidden = jax.lax.optimization_barrier
    for x in jnp.ones(2**18 + 1)[0], jax.jit(lambda: hidden(jnp.ones(2**26)).sum())():
        with pytest.raises(ft.NoDataError):
            float(x)


@pytest.mark.parametrize("size", [2, 2**19])
def test_a_function_can_close_over_an_array_without_data(pod, size):
    table = jnp.ones(2**19)[:size]
    result = jax.jit(lambda i: table[i])(1)
    with pytest.raises(ft.NoDataError):
        float(result)


def test_arrays_from_before_the_block_move_in(pod_of):
    before, key = jnp.arange(4.0), jax.random.key(1)
    with pod_of(4):
        assert (before + 1).device == jax.devices()[0]
        assert (before + 1).tolist() == [1, 2, 3, 4]
        assert jax.random.normal(key).device == jax.devices()[0]


def test_host_data_becomes_a_global_array(on):
    rows = on(("data", "model"))
    count = jax.local_device_count()
    batch = jax.make_array_from_process_local_data(rows, np.ones((2 * count, 3), "i4"))
    assert (batch.shape, batch.sharding) == ((32, 3), rows)
    shards = [jax.device_put(np.ones(2, "f"), device) for device in jax.local_devices()]
    assert jax.make_array_from_single_device_arrays((32,), rows, shards).shape == (32,)
    with pytest.raises(ValueError, match=f"Expected {count} per-device arrays"):
        jax.make_array_from_single_device_arrays((32,), rows, shards[:3])
    with pytest.raises(ValueError, match="divisible|divide"):
        jax.device_put(np.ones(5), rows)
    local = multihost_utils.global_array_to_host_local_array(
        batch, rows.mesh, rows.spec
    )
    assert local.shape == (2 * count, 3)


def test_device_put_reshards_keys_layouts_and_memory_kinds(on, x):
    assert jax.device_put(x, on("model")).sharding == on("model")
    backwards = jax.sharding.Mesh(np.array(jax.devices()[::-1]), "all")
    assert jax.device_put(x, jax.NamedSharding(backwards, jax.P())).is_fully_replicated
    keys = jax.jit(jax.random.split, static_argnums=1, out_shardings=on("data"))(
        jax.random.key(0), 4
    )
    assert jax.vmap(jax.random.uniform)(keys).sharding == on("data")
    turned = jax.device_put(x, Format(Layout((1, 0)), x.sharding))
    assert turned.format.layout.major_to_minor == (1, 0)
    assert with_layout_constraint(x, Layout((1, 0))).format == turned.format
    assert jax.device_put(np.zeros(x.shape, x.dtype), turned.format).format == (
        turned.format
    )
    offloaded = jax.device_put(x, x.sharding.with_memory_kind("pinned_host"))
    assert offloaded.sharding.memory_kind == "pinned_host"


def test_pmap_takes_the_local_devices(pod):
    step = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")
    x = np.ones((jax.local_device_count(), 3), "f")
    assert step(step(x)).shape == x.shape


def test_refs_are_updated_in_place(on, x):
    ref = jax.new_ref(x)

    @jax.jit
    def bump():
        ref[...] += 1

    bump()
    bump()
    assert ref[...].sharding == x.sharding


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@pytest.mark.parametrize(
    "function", [lambda a, b: a + b, lambda a, b: (b + 1, a + 1), lambda a, b: a[1:]]
)
def test_donation_deletes_what_real_jax_deletes(pod_of, function):
    def deleted():
        a, b = jnp.ones(8), jnp.zeros(8)
        jax.jit(function, donate_argnums=(0, 1))(a, b)
        return a.is_deleted(), b.is_deleted()

    expected = deleted()
    with pod_of(4):
        assert deleted() == expected


def test_a_donated_array_cannot_be_used_again_or_twice(x):
    add = jax.jit(jnp.add, donate_argnums=0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="donate"):
        add(x, x)
    y = add(x, x + 1)
    with pytest.raises(RuntimeError, match="has been deleted"):
        add(x, y)
    assert not y.is_deleted()


def test_arrays_and_programs_say_when_their_pod_has_ended(pod_of):
    with pod_of(4) as pod:
        x = jax.jit(jnp.sin)(np.ones(2**19, "f"))
    ft.assert_shape(x, (2**19,))
    with pytest.raises(ft.NoDataError, match="has ended"):
        x + 1
    with pytest.raises(ft.NoDataError, match="has ended"):
        pod.programs[0].compiled(np.ones(2**19, "f"))
    with pytest.raises(ft.NoDataError):
        jax.jit(lambda: x[:2].sum())()


@pytest.mark.parametrize("target", [jax.P("x"), jax.P()])
def test_device_put_with_donation_deletes_what_real_jax_deletes(pod_of, target):
    def deleted():
        mesh = jax.sharding.Mesh(jax.devices(), "x")
        x = jax.device_put(np.ones(8), jax.NamedSharding(mesh, jax.P("x"))) + 1
        jax.device_put(x, jax.NamedSharding(mesh, target), donate=True)
        return x.is_deleted()

    with ft.fake_devices(4):
        expected = deleted()
    with pod_of(4):
        assert deleted() == expected


def test_gradients_can_stay_unreduced(pod):
    with jax.set_mesh(
        jax.sharding.Mesh(jax.devices(), "d", (jax.sharding.AxisType.Explicit,))
    ):
        w = jnp.ones((8, 16), out_sharding=jax.P(None, "d"))
        w = jax.reshard(w, jax.P(reduced={"d"}))
        x = jnp.ones((16, 8), out_sharding=jax.P("d"))
        gradient = jax.jit(jax.grad(lambda w, x: jnp.sin(x @ w).sum()))
        parts = gradient(w, x)
        assert parts.sharding.spec.unreduced == {"d"}
        assert {shard.data.shape for shard in parts.addressable_shards} == {(8, 16)}
