import collections
import contextlib
import functools
import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import faketools as ft


def line_of(function):
    return f"test_leaks.py:{inspect.getsourcelines(function)[1]}"


def dry_run():
    return ft.fake_pod("v5e-4", compiler="cpu")


@pytest.mark.parametrize(
    "fake", [contextlib.nullcontext, lambda: ft.fake_mesh("v5p-8"), dry_run]
)
def test_arrays_that_are_kept(failure, fake):
    with fake(), jax.set_mesh(jax.make_mesh((jax.device_count(),), ("d",))):
        state, kept = [jax.device_put(np.ones((8, 32), "f"), jax.P("d"))], []
        update = jax.jit(lambda x: (x + 1, x * 2), donate_argnums=0)
        call = lambda: update(state[0])

        def step(log):
            state[0], logits = call()
            log.append(logits)

        ft.assert_no_leak(functools.partial(step, collections.deque(maxlen=4)))
        text = failure(ft.assert_no_leak, lambda: step(kept))
    assert "f32[8,32]  1 array and 1.0 KiB a call  made at " in text
    assert line_of(call) in text
    assert len(kept) == 7


def test_an_array_that_gets_longer(failure):
    state = [jnp.zeros(0)]
    longer = lambda: jax.device_put(np.zeros(state[0].size + 4, "f"))
    text = failure(ft.assert_no_leak, lambda: state.append(longer()) or state.pop(0))
    assert "f32[28]  16 B a call" in text
    assert line_of(longer) in text


def test_a_leak_on_every_other_call(failure):
    calls, kept = itertools.count(), []
    step = lambda: next(calls) % 2 or kept.append(jnp.ones(4))
    assert "0.5 arrays" in failure(ft.assert_no_leak, step, calls=4)


def test_programs_that_pile_up(failure):
    steps, scale = itertools.count(), jax.jit(jnp.multiply, static_argnums=1)
    step = lambda: scale(np.ones(2), next(steps))
    text = failure(ft.assert_no_leak, step, calls=2)
    assert "compiled programs keep growing" in text
    assert "1 program a call" in text
    assert line_of(step) in text


def test_cycles_and_replacements_are_no_leak():
    ring = collections.deque((jnp.zeros(3) for _ in range(20)), maxlen=20)

    def step():
        cycle = [jnp.ones(3)]
        cycle.append(cycle)
        ring.append(jnp.ones(3))

    ft.assert_no_leak(step)


@pytest.mark.parametrize(("step", "calls"), [(1, 5), (list, 1), (list, 2.5)])
def test_wrong_calls(step, calls):
    with pytest.raises(ft.MisuseError, match="must be"):
        ft.assert_no_leak(step, calls=calls)


def test_a_queue_that_drains_hides_no_leak(failure):
    batches, kept = [jnp.ones(100) for _ in range(9)], []
    step = lambda: kept.append(batches.pop().sum())
    assert "f32[]  1 array and 4 B a call" in failure(ft.assert_no_leak, step)


def test_a_step_whose_body_never_runs():
    def generator():
        yield

    async def coroutine():
        pass

    async def both():
        yield

    for step in generator, coroutine, both:
        with pytest.raises(ft.MisuseError, match="has not run"):
            ft.assert_no_leak(step)
