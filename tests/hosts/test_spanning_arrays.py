"""On arrays that span hosts, an assertion checks or says what it cannot see."""

import jax
import numpy as np
import pytest
from jax import P

import faketools as ft

pytestmark = pytest.mark.usefixtures("no_child_is_left")

ONES = np.ones(4, np.float32)


def verdict(check, *args):
    try:
        check(*args)
    except AssertionError as error:
        return str(error)
    return "passed"


def finite(x):
    ft.assert_tree_all_finite(x)


def verdicts():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("hosts", "local"))

    def array(spec, last=1.0):
        value = np.array([1, 1, 1, last], np.float32)
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback((4,), sharding, lambda cut: value[cut])

    split, with_nan = array(P("hosts")), array(P("hosts"), np.nan)
    drifted = array(P(), 1 + jax.process_index())
    staged = ft.chexify(jax.jit(finite), async_check=False)
    return {
        "all here": verdict(ft.assert_trees_all_close, array(P("local")), ONES),
        "shape": verdict(ft.assert_trees_all_equal_shapes_and_dtypes, split, ONES),
        "sharding": verdict(ft.assert_tree_sharding, split, P("hosts")),
        "close": verdict(ft.assert_trees_all_close, split, ONES),
        "ulp": verdict(ft.assert_trees_all_close_ulp, split, ONES),
        "itself": verdict(ft.assert_trees_all_equal, split, split),
        "nan": verdict(finite, with_nan),
        "drifted": verdict(ft.assert_trees_all_equal, drifted, ONES),
        "staged": verdict(staged, split),
        "staged nan": verdict(staged, with_nan),
    }


def test_value_assertions():
    first, second = ft.run_on_hosts(verdicts, devices_per_host=2)
    for found in (first, second):
        for name in ("all here", "shape", "sharding", "staged"):
            assert found[name] == "passed"
        for name in ("close", "ulp", "itself"):
            assert "2 of 4 elements are on other hosts" in found[name]
            assert "process_allgather" in found[name]
        assert "[3]: nan" in found["staged nan"]
    assert "on other hosts" in first["nan"]
    assert "[3]: nan" in second["nan"]
    assert first["drifted"] == "passed"
    assert "[3]: 2.0 vs 1.0" in second["drifted"]
