"""What `fake_pmap` does beyond agreeing with real pmap (see `replicas/`)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, pmap

import faketools


@functools.partial(pmap, axis_name="i")
def total(x):
    return lax.psum(x, "i")


def test_reaches_aliases_and_earlier_functions_and_lets_go():
    jitted = jax.jit(total)
    for function in total, jitted:
        with faketools.fake_pmap():
            assert function(np.ones(5)).tolist() == [5] * 5
        with pytest.raises(ValueError):
            function(np.ones(5))


@pytest.mark.parametrize(
    "fake", [faketools.fake_pmap(jit_result=False), faketools.fake_pmap_and_jit()]
)
def test_uncompiled_body_runs_each_time_and_shows_values(fake, capsys):
    @functools.partial(pmap, axis_name="i", in_axes=(0, None))
    def f(x, shared):
        print(x * 2, f"{shared:.1f}")
        return x

    with fake:
        f(np.array([1.0, 2.0]), 7.0)
        jax.grad(lambda x: f(x, 7.0).sum())(np.array([1.0, 2.0]))
    shown = (
        "f32[] on 2 replicas:\n  replica 0: 2.0\n  replica 1: 4.0 "
        "f32[] on every replica: 7.0\n"
    )
    assert capsys.readouterr().out.replace("~", "") == shown * 2


def test_many_replicas_are_shown_in_short():
    shown = []
    with faketools.fake_pmap(jit_result=False):
        pmap(lambda x: shown.append(repr(x)))(np.arange(100))
    assert shown[0].endswith("replica 7: 7\n  and 92 more; `.val` holds them all")


def test_groups_are_computed_even_when_told_to_ignore_them():
    with pytest.warns(UserWarning, match="not needed"):
        fake = faketools.fake_pmap(ignore_axis_index_groups=True)
    f = pmap(lambda x: lax.psum(x, "i", axis_index_groups=[[0, 1], [2, 3]]), "i")
    with fake:
        assert f(np.arange(4)).tolist() == [1, 1, 5, 5]


@pytest.mark.parametrize("jit_result", [True, False])
def test_fake_parallel_axis(jit_result):
    f = pmap(lambda x, y: (lax.psum(x, "i") + y, x.ndim), "i")
    with faketools.fake_pmap(jit_result=jit_result, fake_parallel_axis=True):
        value, rank = f(np.arange(3), y=10)
        assert f(1, 2)[0].shape == ()
    assert (value.tolist(), rank.tolist()) == ([10, 11, 12], 1)


def test_devices_option_chooses_the_device():
    with faketools.fake_devices(4), faketools.fake_pmap():
        devices = jax.devices()[2:]
        assert pmap(abs, devices=devices)(np.ones(2)).devices() == {devices[0]}
        with pytest.raises(ValueError, match="needs 3 distinct devices"):
            pmap(abs, devices=devices)(np.ones(3))


@faketools.fake_pmap()
def test_errors_say_what_where_and_what_to_do():
    with pytest.raises(ValueError, match=r"kwargs\['y'\]\['w'\], float32\[3\]"):
        pmap(lambda x, y: x)(np.ones(2), y={"w": np.ones(3)})
    with pytest.raises(ValueError, match=r"(?s)replica 2 is left out.*test_pmap.py:"):
        pmap(lambda x: lax.psum(x, "i", axis_index_groups=[[0, 1]]), "i")(np.ones(3))
    with pytest.raises(ValueError, match="cannot be called inside pmap"):
        pmap(pmap(abs))(np.ones((2, 2)))


@pytest.mark.parametrize("jit_result", [True, False])
@pytest.mark.parametrize("convert", [bool, float, range, np.asarray])
def test_needing_a_value_points_to_lockstep(jit_result, convert):
    with faketools.fake_pmap(jit_result=jit_result), pytest.raises(TypeError) as raised:
        pmap(convert)(np.arange(2))
    assert "faketools.lockstep()" in str(raised.value)


@faketools.fake_pmap()
def test_a_collective_that_only_some_replicas_reach_is_an_error():
    f = pmap(lambda x: lax.cond(x > 1, lambda: lax.psum(x, "i"), lambda: x), "i")
    with pytest.raises(
        jax.errors.JaxRuntimeError, match="replica 2 reached psum at .* but replica 0"
    ):
        jax.block_until_ready(f(np.arange(4)))


@faketools.fake_pmap()
def test_program_and_memory_per_replica_do_not_grow():
    def cost(size):
        shuffled = np.random.default_rng(0).permutation(size)
        groups = shuffled.reshape(-1, 4).tolist()
        uneven = [shuffled[:3].tolist(), shuffled[3:].tolist()]
        chain = [(i, i + 1) for i in range(size - 1)]

        def step(x):
            x = lax.ppermute(lax.psum(x, "i", axis_index_groups=groups), "i", chain)
            return (
                lax.pmax(x, "i", axis_index_groups=uneven) + lax.all_gather(x, "i")[1]
            )

        lowered = pmap(step, "i").lower(jnp.ones((size, 16)))
        memory = lowered.compile().memory_analysis().temp_size_in_bytes
        return lowered.as_text().count("\n"), memory / size

    (lines, memory), (more_lines, more_memory) = cost(64), cost(4096)
    assert more_lines == lines
    assert more_memory <= 1.5 * memory


@faketools.fake_devices(2)
@faketools.fake_pmap()
@pytest.mark.parametrize("donated", [(), (0,)])
def test_split_arguments_reach_a_compiled_pmap(donated):
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i"))
    f = pmap(lambda x: lax.psum(x, "i"), "i", donate_argnums=donated)
    compiled = f.lower(np.arange(2)).compile()
    for start, call in enumerate([f, compiled, compiled]):
        x = jax.device_put(np.arange(2) + start, split)
        with jax.transfer_guard("disallow"):
            result = call(x)
        assert result.tolist() == [2 * start + 1] * 2
        assert x.is_deleted() == bool(donated)
    with pytest.raises(ValueError, match="is committed to"):
        compiled(jax.device_put(np.arange(2), jax.devices()[1]))


@faketools.fake_pmap()
def test_what_needs_real_placement_raises_clearly():
    with pytest.raises(NotImplementedError, match="test_pmap.py.*Use fake_devices"):
        pmap(lambda x: jax.debug.visualize_array_sharding(x))(np.ones((2, 2)))
    first = jax.numpy.ones(()).sharding
    with pytest.raises(NotImplementedError, match="refuses `sharding=`"):
        pmap(lambda x: jax.pure_callback(abs, x, x, sharding=first))(np.ones(2))
    ref = jax.new_ref(1.0)
    with pytest.raises(TypeError, match="close over a jax.Ref"):
        pmap(lambda x: x + ref[...])(np.ones(2))


@faketools.fake_pmap()
def test_a_body_that_needs_no_instruction_is_still_known_as_fake():
    gather = pmap(lambda x: lax.all_gather(x, "i"), "i", out_axes=None)
    with pytest.raises(ValueError, match="lowered under fake_pmap"):
        faketools.assert_collectives(jax.jit(lambda x: gather(x)).lower(np.ones(4)))


@pytest.mark.parametrize("fake", ["fake_pmap", "fake_pmap_and_jit", "lockstep"])
def test_results_have_a_shard_for_each_replica_and_still_mix(fake):
    x = np.arange(6.0).reshape(3, 2)
    with getattr(faketools, fake)():
        rows, columns, whole = pmap(lambda x: (x, x, x), out_axes=(0, 1, None))(x)
        for array, expected, axis in (rows, x, 0), (columns, x.T, 1):
            shards = array.addressable_shards
            assert [s.data.tolist() for s in shards] == [
                part.tolist() for part in np.split(expected, 3, axis)
            ]
            assert all((expected[s.index] == s.data).all() for s in shards)
        assert whole.addressable_shards[0].data.tolist() == [0, 1]
        assert (rows + jax.device_put(x, jax.devices()[0])).tolist() == (2 * x).tolist()
        faketools.assert_trees_all_close(rows, x)
    assert len(rows.addressable_shards) == 1


def test_libraries_read_the_shards_of_results(tmp_path):
    common_utils = pytest.importorskip("flax.training.common_utils")
    orbax = pytest.importorskip("orbax.checkpoint")
    with faketools.fake_pmap(), orbax.StandardCheckpointer() as checkpointer:
        steps = [{"loss": total(np.full(4, step, np.float32))} for step in (1, 2)]
        assert common_utils.get_metrics(steps)["loss"].tolist() == [4, 8]
        state = {"w": pmap(jnp.sin)(np.arange(8.0).reshape(4, 2))}
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", state)
        np.testing.assert_array_equal(restored["w"], state["w"])


@pytest.mark.parametrize("replicas", [4, 16])
@pytest.mark.parametrize("jit_result", [True, False])
def test_composes_with_fake_mesh(replicas, jit_result):
    x = np.arange(replicas, dtype=np.float32)
    with faketools.fake_mesh(8), faketools.fake_pmap(jit_result=jit_result):
        mesh = jax.sharding.Mesh(jax.devices()[:4], "a")
        split = jax.device_put(x, jax.NamedSharding(mesh, jax.P("a")))
        for function in total, jax.jit(total), jax.grad(lambda x: total(x)[0] ** 2 / 2):
            for arg in x, split:
                assert function(arg).tolist() == [x.sum()] * replicas
        on_others = pmap(lambda x: x + 1, devices=jax.devices()[:3:-1])
        assert (on_others(x[:4]) + split[:4]).tolist() == [1, 3, 5, 7]


def test_a_library_sees_the_same_shards_as_the_user():
    library = {"__name__": "jax.some_library"}
    source = "shapes = lambda x: [shard.data.shape for shard in x.addressable_shards]"
    exec(compile(source, jax.__file__, "exec"), library)
    with faketools.fake_pmap():
        assert library["shapes"](pmap(jnp.sin)(np.ones((4, 2)))) == [(1, 2)] * 4


@pytest.mark.parametrize("jit_result", [True, False])
def test_keys_have_a_shard_for_each_replica(jit_result):
    def shards():
        keys = pmap(jax.random.key)(np.arange(4))
        return [
            (shard.index[0], jax.random.key_data(shard.data).tolist())
            for shard in keys.addressable_shards
        ]

    with faketools.fake_devices(4):
        real = shards()
    with faketools.fake_pmap(jit_result=jit_result):
        assert shards() == real
