"""Spellings that only GPU and TPU compilers produce, in programs written here."""

from unittest import mock

import jax
import pytest

import faketools as ft

pytestmark = pytest.mark.usefixtures("four_devices")

GROUPS = "channel_id=1, replica_groups={{0,1,2,3}}"
GATHER = f"f32[32]{{0}} all-gather(%x), {GROUPS}, dimensions={{0}}"


def read(*entry, **computations):
    def body(lines):
        return "".join(
            f"  {line}\n" for line in ("%x = f32[8]{0} parameter(0)", *lines)
        )

    text = "HloModule jit_f, is_scheduled=true, num_partitions=8\n\n"
    for name, lines in {"add": [], **computations}.items():
        text += f"%{name} (x: f32[8]) -> f32[8] {{\n{body(lines)}}}\n\n"
    return read_text(f"{text}ENTRY %main (x: f32[8]) -> f32[8] {{\n{body(entry)}}}\n")


def read_text(text):
    program = mock.Mock(
        spec=jax.stages.Compiled, _executable=None, as_text=lambda: text
    )
    return ft.collectives_of(program)


@pytest.mark.parametrize(
    ("opcode", "shape", "results"),
    [
        ("all-reduce", "f32[8]{0}", [(8,)]),
        ("all-reduce", "(f32[8]{0}, f32[2]{0})", [(8,), (2,)]),
        ("all-reduce", "((f32[8]{0}), f32[8]{0})", [(8,)]),
        ("all-gather", "(f32[8]{0}, f32[32]{0})", [(32,)]),
        (
            "all-gather",
            "((f32[8]{0}, f32[1]{0}), (f32[32]{0}, f32[4]{0}))",
            [(32,), (4,)],
        ),
        ("reduce-scatter", "((f32[8]{0}), f32[2]{0})", [(2,)]),
        ("all-to-all", "((f32[8]{0}), f32[8]{0})", [(8,)]),
        ("ragged-all-to-all", "((f32[8]{0}, f32[9]{0}), f32[9]{0})", [(9,)]),
        ("collective-broadcast", "((f32[8]{0}), f32[8]{0})", [(8,)]),
        (
            "collective-permute",
            "(f32[8]{0:T(128)S(1)}, f32[8]{0:T(128)}, u32[]{:S(2)}, u32[]{:S(2)})",
            [(8,)],
        ),
    ],
)
def test_start_and_done_count_once(opcode, shape, results):
    (found,) = read(
        f"%s = {shape} {opcode}-start(f32[8]{{0:T(128)}} %x), {GROUPS}, "
        'backend_config={"collective_backend_config":{"is_sync":false}}',
        f"%u = {shape} {opcode}-update(%s)",
        f"ROOT %d = f32[8]{{0}} {opcode}-done(%u)",
    )
    assert found.kind == opcode.replace("-", "_")
    assert (list(found.shapes), found.operand_shapes) == (results, ((8,),))


@pytest.mark.parametrize("wrapper", ["async", "fusion", "call"])
def test_wrapped_in_an_async_call(wrapper):
    (found,) = read(
        f"%s = ((f32[8]), f32[32]) {wrapper}-start(%x), calls=%wrapped, "
        'metadata={source_file="/a/caf\\303\\251.py" source_line=7}',
        f"ROOT %d = f32[32] {wrapper}-done(%s), calls=%wrapped",
        fused=[f"ROOT %g = {GATHER}"],
        wrapped=["ROOT %f = f32[32]{0} fusion(%x), kind=kCustom, calls=%fused"],
    )
    assert (found.kind, found.bytes, found.source) == (
        "all_gather",
        128,
        "/a/café.py:7",
    )


def test_each_call_site_counts_and_dead_code_does_not():
    found = read(
        "%a = f32[32] call(%x), to_apply=%layer",
        "%b = f32[32] conditional(%x, %x, %x), branch_computations={%layer, %add}",
        layer=[f"ROOT %g = {GATHER}"],
        unused=[f"ROOT %g = {GATHER}"],
    )
    assert found.counts() == {"all_gather": 2}


def test_tpu_reduce_scatter_fusion():
    (found,) = read(
        "%f = bf16[2]{0:T(128)(2,1)S(1)} fusion(%x), kind=kCustom, "
        "calls=%all-reduce-scatter.3",
        **{
            "all-reduce-scatter.3": [
                f"%r = bf16[8]{{0}} all-reduce(%x), {GROUPS}, to_apply=%add",
                "ROOT %s = bf16[2]{0} dynamic-slice(%r, %x), dynamic_slice_sizes={2}",
            ]
        },
    )
    assert (found.kind, found.shapes, found.bytes) == ("reduce_scatter", ((2,),), 4)


