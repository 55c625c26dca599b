"""The devices, the lifecycle, and how fake_mesh works with the rest of faketools."""

import functools
import gc
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from support import run_code

import faketools as ft

VALUE = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.fixture
def grid():
    with ft.fake_mesh(8):
        yield Mesh(np.reshape(jax.devices(), (4, 2)), ("a", "b"))


def on(mesh, *spec, value=VALUE):
    return jax.device_put(value, NamedSharding(mesh, P(*spec)))


def over(mesh, body, out=P("a"), **options):  # noqa: B008
    return jax.shard_map(body, mesh=mesh, in_specs=P("a"), out_specs=out, **options)


def total(n):
    mesh = jax.make_mesh((n,), ("a",))
    summed = jax.jit(over(mesh, lambda x: lax.psum(x, "a"), P()))
    return summed(on(mesh, "a", value=np.arange(n, dtype=np.uint32)))


@pytest.mark.parametrize("n", [1, 3, 65536])
def test_any_number_of_devices_runs_with_no_python_threads(n):
    threads = threading.active_count()
    with ft.fake_mesh(n):
        assert [device.id for device in jax.devices()] == list(range(n))
        result = total(n)
        assert result.tolist() == [n * (n - 1) // 2]
        assert len(result.addressable_shards) == n
        assert threading.active_count() == threads
    assert jax.device_count() == 1


@pytest.mark.parametrize(
    ("n", "slices", "error", "words"),
    [
        (0, 1, ValueError, "from 1 to 65536"),
        (65537, 1, ValueError, "from 1 to 65536"),
        (8.0, 1, TypeError, "n must be an integer"),
        (8, True, TypeError, "slices must be an integer"),
        (8, 0, ValueError, "slices must be from 1 to 8"),
        (8, 3, ValueError, "3 equal slices"),
    ],
)
def test_bad_sizes_are_refused_at_once(n, slices, error, words):
    with pytest.raises(error, match=words):
        ft.fake_mesh(n, slices=slices)


def test_a_hybrid_mesh_has_one_slice_in_each_row():
    with ft.fake_mesh(12, slices=3):
        devices = mesh_utils.create_hybrid_device_mesh((1, 4), (3, 1))
        assert [{d.slice_index for d in row} for row in devices] == [{0}, {1}, {2}]
        with pytest.raises(ValueError, match="multi-slice"):
            jax.make_mesh((12,), ("a",))
    assert not hasattr(jax.devices()[0], "slice_index")


def test_fakes_of_devices_nest_and_a_trace_sees_the_current_count():
    count = jax.jit(lambda: jax.device_count())
    with ft.fake_devices(4):
        real = on(jax.make_mesh((4,), ("a",)), "a")
        with ft.fake_mesh(16):
            assert count() == 16
            with ft.fake_mesh(8):
                assert (count(), total(8)) == (8, 28)
                with ft.fake_devices(2):
                    assert "all-reduce" in compiled_text(total, 2)
            assert total(16) == 120
            # A real mesh stays real while the fake is on.
            assert "all-reduce" in jax.jit(jnp.sum).lower(real).compile().as_text()
        assert count() == 4
        assert "all-reduce" in compiled_text(total, 4)


def compiled_text(function, *args):
    return jax.jit(lambda: function(*args)).lower().compile().as_text()


def test_a_mesh_serves_again_in_the_next_fake_of_its_size():
    double = jax.jit(lambda x: x * 2)
    with ft.fake_mesh(8):
        mesh = jax.make_mesh((8,), ("a",))
        double(on(mesh, "a"))
    with ft.fake_mesh(8), ft.assert_max_compiles(n=0):
        assert mesh == jax.make_mesh((8,), ("a",))
        np.testing.assert_array_equal(double(on(mesh, "a")), VALUE * 2)


def test_an_array_outlives_the_fake_and_then_nothing_is_left_patched():
    run_code("""
        import jax, numpy as np, faketools
        from jax._src import array, compiler, dispatch
        from jax._src.interpreters import mlir, pxla

        def names():
            owners = jax, array, compiler, dispatch, mlir, pxla, jax.Device
            owners += (type(jax.devices()[0].client),)
            found = [{k: v for k, v in vars(o).items() if callable(v)} for o in owners]
            return found, jax.make_array_from_callback.__code__

        before = names()
        with faketools.fake_mesh(8):
            rows = jax.NamedSharding(jax.make_mesh((8,), ("a",)), jax.P("a"))
            x = jax.device_put(np.arange(8), rows)
        assert names() == before
        assert x.tolist() == list(range(8)) and x.sharding == rows
        assert (x + 1).sharding == rows and (x + 1).sum() == 36
        assert x.addressable_shards[5].data.tolist() == [5]
        home = jax.device_put(x, jax.devices()[0])
        assert type(home) is type(jax.numpy.ones(1)) and home.tolist() == x.tolist()
        assert jax.device_count() == 1
        del x
        assert names() == before
    """)


def test_keys_and_refs_outlive_the_fake():
    with ft.fake_mesh(8):
        mesh = Mesh(jax.devices(), "a")
        key, ref = on(mesh, value=jax.random.key(0)), jax.new_ref(on(mesh, "a"))
    assert jax.random.bits(key) == jax.random.bits(jax.random.key(0))
    del key
    ref[...] += 1
    np.testing.assert_array_equal(ref[...], VALUE + 1)


@pytest.mark.slow
def test_a_dropped_function_frees_what_it_closed_over(grid):
    constant = np.ones((8, 8), np.float32)
    alive = weakref.ref(constant)
    jax.jit(functools.partial(jnp.add, constant))(on(grid, "a"))
    del constant
    for _ in range(3):  # Each of JAX's caches lets go of the key of the next.
        gc.collect()
    assert alive() is None


def test_a_dropped_array_frees_its_buffer_without_the_collector(grid):
    client = jax.devices()[0].client
    gc.collect()
    gc.disable()
    try:
        before = len(client.live_arrays())
        x = on(grid, "a")
        assert x.addressable_shards[1].data.shape == (2, 8)
        assert len(client.live_arrays()) > before
        del x
        assert len(client.live_arrays()) == before
    finally:
        gc.enable()


def test_a_repeated_call_takes_the_fast_path(grid):
    step = jax.jit(lambda x, key: (x * 2, jax.random.split(key)[0]))
    state = step(on(grid, "a", "b"), on(grid, value=jax.random.key(0)))
    with jax.no_tracing():  # It makes any call through Python fail.
        state = step(*step(*state))
    np.testing.assert_array_equal(state[0], VALUE * 8)


def test_the_program_that_runs_does_not_grow_with_the_mesh():
    def lines(n):
        with ft.fake_mesh(n):
            executable = (
                jax.jit(lambda: total(n)).lower().compile().runtime_executable()
            )
            return executable.plain.executable.hlo_modules()[0].to_string().count("\n")

    assert lines(4096) <= 2 * lines(64)


def test_recompiles_when_real_devices_would(grid):
    keep = jax.jit(lambda x: x + 1)
    with ft.assert_max_compiles(n=1):
        keep(keep(keep(on(grid, "a", "b"))))
    with pytest.raises(AssertionError, match="sharding"), ft.assert_max_compiles(n=1):
        turn = jax.jit(lambda x: x.T)
        turn(turn(on(grid, "a", "b")))


def test_the_lowered_text_is_that_of_real_devices(grid):
    summed = jax.jit(over(grid, lambda x: lax.psum(x, "a"), P()))
    assert "all_reduce" in summed.lower(on(grid, "a")).as_text()
    assert jax.export.export(summed)(on(grid, "a")).nr_devices == 8


def test_chexify_checks_each_block(grid):
    def body(x):
        ft.assert_tree_all_finite(x)
        return x

    checked = ft.chexify(jax.jit(over(grid, body)), async_check=False)
    np.testing.assert_array_equal(checked(on(grid, "a")), VALUE)
    with pytest.raises(AssertionError, match="assert_tree_all_finite"):
        checked(on(grid, "a", value=np.where(VALUE == 50, np.nan, VALUE)))


@pytest.mark.parametrize("other", [ft.lockstep, ft.fake_jit, ft.fake_pmap])
def test_composes_with_other_fakes(grid, other):
    summed = jax.jit(over(grid, lambda x: lax.psum(x, "a"), P()))
    with other():
        result = summed(on(grid, "a"))
        gradient = jax.grad(lambda x: (summed(x) ** 2).sum())(on(grid, "a"))
        means = jax.pmap(lambda x: lax.pmean(x, "i"), "i")(VALUE)
    expected = VALUE.reshape(4, 2, 8).sum(0)
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(gradient, np.tile(2 * expected, (4, 1)))
    np.testing.assert_array_equal(means[7], VALUE.mean(0))
    assert result.sharding.is_equivalent_to(NamedSharding(grid, P()), 2)


def test_replicas_that_would_deadlock_raise(grid):
    def body(x):
        summed = lambda x: x + lax.psum(x, "a")
        return lax.cond(lax.axis_index("a") == 2, summed, lambda x: x, x)

    with pytest.raises(Exception, match=r"test_fake_mesh\.py:\d+"):
        jax.block_until_ready(jax.jit(over(grid, body))(on(grid, "a")))


@pytest.mark.slow
def test_flax_reads_the_metrics_of_a_pmap(grid):
    utils = pytest.importorskip("flax.training.common_utils")
    step = jax.pmap(lambda x: {"loss": lax.pmean(x.sum(), "i")}, "i")
    metrics = utils.get_metrics([step(VALUE), step(VALUE * 2)])
    assert metrics["loss"].tolist() == [252, 504]


@pytest.mark.slow
def test_orbax_saves_and_restores_on_another_mesh(grid, tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    state = {"w": on(grid, "a"), "step": on(grid, value=3), "b": on(grid, "b", "a")}
    state["key"] = on(grid, value=jax.random.key(1))
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", state)
        checkpointer.wait_until_finished()
        same = checkpointer.restore(tmp_path / "saved", state)
        with ft.fake_mesh(2):
            whole = NamedSharding(jax.make_mesh((2,), ("c",)), P())
            like = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole)
            other = checkpointer.restore(tmp_path / "saved", jax.tree.map(like, state))
    for restored in same, other:
        ft.assert_trees_all_equal(restored, state)
    assert same["b"].sharding == state["b"].sharding
    assert other["b"].sharding == whole


def test_live_arrays_are_the_programs_own(grid):
    gc.collect()
    before = jax.live_arrays()
    x = on(grid, "a")
    arrays = x, jax.jit(jnp.negative)(x), jax.device_put(np.ones(2))
    new = set(map(id, jax.live_arrays())) - set(map(id, before))
    assert new == set(map(id, arrays))
    x.delete()
    assert len(jax.live_arrays()) == len(before) + 2


def test_the_pieces_of_an_array_are_donated_with_it(grid):
    pieces = [jax.device_put(np.ones(1), device) for device in grid.devices.flat]
    sharding = jax.NamedSharding(grid, P(("a", "b")))
    x = jax.make_array_from_single_device_arrays((8,), sharding, pieces)
    assert pieces[1] + 1 == 2
    jax.jit(jnp.negative, donate_argnums=0)(x)
    assert all(piece.is_deleted() for piece in pieces[1:])
