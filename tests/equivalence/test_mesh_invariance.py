import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import faketools as ft
from faketools import assert_mesh_invariant as invariant

SQUARE = [{"d": 2, "m": 4}]


def mapped(body, value, spec, out):
    function = jax.shard_map(body, in_specs=spec, out_specs=out, check_vma=False)
    return jax.jit(function)(jax.device_put(value, spec))


def sharded(fn):
    """Makes `fn` use the mesh, which it must in order to pass."""
    return lambda mesh: (jax.device_put(np.ones(8), P("d")), fn(mesh))


def total(axes, dtype=np.float32, size=64):
    value = np.random.default_rng(0).normal(size=(size, 8, 50)).astype(dtype)
    body = lambda x: lax.psum(x.sum((0, 1)), axes)
    return lambda mesh: {"sum": mapped(body, value, P("d", "m"), P())}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16, np.complex64])
def test_another_order_passes_and_a_missing_psum_does_not(failure, dtype):
    invariant(total(("d", "m"), dtype), SQUARE)
    lines = failure(invariant, total("d", dtype), SQUARE).splitlines()
    assert lines[0] == (
        "assert_mesh_invariant: 1 of 1 leaves differ between mesh(d=2, m=4) and one "
        "device"
    )
    assert lines[1].startswith("  ['sum']  ")
    assert lines[2] == "Axis 'm' alone breaks the result; axis 'd' does not."


def test_4096_devices(failure):
    meshes = [{"d": 512, "m": 8}]
    invariant(total(("d", "m"), size=512), meshes)
    assert "Axis 'd' alone" in failure(invariant, total("m", size=512), meshes)
    assert jax.device_count() == 1


def test_tolerances_are_honoured(failure):
    fn = lambda mesh: np.float32([1000, 1]) + (mesh.size > 1) * np.float32([0, 0.01])
    fn = sharded(fn)
    assert "1.01 vs 1.0 (rtol=7e-05, atol=7e-05)" in failure(invariant, fn, SQUARE)
    invariant(fn, SQUARE, rtol=0.02)
    invariant(fn, SQUARE, atol=0.02)
    failure(invariant, fn, SQUARE, rtol=0.009)
    rounded = lambda mesh: np.float32([1, 0]) + np.float32(mesh.size * 1e-7)
    invariant(sharded(rounded), SQUARE)
    invariant(sharded(lambda mesh: float(rounded(mesh)[0])), SQUARE)
    failure(invariant, rounded, SQUARE, rtol=0)
    failure(invariant, rounded, SQUARE, atol=0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda mesh: np.float32(1e-20 * mesh.size),
        lambda mesh: np.float32([-1e9] * 9 + [mesh.size]),
        lambda mesh: np.float32([np.inf, mesh.size]),
        lambda mesh: np.float32([0, 0, mesh.size - 1]),
        lambda mesh: np.int32(10**9 + mesh.size),
        lambda mesh: np.float64(1 + 1e-7 * mesh.size),
        lambda mesh: np.array(4 if mesh.size > 1 else 8, jnp.float8_e5m2),
        lambda mesh: jax.random.key(mesh.size),
        lambda mesh: np.ones(mesh.size),
        lambda mesh: np.ones(2, "f4" if mesh.size > 1 else "f2"),
        lambda mesh: [1.0] * mesh.size,
        lambda mesh: [1.0] * (9 - mesh.size),
        lambda mesh: (1.0, str(mesh.size)),
    ],
)
def test_any_difference_fails(failure, fn):
    assert "Axes 'd', 'm' each break the result." in failure(invariant, fn, SQUARE)


def test_a_copy_on_another_device_differs(failure):
    body = lambda x: x + (lax.axis_index("m") == 3)
    fn = lambda mesh: mapped(body, np.ones(2, "f"), P(), P())
    assert "copy on cpu:3, cpu:7" in failure(invariant, fn, SQUARE)


def test_rbg_keys_under_vmap(failure):
    def noise(impl):
        keys = lambda: jax.random.split(jax.random.key(0, impl=impl), 8)
        return lambda mesh: mapped(jax.vmap(jax.random.bits), keys(), P("d"), P("d"))

    invariant(noise("threefry2x32"), [{"d": 4}])
    assert "Axis 'd' alone" in failure(invariant, noise("rbg"), [{"d": 4}])


def test_other_causes_are_told_apart(failure):
    calls = itertools.count()
    text = failure(invariant, lambda mesh: next(calls), SQUARE)
    assert "Two calls on one device differ too" in text
    assert "NaN even on one device" in failure(invariant, lambda _: np.nan, SQUARE)
    text = failure(invariant, lambda mesh: mesh.size == 8, SQUARE)
    assert "No axis breaks the result alone" in text
    text = failure(invariant, lambda mesh: 1 / (mesh.size - 2), SQUARE)
    assert "With axis 'd' alone, fn raised ZeroDivisionError" in text
    with pytest.raises(ZeroDivisionError) as caught:
        invariant(lambda mesh: 1 / (mesh.size - 8), SQUARE)
    assert "mesh(d=2, m=4)" in caught.value.__notes__[0]


def test_a_result_that_is_changed_in_place(failure):
    shared = np.zeros(1)
    fn = lambda mesh: (shared.fill(mesh.size), shared)
    failure(invariant, fn, SQUARE)


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (None, "EE"),
        (AxisType.Auto, "AA"),
        ((AxisType.Auto, AxisType.Explicit), "AE"),
        ({"m": AxisType.Auto, "d": AxisType.Explicit}, "EA"),
    ],
)
def test_the_meshes_that_fn_gets(four_devices, given, names):
    seen = []

    def fn(mesh):
        assert jax.sharding.get_mesh() == mesh
        assert "".join(kind.name[0] for kind in mesh.axis_types) == names
        seen.append((*mesh.axis_sizes, jax.device_count()))
        return 1.0

    with jax.set_mesh(jax.make_mesh((4,), ("outer",))):
        invariant(sharded(fn), [*SQUARE, {"d": 8, "m": 1}], axis_types=given)
    assert seen == [(1, 1, 1), (2, 4, 8), (8, 1, 8)]


