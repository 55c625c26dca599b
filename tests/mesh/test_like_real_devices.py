"""Each case runs on eight real devices and under fake_mesh, and must be the same."""

import copy
import functools
import gc
import itertools
import pickle
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax, make_array_from_single_device_arrays
from jax.experimental import multihost_utils
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding

import faketools as ft

VALUE = np.arange(64, dtype=np.float32).reshape(8, 8)
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def grid(*types, devices=slice(None)):
    devices = np.array(jax.devices()[devices]).reshape(-1, 2)
    return Mesh(devices, ("a", "b"), types or None)


def put(*spec, mesh=None, value=VALUE):
    return jax.device_put(value, NamedSharding(mesh or grid(), P(*spec)))


def described(leaf):
    if not isinstance(leaf, jax.Array):
        return repr(leaf)
    kind = str(jax.typeof(leaf)), repr(leaf.sharding), leaf.committed
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        data = [jax.random.key_data(s.data).tolist() for s in leaf.addressable_shards]
        return kind, data
    unreduced = getattr(getattr(leaf.sharding, "spec", None), "unreduced", None)
    shards = [
        (s.device.id, [d.id for d in s.data.devices()], s.data.tolist())
        + (() if unreduced else (s.index, s.replica_id))
        for s in leaf.addressable_shards
    ]
    return kind, shards, None if unreduced else (leaf.tolist(), repr(leaf))


def outcome(fake, case):
    with fake:
        try:
            return [described(leaf) for leaf in jax.tree.leaves(case())]
        except Exception as error:
            if not case.__name__.startswith("rejects"):
                raise
            return type(error), str(error)


CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def devices():
    last = jax.devices()[-1]
    return (
        [jax.devices(), jax.local_devices(), jax.devices("cpu"), last.client.devices()],
        [jax.device_count(), jax.local_device_count(), jax.process_count()],
        [str(last), last.id, last.platform, last.device_kind, last.process_index],
        [isinstance(last, jax.Device), last.default_memory().kind, last.memory_stats()],
        [memory.kind for memory in last.addressable_memories()],
        jnp.ones(2).devices() == {jax.devices()[0]},
    )


@case
def placing():
    x = put("a", "b")
    backwards = grid(devices=slice(None, None, -1))
    return (
        [x, put(), put(("b", "a")), put(None, "a"), put(value=1.5)],
        put("a", value=VALUE[:0]) + 1,
        [put("b", value=x), put("a", value=x, mesh=backwards), jax.device_put(x)],
        [put("a", value=x, mesh=grid(devices=slice(4, 8))), put(value=jnp.ones(2))],
        [x.sharding.shard_shape(x.shape), x.is_fully_replicated, x.nbytes, x.device],
        [x.on_device_size_in_bytes(), x.format, x.addressable_data(5)],
    )


@case
def one_device():
    first, other = jax.devices()[0], jax.devices()[5]
    x = jax.device_put(VALUE, other)
    with jax.default_device(other):
        by_default = jnp.ones(3), jax.device_put(VALUE), jnp.asarray([1, 2]) * 2
    return (
        [x, x + 1, x.T @ VALUE, jax.device_put(x, first), jax.device_put(x, first) + 1],
        [jax.device_put(put("a"), other), jnp.zeros(2, device=other), by_default],
        [by_default[0] + 1, by_default[1] + put("a"), np.from_dlpack(x)],
        jax.device_put(x, other, may_alias=False),
        jax.device_put(put("a", mesh=grid(EXPLICIT, EXPLICIT)), first),
    )


@case
def conversions():
    x, scalar = put("a", "b"), put(value=np.int32(3))
    return (
        [
            float(scalar),
            int(scalar),
            bool(scalar),
            f"{scalar:03}",
            [1, 2, 3, 4][scalar],
            len(x),
        ],
        [str(x), x.tobytes(), list(x)[2], list(put())[2], jax.device_get([x, scalar])],
        [copy.deepcopy(x), pickle.loads(pickle.dumps(x)), jnp.array(x), jnp.asarray(x)],
        [jnp.zeros_like(x), x.astype(int), x[2:4], x.at[0].set(1), VALUE + x, -x],
        [
            jax.block_until_ready([x, scalar]),
            multihost_utils.process_allgather(x, True),
        ],
    )


