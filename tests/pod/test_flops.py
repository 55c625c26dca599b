import jax
import jax.numpy as jnp
import pytest

from faketools._jax.compiled.flops import product_flops

X = jnp.ones((8, 8))
PRODUCT = 2 * 8**3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.einsum("bij,bjk->bik", x.reshape(2, 4, 8), x.reshape(2, 8, 4)),
        lambda x: jax.lax.conv(
            x.reshape(1, 1, 8, 8), x.reshape(4, 1, 4, 4), (1, 1), "VALID"
        ),
    ],
)
def test_the_count_is_xlas_where_there_is_no_loop(function):
    traced = jax.jit(function).trace(X)
    assert product_flops(traced.jaxpr) == traced.lower().cost_analysis()["flops"]


def test_loops_branches_groups_and_devices_count_as_they_run(line):
    def count(function):
        return product_flops(jax.make_jaxpr(function)(X))

    assert (
        count(lambda x: jax.lax.fori_loop(0, 5, lambda _, x: x @ x, x)) == 5 * PRODUCT
    )
    assert count(lambda x: jax.lax.cond(x.any(), jnp.dot, jnp.add, x, x)) == PRODUCT
    groups = jnp.stack([X] * 3), jnp.array([2, 2, 4])
    assert count(lambda x: jax.lax.ragged_dot(x, *groups)) == PRODUCT
    rows = jax.P("d")
    mapped = jax.shard_map(lambda x: x @ X, mesh=line, in_specs=rows, out_specs=rows)
    assert count(mapped) == PRODUCT
