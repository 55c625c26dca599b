"""What the compiler refuses, what it reports, and the other checks on its work."""

import re

import flax.nnx as nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import pallas as pl, serialize_executable
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType

import faketools as ft


def copy_kernel(x, block):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    spec = pl.BlockSpec(block, lambda i: (i, 0))
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    grid = (x.shape[0] // block[0],)
    return pl.pallas_call(kernel, shape, grid=grid, in_specs=[spec], out_specs=spec)(x)


def test_what_a_tpu_lacks_raises_at_the_call(tpus):
    with tpus("v5e-4"), pytest.raises(NotImplementedError, match="eig"):
        jnp.linalg.eig(jnp.eye(4))


def test_a_kernel_is_checked_and_has_no_value(tpus):
    with tpus("v5e-4"):
        with pytest.raises(ft.NoDataError):
            np.asarray(copy_kernel(jnp.ones((16, 128)), (8, 128)))
        with pytest.raises(ValueError, match="divisible by 8"):
            copy_kernel(jnp.ones((12, 128)), (3, 128))


@pytest.mark.tpu
def test_libtpu_holds_a_kernel_to_its_vmem():
    with (
        ft.fake_pod("v5e-4"),
        pytest.raises(jax.errors.JaxRuntimeError, match="(?i)vmem"),
    ):
        copy_kernel(jnp.ones((8192, 4096)), (4096, 4096))


def test_uneven_groups_are_refused(tpus):
    with tpus("v5e-4"):
        step = jax.pmap(
            lambda x: jax.lax.psum(x, "i", axis_index_groups=[[0], [1, 2, 3]]), "i"
        )
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="(?i)group"):
            step(np.ones(4))


def test_callbacks_compile_and_do_not_run(pod, capsys):
    @jax.jit
    def step(x, y):
        jax.debug.print("{}", x, ordered=True)
        return x, y + 1

    x, y = jnp.ones(3), jnp.ones(4)
    with jax.debug_nans(True):
        step(x, y)
    jax.jit(step, donate_argnums=1)(x, y)
    jax.effects_barrier()
    assert (x.is_deleted(), y.is_deleted()) == (False, True)
    assert capsys.readouterr().out == ""


@pytest.fixture
def trained(pod, on):
    def step(state, batch):
        def layer(x, w):
            return jnp.tanh(x @ w), None

        loss = jax.lax.scan(layer, batch, state["w"])[0].sum()
        return {"w": state["w"] * loss}, loss

    state = {"w": jnp.ones((3, 128, 128), jnp.bfloat16, device=on())}
    batch = jnp.ones((64, 128), jnp.bfloat16, device=on("data"))
    jitted = jax.jit(step, donate_argnums=0)
    state, _ = jitted(state, batch)
    with ft.assert_max_compiles(0):
        state, _ = jitted(state, batch)
    return pod.programs[-1], state, batch


def test_the_report_has_memory_flops_and_collectives_by_axis(pod, trained):
    program, *_ = trained
    assert (program.name, program.calls) == ("step", 2)
    lines = str(pod).splitlines()
    kind, hosts = jax.devices()[0].device_kind, jax.process_count()
    assert lines[0].startswith(f"{pod.name}: 16 x {kind} on {hosts} hosts")
    [row] = [line for line in lines if line.startswith("step")]
    assert f"{3 * 2 * 64 * 128 * 128 / 1e6:.1f} M" in row
    assert "[....................]" in row
    assert re.search("data: [24] B", row)  # A CPU sums bfloat16 as float32.


def test_a_program_is_a_real_compiled_stage(on, trained):
    program, state, batch = trained
    ft.assert_collectives(program.compiled, all_reduce=1)
    ft.assert_max_memory(program.compiled, "16MiB")
    assert program.compiled.args_info[0][0]["w"].donated
    with pytest.raises(ValueError, match="compiled for input shardings"):
        program.compiled(state, jax.device_put(batch, on("model")))
    state, _ = program.compiled(state, batch)
    assert program.calls == 3
    ft.assert_tree_sharding(state, jax.P())


