import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import jit, lax
from jax.experimental.layout import Format, Layout, with_layout_constraint
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from numpy.testing import assert_array_equal

import faketools
from faketools import assert_layout, fake_layouts

X = np.arange(48.0, dtype=np.float32).reshape(8, 6)
DESCRIBED = jax.ShapeDtypeStruct(X.shape, X.dtype)
AUTO = Format(Layout.AUTO)
TILE = ((8, 128),)
TILED_ROWS, TILED_COLUMNS = Layout((0, 1), TILE), Layout((1, 0), (*TILE, (2, 1)))
both_orders = pytest.mark.parametrize("layout", [TILED_ROWS, TILED_COLUMNS], ids=repr)

automatic = jit(lambda x: x + 1, in_shardings=AUTO, out_shardings=AUTO)


@pytest.fixture
def faked():
    with fake_layouts():
        yield


def here(layout):
    return Format(layout, jax.sharding.make_single_device_sharding(jax.devices()[0]))


def check(array, values, layout):
    assert_array_equal(array, values)
    assert array.format.layout == layout
    # The host reads an array by its label, and a program by its own assumption.
    assert_array_equal(jnp.negative(array), -values)


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    [
        ((8, 6), TILED_ROWS, np.float32),
        ((8, 6), TILED_COLUMNS, jnp.bfloat16),
        ((16, 256), TILED_ROWS, np.int32),
        ((3, 1, 5), Layout((2, 0, 1), TILE), np.int8),
        ((0, 3), TILED_ROWS, np.float32),
        ((5,), Layout((0,), ((1024,),)), np.float32),
        ((), Layout((), ((256,),)), np.float32),
    ],
)
def test_tiles_fit_any_shape(faked, shape, layout, dtype):
    x = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    tiled = here(layout)
    placed = jax.device_put(x, tiled)
    check(placed, x, layout)
    f = jit(lambda x: x * 2, in_shardings=tiled, out_shardings=tiled)
    for argument in placed, placed, x:
        check(f(argument), x * 2, layout)
    compiled = f.lower(x).compile()
    assert compiled.input_formats[0][0] == compiled.output_formats == tiled


@both_orders
def test_programs_give_the_values_that_they_give_untiled(faked, layout):
    def program(x):
        looped = lax.fori_loop(
            0, 2, lambda i, c: with_layout_constraint(c + i, layout), x
        )
        return x @ x.T, jnp.sort(-x, 0), x.T, x, looped

    tiled = here(layout)
    results = jit(program, in_shardings=tiled, out_shardings=tiled)(X)
    for got, want in zip(results, (X @ X.T, -X[::-1], X.T, X, X + 1), strict=True):
        assert_array_equal(got, want)
        assert got.format == tiled


@both_orders
def test_constraints_set_the_layout_of_a_result(faked, layout):
    check(jit(lambda x: with_layout_constraint(x + 1, layout))(X), X + 1, layout)
    check(jit(lambda x: lax.with_sharding_constraint(x, here(layout)))(X), X, layout)
    check(with_layout_constraint(jnp.asarray(X), layout), X, layout)


def test_a_constraint_to_the_default_order_is_kept(faked):
    assert_layout(
        jit(lambda x: with_layout_constraint(x + 1, Layout((0, 1))))(X), Layout((0, 1))
    )


@both_orders
def test_sharded_arrays_and_copies(devices, faked, layout):
    def split(devices):
        return NamedSharding(Mesh(np.array(devices), "i"), P("i"))

    tiled = Format(layout, split(devices[:4]))
    x = jax.device_put(X, tiled)
    check(x, X, layout)
    check(x.addressable_shards[1].data, X[2:4], layout)
    check(jax.make_array_from_callback(X.shape, tiled, lambda i: X[i]), X, layout)
    check(jax.device_put(x, split(devices[4:])), X, layout)
    check(jax.device_put(jax.device_put(X, here(layout)), devices[1]), X, layout)
    check(jax.device_put(x, may_alias=False), X, layout)
    assert_array_equal(jax.device_put(x, devices[1]) + 1, X + 1)
    compiled = jit(lambda x: x + 1, out_shardings=tiled).lower(x).compile()
    moved = faketools.reload_executable(compiled, devices[4:])
    check(moved(jax.device_put(x, split(devices[4:]))), X + 1, layout)


