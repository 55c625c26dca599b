"""Hosts that run different programs, and hosts that return too early."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import multihost_utils

import faketools as ft
from faketools._hosts import launch_checks, program_text
from faketools._hosts.process import Host
from faketools._hosts.protocol import Launch, Program, Returned, framed

pytestmark = pytest.mark.usefixtures("no_child_is_left")


def split(value, devices=None):
    mesh = jax.sharding.Mesh(devices or jax.devices(), "d")
    sharding = jax.NamedSharding(mesh, P("d"))
    return jax.make_array_from_callback(value.shape, sharding, lambda i: value[i])


@jax.jit
def total(x):
    return x.sum()


def failure(fn, **options):
    with pytest.raises(ft.HostError) as caught:
        ft.run_on_hosts(fn, timeout=120, **options)
    return caught.value


def test_a_size_that_differs():
    def on_host():
        rows = 41 if jax.process_index() == 1 else 37
        table = np.ones((rows, 4), "f")
        jax.jit(lambda t, x: t.sum() + x.sum())(table, split(np.ones(6, "f")))

    error = failure(on_host, hosts=3)
    lines = str(error).splitlines()
    assert lines[0] == "run_on_hosts: the hosts disagree on multi-host program 1"
    line = on_host.__code__.co_firstlineno + 3
    assert lines[1].endswith(f"test_check_programs.py:{line} in on_host")
    assert lines[2:5] == [
        "The first difference is in argument 0:",
        "  hosts 0, 2  f32[37,4]",
        "  host 1      f32[41,4]",
    ]
    assert error.process_index == 1
    assert "in on_host" in error.remote_traceback
    assert "launch_reports" not in error.remote_traceback


def test_a_constant_that_differs():
    def on_host():
        table = np.arange(
            2000, dtype="f"
        )  # Too large for newer JAX to put in the text.
        table[50] += jax.process_index()
        jax.jit(lambda x: x.sum() * table)(split(np.ones(2, "f")))

    assert "disagree on multi-host program 1" in str(failure(on_host))


@pytest.mark.slow
def test_a_number_that_differs():
    def on_host():
        step = jax.jit(lambda x, rate, unused: x.sum() * rate)
        step(split(np.ones(2, "f")), 0.5, jax.process_index())
        step(split(np.ones(2, "f")), 0.5 + jax.process_index(), 0)

    lines = str(failure(on_host)).splitlines()
    assert lines[0].endswith("multi-host program 2")
    assert "the value of argument 1" in lines[2]
    assert lines[3:5] == ["  host 0  0.5", "  host 1  1.5"]


@pytest.mark.slow
def test_checks_of_training_see_the_shards_of_all_hosts():
    def on_host():
        x = split(np.float32([0, 2]))
        ft.assert_gradients_flow(lambda w, x: (w * x).sum(), x, x)
        ft.assert_equivalent(jax.jit(lambda x: x + x, donate_argnums=0), x.__add__, x)
        with pytest.raises(AssertionError, match=r"at \[1\]: 4.0 vs 6.0"):
            ft.assert_equivalent(lambda x: 2 * x, lambda x: 3 * x, x)
        return "checked"

    assert ft.run_on_hosts(on_host, timeout=120) == ["checked"] * 2


@pytest.mark.slow
def test_all_is_well_until_an_order_differs(tmp_path):
    def step(x):
        for name in ["sin", "cos"][:: -1 if jax.process_index() else 1]:
            x = getattr(jnp, name)(x)
        return x.sum()

    def on_host():
        x = split(np.arange(4, dtype="f"))
        found = [total(x)]
        # A call from another line, and a program of one host, are no fault.
        if jax.process_index() == 0:
            total(x)
            jnp.ones(3).sum()
        else:
            total(x)
        with jax.no_tracing():
            found.append(total(x))
            with pytest.raises(RuntimeError, match="no_tracing"):
                jax.jit(lambda x: x)(x)
        found.append(total.lower(x).compile()(x))
        found.append(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.full(1, 3.0))[0])
        jax.jit(lambda x: jax.debug.callback(id, x.sum()))(x)
        jax.jit(lambda x: jax.random.split(jax.random.key(x.sum().astype(int))))(x)
        multihost_utils.sync_global_devices("well")
        ft.assert_hosts_agree(found)
        (tmp_path / str(jax.process_index())).write_text(str(list(map(int, found))))
        jax.jit(step)(x)

    text = str(failure(on_host))
    written = [path.read_text() for path in tmp_path.iterdir()]
    assert written == ["[6, 6, 6, 6]"] * 2, text
    source = f"(from test_check_programs.py:{step.__code__.co_firstlineno + 2})"
    assert f"host 0  %0 = stablehlo.sine %arg0 : f32[4]  {source}" in text
    assert f"host 1  %0 = stablehlo.cosine %arg0 : f32[4]  {source}" in text


@pytest.mark.slow
@pytest.mark.parametrize("check_programs", [False, True])
def test_a_host_runs_out_of_steps(check_programs):
    def on_host():
        x = split(np.ones(2, "f"))
        for _ in range(3 + jax.process_index()):
            float(total(x))

    error = failure(on_host, check_programs=check_programs)
    headline, row, _ = str(error).splitlines()
    assert headline == (
        "run_on_hosts: host 0 has returned while host 1 waits in multi-host program 4"
    )
    assert row.split()[:3] == ["host", "1", "jit(total)"]
    assert error.process_index == 1
    assert "float(total(x))" in error.remote_traceback


@pytest.mark.slow
def test_a_host_skips_the_first_collective():
    def on_host():
        if jax.process_index() == 0:
            multihost_utils.sync_global_devices("saved")

    assert "host 1 has returned while host 0 waits" in str(
        failure(on_host, check_programs=False)
    )


@pytest.mark.slow
def test_without_the_check_a_host_may_be_slow_or_compute_alone():
    def on_host():
        x, index = split(np.ones(2, "f")), jax.process_index()
        if index == 0:
            (x + 1).block_until_ready()
        time.sleep(3 * index)
        result = total(x)
        time.sleep(1 - index)
        return float(result)

    assert ft.run_on_hosts(on_host, check_programs=False) == [2, 2]


@pytest.mark.slow
def test_one_program_traced_from_two_lines_never_hangs():
    def on_host():
        x = split(np.ones(2, "f"))
        if jax.process_index() == 0:
            return float(total(x))
        return float(total(x))

    if not (0, 12) <= jax.__version_info__ < (0, 12, 2):
        assert ft.run_on_hosts(on_host) == [2, 2]
    else:
        text = str(failure(on_host))
        assert "the lines from which it was first called" in text


@pytest.mark.slow
def test_one_program_on_two_arrays():
    def on_host():
        x = split(np.ones(2, "f"))
        pair = jax.jit(lambda x: (x + 1, x + 2))(x)
        total(pair[jax.process_index()])

    assert str(failure(on_host)).splitlines()[2:5] == [
        "The first difference is in which array is argument 0:",
        "  host 0  result 0 of multi-host program 1 on hosts 0, 1",
        "  host 1  result 1 of multi-host program 1 on hosts 0, 1",
    ]


@pytest.mark.slow
def test_programs_that_were_deserialized():
    def on_host():
        from jax.experimental import serialize_executable as stored

        x, index = split(np.ones(2, "f")), jax.process_index()
        for factor in 2, 3 + index:
            step = jax.jit(lambda x, factor=factor: x * factor).lower(x).compile()
            if index:
                step = stored.deserialize_and_load(*stored.serialize(step))
            step(x)

    text = str(failure(on_host))
    assert "multi-host program 2" in text and "in the compiled program:" in text


def test_the_option_is_checked():
    with pytest.raises(TypeError, match="check_programs must be True or False"):
        ft.run_on_hosts(int, check_programs="yes")


def host(index, group=None, lines=("a",)):
    """The parent's view of a host that asks to start a program on `group`."""
    made = Host(index, selector=None)
    made.busy = True
    if group:
        program = Program({"the function": "f"}, list(lines), [])
        made._receive(framed(Launch(group, 1, "f", "train.py:1", 0, program)))
    return made


