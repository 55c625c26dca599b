"""replace_chex lasts for a process, so each test has one of its own."""

import pytest
from support import run_code, run_python

import faketools

# Stands for the real chex, whether or not that is installed.
REAL_CHEX = "real = True"


def test_libraries_share_our_assertions_modules_and_flags(tmp_path):
    (tmp_path / "chex.py").write_text(REAL_CHEX)
    code = """
        import sys, unittest, faketools
        faketools.replace_chex()
        faketools.replace_chex()
        assert "jax" not in sys.modules
        import chex, chex._src.fake, jax, pytest
        from absl import flags
        from chex._src import asserts, dataclass, variants
        from chex._src.pytypes import *

        assert chex is faketools and Array is faketools.Array
        assert chex._src.dimensions.Dimensions is faketools.Dimensions
        assert dataclass.dataclass is faketools.dataclass
        with pytest.raises(ModuleNotFoundError, match="has replaced chex"):
            import chex._src.asserts_internal

        finite = jax.jit(asserts.assert_tree_all_finite)
        with pytest.raises(AssertionError):
            faketools.chexify(finite, async_check=False)(float("nan"))

        @variants.variants(with_pmap=True)
        def test(variant):
            variant(abs)(1)

        test()
        flags.FLAGS(["", "--chex_skip_pmap_variant_if_single_device"])
        with pytest.raises(unittest.SkipTest):
            test()
        flags.FLAGS.chex_skip_pmap_variant_if_single_device = False
        flags.FLAGS(["", "--chex_assert_multiple_cpu_devices"])
        flags.FLAGS(["", "--chex_n_cpu_devices=3"])
        with pytest.raises(RuntimeError, match="one CPU device"):
            test()
        chex._src.fake.set_n_cpu_devices()
        assert jax.device_count() == 3
        assert chex._src.fake.get_n_cpu_devices_from_xla_flags() == 3
        test()
    """
    run_code(code, cwd=tmp_path)


def test_it_says_who_has_imported_the_real_one(tmp_path):
    (tmp_path / "chex.py").write_text(REAL_CHEX)
    (tmp_path / "early_bird.py").write_text("import chex")
    code = "import early_bird, faketools; faketools.replace_chex()"
    printed = run_code(code, cwd=tmp_path, check=False).stderr
    assert "the real chex has already been imported (by early_bird)" in printed


@pytest.mark.parametrize("option", ["--replace-chex", "-oreplace_chex=true"])
def test_pytest_does_it_before_conftest(pytester, monkeypatch, option):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeconftest("import chex")
    pytester.makepyfile("import chex\ndef test(): assert chex.__name__ == 'faketools'")
    result = pytester.runpytest_subprocess("-p", "faketools.pytest_plugin", option)
    result.assert_outcomes(passed=1)
    assert "faketools: replaces chex" in result.outlines


@pytest.mark.parametrize(
    "command",
    [
        ["-m", "faketools", "--replace-chex", "x.py"],
        ["x.py", "--faketools_replace_chex"],
    ],
)
def test_scripts(command, tmp_path):
    (tmp_path / "x.py").write_text("import faketools, chex; print(chex is faketools)")
    assert run_python(*command, cwd=tmp_path).stdout == "True\n"


def test_the_private_modules_cover_all_of_chexs_names():
    pytest.importorskip("chex")
    names = run_code("import chex; print(*chex.__all__)").stdout.split()
    assert set(names) <= set(faketools.__all__)
    code = """
        import faketools, sys
        from faketools._replace_chex import _MODULES
        faketools.replace_chex()
        import chex
        found = {n for part in _MODULES for n in getattr(chex._src, part).__all__}
        assert not (missing := set(sys.argv[1:]) - found), missing
    """
    run_code(code, *names)
