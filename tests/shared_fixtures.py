"""Fixtures that tests of several subjects share."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import faketools as ft


@pytest.fixture
def devices():
    with ft.fake_devices(8):
        yield jax.devices()


@pytest.fixture
def four_devices():
    with ft.fake_devices(4):
        yield


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def axis_type(request):
    return request.param


@pytest.fixture
def mesh(four_devices, axis_type):
    return jax.make_mesh((2, 2), ("d", "m"), (axis_type,) * 2)


@pytest.fixture
def line(four_devices):
    return jax.sharding.Mesh(jax.devices(), "d")


@pytest.fixture
def put():
    def on_mesh(mesh, spec, value=None):
        value = np.arange(32, dtype="f").reshape(8, 4) if value is None else value
        return jax.device_put(value, jax.NamedSharding(mesh, spec))

    return on_mesh


@pytest.fixture
def failure():
    """Returns the message of an assertion that must fail."""

    def message(check, *args, **kwargs):
        with pytest.raises(AssertionError) as caught:
            check(*args, **kwargs)
        return str(caught.value)

    return message


def children():
    found = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parent = int(stat.read_text().rpartition(")")[2].split()[1])
        except OSError:  # It ended while we looked.
            continue
        if parent == os.getpid():
            found.add(int(stat.parent.name))
    return found


@pytest.fixture
def no_child_is_left():
    before = children()
    yield
    assert children() <= before
