"""Each rule by which the CPU's temporaries become an accelerator's."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import faketools as ft

MIB = 2**20
BF16 = jnp.bfloat16


def called(function, *arrays, name="h100-1", **options):
    """Takes each argument as its shape, type and partition spec."""
    with ft.fake_pod(name, compiler="cpu") as pod:
        mesh = jax.sharding.Mesh(jax.devices(), "d")
        given = [
            jnp.ones(shape, dtype, device=jax.NamedSharding(mesh, jax.P(*spec)))
            for shape, dtype, *spec in arrays
        ]
        if options:
            options["out_shardings"] = given[0].sharding
        jax.jit(function, **options)(*given)
    return pod.programs[-1]


def large(program):
    return [(t.dtype, t.shape) for t in program.temporaries if t.bytes >= MIB]


def test_a_convolution_keeps_bfloat16_and_needs_no_copies():
    def loss(x, kernel):
        return lax.conv(
            lax.conv(x, kernel, (1, 1), "SAME"), kernel, (1, 1), "SAME"
        ).max()

    program = called(loss, ((8, 16, 64, 64), BF16), ((16, 16, 3, 3), BF16))
    assert [dtype for dtype, _ in large(program)] == ["bf16"] * 2


def test_what_the_program_widens_itself_stays_wide():
    def function(x):
        return lax.optimization_barrier(x.astype("f")).max(0)

    assert large(called(function, ((1024, 1024), BF16))) == [("f32", (1024, 1024))]


def test_an_activation_is_not_kept_beside_its_input():
    def loss(weights, x):
        for w in weights:
            x = jax.nn.relu(x @ w)
        return (x * x).sum()

    program = called(jax.grad(loss), ((6, 64, 64), "f"), ((4096, 64), "f"))
    assert 6 <= len(large(program)) <= 8


def test_gradients_of_sharded_weights_are_scattered_one_by_one():
    def step(weights, x):
        def loss(weights):
            return sum(
                jnp.tanh(x @ lax.with_sharding_constraint(w, whole)).sum()
                for w in weights
            )

        whole = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P())
        return weights - jax.grad(loss)(weights)

    arrays = ((4, 1024, 1024), BF16, None, "d"), ((64, 1024), BF16, "d")
    program = called(step, *arrays, name="h100-8", donate_argnums=0)
    assert {dtype for dtype, _ in large(program)} == {"bf16"}
    assert program.temporary_bytes < 12 * MIB


def test_a_temporary_may_lie_in_a_later_result():
    def chain(x, w):
        return x @ w @ w @ w

    program = called(chain, ((4096, 64), "f"), ((64, 64), "f"))
    assert program.temporary_bytes == MIB


def test_the_report_and_each_error_give_the_exact_part_apart():
    def step(x):
        a, b = lax.optimization_barrier((x + 1, x + 2))
        return (a * b).sum()

    with ft.fake_pod("v5e-1", compiler="cpu") as pod:
        jax.jit(step)(jnp.ones((2**20, 1024)))
        x = jnp.ones((2**21, 1024))
        with pytest.raises(
            ft.PodMemoryError,
            match="8.0 GiB of arrays is exact. The 16.0 GiB of temporaries is an estim",
        ):
            jax.jit(step)(x)
    assert "4.0 GiB of arrays is exact. The 8.0 GiB of temporaries is an" in str(pod)
    [program] = [each for each in pod.programs if each.name == "step"]
    assert (program.estimated, program.temporary_bytes) == (True, 8 * 2**30)
    with pytest.raises(AssertionError, match="8.0 GiB of temporaries is an estimate"):
        ft.assert_max_memory(program.compiled, "11GiB")


def test_weights_are_rounded_before_they_are_gathered():
    def layer(w, x):
        whole = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P())
        return x @ lax.with_sharding_constraint(w, whole).astype(BF16)

    arrays = ((1024, 1024), "f", "d"), ((64, 1024), BF16, "d")
    program = called(layer, *arrays, name="h100-8")
    assert large(program) == [("bf16", (1024, 1024))]
    assert program.temporaries[0].op_name.endswith(("copy of w", "sharding_constraint"))
    assert program.time_bound.seconds == pytest.approx(2 * MIB * 7 / 8 / 450e9)


@pytest.mark.parametrize("running", [jnp.cumsum, lax.cummax, lax.cumlogsumexp])
def test_a_gpus_cumulative_operations_compile_and_stay_sharded(running):
    def function(x):
        return running(jnp.tanh(x), axis=1) * x + running(x[0], axis=0)

    program = called(function, ((16, 1024), "f", "d"), name="h100-8")
    assert program.compiled.output_shardings.spec[0] == "d"


def test_a_product_is_stored_before_it_is_reduced():
    program = called(lambda x: (x @ x.T).sum(), ((1024, 256), "f"))
    assert large(program) == [("f32", (1024, 1024))]


def test_what_a_loop_only_reads_is_not_widened_beside_it():
    def loss(weights, x):
        return lax.scan(lambda x, w: (jnp.sin(x @ w), None), x, weights)[0].sum()

    arrays = ((16, 256, 256), BF16), ((256, 256), BF16)
    program = called(jax.grad(loss), *arrays)
    stacks = [each for each in program.temporaries if each.bytes >= MIB]
    assert [(t.dtype, t.saved_for_backward) for t in stacks] == [("bf16", True)] * 2


def test_a_named_mesh_counts_estimated_temporaries_too(failure):
    with ft.fake_mesh("v5e-4"):
        function, x = jax.jit(lambda x: (x @ x.T).sum()), jnp.ones((1024, 8))
        message = failure(ft.assert_max_memory, function.lower(x), "1MiB")
    assert "4.0 MiB of temporaries is an estimate" in message
