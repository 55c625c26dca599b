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


def time_of_a_step():
    """Runs on each host, which must all take the same number of steps."""
    sharding = jax.NamedSharding(jax.make_mesh((HOSTS,), ("i",)), jax.P("i"))
    x = jax.make_array_from_process_local_data(sharding, np.ones(1, np.float32))
    total = jax.jit(lambda x: x.sum())
    return min(timeit.repeat(lambda: total(x).block_until_ready(), number=100)) / 100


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
    steps = {
        f"`check_programs={check}`": faketools.run_on_hosts(
            time_of_a_step, hosts=HOSTS, check_programs=check
        )[0]
        for check in (False, True)
    }
    print_ratios("A sum over 2 hosts", steps, "ms", 1e3)
    print()
    calls = {
        "JAX on CPU, unchecked": faketools.fake_devices(8),
        "`hosts=0`": faketools.fake_colocated_python(8),
        "`hosts=2`": faketools.fake_colocated_python(8, hosts=HOSTS),
    }
    times = {name: time_of_a_call(fake) for name, fake in calls.items()}
    print_ratios("A colocated call on 8 devices", times, "ms", 1e3)
