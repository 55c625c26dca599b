import inspect
import itertools
import pickle
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import io_callback, pallas as pl
from jax.experimental.pallas import tpu as pltpu
from numpy import asarray

import faketools as ft

READS = {
    "float()": lambda x: float(x),
    "int()": lambda x: int(x),
    "bool()": lambda x: 1 if x else 0,
    "item()": lambda x: x.item(),
    "tolist()": lambda x: x.tolist(),
    "device_get()": lambda x: jax.device_get({"x": x}),
    "use as an index": lambda x: [0, 1][x],
    "pickling": lambda x: pickle.dumps(x),
    "printing": lambda x: f"{x:d}",
    "printing ": lambda x: print(x),
    "printing  ": lambda x: repr([x]),
    "conversion to NumPy": lambda x: asarray(x),
    "conversion to NumPy ": lambda x: np.array([x]),
    "conversion to NumPy  ": lambda x: np.isnan(x),
}


def message(function, *args):
    with pytest.raises(AssertionError) as caught, ft.assert_no_host_sync():
        function(*args)
    return str(caught.value)


@pytest.mark.parametrize("how", READS)
@pytest.mark.parametrize("fake", [ft.fake_devices, ft.fake_mesh])
def test_each_way_to_read(how, fake):
    read = READS[how]
    with fake(2):
        whole = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), P())
        for x in jnp.int32(1), jax.device_put(np.int32(1), whole):
            row = f"test_host_sync.py:{read.__code__.co_firstlineno}  {how.strip()} of"
            for _ in range(2):  # JAX keeps what it has read once.
                assert f"\n  {row} i32[]" in message(read, x)


def test_all_reads_are_listed_and_the_values_are_right():
    x, seen = jnp.float32(3), []
    number = inspect.currentframe().f_lineno
    with pytest.raises(AssertionError) as caught, ft.assert_no_host_sync():
        seen += [float(x) for _ in range(3)]
        seen += list(np.asarray(x[None]))
    assert seen == [3] * 4
    assert str(caught.value) == (
        "assert_no_host_sync: 4 reads of a device value\n"
        f"  test_host_sync.py:{number + 2}  float() of f32[], 3 times\n"
        f"  test_host_sync.py:{number + 3}  conversion to NumPy of f32[1]\n"
        "Keep values on the device, and read them after the loop."
    )


@pytest.mark.parametrize("fake", [ft.fake_devices, ft.fake_mesh])
def test_a_loop_that_stays_on_the_devices(fake):
    with fake(4):
        mesh, constant = jax.sharding.Mesh(jax.devices(), "d"), jnp.arange(4.0)
        step = jax.jit(lambda w, batch: (w + batch.mean(0) * constant, batch.sum()))
        with ft.assert_no_host_sync():
            w, losses = jnp.zeros(4), []
            for _ in range(3):
                batch = jax.device_put(np.ones((8, 4)), jax.NamedSharding(mesh, P("d")))
                w, loss = step(w, batch)
                losses.append(loss + len(w))
            jax.block_until_ready(jnp.stack(losses))
        assert w.tolist() == [0, 3, 6, 9]


@pytest.mark.parametrize(
    "callback",
    [
        lambda x: jax.debug.print("{}", x) or x,
        lambda x: jax.pure_callback(np.sin, x, x),
        lambda x: io_callback(np.sin, x, x),
    ],
)
def test_callbacks_of_programs_that_have_run_before(callback):
    x, step = jnp.ones(2), jax.jit(callback)
    for function in step, step.lower(x).compile():
        jax.block_until_ready([function(x), function(x)])
        with ft.assert_max_compiles(0):
            text = message(function, x)
        row = f"test_host_sync.py:{callback.__code__.co_firstlineno}  host callback"
        assert row in text
    assert "test_host_sync.py" in message(callback, x)
    jax.effects_barrier()


def test_blocks_nest_see_threads_and_leave_nothing_behind():
    x = jnp.ones(2)
    thread = threading.Thread(target=lambda: x.tolist())

    def nested():
        with ft.assert_no_host_sync():
            pass
        thread.start()
        thread.join()

    assert "tolist() of f32[2]" in message(nested)
    with pytest.raises(KeyError), ft.assert_no_host_sync():
        raise KeyError(x.tolist())
    assert memoryview(x).nbytes == 8


