"""What happens to hosts in a long run: preemption, and threads that race."""

import asyncio
import concurrent.futures
import itertools
import os
import signal
import sys
import threading
import time

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from support import run_code

import faketools as ft

pytestmark = [pytest.mark.usefixtures("no_child_is_left"), pytest.mark.slow]

total = jax.jit(lambda x: x.sum())


def ones():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
    return jax.make_array_from_process_local_data(sharding, np.ones(1, "f"))


def steps_with_a_notice(x):
    for step in itertools.count():
        total(x).block_until_ready()
        if (step, jax.process_index()) == (2, 1):
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.02)
        yield step


def test_hosts_agree_on_a_step_and_one_fails_while_the_other_saves(tmp_path):
    def train():
        for step in steps_with_a_notice(ones()):
            if multihost_utils.reached_preemption_sync_point(step):
                time.sleep(1 - jax.process_index())
                (tmp_path / str(jax.process_index())).write_text(str(step))
                sys.exit(143 * jax.process_index())

    with pytest.raises(ft.HostError, match="host 1 of 2 raised SystemExit: 143"):
        ft.run_on_hosts(train)
    first, second = (int(path.read_text()) for path in tmp_path.iterdir())
    assert first == second >= 2


def test_orbax_saves_on_preemption_and_the_hosts_exit(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")

    def train():
        options = ocp.CheckpointManagerOptions(save_interval_steps=10**6)
        x = ones()
        with ocp.CheckpointManager(tmp_path, options=options) as manager:
            for step in steps_with_a_notice(x):
                manager.save(step, args=ocp.args.StandardSave({"x": x}))
                if manager.reached_preemption(step):
                    manager.wait_until_finished()
                    sys.exit()

    assert ft.run_on_hosts(train, timeout=120) == [None, None]
    first, last = sorted(int(path.name) for path in tmp_path.iterdir())
    assert first == 0 and last >= 2


def test_a_logger_races_even_when_it_happens_to_be_first():
    def log(x):
        total(x).block_until_ready()

    def train():
        x = ones()
        total(x)
        for wait in threading.Thread.join, lambda _: time.sleep(0.3):
            logger = threading.Thread(target=log, args=[x], name="logger")
            logger.start()
            wait(logger)
            total(x)

    with pytest.raises(ft.HostError) as caught:
        ft.run_on_hosts(train)
    headline, *rows = str(caught.value).splitlines()[:3]
    assert headline.endswith("launches multi-host programs from two threads at once")
    lines = log.__code__.co_firstlineno + 1, train.__code__.co_firstlineno + 7
    assert {" ".join(row.split()) for row in rows} == {
        f"thread 'logger' jit(<lambda>) test_long_runs.py:{lines[0]} in log",
        f"thread 'MainThread' jit(<lambda>) test_long_runs.py:{lines[1]} in train",
    }


def test_threads_that_are_waited_for_do_not_race_and_precision_is_carried_over():
    def train():
        x = ones()
        found = [total(x)]
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            for _ in range(2):
                found += [pool.submit(total, x).result(), total(x)]
            pool.submit(total, x)
        found += [total(x), asyncio.run(asyncio.to_thread(total, x)), total(x)]
        near_one = np.full((16, 16), 1 + 2**-9, "f")
        return {*map(float, found)}, float(jax.numpy.dot(near_one, np.eye(16)).max())

    with ft.fake_precision("tpu"):
        assert ft.run_on_hosts(train) == [({2}, 1)] * 2


def test_tasks_share_a_thread_by_luck_unless_the_pool_has_only_one():
    run_code("""
        import concurrent.futures
        from faketools._hosts import thread_order

        thread_order.follow_threads()
        for workers, known in (1, 7), (2, 0):
            pool = concurrent.futures.ThreadPoolExecutor(workers)
            concurrent.futures.wait([pool.submit(thread_order.learn_of_launch, 7)])
            second = pool.submit(thread_order.known_launch)
            concurrent.futures.wait([second])
            assert second._result == known
    """)
