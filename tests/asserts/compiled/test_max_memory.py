import jax
import jax.numpy as jnp
import numpy as np
import pytest

import faketools as ft

MIB = 2**20
STATE = {"w": jax.ShapeDtypeStruct((1024, 1024), "f"), "b": jnp.ones(0)}


def step(state):
    return jax.tree.map(lambda x: x + 1, state)


def test_the_limit_is_exact_and_donation_counts_once(failure):
    plain = jax.jit(step).lower(STATE)
    need = 8 * MIB + plain.compile().memory_analysis().output_size_in_bytes - 4 * MIB
    for program in plain, plain.compile():
        ft.assert_max_memory(program, need)
        assert f"needs {need:,} B" in failure(ft.assert_max_memory, program, need - 1)
    ft.assert_max_memory(jax.jit(step, donate_argnums=0).lower(STATE), "4.1 MiB")
    ft.assert_max_memory(plain, 9e6)


def test_a_failure_gives_the_parts_the_leaves_and_the_cures(mesh, failure):
    everywhere = jax.NamedSharding(mesh, jax.P())
    state = {
        "w": jax.device_put(np.ones((1024, 1024), "f"), everywhere),
        "key": jax.random.key(0),
    }
    program = jax.jit(lambda state: state | {"w": state["w"] + 1}).lower(state)
    message = failure(ft.assert_max_memory, program, "5MB")
    assert "needs 8.0 MiB on each device, and the limit is 4.8 MiB" in message
    assert "4.0 MiB  state['w']    f32[1024,1024]  replicated" in message
    assert "Shard what is replicated on every device (state['w']" in message
    assert "Donate what the results replace (state['w']" in message


def test_temporaries_count(failure):
    program = jax.jit(lambda x: jnp.sort(jnp.outer(x, x))[0, 0]).lower(jnp.ones(1024))
    assert "jax.checkpoint" in failure(ft.assert_max_memory, program, "1MiB")


@pytest.mark.parametrize("limit", ["16", "16 gigs", -1, True, None, float("nan")])
def test_a_limit_must_be_a_size(limit):
    with pytest.raises(ft.MisuseError, match="limit"):
        ft.assert_max_memory(jax.jit(step).lower(STATE), limit)


@pytest.mark.parametrize("limit", [0.9 * 2**40, np.float32(1e12), "1e12 b", ".5TiB"])
def test_a_limit_as_people_type_it(limit):
    ft.assert_max_memory(jax.jit(step).lower(STATE), limit)


def test_what_is_not_a_real_program_is_refused():
    with pytest.raises(TypeError, match="Lowered or a Compiled"):
        ft.assert_max_memory(step, "1GiB")
