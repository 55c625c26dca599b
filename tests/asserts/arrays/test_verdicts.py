"""No assertion passes without having compared, and each failure names its cause."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import faketools as ft
from faketools._jax import unknowns

X = np.ones((2, 3), np.float32)
BY_VALUE = [
    ft.assert_trees_all_equal,
    ft.assert_trees_all_close,
    ft.assert_trees_all_close_ulp,
]
BY_TYPE = [
    ft.assert_trees_all_equal_shapes,
    ft.assert_trees_all_equal_sizes,
    ft.assert_trees_all_equal_dtypes,
    ft.assert_trees_all_equal_shapes_and_dtypes,
]


def by(comparator):
    return functools.partial(
        ft.assert_trees_all_equal_comparator, comparator, lambda a, b: "unequal"
    )


def traced(check, **options):
    return ft.chexify(jax.jit(lambda *a: check(*a, **options)), async_check=False)


COMPARISONS = [*BY_VALUE, *BY_TYPE, by(np.allclose), ft.assert_equal]
OF_ONE_TREE = [
    ft.assert_tree_all_finite,
    lambda tree: ft.assert_tree_shape(tree, ...),
    lambda tree: ft.assert_tree_shape_prefix(tree, (None,)),
    lambda tree: ft.assert_tree_shape_suffix(tree, (None,)),
]


@pytest.mark.parametrize("check", COMPARISONS)
def test_callable_leaves_are_compared(check, failure):
    model = lambda f: {"w": X, "act": f}
    check(model(jax.nn.relu), model(jax.nn.relu))
    assert "relu" in failure(check, model(jax.nn.relu), model(jnp.tanh))
    leaky = functools.partial(functools.partial, jax.nn.leaky_relu)
    text = failure(check, model(leaky(slope=1)), model(leaky(slope=2)))
    assert ".keywords['slope']" in text
    assert "only by identity" in failure(check, model(leaky()), model(leaky()))


@pytest.mark.parametrize(
    "check", [*OF_ONE_TREE, *(lambda t, c=c: c(t, t) for c in BY_TYPE)]
)
def test_callables_alone_are_refused(check):
    check({"w": X, "act": jax.nn.relu, "dtype": jnp.float32})
    with pytest.raises(ft.MisuseError, match="nothing would be checked"):
        check({"act": jax.nn.relu})


def test_a_callable_is_still_no_array(failure):
    assert "1 of 2" in failure(ft.assert_tree_has_only_ndarrays, [X, jax.nn.relu])
    assert failure(ft.assert_trees_all_equal_shapes, [X, jax.nn.relu], [X, 1.0])


def test_callable_that_hides_weights_is_not_finite():
    model = type("Model", (), {"__call__": lambda self: None})()
    ft.assert_tree_all_finite([model, X])
    model.layers = [{"w": X * np.nan}]
    with pytest.raises(ft.MisuseError, match="make it a pytree"):
        ft.assert_tree_all_finite([model, X])


def equinox_model(seed):
    eqx = pytest.importorskip("equinox")
    return eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed))


def nnx_model(seed):
    nnx = pytest.importorskip("flax.nnx")
    return nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.relu)


@pytest.mark.parametrize("make", [equinox_model, nnx_model])
def test_models_of_libraries(make, failure):
    model, same, other = make(0), make(0), make(1)
    for check in COMPARISONS:
        check(model, same)
    for check in BY_TYPE:
        check(model, other)
    for check in OF_ONE_TREE:
        check(model)
    assert ".layers[0]." in failure(ft.assert_trees_all_close, model, other)
    ft.assert_numerical_grads(lambda m, x: m(x), (model, jnp.ones(2)), order=1)


@pytest.mark.parametrize(
    "check", [*BY_VALUE, lambda a, b: ft.assert_tree_all_finite(a)]
)
@pytest.mark.parametrize(
    "abstract",
    [jax.ShapeDtypeStruct((2,), "f"), jax.core.ShapedArray((2,), np.float32)],
)
def test_abstract_arrays_have_no_values(check, abstract):
    with pytest.raises(ft.MisuseError, match=r"(?s)1 leaf cannot be.*has no values"):
        check([abstract], [abstract])


@pytest.mark.parametrize(
    "answer",
    [
        lambda a, b: list(a == b),
        lambda a, b: (x == y for x, y in zip(a, b, strict=True)),
        lambda a, b: {"shape": True, "values": [a == b]},
        lambda a, b: (True, a == b),
    ],
)
@pytest.mark.parametrize("wrap", [lambda check: check, traced])
def test_every_answer_of_a_comparator_counts(answer, wrap, failure):
    check = wrap(by(answer))
    check([X[0], X[0]], [X[0], X[0]])
    assert "[1]" in failure(check, [X[0], X[0]], [X[0], np.float32([1, 1, 0])])


@pytest.mark.parametrize("answer", [[False], [], None, NotImplemented])
def test_answers_that_are_no_yes(answer, failure):
    assert failure(by(lambda a, b: answer), X, X)
    assert failure(ft.assert_axis_dimension_comparator, X, 0, lambda n: answer, "")


@pytest.mark.parametrize("wrap", [lambda f, **k: functools.partial(f, **k), traced])
def test_modulus_that_overflows(wrap, failure):
    a, b = np.complex64(3e38j), np.complex64(3e38 + 3e38j)
    assert failure(wrap(ft.assert_trees_all_close), a, b)
    assert failure(wrap(ft.assert_trees_all_close, rtol=0.7), a, b)
    wrap(ft.assert_trees_all_close, rtol=0.71)(a, b)
    wrap(ft.assert_trees_all_close, rtol=0, atol=3.1e38)(a, b)


@pytest.mark.parametrize("n", [2**53, 2**63, 2**64, 2**200])
def test_large_integers_are_not_rounded(n, failure):
    for other in float(n), complex(n), n:
        assert failure(ft.assert_trees_all_equal, n + 1, other)
        assert failure(ft.assert_trees_all_close, other, n + 2, rtol=0, atol=1)
        assert failure(ft.assert_trees_all_close_ulp, n + 1, other, maxulp=0)
        assert failure(ft.assert_equal, np.array(n + 1)[()], other)
        ft.assert_trees_all_equal(n, other)
        ft.assert_trees_all_close(n + 1, other, rtol=0, atol=1)
        ft.assert_trees_all_close(n + 1, other)
    assert failure(ft.assert_is_divisible, n + 1, 2.0)
    assert failure(ft.assert_trees_all_close, n**40, 1.0)
    assert failure(ft.assert_trees_all_close, n**40, math.inf)


def test_selections_of_no_axis_are_refused():
    for check in ft.assert_equal_shape_prefix, ft.assert_equal_shape_suffix:
        with pytest.raises(ft.MisuseError, match="leaves no axis"):
            check([np.ones(3), np.ones(4)], -1)
    for dims in [], (), range(0), np.zeros(0, int):
        with pytest.raises(ft.MisuseError, match="dims is empty"):
            ft.assert_equal_shape([X, X.T], dims=dims)


def test_deleted_array_is_not_called_wrong(failure):
    x = jnp.ones(2)
    x.delete()
    assert "not finite" not in failure(ft.assert_tree_all_finite, [x, X])
    assert "differ" not in failure(ft.assert_trees_all_close, x, x)
    text = failure(ft.assert_tree_all_finite, [x, X * np.nan])
    assert "1 of 2 leaves are not finite, and 1 leaf cannot be checked" in text
    assert "deleted" in failure(ft.assert_numerical_grads, jnp.sin, [x], 1)


def test_static_data_is_shown_where_it_differs(failure):
    names = [f"option{i}" for i in range(30)]
    config = dataclasses.make_dataclass("Config", names, frozen=True)
    layer = dataclasses.make_dataclass("Layer", ["w", "config"])
    jax.tree_util.register_dataclass(layer, ["w"], ["config"])
    a = config(*range(30))
    b = dataclasses.replace(a, option15=-1)
    text = failure(ft.assert_trees_all_close, [layer(X, a)], [layer(X, b)])
    assert ".config.option15: 15 in tree 0, -1 in tree 1" in text
    assert ".option15  15 != -1" in failure(ft.assert_equal, a, b)
    long = "x" * 300
    text = failure(ft.assert_trees_all_equal, f"{long}a{long}", f"{long}b{long}")
    assert "xax" in text
    assert "xbx" in text
    assert "NaN equals nothing" in failure(ft.assert_equal, X * np.nan, X * np.nan)


def test_line_of_a_traced_check_is_the_users(failure):
    nnx = pytest.importorskip("flax.nnx")
    check = ft.chexify(nnx.jit(ft.assert_tree_all_finite), async_check=False)
    assert f"at {__file__}" in failure(lambda: check(X * np.nan))


def test_bad_element_comes_with_its_mesh_coordinates(mesh, put, failure):
    values = np.ones((8, 4), np.float32)
    values[5, 1] = np.nan
    places = {P("d", "m"): "d=1, m=0", P(("m", "d")): "d=0, m=1", P(None, "m"): "m=0"}
    for spec, place in places.items():
        text = failure(ft.assert_tree_all_finite, put(mesh, spec, values))
        assert f"shard at {place}  1 of 32 elements, first at [5, 1]" in text
    assert "shard" not in failure(ft.assert_tree_all_finite, put(mesh, P(), values))
    x, y = put(mesh, P("d"), values), put(mesh, P(None, "m"), np.ones_like(values))
    assert "shard at d=1 vs at m=0" in failure(ft.assert_trees_all_equal, x, y)
    assert "shard at d=1" in failure(jax.vmap(ft.assert_tree_all_finite, 1), x)
    if mesh.explicit_axes:
        assert "shard at d=1" in failure(traced(ft.assert_tree_all_finite), x)
    held = [jax.device_put(np.nan if d.id == 2 else 1.0, d) for d in mesh.devices.flat]
    z = jax.make_array_from_single_device_arrays((), jax.NamedSharding(mesh, P()), held)
    assert "at d=1, m=0  nan (copy on cpu:2)" in failure(ft.assert_tree_all_finite, z)


def test_large_fake_mesh_is_read_as_one_array(failure, monkeypatch):
    values = np.ones((64, 64), np.float32)
    values[50, 7] = np.inf
    with ft.fake_mesh(4096):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (64, 64)), ("d", "m"))
        x = jax.device_put(values, jax.NamedSharding(mesh, P("d", "m")))
        monkeypatch.setattr(type(x), "addressable_shards", None)
        ft.assert_trees_all_close(x, values)
        assert "shard at d=50, m=7 " in failure(ft.assert_tree_all_finite, x)


@pytest.mark.parametrize(
    "check",
    [
        *(lambda x, c=c: c([x], [x]) for c in [*BY_VALUE, ft.assert_equal]),
        lambda x: by(lambda a, b: True)(x, x),
        lambda x: ft.assert_numerical_grads(jnp.sin, [x], 1),
        lambda x: ft.assert_scalar_in(x, 0, 2),
        lambda x: ft.assert_is_divisible(x, 1),
        ft.assert_scalar_positive,
        ft.assert_tree_all_finite,
    ],
)
def test_values_that_a_fake_cannot_know_are_refused(check, line, put, monkeypatch):
    x = put(line, P(), np.float32(1))
    check(x)
    explain = lambda subject, aspect: "use real devices" if subject is x else None
    monkeypatch.setattr(unknowns, "_explainers", [explain])
    with pytest.raises(ft.MisuseError, match="cannot be checked: use real devices"):
        check(x)
    ft.assert_trees_all_equal_shapes_and_dtypes(x, x)


@pytest.mark.parametrize("check", [*BY_VALUE, ft.assert_equal])
def test_masks_are_compared(check, failure):
    masked = lambda *mask: np.ma.array([1.0, 2.0], mask=mask)
    check({"x": masked(0, 1)}, {"x": masked(0, 1)})
    check(masked(0, 0), jnp.array([1.0, 2.0]))
    for other in masked(1, 0), np.array([1.0, 2.0]), jnp.array([1.0, 2.0]):
        text = failure(check, {"x": other}, {"x": masked(0, 1)})
        assert "['x']" in text
        assert "different elements are masked" in text


@pytest.mark.parametrize(
    ("capture", "path"),
    [
        (lambda w: lambda x: x @ w, ".<closure>.w"),
        (lambda w: lambda x, w=w: x @ w, ".__defaults__[0]"),
        (lambda w: functools.partial(jnp.dot, b={"w": w}), ".keywords['b']['w']"),
        (lambda w: jax.jit(lambda x: x @ w), ".__wrapped__.<closure>.w"),
    ],
)
def test_arrays_that_a_function_captures_must_be_finite(capture, path, failure):
    ft.assert_tree_all_finite({"w": X, "f": capture(X)})
    text = failure(ft.assert_tree_all_finite, {"w": X, "f": capture(X * np.nan)})
    assert f"['f']{path}" in text


def test_masked_answer_of_a_comparator_is_no_yes(failure):
    masked = np.ma.array([1, 2], mask=[False, True])
    assert failure(by(lambda a, b: a == b), masked, np.array([1, 3]))
    by(lambda a, b: a == b)(np.ma.array([1, 3]), np.array([1, 3]))
