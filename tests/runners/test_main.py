"""`python -m faketools`, against `python` itself."""

import py_compile
import zipfile

import jax
import pytest
from support import run_python

SHOWS_ITSELF = """
import atexit, pickle, sys
class State: pass
print(sys.argv, sys.path[:2], __name__, globals().get("__file__"), __package__)
print(__spec__ and __spec__.name, type(__builtins__), "main" in globals())
atexit.register(lambda: print(pickle.loads(pickle.dumps(State)) is State))
"""


def outcome(*command, **options):
    result = run_python(*command, check=False, **options)
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["kit/train.py"],
        ["./train.pyc"],
        ["kit"],
        ["kit.zip"],
        ["-m", "kit.train"],
        ["-mkit"],
        ["-c", SHOWS_ITSELF],
        ["-"],
    ],
    ids=lambda command: command[0],
)
def test_each_way_to_name_a_program(command, tmp_path):
    (tmp_path / "kit").mkdir()
    for name in "train.py", "__main__.py":
        (tmp_path / "kit" / name).write_text(SHOWS_ITSELF)
    py_compile.compile(tmp_path / "kit/train.py", tmp_path / "train.pyc")
    with zipfile.ZipFile(tmp_path / "kit.zip", "w") as archive:
        archive.writestr("__main__.py", SHOWS_ITSELF)
    command = *command, "--", "-m", "--slices"
    options = {"cwd": tmp_path, "input": SHOWS_ITSELF}
    wanted = outcome(*command, **options)
    assert wanted[0] == 0
    assert outcome("-m", "faketools", *command, **options) == wanted


@pytest.mark.parametrize(
    "ending", ["1 / 0", "raise KeyboardInterrupt", "raise SystemExit('no')", "def ("]
)
def test_each_way_to_fail(ending, tmp_path):
    (path := tmp_path / "train.py").write_text(ending + "\n")
    assert outcome("-m", "faketools", path) == outcome(path)


def test_the_fake_lasts_for_threads_and_atexit():
    program = """if True:
        import atexit, threading
        def count(when):
            import jax
            print(when, jax.device_count())
        atexit.register(count, "exit")
        wait = threading.main_thread().join
        threading.Thread(target=lambda: (wait(), count("thread"))).start()
    """
    result = run_python("-m", "faketools", "--fake-devices", "3", "-c", program)
    assert result.stdout == "thread 3\nexit 3\n"


@pytest.mark.parametrize(
    ("options", "code", "flags", "status"),
    [
        (["--fake-jit"], "0", [], 1),
        ([], "", ["--faketools_fake_jit"], 1),
        (["--fake-jit"], "3", [], 3),
    ],
)
def test_an_exit_before_jax_is_no_success(options, code, flags, status):
    program = f"import sys; print('early'); sys.exit({code})"
    found, printed, errors = outcome("-m", "faketools", *options, "-c", program, *flags)
    assert (found, printed) == (status, "early\n")
    assert ("nothing ran under fake_jit" in errors) == (status == 1)


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 10, 2), reason="Needs fake_pod.")
def test_a_dry_run_on_the_cpus_compiler_reports_after_all_else():
    program = """if True:
        import atexit, jax, sys
        jax.config.update("jax_num_cpu_devices", 4)
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
        total = jax.jit(lambda x: x.sum())(jax.numpy.ones(2**24, device=rows))
        atexit.register(lambda: print(jax.device_count(), float(total)))
        sys.exit(0)
    """
    options = "--fake-pod=v5e-8", "--compiler=cpu", "--slices=2", "--read-as=7"
    printed = run_python("-m", "faketools", *options, "-c", program).stdout
    assert printed.startswith("16 7.0\n2 x v5e-8") and "<lambda>" in printed


def test_pytest_as_the_module_has_nothing_to_warn_of(tmp_path):
    (tmp_path / "test_it.py").write_text("import jax\ndef test(): jax.devices()[2]")
    command = "-m", "faketools", "--fake-devices=3", "-m", "pytest", "-Werror"
    assert "1 passed" in run_python(*command, cwd=tmp_path).stdout
