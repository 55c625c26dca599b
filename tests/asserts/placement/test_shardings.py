import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, ShapeDtypeStruct
from jax.sharding import AxisType, Mesh

import faketools as ft

pytestmark = pytest.mark.usefixtures("four_devices")

SPECS = [
    P(), P(None, None), P("d"), P("d", None), P(("d",)), P(None, "d"), P("m"),
    P("d", "m"), P(("d", "m")), P(("m", "d")), P("one"), P(("d", "one"), ()),
]  # fmt: skip


def passes(check, *args, **kwargs):
    try:
        check(*args, **kwargs)
    except AssertionError:
        return False
    return True


def test_agrees_with_what_each_device_holds(axis_type):
    mesh = jax.make_mesh((2, 2, 1), ("d", "m", "one"), (axis_type,) * 3)

    def held(spec):
        slices = NamedSharding(mesh, spec).devices_indices_map((8, 4))
        return {d: (a.indices(8), b.indices(4)) for d, (a, b) in slices.items()}

    for actual, spec in itertools.product(SPECS, SPECS):
        meshes = mesh, mesh.abstract_mesh
        leaves = [
            ShapeDtypeStruct((8, 4), "f", sharding=NamedSharding(m, actual))
            for m in meshes
        ]
        leaves.append(jax.device_put(np.ones((8, 4), "f"), leaves[0].sharding))
        for leaf in leaves:
            for expected in spec, *(NamedSharding(m, spec) for m in meshes):
                verdict = passes(ft.assert_tree_sharding, leaf, expected)
                assert verdict == (held(actual) == held(spec)), (leaf, expected)
            whole = leaf.sharding.shard_shape((8, 4)) == (8, 4)
            assert passes(ft.assert_tree_is_partitioned, leaf) != whole


def test_prefix_and_message(line, put, failure):
    tree = {
        "a": [put(line, P("d")), put(line, P())],
        "b": put(line, P(None, "d")),
        "c": None,
    }
    ft.assert_tree_sharding(tree, {"a": [P("d"), P()], "b": P(None, "d"), "c": None})
    assert failure(ft.assert_tree_sharding, tree, P("d")) == (
        "assert_tree_sharding: 2 of 3 leaves do not have the expected sharding\n"
        "  ['a'][1]  f32[8,4]  P() on mesh(d=4), expected P('d')\n"
        "  ['b']     f32[8,4]  P(None, 'd') on mesh(d=4), expected P('d')"
    )


@pytest.mark.parametrize(
    ("expected", "text"),
    [
        ({"w": P("typo")}, "mesh(d=4) has no axis 'typo'"),
        ({"w": P(None, None, "d")}, "too many dimensions"),
        ({"w": None}, "expected['w'] is None"),
        ({"w": ("d", None)}, "expected['w'][0] is 'd'"),
        ({"v": P()}, "['w']  missing from expected\n  ['v']  not in the tree"),
        ([P()], "dict in the tree, list in expected"),
    ],
)
def test_expectations_that_cannot_hold(line, put, failure, expected, text):
    assert text in failure(ft.assert_tree_sharding, {"w": put(line, P())}, expected)


def test_unconstrained_matches_any_split(mesh, put):
    x = put(mesh, P("d", "m"))
    ft.assert_tree_sharding(x, P(P.UNCONSTRAINED, "m"))
    assert not passes(ft.assert_tree_sharding, x, P(P.UNCONSTRAINED))


def test_a_sharding_fixes_devices_and_memory(line, put, failure):
    x, devices = put(line, P("d")), jax.devices()
    ft.assert_tree_sharding(x, NamedSharding(Mesh(devices, "other"), P("other")))
    backwards = NamedSharding(Mesh(devices[::-1], "d"), P("d"))
    assert "of cpu:3, cpu:2" in failure(ft.assert_tree_sharding, x, backwards)
    offloaded = x.sharding.with_memory_kind("pinned_host")
    assert "in pinned_host" in failure(ft.assert_tree_sharding, x, offloaded)
    a, b = (jax.device_put(1.0, device) for device in devices[:2])
    ft.assert_tree_sharding(a, a.sharding)
    assert "cpu:0, expected whole on cpu:1" in failure(
        ft.assert_tree_sharding, a, b.sharding
    )


def test_leaves_without_a_mesh(line, put, failure):
    alone = jax.device_put(np.ones(4, "f"))
    ft.assert_tree_sharding(alone, P())
    assert "with no mesh" in failure(ft.assert_tree_sharding, alone, P("d"))
    left_behind = "whole on cpu:0, expected P() on mesh(d=4)"
    assert left_behind in failure(ft.assert_tree_sharding, [put(line, P()), alone], P())
    with jax.set_mesh(line):
        assert left_behind in failure(ft.assert_tree_sharding, alone, P())
    assert "not on any device" in failure(ft.assert_tree_sharding, np.ones(4), P())


def test_tracers(mesh, axis_type, put, failure):
    x = put(mesh, P("d"))
    traced = lambda check, *args: jax.eval_shape(lambda x: check({"x": x.T}, *args), x)
    if axis_type is AxisType.Auto:
        for spec in P(), P(None, "d"):
            assert "compiler decides" in failure(traced, ft.assert_tree_sharding, spec)
        assert "compiler decides" in failure(traced, ft.assert_tree_is_partitioned)
        return
    traced(ft.assert_tree_sharding, P(None, "d"))
    traced(ft.assert_tree_sharding, NamedSharding(mesh, P(None, "d")))
    traced(ft.assert_tree_is_partitioned)
    assert "expected P('d')" in failure(traced, ft.assert_tree_sharding, P("d"))
    ft.assert_tree_sharding(jax.eval_shape(jnp.transpose, x), P(None, "d"))


