"""Under fake_mesh, XLA's partitioner answers for the program, as on real devices."""

import contextlib
import logging
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import checkify, io_callback, pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding
from support import run_code

import faketools as ft
from faketools._hardware import partitioner
from faketools._jax.releases import single_device_sharding

VALUE = np.arange(64, dtype=np.float32).reshape(8, 8)


def grid():
    return Mesh(np.reshape(jax.devices(), (-1, 2)), ("a", "b"))


def on(*spec, value=VALUE):
    return jax.device_put(value, NamedSharding(grid(), P(*spec)))


def train(w, x):
    return w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)


def test_a_compiled_program_is_described_as_on_real_devices():
    def description(fake):
        with fake(8):
            step = jax.jit(train, donate_argnums=0)
            compiled = step.lower(on("a", "b"), on("a")).compile()
            memory = compiled.memory_analysis()
            kinds = "argument", "output", "alias", "temp"
            return (
                [getattr(memory, f"{kind}_size_in_bytes") for kind in kinds],
                compiled.cost_analysis(),
                re.findall(r" = (\S+ [\w-]+)\(", compiled.as_text()),
                str(ft.collectives_of(compiled)),
            )

    assert description(ft.fake_mesh) == description(ft.fake_devices)


def test_collectives_memory_and_donation_of_4096_devices():
    with ft.fake_mesh(4096):
        w, x = on(value=VALUE), on("a", value=np.ones((2048, 8), "f"))
        step = jax.jit(train, donate_argnums=0)
        lowered = step.lower(w, x)
        checks = [
            lambda: ft.assert_collectives(lowered, all_reduce=1),
            lambda: ft.assert_max_memory(lowered, "2KiB"),
            lambda: ft.assert_max_memory(lowered.compile(), "2KiB"),
        ]
        for check in checks:
            if not partitioner.needs_devices():
                check()
                continue
            with pytest.raises(ValueError, match="at most 2048 devices"):
                check()
        if not partitioner.needs_devices():
            ft.assert_donated(step, w, x, argnums=0)
        else:
            with pytest.raises(ft.MisuseError, match="smaller mesh"):
                ft.assert_tree_sharding(lax.erf(x), P("a"))
        ft.assert_tree_sharding(jnp.square(x), P("a"))
        np.testing.assert_allclose(step(w, x)[0, 1:], VALUE[0, 1:])
        assert w.is_deleted()


@pytest.mark.fake_mesh("v5e-8")
def test_temporaries_count_under_a_pods_name():
    step = jax.jit(lambda x: jnp.sort(jnp.outer(x, x), axis=0)[0])
    lowered = step.lower(on("a", value=np.ones(1024, "f")))
    ft.assert_max_memory(lowered, "64MiB")
    with pytest.raises(AssertionError, match="temporar"):
        ft.assert_max_memory(lowered, "256KiB")


def test_an_error_of_the_partitioner_raises_at_the_call():
    def outcome(fake):
        neighbours = lambda x: jnp.roll(x, 1) + jnp.roll(x, -1)
        energy = lambda x: (jax.linear_transpose(neighbours, x)(x)[0] ** 2).sum()
        with fake(4):
            rows = NamedSharding(Mesh(jax.devices(), "d"), P("d"))
            try:
                return jax.jit(jax.grad(energy))(jax.device_put(VALUE[0, :4], rows))
            except jax.errors.JaxRuntimeError as error:
                return str(error)[:20]

    np.testing.assert_array_equal(outcome(ft.fake_mesh), outcome(ft.fake_devices))


REMATERIALIZED = """
import jax, numpy as np, faketools
with faketools.fake_mesh(8):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("a", "b", "c"))
    x = jax.device_put(np.ones((16, 16, 16), "f"), jax.NamedSharding(mesh, jax.P("a")))
    def step(x):
        y = jax.lax.with_sharding_constraint(x * 2, x_sharding)
        return jax.lax.with_sharding_constraint(y, elsewhere) * 2
    x_sharding, elsewhere = x.sharding, jax.NamedSharding(mesh, jax.P(None, ("b", "c")))
    jax.jit(step)(x)
"""


