"""A TPU's kernels, unedited, under `fake_mesh` with a pod's name."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import (
    flash_attention,
    megablox,
    paged_attention,
    ragged_paged_attention,
    splash_attention,
)
from kernels import copy_by_dma

import faketools as ft

TILE = jax.ShapeDtypeStruct((8, 128), "f")
ROWS = np.arange(32 * 128, dtype="f").reshape(32, 128)
FAILURE = jax.errors.JaxRuntimeError, ValueError

pytestmark = pytest.mark.fake_mesh("v5p-8")


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f") / 4


def on_each(function, shape=(4,), names=("x",)):
    mesh = jax.make_mesh(shape, names, (jax.sharding.AxisType.Auto,) * len(names))
    specs = {"in_specs": P(names), "out_specs": P(names)}
    return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=False, **specs))


def fails(text, function, *args):
    with pytest.raises(FAILURE, match=text):
        jax.block_until_ready(function(*args))


def attention(q, k, v, mask=True):
    """Takes [..., position, feature]."""
    scores = jnp.where(mask, jnp.einsum("...td,...sd->...ts", q, k), -jnp.inf)
    return jax.nn.softmax(scores) @ v


def _double(x, out):
    out[...] = 2 * x[...]


# Built before any fake.
double = pl.pallas_call(_double, TILE)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: jnp.stack([f(each) for each in x]),
        jax.vmap,
        lambda f: lambda x: lax.map(jax.checkpoint(f), x),
        lambda f: on_each(jax.vmap(f)),
        lambda f: ft.fake_jit()(jax.jit(jax.vmap(f))),
        jax.pmap,
    ],
    ids=["eager", "vmap", "scan", "shard_map", "fake_jit", "pmap"],
)
@pytest.mark.parametrize("copies", [False, True])
def test_a_kernel_runs_under_each_transformation(transform, copies):
    x = ROWS.reshape(4, 8, 128)
    kernel = copy_by_dma((8, 128), None) if copies else double
    np.testing.assert_array_equal(transform(kernel)(x), x if copies else 2 * x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flash", "splash"])
def test_attention_and_its_gradient(name):
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((256, 256))])
    splash = splash_attention.make_splash_mha(mask, head_shards=1, q_seq_shards=1)
    flash = functools.partial(flash_attention.flash_attention, causal=True)
    plain = functools.partial(attention, mask=np.tri(256, dtype=bool))

    def values(attend):
        def both(q):
            out, back = jax.vjp(jax.checkpoint(lambda q: attend(q, q * 2, -q)), q)
            return out, *back(q)

        with jax.default_matmul_precision("highest"):
            return on_each(both)(random(4, 1, 256, 128))

    found = values(flash if name == "flash" else jax.vmap(splash))
    np.testing.assert_allclose(found, values(plain), atol=1e-4)


@pytest.mark.slow
def test_megablox_and_its_gradient():
    sizes = np.array([100, 0, 156], "i")

    def values(product):
        def both(x, w):
            out, back = jax.vjp(lambda x, w: product(x, w, sizes), x, w)
            return out, *back(out)

        return jax.jit(both)(random(256, 128), random(3, 128, 128))

    by_row = values(
        lambda x, w, n: jnp.einsum("mk,mkn->mn", x, w[np.arange(3).repeat(n)])
    )
    for found, wanted in zip(values(megablox.gmm), by_row, strict=True):
        np.testing.assert_allclose(found, wanted, atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("megacore", [None, "kv_head"])
def test_paged_attention(megacore):
    q, k = random(2, 16, 128), random(2, 4, 16, 128)
    lengths, pages = np.array([20, 7], "i"), np.array([[2, 0], [1, 3]], "i")
    found = paged_attention.paged_attention(
        q, k, -k, lengths, pages, pages_per_compute_block=1, megacore_mode=megacore
    )
    for i, length in enumerate(lengths):
        keys = k[:, pages[i]].reshape(2, 32, 128)[:, :length]
        wanted = attention(q[i].reshape(2, 8, 128), keys, -keys)
        np.testing.assert_allclose(found[i], wanted.reshape(16, 128), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_ragged_paged_attention(dtype):
    args = (
        random(16, 4, 128).astype(dtype),
        random(4, 16, 4, 128).astype(dtype),
        *(np.array(x, "i") for x in ([20, 9], [[2, 0], [1, 3]], [0, 7, 16], [2])),
    )
    found = ragged_paged_attention.ragged_paged_attention(
        *args, num_kv_pages_per_block=1, num_queries_per_block=8
    )
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = ragged_paged_attention.ref_ragged_paged_attention(
            *map(jnp.array, args)
        )
    np.testing.assert_allclose(np.float32(found), np.float32(wanted), atol=0.02)


@pytest.mark.parametrize("simulated_cores", [0, 1, 2])
@pytest.mark.parametrize(("precision", "value"), [(None, 1), ("highest", 1 + 2**-9)])
def test_products_are_rounded(simulated_cores, precision, value):
    def kernel(x, out):
        if simulated_cores:
            pltpu.sync_copy(x, out)
        out[...] = jnp.dot(x[...], jnp.ones((128, 128)) / 128, precision=precision)

    order = "parallel" if simulated_cores == 2 else "arbitrary"
    options = pltpu.CompilerParams(dimension_semantics=(order,))
    call = in_blocks(kernel, lambda i: i, lambda i: i, compiler_params=options)
    np.testing.assert_array_equal(call(np.full((32, 128), 1 + 2**-9, "f")), value)


@pytest.mark.parametrize("dtype", ["float32", "int16", "uint32"])
def test_memory_that_was_never_written_is_not_zero(dtype):
    def kernel(out, scratch):
        out[...] = scratch[...]

    shape = jax.ShapeDtypeStruct((16, 128), dtype)
    scratch = [pltpu.VMEM(shape.shape, dtype)]
    assert not (
        abs(np.float32(pl.pallas_call(kernel, shape, scratch_shapes=scratch)())) < 999
    ).any()


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
@pytest.mark.parametrize("simulated", [False, True])
def test_unwritten_integers_do_not_wrap_around_to_zero(dtype, simulated):
    def kernel(x, out, total):
        if simulated:
            pltpu.sync_copy(x, out)
        out[...] = 2 * (total[...] + x[...])

    ones = np.ones((8, 128), dtype)
    call = pl.pallas_call(kernel, ones, scratch_shapes=[pltpu.VMEM((8, 128), dtype)])
    assert (abs(np.float32(call(ones))) > 1e6).all()


def at(start, kernel, out=TILE):
    smem = pl.BlockSpec(memory_space=pltpu.SMEM)
    call = pl.pallas_call(kernel, out, in_specs=[smem, pl.BlockSpec()])
    return call(np.array([start], "i"), ROWS)


@pytest.mark.parametrize(("start", "valid"), [(24, 8), (28, 4), (99, 0), (-16, 0)])
@pytest.mark.parametrize("simulated", [False, True])
def test_a_read_out_of_bounds_gives_nan(start, valid, simulated):
    def kernel(start, x, out):
        if simulated:
            pltpu.sync_copy(x.at[:8], out)
        out[...] = x[pl.ds(start[0], 8)]

    found = np.asarray(at(start, kernel))
    np.testing.assert_array_equal(found[:valid], ROWS[start : start + valid])
    assert np.isnan(found[valid:]).all()


@pytest.mark.parametrize(("dtype", "poison"), [("int8", -128), ("uint32", 2**31)])
def test_poisoned_memory_holds_what_a_tpu_puts_there(dtype, poison):
    def kernel(out):
        pl.run_scoped(lambda new: out.set(new[...]), pltpu.VMEM(out.shape, dtype))

    with pl.enable_poison_buffers(True):
        found = pl.pallas_call(kernel, jax.ShapeDtypeStruct((32, 128), dtype))()
    np.testing.assert_array_equal(found, poison)


def test_an_empty_reference_is_not_zero():
    def kernel(out):
        out[...] = jax.empty_ref(TILE, memory_space=pltpu.VMEM)[...]

    assert np.isnan(pl.pallas_call(kernel, TILE)()).all()


def _in_a_loop(bound):
    return lambda f: lax.fori_loop(0, bound(), lambda *_: f(), None)


@pytest.mark.parametrize(
    "inside",
    [
        lambda f: pl.when(pl.program_id(0) >= 0)(f),
        lambda f: jax.jit(f)(),
        lambda f: pl.run_scoped(lambda _: f(), pltpu.VMEM((8, 128), jnp.float32)),
        _in_a_loop(lambda: 2),
        _in_a_loop(lambda: pl.program_id(0) + 1),
    ],
    ids=["when", "jit", "run_scoped", "scan", "while"],
)
def test_program_id_is_known_at_any_depth(inside):
    def kernel(x, out):
        inside(lambda: out.set(jnp.full((8, 128), pl.program_id(0), "f")))

    found = in_blocks(kernel, lambda i: i, lambda i: i)(ROWS)
    assert np.asarray(found)[::8, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("copies", [False, True])
def test_a_kernel_is_no_host_sync(copies):
    blocked = in_blocks(_double, lambda i: i, lambda i: i)
    kernel, x = copy_by_dma((32, 128), None) if copies else blocked, jnp.array(ROWS)
    with ft.assert_no_host_sync():
        kernel(x).block_until_ready()


def test_a_write_out_of_bounds_raises():
    def kernel(start, x, out):
        out[pl.ds(start[0], 8)] = x[:8]

    fails(r"out of bounds at .*test_kernels.py:\d+ .*: to 4:12", at, 4, kernel)


def test_a_write_to_the_padding_of_a_tile_raises():
    def kernel(start, x, out):
        pltpu.sync_copy(x.at[:4], out)
        out[pl.ds(start[0], 1)] = x[:1]

    fails(r"test_kernels.py:\d+ .* writes out of bounds", at, 5, kernel, ROWS[:4])


@pytest.mark.parametrize("simulated", [False, True])
def test_a_write_through_a_view(simulated):
    def kernel(x, out):
        if simulated:
            pltpu.sync_copy(x, out)
        out[...] = x[...]
        rows = pl.ds(x[0, 8].astype("i"), 8)
        pltpu.store(out.bitcast(jnp.int32).at[rows], jnp.zeros((8, 128), "i"))

    wanted = np.where(np.arange(32)[:, None] // 8 == 1, 0, ROWS)
    np.testing.assert_array_equal(pl.pallas_call(kernel, ROWS)(ROWS), wanted)


def test_a_debug_check_raises_when_checks_are_on():
    def kernel(start, x, out):
        pl.debug_check(start[0] < 8, "the start is too late")
        out[...] = x[:8]

    np.testing.assert_array_equal(at(8, kernel), ROWS[:8])
    with pl.enable_debug_checks():
        fails("the start is too late", at, 8, kernel)


def in_blocks(kernel, read, written, mode=None, **options):
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((32, 128), "f"),
        grid=(4,),
        in_specs=[pl.BlockSpec((8, 128), lambda i: (read(i), 0))],
        out_specs=pl.BlockSpec((8, 128), lambda i: (written(i), 0), pipeline_mode=mode),
        **options,
    )


def test_a_block_out_of_bounds_raises():
    call = in_blocks(_double, lambda i: i + 1, lambda i: i)
    fails(r"step \(3,\) of the kernel _double .* starts at \(32, 0\)", call, ROWS)


def test_an_input_is_not_written_back():
    def count(x, out):
        x[...] += 1
        out[...] = x[...]

    call = in_blocks(count, lambda i: i // 2 % 2 * (3 - i), lambda i: i)
    found = np.asarray(call(np.zeros((12, 128), "f")))
    assert found[::8, 0].tolist() == [1, 2, 1, 1]


def test_a_pipeline_has_a_ragged_edge():
    def kernel(x, out):
        block = pl.BlockSpec((8, 128), lambda i: (i, 0))
        pltpu.emit_pipeline(_double, grid=(2,), in_specs=[block], out_specs=[block])(
            x, out
        )

    x, whole = ROWS[:12], pl.BlockSpec(memory_space=pl.ANY)
    call = pl.pallas_call(kernel, x, in_specs=[whole], out_specs=whole)
    np.testing.assert_array_equal(call(x), 2 * x)


def test_an_output_is_not_read_back():
    def add(x, out):
        out[...] = x[...] + jnp.where(pl.program_id(0) % 4 < first, 0, out[...])

    first = 2
    assert np.isnan(in_blocks(add, lambda i: i, lambda i: i % 2)(ROWS)).all()
    again = pl.Buffered(1, revisit=pl.RevisitMode.ANY)
    twice = in_blocks(lambda *refs: add(*refs), lambda i: i, lambda i: i % 2, again)
    np.testing.assert_array_equal(twice(ROWS)[:16], ROWS[:16] + ROWS[16:])
    first = 1
    total = in_blocks(lambda *refs: add(*refs), lambda i: i, lambda i: 0)(ROWS)[:8]
    np.testing.assert_array_equal(total, ROWS.reshape(4, 8, 128).sum(0))


@pytest.mark.parametrize(
    ("shape", "names", "axis"), [((4,), ("x",), 0), ((2, 2), ("x", "y"), 1)]
)
def test_a_kernel_copies_between_devices(shape, names, axis):
    name = names[axis]
    shift = copy_by_dma(
        (8, 128), lambda: {name: (lax.axis_index(name) + 1) % shape[axis]}
    )
    twice = on_each(
        lambda x: lax.fori_loop(0, 3, lambda _, x: shift(x), x), shape, names
    )
    wanted = np.roll(ROWS.reshape(*shape, 8, 128), 3, axis).reshape(ROWS.shape)
    np.testing.assert_array_equal(twice(ROWS), wanted)


def test_a_device_id_follows_the_order_of_this_meshs_axes():
    def across(first, second):
        shift = copy_by_dma(
            (8, 128), lambda: (lax.axis_index(first), 1 - lax.axis_index(second))
        )
        return on_each(shift, (2, 2), (first, second))

    wanted = np.roll(ROWS.reshape(2, 16, 128), 8, 1).reshape(ROWS.shape)
    for run in [across("x", "y"), across("y", "x")]:
        np.testing.assert_array_equal(run(ROWS), wanted)


def test_the_axis_of_a_vmap_is_no_axis_of_devices():
    x = ROWS.reshape(4, 8, 128)
    copy = jax.vmap(copy_by_dma((8, 128), None), axis_name="batch")
    np.testing.assert_array_equal(copy(x), x)


def test_a_copy_selects_its_source_and_its_semaphore():
    def kernel(x, y, z, out, done):
        @pl.loop(0, 3)
        def _(i):
            source = pl.select_ref(i, x.at[0], pl.select_ref(i - 1, y, z), x.at[2])
            semaphore = pl.select_ref(i - 1, done.at[0], done.at[1])
            pltpu.async_copy(source, out.at[i], semaphore).wait()

    x = ROWS[:24].reshape(3, 8, 128)
    call = pl.pallas_call(kernel, x, scratch_shapes=[pltpu.SemaphoreType.DMA((2,))])
    np.testing.assert_array_equal(call(x, -x[0], x[1]), [x[0], -x[0], x[2]])


def test_a_kernel_that_talks_on_only_some_devices_is_named():
    shift = copy_by_dma((8, 128), lambda: (lax.axis_index("x"),))
    run = on_each(lambda x: lax.cond(lax.axis_index("x") < 2, shift, lambda x: x, x))
    fails(r"at \S*/kernels.py:\d+ in copy_by_dma.<locals>.kernel, but", run, ROWS)


def test_a_copy_to_a_device_that_does_not_exist_raises():
    shift = copy_by_dma((8, 128), lambda: (lax.axis_index("x") - 1,))
    fails("device_id is -1, but the mesh has 4 devices", on_each(shift), ROWS)


def test_a_simulated_kernel_counts_as_one_compilation():
    with ft.assert_max_compiles(1):
        copy_by_dma((32, 128), None)(ROWS).block_until_ready()


def test_a_device_that_waits_for_itself_is_named():
    def kernel(x, out, semaphore):
        pl.when(x[0, 0] == 2048)(lambda: pl.semaphore_wait(semaphore))

    call = pl.pallas_call(kernel, TILE, scratch_shapes=[pltpu.SemaphoreType.REGULAR])
    fails(r"device 2 \(x=1, y=0\) waits", on_each(call, (2, 2), ("x", "y")), ROWS)


def test_a_kernel_knows_its_device():
    def kernel(x, out):
        out[...] = x[...] * 0 + lax.axis_index("y")

    found = on_each(pl.pallas_call(kernel, TILE), (2, 2), ("x", "y"))(ROWS)
    assert np.asarray(found)[::8, 0].tolist() == [0, 1, 0, 1]


def test_a_wait_that_can_never_end_names_the_device_and_the_line():
    def kernel(x, out, semaphore):
        me = lax.axis_index("x")
        pl.when(me < 3)(lambda: pl.semaphore_signal(semaphore, device_id=(me + 1,)))
        pl.semaphore_wait(semaphore)

    call = pl.pallas_call(kernel, TILE, scratch_shapes=[pltpu.SemaphoreType.REGULAR])
    line = kernel.__code__.co_firstlineno + 3
    fails(rf"device 0 \(x=0\) waits at \S*test_kernels.py:{line} ", on_each(call), ROWS)
    np.testing.assert_array_equal(copy_by_dma((32, 128), None)(ROWS), ROWS)


@pytest.mark.parametrize(
    ("text", "copies"), [("never waits for the copy", True), ("semaphore at 1", False)]
)
def test_what_is_left_at_the_end_raises(text, copies):
    def kernel(x, out, sent, semaphore):
        if copies:
            pltpu.async_copy(x, out, sent)
        else:
            pl.semaphore_signal(semaphore)

    kinds = [pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR]
    fails(text, pl.pallas_call(kernel, TILE, scratch_shapes=kinds), ROWS[:8])


def both_cores():
    if old_way := getattr(pltpu, "create_tensorcore_mesh", None):
        return old_way("core")
    return pltpu.TensorCoreMesh(axis_name="core")


def test_a_kernel_on_both_cores():
    @jax.jit
    @functools.partial(pl.kernel, out_type=ROWS, mesh=both_cores())
    def swap_halves(x, out):
        own = lax.axis_index("core") * 16
        pltpu.sync_copy(x.at[pl.ds(own, 16)], out.at[pl.ds(16 - own, 16)])

    np.testing.assert_array_equal(swap_halves(ROWS), np.roll(ROWS, 16, 0))


def test_what_cannot_be_run_says_why():
    def kernel(out):
        pltpu.prng_seed(0)
        out[...] = pltpu.prng_random_bits((8, 128)).astype("f")

    with pytest.raises(NotImplementedError, match=r"kernel at .*own generator"):
        pl.pallas_call(kernel, TILE)()


def test_a_semaphore_that_the_simulator_cannot_keep_or_read_is_refused():
    def read(out, semaphore):
        pl.semaphore_signal(semaphore, device_id=(lax.axis_index("x"),))
        out[...] = jnp.full((8, 128), pl.semaphore_read(semaphore), "f")

    kind, place = pltpu.SemaphoreType.REGULAR, pltpu.SEMAPHORE
    with pytest.raises(NotImplementedError, match=r"lacks pl\.semaphore_read"):
        on_each(lambda _: pl.pallas_call(read, TILE, scratch_shapes=[kind])())(ROWS)
    spec = pl.BlockSpec(memory_space=place)
    keep = pl.pallas_call(lambda s: pl.semaphore_signal(s), kind(()), out_specs=spec)
    with pytest.raises(NotImplementedError, match="no semaphore outlives a kernel"):
        jax.jit(keep)()


def test_cost_analysis_adds_a_kernels_own_estimate():
    estimate = pl.CostEstimate(flops=500, transcendentals=7, bytes_accessed=90)
    call = pl.pallas_call(_double, TILE, cost_estimate=estimate)
    costs = jax.jit(lambda x: call(call(x)) + 1).lower(TILE).compile().cost_analysis()
    assert costs["flops"] == 2 * 500 + 1024
    assert costs["transcendentals"] == 2 * 7
    assert costs["bytes accessed"] == 2 * 90 + 2 * 4096


def test_refusals_are_jaxs_own_at_the_users_line():
    narrow = pl.BlockSpec((3, 128), lambda i: (i, 0))
    call = pl.pallas_call(_double, TILE, grid=(2,), in_specs=[narrow], out_specs=narrow)
    with pytest.raises(
        ValueError, match=r"(?s)divisible by 8 and 128.*test_kernels.py"
    ):
        call(ROWS[:8])
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    split = jax.device_put(ROWS[:8], jax.NamedSharding(mesh, P("x")))
    with pytest.raises(NotImplementedError, match="wrap the call in a shard_map"):
        double(split)


@pytest.mark.parametrize("in_lockstep", [False, True])
def test_each_device_prints(in_lockstep, capsys):
    def kernel(out):
        pl.debug_print("step {}", pl.program_id(0))
        out[...] = jnp.zeros((8, 128))

    run = on_each(lambda _: pl.pallas_call(kernel, TILE, grid=(2,))())
    jax.block_until_ready((ft.lockstep()(run) if in_lockstep else run)(ROWS))
    assert re.findall(r"step (\d)", capsys.readouterr().out) == ["0", "1"] * 4


def test_replicas_in_lockstep_see_values_and_copy_to_each_other():
    shift = copy_by_dma((8, 128), lambda: ((lax.axis_index("x") + 1) % 4,))
    seen = []

    def body(x):
        x = shift(double(x))
        seen.append(float(x[0, 0]))
        return x

    with ft.lockstep():
        found = on_each(body)(ROWS)
    np.testing.assert_array_equal(found, np.roll(2 * ROWS, 8, 0))
    assert sorted(seen) == [0, 2048, 4096, 6144]
