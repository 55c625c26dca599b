"""The axes, sizes and run counts of collectives, and text that is hard to read."""

import itertools
import json
import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.xla_metadata import set_xla_metadata
from kernels import copy_by_dma

import faketools as ft
from faketools._programs import device_groups, hlo, loops

pytestmark = pytest.mark.usefixtures("four_devices")

COLLECTIVES = {
    "all_reduce": lambda a: lax.psum(a, "d"),
    "all_gather": lambda a: lax.all_gather(a, "d", tiled=True),
    "reduce_scatter": lambda a: lax.psum_scatter(a, "d", tiled=True),
    "all_to_all": lambda a: lax.all_to_all(a, "d", 0, 1, tiled=True),
    "collective_permute": lambda a: lax.ppermute(a, "d", [(0, 1), (1, 0)]),
}
NAMES = {"bfloat16": "bf16", "float32": "f32", "float16": "f16"}


def lowered(mesh, function, dtype="f"):
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False
    )
    sharding = jax.NamedSharding(mesh, P("d"))
    return jax.jit(mapped).lower(
        jax.ShapeDtypeStruct((16, 8), dtype, sharding=sharding)
    )


@pytest.fixture
def square():
    return jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(2, 2), ("d", "m"))


def check_random_dtypes(mesh, seeds):
    """Surrounds each collective with conversions. Its own dtype must be reported."""
    steps = [
        lambda a: a,
        lambda a: a.T,
        lambda a: a * 3,
        lambda a: a[::-1],
        lambda a: a @ a.T,
        lambda a: a.reshape(2, -1, 4).reshape(-1, 8),
    ]

    def talk(a):
        for kind in choose.sample(sorted(COLLECTIVES), 3):
            a = choose.choice(steps)(a.astype(choose.choice(list(NAMES))))
            asked[kind] = choose.choice(list(NAMES))
            a = COLLECTIVES[kind](choose.choice(steps)(a.astype(asked[kind])))
            a = jnp.sin(choose.choice(steps)(a.astype(choose.choice(list(NAMES)))))
            a = jnp.resize(a, (8, 8))
        return a

    for seed in seeds:
        choose, asked = random.Random(seed), {}
        found = ft.collectives_of(lowered(mesh, lambda a: talk(a), jnp.bfloat16))
        assert {c.kind: set(c.dtypes) for c in found} == {
            kind: {NAMES[dtype]} for kind, dtype in asked.items()
        }, seed


def test_dtypes_are_the_programs_among_random_conversions(square):
    check_random_dtypes(square, [*range(4), 10, 11, 14, 17, 27])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32", "int8"])
def test_bytes_are_the_programs(square, dtype):
    program = lowered(square, lambda a: [f(a) for f in COLLECTIVES.values()], dtype)
    size = 64 * jnp.dtype(dtype).itemsize
    assert {c.kind: c.bytes for c in ft.collectives_of(program.compile())} == {
        **dict.fromkeys(COLLECTIVES, size),
        "all_gather": 2 * size,
        "reduce_scatter": size // 2,
    }


def test_sums_that_are_combined_or_widened_on_purpose(square):
    def sums(a):
        on_purpose = lax.psum(a[:2].astype("f"), "d").astype(a.dtype)
        return on_purpose, lax.psum(a, "d").astype("f")

    found = ft.collectives_of(lowered(square, sums, jnp.bfloat16))
    results = {r for c in found for r in zip(c.dtypes, c.shapes, strict=True)}
    assert results == {("f32", (2, 8)), ("bf16", (8, 8))}


def test_what_the_partitioner_inserts_keeps_its_dtype_and_has_axes(square, put):
    w = put(square, P(None, "m"), np.ones((3, 8, 8), jnp.bfloat16))
    x = put(square, P("d"), np.ones((8, 8), jnp.bfloat16))

    def layer(x, w):
        w = lax.with_sharding_constraint(w, jax.NamedSharding(square, P()))
        return jnp.tanh(x @ w), None

    program = jax.jit(lambda x, w: lax.scan(layer, x, w)[0].sum()).lower(x, w)
    assert ft.collectives_of(program).bytes_by_axes() == {("m",): 3 * 128, ("d",): 4}