@pytest.mark.parametrize("level", [None, "ERROR"])
def test_involuntary_rematerialization_warns_with_line_and_bytes(level, capfd):
    root, stderr = logging.getLogger("jax"), os.fstat(2)
    before = root.level
    jax.config.update("jax_logging_level", level)
    try:
        with pytest.warns(UserWarning, match=r"^model.py:[78]: .* all 16(.0+)? KiB of"):
            exec(compile(REMATERIALIZED, "model.py", "exec"), {})
    finally:
        jax.config.update("jax_logging_level", "WARNING")
        jax.config.update("jax_logging_level", None)
        root.setLevel(before)
    assert os.path.samestat(os.fstat(2), stderr)
    assert not capfd.readouterr().err


@pytest.mark.fake_mesh(8)
def test_what_else_is_written_to_stderr_meanwhile_gets_there(capfd):
    def step(x):
        jax.debug.inspect_array_sharding(x, callback=lambda _: os.write(2, b"a\nb"))
        return x

    jax.jit(step)(on("a"))
    assert capfd.readouterr().err == "a\nb"


@pytest.mark.parametrize("name", [8, "v5e-8"])
def test_a_program_with_nothing_to_partition_does_not_pay(name, monkeypatch):
    calls, partition = [], partitioner.partition
    monkeypatch.setattr(
        partitioner, "partition", lambda *args: calls.append(1) or partition(*args)
    )
    with ft.fake_mesh(name):
        step = jax.jit(lambda x: x * 3 + 1)
        step(VALUE), step(jax.device_put(VALUE, jax.devices()[3]))
        assert step(on()).sharding.is_fully_replicated
        assert not calls
        memory = step.lower(on()).compile().memory_analysis()
        assert (memory.argument_size_in_bytes, len(calls)) == (256, 1)


@pytest.mark.fake_mesh("v5e-8")
def test_a_kernel_counts_as_one_operation():
    def double(source, result):
        result[...] = source[...] * 2

    def local(x):
        call = pl.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype))
        return lax.psum(call(x), "a")

    x = on("a", value=np.ones((32, 128), "f"))
    specs = {"in_specs": P("a"), "out_specs": P(), "check_vma": False}
    compiled = jax.jit(jax.shard_map(local, mesh=grid(), **specs)).lower(x).compile()
    assert compiled.as_text().count('custom_call_target="tpu_custom_call"') == 1
    assert " while(" not in compiled.as_text()
    ft.assert_collectives(compiled, all_reduce=1)
    np.testing.assert_array_equal(compiled(x), np.full((8, 128), 8))


@pytest.mark.fake_mesh("v5e-8")
def test_a_kernel_in_the_rule_of_a_custom_partitioning():
    def double(source, result):
        result[...] = source[...] * 2

    def partition(mesh, arguments, result):
        kernel = lambda x: pl.pallas_call(double, jax.ShapeDtypeStruct(x.shape, "f"))(x)
        return mesh, kernel, result.sharding, (arguments[0].sharding,)

    doubled = custom_partitioning(lambda x: x * 2)
    doubled.def_partition(partition=partition, sharding_rule="i j -> i j")
    x = on("a", value=np.ones((32, 128), "f"))
    compiled = jax.jit(doubled).lower(x).compile()
    assert compiled.as_text().count('custom_call_target="tpu_custom_call"') == 1
    np.testing.assert_array_equal(compiled(x), np.full((32, 128), 2))