@pytest.mark.parametrize("name", ["v5e-4", "h100-4"])
def test_what_the_cpu_compiled_cannot_be_serialized(name):
    with ft.fake_pod(name, compiler="cpu"), pytest.raises(TypeError, match="hardware"):
        serialize_executable.serialize(jax.jit(jnp.sin).lower(1.0).compile())


@pytest.mark.parametrize(
    ("shape", "dtype", "order", "tiling"),
    [
        ((1000, 130, 3), "float32", (2, 1, 0), ((8, 128),)),
        ((256, 512), "bfloat16", (0, 1), ((8, 128), (2, 1))),
        ((256, 512), "int8", (0, 1), ((8, 128), (4, 1))),
        ((2, 512), "float32", (0, 1), ((2, 128),)),
        ((1000, 3), "float32", (1, 0), ((4, 128),)),
    ],
)
def test_a_tpus_arrays_have_its_tiles(tpus, shape, dtype, order, tiling):
    with tpus("v5e-1"):
        placed = jax.device_put(np.zeros(shape, jnp.dtype(dtype)))
        for x in placed, placed + 1:
            assert x.format.layout == Layout(order, tiling)


def test_only_libtpu_settles_an_assertion_on_tiles():
    with (
        ft.fake_pod("v5e-1", compiler="cpu"),
        pytest.raises(ft.MisuseError, match="libtpu"),
    ):
        ft.assert_layout(jnp.ones((8, 128)), Layout((0, 1)))


def test_the_compiler_chooses_an_automatic_layout(on):
    auto = Format(Layout.AUTO, on())
    shape = jax.ShapeDtypeStruct((256, 512), "f", sharding=on())
    compiled = jax.jit(jnp.transpose, in_shardings=auto, out_shardings=auto)
    compiled = compiled.lower(shape).compile()
    [wanted], _ = compiled.input_formats
    result = compiled(jax.device_put(np.ones((256, 512), "f"), wanted))
    assert result.format == compiled.output_formats


def test_programs_can_be_exported_with_symbolic_shapes(pod):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), "f")
    exported = jax.export.export(jax.jit(lambda x: x @ x.T))(rows)
    assert exported.platforms == ({"gpu": "cuda"}.get(jax.default_backend(), "tpu"),)
    assert exported.call(jnp.ones((3, 8))).shape == (3, 3)


def test_an_unedited_nnx_model_trains_with_optax(pod):
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), "data", (AxisType.Explicit,))):
        model = nnx.Sequential(
            nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.Dropout(0.1, rngs=nnx.Rngs(1))
        )
        optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, x):
            loss, grads = nnx.value_and_grad(lambda model: model(x).mean())(model)
            optimizer.update(model, grads)
            return loss

        for _ in range(2):
            loss = step(
                model, optimizer, jax.device_put(np.ones((16, 8)), jax.P("data"))
            )
    assert loss.sharding.num_devices == 16
    assert sum(each.calls for each in pod.programs if "step" in each.name) == 2


def test_slices_form_a_hybrid_mesh(tpus):
    from jax.experimental import mesh_utils

    with tpus("v5e-4", slices=2) as pod:
        assert [device.slice_index for device in jax.devices()] == [0] * 4 + [1] * 4
        assert jax.local_device_count() == 4
        grid = mesh_utils.create_hybrid_device_mesh((1, 4), (2, 1))
        mesh = jax.sharding.Mesh(grid, ("slice", "chip"))
        x = jnp.ones((8, 128), device=jax.NamedSharding(mesh, jax.P("slice", "chip")))
        assert x.sum(0).sharding.spec == jax.P("chip")
    assert str(pod).startswith("2 x v5e-4: 8 x TPU v5 lite on 2 hosts")


def test_layouts_of_donated_state_are_checked(on, failure):
    x = jnp.ones((256, 512), device=on())
    ft.assert_layout_preserved(jax.jit(jnp.sin, donate_argnums=0), x)
    turned = jax.device_put(x, Format(Layout((1, 0)), on()))
    failure(ft.assert_layout_preserved, jax.jit(jnp.sin, donate_argnums=0), turned)