def test_wrong_tiles_raise_jax_own_errors_even_after_a_good_call(faked):
    plain = jax.device_put(X, jax.devices()[0])
    tiled = jax.device_put(X, here(TILED_ROWS))
    other = jax.device_put(X, here(Layout((0, 1), ((4, 128),))))
    f = jit(lambda x: x + 1, in_shardings=tiled.format)
    for_plain = jit(lambda x: x + 1).lower(plain).compile()
    for call, good, bad in [
        (f, tiled, plain),
        (f, tiled, other),
        (f.lower(tiled).compile(), tiled, plain),
        (for_plain, plain, tiled),
    ]:
        call(good), call(good)
        with pytest.raises(ValueError, match="does not match the layout|input layouts"):
            call(bad)


@pytest.mark.parametrize("tile", [(0, 2), (-3,), ()])
def test_invalid_tiles_are_refused(faked, tile):
    with pytest.raises(ValueError, match="invalid tile"):
        jax.device_put(X, here(Layout((0, 1), (tile,))))


def test_auto_needs_the_move_to_input_formats(faked):
    compiled = automatic.lower(DESCRIBED).compile()
    x = jax.device_put(X, jax.devices()[0])
    with pytest.raises(ValueError, match="compiled for input layouts that disagree"):
        compiled(x)
    result = compiled(jax.device_put(x, compiled.input_formats[0][0]))
    assert_array_equal(result, X + 1)
    assert_layout(result, Layout((1, 0)))
    assert_array_equal(compiled(result), X + 2)


def test_auto_for_every_kind_of_leaf(faked):
    keys = jax.random.split(jax.random.key(0), (2, 2))
    tree = X.reshape(2, 4, 6), X[0], X[0, 0], keys
    f = jit(lambda t: t, in_shardings=AUTO, out_shardings=AUTO)
    result = f(tree)
    assert_layout(result, tuple(map(Layout, [(2, 1, 0), (0,), (), (0, 1)])))
    faketools.assert_trees_all_equal(result, tree)


def test_uncommitted_results_of_auto_are_read_rightly(devices, faked):
    y = automatic(X)
    assert not y.committed
    assert_array_equal(y + 1, X + 2)
    assert_array_equal(automatic(y), X + 2)
    assert_array_equal(y + jax.device_put(X, devices[1]), 2 * X + 1)
    split = NamedSharding(Mesh(np.array(devices[:2]), "i"), P("i"))
    assert_array_equal(jax.device_put(y, split), X + 1)


def test_auto_with_donation(faked):
    step = jit(lambda x: x + 1, donate_argnums=0, in_shardings=AUTO, out_shardings=AUTO)
    compiled = step.lower(DESCRIBED).compile()
    x = jax.device_put(X, compiled.input_formats[0][0])
    assert_array_equal(compiled(x), X + 1)
    assert x.is_deleted()
    with pytest.raises(ValueError, match="Input layout being donated"):
        jit(lambda x: x + 1, donate_argnums=0, in_shardings=AUTO).lower(DESCRIBED)


def test_earlier_functions_follow_and_nothing_leaks():
    def order():
        compiled = automatic.lower(DESCRIBED).compile()
        assert automatic(X).format.layout == compiled.output_formats.layout
        return compiled.output_formats.layout.major_to_minor

    settings = dict(jax.config.values)
    first, second = fake_layouts(), fake_layouts()
    seen = [order()]
    for change in first.start, second.start, first.stop, second.stop:
        change()
        seen.append(order())
    assert seen == [(0, 1), (1, 0), (1, 0), (1, 0), (0, 1)]
    assert jax.config.values == settings


def test_an_array_loses_its_tiles_with_the_fake():
    with fake_layouts():
        x = jax.device_put(X, here(TILED_COLUMNS))
    check(x, X, Layout((1, 0), ()))


def test_jitted_functions_keep_their_interface(faked):
    tiled = here(TILED_COLUMNS)
    f = jit(
        lambda x, n: x * n, static_argnums=1, in_shardings=tiled, out_shardings=tiled
    )
    assert type(f) is type(automatic)
    assert f.eval_shape(X, 2).shape == f.trace(X, 2).out_info.shape == X.shape
    assert f.lower(X, 2).compile().memory_analysis().argument_size_in_bytes == X.nbytes
    assert_array_equal(jax.grad(lambda x: f(x, 3).sum())(X), np.full_like(X, 3))
    f.clear_cache()
    assert_array_equal(jit(lambda x: f(x, 2) + 1)(X), 2 * X + 1)


