"""Arrays that span two real processes."""

import jax
import numpy as np
import pytest
from jax import P
from jax.experimental import multihost_utils

import faketools as ft

pytestmark = pytest.mark.usefixtures("four_devices")


def verdicts_on_one_host():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("hosts", "local"))

    def array(spec, value_on):
        sharding = jax.NamedSharding(mesh, spec)
        shape = sharding.shard_shape((4,))
        shards = [
            jax.device_put(np.full(shape, value_on(i), "f"), device)
            for i, device in enumerate(jax.local_devices())
        ]
        return jax.make_array_from_single_device_arrays((4,), sharding, shards)

    def verdict(check, *args, **kwargs):
        try:
            check(*args, **kwargs)
        except AssertionError as error:
            return str(error)
        return "passed"

    split = array(P(("hosts", "local")), lambda i: i)
    hosts_differ = array(P(), lambda i: jax.process_index())
    gathered = multihost_utils.process_allgather(hosts_differ.addressable_data(0))
    total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(ft.replicate(1.0))
    return {
        "sharding": verdict(ft.assert_tree_sharding, split, P(("hosts", "local"))),
        "wrong sharding": verdict(ft.assert_tree_sharding, split, P("hosts")),
        "partitioned": verdict(ft.assert_tree_is_partitioned, split),
        "replicated": verdict(ft.assert_tree_is_partitioned, hosts_differ),
        "hosts differ": verdict(ft.assert_replicas_equal, hosts_differ),
        "devices differ": verdict(ft.assert_replicas_equal, array(P(), lambda i: i)),
        "stacked": verdict(
            ft.assert_replicas_equal, array(P("hosts"), lambda i: 1), axis=0
        ),
        "gathered": verdict(ft.assert_replicas_equal, gathered, axis=0),
        "from pmap": verdict(ft.assert_replicas_equal, total, axis=0),
        "total": float(ft.unreplicate(total)),
    }


def test_each_host_checks_what_it_can_and_says_what_it_cannot():
    for found in ft.run_on_hosts(verdicts_on_one_host, hosts=2, devices_per_host=2):
        assert found["sharding"] == found["partitioned"] == "passed"
        assert "expected P('hosts')" in found["wrong sharding"]
        assert "'hosts', 'local' unused" in found["replicated"]
        assert "copies on other hosts" in found["hosts differ"]
        assert "copies on other hosts" in found["stacked"]
        assert "has 2 of 4 replicas" in found["from pmap"]
        assert "differs from" in found["devices differ"]
        assert "replica 1 differs from replica 0" in found["gathered"]
        assert found["total"] == 4