def test_dlpack():
    assert "export by DLPack of f32[2]" in message(np.from_dlpack, jnp.ones(2))


@pytest.mark.parametrize("fake", [ft.fake_mesh, ft.fake_devices])
def test_a_fakes_own_checks_do_not_count(fake, put):
    def branching(a):
        total = lambda a: lax.psum(a, "d")
        return lax.cond(a[0, 0] >= 0, total, jnp.sin, a), a

    def noisy(a):
        jax.debug.print("{}", a[0, 0])
        return branching(a)

    with fake(2):
        mesh = jax.sharding.Mesh(jax.devices(), "d")
        mapped = jax.shard_map(
            mesh=mesh, in_specs=P("d"), out_specs=P(), check_vma=False
        )
        x = put(mesh, P("d"))
        with ft.assert_no_host_sync():
            jax.block_until_ready(jax.jit(mapped(branching))(x))
        assert "1 host callback" in message(jax.jit(mapped(noisy)), x)
        jax.effects_barrier()


def test_under_fake_pmap():
    step = jax.pmap(lambda a: a - lax.pmean(a, "i"), "i")
    with ft.fake_pmap():
        with ft.assert_no_host_sync():
            x = step(step(np.ones((4, 2))))
        assert "tolist() of f32[4,2]" in message(lambda: x.tolist())


def test_a_value_assertion_reads():
    assert "test_host_sync.py" in message(ft.assert_tree_all_finite, jnp.ones(2))


def test_options_and_misuse():
    block = ft.assert_no_host_sync(custom_message="mine", exception_type=KeyError)
    with pytest.raises(KeyError, match="mine"), block:
        float(jnp.float32(1))
    with pytest.raises(ft.MisuseError, match="not a decorator"):
        ft.assert_no_host_sync()(print)
    with pytest.warns(RuntimeWarning, match="never entered"):
        ft.assert_no_host_sync()
    with ft.fake_jit():
        assert "jit is off" in message(jnp.ones, 2)


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_a_library_in_another_environment_is_not_blamed(folder):
    library = {"__name__": "logger"}
    path = f"/overlay/{folder}/logger.py"
    exec(compile("def log(x): float(x)", path, "exec"), library)
    text = message(library["log"], jnp.float32(1))
    assert "test_host_sync.py:" in text and "logger.py" not in text


def test_a_fake_mesh_moves_through_the_host_what_real_devices_do():
    def verdicts(fake):
        with fake(4):
            devices = np.array(jax.devices())
            grids = (
                devices.reshape(2, 2),
                devices[::-1].reshape(2, 2),
                devices[None, :2],
            )
            meshes = [jax.sharding.Mesh(grid, ("a", "b")) for grid in grids]
            specs = P(), P("b"), P(None, "a")
            places = [jax.NamedSharding(m, spec) for m in meshes for spec in specs]
            found = []
            for source, target in itertools.product(places[:3], [*places, devices[3]]):
                x = jax.device_put(np.ones((4, 4), "f"), source)
                try:
                    with ft.assert_no_host_sync():
                        jax.device_put(x, target)
                    found.append(False)
                except AssertionError:
                    found.append(True)
            return found

    real = verdicts(ft.fake_devices)
    assert verdicts(ft.fake_mesh) == real and set(real) == {True, False}


def test_gathering_the_result_of_a_faked_pmap():
    with ft.fake_pmap():
        x = jax.pmap(jnp.sin)(np.ones(4))
        assert "through the host" in message(jax.device_put, x, jax.devices()[0])


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap, jax.grad])
@pytest.mark.parametrize(
    "callback", [lambda x: jax.debug.callback(id, x), lambda x: jax.debug.print("")]
)
def test_a_callback_outside_jit(transform, callback):
    function = transform(lambda x: callback(x) or x.sum())
    assert "host callback, outside jit" in message(function, jnp.ones(2))


@pytest.mark.slow
@pytest.mark.fake_mesh("v5p-8")
def test_a_kernel_that_a_fake_simulates_does_not_count():
    def copy(source, target, semaphore):
        pltpu.async_copy(source, target, semaphore).wait()

    x, scratch = jnp.ones((8, 128)), [pltpu.SemaphoreType.DMA]
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    kernel = jax.jit(pl.pallas_call(copy, result, scratch_shapes=scratch))
    with ft.assert_no_host_sync():
        kernel(x).block_until_ready()