def test_refs_and_effects(faked):
    ref, seen = jax.new_ref(jnp.zeros(X.shape)), []

    def f(x):
        ref[...] += x
        jax.debug.callback(seen.append, x.sum(), ordered=True)
        return x + 1

    check(jit(f, out_shardings=here(TILED_ROWS))(X), X + 1, TILED_ROWS)
    jax.effects_barrier()
    assert_array_equal(ref[...], X)
    assert seen == [X.sum()]


def test_with_the_compilation_cache(faked):
    f = jit(lambda x: x + 1, out_shardings=here(TILED_COLUMNS))
    with faketools.fake_compilation_cache() as cache:
        f(X)
        cache.restart()
        result = f(X)
    assert (cache.misses, cache.hits) == (1, 1)
    check(result, X + 1, TILED_COLUMNS)


def naming_layouts(layout):
    """Functions that name `layout`, and each add one."""
    named = here(layout)
    return [
        jit(lambda x: x + 1, in_shardings=named, out_shardings=named),
        automatic,
        jit(lambda x: with_layout_constraint(x, layout) + 1),
        jit(lambda x: lax.with_sharding_constraint(x, named) + 1),
        lambda x: jax.device_put(x, named) + 1,
    ]


without_jit = pytest.mark.parametrize(
    "jit_off", [faketools.fake_jit, faketools.lockstep]
)


@without_jit
@pytest.mark.parametrize("layouts", [fake_layouts, contextlib.nullcontext])
@pytest.mark.parametrize("layout", [Layout((1, 0)), TILED_COLUMNS], ids=repr)
def test_layouts_are_accepted_with_jit_off(jit_off, layouts, layout):
    inputs = X, jnp.asarray(X), jax.device_put(X, jax.devices()[0])
    with layouts(), jit_off():
        for f, x in itertools.product(naming_layouts(layout), inputs):
            assert_array_equal(f(x), X + 1)


@without_jit
def test_with_jit_off_tiles_are_dropped_and_the_order_is_kept(jit_off):
    # These fill their tiles, so XLA would take them, and abort on the product.
    x = jax.device_put(np.ones((128, 128), "f"), jax.devices()[0])
    with jit_off():
        for y in (
            with_layout_constraint(x, TILED_COLUMNS),
            jax.device_put(x, here(TILED_COLUMNS)),
        ):
            assert_layout(y, Layout((1, 0), ()))
            assert_array_equal(y @ y, x * 128)


@without_jit
def test_with_jit_off_a_constraint_ties_no_value_to_a_device(devices, jit_off):
    x = jax.device_put(X, NamedSharding(Mesh(np.array(devices[:4]), "i"), P("i")))
    f = jit(lambda x: x + with_layout_constraint(jnp.ones(X.shape), Layout((1, 0))))
    with jit_off():
        assert_array_equal(f(x), X + 1)


@pytest.mark.parametrize("fake", [faketools.fake_pmap_and_jit, faketools.lockstep])
def test_tiles_inside_an_uncompiled_pmap_need_no_fake_layouts(fake):
    f = jax.pmap(lambda x: with_layout_constraint(x, TILED_COLUMNS) + 1)
    with fake():
        assert_array_equal(f(np.stack([X, X])), [X + 1] * 2)


def test_placement_and_executables_work_with_jit_off(faked):
    with faketools.fake_jit():
        for f in naming_layouts(TILED_COLUMNS):
            assert_array_equal(f(X), X + 1)
        check(jax.device_put(X, here(TILED_COLUMNS)), X, TILED_COLUMNS)
        compiled = automatic.lower(DESCRIBED).compile()
        assert_array_equal(
            compiled(jax.device_put(X, *compiled.input_formats[0])), X + 1
        )


@pytest.mark.parametrize("fake", ["fake_pmap", "fake_pmap_and_jit", "lockstep"])
def test_constraints_inside_a_faked_pmap(faked, fake):
    def f(x):
        return lax.psum(with_layout_constraint(x, TILED_COLUMNS), "i")

    x = X.reshape(2, 4, 6)
    with getattr(faketools, fake)():
        assert_array_equal(jax.pmap(f, "i")(x), [x.sum(0)] * 2)