@case
def made_from_pieces():
    x, keys = put("a"), put("a", value=jax.random.split(jax.random.key(0), 4))

    def remade(array):
        pieces = [shard.data for shard in reversed(array.addressable_shards)]
        return make_array_from_single_device_arrays(array.shape, array.sharding, pieces)

    return (
        [remade(x), jax.make_array_from_process_local_data(x.sharding, VALUE)],
        jax.make_array_from_callback(x.shape, x.sharding, VALUE.__getitem__),
        jax.make_array_from_callback(x.shape, x.sharding, put().__getitem__),
        jax.make_array_from_callback((), put().sharding, lambda _: 2.0),
        jax.make_array_from_callback(keys.shape, keys.sharding, keys.__getitem__),
    )


def copies_that_differ():
    pieces = [jax.device_put(np.float32([d.id, 1]), d) for d in jax.devices()]
    return jax.make_array_from_single_device_arrays((4,), put("b").sharding, pieces)


@case
def differing_copies_last_between_programs():
    mesh = grid()
    unchecked = jax.shard_map(
        lambda x: x[0], mesh=mesh, in_specs=P("a"), out_specs=P(), check_vma=False
    )
    gathered = jax.shard_map(
        lambda x: x[None], mesh=mesh, in_specs=P(), out_specs=P("a"), check_vma=False
    )
    twice = jax.jit(lambda x: x * 2)
    x = jax.jit(unchecked)(put("a"))
    return (
        [
            x,
            jax.device_put(x, may_alias=False),
            unchecked(put("a")),
            gathered(x),
            copies_that_differ(),
        ],
        [twice(put(value=VALUE[0])), twice(x), twice(x), twice(put(value=VALUE[0]))],
        [twice(copies_that_differ()), jax.jit(unchecked)(put("a", value=VALUE * 0))],
    )


@case
def unreduced_parts_last_between_programs():
    with jax.set_mesh(grid(EXPLICIT, EXPLICIT)):
        x, y = jax.device_put(VALUE, P(None, "a")), jax.device_put(VALUE, P("a"))
        parts = jnp.dot(x, y, out_sharding=P(None, None, unreduced={"a"}))
        return parts, parts + parts, jax.reshard(parts + parts, P())


@case
def explicit_and_mixed_axes():
    results = []
    for types in (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO):
        with jax.set_mesh(mesh := grid(*types)):
            x = put("a", "b", mesh=mesh)
            gradient = jax.jit(jax.grad(lambda x: (x * x).sum()))(x)
            results += [x.T, x.sum(0), gradient, jax.reshard(x, P(None, "a"))]
            results += [jnp.ones(8, out_sharding=P("a")), jnp.arange(3)]
    return results


@case
def shardings_given_to_jit():
    rows, columns = put("a").sharding, put(None, "b").sharding
    partly = NamedSharding(grid(), P(P.UNCONSTRAINED, "b"))
    moved = jax.jit(jnp.negative, in_shardings=rows, out_shardings=columns)
    compiled = jax.jit(jnp.add).lower(put("a"), VALUE).compile()
    return (
        [moved(VALUE), moved(VALUE), moved(put("a")), moved(put("a"))],
        [compiled(put("a"), VALUE), compiled(put("a"), VALUE)],
        [compiled.input_shardings, compiled.output_shardings],
        jax.jit(lambda x: lax.with_sharding_constraint(x, partly) + 1)(put("a")),
        lax.with_sharding_constraint(VALUE, columns),
        jax.jit(lambda closed=put("a"): closed + 1)(),  # noqa: B008
    )


@case
def layouts():
    columns_first = Format(Layout((1, 0)), put("a").sharding)
    x = jax.device_put(put("a"), columns_first)
    made = jax.make_array_from_callback(x.shape, x.format, VALUE.__getitem__)
    arrays = [x, x + 1, jax.jit(abs, out_shardings=x.format)(x), x.addressable_data(2)]
    arrays += [made, put("b", value=x)]
    return arrays, [each.format for each in arrays]


@case
def tiles_under_fake_layouts():
    with ft.fake_layouts():
        x = jax.device_put(VALUE, Format(Layout((0, 1), ((2, 4),)), put("a").sharding))
        return [each.format for each in (x, x + 1, x.addressable_data(3))]


@case
def host_memory():
    x = jax.device_put(VALUE, put("a").sharding.with_memory_kind("pinned_host"))
    return x, jax.device_put(x, put("a").sharding) + 1


