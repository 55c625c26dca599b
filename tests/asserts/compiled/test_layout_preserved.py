import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from support import run_code

import faketools
from faketools import assert_layout_preserved

X = np.arange(24.0, dtype=np.float32).reshape(4, 6)
donating = functools.partial(jax.jit, donate_argnums=0)


def add_one(x):
    return jax.tree.map(lambda leaf: leaf + 1, x)


def formats(tree):
    return jax.tree.map(lambda leaf: leaf.format, tree)


@pytest.fixture
def row():
    return jax.device_put(X, jax.devices()[0])


@pytest.fixture
def column(row):
    return jax.device_put(X, Format(Layout((1, 0)), row.sharding))


def message(*args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        assert_layout_preserved(*args, **kwargs)
    return str(caught.value)


def test_column_major_state_needs_out_shardings(column):
    assert message(donating(add_one), column) == (
        "assert_layout_preserved: 1 of 1 donated leaves come back in another format\n"
        "  x  f32[4,6]  goes in with Layout((1, 0)), returns with Layout((0, 1)) as "
        "result\n"
        "A loop that feeds them back copies them or compiles again. Give jax.jit the "
        "state's own formats as out_shardings."
    )
    assert_layout_preserved(donating(add_one, out_shardings=column.format), column)
    np.testing.assert_array_equal(column, X)


@pytest.mark.parametrize("before", [(0, 1), (1, 0)])
@pytest.mark.parametrize("after", [None, (0, 1), (1, 0)])
def test_the_verdict_is_what_a_real_call_shows(row, before, after):
    x = jax.device_put(X, Format(Layout(before), row.sharding))
    out = after and Format(Layout(after), row.sharding)
    step = donating(add_one, out_shardings=out)
    try:
        assert_layout_preserved(step, x)
        passed = True
    except AssertionError:
        passed = False
    assert passed == (x.format == step(x).format)


def test_it_does_not_run_the_function(row):
    calls = []
    step = donating(lambda x: jax.debug.callback(calls.append, x) or x + 1)
    assert_layout_preserved(step, row)
    jax.effects_barrier()
    assert not calls
    assert not row.is_deleted()


def test_nothing_donated_is_not_a_pass(row):
    for function, args in [
        (jax.jit(add_one), (row,)),
        (add_one, (row,)),
        (functools.wraps(donating(add_one))(lambda x: x), (row,)),
        (donating(lambda state, x: x), ({}, row)),
    ]:
        with pytest.raises(ValueError, match="nothing is donated"):
            assert_layout_preserved(function, *args)


def test_state_is_paired_by_structure(row, column):
    state = {"a": row, "b": column}

    def step(batch, state):
        return batch * 2, add_one(state)  # The first result looks like state['a'].

    good = jax.jit(
        step, donate_argnums=1, out_shardings=(column.format, formats(state))
    )
    assert_layout_preserved(good, X, state)
    swapped = {"a": column.format, "b": row.format}
    bad = jax.jit(step, donate_argnums=1, out_shardings=(row.format, swapped))
    text = message(bad, X, state)
    assert "2 of 2 donated leaves" in text
    assert "state['b']  f32[4,6]  goes in with Layout((1, 0))" in text
    assert "as result[1]['b']" in text


def test_a_lone_array_takes_no_leaf_of_a_state(row, column):
    step = jax.jit(
        lambda x, state: (add_one(state), [[x + 1]]),
        donate_argnums=(0, 1),
        out_shardings=(row.format, column.format),
    )
    assert_layout_preserved(step, column, (row, row + 1))


def test_state_that_returns_in_parts(row, column):
    def step(state):
        return state[0].sum(), *add_one(state)

    good = donating(step, out_shardings=(None, column.format, row.format))
    assert_layout_preserved(good, (column, row))
    assert "state[0]" in message(donating(step), (column, row))


def test_state_that_does_not_return_fails(row):
    for f in jnp.sum, jnp.transpose, lambda x: x.astype(jnp.bfloat16):
        assert "1 of 1 donated leaves do not come back" in message(donating(f), row)


def test_state_that_is_only_overwritten(row, column):
    reset = donating(lambda x: jnp.zeros((4, 6)), keep_unused=True)
    assert_layout_preserved(reset, row)
    assert_layout_preserved(reset, X)
    assert "goes in with Layout((1, 0))" in message(reset, column)


def test_static_and_keyword_arguments_methods_and_partials(column):
    class Trainer:
        @functools.partial(
            jax.jit, static_argnames=("self", "jitted"), donate_argnames="state"
        )
        def step(self, rate, state, *, jitted):
            return state * rate * len(jitted)

    step = Trainer().step
    assert "\n  state  f32" in message(step, 0.1, column, jitted="yes")
    assert "\n  state  f32" in message(step, state=column, rate=0.1, jitted="yes")
    assert_layout_preserved(functools.partial(step, 0.1, jitted="yes"), X)


def test_scalars_keys_and_descriptions_of_arrays(column):
    step = donating(lambda s: (s[0] + 1, jax.random.split(s[1])[0]))
    assert_layout_preserved(step, (0, jax.random.key(0)))
    described = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=column.format)
    assert_layout_preserved(donating(add_one, out_shardings=column.format), described)
    assert "goes in with Layout((1, 0))" in message(donating(add_one), described)


