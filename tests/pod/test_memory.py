import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import faketools as ft

GIB = 2**30
ON_LIBTPU = pytest.param(("v5e", None), id="tpu", marks=pytest.mark.tpu)


@pytest.fixture(
    params=[
        pytest.param(("v5e", "cpu"), id="cpu"),
        pytest.param(("gb200", None), id="gpu", marks=pytest.mark.gpu),
        ON_LIBTPU,
    ]
)
def pod_of(request, monkeypatch):
    """Returns a `fake_pod` with 4 devices to a host, each with nearly 16 GiB."""
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.086")
    kind, compiler = request.param
    return lambda count: ft.fake_pod(f"{kind}-{count}", compiler=compiler)


@pytest.fixture
def pod(pod_of):
    with pod_of(16) as pod:
        yield pod


@pytest.fixture
def make(on):
    """Returns an array of so many GiB on each device."""

    def array(gib, sharding=on(("data", "model"))):  # noqa: B008
        rows = gib * 256 * (1 if sharding.is_fully_replicated else 16)
        return jnp.zeros((rows, 1024, 1024), device=sharding)

    return array


def in_use():
    return jax.local_devices()[-1].memory_stats()["bytes_in_use"]


def refusal(function, *args):
    with pytest.raises(ft.PodMemoryError) as caught:
        function(*args)
    return caught.value


def test_a_third_live_array_does_not_fit_but_dropped_ones_cost_nothing(pod, make):
    first, second = make(6), make(6)
    error = refusal(make, 6)
    assert error.needed_bytes == pytest.approx(18 * GIB, rel=0.001)
    assert error.capacity_bytes == pod.capacity_bytes == pytest.approx(16 * GIB, 0.02)
    assert "Drop live arrays" in str(error)
    assert "f32[24576,1024,1024] P(('data', 'model'))  from test_memory" in str(error)
    assert pickle.loads(pickle.dumps(error)).needed_bytes == error.needed_bytes
    del error, second
    for _ in range(3):
        cycle = [make(6)]
        cycle.append(cycle)
        del cycle
    first.delete()
    assert len([make(6), make(6)]) == 2
    assert pod.peak_bytes == pytest.approx(12 * GIB, rel=0.001)


def test_a_step_needs_room_beside_what_is_held(pod, make):
    def step(state):
        return {"w": state["w"] + 1}

    state, bystander = {"w": make(6)}, make(5)
    message = str(refusal(jax.jit(step), state))
    assert f"step needs 17.0 GiB on a device of {pod.name}, which has 1" in message
    assert "6.0 GiB  state['w']  f32[24576,1024,1024]" in message
    assert "other live arrays     5.0 GiB" in message
    assert "Donate what the results replace (state['w'])" in message
    mended = jax.jit(step, donate_argnums=0)
    for _ in range(3):
        state = mended(state)
    assert in_use() == 11 * GIB
    assert pod.programs[-1].peak_bytes == pytest.approx(11 * GIB, rel=0.001)
    del bystander


def test_a_program_too_large_for_an_empty_device_has_the_same_breakdown(on, make):
    def step(params):
        return jax.tree.map(lambda x: x + 1, params)

    error = refusal(jax.jit(step), {"big": make(8, on()), "small": make(1)})
    assert error.needed_bytes == pytest.approx(18 * GIB, rel=0.001)
    assert "Shard what is replicated on every device (params['big']" in str(error)
    assert "Donate what the results replace (params['big'] and 1 more)" in str(error)


def test_temporaries_count_and_suggest_remat(pod, make):
    def step(x):
        a, b = jax.lax.optimization_barrier((x + 1, x + 2))
        return (a * b).sum()

    jax.jit(step)(make(4))
    assert pod.peak_bytes == pytest.approx(12 * GIB, rel=0.001)
    assert "12.0 GiB of temporaries" in str(refusal(jax.jit(step), make(6)))


def test_an_array_left_on_one_device_says_so(pod):
    assert "Use all 16 devices" in str(refusal(jnp.zeros, (2**13, 1024, 1024)))