@case
def ragged_product_whose_operands_all_vary_over_two_axes():
    def experts(x):
        first = x[0, 0].astype(int) // 8 % 3
        return lax.ragged_dot(x, jnp.stack([x.T, -x.T]), jnp.stack([first, 2 - first]))

    mapped = jax.shard_map(
        experts, mesh=grid(), in_specs=P("a", "b"), out_specs=P("a", "b")
    )
    return jax.jit(mapped)(put("a", "b"))


@case
def joining_shards_is_no_transfer_and_no_host_sync():
    x = put("a", "b")
    shards = [shard.data + 1 for shard in x.addressable_shards]
    with ft.assert_no_host_sync(), jax.transfer_guard("disallow"):
        return make_array_from_single_device_arrays(x.shape, x.sharding, shards)


@case
def the_transfer_guard_sees_resharding():
    square = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    x = put("a", mesh=square)
    for guard, spec, direction in [
        (jax.transfer_guard_device_to_device, P("b"), "device-to-device"),
        (jax.transfer_guard_host_to_device, P(None, "b"), "host-to-device"),
    ]:
        with guard("disallow_explicit"):
            same = put("a", None, mesh=square, value=x)
            with pytest.raises(jax.errors.JaxRuntimeError, match=direction):
                put(*spec, mesh=square, value=x)
    return same


@case
def donation():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    first = put("a", "b")
    elsewhere, on_host = put("b", value=first), np.asarray(first)
    second = step(first)
    third = step(second)
    return first.is_deleted(), second.is_deleted(), third, elsewhere, on_host


@case
def donation_goes_by_shards():
    whole, deleted = put().sharding, []
    for function in (lambda x: x + 1), (lambda x: x[:2] + 1), (lambda x: x[:2].T):
        step = jax.jit(function, donate_argnums=0, out_shardings=whole)
        for x in put("a"), put("a"), put("a"):  # The later calls may skip Python.
            with warnings.catch_warnings(action="ignore"):
                deleted.append((step(x), x.is_deleted()))
    return deleted


@case
def donation_reaches_an_array_that_shares_a_buffer():
    def survives(source, move, spec):
        target = put(*spec).sharding
        step = jax.jit(jnp.sin, donate_argnums=0, in_shardings=target)
        step(jax.device_put(source, target) if move else source).block_until_ready()
        return not source.is_deleted()

    row = NamedSharding(Mesh(jax.devices(), "d"), P())
    sources = [
        (lambda: jnp.ones((8, 8)), False),
        (lambda: jnp.ones((8, 8)), True),
        (lambda: put("a") + 1, True),
        (lambda: jax.device_put(VALUE, row) + 1, True),
    ]
    first, second = jnp.ones(8), jnp.ones(8)
    copies = put(value=first), put(value=second)
    first.delete(), copies[1].delete()
    return (
        [survives(make(), move, s) for make, move in sources for s in ((), ("a",))],
        [copies[0].is_deleted(), second.is_deleted()],
    )


@case
def donated_host_array_that_returns_on_the_device():
    rows = put("a").sharding
    x = jax.device_put(VALUE, rows.with_memory_kind("pinned_host"))
    step = jax.jit(lambda x: jax.device_put(x, rows) + 1, donate_argnums=0)
    return step(x), x.is_deleted()


@case
def shards_are_deleted_with_their_array():
    x = put("a") + 1
    shards = [shard.data for shard in x.addressable_shards]
    twin = make_array_from_single_device_arrays(x.shape, x.sharding, shards)
    alone = make_array_from_single_device_arrays((2, 8), shards[0].sharding, shards[:1])
    used = [shards[0] + 1, shards[0] + 1, jnp.stack([shards[3]]), alone + 1]
    jax.block_until_ready(used)
    jax.jit(jnp.sin, donate_argnums=0)(x)
    return used, [each.is_deleted() for each in (*shards, twin)]


@case
def array_does_not_follow_its_numpy_source():
    arrays = []
    for size in range(64, 512, 64):  # Whether memory is shared depends on alignment.
        source = np.ones((8, size), "f")
        arrays.append(put(None, "b", value=source).block_until_ready())
        source[:] = 7
    return [float(np.max(np.asarray(each))) for each in arrays]


@case
def keys_on_the_host():
    keys = put("a", value=jax.random.split(jax.random.key(0), 4))
    return jax.device_get({"keys": keys, "key": put(value=jax.random.key(1))})


@case
def executable_outlives_its_function():
    compiled = jax.jit(lambda w: w * 2).lower(put("b", value=VALUE[0, :4])).compile()
    gc.collect()
    return compiled(copies_that_differ())


