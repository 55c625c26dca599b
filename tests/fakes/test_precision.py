import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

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
    for wrong in "TPU", None, ["tpu"]:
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
    for formula, *shapes in PRODUCTS:
        with faketools.fake_pod(pod):
            mesh = jax.sharding.Mesh(jax.devices(), "chip")
            where = jax.NamedSharding(mesh, jax.P())
            operands = [jax.ShapeDtypeStruct(s, "f", sharding=where) for s in shapes]
            product = jax.jit(jnp.einsum, static_argnums=0).lower(formula, *operands)
            expected = bool(re.search(matrix_unit, product.compile().as_text()))
        with faketools.fake_precision(hardware):
            assert is_rounded(formula, *shapes) == expected, (formula, shapes)
