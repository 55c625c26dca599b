"""`fake_colocated_python` with the colocated code in processes of its own."""

import concurrent.futures
import gc
import os
import re
import sys
import threading
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.experimental.colocated_python import (
    colocated_cpu_devices,
    colocated_python,
    colocated_python_class,
)
from jax.sharding import Mesh
from support import run_code

import faketools
from faketools import HostError, fake_colocated_python

pytestmark = pytest.mark.usefixtures("no_child_is_left")

FLAVOUR = "as imported"


def on_cpus(devices=slice(None), spec=("i",)):
    mesh = Mesh(colocated_cpu_devices(jax.devices()[devices]), ("i",))
    return NamedSharding(mesh, P(*spec))


def filled(sharding, value):
    """Each host fills its own part of an array that has one element per device."""
    shape = (sharding.num_devices,)
    part = np.full(sharding.shard_shape(shape), value)
    return jax.make_array_from_callback(shape, sharding, lambda _: part)


def flavour_is_as_imported(x):
    return filled(x.sharding, FLAVOUR == "as imported")


@colocated_python_class
class Stepper:
    def __init__(self, sharding):
        self.sharding, self.steps = sharding, 0
        print("made")

    def step(self):
        self.steps += 1
        return filled(self.sharding, 100 * jax.process_index() + self.steps)

    def fail_on(self, host):
        if jax.process_index() == host:
            raise KeyError("no such shard")

    def __del__(self):
        print("released")


def check_objects_live_on_each_host(log, capfd):
    sharding = on_cpus()
    stepper = Stepper(sharding)
    step = stepper.step.specialize(
        devices=jax.devices("cpu"),
        out_specs_fn=lambda: jax.ShapeDtypeStruct((8,), "int32", sharding=sharding),
    )
    assert step().tolist() == [1, 1, 1, 1, 101, 101, 101, 101]
    assert step().tolist() == [2, 2, 2, 2, 102, 102, 102, 102]
    log.assert_never_blocked()

    with pytest.raises(HostError, match="Stepper.fail_on: host 1 of 2") as caught:
        stepper.fail_on(jax.device_put(1, on_cpus(spec=())))
    assert caught.value.process_index == 1
    assert isinstance(caught.value.__cause__, KeyError)
    assert step().tolist() == [3, 3, 3, 3, 103, 103, 103, 103], "the hosts must go on"
    assert said(capfd) == ["[host 0] made", "[host 1] made"]


def said(capfd):
    return sorted(capfd.readouterr().out.splitlines())


def check_inputs_reach_their_hosts():
    class Summary(typing.NamedTuple):
        total: object
        doubled: object
        key: object

    @colocated_python
    def summarize(x, *, key):
        assert (len(x.addressable_shards), jax.device_count()) == (4, 8)
        return Summary(jnp.sum(x), x * 2, key)

    backwards = slice(None, None, -1)
    x = jax.device_put(np.arange(8), on_cpus(backwards))
    key = jax.device_put(jax.random.key(5), on_cpus(backwards, spec=()))
    result = summarize(x, key=key)
    assert type(result) is Summary
    assert (result.total, result.key) == (28, key)
    assert result.doubled.tolist() == list(range(0, 16, 2))
    assert result.doubled.sharding == x.sharding


def check_only_the_owners_of_the_devices_run():
    @colocated_python
    def where(x):
        print("ran")
        return filled(x.sharding, 10 * jax.process_index() + jax.local_device_count())

    assert where(filled(on_cpus(slice(5, 7)), 0)).tolist() == [14, 14]
    assert where(filled(on_cpus(slice(3, 5)), 0)).tolist() == [4, 14]


