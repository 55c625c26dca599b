import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl

import faketools as ft
from faketools._jax.compiled.flops import product_flops

X = jnp.ones((8, 8))
PRODUCT = 2 * 8**3


def work(function):
    return product_flops(jax.make_jaxpr(function)(X))


def image(x):
    return x.reshape(1, 4, 8, 2)


def grouped(x):
    kernel, layout = jnp.ones((3, 2, 1, 6)), ("NHWC", "HWIO", "NHWC")
    padding, dilation = [(2, -1), (0, 3)], (2, 1)
    return lax.conv_general_dilated(
        image(x), kernel, (1, 2), padding, (3, 1), dilation, layout, 2
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.einsum("bij,bjk->bik", x.reshape(2, 4, 8), x.reshape(2, 8, 4)),
        lambda x: lax.conv(
            x.reshape(1, 1, 8, 8), x.reshape(4, 1, 4, 4), (1, 1), "VALID"
        ),
        lambda x: lax.conv_transpose(image(x), x.reshape(4, 4, 2, 2), (2, 2), "SAME"),
        lambda x: lax.conv_transpose(image(x), x.reshape(2, 2, 2, 8), (3, 1), "VALID"),
        grouped,
        lambda x: jax.linear_transpose(grouped, x)(jnp.ones((1, 7, 5, 6))),
    ],
)
def test_the_count_is_xlas_where_there_is_no_loop(function):
    lowered = jax.jit(function).lower(X)
    assert work(function).flops == lowered.cost_analysis()["flops"]


def test_loops_groups_and_devices_count_as_they_run(line):
    assert (
        work(lambda x: lax.fori_loop(0, 5, lambda _, x: x @ x, x)).flops == 5 * PRODUCT
    )
    groups = jnp.stack([X] * 3), jnp.array([2, 2, 4])
    assert work(lambda x: lax.ragged_dot(x, *groups)).flops == PRODUCT
    rows = jax.P("d")
    mapped = jax.shard_map(lambda x: x @ X, mesh=line, in_specs=rows, out_specs=rows)
    assert work(mapped).flops == PRODUCT


def test_what_depends_on_the_data_is_not_certain():
    branch = work(lambda x: lax.cond(x.any(), jnp.dot, jnp.add, x, x))
    assert branch[:3] == (PRODUCT, 0, False)
    loop = work(lambda x: lax.while_loop(jnp.any, lambda x: x @ x, x @ x))
    assert loop[:3] == (2 * PRODUCT, PRODUCT, True)


def test_scaled_products_count_and_have_narrow_elements():
    a, scale = (
        jnp.ones((1, 8, 64), jnp.float8_e4m3fn),
        jnp.ones((1, 8, 2), "float8_e8m0fnu"),
    )
    numbers = ((2,), (2,)), ((0,), (0,))
    for product in (
        lambda _: jax.nn.scaled_matmul(a, a, scale, scale),
        lambda _: lax.scaled_dot(
            a, a, lhs_scale=scale, rhs_scale=scale, dimension_numbers=numbers
        ),
        lambda _: a[0].astype("f") @ a[0].astype("f").T,
    ):
        found = work(product)
        assert (found.flops, found.bits) == (2 * 8 * 8 * 64, 8)
    assert work(lambda x: x @ x.astype(bool).astype("f")).bits == 32


def test_a_kernels_own_estimate_is_preferred():
    def kernel(x, out):
        out[...] = x[...] @ x[...]

    def call(**options):
        return pl.pallas_call(kernel, X, grid=(3,), **options)

    cost = pl.CostEstimate(flops=1000, transcendentals=0, bytes_accessed=0)
    assert work(call()).flops == 3 * PRODUCT
    assert work(call(cost_estimate=cost)).flops == 1000


def test_cudnns_attention_counts_its_products_and_half_of_them_when_causal():
    def attention(q, **options):
        return jax.nn.dot_product_attention(q, q, q, **options).astype("f").sum()

    q = jax.ShapeDtypeStruct((2, 128, 4, 64), jnp.bfloat16)
    plain = product_flops(jax.make_jaxpr(attention)(q)).flops
    fused = functools.partial(attention, implementation="cudnn", is_causal=True)
    with ft.fake_mesh("h100-1"):
        assert product_flops(jax.make_jaxpr(fused)(q))[:2] == (plain, plain // 2)
        assert product_flops(jax.make_jaxpr(jax.grad(fused))(q)).flops == 3.5 * plain


def test_what_xla_computes_once_counts_once_in_the_bound():
    def model(x):
        return jax.nn.relu(x @ x * 2) @ x

    twice = work(lambda x: model(x) + model(x))
    assert (twice.flops, twice.least) == (4 * PRODUCT, 2 * PRODUCT)
    assert work(lambda x: (x * 2) @ x + (x * 3) @ x).least == 2 * PRODUCT
