"""What it costs to start hosts, against bare processes that join `jax.distributed`."""

import os
import socket
import subprocess
import sys
import timeit

import jax
import numpy as np
from jax.experimental import colocated_python
from timing import best_times, describe_machine, print_table

import faketools

HOSTS = 2
# It starts no backend, since JAX's own gloo would listen beyond loopback. And no
# host connects before host 0 listens, since gRPC would then idle for a second.
BARE = """
import socket, sys, time, jax
port, hosts, index = map(int, sys.argv[1:])
jax.config.update("jax_check_proxy_envs", False)
while index:
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            break
    time.sleep(0.01)
jax.distributed.initialize(
    coordinator_address=f"127.0.0.1:{port}",
    coordinator_bind_address=f"127.0.0.1:{port}",
    num_processes=hosts,
    process_id=index,
    local_device_ids=[0],
    cluster_detection_method="deactivate",
    initialization_timeout=60,
)
"""


def bare_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "no_grpc_proxy": "127.0.0.1"}
    command = [sys.executable, "-c", BARE, str(port), str(HOSTS)]
    processes = [subprocess.Popen([*command, str(i)], env=env) for i in range(HOSTS)]
    assert [process.wait() for process in processes] == [0] * HOSTS


def run_on_hosts():
    assert faketools.run_on_hosts(jax.device_count, hosts=HOSTS) == [HOSTS] * HOSTS


def enter_colocated_fake():
    with faketools.fake_colocated_python(8, hosts=HOSTS):
        pass


def time_of_a_call(fake):
    with fake:
        mesh = jax.sharding.Mesh(jax.devices(), ("i",))
        sharding = jax.NamedSharding(
            colocated_python.colocated_cpu_devices(mesh), jax.P("i")
        )
        x = jax.device_put(np.ones((64, 128), np.float32), sharding)
        double = colocated_python.colocated_python(lambda x: x * 2)
        return best_times({"call": lambda: double(x).block_until_ready()})["call"]


def times_of_steps():
    """Runs on each host, which must all take the same number of steps."""
    mesh = jax.sharding.Mesh(jax.devices(), ("i",))
    rows, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("i"), jax.P()))
    x = jax.make_array_from_process_local_data(rows, np.ones((256, 256), np.float32))
    weights = [jax.device_put(np.eye(256, dtype=np.float32), whole) for _ in range(8)]

    def loss(weights, x):
        for w in weights:
            x = jax.numpy.tanh(x @ w)
        return x.mean()

    total, gradient = jax.jit(lambda x: x[:, 0].sum()), jax.jit(jax.grad(loss))

    def seconds(step, number, repeat):
        def wait():
            jax.block_until_ready(step())

        return min(timeit.repeat(wait, number=number, repeat=repeat)) / number

    return {
        "A sum over 2 hosts": seconds(lambda: total(x), 100, 5),
        "An MLP's gradient, first call": seconds(lambda: gradient(weights, x), 1, 1),
        "An MLP's gradient, later calls": seconds(lambda: gradient(weights, x), 10, 5),
    }


def print_ratios(header, times, unit, scale):
    baseline = next(iter(times.values()))
    print_table(
        [header, unit, "Ratio"],
        [
            [name, f"{t * scale:.2f}", f"{t / baseline:.2f}"]
            for name, t in times.items()
        ],
    )


if __name__ == "__main__":
    print(describe_machine(), end="\n\n")
    starts = {
        "Bare processes": bare_processes,
        "`run_on_hosts`": run_on_hosts,
        "`fake_colocated_python(8, hosts=2)`": enter_colocated_fake,
    }
    print_ratios("Start and end 2 hosts", best_times(starts, rounds=5), "Seconds", 1)
    print()
    unchecked, checked = (
        faketools.run_on_hosts(times_of_steps, hosts=HOSTS, check_programs=check)[0]
        for check in (False, True)
    )
    print_table(
        ["The check of programs", "Off, ms", "On (the default), ms", "Ratio"],
        [
            [name, f"{t * 1e3:.2f}", f"{on * 1e3:.2f}", f"{on / t:.2f}"]
            for (name, t), on in zip(unchecked.items(), checked.values(), strict=True)
        ],
    )
    print()
    calls = {
        "JAX on CPU, unchecked": faketools.fake_devices(8),
        "`hosts=0`": faketools.fake_colocated_python(8),
        "`hosts=2`": faketools.fake_colocated_python(8, hosts=HOSTS),
    }
    times = {name: time_of_a_call(fake) for name, fake in calls.items()}
    print_ratios("A colocated call on 8 devices", times, "ms", 1e3)
