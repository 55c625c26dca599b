"""`fake_colocated_python` with the colocated code in this process."""

import concurrent.futures
import re
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, local_devices
from jax.experimental.colocated_python import (
    colocated_cpu_devices,
    colocated_python,
    colocated_python_class,
    func,
)
from jax.sharding import AxisType, Mesh

import faketools
from faketools import fake_colocated_python
from faketools._jax.hooks import devices as device_pool

pytestmark = pytest.mark.usefixtures("no_child_is_left")

# Reached by import from the colocated code, so a copy of that code shares it.
LIVE = weakref.WeakSet()


class Counter:
    def __init__(self, start=0):
        self.count = start
        LIVE.add(self)

    def add(self, x):
        self.count += 1
        return x + self.count

    def peek(self, x):
        return x * 0 + self.count


RemoteCounter = colocated_python_class(Counter)


@colocated_python
def add_one(x):
    return x + 1


@pytest.fixture(autouse=True)
def no_counter_yet():
    LIVE.clear()


@pytest.fixture
def log():
    with fake_colocated_python(4) as log:
        yield log


def sharded(devices=None, spec=("i",)):
    devices = colocated_cpu_devices(jax.devices()) if devices is None else devices
    return NamedSharding(Mesh(devices, ("i",)), P(*spec))


def on_cpus(devices=None, size=8):
    return jax.device_put(np.arange(size, dtype=np.float32), sharded(devices))


def spec_like(x, **changes):
    fields = {"shape": x.shape, "dtype": x.dtype, "sharding": x.sharding}
    return jax.ShapeDtypeStruct(**fields | changes)


def raises(*pieces, error=ValueError):
    return pytest.raises(error, match="(?s)" + ".*".join(map(re.escape, pieces)))


def test_each_accelerator_has_its_own_cpu(log):
    accelerators = jax.devices()
    cpus = colocated_cpu_devices(accelerators)
    assert len({*accelerators, *cpus}) == 8
    assert jax.local_devices() == accelerators
    assert jax.devices("cpu") == cpus
    assert jnp.ones(1).devices() == {accelerators[0]}
    assert colocated_cpu_devices(accelerators[::-2]) == cpus[::-2]
    assert colocated_cpu_devices([cpus[2], accelerators[0]]) == [cpus[2], cpus[0]]
    colocated_cpu_devices(accelerators).clear()
    assert colocated_cpu_devices(iter(accelerators)) == cpus
    with raises("flat list of devices", error=TypeError):
        colocated_cpu_devices([0, 1])


def test_meshes(log):
    grid = np.array(jax.devices())[[3, 1, 0, 2]].reshape(2, 2)
    mesh = Mesh(grid, ("a", "b"), (AxisType.Explicit, AxisType.Auto))
    cpu_mesh = colocated_cpu_devices(mesh)
    assert cpu_mesh.devices.tolist() == [colocated_cpu_devices(row) for row in grid]
    assert (cpu_mesh.shape, cpu_mesh.axis_types) == (mesh.shape, mesh.axis_types)
    assert cpu_mesh != mesh
    assert colocated_cpu_devices(mesh) is cpu_mesh
    assert colocated_cpu_devices(cpu_mesh) is cpu_mesh
    top, bottom = (colocated_cpu_devices(Mesh(row, ("a",))) for row in grid)
    assert not set(top.devices) & set(bottom.devices)


