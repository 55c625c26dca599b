import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import pallas as pl, sparse
from jax.interpreters import mlir

import faketools as ft

W = np.ones((8, 8), jnp.bfloat16)


@pytest.fixture(params=["trace", "lower"])
def staged(request):
    return lambda f, *args: getattr(jax.jit(f), request.param)(*(args or [W]))


def promoted(w):
    return (np.float32(2) * w) @ w.astype(jnp.float32)


LINE = f"test_matmul_dtype.py:{promoted.__code__.co_firstlineno + 1}"


class Router:
    def __call__(self, w):
        with jax.named_scope("logits"):
            return promoted(w)


def test_message(staged, failure):
    program = staged(lambda w: promoted(w @ w) + promoted(w))
    assert failure(ft.assert_matmul_dtype, program, jnp.bfloat16).startswith(
        "assert_matmul_dtype: 2 of 3 products have operands that are not bf16\n"
        f"  {LINE}  dot_general  f32[8,8] x f32[8,8]  and 1 more\n"
    )
    ft.assert_matmul_dtype(program, [jnp.bfloat16, "float32"])


def test_accumulating_in_float32_passes_and_one_wide_operand_fails(staged, failure):
    wide = staged(lambda w: jnp.dot(2.0 * w, w, preferred_element_type=jnp.float32))
    ft.assert_matmul_dtype(wide, jnp.bfloat16)
    mixed = staged(lambda w: w @ w.astype(jnp.float32))
    assert "x f32[8,8]" in failure(ft.assert_matmul_dtype, mixed, jnp.bfloat16)


@pytest.mark.parametrize(
    "around",
    [
        jax.jit,
        jax.checkpoint,
        lambda f: lambda w: jax.vmap(f)(w[None]),
        lambda f: lambda w: lax.map(f, w[None]),
        lambda f: lambda w: lax.cond(w[0, 0] > 0, f, jnp.float32, w),
        lambda f: lambda w: lax.while_loop(lambda c: f(c)[0, 0] < 0, jnp.sin, w),
        lambda f: jax.grad(lambda w: f(w).sum()),
        jax.custom_jvp,
        lambda f: jax.shard_map(
            f, mesh=jax.make_mesh((1,), ("d",)), in_specs=P(), out_specs=P()
        ),
    ],
)
def test_products_are_found_anywhere(staged, failure, around):
    function = around(promoted)
    if isinstance(function, jax.custom_jvp):
        function.defjvp(lambda *_: None)
    assert LINE in failure(ft.assert_matmul_dtype, staged(function), jnp.bfloat16)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.int8, jnp.float8_e4m3fn])
@pytest.mark.parametrize(
    "product",
    [
        lambda w: jnp.einsum("ij,kj->ik", w, w),
        lambda w: lax.conv(w[None], w[:, :, None], (1,), "SAME"),
        lambda w: lax.ragged_dot(w, w[None], np.array([8])),
    ],
)
def test_kinds_of_products_and_dtypes(staged, failure, product, dtype):
    program = staged(product, W.astype("f").astype(dtype))
    ft.assert_matmul_dtype(program, dtype)
    assert "1 of 1" in failure(ft.assert_matmul_dtype, program, jnp.bfloat16)


def test_the_backward_pass_of_a_wide_result_is_explained(staged, failure):
    def loss(w):
        attend = jax.named_scope("attention")(jax.nn.dot_product_attention)
        return attend(*[(w @ w)[None]] * 3).sum()

    program = staged(jax.grad(loss))
    text = failure(ft.assert_matmul_dtype, program, jnp.bfloat16)
    assert "dot_general (backward)" in text and "gets a gradient" in text
    ft.assert_matmul_dtype(program, jnp.bfloat16, allow="attention")


def test_algorithms_count_and_unused_products_do_not(staged, failure):
    program = staged(lambda w: jnp.dot(w, w, precision="F32_F32_F32"))
    assert "f32[8,8] x f32" in failure(ft.assert_matmul_dtype, program, jnp.bfloat16)
    ft.assert_matmul_dtype(staged(lambda w: (promoted(w), w @ w)[1]), jnp.bfloat16)


def test_allow(staged, failure):
    program = staged(jax.grad(lambda w: Router()(w @ w).sum()))
    for place in "logits", "promoted", "Router", "Router.__call__", LINE:
        ft.assert_matmul_dtype(program, jnp.bfloat16, allow=place)
    text = failure(ft.assert_matmul_dtype, program, jnp.bfloat16, allow=["logit"])
    assert "No product is in 'logit'" in text
    with pytest.raises(ft.MisuseError, match="allow covers every"):
        ft.assert_matmul_dtype(program, jnp.bfloat16, allow="test_matmul_dtype.py")


