import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental.layout import Format, Layout

import faketools as ft

pytestmark = pytest.mark.usefixtures("four_devices")


def mapped(mesh, function):
    return jax.jit(
        jax.shard_map(
            function, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False
        )
    )


def test_sum_has_one_all_reduce(axis_type, put, failure):
    x = put(jax.make_mesh((4,), ("d",), (axis_type,)), P("d"))
    lowered = jax.jit(jnp.sum).lower(x)
    for program in lowered, lowered.compile():
        for count in 1, range(3), np.int64(1):
            ft.assert_collectives(program, all_reduce=count)
    assert "found 1 all_reduce, expected 0" in failure(ft.assert_collectives, lowered)
    text = failure(ft.assert_collectives, lowered, all_reduce=range(2, 4), all_gather=1)
    assert "found 1 all_reduce, expected 2 to 3; found 0 all_gather, expected 1" in text


def test_hidden_all_gather(line, put, failure):
    gram, number = jax.jit(lambda a: a @ a.T), inspect.currentframe().f_lineno
    program = gram.lower(put(line, P("d")))
    (found,) = ft.collectives_of(program)
    assert isinstance(found, ft.Collective)
    assert (found.kind, found.bytes, found.group_size) == ("all_gather", 128, 4)
    assert (found.shapes, found.dtypes, found.operand_shapes) == (
        ((4, 8),),
        ("f32",),
        ((4, 2),),
    )
    assert found.source == f"{__file__}:{number}"
    row = f"all_gather  f32[4,8]  128 B  groups of 4  test_collectives.py:{number}"
    assert row in failure(ft.assert_collectives, program)
    assert str(ft.collectives_of(program)).startswith(
        "kind        result    bytes  group  source\n"
        f"all_gather  f32[4,8]  128 B  4      test_collectives.py:{number}"
    )


def test_every_kind_on_one_axis_of_two(mesh, put):
    def talk(a):
        return (
            lax.psum(a, "d"),
            lax.all_gather(a, "d", tiled=True),
            lax.psum_scatter(a, "d", tiled=True),
            lax.all_to_all(a, "d", 0, 1, tiled=True),
            lax.ppermute(a, "d", [(0, 1), (1, 0)]),
        )

    program = mapped(mesh, talk).lower(put(mesh, P("d")))
    found = ft.collectives_of(program)
    assert sorted((c.kind, c.bytes, c.group_size) for c in found) == [
        ("all_gather", 128, 2),
        ("all_reduce", 64, 2),
        ("all_to_all", 64, 2),
        ("collective_permute", 64, 2),
        ("reduce_scatter", 32, 2),
    ]
    ft.assert_collectives(program, **found.counts())


def test_loops_count_once_and_branches_count(line, put):
    def talk(a):
        a = lax.fori_loop(0, 5, lambda _, a: lax.psum(a, "d"), a)
        gathered = lambda a: lax.all_gather(a, "d").max(0)
        return lax.cond(a[0, 0] > 0, gathered, jnp.sin, a)

    found = ft.collectives_of(mapped(line, talk).lower(put(line, P("d"))))
    assert [(c.kind, c.in_loop) for c in found] == [
        ("all_reduce", True),
        ("all_gather", False),
    ]
    assert "(in a loop)" in str(found)


def test_names_that_look_like_collectives(line, put):
    @jax.jit
    def all_reduce(all_gather):
        with jax.named_scope(
            'x = f32[] all-reduce(%y), replica_groups={{0}} "\n, calls=%z'
        ):
            return jax.pure_callback(np.sin, all_gather, all_gather) + 1

    for program in (
        all_reduce.lower(np.ones(2, "f")),
        jax.jit(jnp.sin).lower(put(line, P("d"))),
    ):
        ft.assert_collectives(program)
        assert str(ft.collectives_of(program)) == "no collectives"


def test_how_the_docs_say_that_cpu_differs(line, put):
    x = put(line, P("d"))
    sharded_sum = jax.jit(lambda a: a.T @ a, out_shardings=x.sharding)
    ft.assert_collectives(sharded_sum.lower(x), all_reduce=1)
    total = mapped(line, lambda a: lax.psum(a, "d"))
    (found,) = ft.collectives_of(total.lower(x.astype(jnp.bfloat16)))
    assert found.dtypes == ("bf16",)


def test_real_pmap_with_groups():
    total = jax.pmap(
        lambda x: lax.psum(x, "i", axis_index_groups=[[0, 1], [2, 3]]), "i"
    )
    (found,) = ft.collectives_of(total.lower(np.ones(4, "f")))
    assert (found.kind, found.group_size) == ("all_reduce", 2)


@pytest.mark.parametrize("fake", [ft.fake_pmap, ft.lockstep])
@pytest.mark.parametrize("place", ["alone", "jitted", "called"])
def test_fake_pmap_is_refused(fake, place):
    total = jax.pmap(lambda x: lax.psum(x, "i"), "i")
    with fake():
        if place != "alone":
            function = jax.jit(total if place == "jitted" else lambda x: total(x) + 1)
        else:  # On one device this leaves no instruction at all.
            function = jax.pmap(lambda x: lax.all_gather(x, "i"), "i", out_axes=None)
        with jax.disable_jit(False):
            lowered = function.lower(np.ones(4, "f"))
    for program in lowered, lowered.compile():
        for read in ft.collectives_of, ft.assert_collectives:
            with pytest.raises(ValueError, match="fake_devices"):
                read(program)


def test_tiles_that_would_abort_the_compiler_are_refused(line, put):
    x = put(line, P("d"), np.ones((32, 256), "f"))
    tiled = Format(Layout((0, 1), ((8, 128),)), x.sharding)
    gram = jax.jit(lambda a: a @ a.T, in_shardings=tiled)
    described = jax.ShapeDtypeStruct(x.shape, x.dtype)
    for read in ft.collectives_of, ft.assert_collectives:
        with pytest.raises(ValueError, match="fake_layouts"):
            read(gram.lower(described))
    with ft.fake_layouts():
        assert "all_gather" in ft.collectives_of(gram.lower(described)).counts()


def test_bad_calls(failure):
    program = jax.jit(jnp.sin).lower(1.0)
    assert "for one device" in failure(ft.assert_collectives, program, all_reduce=1)
    for count in -1, 1.0, True, (0, 2), range(0), range(-1, 2), None:
        assert "must be" in failure(ft.assert_collectives, program, all_reduce=count)
    with pytest.raises(TypeError, match="psum"):
        ft.assert_collectives(program, psum=0)
    with pytest.raises(TypeError, match="missing 1 required"):
        ft.collectives_of(jax.jit(jnp.sin))
