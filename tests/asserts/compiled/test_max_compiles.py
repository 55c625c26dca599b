import contextlib
import dataclasses
import functools
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental.layout import Format, Layout
from support import run_code

import faketools as ft
from faketools._jax.compiled import compile_events

pytestmark = pytest.mark.usefixtures("four_devices")

X = np.ones((4, 4), "f")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    w: jax.Array
    mode: object = dataclasses.field(metadata={"static": True})


def make_step():
    def step(state, n=1):
        return jax.tree.map(lambda x: x * 2, state)

    return jax.jit(step, static_argnames="n")


def report(limit, *calls):
    with pytest.raises(AssertionError) as caught, ft.assert_max_compiles(limit):
        for call in calls:
            call()
    return str(caught.value)


def on(device, layout=None):
    sharding = jax.sharding.make_single_device_sharding(jax.devices()[device])
    return jax.device_put(X, Format(layout, sharding))


def split(*spec):
    return jax.device_put(
        X, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), P(*spec))
    )


@dataclasses.dataclass(frozen=True)
class Config:
    before: str = "x" * 300
    padding: str = ""
    after: str = "y" * 300


CHANGES = {
    "state['w']: shape changed: f32[4,4] -> f32[2,4]": lambda: (
        [{"w": X}],
        [{"w": X[:2]}],
    ),
    "state: dtype changed: f32 -> i32": lambda: ([X], [X.astype("i")]),
    "state: weak type changed: weak (from a Python number) -> strong": lambda: (
        [1.0],
        [np.float32(1)],
    ),
    "static value n changed: 1 -> 2": lambda: ([X, 1], [X, 2]),
    "static value n changed: 1 -> 1.0": lambda: ([X, 1], [X, 1.0]),
    "static value n changed: a new object, which is equal only to itself": lambda: (
        [X, object()],
        [X, object()],
    ),
    "static value in state (a field of State) changed: 'a' -> 'b'": lambda: (
        [State(X, "a")],
        [State(X, "b")],
    ),
    "static value n changed at .padding: 'zeros' -> 'circular'": lambda: (
        [X, Config(padding="zeros")],
        [X, Config(padding="circular")],
    ),
    "static value n changed at .keywords['axis']: 0 -> 1": lambda: (
        [X, functools.partial(np.sum, axis=0)],
        [X, functools.partial(np.sum, axis=1)],
    ),
    "static value n changed: two objects that differ only by identity: "
    "partial(sum)": lambda: (
        [X, functools.partial(np.sum, axis=0)],
        [X, functools.partial(np.sum, axis=0)],
    ),
    "static value in state (a field of State) changed at .mode.padding: "
    "'a' -> 'b'": lambda: (
        [State(X, Config(padding="a"))],
        [State(X, Config(padding="b"))],
    ),
    "state: tree structure changed: None -> an array": lambda: ([[X, None]], [[X, X]]),
    "state: sharding changed: P('d') on mesh(d=4) -> "
    "P(None, 'd') on mesh(d=4)": lambda: (
        [split("d")],
        [split(None, "d")],
    ),
    "state: sharding changed: uncommitted -> whole on cpu:1": lambda: ([X], [on(1)]),
    "state: layout changed: default -> Layout((1, 0))": lambda: (
        [on(0)],
        [on(0, Layout((1, 0)))],
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_says_what_changed_and_nothing_else(change):
    first, second = CHANGES[change]()
    step = make_step()
    lines = report(1, lambda: step(*first), lambda: step(*second)).splitlines()
    assert lines[0] == "assert_max_compiles: 2 compilations, expected at most 1"
    assert lines[1].startswith("  step (test_max_compiles.py:")
    assert lines[2].startswith("    again at test_max_compiles.py:")
    assert lines[3:] == [f"      {change}"]

    step = make_step()
    step(*first)
    lines = report(0, lambda: step(*second)).splitlines()
    assert lines[1].endswith("already compiled before the block")
    assert lines[3:] == [f"      {change}"]


def test_counts_and_nests():
    step = make_step()
    with ft.assert_max_compiles(2):
        with ft.assert_max_compiles(1):
            step(X), step(X + 1)
        with ft.assert_max_compiles(0):
            step(X)
        step(X[0])
    with (
        pytest.raises(AssertionError, match="2 compilations"),
        ft.assert_max_compiles(1),
    ):
        step(X[:1])
        with ft.assert_max_compiles(1):
            step(X[:2])


class Model:
    def apply(self, x):
        return x + 1


MODEL = Model()


@pytest.mark.parametrize(
    "call",
    [
        lambda: jax.jit(lambda x: x + 1)(X),
        lambda: jax.jit(functools.partial(Model.apply, MODEL))(X),
        lambda: jax.jit(MODEL.apply)(X),
        lambda: jax.jit(lambda x: x + 1).lower(X).compile(),
        lambda: jax.pmap(lambda x: x + 1)(X),
    ],
)
def test_a_new_function_each_time(call):
    assert "a new function object was made each time" in report(1, call, call)


def test_functions_are_not_kept_alive():
    function = lambda x: x + 1
    alive = weakref.ref(function)
    with (
        pytest.raises(AssertionError, match="object is gone"),
        ft.assert_max_compiles(0),
    ):
        jax.jit(function)(X)
        del function
        assert alive() is None


@pytest.mark.parametrize("faked", [False, True])
def test_pmap(faked):
    def scale(state, n):
        return state["w"] * n

    mapped = jax.pmap(scale, static_broadcasted_argnums=1)
    with ft.fake_pmap(faked):
        calls = ({"w": X}, 1), ({"w": X}, 2), ({"w": X[:, :2]}, 2)
        text = report(1, *(functools.partial(mapped, *args) for args in calls))
    assert "scale (test_max_compiles.py:" in text
    assert "static value n changed: 1 -> 2" in text
    assert "state['w']: shape changed" in text
    assert "new function" not in text


def test_ahead_of_time():
    step = make_step()
    with ft.assert_max_compiles(0):
        first, second = step.lower(X, n=1), step.lower(X, n=2)
    assert "static value n changed: 1 -> 2" in report(1, first.compile, second.compile)


def test_a_load_from_the_persistent_cache_counts():
    call = lambda: jax.jit(lambda x: x * 5)(X)
    with ft.fake_compilation_cache():
        assert "2 compilations, 1 from the persistent cache" in report(1, call, call)


def test_a_changed_setting():
    step = make_step()

    def precise():
        with jax.default_matmul_precision("highest"):
            step(X)

    assert "matmul_precision changed: None -> 'highest'" in report(
        1, lambda: step(X), precise
    )


def test_an_argument_passed_in_another_way():
    step = make_step()
    text = report(1, lambda: step(X, n=2), lambda: step(state=X, n=2))
    assert "state is now passed by keyword" in text
    assert "n is now passed by position" in report(0, lambda: step(X, 2))


def test_faketools_own_settings_are_named_for_what_they_mean():
    step = make_step()

    def unchecked():
        ft.disable_asserts()
        try:
            step(X)
        finally:
            ft.enable_asserts()

    faked = ft.fake_layouts()(lambda: step(X))
    text = report(1, lambda: step(X), faked, unchecked)
    assert "a fake was entered" in text
    assert "assertions or chexify were switched" in text
    assert "JAX's jax_" not in text


def test_use_without_with_does_not_pass_in_silence(failure):
    assert "not a decorator" in failure(ft.assert_max_compiles(1), make_step())
    with pytest.warns(RuntimeWarning, match="never entered"):
        ft.assert_max_compiles(0)


def test_transformations_are_not_repeats():
    total = jax.jit(lambda x: jnp.sin(x).sum())
    text = report(0, lambda: jax.grad(total)(X), lambda: jax.vmap(total)(X))
    assert all(
        f"under {name}" in text
        for name in ("vmap", "grad (forward)", "grad (backward)")
    )
    assert "again" not in text


def test_operations_outside_jit_and_other_threads():
    thread = threading.Thread(target=lambda: jax.lax.iota("f", 6173))
    text = report(0, thread.start, thread.join)
    assert "iota (JAX's own): 1 compilation, called at test_max_compiles.py" in text


def test_an_error_in_the_block_wins_and_nothing_is_left_listening():
    with pytest.raises(KeyError), ft.assert_max_compiles(0):
        make_step()(X)
        raise KeyError
    with pytest.raises(AssertionError):
        jax.monitoring.unregister_event_duration_listener(compile_events._on_duration)


def test_cleared_listeners_are_an_error(monkeypatch):
    for name in "event", "event_duration_secs", "event_time_span":
        monkeypatch.setattr(jax._src.monitoring, f"_{name}_listeners", [])
    assert "could not be counted" in report(5, jax.monitoring.clear_event_listeners)


def test_the_count_survives_moved_internals(monkeypatch):
    monkeypatch.setattr(compile_events, "_debug_info", lambda lowering: lowering.moved)
    step = make_step()
    text = report(1, lambda: step(X), lambda: step(X[0]))
    assert "step: 2 compilations" in text


@pytest.mark.parametrize("n", [-1, 1.5, None, True, print])
def test_bad_limit(failure, n):
    assert "whole number" in failure(ft.assert_max_compiles, n)


def test_common_options(line, put):
    program = jax.jit(jnp.sin).lower(1.0)

    def compiles(**options):
        with ft.assert_max_compiles(0, **options):
            make_step()(1.0)

    failing = [
        compiles,
        functools.partial(ft.assert_replicas_equal, np.arange(2), axis=0),
        functools.partial(ft.assert_tree_sharding, put(line, P()), P("d")),
        functools.partial(ft.assert_tree_is_partitioned, put(line, P())),
        functools.partial(ft.assert_collectives, program, all_reduce=1),
    ]
    for check in failing:
        with pytest.raises(OSError, match="^mine$"):
            check(
                exception_type=OSError,
                custom_message="mine",
                include_default_message=False,
            )
        with pytest.raises(TypeError, match="custom_mesage"):
            check(custom_mesage="")
        with contextlib.ExitStack() as stack:
            stack.callback(ft.enable_asserts)
            ft.disable_asserts()
            check()


def test_a_setting_that_was_added_since_is_named():
    result = run_code(
        """
        import faketools, jax
        double = jax.jit(lambda x: x * 2)
        double(1.0)
        jax.make_user_context()
        with faketools.assert_max_compiles(0):
            double(1.0)
        """,
        check=False,
    )
    assert "JAX gained the setting user_context" in result.stderr


@pytest.mark.parametrize(
    "off",
    [ft.fake_jit, ft.lockstep, jax.disable_jit, lambda: ft.fake_pmap(jit_result=False)],
)
def test_it_refuses_if_jit_is_off_around_or_inside_the_block(off):
    step = jax.pmap(lambda x: x)
    refused = lambda: pytest.raises(ft.MisuseError, match="jit was off")
    with off(), refused(), ft.assert_max_compiles(99):
        step(np.ones(1))
    with refused(), ft.assert_max_compiles(99), off():
        step(np.ones(1))