def test_a_batch_must_be_moved_before_it_meets_the_weights(log):
    accelerators = sharded(jax.devices())
    weights = jax.device_put(np.ones(8, np.float32), accelerators)
    batch, step = add_one(on_cpus()), jax.jit(jnp.vdot)
    with raises("incompatible devices"):
        step(weights, batch)
    moved = jax.device_put(batch, accelerators)
    assert [shard.device for shard in moved.addressable_shards] == jax.devices()
    assert step(weights, moved) == 36
    with raises("incompatible devices"):  # Compiled code must not let it through.
        step(weights, batch)
    assert add_one(jax.device_put(moved, batch.sharding))[0] == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x * 2,
        lambda x, k: {"sum": x.sum(), "none": None, "both": (x > 2, x.astype("int8"))},
        lambda x, k: jax.random.key_data(jax.random.fold_in(k, 1)),
        lambda x, k: x / 0 * 0,
        lambda x, k: (x * 0).sum() / 0,
        lambda x, k: None,
    ],
)
def test_results_are_those_of_real_jax(function):
    def run():
        key = jax.device_put(jax.random.key(0), sharded(spec=()))
        wrapped = colocated_python(function)
        return [wrapped(on_cpus(), k=key) for _ in range(2)]

    with faketools.fake_devices(4):
        real = run()
    with fake_colocated_python(4):
        fake = run()
    assert jax.tree.structure(fake) == jax.tree.structure(real)
    for ours, theirs in zip(*map(jax.tree.leaves, (fake, real)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.sharding.spec == theirs.sharding.spec


def test_real_colocated_python_follows_fake_devices():
    for count in (2, 4):
        with faketools.fake_devices(count):
            assert add_one(on_cpus()).devices() == set(jax.devices())


def test_keys_and_strings_pass_both_ways(log):
    keys = jax.device_put(jax.random.split(jax.random.key(0, impl="rbg"), 4), sharded())
    text = np.array(["a long enough string", "b", "", "é"], np.dtypes.StringDType())
    names = jax.device_put(text, sharded())
    echo = colocated_python(lambda *args: args)
    for function in (echo, echo.specialize(out_specs_fn=lambda *specs: specs)):
        same_keys, same_names = function(keys, names)
        assert (same_keys == keys).all()
        assert same_keys.sharding == keys.sharding
        assert same_names.tolist() == text.tolist()


def test_colocated_code_sees_only_cpus_and_not_the_controllers_mesh(log):
    cpus, accelerators = jax.devices("cpu"), jax.devices()

    @colocated_python
    def look():
        assert jax.devices() == jax.local_devices() == jax.devices("cpu")
        assert jax.pmap(jnp.negative)(np.ones(4)).devices() == set(local_devices())
        assert jax.sharding.get_abstract_mesh().empty
        with concurrent.futures.ThreadPoolExecutor() as another_thread:
            assert another_thread.submit(jax.local_devices).result() != jax.devices()
        return jnp.array(3)

    assert local_devices() == accelerators
    with jax.set_mesh(Mesh(accelerators, ("i",))):
        result = look.specialize(devices=cpus[2:3])()
    assert (result, result.devices(), result.committed) == (3, {cpus[2]}, True)
    assert jax.devices() == local_devices() == accelerators
    assert jax.pmap(jnp.negative)(np.ones(4)).devices() == set(accelerators)


def test_inputs_must_be_on_the_cpu_devices():
    outside = jax.device_put(1.0, jax.devices()[0])
    with fake_colocated_python(4) as log:
        cpus = jax.devices("cpu")
        with raises("add_one", "not on the accelerators [0, 1, 2, 3]", "device_put"):
            add_one(on_cpus(jax.devices()))
        with raises("not on the accelerators [0]"):
            add_one(jnp.ones(2))
        with raises("not all this fake's CPU devices"):
            add_one(outside)
        with raises("not on the accelerators"):
            add_one.specialize(devices=jax.devices())(on_cpus())
        with raises("devices, cpu:0, cpu:1", "args[0]", "on cpu:2, cpu:3"):
            add_one.specialize(devices=cpus[:2])(on_cpus(cpus[2:]))
        with raises("its devices repeat"):
            colocated_python(lambda: None).specialize(devices=cpus[:1] * 2)()
        assert not log


def test_inputs_must_be_concrete_arrays(log):
    x = on_cpus()
    with raises("<lambda>: every input", "args[1]", "int", "kwargs['y']", "ndarray"):
        colocated_python(lambda x, n, y: x)(x, 3, y=np.ones(2))
    for transform in (jax.jit, jax.grad):
        with raises("add_one: every input", "args[0]", "a tracer"):
            transform(add_one)(x)
    assert not log


def test_inputs_must_match_in_specs(log):
    x, cpus = on_cpus(), jax.devices("cpu")
    function = add_one.specialize(in_specs=((spec_like(x),), {}))
    with raises("must be on the call's devices"):
        function(on_cpus(cpus[:2]))
    with raises("in_specs", "args[0]", "expected float32[8], got float32[4]"):
        function(on_cpus(size=4))
    with raises("expected float32[8], got int32[8]"):
        function(x.astype(int))
    with raises("expected P('i',)", "got P()"):
        function(jax.device_put(x, sharded(spec=())))
    with raises("expected P('i',)", "on cpu:0, cpu:1", "got", "on cpu:3, cpu:2"):
        function(on_cpus(cpus[::-1]))
    with raises("in_specs", "((*,), {})", "((), {'x': *})"):
        function(x=x)
    with raises("must be a concrete jax.Array", "args[0]", "numpy.ndarray"):
        function(np.asarray(x))
    with raises("must be a concrete jax.Array"):
        jax.jit(function)(x)
    assert function(x)[7] == 8
    assert add_one.specialize(in_specs=[[spec_like(x)], {}])(x)[7] == 8
    with raises("in_specs must be a pair", "((spec,), {})"):
        add_one.specialize(in_specs=(spec_like(x),))(x)
    with raises("in_specs must give specs with shardings", "args[0]"):
        add_one.specialize(in_specs=((spec_like(x, sharding=None),), {}))(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:4], ["out_specs_fn", "expected float32[8], got float32[4]"]),
        (lambda x: x > 0, ["expected float32[8], got bool[8]"]),
        (lambda x: [x], ["out_specs_fn", "expected", "*", "got", "[*]"]),
        (lambda x: None, ["expected", "*", "got", "None"]),
        (lambda x: np.asarray(x), ["must be a jax.Array", "output", "numpy.ndarray"]),
        (lambda x: jnp.zeros(8), ["expected P('i',)", "got on cpu:0"]),
        (lambda x: jax.device_put(x, sharded(spec=())), ["P('i',)", "got P()"]),
    ],
)
def test_outputs_must_match_out_specs_fn(log, function, message):
    with raises(*message):
        colocated_python(function).specialize(out_specs_fn=lambda x: x)(on_cpus())


