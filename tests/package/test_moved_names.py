"""A private name that JAX has moved breaks one feature, and says so."""

import re
from pathlib import Path

import pytest
from support import run_code, run_python

import faketools
from faketools._jax.names import Names

HERE = Path(__file__).parent


def test_the_error_says_what_is_missing_and_what_to_install(monkeypatch):
    monkeypatch.delattr(*Names.pmap_build.place)
    message = r"_cached_shard_map, which .* tested with JAX 0\.10\.2"
    with pytest.raises(faketools.UnsupportedJaxError, match=message):
        faketools.fake_pmap().start()
    with faketools.fake_jit(), faketools.fake_devices(2):
        faketools.assert_devices_available(2, "cpu")


def test_every_export_loads_with_no_private_name_at_all():
    code = """
        import faketools, moved_names
        moved_names.watch_jax()
        import faketools._jax.extend  # Its modules hold what `jax.extend` exports.
        moved_names.hidden.add("all")
        for name in faketools.__all__:
            getattr(faketools, name)
        assert faketools.params_product([(1,)], [(2,)]) == [(1, 2)]
    """
    run_code(code, cwd=HERE)


@pytest.mark.slow
def test_each_private_name_removed_in_turn():
    printed = run_python(HERE / "moved_names.py", timeout=600).stdout
    assert re.fullmatch(r"\d\d+ names\n", printed), printed