@pytest.mark.fake_mesh("v5e-8")
def test_experts_with_ragged_products_and_collectives():
    def local(x, w):
        start = lax.pcast(jnp.arange(4), "a", to="varying")
        one, mine = jnp.ones_like(start), lax.axis_index("a")
        x = lax.ragged_all_to_all(x, x, start, one, one * mine, one, axis_name="a")
        return lax.ragged_dot(x, w, jnp.array([1, 3]))

    layer = jax.shard_map(local, mesh=grid(), in_specs=P("a"), out_specs=P("a"))
    step = jax.jit(jax.grad(lambda w, x: jnp.square(layer(x, w)).sum()))
    w, x = on("a", value=np.ones((8, 8, 8), "f")), on("a", value=np.ones((16, 8), "f"))
    compiled = step.lower(w, x).compile()
    [found] = ft.collectives_of(compiled)
    assert (found.kind, found.axes) == ("ragged_all_to_all", ("a",))
    np.testing.assert_array_equal(compiled(w, x)[:2, 0, 0], [16, 48])


@pytest.mark.slow
def test_a_bfloat16_psum_beside_auto_axes_does_not_abort():
    run_code("""
        import jax, jax.numpy as jnp, faketools
        axes = (2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2
        with faketools.fake_mesh(4), jax.set_mesh(jax.make_mesh(*axes)):
            specs = dict(in_specs=jax.P("a"), out_specs=jax.P(), axis_names={"a"})
            total = jax.jit(jax.shard_map(lambda x: jax.lax.psum(x, "a"), **specs))
            assert total(jnp.ones(2, "bfloat16")).tolist() == [2]
    """)


@pytest.mark.fake_mesh("h100-8")
def test_cudnn_refuses_a_split_sequence_and_takes_a_split_batch():
    attend = jax.jit(
        lambda q: jax.nn.dot_product_attention(q, q, q, implementation="cudnn")
    )
    q = np.ones((4, 8, 2, 8), jnp.bfloat16)
    np.testing.assert_array_equal(attend(on("a", value=q)), q)
    with pytest.raises(Exception, match="Sharding on sequence dim is not allowed"):
        attend(on(None, "a", value=q))


@pytest.mark.skipif(
    jax.__version_info__ >= (0, 11), reason="Shardy is the only partitioner."
)
@pytest.mark.parametrize("count", [8, 4096])
def test_the_older_partitioner_is_asked_or_its_sharding_is_refused(count):
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with ft.fake_mesh(count):
            chosen = jax.jit(lambda x: x + 1)(on("a", value=np.ones(2048)))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    if count == 8:
        ft.assert_tree_sharding(chosen, P("a"))
        return
    with pytest.raises(ft.MisuseError, match="smaller mesh"):
        ft.assert_tree_sharding(chosen, P("a"))


def drifted(by=1):
    body = lambda x: x * (1 + by * lax.axis_index("a"))
    specs = {"in_specs": P(), "out_specs": P(), "check_vma": False}
    return jax.shard_map(body, mesh=grid(), **specs)(on(value=np.ones(8, "f")))


@pytest.mark.fake_mesh(8)
@pytest.mark.parametrize("in_one_program", [False, True])
def test_a_value_that_depends_on_how_copies_are_mixed_cannot_be_read(in_one_program):
    def step(w, x):
        return (x @ w).sum(), w * 2

    def run(by):
        if in_one_program:
            return jax.jit(lambda x: step(drifted(by), x))(on("a"))
        return jax.jit(step)(jax.jit(lambda: drifted(by))(), on("a"))

    assert run(0)[0] == VALUE.sum()
    loss, doubled = run(1)
    for read in float, lambda x: np.asarray(x + 1), lambda x: x.addressable_data(1):
        with pytest.raises(NotImplementedError, match="copies differ"):
            read(loss)
    with pytest.raises(NotImplementedError, match="copies differ"):
        jax.device_put(loss, jax.devices()[0])
    with pytest.raises(ft.MisuseError, match="fake_devices"):
        ft.assert_trees_all_close(loss, 0.0)
    assert [s.data[0] for s in doubled.addressable_shards[::2]] == [2, 4, 6, 8]


