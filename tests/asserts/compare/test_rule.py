"""The comparison rule agrees with numpy.testing, and traced verdicts with eager."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays

import faketools as ft


def passes(check, *args, **kwargs):
    try:
        with np.errstate(all="ignore"):
            check(*args, **kwargs)
    except AssertionError:
        return False
    return True


@st.composite
def pairs(draw, dtypes, shapes):
    """Two arrays that are often equal or nearly so."""
    dtype, shape = draw(st.sampled_from(dtypes)), draw(st.sampled_from(shapes))
    a = draw(arrays.arrays(dtype, shape))
    kind = draw(st.sampled_from(["same", "near", "near", "other"]))
    if kind == "other":
        other = draw(st.sampled_from(dtypes))
        return a, draw(arrays.arrays(other, st.sampled_from([shape, ()])))
    if kind == "same" or a.dtype.kind not in "fc":
        return a, a.copy()
    factor = draw(st.sampled_from([1e-7, 9e-7, 1e-6, 1.1e-6, 1e-3, 1.001e-3, 0.1]))
    with np.errstate(all="ignore"):
        return np.asarray(a * (1 + factor), dtype), a


NUMPY_DTYPES = ["f2", "f4", "f8", "c8", "i1", "u4", "?"]


@settings(max_examples=500)
@given(
    pairs(NUMPY_DTYPES, [(), (0,), (3,), (2, 2)]),
    st.sampled_from([0, 1e-6, 1e-3]),
    st.sampled_from([0, 1e-7, 0.5]),
    st.booleans(),
    st.booleans(),
)
def test_rule_is_numpys(pair, rtol, atol, strict, equal_nan):
    options = {"rtol": rtol, "atol": atol, "strict": strict, "equal_nan": equal_nan}
    assert passes(ft.assert_trees_all_close, *pair, **options) == passes(
        np.testing.assert_allclose, *pair, **options
    )
    assert passes(ft.assert_trees_all_equal, *pair, strict=strict) == passes(
        np.testing.assert_array_equal, *pair, strict=strict
    )


@given(st.floats(-1e30, 1e30).map(np.float32), st.integers(-4, 4), st.integers(0, 3))
def test_ulps_count_representable_numbers(start, steps, maxulp):
    end = start
    with np.errstate(under="ignore"):
        for _ in range(abs(steps)):
            end = np.nextafter(end, np.float32(np.inf * steps))
    verdict = passes(ft.assert_trees_all_close_ulp, start, end, maxulp=maxulp)
    assert verdict == (abs(steps) <= maxulp)


def every_check(a, b):

    return [
        functools.partial(ft.assert_trees_all_equal, a, b),
        functools.partial(ft.assert_trees_all_close, a, b, equal_nan=False),
        functools.partial(ft.assert_trees_all_close, a, b, rtol=1e-3, atol=1e-7),
        functools.partial(ft.assert_trees_all_close_ulp, a, b, maxulp=2),
        functools.partial(ft.assert_scalar_non_negative, a[0]),
        functools.partial(ft.assert_tree_all_finite, a),
    ]


TRACED = ft.chexify(
    jax.jit(lambda a, b: [check() for check in every_check(a, b)]), async_check=False
)


@settings(max_examples=250)
@given(pairs(["f2", "f4", "i4"], [(2,)]).filter(lambda pair: pair[1].shape))
def test_traced_verdict_and_wording_are_the_eager_ones(pair):
    eager, traced = [], []
    for check in every_check(*pair):
        try:
            check()
        except AssertionError as error:
            eager.append(str(error))
    try:
        TRACED(*map(jnp.asarray, pair))
    except AssertionError as error:
        traced = [str(error), *getattr(error, "__notes__", [])]
    assert len(traced) == len(eager)
    for ours, theirs in zip(eager, traced, strict=True):
        assert ours in theirs
