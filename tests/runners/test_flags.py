"""absl suites, each in a process of its own."""

import textwrap

import jax
import pytest
from absl import flags
from absl.testing import flagsaver
from support import run_python

import faketools
from faketools._util.lifecycle import running_fakes

SUITE = """
import os
from absl.testing import absltest, parameterized
{first_import}
os.environ["JAX_ENABLE_X64"] = "1"
import jax, numpy as np
{second_import}
jax.config.parse_flags_with_absl()

def state():
    replicas = jax.pmap(lambda x: x)(np.zeros(5)).size
    return jax.device_count(), jax.config.jax_disable_jit, replicas

at_import = state()

class Test({base}):
    def test_state(self):
        self.assertEqual(at_import, (3, True, 5))
        self.assertEqual(state(), at_import)
        self.assertTrue(jax.config.jax_enable_x64)

if __name__ == "__main__":
    absltest.main()
"""
FLAGS = [
    "--faketools_fake_pmap",
    "--faketools_fake_jit",
    "--faketools_fake_devices",
    "3",
]


def check_suite(tmp_path, runner, arguments, first="", second=""):
    base = "faketools.TestCase" if first or second else "absltest.TestCase"
    path = tmp_path / "suite_test.py"
    path.write_text(SUITE.format(first_import=first, second_import=second, base=base))
    printed = run_python(*runner, path, *arguments).stderr
    assert printed.count("faketools: fake_devices(3), fake_jit, fake_pmap\n") == 1
    assert "Ran 1 test" in printed and printed.endswith("OK\n")


def test_flags_cover_imports(tmp_path):
    check_suite(tmp_path, [], FLAGS, first="import faketools")


def test_a_flagfile_with_jax_imported_first(tmp_path):
    file = tmp_path / "flags"
    file.write_text("\n".join([*FLAGS[:2], "=".join(FLAGS[2:])]))
    check_suite(tmp_path, [], [f"--flagfile={file}"], second="import faketools")


def test_a_suite_that_does_not_import_faketools(tmp_path):
    check_suite(tmp_path, ["-m", "faketools"], FLAGS)


def test_the_runner_needs_a_script():
    result = run_python("-m", "faketools", "missing.py", check=False)
    assert (result.returncode, result.stderr[:6]) == (2, "usage:")
    assert "'missing.py'" in result.stderr


