"""The buffers at a program's peak, against XLA's own totals."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import faketools as ft
from faketools._jax.compiled.buffers import executable_of
from faketools._programs import memory
from faketools._programs.temporaries import assignment
from faketools._util import wire

LAYERS, BATCH, WIDTH = 6, 2048, 128
WEIGHTS = jax.ShapeDtypeStruct((LAYERS, WIDTH, WIDTH), "f")
INPUTS = jax.ShapeDtypeStruct((BATCH, WIDTH), "f")


def layer(x, w):
    hidden = jnp.sin(x @ w)
    return hidden @ w, None


LINE = f"test_temporaries.py:{inspect.getsourcelines(layer)[1] + 1}"


def scanned(weights, x):
    return lax.scan(layer, x, weights)[0].sum()


def unrolled(weights, x):
    for w in weights:
        x, _ = layer(x, w)
    return x.sum()


def branches(weights, x):
    return lax.cond(x[0, 0] > 0, scanned, lambda w, x: (x @ w[0]).sum(), weights, x)


def footprint(function):
    compiled = jax.jit(function).lower(WEIGHTS, INPUTS).compile()
    return memory.footprint_of(executable_of(compiled))


def test_a_scans_stack_is_named_for_the_layers_line_and_is_saved(failure):
    program = jax.jit(jax.grad(scanned)).lower(WEIGHTS, INPUTS)
    message = failure(ft.assert_max_memory, program, "4MiB")
    rows = [row for row in message.splitlines() if "f32[6,2048,128]" in row]
    assert all(row.endswith("saved for the backward pass") for row in rows)
    assert any(LINE in row for row in rows)
    assert "saved for the backward pass with jax.checkpoint" in message


def test_nothing_is_saved_without_a_gradient():
    found = footprint(scanned).temporaries
    assert found
    assert not any(each.saved_for_backward for each in found)


def test_what_a_checkpoint_recomputes_is_not_saved():
    def loss(weights, x):
        return lax.scan(jax.checkpoint(layer), x, weights)[0].sum()

    large = [t for t in footprint(jax.grad(loss)).temporaries if BATCH in t.shape]
    assert len(large) > 1
    assert [t.shape for t in large if t.saved_for_backward] == [(LAYERS, BATCH, WIDTH)]


def test_the_buffers_of_like_layers_share_a_row():
    rows = memory.largest_temporaries(footprint(jax.grad(unrolled)))
    assert any(f"{LAYERS} x f32[2048,128]" in row for row in rows)


@pytest.mark.parametrize("loss", [scanned, unrolled, branches])
def test_the_buffers_add_up_to_xlas_total_with_or_without_its_assignment(
    loss, monkeypatch
):
    found = footprint(jax.grad(loss))
    total = pytest.approx(found.temporary_bytes, rel=0.1)
    assert sum(each.bytes for each in found.temporaries) == total
    monkeypatch.setattr(assignment, "slots_of", lambda *_: None)
    assert sum(t.bytes for t in found.find_temporaries()) == total


@pytest.mark.gpu
@pytest.mark.slow
def test_a_gpus_buffers_are_those_of_its_assignment():
    with ft.fake_pod("h100-1"):
        compiled = jax.jit(jax.grad(scanned)).lower(WEIGHTS, INPUTS).compile()
        assert assignment.slots_of(compiled.runtime_executable(), "gpu")
        found = memory.footprint_of(executable_of(compiled))
    total = sum(each.bytes for each in found.temporaries)
    assert total == pytest.approx(found.temporary_bytes, rel=0.01)
    assert found.temporaries[0].saved_for_backward


def test_snappys_literals_and_overlapping_repeats_are_expanded():
    text = bytes(range(70))
    items = [
        bytes([60 << 2, 69]) + text,  # A literal whose length takes a byte of its own.
        bytes([(7 - 4) << 2 | 1, 2]),  # 7 bytes from 2 back.
        bytes([(3 - 1) << 2 | 2, 77, 0]),  # 3 bytes from 77 back.
    ]
    expected = text + b"DEDEDED" + text[:3]
    assert wire._expanded(bytes([len(expected)]) + b"".join(items)) == expected
