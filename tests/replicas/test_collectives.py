"""Collectives that a CPU lacks, against a NumPy model of what JAX documents."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.lax.parallel import precv, psend
from replicas.test_primitives import ENGINES, by_pmap

import faketools

REPLICAS, ROWS_IN, ROWS_OUT = 4, 12, 30
GROUPS = [None, [[3, 0], [1, 2]]]
# Before 0.12, JAX's rules for ragged_all_to_all have faults; see docs/fidelity.md.
FAULTY_RULES = jax.__version_info__ < (0, 12)
CHAIN = [(0, 1), (1, 2), (2, 3)]


# All engines share one definition of each collective, so two are enough for most runs.
@pytest.fixture(
    params=[
        "compiled",
        "lockstep",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("uncompiled", "mesh")
        ),
    ]
)
def engine(request):
    return request.param


@pytest.fixture
def pmap(engine):
    """Maps a function of one replica's arrays, under each fake."""
    fake, map_with = ENGINES[engine]

    def mapped(body):
        if map_with is by_pmap:
            return jax.pmap(body, "i")
        on_blocks = lambda *xs: body(*(x[0] for x in xs))[None]
        mesh, spec = jax.sharding.Mesh(jax.devices(), "i"), jax.P("i")
        options = {"in_specs": spec, "out_specs": spec, "check_vma": False}
        return jax.jit(jax.shard_map(on_blocks, mesh=mesh, **options))

    with fake():
        yield mapped
        # JAX would report a failed check again at exit.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.effects_barrier()
        jax._src.dispatch.runtime_tokens.clear()


def slices_sent(groups, count):
    """Yields (sender, its slice, receiver, its slice)."""
    for group in groups or [range(REPLICAS)]:
        each = count // len(group)
        for rank, sender in enumerate(group):
            for i in range(count):
                yield sender, i, group[i // each], rank * each + i % each


def laid_out(random, sizes, rows):
    """Returns offsets for slices in a random order, with random gaps between them."""
    order = random.permutation(len(sizes))
    gaps = random.multinomial(
        rows - sizes.sum(), [1 / (len(sizes) + 1)] * (len(sizes) + 1)
    )
    offsets = np.empty_like(sizes)
    offsets[order] = np.cumsum(sizes[order] + gaps[: len(sizes)]) - sizes[order]
    return offsets


def ragged_arguments(seed, groups=None, count=4):
    random = np.random.default_rng(seed)
    sizes = random.integers(0, 4, (REPLICAS, count), np.int32)
    received, targets = np.empty_like(sizes), np.empty_like(sizes)
    for sender, i, receiver, j in slices_sent(groups, count):
        received[receiver, j] = sizes[sender, i]
    places = [laid_out(random, row, ROWS_OUT) for row in received]
    for sender, i, receiver, j in slices_sent(groups, count):
        targets[sender, i] = places[receiver][j]
    return [
        random.normal(size=(REPLICAS, ROWS_IN, 2)).astype(np.float32),
        random.normal(size=(REPLICAS, ROWS_OUT, 2)).astype(np.float32),
        np.stack([laid_out(random, row, ROWS_IN) for row in sizes]),
        sizes,
        targets,
        received,
    ]


def ragged_model(operand, output, origins, sizes, targets, _, groups=None):
    result = output.copy()
    for sender, i, receiver, _ in slices_sent(groups, sizes.shape[1]):
        rows = np.arange(sizes[sender, i])
        sent = operand[sender, origins[sender, i] + rows]
        result[receiver, targets[sender, i] + rows] = sent
    return result


def ragged(groups=None):
    options = {"axis_name": "i", "axis_index_groups": groups}
    return lambda *args: lax.ragged_all_to_all(*args, **options)


@pytest.mark.parametrize("groups", GROUPS)
def test_ragged_all_to_all(pmap, groups):
    mapped = pmap(ragged(groups))
    for seed in range(10):
        args = ragged_arguments(seed, groups)
        np.testing.assert_array_equal(mapped(*args), ragged_model(*args, groups))


@pytest.mark.slow
@pytest.mark.parametrize("groups", GROUPS)
def test_gradient_of_ragged_all_to_all(pmap, groups):
    if groups and FAULTY_RULES:
        pytest.skip("This JAX ignores the groups when it transposes the offsets.")
    operand, output, *tables = ragged_arguments(1, groups)
    weights = np.random.default_rng(2).normal(size=output.shape).astype(np.float32)
    loss = lambda *data: jnp.sum(pmap(ragged(groups))(*data, *tables) * weights)
    got = jax.grad(loss, (0, 1))(operand, output)
    # The model only moves elements, so their numbers show where each one went.
    numbers = np.arange(operand.size + output.size)
    sent, kept = np.split(numbers, [operand.size])
    moved = ragged_model(
        sent.reshape(operand.shape), kept.reshape(output.shape), *tables, groups
    )
    expected = np.bincount(moved.ravel(), weights.ravel(), len(numbers))
    np.testing.assert_allclose(np.ravel(got[0]), expected[: operand.size])
    if not FAULTY_RULES:
        np.testing.assert_allclose(np.ravel(got[1]), expected[operand.size :])


@pytest.mark.slow
@pytest.mark.parametrize("groups", GROUPS)
def test_vmap_of_ragged_all_to_all(pmap, groups):
    if groups and FAULTY_RULES:
        pytest.skip("This JAX refuses vmap with groups.")
    examples = [ragged_arguments(seed, groups) for seed in range(3)]
    args = [np.stack(each, 1) for each in zip(*examples, strict=True)]
    expected = np.stack([ragged_model(*each, groups) for each in examples], 1)
    np.testing.assert_array_equal(pmap(jax.vmap(ragged(groups)))(*args), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "value", "message"),
    [
        (3, -1, r"replica 2 has send_sizes\[1\] = -1, which is negative"),
        (5, 2, r"replica 1 has send_sizes\[2\] = 1, .* recv_sizes\[1\] = 2"),
        (2, 4, r"replica 2 sends 1 rows from input_offsets\[1\] = 4, .* has 4 rows"),
        (2, -1, r"replica 2 sends 1 rows from input_offsets\[1\] = -1"),
        (4, 4, r"replica 2 sends 1 rows to output_offsets\[1\] = 4, .* has 4 rows"),
        (4, 0, "replica 1 receives slices that overlap"),
    ],
)
def test_bad_sizes_and_offsets_raise(pmap, engine, table, value, message):
    data, ones = np.ones((4, 4), np.float32), np.ones((4, 4), np.int32)
    sender, receiver = np.indices((4, 4), np.int32)
    args = [data, data, receiver, ones, sender, ones.copy()]
    args[table][2, 1] = value
    # lockstep raises from the call, so the traceback has its line.
    line = "" if engine == "lockstep" else "test_collectives.py.*"
    with pytest.raises(Exception, match=line + message):
        np.asarray(pmap(ragged())(*args))