@pytest.mark.parametrize("axes", [("d",), ("m",), ("d", "m")])
def test_axes(square, axes):
    def talk(a):
        return lax.pmax(a, axes), lax.ppermute(a, axes, [(0, 2 ** len(axes) - 1)])

    found = ft.collectives_of(lowered(square, talk))
    assert [each.axes for each in found] == [axes, axes]
    assert f" over {', '.join(map(repr, axes))}" in str(found)


def test_groups_in_every_format_against_a_reshape():
    ids = np.arange(24).reshape(2, 3, 4)
    mesh = {"a": 2, "b": 3, "c": 4}
    for order in itertools.permutations(range(3)):
        rows = ids.transpose(order).reshape(-1, ids.shape[order[2]]).tolist()
        name, moved = "abc"[order[2]], ",".join(map(str, order))
        sizes = ",".join(f"'{i}'={ids.shape[i]}" for i in order)
        for text in (
            str(rows).replace("[", "{").replace("]", "}"),
            f"[{len(rows)},{len(rows[0])}]<=[2,3,4]T({moved})",
            f"mesh['a'=2,'b'=3,'c'=4] {{'{name}'}}",
            f"mesh[{sizes}] device_ids=([2,3,4]T({moved})) {{'{order[2]}'}}",
        ):
            groups = device_groups.replica_groups(text)
            assert sorted(groups) == sorted(rows)
            assert device_groups.axes_crossed(groups, [mesh]) == (name,)
    assert device_groups.replica_groups("mesh['x'=4] {'x':(1)2}") == [[0, 2], [1, 3]]
    assert device_groups.replica_groups("mesh['x'=4] {'x':(2)2}") == [[0, 1], [2, 3]]


def nested_loops(a):
    inner = lambda _, a: lax.fori_loop(2, 7, lambda _, a: lax.psum(a, "d"), a)
    return lax.psum(lax.fori_loop(0, 3, inner, a), ("d", "m"))


def test_max_bytes_counts_every_turn(square, failure):
    program = lowered(square, nested_loops)
    assert [each.runs for each in ft.collectives_of(program)] == [15, 1]
    ft.assert_collectives(program, max_bytes={"d": "4KiB", "m": 256})
    text = failure(ft.assert_collectives, program, max_bytes={"d": 4095, "m": "1 KB"})
    assert "found 4096 B over axis 'd', expected at most 4095 B\n" in text
    assert "256 B x 15" in text
    assert "found 2 all_reduce" in failure(
        ft.assert_collectives, program, all_gather=0, max_bytes={"m": 256}
    )


def test_max_bytes_that_cannot_be_checked(square):
    def until_large(a):
        return lax.while_loop(lambda a: a[0, 0] < 9, lambda a: lax.psum(a, "d"), a)

    program = lowered(square, until_large)
    ft.assert_collectives(program, max_bytes={"m": 0})
    for limits, why in [
        ({"d": "1GiB"}, "are not known"),
        ({"data": 1}, "Its axes are 'd', 'm'"),
        *(
            ({"m": size}, "a size must be")
            for size in (-1, np.nan, True, "1 GiBs", None)
        ),
        *((limits, "must map") for limits in ({}, 100, "1GiB")),
    ]:
        with pytest.raises(ft.MisuseError, match=why):
            ft.assert_collectives(program, max_bytes=limits)


@pytest.mark.parametrize(
    ("test", "update", "turns"),
    [
        ("compare(%i, %n), direction=LT", "add(%i, %two)", 4),
        ("compare(%i, %n), direction=LE", "add(%i, %two)", 5),
        ("compare(%i, %n), direction=NE", "add(%i, %two)", None),
        ("compare(%n, %i), direction=LT", "add(%i, %two)", None),
        ("compare(%i, %n), direction=LT", "add(%i, %i)", None),
        ("compare(%i, %n), direction=LT", "multiply(%i, %two)", None),
    ],
)
def test_the_length_of_a_loop_that_has_no_note_of_it(test, update, turns):
    state = """%s = (s32[], s32[]) parameter(0)
        %i = s32[] get-tuple-element(%s), index=0
        %n = s32[] get-tuple-element(%s), index=1"""
    (module,) = hlo.parse(f"""HloModule m
        %test {{
            {state}
            ROOT %more = pred[] {test}
        }}
        %body {{
            {state}
            %two = s32[] constant(2)
            %next = s32[] {update}
            ROOT %t = (s32[], s32[]) tuple(%next, %n)
        }}
        ENTRY %main {{
            %one = s32[] constant(1)
            %start = s32[] copy(%one)
            %nine = s32[] constant(9)
            %t = (s32[], s32[]) tuple(%start, %nine)
            ROOT %w = (s32[], s32[]) while(%t), condition=%test, body=%body
        }}""")
    main = module.computations["main"]
    assert loops.trip_count(module, main.root, main) == turns