def test_each_device_has_its_own_count(pod):
    data = np.broadcast_to(np.float32(0), (2560, 1024, 1024))
    held = [jax.device_put(data, device) for device in jax.local_devices()[:-1]]
    assert pod.peak_bytes == 10 * GIB
    assert in_use() == 0
    assert len(jax.live_arrays()) == len(held)
    refusal(jax.device_put, data, jax.local_devices()[1])


def test_shards_and_aliases_are_not_counted_twice_nor_is_host_memory(on, make):
    x = make(6)
    shards = [shard.data for shard in x.addressable_shards]
    same = jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)
    alias = jax.device_put(same, x.sharding)
    offloaded = jax.device_put(x, x.sharding.with_memory_kind("pinned_host"))
    assert in_use() == 6 * GIB
    del x, shards, same, alias
    assert in_use() == 0
    assert not offloaded.is_deleted()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((), "float32"),
        ((5,), "int8"),
        ((1000, 130, 3), "float32"),
        ((1000, 3), "bfloat16"),
        ((1000, 300), "int4"),
        ((100, 300), "bool"),
        ((7, 129), "complex64"),
        ((0, 3), "float32"),
    ],
)
@pytest.mark.parametrize("pod_of", [ON_LIBTPU], indirect=True)
def test_padding_is_the_compilers(on, shape, dtype):
    x = jax.device_put(np.zeros(shape, jnp.dtype(dtype)), on())
    program = jax.jit(lambda x: (), keep_unused=True).lower(x).compile()
    assert in_use() == program.memory_analysis().argument_size_in_bytes


def test_each_block_starts_empty_and_counts_the_arrays_that_it_is_given(pod_of):
    with pod_of(1):
        old = jnp.zeros((2560, 1024, 1024))
    with pod_of(1) as pod:
        new = jnp.zeros((2560, 1024, 1024))
        assert pod.peak_bytes == pytest.approx(new.nbytes, rel=0.001)
        refusal(jax.jit(lambda x: x[0, 0, 0]), old)


def test_assert_max_memory_fails_for_a_program_that_is_too_large(pod, failure):
    program = jax.jit(lambda x: x + 1).lower(jax.ShapeDtypeStruct((2560, 2**20), "f"))
    assert "needs 20.0 GiB" in failure(ft.assert_max_memory, program, "15GiB")


@pytest.mark.parametrize("pod_of", [ON_LIBTPU], indirect=True)
def test_assert_max_memory_passes_on_the_compilers_refusal(pod):
    program = jax.jit(lambda x: x + 1).lower(jax.ShapeDtypeStruct((2560, 2**20), "f"))
    with pytest.raises(ft.PodMemoryError):
        ft.assert_max_memory(program, "21GiB")


def test_a_programs_arrays_on_the_host_take_no_device_memory(pod, on, make):
    host = on(("data", "model"), memory_kind="pinned_host")
    parked = jax.device_put(make(6), host)

    def update(x):
        return jax.device_put(x, jax.memory.Space.Device) + 1

    jax.jit(update, out_shardings=host)(parked)
    program = pod.programs[-1]
    assert in_use() == 0
    assert 6 * GIB <= program.temporary_bytes == program.peak_bytes < 13 * GIB


def test_a_device_keeps_its_copy_of_what_is_replicated(pod_of):
    with pod_of(4):
        everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P())
        make = jax.jit(lambda: jnp.ones(GIB // 4), out_shardings=everywhere)
        used = lambda: [d.memory_stats()["bytes_in_use"] // GIB for d in jax.devices()]
        whole = make()
        alone = jax.device_put(whole, jax.devices()[2])
        assert used() == [1, 1, 1, 1]
        del whole
        assert used() == [0, 0, 1, 0]

        whole = make()
        alone = jax.device_put(whole, jax.devices()[2])
        jax.jit(jnp.sin, donate_argnums=0)(whole)
        assert alone.is_deleted()


def test_an_array_joined_from_shards_is_freed_shard_by_shard(on, make):
    x = make(1)
    pieces = [shard.data + 1 for shard in x.addressable_shards]
    x = jax.make_array_from_single_device_arrays(x.shape, x.sharding, pieces)
    kept = x.addressable_data(0)
    del x, pieces
    used = [d.memory_stats()["bytes_in_use"] for d in jax.local_devices()]
    assert (sum(used), max(used)) == (kept.nbytes, kept.nbytes)
