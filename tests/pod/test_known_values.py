"""Small values that can be known are known, and made-up ones prove nothing."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import multihost_utils

import faketools as ft


@pytest.fixture
def pod():
    """No value comes from the pod's compiler, so one of them will do."""
    with ft.fake_pod("h100-16", compiler="cpu") as pod:
        yield pod


def large(sharding=None):
    return jnp.ones((16, 2**15), device=sharding)


def on_the_cpu(x):
    return jax.device_put(x, jax.devices("cpu")[0])


def unknown(x):
    with pytest.raises(ft.NoDataError):
        np.asarray(x)
    return True


def test_host_data_keeps_its_value_on_any_number_of_devices(on):
    assert int(jax.device_put(np.int32(7), on())) == 7
    rows = jax.device_put(np.arange(16), on(("data", "model")))
    assert int(rows.sum()) == 120
    assert int(jnp.full((16, 2), 3, device=on("data")).sum()) == 96
    assert [int(s.data[0]) for s in rows.addressable_shards] == list(range(8))
    with pytest.raises(RuntimeError, match="non-addressable"):
        np.asarray(rows)


def in_scan(body, state):
    return lax.scan(lambda state, _: (body(state), None), state, length=2)[0]


def in_while(body, state):
    return lax.while_loop(lambda new: new[0] < state[0] + 2, body, state)


def in_cond(body, state):
    return lax.cond(state[0] >= 0, lambda s: body(body(s)), lambda s: s, state)


def in_remat(body, state):
    return lax.optimization_barrier(jax.checkpoint(body)(jax.jit(body)(state)))


def in_shard_map(body, state):
    specs = P(), P("data")
    return jax.shard_map(
        lambda s: in_while(body, s), in_specs=(specs,), out_specs=specs
    )(state)


@pytest.mark.parametrize("twice", [in_scan, in_while, in_cond, in_remat, in_shard_map])
def test_a_counter_counts_inside_a_large_state(pod, twice):
    def body(state):
        jax.debug.print("{}", state[1][:, 0].shape[0] + state[0])
        return state[0] + 1, state[1] * state[0]

    step = jax.jit(lambda state: twice(body, state), donate_argnums=0)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), "data", EXPLICIT)):
        state = step((jnp.int32(0), jax.device_put(large(), P("data"))))
        for _ in range(70):
            state = step(state)
        with ft.assert_max_compiles(0):
            assert int(state[0]) == 142


EXPLICIT = (jax.sharding.AxisType.Explicit,)


def test_what_depends_on_unknown_data_is_unknown(on):
    @jax.jit
    def step(count, w):
        stop = lax.while_loop(lambda i: i < w.sum(), lambda i: i + 1, count)
        late = in_scan(lambda s: (s[1], s[2], w[0, 0]), (0.0, 0.0, 0.0))[0]
        asked = jax.pure_callback(abs, jax.typeof(count), count)
        return count + 1, stop, late, lax.cond(w[0, 0] > 0, abs, abs, count), asked

    known, *others = step(1, large(on("data")))
    assert int(known) == 2
    assert all(map(unknown, others))


def test_a_long_simulation_is_not_computed_but_its_counter_is(pod):
    def turn(_, state):
        for _ in range(20):
            state = state[0], jnp.sin(state[1])
        return state[0] + 1, state[1]

    count, position = lax.fori_loop(0, 10**5, turn, (0, 1.0))
    assert unknown(position)
    assert int(count) == 10**5


def endless(i):
    return lax.while_loop(lambda i: i >= 0, lambda i: (i + 1) % 7, i)


def on_each_device(i):
    def turns(i):
        mine = i + lax.axis_index("d")
        return lax.psum(lax.cond(mine == 3, endless, abs, mine), "d")

    mesh = jax.sharding.Mesh(jax.devices(), "d")
    return jax.shard_map(turns, mesh=mesh, in_specs=P(), out_specs=P())(i)


