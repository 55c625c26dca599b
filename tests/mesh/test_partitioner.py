"""The CPU's compiler partitions a module for any platform and number of devices."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.experimental import pallas as pl

import faketools
from faketools._hardware import partitioner
from faketools._jax.names import private


def partitioned(function, count, platform):
    mesh = jax.sharding.AbstractMesh((count,), ("d",), (jax.sharding.AxisType.Auto,))
    rows = jax.NamedSharding(mesh, P("d"))
    x = jax.ShapeDtypeStruct((count, 8, 128), "f", sharding=rows)
    with jax.sharding.use_abstract_mesh(mesh):
        lowered = jax.jit(function).trace(x).lower(lowering_platforms=(platform,))
    options = private.get_compile_options(num_replicas=1, num_partitions=count)
    options.executable_build_options.allow_spmd_sharding_propagation_to_output = [True]
    before = lowered.as_text()
    result = partitioner.partition(lowered.compiler_ir(), options, platform)
    assert lowered.as_text() == before
    return result


@pytest.mark.parametrize("count", [4, 4096])
def test_memory_and_collectives_are_those_of_one_device(count):
    if partitioner.refusal(count):
        with pytest.raises(faketools.UnsupportedJaxError, match="at most 2048 devices"):
            partitioned(jnp.sum, count, "cpu")
        return
    program = partitioned(jnp.sum, count, "cpu")
    assert program.get_compiled_memory_stats().argument_size_in_bytes == 8 * 128 * 4
    assert " all-reduce(" in program.get_hlo_text()


def kernel(x):
    def double(source, result):
        result[...] = source[...] * 2

    def local(x):
        return pl.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    return jax.shard_map(local, in_specs=P("d"), out_specs=P("d"), check_vma=False)(x)


def lu(x):
    return lax.linalg.lu(x[..., :8])[0]


@pytest.mark.parametrize(
    ("function", "platform", "target"),
    [
        (kernel, "tpu", "tpu_custom_call"),
        (lu, "tpu", "LuDecomposition"),
        (lambda x: jax.ffi.ffi_call("mine", x)(x, scale=2), "cuda", "mine"),
    ],
)
def test_what_a_cpu_lacks_is_one_operation(function, platform, target):
    text = partitioned(function, 4, platform).get_hlo_text()
    assert text.count(f'custom_call_target="{target}"') == 1
    assert "faketools_opaque" not in text


def test_library_call_is_split_along_its_batch():
    text = partitioned(lu, 4, "cuda").get_hlo_text()
    assert "cusolver_getrf" in text
    assert "all-gather" not in text


def test_algorithm_that_a_cpu_lacks():
    def product(x):
        return jnp.einsum("bij,bkj->bik", x, x, precision="BF16_BF16_F32_X9")

    stats = partitioned(product, 4, "cuda").get_compiled_memory_stats()
    assert stats.output_size_in_bytes == 8 * 8 * 4


def test_a_small_loop_may_hold_a_barrier():
    def loop(x):
        turn = lambda carry, _: (jnp.sin(lax.optimization_barrier(carry)), None)
        return lax.scan(turn, x[:, 0, 0], length=2)[0]

    assert "opt-barrier" in partitioned(loop, 4, "cuda").get_hlo_text()
