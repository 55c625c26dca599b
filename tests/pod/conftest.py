"""Most tests run once for each compiler. Only those marked `tpu` need libtpu."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import faketools as ft

COMPILERS = [
    pytest.param(("v5e", "cpu"), id="cpu"),
    pytest.param(("h100", None), id="gpu", marks=pytest.mark.gpu),
    pytest.param(("v5e", None), id="tpu", marks=pytest.mark.tpu),
]


@pytest.fixture(params=COMPILERS)
def pod_of(request):
    """Returns a `fake_pod` of so many devices."""
    kind, compiler = request.param
    fake = functools.partial(ft.fake_pod, compiler=compiler)
    return lambda count, **options: fake(f"{kind}-{count}", **options)


@pytest.fixture(params=["cpu", pytest.param(None, marks=pytest.mark.tpu, id="tpu")])
def tpus(request):
    """Returns a `fake_pod` for a TPU's name."""
    return functools.partial(ft.fake_pod, compiler=request.param)


@pytest.fixture(params=["cpu", pytest.param(None, marks=pytest.mark.gpu, id="gpu")])
def gpus(request):
    """Returns a `fake_pod` for a GPU's name."""
    return functools.partial(ft.fake_pod, compiler=request.param)


@pytest.fixture
def pod(pod_of):
    """Sixteen devices on several hosts."""
    with pod_of(16) as pod:
        yield pod


@pytest.fixture
def on(pod):
    """Returns shardings on a 4x4 mesh of the pod."""
    mesh = jax.sharding.Mesh(
        np.reshape(jax.devices(), (4, 4)), ("data", "model"), (AxisType.Auto,) * 2
    )
    return lambda *spec, **options: jax.NamedSharding(mesh, jax.P(*spec), **options)