def large_turns(i):
    def turn(state):
        return state[0] + 1 + (state[1].sum() < 0), jnp.sin(state[1] @ state[1])

    return lax.while_loop(lambda s: s[0] < 10**4, turn, (i, jnp.ones((256, 256))))[0]


@pytest.mark.parametrize(
    "loop",
    [
        endless,
        lambda i: in_scan(endless, i),
        lambda i: lax.while_loop(lambda i: i < 0, endless, endless(i)),
        lambda i: lax.while_loop(lambda i: endless(i) < 0, abs, i),
        lambda i: lax.while_loop(
            lambda i: i >= 0, lambda i: lax.fori_loop(i, 10**4, max_of, i) % 2, i
        ),
        on_each_device,
        large_turns,
    ],
)
def test_a_long_while_loop_is_stopped_and_unknown(pod, loop):
    long, count = jax.jit(lambda i: (loop(i), i + 1))(0)
    assert unknown(long + count)
    assert int(count) == 1


def max_of(i, best):
    return jnp.maximum(i, best)


def test_loops_of_different_lengths_on_the_devices_are_known(pod):
    def turns():
        mine = lax.axis_index("d")
        return lax.psum(lax.while_loop(lambda i: i < 8, lambda i: i + 1, mine), "d")

    mesh = jax.sharding.Mesh(jax.devices(), "d")
    total = jax.jit(jax.shard_map(turns, mesh=mesh, in_specs=(), out_specs=P()))()
    assert int(total) == 8 * 8 + sum(range(8, 16))


def test_a_while_loop_under_vmap_is_known(pod):
    def count(n):
        return lax.while_loop(lambda x: x[0] < n, lambda x: x + 2, jnp.arange(2))

    assert jax.vmap(count)(jnp.array([0, 1, 3])).tolist() == [[0, 1], [2, 3], [4, 5]]


def test_an_optimizer_has_its_count_and_schedule(on):
    optax = pytest.importorskip("optax")
    schedule = optax.linear_schedule(0, 1, 4)
    adam = optax.inject_hyperparams(optax.adam)(schedule)
    w = large(on("data"))
    state, update = jax.jit(adam.init)(w), jax.jit(adam.update)
    for _ in range(3):
        _, state = update(w, state)
    assert (int(state.count), float(state.hyperparams["learning_rate"])) == (3, 0.5)


def test_the_data_of_other_hosts_is_unknown(on):
    local = np.arange(8)
    rows = jax.make_array_from_process_local_data(on(("data", "model")), local)
    assert [int(s.data[0]) for s in rows.addressable_shards] == list(local)
    assert unknown(rows.sum())
    assert unknown(jnp.roll(rows, 1).addressable_data(0))
    assert unknown(jax.device_put(rows, on()))
    with pytest.raises(ft.NoDataError):
        multihost_utils.process_allgather(jax.process_index())


def test_pmap_knows_what_stays_on_each_device(pod):
    step = jax.pmap(lambda i, w: (i + 1, w * 2, lax.psum(i, "i")), "i")
    count, _, total = step(*step(np.arange(8), large()[:8].repeat(2, 1))[:2])
    assert count.tolist() == list(range(2, 10))
    assert unknown(total)


def test_copies_that_differ_are_unknown(on):
    specs = {"mesh": on().mesh, "in_specs": (), "out_specs": P(), "check_vma": False}
    assert unknown(jax.jit(jax.shard_map(lambda: lax.axis_index("data"), **specs))())
    shards = [jax.device_put(d.id, d) for d in jax.local_devices()]
    assert unknown(jax.make_array_from_single_device_arrays((), on(), shards))


def test_a_program_does_not_keep_what_it_closed_over(pod):
    def call(table):
        return jax.jit(lambda i: (i + 1, jax.jit(lambda: table[i])()))(1)[0]

    count = call(large())
    jax.clear_caches()
    gc.collect()
    assert jax.devices()[0].memory_stats()["bytes_in_use"] < 2**10
    assert int(count) == 2


