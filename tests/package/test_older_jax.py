"""A feature that the installed JAX is too old for says which release it needs."""

from support import run_code

import faketools


def test_newer_features_refuse_and_the_others_work():
    assert set(faketools.__all__) >= faketools._NEWER_FEATURES
    run_code("""
        import faketools, jax, pytest
        jax.__version_info__ = min(jax.__version_info__, (0, 10, 1))
        from faketools import *

        for name in faketools._NEWER_FEATURES:
            with pytest.raises(UnsupportedJaxError, match="JAX 0.10.2 or later"):
                getattr(faketools, name)()
        with fake_devices(2):
            assert_devices_available(2, "cpu")
    """)
