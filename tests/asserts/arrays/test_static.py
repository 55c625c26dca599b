"""Assertions on shapes, dtypes, scalars and structures."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import faketools as ft

X, Y, V = np.ones((2, 3), np.float32), np.ones((2, 4), np.float32), np.ones(0, int)
SPEC = jax.ShapeDtypeStruct((2, 3), jnp.bfloat16)
KEY = jax.eval_shape(jax.random.key, 0)
NAN = float("nan")
Point = collections.namedtuple("Point", "x y")

PASSING = {
    "shape": [
        (X, (2, 3)), (X, [2, None]), (X, ...), (X, (..., 3)), (X, (2, ..., 3)),
        (X, (2, frozenset({1, 3}))), (SPEC, (2, 3)), (1.5, ()), (V, (0,)),
        ([X, Y], (2, None)), ((X, 1), [(2, 3), ()]), ([X, Y], [..., (2, 4)]), ([], []),
    ],
    "rank": [(X, 2), (X, {0, 2}), (X, np.int64(2)), ([1, X], [0, {1, 2}])],
    "size": [(X, 6), (V, 0), (X, {5, 6}), ([X, Y], ({6}, ...)), (1, 1), (SPEC, 6)],
    "type": [
        (X, float), (X, jnp.float32), (X, "float32"), (X, jnp.inexact), (SPEC, float),
        (np.complex64(1), complex), ([1, True], [int, bool]), (X, {int, float}),
        (KEY, jax.dtypes.prng_key), (KEY, KEY.dtype), (np.uint8(1), int), (X, X.dtype),
    ],
    "equal_shape": [([X, SPEC],), ([X],), ({"a": X, "b": X}.values(),), ([1, 2.0],)],
    "equal_shape_prefix": [([X, Y], 1), ([X, Y], -1), ([X, V], 0)],
    "equal_shape_suffix": [([X, X[0]], 1), ([X, Y], 0)],
    "equal_rank": [([X, Y],)],
    "equal_size": [([X, X.T],)],
    "is_broadcastable": [((1, 3), (5, 2, 3)), ((), ())],
    "axis_dimension": [(X, -1, 3), (SPEC, 0, 2), ([[1, 2]], 1, 2), (V, 0, 0)],
    "axis_dimension_gt": [(X, 0, 1)],
    "axis_dimension_gteq": [(X, 0, 2)],
    "axis_dimension_lt": [(X, 0, 3)],
    "axis_dimension_lteq": [(X, 0, 2)],
    "scalar": [(1,), (NAN,), (np.float32(1),), (np.ones((), jnp.bfloat16),)],
    "scalar_in": [(1, 1, 2), (np.float32(1.5), 1, np.array(2), False)],
    "scalar_positive": [(np.array(1e-40, np.float32),), (10**400,)],
    "scalar_non_negative": [(0,), (np.float32(-0.0),)],
    "scalar_negative": [(np.int8(-1),)],
    "is_divisible": [(0, 3), (np.array(6), 3), (1.5, 0.5)],
    "not_both_none": [(None, 0)],
    "exactly_one_is_none": [(X, None)],
    "equal": [
        (X, X.copy()), ({"a": [X, 1]}, {"a": [X.copy(), 1]}), (np.ones(1), 1),
        (np.array(0.1, np.float32), 0.1), (Point(X, 1), (X, 1)), ({1}, {1}),
        (X.dtype, jnp.float32), (np.array([2, 3]), X.shape),
    ],
    "tree_no_nones": [({"a": X, "b": []},)],
    "tree_has_only_ndarrays": [({"a": X, "b": None},)],
    "tree_shape": [([X, SPEC], (2, None)), ([1.0], ())],
    "tree_shape_prefix": [([X, Y], (2, None)), ([X, Y], [2, {3, 4}]), ([X], ())],
    "tree_shape_suffix": [([X, X[0]], (3,)), ([X, Y], (2, None))],
    "trees_all_equal_structs": [({"a": 1}, {"a": X})],
    "trees_all_equal_shapes": [([X, 1, "a"], [SPEC, np.ones(()), "b"])],
    "trees_all_equal_sizes": [([X], [X.T])],
    "trees_all_equal_dtypes": [([X, 1.0, KEY], [Y, 2.0, KEY])],
    "trees_all_equal_shapes_and_dtypes": [([X], [X], [X])],
}  # fmt: skip

FAILING = {
    "shape": [
        (None, (), "None is not an array"), ("ab", (), "not an array"),
        (X, (2, 4), r"f32\[2,3\] has shape \(2, 3\), expected \(2, 4\)"),
        (X, (2, 3, None), "expected"), (X, (None,), "expected"),
        (X, (2, ..., 1, 3), "expected"), (X, 2, "must be a tuple"),
        (X, (9, ..., ...), "only one"), (X, (..., ...), "only one"),
        (X, (2, -1), "None for any"), (X, (2, X), "None for any"),
        ([X, Y], (2, 3), "1 of 2 inputs"), ([X], [(2, 3)] * 2, "1 input but 2"),
        ([], (2,), "empty list"), ([[1, 2]], (), "list is not"),
    ],
    "rank": [
        ({"w": X}, 0, "dict is not"), (X, 1, "has rank 2"), (X, None, "must be"),
        (X, [[2]], "must be"), (X, ..., "must be"), (X, np.array([2]), "must be"),
    ],
    "size": [
        (None, 1, "not an array"), (X, 0, "has size 6"), (X, None, "nothing"),
        (X, ..., "nothing"),
    ],
    "type": [
        (None, float, "not an array"), ("float32", float, "not an array"),
        (X, int, "float32, expected int"), (SPEC, jnp.float32, "bfloat16"),
        (1.0, None, "expected a dtype"), (True, int, "bool"), (KEY, int, "key"),
        (X, np.dtype("float64"), "float64"), (KEY, "uint32", "key"),
        (X, jax.Array, "expected a dtype"),
    ],
    "equal_shape": [(X, "list of arrays"), ([X, Y], "input 1"), ([None] * 2, "None")],
    "equal_shape_prefix": [([X, Y], 2, "prefix"), ([X, Y], None, "integer")],
    "equal_shape_suffix": [([X, Y], 1, "suffix"), (X, 1, "list of arrays")],
    "equal_rank": [([X, V], "rank 1"), ({"a": X}, "list of arrays")],
    "equal_size": [([X, Y], "size 8"), ([], "empty")],
    "is_broadcastable": [((2,), (3,), "not"), ((1,), (), "not"), (V, V, "shapes")],
    "axis_dimension": [(X, 2, 1, "no axis 2"), (X, 0, 3, "size 2"), (1, 0, 1, "no")],
    "axis_dimension_gt": [(X, 0, 2, "more than 2"), (X, 0, NAN, "nan")],
    "axis_dimension_gteq": [(X, 0, 3, "at least")],
    "axis_dimension_lt": [(X, 0, 2, "less than")],
    "axis_dimension_lteq": [(X, 0, 1, "at most")],
    "axis_dimension_comparator": [(X, 1, lambda n: n < 2, "few", "expected few")],
    "scalar": [(X, "rank 0"), (None, "None"), (1j, "real"), ("1", "real")],
    "scalar_in": [(NAN, 0, 1, "nan"), (1, 0, 1, False, r"\(0, 1\)"), (1, NAN, 2, "in")],
    "scalar_positive": [(NAN, "nan is not > 0"), (0, "0 is not")],
    "scalar_non_negative": [(NAN, "nan"), (np.float32(-1e-40), ">= 0")],
    "scalar_negative": [(NAN, "nan"), (0.0, "< 0")],
    "is_divisible": [(5, 2, "5 is not"), (0, 0, "by 0"), (NAN, 1, "nan")],
    "not_both_none": [(None, None, "both")],
    "exactly_one_is_none": [(None, None, "None and None"), (X, 1, "and 1")],
    "equal": [
        (1, 2, "1 != 2"), (NAN, NAN, "nan"), (X, X[0], "shapes"), (X, 1, "shapes"),
        ([X], [X + 1], r"\[0\].*6 of 6"), ([X], (X,), "!="), (X, None, "shapes"),
        ({"a": X, "b": 1}, {"a": X, "b": 2}, r"\['b'\]  1 != 2"),
    ],
    "tree_no_nones": [({"a": [None]}, r"\['a'\]\[0\]"), (None, "1 of 1")],
    "tree_has_only_ndarrays": [([X, 1.0], r"\[1\]  float")],
    "tree_shape": [([X, Y], (2, 3), "1 of 2 leaves"), (["a"], (), "not an array")],
    "tree_shape_prefix": [([X], (2, 3, None), "expected"), ([X], 2, "tuple")],
    "tree_shape_suffix": [([X], (2,), r"\(\.\.\., 2\)")],
    "trees_all_equal_structs": [
        ({"a": X, "c": 1}, {"b": X, "c": 1}, r"(?s)\['a'\]  missing.*\['b'\]  extra"),
        ([1], (1,), "list in tree 0, tuple in tree 1"), ([None], [1], "None in tree 0"),
        ([[1], [1]], "at least two trees"),
    ],
    "trees_all_equal_shapes": [([X], [Y], r"3\] vs f32\[2,4\]"), ("a", 1, "not")],
    "trees_all_equal_sizes": [([X], [Y], "6 vs 8")],
    "trees_all_equal_dtypes": [([X], [SPEC], "float32 vs bfloat16")],
    "trees_all_equal_shapes_and_dtypes": [([X, X], [Y, SPEC], "2 of 2")],
    "trees_all_equal_comparator": [
        (lambda a, b: a == b, lambda a, b: f"{a}/{b}", [1, 2], [1, 3], "2/3"),
        (lambda a, b: True, X, X, X, "two functions"),
    ],
}  # fmt: skip


def cases(table):
    return [(name, case) for name, each in table.items() for case in each]


@pytest.mark.parametrize(("name", "args"), cases(PASSING))
def test_passes(name, args):
    assert getattr(ft, f"assert_{name}")(*args) is None


@pytest.mark.parametrize(("name", "case"), cases(FAILING))
def test_fails(name, case):
    *args, text = case
    check = getattr(ft, f"assert_{name}")
    with pytest.raises(AssertionError, match=text) as caught:
        check(*args)
    assert len(caught.traceback) == 1
    with pytest.raises(KeyError, match="mine"):
        check(*args, custom_message="mine", exception_type=KeyError)


def test_dims():
    ft.assert_equal_shape([X, Y], dims=0)
    with pytest.raises(AssertionError, match=r"\[2, 4\]"):
        ft.assert_equal_shape([X, Y], dims=(0, -1))
    with pytest.raises(ValueError, match="not axes"):
        ft.assert_equal_shape([X, Y], dims=2)


def test_static_assertions_add_nothing_and_take_symbolic_sizes():
    def fn(x):
        batch = x.shape[0]
        ft.assert_shape(x, ft.Dimensions(B=batch)["B3"])
        ft.assert_size(x, 3 * batch)
        ft.assert_is_divisible(batch, 2)
        ft.assert_type(x, float)
        ft.assert_equal(x.shape, (batch, 3))
        ft.assert_trees_all_equal_shapes_and_dtypes([x], [x])

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*b, 3"), np.float32)
    assert not jax.make_jaxpr(fn)(spec).eqns


def test_dimensions():
    dims = ft.Dimensions(B=3, T=5, Z=0)
    dims["_N"] = X.shape
    dims.W = None
    assert dims["(BT)1*NW"] == (15, 1, None, 3, None)
    assert (dims.size("BT"), dims.size("BZ"), dims[""]) == (15, 0, ())
    del dims["WZ"]
    with pytest.raises(ValueError, match="both 2 and 3"):
        dims["NN"] = 2, 3
    for key in "(B", "()", "((B))", "(B*)":
        with pytest.raises(ValueError, match="parentheses|wildcard"):
            dims[key]
    with pytest.raises(ValueError, match="no size"):
        ft.Dimensions(B=-1).size("B")
    with pytest.raises(KeyError):
        dims["Q"]
    with pytest.raises(TypeError, match="integer"):
        dims.B = 2.5
    assert repr(dims) == "Dimensions(B=3, N=3, T=5)"
