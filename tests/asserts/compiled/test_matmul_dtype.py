import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import pallas as pl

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
