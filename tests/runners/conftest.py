import io
import sys
import textwrap
import unittest

import jax
import pytest

PREAMBLE = """
import unittest
from absl.testing import absltest, parameterized
import jax, jax.numpy as jnp, numpy as np, pytest
import faketools

def pmap_is_faked():
    try:
        jax.pmap(lambda x: x)(np.zeros(13))
    except ValueError:
        return False
    return True
"""


class KeepLibraries:
    """pytester forgets what a run imports, and JAX cannot be imported twice."""

    def __init__(self):
        self.modules = {}

    def pytest_unconfigure(self):
        libraries = ("absl", "faketools", "hypothesis", "jax", "numpy", "scipy")
        self.modules = {k: v for k, v in sys.modules.items() if k.startswith(libraries)}


@pytest.fixture
def keep():
    keep = KeepLibraries()
    yield keep
    sys.modules.update(keep.modules)  # pytester's teardown forgets them again.


@pytest.fixture
def run_pytest(keep, pytester, monkeypatch):
    """Runs a test file in this process, with our plugin and no other."""
    assert jax.device_count() == 1
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *options, plugin=True):
        pytester.makepyfile(test_inner=PREAMBLE + textwrap.dedent(source))
        if plugin:
            options = "-p", "faketools.pytest_plugin", *options
        # The modules of a plugin cannot be rewritten once they are imported.
        options = "--assert=plain", "--strict-markers", "--tb=short", *options
        result = pytester.runpytest_inprocess(*options, plugins=[keep])
        sys.modules.update(keep.modules)
        return result

    return run


@pytest.fixture
def run_unittest():
    """Runs a TestCase as absl does, and returns unittest's result."""

    def run(test_case):
        suite = unittest.defaultTestLoader.loadTestsFromTestCase(test_case)
        return unittest.TextTestRunner(io.StringIO()).run(suite)

    return run