def test_out_specs_fn_must_give_specs_on_the_calls_devices(log):
    x, accelerators = on_cpus(), sharded(jax.devices())
    abstract = NamedSharding(x.sharding.mesh.abstract_mesh, P())
    for wrong in (3, spec_like(x, sharding=None), spec_like(x, sharding=abstract)):
        with raises("out_specs_fn must give specs with shardings"):
            add_one.specialize(out_specs_fn=lambda _, wrong=wrong: wrong)(x)
    with raises("declared outputs must be on", "on the accelerators"):
        add_one.specialize(out_specs_fn=lambda x: spec_like(x, sharding=accelerators))(
            x
        )


def test_an_equivalent_sharding_is_accepted_and_the_declared_one_returned(log):
    x = on_cpus()
    declared = NamedSharding(Mesh(jax.devices("cpu"), ("other",)), P("other"))
    function = add_one.specialize(
        out_specs_fn=lambda x: spec_like(x, sharding=declared)
    )
    assert function(x).sharding == declared


def test_undeclared_outputs_must_stay_on_the_devices_and_keep_their_spec(log):
    x = on_cpus(jax.devices("cpu")[:2])
    with raises("on the call's devices, cpu:0, cpu:1", "output['a']", "on cpu:3"):
        colocated_python(lambda x: {"a": jax.device_put(x, jax.devices()[3])})(x)

    sizes = [4, 8, 8]
    shrinking = colocated_python(lambda x: x[: sizes.pop()])
    shrinking(x), shrinking(x)
    with raises("the first call", "expected float32[8], got float32[4]"):
        shrinking(x)
    assert sizes == [4, 8, 8], "it must run on a copy of its closure"


