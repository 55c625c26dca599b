"""The package as users get it: imports, exports and distributions."""

import shutil
import subprocess

import pytest
from support import ROOT, run_code, run_python

import faketools


def test_import_loads_nothing_heavy_and_names_start_no_backend():
    run_code("""
        import os, sys
        environment = dict(os.environ)
        import faketools
        assert not {"jax", "numpy", "pytest"} & sys.modules.keys()
        assert dict(os.environ) == environment
        for name in faketools.__all__:
            getattr(faketools, name)
        from jax._src.xla_bridge import backends_are_initialized
        assert not backends_are_initialized()
        assert "pytest" not in sys.modules
    """)


def test_first_use_of_a_feature_keeps_what_was_compiled():
    run_code("""
        import faketools as ft, jax, numpy as np
        x, traces = np.ones(2, "f"), []
        warm = jax.jit(lambda x: traces.append(x) or x + 1)
        warm(x)

        for name in ft.__all__:
            getattr(ft, name)
        total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")
        for fake in ft.fake_pmap, ft.fake_pmap_and_jit, ft.lockstep:
            with fake():
                total(x)
        with ft.fake_devices(2), ft.fake_layouts(), ft.fake_compilation_cache():
            ft.assert_replicas_equal(total(ft.replicate(1.0)), axis=0)
            ft.assert_collectives(total.lower(x), all_reduce=1)
            ft.assert_executable_portable(jax.jit(abs), x)
        ft.chexify(jax.jit(ft.assert_tree_all_finite), async_check=False)(x)
        ft.assert_numerical_grads(jax.numpy.sin, (x,), 1)
        with ft.restrict_backends(allowed=["cpu"]):
            ft.run_on_hosts(jax.device_count, hosts=1)

        with ft.assert_max_compiles(0):
            warm(x)
        assert len(traces) == 1
    """)


def test_an_unknown_name_is_refused():
    with pytest.raises(AttributeError, match="fake_pmaps"):
        _ = faketools.fake_pmaps


@pytest.mark.slow
def test_installed_from_an_sdist_by_way_of_a_wheel(tmp_path):
    source = tmp_path / "source"
    listed = subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in listed.splitlines():
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run_python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel
    )
    assert (site / "faketools/py.typed").exists()
    code = """
        import faketools, jax, sys
        assert faketools.__file__.startswith(sys.argv[1])
        for name in faketools.__all__:
            getattr(faketools, name)
        with faketools.fake_pmap():
            assert jax.pmap(abs)(jax.numpy.ones(3)).shape == (3,)
    """
    run_code(code, site, cwd=site)