@case
def differing_copies_are_moved():
    pieces = [jax.device_put(VALUE[:, 0] + d.id, d) for d in jax.devices()]
    x = make_array_from_single_device_arrays((8,), put().sharding, pieces)
    row, backwards = Mesh(jax.devices(), "d"), grid(devices=slice(None, None, -1))
    return [
        jax.device_put(source, NamedSharding(mesh, P(*spec)))
        for source in (x, copies_that_differ())
        for mesh, spec in [
            (row, ()),
            (grid(), ("a",)),
            (grid(), ("b",)),
            (grid(devices=slice(4, 8)), ()),
            (grid(devices=slice(4, 8)), ("b",)),
        ]
    ], [put(*spec, mesh=backwards, value=x) for spec in ((), ("a",))]


@case
def partitioned_callback_sees_each_shard():
    seen = []

    def note(x, y):
        seen.append((x.tolist(), y.tolist()))

    @jax.jit
    def report(x, y):
        jax.debug.callback(note, x, y=y, partitioned=True)

    both = jax.jit(lambda x, y: (report(x, y), report(y, x * 2), x)[-1])
    jax.block_until_ready(both(put("a", "b"), put("b")))
    jax.effects_barrier()
    return str(sorted(seen))


@case
def inspected_shardings():
    seen = []

    def inspected(x):
        jax.debug.inspect_array_sharding(x, callback=seen.append)
        return x

    def step(x):
        mapped = jax.shard_map(inspected, in_specs=P("b"), out_specs=P("b"))
        return inspected(jnp.square(x).T), mapped(x)

    with jax.set_mesh(grid()):
        results = jax.jit(step)(put("a", "b")), inspected(put("a"))
    return results, sorted(map(str, seen))


def product_with_rule(on_shards):
    product = custom_partitioning(lambda x, y: x @ y)

    def partition(mesh, arguments, _):
        x, y = (each.sharding for each in arguments)
        return mesh, on_shards, NamedSharding(mesh, P(x.spec[0])), (x, y)

    product.def_partition(partition=partition, sharding_rule="i k, k j -> i j")
    return product


@case
def custom_partitioning_runs_its_rule():
    right = product_with_rule(lambda x, y: lax.psum(x @ y, "b"))
    forgets_the_sum = product_with_rule(jnp.matmul)
    with jax.set_mesh(grid()):
        in_a_map = jax.shard_map(right, in_specs=(P("a"), P()), out_specs=P("a"))
        x, y = put("a", "b"), put("b")
        looped = lambda x, y: lax.scan(lambda c, _: (c, right(x, y)), 0, length=2)
        return [jax.jit(f)(x, y) for f in (right, forgets_the_sum, in_a_map, looped)]


@case
def rejects_a_move_in_a_later_call_under_a_transfer_guard():
    step, x, loose = jax.jit(lambda x, y: x + y), put("a"), jnp.ones((8, 8))
    step(x, loose), step(x, loose)
    with jax.transfer_guard("disallow"):
        return step(x, loose)


@case
def keys():
    many = put("a", value=jax.random.split(jax.random.key(0), 4))
    fold = jax.jit(jax.vmap(lambda key: jax.random.fold_in(key, 1)))
    bits = jax.jit(
        lambda key: jax.random.bits(key, (8,)), out_shardings=put("a").sharding
    )
    return many, fold(many), fold(many), jax.random.key_data(many), bits(many[0])


@case
def refs():
    sharded, plain = jax.new_ref(put("a")), jax.new_ref(put("a", "b") * 0)

    @jax.jit
    def add(ref, x):
        ref[...] += x
        plain[...] -= 1

    add(sharded, put("a"))
    add(sharded, put("a"))
    return sharded[...], plain[...], sharded.sharding, jax.freeze(sharded)


@case
def maps():
    mean = jax.pmap(lambda x: lax.psum(x, "i") + lax.axis_index("i"), "i")
    with jax.set_mesh(grid(EXPLICIT, EXPLICIT)):
        top = jax.smap(
            lambda x: lax.pmax(x, "a"), in_axes=0, out_axes=None, axis_name="a"
        )
        tops = top(jax.device_put(VALUE, P("a")))
    return mean(VALUE), mean(mean(VALUE)), mean(VALUE)[3], tops