def test_ragged_all_to_all_needs_as_many_slices_for_each_replica(pmap):
    data, table = np.ones((4, 4), np.float32), np.zeros((4, 3), np.int32)
    with pytest.raises(ValueError, match="a multiple of the 4 replicas"):
        pmap(ragged())(data, data, *[table] * 4)


def test_ragged_all_to_all_in_a_branch_not_taken_is_not_checked():
    def body(x, bad):
        exchange = lambda: ragged([[0, 1], [2, 3]])(x, x, *[bad] * 4)
        return lax.cond(lax.axis_index("i") < 2, exchange, lambda: x)

    bad = np.array([[0, 0], [0, 0], [-1, 9], [9, -1]], np.int32)
    with faketools.fake_pmap():
        assert jax.pmap(body, "i")(np.ones((4, 2)), bad).sum() == 8


X = np.random.default_rng(0).normal(size=(REPLICAS, 3)).astype(np.float32)


def test_pbroadcast(pmap):
    for source in 0, 3:
        got = pmap(lambda x, source=source: lax.pbroadcast(x, "i", source))(X)
        np.testing.assert_array_equal(got, np.tile(X[source], (REPLICAS, 1)))
    with pytest.raises(IndexError, match="source=4 is not one of the 4 replicas"):
        pmap(lambda x: lax.pbroadcast(x, "i", 4))(X)


@pytest.mark.skipif(
    not hasattr(jax._src.lax.parallel, "pbroadcast_dynamic_p"), reason="a newer JAX"
)
@pytest.mark.parametrize(
    ("sources", "message"),
    [([4] * 4, "not one of the 4"), ([1, 1, 2, 1], "replica 2 has source=2, but")],
)
def test_bad_computed_source_raises(pmap, sources, message):
    with pytest.raises(Exception, match=message):
        np.asarray(pmap(lambda x, i: lax.pbroadcast(x, "i", i))(X, np.int32(sources)))


def moved(x, pairs):
    result = np.zeros_like(x)
    for source, destination in pairs:
        result[destination] = x[source]
    return result


def test_sends_are_received_by_their_pairs_and_in_order(pmap):
    order = np.random.default_rng(3).permutation(REPLICAS).tolist()
    forth, back = list(itertools.pairwise(order)), [(order[-1], order[0])]

    def body(x):
        sends = (x, forth), (2 * x, back), (3 * x, forth)
        tokens = [psend(value, "i", pairs) for value, pairs in sends]
        receive = jax.jit(lambda: precv(lax.create_token(), x, "i", back))
        first = receive()
        return jnp.stack([first, *(precv(tokens[i], x, "i", forth) for i in (0, 2))])

    expected = [moved(2 * X, back), moved(X, forth), moved(3 * X, forth)]
    np.testing.assert_array_equal(pmap(body)(X), np.stack(expected, 1))


def test_the_order_of_the_pairs_does_not_matter(pmap):
    got = pmap(lambda x: precv(psend(x, "i", CHAIN), x, "i", CHAIN[::-1]))(X)
    np.testing.assert_array_equal(got, moved(X, CHAIN))


def test_receiving_before_sending_makes_a_pipeline(pmap, engine):
    def body(x):
        so_far = precv(lax.create_token(), x, "i", CHAIN) + x
        psend(so_far, "i", CHAIN)
        return so_far

    if engine == "uncompiled":
        with pytest.raises(faketools.CollectiveMismatchError, match="to come first"):
            pmap(body)(X)
    else:
        np.testing.assert_allclose(pmap(body)(X), np.cumsum(X, 0), 1e-6)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: (psend(x, "i", CHAIN), x)[1],
        lambda x: precv(lax.create_token(), x, "i", CHAIN),
        lambda x: precv(psend(x, "i", [(0, 1)]), x, "i", [(1, 0)]),
        lambda x: precv(psend(x, "i", CHAIN), x[:1], "i", CHAIN),
    ],
    ids=["never received", "never sent", "other pairs", "other shape"],
)
def test_send_and_receive_must_match(pmap, body):
    with pytest.raises(
        faketools.CollectiveMismatchError, match=r"test_collectives\.py"
    ):
        pmap(body)(X)


def test_sending_round_a_cycle_warns_that_gpus_refuse_it(pmap):
    ring = [*CHAIN, (3, 0)]
    with pytest.warns(UserWarning, match="cycle"):
        got = pmap(lambda x: precv(psend(x, "i", ring), x, "i", ring))(X)
    np.testing.assert_array_equal(got, moved(X, ring))