@pytest.mark.slow
def test_models_as_results(failure):
    nnx, eqx = pytest.importorskip("flax.nnx"), pytest.importorskip("equinox")

    def models(mesh, bias=0):
        layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        layer.bias[...] += bias
        return layer, eqx.nn.Lambda(lambda x: x)

    invariant(sharded(models), [{"d": 2}])
    assert ".bias" in failure(invariant, lambda m: models(m, m.size), [{"d": 2}])


def test_what_cannot_be_checked():
    one = lambda mesh: 1.0
    bad_meshes = {"d": 2}, [{"d": 0}], [{"d": 2.0}], [{"d": True}], [(2, 4)], "d"
    for fn, meshes, options, text in [
        (1.0, SQUARE, {}, "fn must be"),
        (one, [], {}, "nothing would be checked"),
        (one, [{"d": 1}], {}, "nothing would be checked"),
        (one, [{"d": 2**17}], {}, "may have 65536 devices"),
        *((one, meshes, {}, "meshes must be") for meshes in bad_meshes),
        (one, SQUARE, {"axis_types": [AxisType.Auto]}, "axis_types must be"),
        (one, SQUARE, {"axis_types": "auto"}, "axis_types must be"),
        (one, SQUARE, {"hardware": "v5p-8"}, "invariant: hardware must be"),
        (one, SQUARE, {"rtol": -1}, "rtol must be"),
        (lambda mesh: None, SQUARE, {}, "returned no numbers"),
        (lambda mesh: ("done", np.ones(0)), SQUARE, {}, "returned no numbers"),
        (lambda mesh: jnp.sin, SQUARE, {}, "nothing would be checked"),
        (lambda mesh: [1, object()], SQUARE, {}, "could hide arrays"),
        (lambda mesh: jax.eval_shape(jnp.sin, 1.0), SQUARE, {}, "has no values"),
    ]:
        with pytest.raises(ft.MisuseError, match=text):
            invariant(fn, meshes, **options)


X = np.random.default_rng(0).random((64, 8), "f")


@pytest.mark.parametrize(
    "fn",
    [
        lambda mesh: jnp.arange(4.0).sum(),
        lambda mesh: jax.device_put(X, P()).sum(),
        lambda mesh: jax.device_put(X, P("m")).sum(),
        lambda mesh: mapped(jnp.sin, X, P(), P()),
    ],
)
def test_a_function_that_splits_nothing_is_refused(fn):
    with pytest.raises(ft.MisuseError, match="never split"):
        invariant(fn, [{"d": 4, "m": 1}])


@pytest.mark.parametrize(
    ("kind", "split"),
    [(AxisType.Explicit, jax.reshard), (AxisType.Auto, lax.with_sharding_constraint)],
)
def test_a_split_inside_a_cached_program_counts(kind, split):
    program = jax.jit(lambda: split(jnp.arange(8.0), P("d")).sum())
    for _ in range(2):
        invariant(lambda mesh: program(), [{"d": 4}], axis_types=kind)


@pytest.mark.parametrize("made_in_jit", [False, True])
def test_a_small_wrong_value_beside_large_ones(failure, made_in_jit):
    def metrics(add):
        @jax.shard_map(in_specs=P("d"), out_specs=P())
        def summary(x):
            return jnp.append(lax.psum(x.sum(0), "d") * 1e6, add(x.sum() * 1e-3, "d"))

        if made_in_jit:
            return lambda mesh: jax.jit(lambda: summary(jax.reshard(X, P("d"))))()
        return lambda mesh: jax.jit(summary)(jax.device_put(X, P("d")))

    invariant(metrics(lax.psum), [{"d": 8}])
    text = failure(invariant, metrics(lax.pmean), [{"d": 8}])
    assert "1 of 9 elements, worst at [8]" in text


def test_sums_that_cancel_beside_large_ones_pass():
    x = np.random.default_rng(0).normal(size=(64, 2000)).astype("f")
    x[:, ::2] -= x[:, ::2].mean(0)
    add = lambda x: lax.psum(x.sum(0), "d")
    invariant(lambda mesh: mapped(add, x, P("d"), P()), [{"d": 8}])


def test_a_map_that_is_defined_once_follows_the_mesh():
    add = jax.shard_map(
        lambda x: lax.psum(x.sum(), "d"), in_specs=P("d"), out_specs=P()
    )
    fn = lambda mesh: add(jax.device_put(X, P("d")))
    invariant(fn, [{"d": 4}, {"d": 2, "m": 2}])


@pytest.mark.parametrize(("hardware", "platform"), [("v5p", "tpu"), ("H100", "gpu")])
def test_both_sides_run_on_the_hardware(failure, hardware, platform):
    seen = set()

    def fn(mesh, error=0.0):
        seen.add((mesh.size, jax.default_backend()))
        # Right on any mesh, though each shard's product rounds other numbers.
        product = lambda x: lax.psum((x * mesh.size).T @ x, "d") / mesh.size
        return mapped(product, X[:48], P("d"), P()) * (1 + error * mesh.size)

    invariant(fn, [{"d": 3}], hardware=hardware)
    assert seen == {(1, platform), (3, platform)}
    failure(invariant, lambda mesh: fn(mesh, 1e-3), [{"d": 3}], hardware=hardware)