@case
def callbacks_that_compute():
    seen = []
    with jax.set_mesh(grid()):

        def body(x):
            jax.debug.callback(lambda x: seen.append(float(x.sum())), x)
            return jax.pure_callback(lambda x: x + 1, jax.typeof(x), x)

        mapped = jax.shard_map(body, in_specs=P("a"), out_specs=P("a"), check_vma=False)
        result = jax.block_until_ready(jax.jit(mapped)(put("a")))
    jax.effects_barrier()
    return result, sorted(seen)


@case
def rejects_a_dimension_that_the_mesh_does_not_divide():
    return put("a", value=np.ones(6))


@case
def rejects_an_indivisible_result():
    return jax.jit(lambda x: x[:6], out_shardings=put("a").sharding)(put("a"))


@case
def rejects_arrays_on_different_devices():
    return put("a") + put("a", mesh=grid(devices=slice(4)))


@case
def rejects_arrays_on_two_single_devices():
    return jax.device_put(1, jax.devices()[0]) + jax.device_put(1, jax.devices()[1])


@case
def rejects_an_argument_with_another_sharding():
    return jax.jit(abs, in_shardings=put("a").sharding)(put("b") + 1)


@case
def rejects_another_sharding_than_was_compiled():
    compiled = jax.jit(abs).lower(put("a")).compile()
    compiled(put("a"))
    return compiled(put("b"))


@case
def rejects_a_mesh_of_more_devices():
    return jax.make_mesh((16,), ("a",))


@case
def rejects_a_deleted_array():
    x = put("a")
    x.delete()
    return np.asarray(x)


@case
def donation_to_devices_in_another_order():
    backwards, x, kept = grid(devices=slice(None, None, -1)), put("a") + 1, put("a")
    moved = jax.device_put(x, NamedSharding(backwards, P(None, "a")), donate=True)
    return moved, x.is_deleted(), put("a", mesh=backwards, value=kept), kept


@case
def a_whole_value_made_unreduced():
    parts = P("b", None, unreduced={"a"})
    with jax.set_mesh(grid(EXPLICIT, EXPLICIT)):
        try:
            x = jax.jit(lambda x: x, out_shardings=parts)(jax.device_put(VALUE, P("b")))
        except ValueError as error:  # Newer releases refuse it.
            return str(error)
        return x, jax.reshard(x, P())


@case
def types_with_and_without_axes_of_size_one():
    mesh, types = grid(EXPLICIT, EXPLICIT, devices=slice(2)), []
    for hidden in True, False:
        with jax._src.config.remove_size_one_mesh_axis_from_type(hidden):
            types.append(str(jax.typeof(put("a", "b", mesh=mesh))))
    return types


@case
def rejects_too_few_pieces():
    x = put("a")
    pieces = [shard.data for shard in x.addressable_shards[1:]]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, pieces)


@case
def rejects_pieces_that_are_traced():
    x = put()
    make = functools.partial(make_array_from_single_device_arrays, x.shape, x.sharding)
    return jax.jit(lambda x: make([x] * 8).shape)(VALUE)


@case
def rejects_an_implicit_transfer_between_devices():
    x, y = put("a"), jnp.ones((8, 8))
    with jax.transfer_guard("disallow"):
        return jax.jit(lambda x, y: x + y)(x, y)


@case
def allows_explicit_transfers():
    x, y = put("a"), jnp.ones((8, 8))
    with jax.transfer_guard("disallow"):
        return jax.jit(lambda x, y: x + y)(x, put(value=y)), x.addressable_data(3)


def refuses(action, *args):
    try:
        action(*args)
    except RuntimeError:
        return True
    return False


@case
def the_guard_sees_shards_being_gathered():
    reads = np.asarray, jax.device_get, str, lambda x: x.copy_to_host_async()
    found = []
    for level in "disallow", "disallow_explicit":
        arrays = [(read, put(*spec) + 1) for read in reads for spec in ("a", "")]
        with jax.transfer_guard_device_to_host(level):
            found += [refuses(*each) for each in arrays]
    return found


LOSSES = lambda x: x.delete(), jax.jit(jnp.negative, donate_argnums=0)


@case
def an_array_is_lost_with_any_of_its_shards():
    found = []
    for lose, spec in itertools.product(LOSSES * 2, ("a", "")):
        x = put(*spec) + 1
        shards = x.addressable_shards
        found += [shards[0].data + 1, x.is_deleted()]
        lose(shards[0].data)
        found += [x.is_deleted(), shards[5].data.tolist()]
    return found


@case
def rejects_an_ordered_print():
    return jax.jit(lambda x: jax.debug.print("{}", x, ordered=True))(put("a"))


