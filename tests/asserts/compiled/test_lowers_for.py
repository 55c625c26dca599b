import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import faketools as ft

X = np.ones((128, 128), "f")


def spectrum(x):
    return jnp.linalg.eigvals(x)


def doubling(block, **options):
    def kernel(x, out):
        out[...] = 2 * x[...]

    spec = pl.BlockSpec(block, lambda i: (0, 0))
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    return pl.pallas_call(
        kernel, shape, grid=(1,), in_specs=[spec], out_specs=spec, **options
    )


def test_a_missing_operation_is_named_with_its_line(failure):
    number = spectrum.__code__.co_firstlineno + 1
    for function in spectrum, jax.jit(spectrum):
        ft.assert_lowers_for(function, X, platforms=["cpu", "cuda"])
        first, second, _ = failure(ft.assert_lowers_for, function, X).splitlines()
        assert first == "assert_lowers_for: spectrum does not lower for tpu"
        assert second.startswith(f"  tpu  test_lowers_for.py:{number}  NotImplemented")
        assert "'eig'" in second
    ft.assert_lowers_for(
        lambda x: lax.platform_dependent(x, cpu=spectrum, default=lambda x: x[0] * 1j),
        X,
    )


def test_static_keyword_and_abstract_arguments(failure):
    step = jax.jit(
        lambda x, *, exact: spectrum(x) if exact else x, static_argnames="exact"
    )
    huge = jax.ShapeDtypeStruct((2**15, 2**15), jnp.float32)
    with ft.assert_max_compiles(0):
        ft.assert_lowers_for(functools.partial(step, exact=False), huge)
    with ft.fake_jit():
        failure(ft.assert_lowers_for, functools.partial(step, exact=True), huge)


@pytest.mark.filterwarnings("ignore:.*(Triton|Mosaic GPU).* is deprecated")
def test_kernels(failure):
    ft.assert_lowers_for(doubling((128, 128)), X, platforms="tpu")
    for_gpus = functools.partial(ft.assert_lowers_for, platforms="cuda")
    if jax.__version_info__ < (0, 12, 2):
        for_gpus(doubling((128, 128)), X)
    else:
        assert "Only interpret mode" in failure(for_gpus, doubling((128, 128)), X)
    assert "block shape" in failure(
        ft.assert_lowers_for, doubling((3, 3)), X, platforms="tpu"
    )


def test_a_kernel_that_asks_for_its_chip():
    def sized(x):
        return doubling((8, pltpu.get_tpu_info().num_lanes))(x)

    ft.assert_lowers_for(sized, X, platforms="tpu")
    with pytest.raises(ValueError, match="cpu"):
        pltpu.get_tpu_info()


def test_callbacks_lower_and_still_run_afterwards(capsys):
    @jax.jit
    def noisy(x):
        jax.debug.print("{}", x)
        return jax.pure_callback(np.negative, x, x)

    ft.assert_lowers_for(noisy, np.float32(1), platforms=("tpu", "cuda", "rocm"))
    assert noisy(np.float32(1)) == -1
    jax.effects_barrier()
    assert capsys.readouterr().out == "1.0\n"


@pytest.mark.parametrize("fake", [ft.fake_devices, ft.fake_mesh])
def test_on_a_mesh(fake, put, failure):
    with fake(2):
        mesh = jax.sharding.Mesh(jax.devices(), "d")
        mapped = jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P("d"))
        x = put(mesh, P("d"))
        ft.assert_lowers_for(mapped(lambda a: a - lax.pmean(a, "d")), x)
        assert "'eig'" in failure(ft.assert_lowers_for, mapped(spectrum), x)


def test_platforms_as_people_type_them(failure):
    ft.assert_lowers_for(spectrum, X, platforms="GPU")
    assert "for tpu\n" in failure(ft.assert_lowers_for, spectrum, X, platforms="TPU")


def has_tpus():
    try:
        return bool(jax.devices("tpu"))
    except RuntimeError:
        return False


