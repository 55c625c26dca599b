"""Each way for a host or its parent to fail: who is blamed, and what is left."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import textwrap
import threading
import time
import types

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

from faketools import HostError, assert_tree_all_finite, chexify, run_on_hosts
from faketools._hosts import failures
from faketools._hosts.pickling import Codec
from faketools._hosts.process import _Output
from faketools._hosts.protocol import Raised

pytestmark = pytest.mark.usefixtures("no_child_is_left")

# Were a failure missed, the test would end in this time-out, with another message.
LONG = 300


class BadBatchError(Exception):
    def __init__(self, step, *, reason):
        super().__init__(f"step {step}: {reason}")
        self.step = step


def meet():
    multihost_utils.process_allgather(np.ones(1))


def failure(culprit, action, **options):
    """One host does `action` while the others wait for it in a collective."""

    def on_host():
        meet()
        if jax.process_index() == culprit:
            action()
        meet()

    with pytest.raises(HostError) as caught:
        run_on_hosts(on_host, timeout=LONG, **options)
    assert caught.value.process_index == culprit
    return caught.value


def test_a_host_raises():
    def load():
        try:
            {}["label"]
        except KeyError as error:
            raise BadBatchError(3, reason="no label") from error

    error = failure(1, load)
    assert str(error).startswith("run_on_hosts: host 1 of 2 raised ")
    assert error.remote_traceback in str(error)
    assert 'raise BadBatchError(3, reason="no label")' in error.remote_traceback
    assert "KeyError: 'label'" in error.remote_traceback
    assert f'File "{__file__}"' in error.remote_traceback
    assert "worker.py" not in error.remote_traceback
    assert "host 0 was at test_failures.py" in str(error)
    assert type(error.__cause__) is BadBatchError
    assert (str(error.__cause__), error.__cause__.step) == ("step 3: no label", 3)


def test_the_coordinator_exits():
    def leave():
        print("last words", file=sys.stderr)
        os._exit(0)

    error = failure(0, leave)
    assert "host 0 of 2 exited with code 0" in str(error)
    assert "last words" in str(error)
    assert error.__cause__ is None


@pytest.mark.slow
def test_a_host_is_killed_and_its_children_go_too(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")

    def die():
        subprocess.Popen(["sleep", str(LONG)], stdout=os.open(fifo, os.O_WRONLY))
        os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(LONG)

    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as held_by_child:
        error = failure(2, die, hosts=3)
        assert select.select([held_by_child], [], [], 60)[0]
    assert "host 2 of 3 was killed by SIGKILL" in str(error)


def test_a_crash_shows_its_line():
    def crash():
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(signal.SIGSEGV)

    error = failure(0, crash, hosts=1)
    assert "was killed by SIGSEGV" in str(error)
    assert error.remote_traceback.endswith("signal.raise_signal(signal.SIGSEGV)")


def test_sys_exit_is_a_failure():
    error = failure(0, lambda: sys.exit(0), hosts=1)
    assert (type(error.__cause__), error.__cause__.code) == (SystemExit, 0)


def test_a_chexify_failure_that_nothing_collected():
    def unchecked():
        chexify(jax.jit(assert_tree_all_finite))(np.float32("nan"))

    with pytest.raises(HostError, match="raised AssertionError.*not finite") as caught:
        run_on_hosts(unchecked, hosts=1)
    assert isinstance(caught.value.__cause__, AssertionError)


def test_a_result_that_spans_hosts_is_refused():
    def spanning():
        sharding = jax.NamedSharding(jax.make_mesh((2,), ("i",)), jax.P("i"))
        return jax.make_array_from_process_local_data(sharding, np.ones(1, "int8"))

    with pytest.raises(HostError, match=r"other hosts hold parts of the int8\[2\]"):
        run_on_hosts(spanning)


def test_a_result_cannot_hold_devices():
    with pytest.raises(HostError, match="result of host 0.*Return device ids"):
        run_on_hosts(jax.devices, hosts=1)


@pytest.mark.slow
def test_a_time_out_shows_where_each_host_was():
    def hold_the_gil():
        ctypes.PyDLL(None).pause()
        hold_the_gil()

    def on_host():
        if jax.process_index() == 1:
            hold_the_gil()
        elif jax.process_index() == 2:
            threading.Event().wait()

    with pytest.raises(HostError, match="timed out after 2.5 s") as caught:
        run_on_hosts(on_host, hosts=3, timeout=2.5)
    lines = str(caught.value).splitlines()
    assert lines[1] == "  host 0 had returned"
    assert lines[2].startswith("  host 1 was at test_failures.py:")
    assert " in hold_the_gil: " in lines[2]
    assert lines[3].endswith(" in on_host: threading.Event().wait()")
    assert caught.value.process_index == 1
    assert "in hold_the_gil" in caught.value.remote_traceback
    assert isinstance(caught.value.__cause__, TimeoutError)


def test_a_host_that_cannot_start(monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_X64", "perhaps")
    with pytest.raises(HostError, match="(?s)could not start.*code 1.*'perhaps'"):
        run_on_hosts(int)


PARENT = """
    import ctypes, os, subprocess, sys, faketools

    def on_host(fifo=sys.argv[1]):
        held = os.open(fifo, os.O_WRONLY)
        subprocess.Popen(["sleep", "300"], stdout=held)
        print("running")
        while True:
            ctypes.PyDLL(None).pause()  # No other thread of the host can run.

    try:
        faketools.run_on_hosts(on_host, hosts=1, timeout=300)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
        sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, it needs the GIL")
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
def test_no_process_outlives_an_interrupted_parent(how, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    # A shell starts a background job with Ctrl-C ignored.
    program = "import signal; signal.signal(2, signal.default_int_handler)"
    command = [sys.executable, "-c", program + textwrap.dedent(PARENT), fifo]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        held = stack.enter_context(open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)))
        parent = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        stack.callback(parent.kill)
        assert parent.stdout.readline() == "[host 0] running\n"
        assert not select.select([held], [], [], 0)[0]
        parent.send_signal(how)
        # The end of the file comes when the host and its child have both gone.
        assert select.select([held], [], [], 60)[0]
        if how == signal.SIGINT:
            assert parent.stdout.readline() == "interrupted\n"


