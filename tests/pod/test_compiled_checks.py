"""The checks of compiled programs, on what the TPU's and GPU's compilers print."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental.layout import Format, Layout
from jax.experimental.xla_metadata import set_xla_metadata
from kernels import copy_by_dma

import faketools as ft

CPU = pytest.param(("v5e-8", "cpu"), id="cpu")
TPU = pytest.param(("v5e-8", None), marks=pytest.mark.tpu, id="tpu")
GPU = pytest.param(("h100-8", None), marks=pytest.mark.gpu, id="gpu")
on_all = pytest.mark.parametrize("mesh", [CPU, TPU, GPU], indirect=True)
# The CPU's compiler sends bfloat16 as float32, and has no ragged collective.
on_both = pytest.mark.parametrize("mesh", [TPU, GPU], indirect=True)
on_tpus = pytest.mark.parametrize("mesh", [CPU, TPU], indirect=True)
on_tpu = pytest.mark.parametrize("mesh", [TPU], indirect=True)
donating = functools.partial(jax.jit, donate_argnums=0)


@pytest.fixture
def mesh(request):
    name, compiler = request.param
    with ft.fake_pod(name, read_as=0, compiler=compiler):
        yield jax.make_mesh((2, 4), ("d", "m"), (jax.sharding.AxisType.Auto,) * 2)


def zeros(mesh, shape, *spec, dtype=jnp.bfloat16):
    return jax.device_put(np.zeros(shape, dtype), jax.NamedSharding(mesh, P(*spec)))


def mapped(mesh, function):
    specs = {"in_specs": P("d"), "out_specs": P("d")}
    return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=False, **specs))


@on_both
def test_each_kind_with_its_axes_and_bytes(mesh):
    def talk(a):
        with set_xla_metadata(note='{\n"a": {"b": 1}\n}'):
            return (
                lax.psum(a, ("d", "m")),
                lax.all_gather(a + 1, "d", tiled=True),
                lax.all_to_all(a + 2, "m", 0, 1, tiled=True),
                lax.ppermute(a + 3, "m", [(i, (i + 1) % 4) for i in range(4)]),
                lax.psum_scatter(a + 4, "m", tiled=True),
            )

    program = mapped(mesh, talk).lower(zeros(mesh, (1024, 512), "d"))
    size, found = 512 * 512 * 2, ft.collectives_of(program)
    assert sorted((c.kind, c.axes, c.bytes, c.dtypes) for c in found) == [
        ("all_gather", ("d",), 2 * size, ("bf16",)),
        ("all_reduce", ("d", "m"), size, ("bf16",)),
        ("all_to_all", ("m",), size, ("bf16",)),
        ("collective_permute", ("m",), size, ("bf16",)),
        ("reduce_scatter", ("m",), size // 4, ("bf16",)),
    ]
    assert all(each.source.startswith(__file__) for each in found)
    ft.assert_collectives(program, **found.counts(), max_bytes={"d": 3 * size})


@on_both
def test_weights_gathered_in_a_scan(mesh, failure):
    x, w = zeros(mesh, (2048, 1024), "d"), zeros(mesh, (3, 1024, 1024), None, "d")

    def loss(w, x):
        def layer(x, w):
            w = lax.with_sharding_constraint(w, jax.NamedSharding(mesh, P()))
            return jnp.tanh(x @ w), None

        return lax.scan(layer, x, w)[0].astype("f").sum()

    program = jax.jit(loss).lower(w, x)
    assert ft.collectives_of(program).bytes_by_axes() == {("d",): 6 * 2**20 + 4}
    text = failure(ft.assert_collectives, program, max_bytes={"d": "1MiB"})
    assert "found 6.0 MiB over axis 'd'" in text
    backward = jax.jit(jax.grad(loss), out_shardings=w.sharding).lower(w, x)
    found = ft.collectives_of(backward)
    assert {each.axes for each in found} == {("d",)}
    gathered = sum(c.bytes * c.runs for c in found if c.kind == "all_gather")
    assert gathered in (6 * 2**20, 12 * 2**20)


@on_both
def test_ragged_all_to_all(mesh):
    def exchange(a):
        sizes = jnp.full(4, 8)
        return lax.ragged_all_to_all(a, a * 0, *[sizes] * 4, axis_name="m")

    program = mapped(mesh, exchange).lower(zeros(mesh, (256, 128), "d", dtype="f"))
    found = [c for c in ft.collectives_of(program) if c.kind == "ragged_all_to_all"]
    assert [(each.axes, each.bytes) for each in found] == [(("m",), 128 * 128 * 4)]


@on_tpus
@pytest.mark.parametrize("remote", [True, False])
def test_kernels(mesh, remote):
    other = lambda: (1 - lax.axis_index("d"), lax.axis_index("m"))
    note = {"note": "XLA prints this on a line of its own"}
    call = copy_by_dma((8, 128), other if remote else None, metadata=note)
    program = mapped(mesh, call).lower(zeros(mesh, (16, 128), "d", dtype="f"))
    if remote:
        with pytest.raises(NotImplementedError, match="tpu_custom_call"):
            ft.assert_collectives(program)
    else:
        ft.assert_collectives(program)


@on_all
def test_donation(mesh, failure):
    state = {name: zeros(mesh, (256, 512), "d", "m") for name in ("mu", "nu")}
    step = donating(lambda s: {"mu": s["mu"] + 1, "nu": s["nu"] + 1})
    ft.assert_donated(step, state, argnums=0)
    ft.assert_layout_preserved(step, state)
    widen = donating(lambda s: {"mu": jnp.float32(s["mu"]), "nu": s["nu"] + 1})
    text = failure(ft.assert_donated, widen, state, argnums=0)
    assert "s['mu']  bf16[256,512]  32.0 KiB  returns as f32" in text
    twice = dict.fromkeys(state, state["mu"])
    assert "shares its" in failure(ft.assert_donated, step, twice, argnums=0)


@on_tpu
def test_real_tiles_and_the_compilers_choice(mesh, failure):
    x = zeros(mesh, (1000, 130, 3), dtype="f")
    ft.assert_layout(x, Layout((2, 1, 0), ((8, 128),)))
    assert "tiling=((8, 128),)" in failure(ft.assert_layout, x, Layout((0, 1, 2)))
    rows = Format(Layout((0, 1, 2), ((8, 128),)), x.sharding)
    y = jax.device_put(x, rows)
    ft.assert_layout(y, rows)
    ft.assert_layout_preserved(donating(jnp.sin, out_shardings=rows), y)
    text = failure(ft.assert_layout_preserved, donating(jnp.sin), y)
    assert "returns with Layout((2, 1, 0), tiling=((8, 128),))" in text

    auto = Format(Layout.AUTO, x.sharding)
    step = donating(jnp.sin, in_shardings=auto, out_shardings=auto)
    described = jax.ShapeDtypeStruct(x.shape, x.dtype)
    ft.assert_layout_preserved(step, described)
    compiled = step.lower(described).compile()
    (chosen,), _ = compiled.input_formats
    assert chosen.layout.tiling
    ft.assert_layout(compiled(jax.device_put(y, chosen)), chosen)


@on_all
def test_recompiles_and_host_syncs(mesh):
    step = jax.jit(lambda a: (a + 1, a.sum()))
    x, other = zeros(mesh, (8, 128), "d"), zeros(mesh, (8, 128), "m")
    x, _ = step(x)
    with ft.assert_max_compiles(0), ft.assert_no_host_sync():
        x, loss = step(x)
    with pytest.raises(AssertionError) as caught, ft.assert_max_compiles(0):
        step(other)
    assert "P('d') on mesh(d=2, m=4) -> P('m')" in str(caught.value)
    noisy = jax.jit(lambda a: jax.debug.print("{}", a) or a)
    with pytest.raises(AssertionError) as caught, ft.assert_no_host_sync():
        float(noisy(loss))
    assert "1 read of a device value and 1 host callback" in str(caught.value)
    assert "float() of bf16[]" in str(caught.value)


@on_all
def test_checks_that_need_no_compiler_and_those_that_need_a_runtime(mesh, failure):
    x, gram = zeros(mesh, (128, 128), "d"), jax.jit(lambda a: a @ a.T)
    ft.assert_matmul_dtype(gram.lower(x), jnp.bfloat16)
    ft.assert_lowers_for(gram, x)
    square = np.eye(3, dtype="f")
    assert "schur" in failure(ft.assert_lowers_for, jax.scipy.linalg.schur, square)
    with pytest.raises(ValueError, match="fake_devices"):
        ft.reload_executable(jax.jit(jnp.sin).lower(x).compile(), mesh)
    with pytest.raises(ValueError, match="fake_devices"):
        ft.assert_executable_portable(jnp.sin, np.ones(3, "f"))