@pytest.mark.parametrize(
    "note",
    [
        json.dumps({"a": {"b": 1}}, indent=2),
        '{"a": "}\\"", ( it\'s [\n}',
        "{\n  %x = f32[] all-gather(%y), replica_groups={{0,1}}\n}",
        "}\n}\n\"'",
    ],
)
def test_attributes_neither_hide_nor_invent_collectives(line, put, note):
    def total(a):
        with set_xla_metadata(note=note):
            return (a @ np.ones((4, 4), "f")).sum(0)

    ft.assert_collectives(jax.jit(total).lower(put(line, P("d"))), all_reduce=1)


def test_buffer_shapes_and_values_that_span_lines():
    config = '{\n"custom_call_config": {\n"has_communication": true\n}\n}'
    (module,) = hlo.parse(
        "HloModule m\nENTRY %main {\n"
        '%a = b(f32[4]) custom-call(), custom_call_target="CreateBuffer"\n'
        f"%b = (f32[], b(f32[4])) custom-call(%a), backend_config={config}, last=1\n}}"
    )
    _, second = module.computations["main"].values()
    assert (second.opcode, second.operands()) == ("custom-call", ["a"])
    assert second.attributes == {"backend_config": config, "last": "1"}


@pytest.mark.parametrize(
    "body",
    [
        "%a = f32[] parameter(0)\nstray text\n}",
        "%a = f32[] parameter(0) stray\n}",
        "%a = f32[] parameter(0), x={(}\n}",
        '%a = f32[] parameter(0), x="open\n}',
        "%a = f32[] parameter(0), backend_config={\n}",
        "%a = f32[] parameter(0)\n%a = f32[] parameter(1)\n}",
        "%a = f32[] parameter(0)\n}\nstray",
        "%a = f32[] parameter(0)\n",
    ],
)
def test_text_that_fits_no_rule_is_an_error(body):
    with pytest.raises(ValueError, match="cannot read line"):
        hlo.parse(f"HloModule m\nENTRY %main {{\n{body}")


def test_text_that_differs_from_xlas_objects_is_an_error(square, monkeypatch):
    compiled = lowered(square, COLLECTIVES["all_reduce"]).compile()
    text = compiled.as_text().replace("%psum", "%other")
    monkeypatch.setattr(jax.stages.Compiled, "as_text", lambda _: text)
    with pytest.raises(NotImplementedError, match="disagree"):
        ft.collectives_of(compiled)


@pytest.mark.parametrize("remote", [True, False])
def test_interpreted_kernels(line, remote):
    following = lambda: ((lax.axis_index("d") + 1) % 4,)
    interpret = pltpu.InterpretParams()
    call = copy_by_dma((4, 8), following if remote else None, interpret=interpret)
    program = lowered(line, call)
    if remote:
        with pytest.raises(NotImplementedError, match="interpret mode"):
            ft.assert_collectives(program)
    else:
        ft.assert_collectives(program)


def test_under_fake_mesh():
    with ft.fake_mesh(4):
        mesh = jax.sharding.Mesh(jax.devices(), "d")
        program = lowered(mesh, COLLECTIVES["all_reduce"])
        for each in program, program.compile():
            ft.assert_collectives(each, all_reduce=1)


def test_a_record_from_before_axes_were_known_still_prints(square):
    (found,) = ft.collectives_of(lowered(square, COLLECTIVES["all_reduce"]))
    del vars(found)["axes"], vars(found)["runs"]
    old = pickle.loads(pickle.dumps(ft.Collectives([found])))
    assert old.bytes_by_axes() == {None: 256}
    assert "all_reduce" in str(old)
