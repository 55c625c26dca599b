import jax
import pytest
from jax.sharding import AxisType

import faketools as ft


@pytest.fixture
def pod():
    """Sixteen chips on four hosts, each chip with 15.75 GiB."""
    with ft.fake_pod("v5e-16") as pod:
        yield pod


@pytest.fixture
def on(pod):
    """Returns shardings on a 4x4 mesh of the pod."""
    mesh = jax.make_mesh((4, 4), ("data", "model"), (AxisType.Auto,) * 2)
    return lambda *spec, **options: jax.NamedSharding(mesh, jax.P(*spec), **options)