def test_hosts_may_wait_for_one_that_is_busy_with_others():
    assert not launch_checks.conflict([host(0, (0, 1)), host(1, (1, 2)), host(2)])


@pytest.mark.parametrize(
    "groups",
    [[(0, 1), (1, 2), (0, 2)], [(0, 1), (0, 1, 2), None]],
    ids=["ring", "pair"],
)
def test_hosts_that_wait_on_different_meshes(groups):
    found = launch_checks.conflict([host(*each) for each in enumerate(groups)])
    assert "The first difference is in the hosts that it spans:" in found.lines


def test_a_host_outside_the_mesh_may_return():
    hosts = [host(0, (0, 1)), host(1), host(2)]
    hosts[2]._receive(framed(Returned(b"")))
    assert not launch_checks.conflict(hosts)
    hosts[1]._receive(framed(Returned(b"")))
    assert "host 1 has returned" in launch_checks.conflict(hosts).lines[0]


def test_large_constants_that_differ_in_the_middle():
    texts = (f'%c = dense<"{"0" * 5000}{i}{"0" * 5000}">' for i in (1, 2))
    hosts = [
        host(i, (0, 1), [program_text._readable(text)]) for i, text in enumerate(texts)
    ]
    ours, theirs = (row[8:] for row in launch_checks.conflict(hosts).lines[-3:-1])
    assert ours != theirs
    assert len(ours) < 300