@pytest.mark.parametrize(
    "fake", [ft.fake_devices(2), ft.fake_mesh(2), ft.fake_mesh("h100-2")], ids=repr
)
def test_the_branch_that_a_tpu_takes_is_lowered(fake, put, failure):
    with fake:
        mesh = jax.sharding.Mesh(jax.devices(), "d")
        for is_tpu in (
            lambda: jax.default_backend() == "tpu",
            lambda: jax.local_devices()[-1].platform == "tpu",
            lambda: mesh.devices[0].device_kind.startswith("TPU"),
            lambda: jax.make_mesh((2,), ("d",)).devices[1].platform == "tpu",
            has_tpus,
        ):
            step = jax.jit(lambda x, is_tpu=is_tpu: spectrum(x) if is_tpu() else x)
            x = put(mesh, P("d"), X)
            step(x)  # A trace for this machine is in the cache.
            assert "for tpu\n" in failure(ft.assert_lowers_for, step, x)
            assert not is_tpu()
            ft.assert_trees_all_equal(step(x), X)


@pytest.mark.parametrize("fake", [ft.fake_pmap, ft.lockstep])
def test_a_faked_pmap_is_lowered_as_a_real_one(fake, failure):
    def summing(groups):
        return jax.pmap(lambda x: lax.psum(x, "i", axis_index_groups=groups), "i")

    with fake():
        ft.assert_lowers_for(summing([[0, 1], [2, 3]]), X[:4])
        uneven = summing([[0], [1, 2, 3]])
        assert "equal sizes" in failure(ft.assert_lowers_for, uneven, X[:4])
        assert uneven(X[:4])[:, 0].tolist() == [1, 3, 3, 3]


@pytest.mark.parametrize(
    "interpret", [True, pltpu.InterpretParams()], ids=["plain", "tpu"]
)
def test_a_kernel_in_interpret_mode_is_lowered_as_a_real_one(interpret, failure):
    for_tpus = functools.partial(ft.assert_lowers_for, platforms="tpu")
    for_tpus(doubling((128, 128), interpret=interpret), X)
    text = failure(for_tpus, doubling((3, 3), interpret=interpret), X)
    assert "block shape" in text and "Change the kernel" in text


def test_a_kernel_on_a_mesh_needs_a_shard_map(line, put, failure):
    kernel, x = doubling((128, 128)), put(line, P(), X)
    text = failure(ft.assert_lowers_for, kernel, x, platforms="tpu")
    assert text.endswith("inside a jax.shard_map over all of the mesh's axes.")
    mapped = jax.shard_map(
        kernel, mesh=line, in_specs=P(), out_specs=P(), check_vma=False
    )
    ft.assert_lowers_for(mapped, x, platforms="tpu")


def test_bad_calls():
    for platforms in (), "npu", ["tpu", "v5p"], None, 3:
        with pytest.raises(ft.MisuseError, match="platforms must be"):
            ft.assert_lowers_for(jnp.sin, X, platforms=platforms)
    with pytest.raises(ft.MisuseError, match="cannot be lowered again"):
        ft.assert_lowers_for(jax.jit(jnp.sin).lower(X).compile(), X)
    with pytest.raises(ft.MisuseError, match="must be a function"):
        ft.assert_lowers_for(X)
    with pytest.raises(TypeError, match="contracting"):
        ft.assert_lowers_for(jnp.dot, X, X[:3])


@pytest.mark.parametrize("stage", ["trace", "lower"])
def test_a_stage_is_refused_by_the_checks_that_need_a_call(stage):
    program = getattr(jax.jit(jnp.sin), stage)(X)
    donated = functools.partial(ft.assert_donated, argnums=0)
    for check in ft.assert_lowers_for, ft.assert_executable_portable, donated:
        with pytest.raises(ft.MisuseError, match="Pass the jitted function"):
            check(program, X)


def test_a_function_without_results_is_refused_unless_it_has_effects():
    def forgetful(x):
        spectrum(x)

    for function in forgetful, jax.jit(forgetful):
        with pytest.raises(ft.MisuseError, match="forgetful returns no array"):
            ft.assert_lowers_for(function, X)
    ft.assert_lowers_for(lambda x: jax.debug.print("{}", x), X)