def check_outputs_are_held_to_account():
    x, replicated = filled(on_cpus(), 0), on_cpus(spec=())
    with pytest.raises(ValueError, match=r"0 on cpu:0 of host 0, 1 on cpu:4 of host 1"):
        colocated_python(lambda x: filled(replicated, jax.process_index()))(x)
    with pytest.raises(ValueError, match="on host 1 differs from host 0's"):
        colocated_python(lambda x: [x] * jax.process_index())(x)
    with pytest.raises(ValueError, match="expected on cpu:0, got on cpu:4"):
        colocated_python(lambda x: jnp.ones(2))(x)
    with pytest.raises(ValueError, match=r"host 1 .*\n.*int32\[8\], got float32\[8\]"):
        halve = colocated_python(lambda x: x / 2 if jax.process_index() else x)
        halve.specialize(out_specs_fn=lambda x: x)(x)


def check_settings_follow_the_controller():
    def widest(x):
        return filled(x.sharding, 0.1)

    x = filled(on_cpus(), 0)
    with jax.enable_x64(True):
        assert colocated_python(widest)(x).dtype == np.float64
    assert colocated_python(widest)(x).dtype == np.float32


def check_an_uncollected_chexify_failure_fails_the_call():
    @colocated_python
    def unchecked(x):
        check = faketools.chexify(jax.jit(faketools.assert_tree_all_finite))
        check(np.float32([1, np.nan][jax.process_index()]))

    with pytest.raises(HostError, match="host 1 of 2 raised AssertionError.*finite"):
        unchecked(filled(on_cpus(), 0))


def test_eight_devices_on_two_hosts(capfd, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "FLAVOUR", "set in the controller")
    with fake_colocated_python(8, hosts=2) as log:
        check_objects_live_on_each_host(log, capfd)
        gc.collect()  # A traceback has referred to the wrapper.
        assert said(capfd) == ["[host 0] released", "[host 1] released"]
        check_inputs_reach_their_hosts()
        check_only_the_owners_of_the_devices_run()
        assert said(capfd) == ["[host 0] ran", "[host 1] ran", "[host 1] ran"]
        check_outputs_are_held_to_account()
        check_settings_follow_the_controller()
        check_an_uncollected_chexify_failure_fails_the_call()
        assert colocated_python(flavour_is_as_imported)(filled(on_cpus(), 0)).all()

        kept = Stepper(on_cpus()).step.specialize(devices=jax.devices("cpu"))
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            steps = pool.map(lambda _: kept().tolist()[0], range(6))
        assert sorted(steps) == [1, 2, 3, 4, 5, 6]
        assert said(capfd) == ["[host 0] made", "[host 1] made"]
    assert said(capfd) == ["[host 0] released", "[host 1] released"]


def test_a_dead_host_fails_this_call_and_the_next():
    with fake_colocated_python(2, hosts=2, timeout=300):
        x = filled(on_cpus(), 0)
        with pytest.raises(HostError, match="host 1 of 2 exited with code 7"):
            colocated_python(lambda x: os._exit(7) if jax.process_index() else x.sum())(
                x
            )
        with pytest.raises(HostError, match="ended after an earlier failure") as caught:
            colocated_python(lambda x: x)(x)
    assert caught.value.process_index == 1


@pytest.mark.slow
def test_a_call_times_out():
    with fake_colocated_python(1, hosts=1, timeout=0.5):
        wait = colocated_python(lambda: threading.Event().wait())
        with pytest.raises(HostError, match=r"<lambda>: timed out after 0.5 s"):
            wait.specialize(devices=jax.devices("cpu"))()


@pytest.mark.slow
def test_a_fake_that_is_never_stopped_ends_quietly_with_the_program():
    result = run_code("""
        import faketools, jax
        from jax.experimental.colocated_python import colocated_python_class

        @colocated_python_class
        class Reader:
            def read(self): pass
            def __del__(self): print("released")

        faketools.fake_colocated_python(1, hosts=1).start()
        reader = Reader()
        reader.read.specialize(devices=jax.devices("cpu"))()
    """)
    assert result.stdout == "[host 0] released\n"
    # With or without the fake, JAX's own finalizer may run after its modules are gone.
    jaxs_own = r"Exception ignored .*MethodCallerAtBackend.__del__.*\nTraceback"
    assert "Traceback" not in re.sub(jaxs_own, "", result.stderr)
