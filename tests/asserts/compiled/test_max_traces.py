import functools

import jax
import numpy as np
import pytest

import faketools as ft


@pytest.fixture(autouse=True)
def fresh_counts():
    ft.clear_trace_counter()


def scale(x, factor=2):
    return x * factor


@pytest.mark.parametrize(
    ("second", "change"),
    [
        (np.ones(3, np.float32), r"x  f32\[\] -> f32\[3\]"),
        (1.0, r"x  f32\[\] -> weak f32\[\]"),
    ],
)
def test_says_what_changed(second, change):
    fn = jax.jit(ft.assert_max_traces(functools.partial(scale, factor=3), n=1))
    assert fn(np.float32(1)) == fn(np.float32(2)) - 3
    with pytest.raises(AssertionError, match=f"(?s)scale was traced 2 times.*{change}"):
        fn(second)


def test_static_arguments_count():
    fn = jax.jit(ft.assert_max_traces(1)(lambda size: size), static_argnums=0)
    fn(1)
    with pytest.raises(AssertionError, match="size  1 -> 2"):
        fn(2)
    ft.clear_trace_counter()
    fn(3)


@pytest.mark.parametrize(
    ("first", "second", "change"),
    [
        (("x" * 300, 1, "y" * 300), ("x" * 300, 2, "y" * 300), r"option\[1\]  1 -> 2"),
        (*(functools.partial(scale, factor=n) for n in (1, 2)), "'factor'.: 1 -> 2"),
        (*(functools.partial(scale) for _ in range(2)), "differ only by identity"),
    ],
)
def test_the_two_sides_never_read_the_same(first, second, change):
    fn = jax.jit(ft.assert_max_traces(lambda option: 0, 1), static_argnums=0)
    fn(first)
    with pytest.raises(AssertionError, match=change):
        fn(second)


def test_function_made_anew():
    def step():
        jax.jit(ft.assert_max_traces(lambda x: x, 1, exception_type=KeyError))(1)

    step()
    with pytest.raises(KeyError, match="made anew"):
        step()


def test_what_is_not_a_retrace():
    first = ft.assert_max_traces(scale, n=1)
    second = ft.assert_max_traces(scale, n=1)
    for fn in first, second:
        fn(1), fn(2), jax.jit(fn)(1), jax.jit(fn)(2)
    ft.chexify(jax.jit(first))(1)
    with ft.fake_jit():
        assert jax.grad(first)(1.0) == jax.grad(first)(2.0) == 2


@pytest.mark.parametrize("transform", [jax.jit, jax.pmap, jax.vmap, jax.grad])
def test_wrong_order(transform):
    with pytest.raises(ValueError, match="already transformed"):
        ft.assert_max_traces(transform(scale), n=1)


@pytest.mark.parametrize("n", [None, -1, 1.5])
def test_bad_limit(n):
    with pytest.raises(AssertionError, match="n must be"):
        ft.assert_max_traces(scale, n)
