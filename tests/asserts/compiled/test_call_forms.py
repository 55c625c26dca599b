"""Every check on programs takes a jitted function with its arguments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import faketools as ft


def gram(x, scale=1):
    return scale * x.T @ x


def with_nnx():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    return functools.partial(nnx.jit(lambda model, x: gram(model(x))), model)


FUNCTIONS = {
    "jit": lambda: jax.jit(gram),
    "static": lambda: functools.partial(
        jax.jit(gram, static_argnames="scale"), scale=2
    ),
    "pmap": lambda: jax.pmap(lambda x: jax.lax.psum(gram(x[None]), "d"), "d"),
    "nnx": with_nnx,
    "equinox": lambda: pytest.importorskip("equinox").filter_jit(gram),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
@pytest.mark.fake_devices(2)
def test_a_function_with_its_arguments(kind, failure):
    step = FUNCTIONS[kind]()
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), P("d"))
    x = jax.device_put(np.ones((2, 4), "f"), rows)
    assert ft.collectives_of(step, x).counts() == {"all_reduce": 1}
    ft.assert_collectives(step, x, all_reduce=1)
    assert "found 1 all_reduce" in failure(ft.assert_collectives, step, x)
    ft.assert_max_memory(step, x, limit=1e6)
    assert "the limit is 1 B" in failure(ft.assert_max_memory, step, x, 1)
    ft.assert_matmul_dtype(step, x, dtype=jnp.float32)
    assert "not bf16" in failure(ft.assert_matmul_dtype, step, x, jnp.bfloat16)


def test_misuse():
    step, x = jax.jit(gram), jnp.ones((2, 2))
    with pytest.raises(TypeError, match="a Lowered takes no arguments"):
        ft.collectives_of(step.lower(x), x)
    with pytest.raises(ft.MisuseError, match="limit is missing"):
        ft.assert_max_memory(step.lower(x))
    with pytest.raises(ft.MisuseError, match="limit: a size"):
        ft.assert_max_memory(step, x)
    with pytest.raises(ft.MisuseError, match="dtype must be"):
        ft.assert_matmul_dtype(step, x)