def test_other_unknown_shardings(line, put, failure):
    check = lambda x: ft.assert_tree_sharding(x, P())
    assert "has no sharding" in failure(check, ShapeDtypeStruct((2,), "f"))
    assert "has no sharding" in failure(
        check, jax.eval_shape(jnp.sin, put(line, P("d")))
    )
    assert "without an Explicit mesh" in failure(jax.jit(check), 1.0)
    mapped = jax.shard_map(check, mesh=line, in_specs=P("d"), out_specs=None)
    assert "one device's block" in failure(jax.jit(mapped), put(line, P("d")))
    mixed = jax.make_mesh((2, 2), ("d", "m"), (AxisType.Explicit, AxisType.Auto))
    x = put(mixed, P("d", "m"))
    ft.assert_tree_sharding(x, P("d", "m"))
    text = failure(ft.assert_tree_sharding, jax.eval_shape(jnp.sin, x), P("d"))
    assert "unknown" in text


def test_unreduced_is_not_replicated():
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit,))
    spec = P(unreduced={"d"})
    x = ShapeDtypeStruct((4,), "f", sharding=NamedSharding(mesh, spec))
    ft.assert_tree_sharding(x, spec)
    assert not passes(ft.assert_tree_sharding, x, P())
    assert not passes(ft.assert_tree_is_partitioned, x)


def test_partitioned_lists_the_largest_first(mesh, put, failure):
    tree = {
        "bias": put(mesh, P(), np.ones(4, "f")),
        "big": put(mesh, P(), np.ones((32, 8), "f")),
        "host": np.ones(2, "f"),
        "key": jax.random.wrap_key_data(np.zeros((3, 2), np.uint32)),
        "split": put(mesh, P("d"), np.ones((2, 378), "f")),
    }
    unused = "leaves mesh axes 'd', 'm' unused"
    assert failure(ft.assert_tree_is_partitioned, tree).splitlines() == [
        "assert_tree_is_partitioned: 1.0 KiB of 4.0 KiB is not partitioned, in 4 of 5 "
        "leaves (a fraction of 0.262, max_replicated_fraction=0.0)",
        f"  ['big']   f32[32,8]    1.0 KiB  replicated, {unused}",
        f"  ['key']   key<fry>[3]  24 B     whole on cpu:0, {unused}",
        f"  ['bias']  f32[4]       16 B     replicated, {unused}",
        f"  ['host']  f32[2]       8 B      on the host, {unused}",
    ]
    ft.assert_tree_is_partitioned(tree, max_replicated_fraction=1072 / 4096)
    assert not passes(
        ft.assert_tree_is_partitioned, tree, max_replicated_fraction=1071 / 4096
    )


def test_no_data_is_read(mesh, put):
    x = put(mesh, P("d"))
    x.delete()
    with ft.assert_max_compiles(0):
        ft.assert_tree_sharding(x, P("d"))
        ft.assert_tree_is_partitioned(x)


def test_nothing_to_check(failure):
    assert "no leaves" in failure(ft.assert_tree_sharding, {}, P())
    assert "no leaves" in failure(ft.assert_tree_is_partitioned, None)
    assert "no bytes" in failure(ft.assert_tree_is_partitioned, np.ones(0))
    assert "not an array" in failure(ft.assert_tree_is_partitioned, [object()])


@pytest.mark.parametrize("fraction", [-0.1, 5, float("nan"), "0.1", None, True])
def test_bad_fraction(failure, fraction):
    text = failure(
        ft.assert_tree_is_partitioned, np.ones(1), max_replicated_fraction=fraction
    )
    assert "from 0 to 1" in text


def on_abstract_mesh(shape, spec, **sizes):
    mesh = jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes))
    return ShapeDtypeStruct(shape, "f", sharding=NamedSharding(mesh, spec))


def test_partitioned_over_chosen_axes(failure):
    leaf = lambda shape, spec: on_abstract_mesh(shape, spec, fsdp=32, tp=2, pp=1)
    tree = {
        "embed": leaf((50257, 8), P(None, "tp")),
        "good": leaf((64, 8), P(("tp", "fsdp"))),
        "w": leaf((64, 8), P(None, "tp")),
    }
    check = ft.assert_tree_is_partitioned
    check(tree)
    check(tree, axes=("tp", "pp"))
    check(tree["good"], axes=["fsdp", "tp"])
    kept = "P(None, 'tp') keeps 32 copies over axis 'fsdp'"
    headline, embed, w = failure(check, tree, axes=("fsdp",)).splitlines()
    assert "is not partitioned over axis 'fsdp', in 2 of 3 leaves" in headline
    assert embed.endswith(f"{kept}; 32 does not divide 50257")
    assert w.endswith(kept)
    assert kept in failure(check, tree, axes=("tp", "fsdp"))
    check([tree["good"], tree["w"]], axes="fsdp", max_replicated_fraction=0.5)
    assert "only one device on axis 'pp'" in failure(check, tree, axes="pp")
    assert "on the host" in failure(check, [tree["good"], np.ones(2)], axes="fsdp")
    elsewhere = on_abstract_mesh((4,), P("d"), d=4)
    assert "no axis 'fsdp'" in failure(check, [tree["good"], elsewhere], axes="fsdp")
    with pytest.raises(ft.MisuseError, match="has no axis 'fdsp'"):
        check(tree, axes="fdsp", max_replicated_fraction=1)
    for axes in (), 0, [None]:
        assert "axes must be" in failure(check, tree, axes=axes)
