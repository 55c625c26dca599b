"""Compares what a program does under a fake with what real JAX does."""

import functools

import jax
import numpy as np

import faketools

# Room for another order of summation. Other dtypes must match exactly.
TOLERANCES = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 5e-6, "float64": 1e-13}


def _on_host(leaf):
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return type(leaf).__name__, np.asarray(leaf)
    is_key = jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return str(leaf.dtype), np.array(jax.random.key_data(leaf) if is_key else leaf)


def outcome(program):
    """Returns (structure, leaves), or the error, which may come only on reading."""
    try:
        leaves, tree = jax.tree.flatten(program())
        return str(tree), [_on_host(leaf) for leaf in leaves]
    except Exception as error:
        return error


@functools.cache
def real_outcome(program):
    with faketools.fake_devices(8):
        return outcome(program)


def assert_same(got, real, tolerance=None):
    if isinstance(real, Exception):
        kind = next(c for c in type(real).__mro__ if c.__module__ == "builtins")
        assert isinstance(got, kind), f"real JAX raises {real!r}, but got {got!r}"
        return
    if isinstance(got, Exception):
        raise got
    assert got[0] == real[0]
    for (dtype, value), (real_dtype, real_value) in zip(got[1], real[1], strict=True):
        assert (dtype, value.shape) == (real_dtype, real_value.shape)
        if dtype in TOLERANCES and value.size:
            room = tolerance or TOLERANCES[dtype]
            value, real_value = value.astype(float), real_value.astype(float)
            scale = np.median(np.abs(np.nan_to_num(real_value)))
            np.testing.assert_allclose(value, real_value, room, room * scale)
        else:
            assert value.tolist() == real_value.tolist()
