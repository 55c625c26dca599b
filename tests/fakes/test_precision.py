import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import faketools

# Lost in bfloat16; in TensorFloat-32 too; and in three passes of bfloat16 too.
FINE, FINER, FINEST = 1 + 2.0**-9, 1 + 2.0**-13, 1 + 2.0**-20
EYE = np.eye(16, dtype="f")
PRODUCTS = [
    ("ij,jk", (3, 3), (3, 3)),
    ("ij,jk", (7, 7), (7, 7)),
    ("ij,jk", (8, 8), (8, 8)),
    ("ij,jk", (1, 128), (128, 128)),
    ("ij,jk", (2, 128), (128, 128)),
    ("ij,jk", (128, 1), (1, 128)),
    ("j,j", (128,), (128,)),
    ("abj,j", (8, 64, 64), (64,)),
    ("bij,bj->bi", (8, 64, 64), (8, 64)),
    ("bj,bj->b", (8, 64), (8, 64)),
    ("bij,bjk->bik", (64, 3, 3), (64, 3, 3)),
]
# A GPU's matrix unit takes a vector from ten million elements in all.
LARGE_PRODUCTS = [("ij,j", (3124, 3199), (3199,)), ("ij,j", (3124, 3200), (3200,))]


def survivors(multiply):
    values = FINE, FINER, FINEST
    return [x for x in values if np.asarray(multiply(x * EYE, EYE)).flat[0] == x]


def is_rounded(formula, left, right):
    one_hot = np.zeros(right, "f")
    one_hot.flat[0] = 1
    return jnp.einsum(formula, np.full(left, FINER, "f"), one_hot).max() == 1


@pytest.mark.parametrize(
    ("hardware", "precision", "kept"),
    [
        ("tpu", None, []),
        ("tpu", "bfloat16", []),
        ("tpu", "high", [FINE, FINER]),
        ("tpu", "highest", [FINE, FINER, FINEST]),
        ("tpu", "BF16_BF16_F32_X3", [FINE, FINER]),
        ("gpu", None, [FINE]),
        ("gpu", "tensorfloat32", [FINE]),
        ("gpu", "float32", [FINE, FINER, FINEST]),
        ("gpu", "TF32_TF32_F32", [FINE]),
        ("gpu", "BF16_BF16_F32", []),
    ],
)
def test_each_level_as_an_argument_and_as_a_default(hardware, precision, kept):
    with faketools.fake_precision(hardware):
        assert survivors(lambda x, y: jnp.dot(x, y, precision=precision)) == kept
        with jax.default_matmul_precision(precision):
            assert survivors(jax.jit(jnp.dot)) == kept


def test_a_tpu_takes_a_level_for_each_operand():
    with faketools.fake_precision("tpu"):
        levels = "highest", "default"
        assert survivors(lambda x, y: lax.dot(x, y, precision=levels))[0] == FINE
        assert not survivors(lambda x, y: lax.dot(y, x, precision=levels))


@pytest.mark.parametrize(
    "multiply",
    [
        lambda x, y: jax.vjp(lambda v: v @ y, y)[1](x)[0],
        lambda x, y: jax.jvp(lambda v: v @ y, (y,), (x,))[1],
        lambda x, y: lax.conv(x[None, None], y[None, None, :1, :1], (1, 1), "SAME"),
        lambda x, y: jnp.dot(x * 1j, y + 0j).imag,
        lambda x, y: jnp.dot(x.astype("f2"), y.astype("f2")).astype("f"),
        lambda x, y: lax.ragged_dot(x, np.stack([y, y]), jnp.array([8, 8])),
        lambda x, y: lax.scan(lambda c, _: (c @ y, None), x, length=2)[0],
    ],
    ids=["backward", "forward", "convolution", "complex", "float16", "ragged", "scan"],
)
def test_every_kind_of_product(multiply):
    assert FINE in survivors(multiply)
    with faketools.fake_precision("tpu"):
        assert not survivors(multiply)


def test_other_types_are_left_alone():
    with faketools.fake_precision("tpu"), jax.enable_x64():
        assert jnp.dot(FINEST * np.eye(16), np.eye(16))[0, 0] == FINEST
        assert jnp.dot(np.full((2, 2), 1001), np.eye(2, dtype=int))[0, 0] == 1001


@pytest.mark.parametrize(
    "fake", ["fake_pmap", "fake_pmap_and_jit", "lockstep", "fake_devices", "fake_mesh"]
)
def test_a_replica_is_judged_by_its_own_shapes(fake):
    product = jax.pmap(jnp.dot, in_axes=(0, None))
    other = getattr(faketools, fake)(*[4] * (fake in ("fake_devices", "fake_mesh")))
    with other, faketools.fake_precision("tpu"):
        assert product(np.full((4, 16), FINE, "f"), EYE)[0, 0] == FINE
        assert product(np.full((4, 2, 16), FINE, "f"), EYE)[0, 0, 0] == 1


@pytest.mark.parametrize("fake", ["fake_pmap", "fake_mesh"])
def test_a_replica_keeps_its_shapes_in_control_flow_and_gradients(fake):
    def in_control_flow(matrix, v):
        v = lax.scan(lambda v, _: (matrix @ v, None), v, length=2)[0]
        return lax.cond(v[0] > 0, lambda: matrix @ v, lambda: v)

    def total(matrix, vectors):
        return jax.pmap(jnp.matmul, in_axes=(None, 0))(matrix, vectors).sum()

    vectors = np.full((4, 16), FINE, "f")
    other = getattr(faketools, fake)(*[4] * (fake == "fake_mesh"))
    with other, faketools.fake_precision("tpu"):
        assert jax.pmap(in_control_flow, in_axes=(None, 0))(EYE, vectors)[0, 0] == FINE
        assert jax.grad(total)(EYE, vectors)[0, 0] == 4 * FINE