@case
def rejects_a_nan():
    with jax.debug_nans():
        return jnp.log(put("a") - 1)


@case
def rejects_an_implicit_transfer():
    x = put("a")
    with jax.transfer_guard("disallow"):
        return x + VALUE


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_gives_what_real_devices_give(case):
    real, fake = outcome(ft.fake_devices(8), case), outcome(ft.fake_mesh(8), case)
    if case.__name__.startswith("rejects"):
        assert issubclass(real[0], Exception)
        # A guard's message names the buffer that was to be filled.
        same = 1 if "transfer" in case.__name__ else 2
        real, fake = real[:same], fake[:same]
    assert fake == real


SPECS = [(), ("a",), ("b",), ("a", "b"), ("b", "a"), (None, "a"), (("a", "b"),)]
OPERATIONS = [
    jnp.add,
    jnp.matmul,
    lambda x, y: x.T * y,
    lambda x, y: jnp.concatenate([x, y])[4:12],
    lambda x, _: x.reshape(2, 32).reshape(8, 8),
    lambda x, _: x.reshape(4, 2, 8).transpose(1, 2, 0).reshape(8, 8),
    lambda x, y: x - y.sum(0),
    lambda x, y: jax.nn.softmax(x) @ y.T,
    lambda x, y: x[y[0].astype(int) % 8],
    lambda x, y: x.at[y[:, 0].astype(int) % 8].add(y),
    lambda x, y: lax.scan(lambda c, row: (c + row, c * row), y[0], x)[1],
    lambda x, y: lax.fori_loop(0, y[0, 0].astype(int) % 2, lambda _, x: x @ y, x),
    lambda x, y: lax.cond(x[0, 0] > 0, jnp.add, lambda x, _: x.T, x, y),
    lambda x, y: jax.grad(lambda y: jax.checkpoint(jnp.tanh)(x @ y).sum())(y),
    lambda x, _: jnp.sort(x, 0) + jnp.cumsum(x, 1),
    lambda x, _: x + jax.random.uniform(jax.random.key(0), x.shape),
    lambda x, _: lax.with_sharding_constraint(x, P("b")),
    lambda x, _: jax.shard_map(abs, in_specs=P("a"), out_specs=P("a"))(x),
    lambda x, _: jax.shard_map(
        abs, in_specs=P("b"), out_specs=P("b"), axis_names={"b"}
    )(x),
]
ENDINGS = [abs, jnp.ravel, lambda x: x.max(1), lambda x: x.reshape(2, 4, 8), jnp.diag]


def chosen_shardings(seed):
    """Compiles a random program on Auto axes."""
    rng = random.Random(seed)
    specs = rng.choices(SPECS, k=2)

    def program(*values):
        values = list(values)
        for operation in rng.choices(OPERATIONS, k=4):
            values.append(operation(*rng.sample(values, 2)))
        return [rng.choice(ENDINGS)(value) for value in values[3:]]

    with jax.set_mesh(grid()):
        compiled = jax.jit(program).lower(*(put(*s) for s in specs), VALUE).compile()
    return repr((compiled.input_shardings, compiled.output_shardings))


@pytest.mark.filterwarnings("ignore:.*involuntary full rematerialization")
@pytest.mark.parametrize(
    "seed",
    [*range(8), *(pytest.param(i, marks=pytest.mark.slow) for i in range(8, 40))],
)
def test_auto_axes_get_the_shardings_that_the_compiler_chooses(seed):
    with ft.fake_devices(8):
        real = chosen_shardings(seed)
    with ft.fake_mesh(8):
        assert chosen_shardings(seed) == real


@pytest.mark.fake_mesh(8)
def test_a_call_refuses_an_array_that_has_lost_a_shard():
    # Real devices are no oracle here: on JAX 0.10 they crash.
    x, double = put("a") + 1, jax.jit(lambda x: 2 * x)
    double(x)  # The next call takes jit's fast path.
    x.addressable_data(3).delete()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        double(x)


@pytest.mark.fake_mesh(8)
def test_an_array_is_lost_with_a_piece_that_it_was_made_from():
    pieces = [jax.device_put(VALUE[:2], d) + 1 for d in jax.devices()]
    x = make_array_from_single_device_arrays((8, 8), put("a").sharding, pieces)
    assert float(x.sum()) == 4 * float(pieces[3].sum())
    pieces.pop().delete()
    assert x.is_deleted()
    np.testing.assert_array_equal(pieces[3], VALUE[:2] + 1)
