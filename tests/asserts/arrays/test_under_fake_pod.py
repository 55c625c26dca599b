"""No value assertion passes in a dry run, where nothing has been computed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import faketools as ft


def now(fn, **options):
    return ft.chexify(fn, async_check=False, **options)


CHECKS = {
    "finite": ft.assert_tree_all_finite,
    "close": lambda x: ft.assert_trees_all_close(x, 0),
    "equal": lambda x: ft.assert_equal(x, x),
    "sign": lambda x: ft.assert_scalar_non_negative(x.sum()),
    "comparator": lambda x: ft.assert_trees_all_equal_comparator(
        np.allclose, str, x, x
    ),
    "gradients": lambda x: ft.assert_numerical_grads(jnp.sin, [x], 1),
    "vmap": jax.vmap(ft.assert_tree_all_finite),
    "jit": lambda x: now(jax.jit(ft.assert_tree_all_finite))(x),
    "pmap": lambda x: now(jax.pmap(ft.assert_tree_all_finite))(x),
    "nan": lambda x: now(jax.jit(jnp.log), errors=ft.ChexifyChecks.nan)(x),
}


@pytest.mark.parametrize("name", CHECKS)
def test_refused_even_if_arrays_read_as_zero(name):
    with ft.fake_pod("v5e-4", compiler="cpu", read_as=0):
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
        too_large_to_know = np.ones(2**20, np.float32)
        x = jax.jit(lambda x: jnp.cos(x[:4]), out_shardings=rows)(too_large_to_know)
        ft.assert_shape(x, (4,))
        with pytest.raises(ft.MisuseError, match="cannot be checked: fake_pod"):
            CHECKS[name](x)