def test_arrays_may_order_the_calls_devices_freely_and_outputs_use_fewer(log):
    cpus = jax.devices("cpu")
    both = colocated_python(lambda x, y: (x, y, jnp.ones(2))).specialize(devices=cpus)
    x, y, ones = both(on_cpus(), on_cpus(cpus[::-1]))
    assert (x.sharding, y.sharding) == (sharded(), sharded(cpus[::-1]))
    assert x.tolist() == y.tolist() == list(range(8))
    assert ones.devices() == {cpus[0]}


def test_copies_of_a_replicated_output_must_agree(log):
    @colocated_python
    def drifted(x):
        parts = [
            jax.device_put(np.array([[0, 0], [0, i // 3]]), device)
            for i, device in enumerate(jax.devices())
        ]
        return jax.make_array_from_single_device_arrays((2, 2), sharded(spec=()), parts)

    with raises("copies differ", "at [1, 1]", "0 on cpu:0, 1 on cpu:3"):
        drifted(on_cpus())


def test_what_cannot_be_sent_is_refused(log):
    for held in (threading.Lock(), jax.devices("cpu")[0], sharded(jax.devices())):
        with raises("<lambda> cannot be pickled", error=TypeError):
            colocated_python(lambda x, held=held: x)(on_cpus())
        with raises("Counter.add cannot be pickled", error=TypeError):
            RemoteCounter(held).add(on_cpus())


def test_the_codes_own_exception_passes_through(log):
    with pytest.raises(StopIteration):
        colocated_python(lambda x: next(iter(())))(on_cpus())
    assert add_one(on_cpus())[0] == 1


def test_objects_keep_state_and_go_with_their_wrapper(log):
    x = on_cpus()
    first, second = RemoteCounter(10), RemoteCounter(start=20)
    assert not LIVE
    add = first.add.specialize(in_specs=((spec_like(x),), {}), out_specs_fn=lambda x: x)
    assert [add(x)[0], first.add(x)[0], second.add(x)[0]] == [11, 12, 21]
    assert first.peek(on_cpus(size=4))[0] == 12
    del first, second
    assert [counter.count for counter in LIVE] == [12], "`add` still needs it"
    assert add(x)[0] == 13
    del add
    assert not LIVE


def test_objects_survive_the_release_of_idle_clients(log, monkeypatch):
    counter = RemoteCounter()
    counter.add(on_cpus())
    with fake_colocated_python(3):
        pass
    monkeypatch.setattr(device_pool, "MAX_KEPT_CLIENTS", 4)
    with fake_colocated_python(11):
        counts = [count for role, count in device_pool._clients if role != "plain"]
    assert sorted(counts) == [4, 4, 11, 11]
    assert counter.add(on_cpus(jax.devices("cpu")[:2]))[0] == 2


def test_the_log_says_which_calls_would_block(log):
    with raises("no colocated call was made", error=AssertionError):
        log.assert_never_blocked()
    x, counter = on_cpus(), RemoteCounter()
    add_one(x), add_one(x + 1), add_one(on_cpus(size=4))
    counter.add.specialize(out_specs_fn=lambda x: x)(x)
    for _ in range(2):
        counter.add.specialize(devices=jax.devices("cpu"))(x)

    assert [call.blocking for call in log] == [True, False, True, False, True, True]
    assert [call.name for call in log[2:4]] == ["add_one", "Counter.add"]
    assert log[0].devices == tuple(jax.devices("cpu"))
    assert log[0].location.startswith(f"{__file__}:")
    assert repr(log) == "<ColocatedLog: 6 calls, 4 blocking>"
    with raises("4 of 6", "add_one", "test_runtime.py:", error=AssertionError):
        log.assert_never_blocked()
    log.clear()
    add_one(x)
    log.assert_never_blocked()


def test_it_is_real_before_and_after_and_fresh_each_time():
    wrong = add_one.specialize(out_specs_fn=lambda x: spec_like(x, shape=(16,)))
    counter, fake = RemoteCounter(), fake_colocated_python(1)
    before = jax.devices(), jax.local_devices
    assert wrong(on_cpus()).shape == (8,)
    assert counter.add(on_cpus())[0] == 1
    for _ in range(2):
        with fake as log:
            x = on_cpus()
            with raises("expected float32[16]"):
                wrong(x)
            assert [counter.add(x)[0], counter.add(x)[0]] == [1, 2]
        assert [call.blocking for call in log] == [False, True, False]
        assert len(LIVE) == 1
        assert (jax.devices(), jax.local_devices) == before
        assert colocated_cpu_devices(jax.devices()) == jax.devices()
        assert wrong(x).shape == (8,)
    assert counter.add(on_cpus())[0] == 2


@pytest.mark.parametrize("cleared", [False, True])
def test_what_already_ran_outside_is_checked_and_then_real_again(cleared):
    if cleared:  # JAX then no longer lists the cache of plain functions.
        func._CachedColocatedFunctionMaker.JAX_CACHE.cache_clear()
    x, counter = on_cpus(jax.devices()[:1]), RemoteCounter()
    fixed = {"in_specs": ((spec_like(x),), {})}
    no_input = colocated_python(lambda: None).specialize(devices=jax.devices()[:1])
    functions = add_one, add_one.specialize(**fixed), lambda _: no_input()
    functions += counter.add, counter.add.specialize(**fixed)
    for function in functions:
        function(x)
    with fake_colocated_python(1) as log:
        for function in functions:
            with raises("not all this fake's CPU devices", "inside the fake"):
                function(x)
        assert not log
    assert [functions[1](x)[0], functions[3](x)[0], functions[4](x)[0]] == [1, 3, 4]


def test_a_real_object_survives_the_release_of_idle_clients():
    x, counter = on_cpus(jax.devices()[:1]), RemoteCounter()
    assert counter.add(x)[0] == 1
    device_pool._release_idle_clients()
    assert counter.add(x)[0] == 2


def test_nesting_threads_and_other_fakes():
    with fake_colocated_python(4) as outer:
        with fake_colocated_python(2) as inner, faketools.fake_jit():
            assert len(add_one(on_cpus()).devices()) == 2
        with faketools.fake_devices(3):
            assert jax.devices() == jax.devices("cpu") == jax.local_devices()
        counter, x = RemoteCounter(), on_cpus()
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(counter.peek, [x] * 8))
        assert len(LIVE) == 1
        ones = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(4))
        assert ones.devices() == set(jax.devices())
    assert (len(inner), len(outer)) == (1, 8)
    assert not LIVE


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((0,), {}, ValueError, "n_devices must be from 1 to 2048"),
        ((len,), {}, TypeError, "needs parentheses"),
        ((), {"hosts": 3}, ValueError, "3 hosts cannot split 4 devices"),
        ((), {"hosts": -1}, ValueError, "must be from 1 to 64"),
        ((), {"hosts": False}, TypeError, "must be an integer"),
        ((), {"hosts": None}, TypeError, "must be an integer"),
        ((), {"timeout": 5}, ValueError, "only a call on hosts can time out"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with raises(message, error=error):
        fake_colocated_python(*args, **options)


def test_an_accelerator_does_not_pass_for_the_host():
    with fake_colocated_python(2):
        on_cpu = jax.device_put(np.ones(2), jax.devices("cpu")[0])
        on_accelerator = jax.device_put(np.ones(2), jax.devices()[0])
        faketools.assert_tree_is_on_host(on_cpu)
        faketools.assert_tree_is_on_device(on_accelerator, device=jax.devices()[0])
        with pytest.raises(faketools.MisuseError, match="on the accelerators"):
            faketools.assert_tree_is_on_host({"x": on_accelerator})
        with pytest.raises(faketools.MisuseError, match="on the accelerators"):
            faketools.assert_tree_is_on_device(on_accelerator, platform="cpu")
