"""A GPU's kernels under `fake_mesh` with a pod's name."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu, triton as pltriton

pytestmark = [
    pytest.mark.fake_mesh("h100-8"),
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated"),
]

TRITON = pltriton.CompilerParams()
LENGTHS = np.array([16, 9] * 4, "i")


def random(*shape, dtype=jnp.bfloat16):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype) / dtype(2)


def with_gradients(function, *args):
    def both(*args):
        out, back = jax.vjp(function, *args)
        return out, *back(out)

    return jax.jit(both)(*args)


def assert_close(found, wanted):
    for one, other in zip(found, wanted, strict=True):
        assert one.dtype == other.dtype
        np.testing.assert_allclose(np.float32(one), np.float32(other), 0.03, 0.03)


def split(spec):
    mesh = jax.make_mesh((4, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    return jax.NamedSharding(mesh, spec)


@pytest.mark.parametrize(
    ("options", "where"),
    [
        ({"is_causal": True, "local_window_size": (3, 0)}, "one device"),
        ({"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS}, "sharded"),
        ({"mask": np.tri(16, dtype=bool)[None, None], "scale": 0.3}, "shard_map"),
    ],
)
def test_cudnn_attention_and_its_gradients(options, where):
    args = random(8, 16, 4, 8), random(8, 16, 2, 8), -random(8, 16, 2, 8)
    rows = split(P("x", None, "y"))

    def values(implementation):
        attend = functools.partial(
            jax.nn.dot_product_attention, implementation=implementation, **options
        )
        if where == "one device":
            return with_gradients(attend, *args, random(1, 4, 16, 16))
        if where == "shard_map":
            specs = {"in_specs": rows.spec, "out_specs": rows.spec}
            attend = jax.shard_map(attend, mesh=rows.mesh, check_vma=False, **specs)
        return with_gradients(attend, *jax.device_put(args, rows))

    found = values("cudnn")
    assert_close(found, values("xla"))
    assert where == "one device" or found[0].sharding.is_equivalent_to(rows, 4)


def test_cudnn_attention_on_packed_and_paged_sequences():
    q = random(1, 8, 2, 8)
    lengths, starts = np.array([[3, 4]], "i"), np.array([[0, 4, 8]], "i")
    causal = cudnn.MaskType.CAUSAL
    packed = cudnn.dot_product_attention(
        q, q, q, None, None, lengths, lengths, starts, starts, mask_type=causal
    )
    plain = functools.partial(jax.nn.dot_product_attention, scale=1.0)
    wanted = [plain(x, x, x, is_causal=True) for x in (q[:, :3], q[:, 4:])]
    assert_close([packed[:, :3], packed[:, 4:]], wanted)

    pages, table = (
        q.reshape(2, 4, 2, 8)[::-1],
        np.array([1, 0], "i").reshape(1, 1, 2, 1),
    )
    paged = cudnn.paged_attention(
        q, pages, pages, np.array([8], "i"), np.array([6], "i"), table, table
    )
    assert_close([paged], [plain(q, q[:, :6], q[:, :6])])


def test_cudnn_has_its_own_restrictions():
    def attend(q):
        return jax.nn.dot_product_attention(q, q, q, implementation="cudnn")

    with pytest.raises(NotImplementedError, match="Q must be fp16/bf16"):
        attend(random(1, 8, 2, 8, dtype=np.float32))
    with pytest.raises(NotImplementedError, match="a multiple of 8"):
        attend(random(1, 8, 2, 12))
    q = random(1, 8, 2, 8)
    with pytest.raises(NotImplementedError, match="with dropout, since only cuDNN"):
        cudnn.dot_product_attention(q, q, q, dropout_rate=0.1)


def test_a_triton_product_on_each_device_is_rounded():
    def kernel(x, w, out):
        out[...] = jnp.dot(x[...], w[...])

    block = pl.BlockSpec((16, 16), lambda i: (i, 0))
    call = pl.pallas_call(
        kernel,
        np.ones((32, 16), "f"),
        grid=(2,),
        in_specs=[block, pl.BlockSpec()],
        out_specs=block,
        compiler_params=TRITON,
    )
    rows = split(P("x"))
    specs = {"in_specs": (rows.spec, P()), "out_specs": rows.spec}
    product = jax.jit(jax.shard_map(call, mesh=rows.mesh, check_vma=False, **specs))
    x = np.arange(128, dtype="f").repeat(16).reshape(128, 16)
    found = product(x * np.float32(1 + 2**-13), np.eye(16, dtype="f"))
    np.testing.assert_array_equal(found, x)


def test_triton_masks_and_atomics():
    def kernel(x, _, total):
        own = pl.program_id(0) * 8 + jnp.arange(8)
        values = pltriton.load(x.at[own], mask=own < 12, other=0)
        pltriton.atomic_add(total, 0, values.sum())

    zero = np.zeros(1, "f")
    call = pl.pallas_call(
        kernel, zero, grid=(2,), input_output_aliases={1: 0}, compiler_params=TRITON
    )
    assert call(np.arange(12, dtype="f"), zero) == 66


def test_triton_without_a_mask_reads_nan_out_of_bounds():
    def kernel(x, out):
        out[...] = pltriton.load(x.at[jnp.arange(8)])

    call = pl.pallas_call(kernel, np.ones(8, "f"), compiler_params=TRITON)
    assert np.isnan(call(np.ones(6, "f"))).tolist() == [False] * 6 + [True] * 2


def in_place(kernel, x):
    options = {"input_output_aliases": {0: 0}, "compiler_params": TRITON}
    call = pl.pallas_call(lambda _, ref: kernel(ref), x, grid=(1,), **options)
    return np.asarray(call(x))


@pytest.mark.parametrize("other", [None, 9])
def test_a_masked_load_may_start_below_zero_and_shows_nothing_hidden(other):
    def kernel(x):
        window = x.at[pl.ds(pl.program_id(0) - 1, 4)]
        x[...] = pltriton.load(window, mask=jnp.arange(4) % 3 > 0, other=other)

    hidden = other or np.nan
    found = in_place(kernel, np.arange(1, 5, dtype="f"))
    np.testing.assert_array_equal(found, [hidden, 1, 2, hidden])


def test_a_masked_store_writes_only_where_the_mask_is_true():
    def kernel(x):
        lanes = jnp.arange(4)
        pltriton.store(x.at[lanes * 0], lanes + 5, mask=lanes == 1)
        pltriton.store(x.at[pl.ds(pl.program_id(0) - 1, 4)], lanes, mask=lanes > 1)

    assert in_place(kernel, np.zeros(4, "i")).tolist() == [6, 2, 3, 0]


@pytest.mark.parametrize("write", [pltriton.store, pltriton.atomic_add])
def test_a_masked_write_out_of_bounds_raises(write):
    def kernel(x):
        lanes = jnp.arange(4)
        where = (x.at[lanes + 2],) if write is pltriton.store else (x, lanes + 2)
        write(*where, lanes, mask=lanes < 3)

    with pytest.raises(Exception, match=r"writes out of bounds at .*_gpu.py:\d+"):
        in_place(kernel, np.zeros(4, "i"))


@pytest.mark.parametrize(
    ("name", "wanted"),
    [("add", [10, 13]), ("or", [7, 7]), ("xor", [6, 1])],
)
def test_an_atomic_update_counts_each_repeated_index(name, wanted):
    def kernel(x):
        lanes = jnp.arange(8)
        getattr(pltriton, f"atomic_{name}")(x, lanes % 2, lanes + 1, mask=lanes < 6)

    assert in_place(kernel, np.ones(2, "i")).tolist() == wanted


def test_triton_has_its_own_restrictions():
    def kernel(x, out):
        out[...] = x[...]

    x = np.ones(12, "f")
    with pytest.raises(Exception, match="power of 2"):
        pl.pallas_call(kernel, x, compiler_params=TRITON)(x)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_mosaic_kernel(threads):
    x = np.arange(256, dtype="f").reshape(2, 128)

    def kernel(x, out):
        for row in range(0, 2, threads):
            own = row + lax.axis_index("thread")
            out[own] = 2 * x[own]

    call = plgpu.kernel(kernel, out_type=x, num_threads=threads, thread_name="thread")
    np.testing.assert_array_equal(call(x), 2 * x)


@pytest.mark.parametrize("arrivals", [1, 2])
def test_a_barrier_that_never_completes_raises(arrivals):
    x = np.arange(128, dtype="f")

    def kernel(x, out, barrier):
        pl.when(lax.axis_index("thread") == 0)(lambda: plgpu.barrier_arrive(barrier))
        plgpu.barrier_wait(barrier)
        out[...] = x[...]

    scratch = [plgpu.Barrier(num_arrivals=arrivals)]
    call = plgpu.kernel(
        kernel, out_type=x, scratch_types=scratch, num_threads=2, thread_name="thread"
    )
    if arrivals == 1:
        np.testing.assert_array_equal(call(x), x)
        return
    line = kernel.__code__.co_firstlineno + 2
    with pytest.raises(Exception, match=rf"never end.*test_kernels_gpu.py:{line} "):
        call(x).block_until_ready()


def test_cudnn_refuses_a_split_sequence():
    q = jax.device_put(random(1, 8, 2, 8), split(P(None, "x")))
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    with pytest.raises(Exception, match="Sharding on sequence dim is not allowed"):
        jax.jit(attend)(q, q, q)