def test_another_sharding_fails(devices):
    mesh = Mesh(np.array(devices[:2]), "i")
    x = jax.device_put(X, NamedSharding(mesh, P("i")))
    assert_layout_preserved(donating(add_one), x)
    gather = donating(add_one, out_shardings=NamedSharding(mesh, P()))
    assert "goes in P('i') on mesh(i=2) of cpu:0, cpu:1, returns P()" in message(
        gather, x
    )


def test_auto_and_executables(row):
    auto = Format(Layout.AUTO)
    step = donating(add_one, in_shardings=auto, out_shardings=auto)
    described = jax.ShapeDtypeStruct(X.shape, X.dtype)
    with faketools.fake_layouts():
        assert_layout_preserved(step, described)
        compiled = step.lower(described).compile()
        assert_layout_preserved(compiled, jax.device_put(X, *compiled.input_formats[0]))
        assert "args[0]  f32[4,6]  goes in with Layout((0, 1))" in message(
            compiled, row
        )


def test_lost_tiles_fail(row):
    with faketools.fake_layouts():
        x = jax.device_put(X, Format(Layout((0, 1), ((8, 128),)), row.sharding))
        assert "tiling=((8, 128),)), returns with" in message(donating(add_one), x)
        assert_layout_preserved(donating(add_one, out_shardings=x.format), x)


def test_tiles_without_the_fake_never_abort():
    # XLA's CPU compiler can abort on a tiled matrix product.
    run_code("""
        import faketools, jax, numpy as np, pytest
        from jax.experimental.layout import Format, Layout, with_layout_constraint
        faketools.fake_devices(2).start()
        x, layout = np.ones((6, 6), "f4"), Layout((0, 1), ((8, 128),))
        tiled = Format(layout, jax.device_put(x).sharding)
        f = lambda x: x @ x.T
        step = jax.jit(f, donate_argnums=0, in_shardings=tiled, out_shardings=tiled)
        faketools.assert_layout_preserved(step, x)
        faketools.assert_executable_portable(step, x)
        faketools.assert_executable_portable(
            lambda x: f(with_layout_constraint(x + 1, layout)), x
        )
        lossy = jax.jit(f, donate_argnums=0, in_shardings=tiled)
        with pytest.raises(AssertionError, match="another format"):
            faketools.assert_layout_preserved(lossy, x)
        with faketools.fake_layouts():
            assert (step(x) == 6).all()
    """)


def test_under_fake_jit(column):
    with faketools.fake_jit():
        assert "another format" in message(donating(add_one), column)


def test_deleted_and_traced_arguments_are_refused(row):
    step = donating(add_one)
    with pytest.raises(ValueError, match="x is being traced"):
        jax.jit(lambda x: assert_layout_preserved(step, x))(X)
    row.delete()
    with pytest.raises(ValueError, match="x was deleted"):
        assert_layout_preserved(step, row)


def test_common_options(column):
    step = donating(add_one)
    with pytest.raises(KeyError, match="^'step 3'$"):
        assert_layout_preserved(
            step,
            column,
            custom_message="step {}",
            custom_message_format_vars=[3],
            include_default_message=False,
            exception_type=KeyError,
        )
    with pytest.raises(TypeError, match="exception_type must be"):
        assert_layout_preserved(step, X, exception_type="no")
    faketools.disable_asserts()
    try:
        assert_layout_preserved(step, column)
    finally:
        faketools.enable_asserts()