GUARDED_IMPORT = """
import faketools
try:
    import jax
except Exception:
    print("swallowed")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["-m", "faketools", "--fake-precision=cpu", "--", "x.py"],
        ["x.py", "--faketools_fake_precision=cpu"],
    ],
)
def test_a_fake_that_cannot_start_ends_a_script_that_guards_its_import(
    command, tmp_path
):
    (tmp_path / "x.py").write_text(GUARDED_IMPORT)
    result = run_python(*command, check=False, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "fake_precision" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_a_fake_that_cannot_start_fails_a_suite_that_would_skip(tmp_path):
    skip = "import pytest; pytest.skip(allow_module_level=True)"
    (tmp_path / "test_a.py").write_text("def test_it(): raise SystemExit")
    (tmp_path / "test_b.py").write_text(GUARDED_IMPORT + skip)
    command = "-m", "pytest", "--fake-precision=cpu"
    result = run_python(*command, check=False, cwd=tmp_path)
    assert result.returncode == 2 and "ERROR test_b.py - faketools: " in result.stdout


def test_a_script_that_never_imports_jax_has_not_passed(tmp_path):
    (tmp_path / "x.py").touch()
    command = "-m", "faketools", "--fake-pod=v5e-8", "x.py"
    result = run_python(*command, check=False, cwd=tmp_path)
    assert result.returncode == 1 and "nothing ran under fake_pod" in result.stderr


def test_a_wrong_value_is_absls_usage_error():
    program = "import faketools; from absl import app; app.run(print)"
    result = run_python("-c", program, "--faketools_fake_devices=0", check=False)
    assert result.returncode == 1
    assert "--faketools_fake_devices=0: 0 is not an integer in the" in result.stderr


def test_variants_under_absltest_main_without_pytest(tmp_path):
    path = tmp_path / "suite_test.py"
    path.write_text(
        textwrap.dedent("""
        import sys
        from absl.testing import absltest, parameterized
        import faketools

        class Test(faketools.TestCase):
            @faketools.variants(with_jit=True, without_jit=True)
            @parameterized.parameters(1, 2)
            def test_it(self, x):
                assert "pytest" not in sys.modules
                self.assertEqual(self.variant(int)(x), x)

        absltest.main()
        """)
    )
    printed = run_python(path, "--faketools_lockstep").stderr
    assert "faketools: lockstep" in printed and "Ran 4 tests" in printed


def test_flags_that_a_program_parses_from_its_own_list():
    running = running_fakes
    with flagsaver.flagsaver():
        try:
            flags.FLAGS["faketools_fake_jit"].parse("true")
            assert [repr(each.fake) for each in running()] == ["fake_jit()"]
        finally:
            flags.FLAGS["faketools_fake_jit"].parse("false")
    assert not running()


@pytest.mark.parametrize("name", ["fake_pmap", "fake_jit", "fake_devices", "lockstep"])
def test_flags_are_off_by_default_and_listed_under_our_module(name):
    assert not flags.FLAGS[f"faketools_{name}"].default
    assert f"faketools_{name}" in flags.FLAGS.module_help("faketools._flags")


def test_flagsaver_undoes_what_it_parsed():
    with flagsaver.as_parsed(faketools_fake_jit="true"):
        with flagsaver.as_parsed(faketools_fake_devices="3"):
            assert len(running_fakes()) == 2
        assert [repr(each.fake) for each in running_fakes()] == ["fake_jit()"]
    assert not running_fakes()


@pytest.mark.parametrize("nested", [False, True])
def test_a_flagfile_that_is_a_pipe_is_left_for_absl(nested, tmp_path):
    program = """if True:
        import faketools
        from absl import app, flags
        steps = flags.DEFINE_integer("steps", 1, "")
        app.run(lambda _: print(steps.value))
    """
    option = "--flagfile=/dev/stdin"
    if nested:
        (tmp_path / "outer").write_text(f"# A comment.\n{option}\n")
        option = f"--flagfile={tmp_path / 'outer'}"
    assert run_python("-c", program, option, input="--steps=7\n").stdout == "7\n"


def test_the_runner_takes_options_before_the_script(tmp_path):
    path = tmp_path / "train.py"
    path.write_text("import jax, sys; print(jax.device_count(), sys.argv[1:])")
    result = run_python("-m", "faketools", "--fake-devices=3", path, "--lockstep", "-h")
    assert result.stdout == "3 ['--lockstep', '-h']\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fake-devices=2", "--fake-mesh=2"], "each provide JAX's devices"),
        (["--fake-mesh=0"], "from 1 to 65536"),
        (["--fake-pod="], "--fake-pod: NAME is empty"),
        (["--fake-mesh=2", __file__, "--faketools_fake_mesh=4"], "not both"),
        (["--read-as=0"], "needs --fake-pod"),
        (["--fake-mesh=2", "--compiler=cpu"], "--compiler needs --fake-pod"),
        (["--fake-jit", "-u"], "-u goes before"),
        (["--slices=2"], "needs --fake-pod or --fake-mesh"),
    ],
)
def test_the_runner_refuses_what_it_cannot_honour(options, message):
    result = run_python("-m", "faketools", *options, __file__, check=False)
    assert result.returncode == 2 and message in result.stderr


def test_a_test_that_overrides_a_fake_of_the_run_does_not_leak_it(run_unittest):
    class Case(faketools.TestCase):
        @flagsaver.flagsaver(faketools_fake_devices=4)
        def test_a(self):
            assert jax.device_count() == 4

        def test_b(self):
            assert jax.device_count() == 2

    with flagsaver.as_parsed(faketools_fake_devices="2"):
        result = run_unittest(Case)
    assert result.testsRun == 2 and result.wasSuccessful()


@pytest.mark.parametrize(("name", "value"), [("precision", "cpu"), ("devices", 0)])
def test_a_refused_value_changes_nothing(name, value):
    with flagsaver.flagsaver(faketools_fake_devices=3):
        with pytest.raises(flags.IllegalFlagValueError, match=f"fake_{name}"):
            flags.FLAGS[f"faketools_fake_{name}"].value = value
        with flagsaver.flagsaver(faketools_fake_jit=True):
            assert jax.device_count() == 3 and jax.config.jax_disable_jit
    assert not running_fakes()


@pytest.mark.skipif(jax.__version_info__ < (0, 10, 2), reason="Needs fake_mesh.")
def test_a_keyword_goes_to_its_fake_or_is_refused():
    with flagsaver.as_parsed(faketools_slices="2", faketools_fake_mesh="8"):
        assert jax.devices()[-1].slice_index == 1
    with flagsaver.as_parsed(faketools_fake_mesh="v5e-8"):
        assert jax.default_backend() == "tpu"
    with (
        pytest.raises(flags.IllegalFlagValueError, match="needs --faketools_fake_pod"),
        flagsaver.as_parsed(faketools_compiler="cpu"),
    ):
        pass
    assert not running_fakes()


def test_the_flag_cannot_bring_chex_back():
    program = "import faketools; from absl import app; app.run(print)"
    command = "-m", "faketools", "--replace-chex", "-c", program
    result = run_python(*command, "--nofaketools_replace_chex", check=False)
    assert result.returncode == 1 and "cannot be undone" in result.stderr