@pytest.mark.fake_mesh(8)
def test_copies_in_a_map_over_another_mesh_cannot_be_read():
    row = Mesh(jax.devices(), "d")
    add = lambda w: lax.psum(w.sum() + 0 * lax.axis_index("d"), "d")
    total = jax.jit(jax.shard_map(add, mesh=row, in_specs=P(), out_specs=P()))
    copies = jax.jit(drifted)()
    assert total(jax.device_put(copies, NamedSharding(row, P()))) == 160
    with pytest.raises(NotImplementedError, match="copies differ"):
        float(total(copies))


@pytest.mark.fake_mesh(8)
def test_a_buffer_that_only_real_devices_reuse_cannot_be_passed_twice():
    step = jax.jit(
        lambda x, y: x[:2] + y[:2], donate_argnums=0, out_shardings=on().sharding
    )
    x = on("a")
    with pytest.raises(jax.errors.JaxRuntimeError, match="donate"):
        step(x, x)


def in_a_map(show, x):
    jax.shard_map(show, mesh=grid(), in_specs=P(), out_specs=None)(x)


def over_another_mesh(show, w, _):
    row = Mesh(jax.devices(), "d")
    show(jax.shard_map(lambda w: w, mesh=row, in_specs=P(), out_specs=P("d"))(w))


def on_device_two(_, w, __):
    where = single_device_sharding(jax.devices()[2])
    io_callback(lambda _: None, None, w, sharding=where)


MISLED = {
    "sum": lambda show, w, x: show((x @ w).sum()),
    "gathered": lambda show, w, x: show(x * w),
    "map": lambda show, w, x: in_a_map(show, (x @ w).sum()),
    "loop": lambda show, w, x: lax.fori_loop(0, 2, lambda _, w: show(w) or w @ x, w),
    "branch": lambda show, w, x: lax.cond(w[0] > 1, lambda: show(x), lambda: None),
    "partitioned": lambda _, w, x: jax.debug.callback(len, w, partitioned=True),
    "another mesh": over_another_mesh,
    "placed": on_device_two,
}


@pytest.mark.fake_mesh(8)
@pytest.mark.filterwarnings("ignore:.*involuntary full rematerialization")
@pytest.mark.parametrize("case", MISLED)
def test_a_callback_that_real_devices_would_show_other_values_raises(case):
    show = lambda x: jax.debug.callback(lambda _: None, x)
    step = jax.jit(lambda by, x: (MISLED[case](show, drifted(by), x), x + 1)[1])
    step(0, on("a")).block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match="at .*test_partitioning.py"):
        step(1, on("a")).block_until_ready()
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()  # It raises the same error, once.


@pytest.mark.fake_mesh(8)
def test_a_callback_sees_the_first_copy_where_nothing_is_mixed():
    seen = []
    show = lambda x: jax.debug.callback(lambda x: seen.append(x[0]), x)
    copies = jax.jit(drifted)()
    jax.jit(lambda w: show(w * 2))(copies)
    loss = jax.jit(lambda w, x: show(w) or (x @ w).sum(keepdims=True))(copies, on("a"))
    jax.effects_barrier()
    assert seen == [2, 1]
    with pytest.raises(NotImplementedError, match="copies differ"):
        jax.jit(show)(loss)


@pytest.mark.fake_mesh(8)
@pytest.mark.parametrize(
    "check",
    [ft.assert_tree_all_finite, lambda x: checkify.check(x[0] < np.inf, "not finite")],
)
def test_an_assertion_in_jit_sees_every_copy(check):
    checked = ft.chexify(jax.jit(lambda w, pole: check(1 / (w - pole))), False)
    copies = jax.jit(drifted)()
    checked(copies, 9.0)
    with pytest.raises(Exception, match="not finite"):
        checked(copies, 3.0)
