"""What a dry run does to its process and its machine: nothing."""

import io
import os
import shutil
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import pytest
from support import run_code, run_python

import faketools as ft
from faketools._pod import progress

KINDS = [
    pytest.param("v5e-16", "cpu", id="cpu"),
    pytest.param("h100-16", "cpu", id="cpu-beside-cuda", marks=pytest.mark.gpu),
    pytest.param("v5e-16", "tpu", id="tpu", marks=pytest.mark.tpu),
    pytest.param("h100-16", "gpu", id="gpu", marks=pytest.mark.gpu),
]
DRY_RUN = """
import os, sys
import jax, jax.numpy as jnp, faketools
from jax._src import xla_bridge

jax.config.update("jax_compilation_cache_dir", "cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

def state():
    lines = open("/proc/self/status").readlines()
    return dict(os.environ), [x for x in lines if x.startswith(("SigIgn", "SigCgt"))]

before = state()
with faketools.fake_pod(sys.argv[1], compiler=sys.argv[2]):
    jax.distributed.initialize()
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    jnp.ones(16, device=rows).sum()
    assert xla_bridge._backend_errors == {}
assert state() == before
assert not xla_bridge.backends_are_initialized()
"""


@pytest.mark.parametrize(("name", "compiler"), KINDS)
def test_it_is_silent_starts_no_backend_and_leaves_no_trace(name, compiler, tmp_path):
    settings = {"JAX_PLATFORMS": "", "TMPDIR": str(tmp_path), "HOME": str(tmp_path)}
    result = run_code(DRY_RUN, name, compiler, env=settings, cwd=tmp_path)
    # Some releases of libtpu print a tip as soon as JAX imports them.
    without = run_code("import jax", env=settings, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("", without.stderr)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("name", "compiler"), KINDS)
def test_it_opens_no_connection_and_no_lock_file(name, compiler, tmp_path):
    """This only watches. The child inherits TPU_SKIP_MDS_QUERY=1 from the suite."""
    watch = ["strace", "--follow-forks", "--seccomp-bpf", f"--output={tmp_path}/calls"]
    if not shutil.which("strace") or subprocess.run([*watch, "true"]).returncode:
        pytest.skip("Needs strace.")
    calls = "--trace=connect,sendto,sendmsg,sendmmsg,bind,openat,mkdir"
    command = [*watch, calls, sys.executable, "-c", DRY_RUN, name, compiler]
    subprocess.run(command, check=True, cwd=tmp_path, timeout=300)
    seen = (tmp_path / "calls").read_text()
    assert {"tpu": "libtpu.so", "gpu": "xla_cuda_plugin.so", "cpu": "jaxlib"}[
        compiler
    ] in seen
    for unwanted in "AF_INET", "libtpu_lockfile", "tpu_logs":
        assert unwanted not in seen


def test_libtpu_is_told_not_to_ask_the_cloud_before_it_loads(monkeypatch):
    """libtpu itself is replaced here, and never sees the changed environment."""
    seen = {}

    def load(*args, **kwargs):
        seen.update(os.environ)
        raise InterruptedError

    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", load)
    monkeypatch.setattr("jax._src.xla_bridge.get_tpu_library_path", lambda: "libtpu.so")
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    with pytest.raises(InterruptedError), ft.fake_pod("v4-2", slices=7):
        pass
    assert seen["TPU_SKIP_MDS_QUERY"] == "1"
    assert "TPU_SKIP_MDS_QUERY" not in os.environ


@pytest.mark.parametrize(("name", "extra"), [("v4-2", "tpu"), ("b200-4", "gpu")])
def test_a_missing_compiler_says_what_to_install(name, extra, monkeypatch):
    monkeypatch.setattr("jax._src.xla_bridge.get_tpu_library_path", lambda: None)
    monkeypatch.setattr("pkgutil.iter_modules", lambda _: [])
    with pytest.raises(ImportError, match=rf"faketools\[{extra}\].*compiler='cpu'"):
        ft.fake_pod(name).start()
    assert jax.default_backend() == "cpu"


def test_jax_is_as_it_was_afterwards_even_after_an_error(pod_of):
    platform = jax.jit(lambda x: x + (jax.default_backend() == "cpu"))
    devices = jax.devices()
    assert platform(1) == 2
    with pytest.raises(KeyError), pod_of(16):
        assert platform(1) == 1
        with jax.default_device(jax.devices("cpu")[0]):
            assert jnp.ones(2**20).sum() == 2**20
        raise KeyError
    assert (jax.devices(), jax.process_count()) == (devices, 1)
    assert platform(1).device == devices[0]
    assert platform(1) == 2


@pytest.mark.gpu
def test_a_plugin_is_loaded_only_for_its_compiler():
    script = """
import sys, faketools, jax
def dry_run(compiler):
    return faketools.fake_pod("h100-8", compiler=compiler)
with dry_run("cpu"):
    jax.numpy.ones(2**20)
    assert not any(name.startswith("jax_plugins.") for name in sys.modules)
    with dry_run(None) as pod:
        jax.numpy.ones(2**20)
assert not pod.programs[-1].estimated
"""
    run_code(script)


def test_pods_nest_and_a_fake_can_be_used_again(pod_of):
    outer = pod_of(4)
    with outer as first:
        with pod_of(16), ft.fake_devices(3):
            assert jnp.ones(2).device.platform == "cpu"
        assert jax.device_count() == 4
        jnp.ones(2)
    with outer as second, ft.assert_max_compiles(0):
        assert second.programs == ()
        jnp.ones(2)
    assert [p.calls for p in first.programs] == [p.calls for p in second.programs] != []


@pytest.mark.tpu
def test_flags_that_come_too_late_for_libtpu_are_reported(monkeypatch):
    with ft.fake_pod("v5e-4"):
        monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_tpu_scoped_vmem_limit_kib=1")
        with pytest.warns(UserWarning, match="compiles without LIBTPU_INIT_ARGS"):
            jax.jit(lambda: 1)()


@pytest.mark.parametrize(("name", "compiler"), KINDS)
def test_a_script_runs_unedited_beside_another_process(name, compiler, tmp_path):
    (tmp_path / "train.py").write_text(
        "import jax, sys\n"
        "jax.distributed.initialize()\n"
        "print(sys.argv[1], jax.device_count(), jax.numpy.ones(2**30).sum())\n"
    )
    options = [f"--fake-pod={name}", "--read-as=0"]
    options += ["--compiler=cpu"] * (compiler == "cpu")
    with ft.fake_pod(name, compiler=compiler):
        output = run_python("-m", "faketools", *options, "train.py", "go", cwd=tmp_path)
    assert output.stdout.startswith(f"go 16 0.0\n{name}: 16 x ")
    assert "peak 4.0 GiB" in output.stdout


@pytest.mark.parametrize("compiler", ["gpu", "xla", 1])
def test_a_compiler_that_the_pod_cannot_have_is_refused(compiler):
    with pytest.raises((TypeError, ValueError), match="compiler must be 'cpu'"):
        ft.fake_pod("v5e-4", compiler=compiler)


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_compilation_shows_progress_only_on_a_terminal(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.progress("compiling step"):
        while terminal and not stream.getvalue():
            time.sleep(0.01)
    assert ("compiling step: " in stream.getvalue()) == terminal
    assert stream.getvalue().endswith("\r\x1b[K") == terminal