@pytest.mark.parametrize("fake", ["fake_devices", "fake_mesh"])
def test_a_shard_on_explicit_axes_is_judged_by_its_own_shape(fake):
    with getattr(faketools, fake)(4), faketools.fake_precision("tpu"):
        rows = jax.NamedSharding(jax.make_mesh((4,), ("d",)), jax.P("d"))
        for count, wanted in (4, FINE), (8, 1):
            x = jax.device_put(np.full((count, 16), FINE, "f"), rows)
            assert np.asarray(jax.jit(jnp.dot)(x, EYE))[0, 0] == wanted


@pytest.mark.parametrize("hardware", ["TPU", "cuda"])
def test_algorithms(hardware):
    def product(value, precision):
        x = np.full((16, 16), value, "f")
        return jnp.dot(x, 3 * EYE, precision=precision)[0, 0] / 3

    bf16 = jnp.bfloat16
    with faketools.fake_precision(hardware):
        assert product(FINE, lax.DotAlgorithm(bf16, bf16, jnp.float32)) == 1
        # JAX converts the operands of a custom algorithm, so more passes gain nothing.
        assert product(FINE, lax.DotAlgorithm(bf16, bf16, jnp.float32, 1, 1, 3)) == 1
        assert product(FINER, "F16_F16_F16") == 1
        assert product(3e4, "F16_F16_F16") == np.inf
        assert jnp.dot(EYE, np.full(16, FINER, "f"), precision="F16_F16_F16")[0] == 1
        image, kernel = np.full((1, 8, 2, 2), FINER, "f"), np.ones((8, 8, 1, 1), "f")
        with jax.default_matmul_precision("TF32_TF32_F32_X3"):
            assert lax.conv(image, kernel, (1, 1), "VALID").max() == 8


@pytest.mark.parametrize(("pod", "kept"), [("v5p-8", []), ("h100-8", [FINE])])
def test_a_named_mesh_rounds_but_not_its_host(pod, kept):
    with faketools.fake_mesh(pod):
        assert survivors(jnp.dot) == kept
        assert len(survivors(lambda x, y: jnp.dot(x, y, precision="highest"))) == 3
        cpu = jax.devices("cpu")[0]
        assert len(survivors(lambda *xs: jnp.dot(*jax.device_put(xs, cpu)))) == 3
        by_row = jax.pmap(jnp.dot, in_axes=(0, None))
        assert len(survivors(lambda x, y: by_row(x[:4], y))) == 3
        assert survivors(lambda x, y: by_row(np.stack([x, x]), y)) == kept
    assert len(survivors(jnp.dot)) == 3


@pytest.mark.fake_mesh("v5p-8")
def test_a_named_mesh_rounds_in_kernels():
    def kernel(x, y, result):
        result[...] = jnp.dot(x[...], y[...])

    assert not survivors(pl.pallas_call(kernel, jax.ShapeDtypeStruct(EYE.shape, "f")))


def test_nothing_compiled_under_it_is_served_elsewhere():
    product = jax.jit(jnp.dot)
    for hardware, count in (None, 3), ("tpu", 0), ("gpu", 1), (None, 3), ("tpu", 0):
        with (
            faketools.fake_precision(hardware) if hardware else contextlib.nullcontext()
        ):
            assert len(survivors(product)) == count
    with faketools.fake_precision("tpu"):
        with faketools.fake_precision("gpu"):
            assert survivors(product) == [FINE]
        assert not survivors(product)


def test_refusals():
    for wrong in "cpu", None, ["tpu"]:
        with pytest.raises(ValueError, match="must be 'tpu' or 'gpu'"):
            faketools.fake_precision(wrong)
    with (
        faketools.fake_precision("tpu"),
        pytest.raises(NotImplementedError, match="TF32"),
    ):
        jnp.dot(EYE, EYE, precision="TF32_TF32_F32")


@pytest.mark.fake_precision("gpu")
def test_marker():
    assert survivors(jnp.dot) == [FINE]


@pytest.mark.parametrize(
    ("hardware", "pod", "matrix_unit"),
    [
        pytest.param("tpu", "v5e-1", r" convolution\(", marks=pytest.mark.tpu),
        pytest.param("gpu", "h100-1", r"gemm|cublas", marks=pytest.mark.gpu),
    ],
)
def test_it_rounds_what_the_compiler_gives_to_the_matrix_unit(
    hardware, pod, matrix_unit
):
    for formula, *shapes in PRODUCTS + LARGE_PRODUCTS * (hardware == "gpu"):
        with faketools.fake_pod(pod):
            mesh = jax.sharding.Mesh(jax.devices(), "chip")
            where = jax.NamedSharding(mesh, jax.P())
            operands = [jax.ShapeDtypeStruct(s, "f", sharding=where) for s in shapes]
            product = jax.jit(jnp.einsum, static_argnums=0).lower(formula, *operands)
            expected = bool(re.search(matrix_unit, product.compile().as_text()))
        with faketools.fake_precision(hardware):
            assert is_rounded(formula, *shapes) == expected, (formula, shapes)