def test_tpu_overlapped_fusion_counts_once():
    end = 'ROOT %c = f32[32] custom-call(%g), custom_call_target="AsyncCollective{}"'
    found = read(
        "%async-collective-start = f32[32] fusion(%x), kind=kCustom, calls=%first",
        "%step = f32[32] fusion(%x), kind=kOutput, calls=%async_collective_fusion",
        "%async-collective-done = f32[32] fusion(%x), kind=kCustom, calls=%last",
        first=[f"%g = {GATHER}", end.format("Start")],
        async_collective_fusion=[f"%g = {GATHER}"],
        last=[f"%g = {GATHER}", end.format("Done")],
    )
    assert found.counts() == {"all_gather": 1}


def test_sends_between_devices_count_but_not_to_the_host():
    pairs = "frontend_attributes={_xla_send_recv_source_target_pairs={{0,1}}}"
    found = read(
        "%t = token[] after-all()",
        "%h = (f32[8], token[]) send(%x, %t), channel_id=1, is_host_transfer=true",
        "%i = token[] send-done(%h), channel_id=1, is_host_transfer=true",
        f"%s = (f32[8], u32[], token[]) send(%x, %t), channel_id=2, {pairs}",
        f"%r = (f32[8], u32[], token[]) recv(%t), channel_id=2, {pairs}",
        "%d = (f32[8], token[]) recv-done(%r), channel_id=2",
        "%c = (f32[8], f32[8], u32[]) copy-start(%x)",
    )
    assert [(c.kind, c.bytes, c.group_size) for c in found] == [
        ("send", 32, 2),
        ("recv", 32, 2),
    ]


@pytest.mark.parametrize(
    ("groups", "size"),
    [
        ("{}", 8),
        ("{{0,1},{2,3,4}}", 3),
        ("[2,4]<=[8]", 4),
        ("[4,2]<=[2,4]T(1,0)", 2),
        ("mesh['a'=2,'b'=4] {'b'}", 4),
        ("mesh['a'=2,'b'=4] {'a','b':(2)2}", 4),
        ("mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'a'}", 2),
        ("mesh[a=2,b=4] {a,b}", 8),
        ("mesh['<axis 0x7f>'=2,'x]}, y'=4] {'x]}, y'}", 4),
        ("a_future_format(3)", None),
    ],
)
def test_group_formats(groups, size):
    (found,) = read(
        f"%r = f32[8] all-reduce(%x), replica_groups={groups}, to_apply=%add"
    )
    assert found.group_size == size


def test_sizes_of_other_types():
    shapes = "pred[3], s4[3]{0:E(4)}, f8e4m3fn[2], c64[1], bf16[<=4], /*index=5*/s32[]"
    (found,) = read(f"%r = ({shapes}) all-reduce(%x), {GROUPS}, to_apply=%add")
    assert found.bytes == 3 + 2 + 2 + 8 + 8 + 4


@pytest.mark.parametrize(
    "instruction",
    [
        "all-shuffle(%x)",
        "collective-scan-start(%x)",
        "gossip(%x), replica_groups={{0,1}}",
        'custom-call(%x), custom_call_target="__nccl_thing"',
        'custom-call(%x), custom_call_target="FusedAllReduce"',
        'custom-call(%x), custom_call_target="tpu_custom_call", '
        'backend_config={"custom_call_config":{"body":"TUw","has_communication":true}}',
        'custom-call(%x), custom_call_target="mosaic_gpu_v2", '
        "backend_config={uses_xla_collective_metadata = true}",
    ],
)
def test_an_unknown_collective_is_an_error(instruction):
    with pytest.raises(NotImplementedError, match="does not know"):
        read(f"%u = f32[8] {instruction}")


def test_other_kernels_are_not_collectives():
    assert not read(
        '%all-reduce = f32[8] custom-call(%x), custom_call_target="__cublas$gemm"',
        '%b = f32[8] custom-call(%x), custom_call_target="small_gather", '
        "backend_config={uses_xla_collective_metadata = false}",
    )


@pytest.mark.parametrize("text", [None, "", "module @jit_f {\n}", "HloModule m\n"])
def test_unreadable_text_is_an_error(text):
    with pytest.raises(NotImplementedError, match="cannot list"):
        read_text(text)


@pytest.mark.parametrize(
    "line", ["%a = ???", "%a = f32[8] call(%x), to_apply=%missing"]
)
def test_unreadable_instruction_is_an_error(line):
    with pytest.raises(NotImplementedError, match="read"):
        read(line)