def raised(when, summary="ValueError: bad"):
    return {"reply": Raised([], "", summary, when), "ended_at": None, "exit_code": None}


def died(when, code):
    return {"reply": None, "ended_at": when, "exit_code": code}


RUNNING = {"reply": None, "ended_at": None, "exit_code": None}
LOST = "JaxRuntimeError: Gloo all-reduce failed: Connection closed by peer"


@pytest.mark.parametrize(
    ("states", "blamed"),
    [
        ([raised(2), raised(1), RUNNING], 1),
        ([raised(1), died(2, 1)], 0),
        ([raised(2), died(1, 1)], 1),
        ([raised(1, LOST), died(2, -signal.SIGKILL)], 1),
        ([raised(1, LOST), died(2, -signal.SIGABRT)], 1),
        ([died(2, -signal.SIGKILL), died(1, -signal.SIGABRT)], 0),
        ([raised(1, LOST), raised(2)], 0),
    ],
)
def test_the_cause_is_blamed_even_if_a_symptom_is_seen_first(states, blamed):
    hosts = [types.SimpleNamespace(index=i, **s) for i, s in enumerate(states)]
    assert failures.first_to_fail(hosts).index == blamed


def test_an_exception_that_cannot_be_pickled_keeps_its_type_and_text():
    error = BadBatchError(3, reason="no label")
    error.lock = threading.Lock()
    report = Raised(Codec(on_host=True).dumps_exception(error), "", "", 0)
    copy = failures._exception(report, Codec())
    assert (type(copy), str(copy)) == (BadBatchError, "step 3: no label")


def test_gloos_greetings_are_dropped_however_they_interleave(capsys):
    output = _Output(0, "stdout", native=True)
    rest = b" peer ranks. Expected number of connected peer ranks is : "
    text = b"[Gloo] Rank [Gloo] Rank 01 is connected to  is connected to 3%b3\n" % rest
    for byte in text + b"3%b3\n7\n\nmine" % rest:
        output.feed(bytes([byte]))
    output.flush()
    assert capsys.readouterr().out == "[host 0] 7\n[host 0] \n[host 0] mine\n"
