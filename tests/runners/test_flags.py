"""absl suites, each in a process of its own."""

import textwrap

import pytest
from absl import flags
from absl.testing import flagsaver
from support import run_python

from faketools._fakes.lifecycle import running_fakes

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
