"""What hosts compute, print and inherit. Each start of hosts checks many things."""

import concurrent.futures
import ctypes
import dataclasses
import functools
import ipaddress
import os
import pickle
import socket
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import multihost_utils
from support import run_python

import faketools
from faketools import HostError, run_on_hosts
from faketools._hosts.pickling import Codec

pytestmark = pytest.mark.usefixtures("no_child_is_left")

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@functools.partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=[])
@dataclasses.dataclass
class Point:
    x: object


@functools.partial(jax.pmap, axis_name="i")
def total(x):
    return jax.lax.psum(x, "i")


def survey():
    index = jax.process_index()
    mesh = jax.make_mesh((4,), ("i",))
    spanning = jax.device_put(np.arange(4), jax.NamedSharding(mesh, jax.P("i")))
    print("whole line\nunfinished", index, end="")
    print("warning", index, file=sys.stderr)
    os.write(1, b"42\nnative \xff\n")
    jax.debug.print("debug {}", jnp.int32(index))
    return {
        "psum": total(np.arange(2) + 2 * index),
        "counts": (index, jax.process_count(), jax.device_count()),
        "local": [device.process_index for device in jax.local_devices()],
        "replicated": jnp.sum(spanning),
        "gathered": multihost_utils.process_allgather(spanning, tiled=True),
        "pytree": jax.tree.map(lambda x: x + 1, Point(index)),
        "key": jax.random.key(index, impl="rbg"),
        "bfloat16": jnp.ones(2, jnp.bfloat16),
    }


def test_two_hosts_of_two_devices(capfd):
    results = run_on_hosts(survey, devices_per_host=2)
    out, err = capfd.readouterr()

    assert len(results) == 2
    for index, result in enumerate(results):
        assert isinstance(result["psum"], np.ndarray)
        assert result["psum"].tolist() == [6, 6]
        assert result["counts"] == (index, 2, 4)
        assert result["local"] == [index, index]
        assert result["replicated"] == 6
        assert result["gathered"].tolist() == [0, 1, 2, 3]
        assert result["pytree"] == Point(index + 1)
        assert result["key"] == jax.random.key(index, impl="rbg")
        assert result["bfloat16"].dtype == jnp.bfloat16
        assert f"[host {index}] warning {index}\n" in err
    lines = ["whole line", "unfinished {0}debug {0}", "42", "native \ufffd"]
    assert sorted(out.splitlines()) == sorted(
        f"[host {index}] {line.format(index)}" for index in (0, 1) for line in lines
    )


def test_a_line_written_during_gloos_greeting_is_kept(capfd):
    def interrupt_a_greeting():
        libc = ctypes.CDLL(None)
        libc.printf(b"[Gloo] Rank 0 is connected to 1")
        os.write(1, b"42\n")
        libc.printf(b" peer ranks. Expected number of connected peer ranks is : 1\n")
        libc.printf(b"unfinished")

    run_on_hosts(interrupt_a_greeting, hosts=1)
    assert capfd.readouterr().out == "[host 0] 42\n[host 0] unfinished\n"


def test_settings_carry_over_and_fakes_do_not(monkeypatch, capfd, tmp_path):
    monkeypatch.setenv("SET_BY_THE_TEST", "yes")
    monkeypatch.setenv("JAX_PARTITION_INDEX", "not a number")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.chdir(tmp_path)
    large = np.arange(1_000_000)

    class Local:
        def cell(self):
            return large

    def look():
        # Each of these is more than a pipe holds.
        print("x" * 200_000, end="")
        names = "disable_jit", "xla_profile_version", "numpy_rank_promotion"
        names += "compilation_cache_dir", "pgle_profiling_runs"
        Local.log = open("log", "w")  # noqa: SIM115
        Local.log.write("never flushed")
        with pytest.raises(RuntimeError, match="a host cannot start hosts"):
            run_on_hosts(int)
        with pytest.raises(Exception, match="Disallowed host-to-device"):
            jnp.sin(np.ones(2))
        # As a test module may do when it is imported.
        faketools.set_n_cpu_devices(7)
        jax.config.update("jax_num_cpu_devices", 7)
        return (
            [getattr(jax.config, f"jax_{name}") for name in names],
            jax.device_put(np.ones(2)),
            (jax.device_count(), jax.config.jax_default_device),
            (os.environ["SET_BY_THE_TEST"], Local(), large + 1),
        )

    with (
        faketools.fake_devices(4),
        faketools.fake_pmap_and_jit(),
        faketools.fake_compilation_cache(),
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.transfer_guard("disallow"),
    ):
        [(settings, ones, devices, rest)] = run_on_hosts(look, hosts=1, timeout=None)

    assert settings == [False, 0, "raise", None, 3]
    assert ones.dtype == np.float64
    assert devices == (1, None)
    assert rest[0] == "yes"
    assert type(rest[1]) is Local
    assert rest[1].cell() is large, "the class was overwritten by the host's copy"
    np.testing.assert_array_equal(rest[2], large + 1)
    assert capfd.readouterr().out == f"[host 0] {'x' * 200_000}\n"
    assert Path("log").read_text() == "never flushed"