@pytest.mark.parametrize(
    "read",
    [
        jax.device_get,
        np.asarray,
        np.array,
        float,
        lambda x: x.item(),
        lambda x: x[None].tolist(),
        lambda x: jax.device_get({"loss": x[None]})["loss"][0],
        lambda x: np.stack([jax.device_get(x)] * 2).mean() + 1,
        lambda x: jnp.asarray(jax.device_get(x)) + 1,
        lambda x: jax.jit(jnp.sin)(float(x)),
        lambda x: jax.device_put(
            jax.device_get(x),
            jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), P()),
        ),
        on_the_cpu,
        lambda x: on_the_cpu(jax.device_get(x)),
        lambda x: on_the_cpu(float(x)),
        lambda x: on_the_cpu(on_the_cpu(x)),
        lambda x: jnp.sin(on_the_cpu(x)) + 1,
        lambda x: np.asarray(on_the_cpu(x)),
        lambda x: float(on_the_cpu(x)),
        lambda x: on_the_cpu(x).addressable_shards[0].data,
        lambda x: jax.device_put(on_the_cpu(x), jax.devices()[0]),
        lambda x: jax.random.key_data(on_the_cpu(jax.random.key(x.astype(int)))),
        lambda x: jax.make_array_from_callback((), on_the_cpu(0).sharding, lambda _: x),
        lambda x: jax.make_array_from_single_device_arrays(
            (), on_the_cpu(0).sharding, [on_the_cpu(x)]
        ),
    ],
)
def test_a_made_up_value_satisfies_no_assertion(read):
    with ft.fake_pod("h100-16", compiler="cpu", read_as=0):
        loss = read(jnp.log(-large()).sum())
        with pytest.raises(ft.MisuseError, match="fake_pod"):
            ft.assert_tree_all_finite(loss)
        ft.assert_tree_all_finite([0.0, np.zeros(()), jax.device_get(jnp.zeros(()))])
    for check in ft.assert_trees_all_close, ft.assert_trees_all_equal:
        with pytest.raises(ft.MisuseError, match="fake_pod"):
            check(loss, loss)


def test_a_real_device_computes_with_made_up_values_and_keeps_true_ones_apart():
    with ft.fake_pod("h100-16", compiler="cpu", read_as=3):
        loss, step = on_the_cpu((large().sum(), jnp.int32(7)))
        double = jax.jit(lambda x: 2 * x)
        for _ in range(3):  # Later calls could take jit's fast path.
            ft.assert_trees_all_equal(double(on_the_cpu(np.float32(3))), np.float32(6))
            assert double(loss).block_until_ready() == 6
            with pytest.raises(ft.MisuseError, match="read_as"):
                ft.assert_trees_all_equal(double(loss), np.float32(6))
        ft.assert_trees_all_equal(step, np.int32(7))
        assert loss.device == step.device
    assert (f"{loss:.1f}", loss + 1) == ("3.0", 4)


def test_a_value_does_not_follow_later_changes_to_a_constant(pod):
    table = np.zeros(3, np.float32)
    result = jax.jit(lambda x: x + table)(np.ones(3, np.float32))
    table[:] = 5
    assert result.tolist() == [1, 1, 1]


def test_a_made_up_float_satisfies_no_assertion_on_scalars():
    with ft.fake_pod("v5e-4", compiler="cpu", read_as=1):
        loss = float(large().sum())
    for check in (
        ft.assert_scalar_positive,
        lambda x: ft.assert_equal(x, 1.0),
        lambda x: ft.assert_equal([x], [1]),
        lambda x: ft.assert_equal({"losses": [1.0]}, {"losses": [x]}),
        lambda x: ft.assert_equal({"loss": x}, {"loss": np.ones(())}),
        lambda x: ft.assert_scalar_in(0.5, 0, x),
        lambda x: ft.assert_scalar_in(np.float32(2), x, 3),
        lambda x: ft.assert_trees_all_close(0.0, 0.5, atol=x),
    ):
        check(1.0)
        with pytest.raises(ft.MisuseError, match="read_as"):
            check(loss)