def test_a_shared_function_is_allowed_only_where_it_was_named(staged, failure):
    shared = jax.jit(promoted)

    def model(w):
        with jax.named_scope("head"):
            head = shared(w)
        return head + shared(w)

    text = failure(ft.assert_matmul_dtype, staged(model), "bfloat16", allow="head")
    assert "1 of 1 products" in text


def test_pallas_kernels(failure):
    def kernel(w, out):
        out[...] = promoted(w[...])

    call = pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct((8, 8), "f"))
    traced = jax.jit(lambda w: call(w @ w)).trace(W)
    assert LINE in failure(ft.assert_matmul_dtype, traced, jnp.bfloat16)
    lowered = traced.lower(lowering_platforms=("tpu",))
    with pytest.raises(ft.MisuseError, match="cannot be seen"):
        ft.assert_matmul_dtype(lowered, jnp.bfloat16)


def test_under_fake_mesh(staged, failure):
    with ft.fake_mesh(8):
        mesh = jax.sharding.Mesh(jax.devices(), "d")
        program = staged(
            jax.shard_map(promoted, mesh=mesh, in_specs=P(), out_specs=P())
        )
        assert LINE in failure(ft.assert_matmul_dtype, program, jnp.bfloat16)


def test_calls_that_cannot_check_are_refused():
    lowered = jax.jit(promoted).lower(W)
    for program, dtype, allow, why in [
        (jax.jit(jnp.sin).trace(W), "bfloat16", (), "has no product"),
        (lowered.compile(), "bfloat16", (), "must be a Traced"),
        (promoted, "bfloat16", (), "must be a Traced"),
        *((lowered, bad, (), "dtype must be") for bad in (None, [], "bf", float)),
        *((lowered, "f", bad, "allow must") for bad in (None, 3, "", [print])),
    ]:
        with pytest.raises(ft.MisuseError, match=why):
            ft.assert_matmul_dtype(program, dtype, allow=allow)


def through_own_primitive(x):
    product_p = jax.extend.core.Primitive("own_product")
    product_p.def_abstract_eval(lambda x: x)
    mlir.register_lowering(product_p, mlir.lower_fun(lambda x: x @ x, False))
    return product_p.bind(x)


def through_export(x):
    square = jax.jit(lambda y: y @ y)
    return jax.export.export(square)(jax.ShapeDtypeStruct(x.shape, x.dtype)).call(x)


def sparse_product(kind, operand=lambda x: x):
    def product(x):
        with jax.ensure_compile_time_eval():
            matrix = getattr(sparse, kind).fromdense(np.eye(8, dtype=x.dtype))
        return matrix @ operand(x)

    return product


@pytest.mark.parametrize(
    "inner",
    [
        lambda x: jax.pmap(lambda y: y @ y)(jnp.stack([x, x])),
        through_export,
        through_own_primitive,
        sparse_product("BCOO"),
        sparse_product("BCSR"),
        sparse_product("CSR", lambda x: x[0]),
    ],
    ids=["pmap", "export", "primitive", "BCOO", "BCSR", "CSR"],
)
def test_products_that_are_no_equation_of_the_jaxpr(inner, failure):
    step = jax.jit(lambda w, dtype: inner((w @ w).astype(dtype)), static_argnums=1)
    with ft.fake_pmap():
        ft.assert_matmul_dtype(step, W, "bfloat16", dtype="bfloat16")
        text = failure(ft.assert_matmul_dtype, step, W, "float32", dtype="bfloat16")
    assert "1 of 2 products" in text and "test_matmul_dtype.py" in text


def test_a_foreign_call_may_hide_products(staged):
    def step(w):
        with jax.named_scope("foreign"):
            y = jax.ffi.ffi_call("unknown", jax.ShapeDtypeStruct(w.shape, w.dtype))(w)
        return y @ y

    with pytest.raises(ft.MisuseError, match="cannot be seen"):
        ft.assert_matmul_dtype(staged(step), jnp.bfloat16)
    ft.assert_matmul_dtype(staged(step), jnp.bfloat16, allow="foreign")


@pytest.mark.parametrize(
    "name, dtype",
    [
        ("bf16", "bfloat16"),
        ("BFloat16", "bfloat16"),
        ("f16", "float16"),  # To NumPy it is 16 bytes.
        ("FP32", "float32"),
        ("f4", "float32"),
        ("f8_e4m3fn", "float8_e4m3fn"),
        ("f8E5M2", "float8_e5m2"),
    ],
)
def test_a_dtype_may_be_spelled_as_failures_show_it(name, dtype):
    ft.assert_matmul_dtype(jax.jit(lambda w: w @ w), W.astype(dtype), dtype=name)