def sockets():
    """Returns (state, address, port) for the ends of this process's IP sockets."""
    links = {os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()}
    inodes = {link.rpartition("[")[2][:-1] for link in links if "socket:" in link}
    found = []
    for table in Path("/proc/self/net").glob("[tu][cd]p*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[9] in inodes:
                listens = row[3] == "0A"
                for end in row[1:2] if listens else row[1:3]:
                    words, port = end.split(":")
                    packed = np.frombuffer(bytes.fromhex(words), ">u4").astype("=u4")
                    address = ipaddress.ip_address(packed.tobytes())
                    address = getattr(address, "ipv4_mapped", None) or address
                    found.append((listens, str(address), int(port, 16)))
    return found


@pytest.mark.slow
@linux_only
def test_clusters_side_by_side_use_only_loopback(monkeypatch):
    # A proxy of our own that never answers: a host that used it would not start.
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.delenv("no_proxy", raising=False)
        before = set(sockets())

        def cluster(value):
            return run_on_hosts(lambda: (total(np.array([value])).item(), sockets()))

        with concurrent.futures.ThreadPoolExecutor() as pool:
            clusters = list(pool.map(cluster, [1, 10]))
        assert set(sockets()) == before

    assert [[value for value, _ in hosts] for hosts in clusters] == [[2, 2], [20, 20]]
    ends = [end for hosts in clusters for _, found in hosts for end in found]
    assert {address for _, address, _ in ends} == {"127.0.0.1"}
    # In each cluster: the coordinator, and gloo on both hosts.
    assert len({port for listens, _, port in ends if listens}) == 6


PYTEST_MODULE = """
    import faketools, jax, pytest
    from {helper} import double

    faketools.set_n_cpu_devices(3)
    jax.config.update("jax_enable_x64", True)

    def check():
        assert not jax.config.jax_enable_x64
        count = double(jax.device_count())
        assert count == 5

    def test_it():
        jax.config.update("jax_enable_x64", False)
        with pytest.raises(faketools.HostError, match="assert 2 == 5"):
            faketools.run_on_hosts(check, hosts=1)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "helper"), [("prepend", "helper"), ("importlib", ".helper")]
)
def test_function_of_a_pytest_module(mode, helper, tmp_path):
    folder = tmp_path / "suite" / "unit"
    folder.mkdir(parents=True)
    (folder / "helper.py").write_text("def double(x): return 2 * x")
    module = textwrap.dedent(PYTEST_MODULE.format(helper=helper))
    (folder / "test_user.py").write_text(module)
    (tmp_path / "pytest.ini").write_text(f"[pytest]\naddopts = --import-mode={mode}")
    # With -P, no entry of sys.path leads to the module in importlib mode.
    arguments = "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider"
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "1 passed" in run_python(*arguments, cwd=tmp_path, env=env).stdout


@pytest.mark.slow
def test_method_of_an_absltest_script(tmp_path):
    script = """
        import faketools, jax
        from absl.testing import absltest, parameterized

        class Refused(Exception):
            pass

        class Test(parameterized.TestCase):
            def setUp(self):
                super().setUp()
                self.count = 1
                self.create_tempdir()

            @parameterized.parameters([7])
            def test_it(self, code):
                def on_host():
                    self.assertLen(jax.devices(), self.count)
                    raise Refused(code)

                with self.assertRaises(faketools.HostError) as caught:
                    faketools.run_on_hosts(on_host, hosts=1)
                self.assertIs(type(caught.exception.__cause__), Refused)
                self.assertIn("raise Refused(code)", caught.exception.remote_traceback)

        absltest.main()
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    result = run_python(tmp_path / "script.py", env={"TEST_TMPDIR": str(tmp_path)})
    assert "Ran 1 test" in result.stderr


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (3, {}, TypeError, "fn must be a function"),
        (lambda index: 0, {}, TypeError, "no arguments.*'index'"),
        (coroutine, {}, TypeError, "async or generator"),
        (lambda: (yield), {}, TypeError, "async or generator"),
        (int, {"hosts": 0}, ValueError, "hosts must be from 1 to 64"),
        (int, {"hosts": 2.0}, TypeError, "hosts must be an integer"),
        (int, {"devices_per_host": 2049}, ValueError, "devices_per_host must be"),
        (int, {"timeout": 0}, ValueError, "timeout must be positive"),
        (int, {"timeout": float("nan")}, ValueError, "timeout must be positive"),
        (int, {"timeout": "1"}, TypeError, "timeout must be a number"),
        (functools.partial(str, threading.Lock()), {}, TypeError, "pickled.*lock"),
    ],
)
def test_bad_arguments_start_nothing(fn, options, error, message, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises(error, match=message):
        run_on_hosts(fn, **options)


def test_arrays_cross_exactly_whatever_the_settings():
    with jax.enable_x64(True):
        sent = [jnp.float64(0.1), jnp.asarray(2), jnp.ones(2, jnp.bfloat16)]
    key = jax.random.key(3, impl="rbg")
    parent, host = Codec(), Codec(on_host=True)
    with jax.enable_x64(False), jax.transfer_guard("disallow_explicit"):
        *received, received_key = host.loads(parent.dumps([*sent, key]))
        *returned, returned_key = parent.loads(host.dumps([*received, received_key]))
    assert [x.weak_type for x in received] == [False, True, False]
    for original, copy in zip(sent, returned, strict=True):
        np.testing.assert_array_equal(copy, np.asarray(original), strict=True)
    assert returned_key == key


def test_the_parents_mesh_cannot_be_sent():
    mesh = jax.make_mesh((1,), ("i",))
    with pytest.raises(TypeError, match="from jax.devices.. on the host"):
        run_on_hosts(lambda: mesh)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    for use in (lambda: run_on_hosts(int), faketools.fake_colocated_python):
        with pytest.raises(ModuleNotFoundError, match=r"faketools\[hosts\]"):
            use()


def test_the_error_can_be_pickled():
    copy = pickle.loads(pickle.dumps(HostError("message", 3, "trace")))
    assert (str(copy), copy.process_index, copy.remote_traceback) == (
        "message",
        3,
        "trace",
    )
