import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

import faketools
from faketools import assert_layout

X = np.arange(24.0, dtype=np.float32).reshape(4, 6)
ROW, COLUMN = Layout((0, 1)), Layout((1, 0))
TILE = ((8, 128),)


def put(layout, x=X):
    return jax.device_put(x, Format(layout, jnp.asarray(x).sharding))


def message(tree, expected, **options):
    with pytest.raises(AssertionError) as caught:
        assert_layout(tree, expected, **options)
    return str(caught.value)


def test_column_major_passes_where_equality_does_not():
    x = put(COLUMN)
    assert x.format.layout != COLUMN
    for expected in COLUMN, x.format, x.format.layout, Format(COLUMN, x.sharding):
        assert_layout(x, expected)


def test_only_the_true_order_passes():
    orders = list(itertools.permutations(range(3)))
    for actual in orders:
        x = put(Layout(actual), X.reshape(2, 3, 4))
        assert_layout(x, Layout(actual))
        for other in set(orders) - {actual}:
            assert f"Layout({actual}), expected Layout({other})" in message(
                x, Layout(other)
            )


def test_tiling_is_checked_only_if_given():
    with faketools.fake_layouts():
        tiled = put(Layout((1, 0), TILE))
        assert_layout(tiled, COLUMN)
        assert_layout(tiled, Layout((1, 0), TILE))
        assert "tiling=((4, 4),)" in message(tiled, Layout((1, 0), ((4, 4),)))
        assert "with no tiles" in message(tiled, Layout((1, 0), ()))
    assert_layout(put(COLUMN), Layout((1, 0), ()))
    assert "tiling=((8, 128),)" in message(put(COLUMN), Layout((1, 0), TILE))


def test_bits_are_checked_only_if_given():
    packed = put(COLUMN, jnp.ones((4, 6), jnp.int4))
    assert_layout(packed, COLUMN)
    assert_layout(packed, Layout((1, 0), None, 4))
    assert "size_in_bits=2" in message(packed, Layout((1, 0), None, 2))


def test_a_prefix_and_its_message():
    tree = {"params": {"a": put(COLUMN), "b": put(ROW)}, "v": jnp.ones(3), "no": None}
    params = {"a": COLUMN, "b": ROW}
    assert_layout(tree, {"params": params, "v": Layout((0,)), "no": None})
    assert message(tree, {"params": COLUMN, "v": COLUMN, "no": None}) == (
        "assert_layout: 2 of 3 leaves do not have the expected layout\n"
        "  ['params']['b']  f32[4,6]  Layout((0, 1)), expected Layout((1, 0))\n"
        "  ['v']            f32[3]    Layout((0,)), expected Layout((1, 0)), of rank 2"
    )
    assert "not a prefix" in message(tree, {"params": COLUMN})


def test_a_format_also_fixes_the_sharding(devices):
    def placed(devices, *spec):
        return Format(COLUMN, NamedSharding(Mesh(np.array(devices), "i"), P(*spec)))

    x = jax.device_put(X, placed(devices[:2], "i"))
    assert_layout(x, placed(devices[:2], "i", None))
    assert "expected P(None, 'i')" in message(x, placed(devices[:2], None, "i"))
    assert "of cpu:1, cpu:0" in message(x, placed(devices[1::-1], "i"))
    assert "expected P(None, None, 'i')" in message(
        x, placed(devices[:2], None, None, "i")
    )


def test_what_an_executable_takes_and_returns():
    x, keys = put(COLUMN), jax.random.split(jax.random.key(0), (2, 3))
    f = jax.jit(lambda x, unused, keys: (x + 1, keys), out_shardings=(x.format, None))
    compiled = f.lower(x, 1.0, keys).compile()
    assert_layout((x, 1.0, keys), compiled.input_formats[0])
    assert_layout(compiled(x, 1.0, keys), compiled.output_formats)
    assert_layout(compiled.out_info, (COLUMN, ROW))
    assert_layout(keys, ROW)
    assert "expected Layout((1, 0))" in message(keys, COLUMN)


def test_leaves_without_a_layout_fail():
    deleted = put(ROW)
    deleted.delete()
    assert "was deleted" in message(deleted, ROW)
    assert "not a JAX array" in message(X, ROW)
    assert "not a JAX array" in message(1.0, Layout(()))
    assert "no known layout" in message(jax.ShapeDtypeStruct((4, 6), float), ROW)


def test_under_grad_but_not_under_jit():
    def checked(x, layout):
        assert_layout(x, layout)
        return x.sum()

    jax.grad(checked)(put(COLUMN), COLUMN)
    with pytest.raises(AssertionError, match="expected Layout"):
        jax.grad(checked)(put(COLUMN), ROW)
    with pytest.raises(ValueError, match="is being traced"):
        jax.jit(checked, static_argnums=1)(X, ROW)


def test_calls_that_cannot_check_are_refused():
    x, donated = put(ROW), put(COLUMN)
    donated.delete()
    for tree, expected, text in [
        ({}, ROW, "nothing would be checked"),
        (x, Format(), "nothing would be checked"),
        (x, None, "must be a Layout or a Format"),
        (x, (0, 1), "must be a Layout or a Format"),
        (x, x.sharding, "must be a Layout or a Format"),
        (x, Layout.AUTO, "AUTO names no layout"),
        (x, Format(Layout.AUTO, x.sharding), "AUTO names no layout"),
        (x, donated.format, "before x is donated"),
        (x, Layout((0, 0)), "each axis once"),
    ]:
        with pytest.raises(ValueError, match=text):
            assert_layout(tree, expected)
