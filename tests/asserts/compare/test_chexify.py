"""Value assertions in and around every transformation."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from support import run_code

import faketools as ft

GOOD = np.arange(1, 9, dtype=np.float32).reshape(4, 2)
BAD = np.where(GOOD == 6, np.nan, GOOD)


def finite(x):
    ft.assert_tree_all_finite({"x": x})
    return x * 2


def total(x):
    return finite(x).sum()


def now(fn, **options):
    return ft.chexify(fn, async_check=False, **options)


def mesh_of(shape, names, kind=AxisType.Auto):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(names))


@pytest.fixture(autouse=True)
def four_devices():
    with ft.fake_devices(4):
        yield
    ft.block_until_chexify_assertions_complete()


def unused(x):
    jax.jit(finite)(x)
    return 0.0


def scanned(x):
    return lax.scan(lambda c, row: (c + total(row), None), 0.0, x)[0]


def looped(x):
    return lax.while_loop(lambda i: i < 4, lambda i: (finite(x[i]), i + 1)[1], 0)


@pytest.mark.parametrize(
    ("fn", "place"),
    [
        (jax.jit(finite), r"first at \[2, 1\]: nan"),
        (jax.jit(unused), r"\[2, 1\]"),
        (jax.jit(jax.grad(total)), r"\[2, 1\]"),
        (jax.grad(jax.jit(total)), r"\[2, 1\]"),
        (jax.jit(jax.grad(jax.checkpoint(total))), r"\[2, 1\]"),
        (jax.jit(jax.vmap(finite)), r"\[1\]: nan \(vmap index 2\)"),
        (jax.vmap(jax.jit(finite), in_axes=1), r"\[2\]: nan \(vmap index 1\)"),
        (scanned, r"\[1\]: nan"),
        (jax.jit(jax.grad(scanned)), r"\[1\]: nan"),
        (jax.jit(looped), r"\[1\]: nan"),
        (jax.pmap(finite), r"\[1\]: nan \(replica 2\)"),
        (jax.pmap(jax.grad(total), "i"), r"replica 2 of axis 'i'"),
    ],
)
def test_transformations(fn, place):
    now(fn)(GOOD)
    with pytest.raises(AssertionError, match=rf"(?s)\['x'\].*{place}.*test_chexify.py"):
        now(fn)(BAD)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_only_the_branch_taken_is_checked(wrap):
    fn = now(wrap(lambda p, x: lax.cond(p, lambda: finite(x), lambda: x)))
    fn(False, jnp.asarray(BAD))
    with pytest.raises(AssertionError):
        fn(True, jnp.asarray(BAD))


@pytest.mark.parametrize(
    ("fake", "wrap"),
    [
        (ft.fake_pmap, now),
        (ft.fake_pmap_and_jit, now),
        (ft.fake_pmap_and_jit, lambda f: f),
        (ft.fake_jit, lambda f: f),
    ],
)
@pytest.mark.parametrize("body", [finite, jax.grad(total), jax.vmap(finite)])
def test_fakes_name_the_replica(fake, wrap, body):
    with fake():
        fn = wrap(jax.pmap(body, "i"))
        fn(GOOD)
        with pytest.raises(AssertionError, match="replica 2"):
            fn(BAD)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("errors", [ft.ChexifyChecks.user, ft.ChexifyChecks.all])
def test_before_inside_and_after_shard_map(kind, errors):
    def check(x, bad):
        ft.assert_trees_all_equal(x == bad, False, custom_message=f"found {bad}")
        checkify.check((x != -bad).all(), f"user {bad}")
        return x

    @jax.jit
    def fn(x):
        mapped = jax.shard_map(
            lambda x: check(x, 20), in_specs=P("d"), out_specs=P("d")
        )
        return check(mapped(check(x, 10)), 30)

    with jax.set_mesh(mesh_of((4,), ("d",), kind)):
        checked = now(fn, errors=errors)
        given = lambda v: jax.device_put(np.array([0, 0, v, 0], np.float32), P("d"))
        np.testing.assert_array_equal(checked(given(1)), [0, 0, 1, 0])
        for value in 10, 20, 30:
            with pytest.raises(AssertionError, match=f"found {value}"):
                checked(given(value))
            with pytest.raises(checkify.JaxRuntimeError, match=f"user {value}"):
                checked(given(-value))


def test_code_that_the_fakes_still_trace_needs_no_wrapper():
    def guarded(wanted):
        return lambda x: lax.cond(jnp.isnan(x[1]) == wanted, finite, lambda x: x, x)

    with ft.fake_pmap_and_jit():
        jax.pmap(guarded(False))(BAD)
        with pytest.raises(AssertionError, match="replica 2"):
            jax.pmap(guarded(True))(BAD)
        jax.grad(jax.checkpoint(total))(GOOD)
        with pytest.raises(AssertionError, match="nan"):
            jax.grad(jax.checkpoint(total))(BAD)


def test_what_is_compiled_though_jit_is_off_raises_at_once():
    def guarded(x):
        return lax.cond(lax.axis_index("i") == 2, finite, lambda x: x, x)

    def repeated(x):
        return lax.fori_loop(0, x[0].astype(int), lambda _, x: finite(x), x)

    mesh = mesh_of((4,), ("i",))
    mapped = jax.shard_map(guarded, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    with ft.fake_jit():
        for fn in mapped, jax.pmap(guarded, "i"), jax.vmap(repeated):
            with pytest.raises(AssertionError, match="(replica|index) 2"):
                fn(BAD)
            fn(GOOD)


@pytest.mark.parametrize(
    ("fake", "wrap"),
    [(ft.fake_pmap, now), (ft.lockstep, now), (ft.lockstep, lambda f: f)],
)
def test_keys_in_replicas(fake, wrap):
    keys = jax.random.split(jax.random.key(0), 4)
    other = keys.at[2].set(keys[1])
    with fake():
        fn = wrap(jax.pmap(lambda a, b: ft.assert_trees_all_close(a, b), "i"))
        fn(keys, keys)
        with pytest.raises(AssertionError, match="key"):
            fn(keys, other)


def test_shard_map_over_some_axes():
    mesh = mesh_of((2, 2), ("a", "b"))
    fn = jax.shard_map(
        finite, mesh=mesh, in_specs=P("a"), out_specs=P("a"), axis_names={"a"}
    )
    now(jax.jit(fn))(GOOD)
    with pytest.raises(AssertionError, match="replica 1 of axis 'a'"):
        now(jax.jit(fn))(BAD)


def test_every_copy_is_checked_under_jit():
    devices = jax.devices()[::-1]
    mesh = jax.sharding.Mesh(devices, "d")
    held = [jax.device_put(BAD if d.id == 2 else GOOD, d) for d in devices]
    x = jax.make_array_from_single_device_arrays((4, 2), NamedSharding(mesh, P()), held)
    y = jax.device_put(GOOD, NamedSharding(mesh, P("d")))
    with pytest.raises(AssertionError, match="copy on cpu:2\n"):
        now(jax.jit(lambda x, y: ft.assert_tree_all_finite([x, y])))(x, y)


def test_a_trace_is_not_reused_in_another_mode():
    fn = jax.jit(finite)
    with contextlib.ExitStack() as stack:
        stack.callback(ft.enable_asserts)
        ft.disable_asserts()
        fn(BAD)
        now(fn)(BAD)
        assert fn.lower(BAD).as_text().count("stablehlo.") == 3
    with pytest.raises(AssertionError):
        now(fn)(BAD)
    with pytest.raises(RuntimeError, match=r"chexify\(jax.jit"):
        fn(GOOD)
    assert jax.config.jax_xla_profile_version == 0


def test_failures_reach_their_own_function_once():
    shared = jax.jit(finite)
    first, second = ft.chexify(shared), ft.with_jittable_assertions(shared)
    first(BAD)
    second(GOOD)
    second.wait_checks()
    with pytest.raises(AssertionError) as caught:
        first.wait_checks()
    assert len(caught.traceback) == 1
    first.wait_checks()
    second(BAD)
    jax.effects_barrier()
    with pytest.raises(AssertionError):
        second(GOOD)
    ft.chexify(jax.pmap(finite))(BAD)
    with pytest.raises(AssertionError):
        ft.block_until_chexify_assertions_complete()


def test_threads_keep_their_own_failures():
    shared, both_inside, failed = jax.jit(finite), threading.Barrier(2), []

    def run(name, x):
        try:
            now(lambda: (both_inside.wait(60), shared(x), both_inside.wait(60)))()
        except AssertionError:
            failed.append(name)

    cases = ("good", GOOD), ("bad", BAD)
    threads = [threading.Thread(target=run, args=case) for case in cases]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failed == ["bad"]


def test_options_and_program_order():
    @jax.jit
    def fn(x):
        ft.assert_scalar_positive(
            x,
            custom_message="x is {:.1f}",
            custom_message_format_vars=[x],
            exception_type=KeyError,
        )
        ft.assert_scalar_in(x, 1, 2, custom_message="{braces} 100%s")

    with pytest.raises(KeyError, match=r"x is -1.0") as caught:
        now(fn)(-1.0)
    assert "{braces} 100%s" in caught.value.__notes__[0]


def test_automatic_checks_run_beside_assertions():
    fn = now(jax.jit(lambda x: jnp.log(finite(x))), errors=ft.ChexifyChecks.nan)
    with pytest.raises(checkify.JaxRuntimeError, match="nan generated"):
        fn(-GOOD)
    with pytest.raises(AssertionError):
        fn(BAD)


def test_64_bits_survive_the_trip_to_the_host():
    with jax.enable_x64():
        fn = now(jax.pmap(lambda x: ft.assert_trees_all_equal(x, 1.0)))
        with pytest.raises(AssertionError, match="1.000000000001 vs 1.0"):
            fn(np.array([1, 1, 1 + 1e-12, 1]))


def test_nesting_and_misuse():
    with pytest.raises(AssertionError):
        now(jax.jit(ft.chexify(jax.jit(finite))))(BAD)
    with pytest.raises(AssertionError):
        jax.grad(now(jax.jit(total)))(BAD)
    with pytest.raises(RuntimeError, match="outermost"):
        jax.jit(ft.chexify(finite))(GOOD)
    with pytest.raises(TypeError, match="ChexifyChecks"):
        ft.chexify(finite, errors="nan")


@pytest.mark.slow
def test_uncollected_failure_is_reported_at_exit_even_with_dash_o():
    code = """
        import atexit
        atexit.register(print, "earlier handlers still run")
        import jax, faketools
        faketools.chexify(jax.jit(faketools.assert_tree_all_finite))(float("nan"))
    """
    result = run_code(code, env={"PYTHONOPTIMIZE": "1"}, check=False)
    assert "FAILED" in result.stderr
    assert "AssertionError: assert_tree_all_finite" in result.stderr
    assert result.stdout == "earlier handlers still run\n"
    assert result.returncode == 1


def test_threads_that_share_one_function_get_their_own_verdicts():
    shared = now(jax.jit(finite))

    def failures(x):
        count = 0
        for _ in range(200):
            try:
                shared(x)
            except AssertionError:
                count += 1
        return count

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(failures, [BAD, GOOD])) == [200, 0]


def test_no_other_thread_can_take_the_verdict_of_a_waiting_call():
    def fn(x):
        jax.jit(finite)(x)
        jax.effects_barrier()
        with ThreadPoolExecutor(1) as pool:
            if x is BAD:
                pool.submit(checked, GOOD).result()
            pool.submit(checked.wait_checks).result()
            pool.submit(ft.block_until_chexify_assertions_complete).result()

    checked = now(fn)
    with pytest.raises(AssertionError, match="nan") as caught:
        checked(BAD)
    assert len(caught.traceback) == 1


def test_late_failure_is_not_raised_by_another_threads_call():
    checked = ft.chexify(jax.jit(finite))
    checked(BAD)
    jax.effects_barrier()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(checked, GOOD).result()
        with pytest.raises(AssertionError):
            pool.submit(checked.wait_checks).result()


def test_call_that_raises_leaves_no_failure_for_the_next():
    checked = now(lambda x: int(jax.jit(total)(x)))
    with pytest.raises(ValueError, match="NaN") as caught:
        checked(BAD)
    assert "assert_tree_all_finite" in caught.value.__notes__[0]
    assert checked(GOOD) == 72


def spreads(x):
    return lax.pmean(jnp.log(x), "d") + x


def spreads_in_a_loop(x):
    # The others meet the NaN a turn later, but in an earlier operation.
    turn = lambda y, _: (jnp.log(lax.pmean(y, "d") * 0 + x), None)
    return lax.scan(turn, x, length=3)[0]


def in_a_branch(x):
    return lax.cond(x[0] != 1, jnp.log, lambda x: x, x)


def in_a_while_loop(x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.log(x)), (0, x))[
        1
    ]


@pytest.mark.parametrize(
    "body", [spreads, spreads_in_a_loop, in_a_branch, in_a_while_loop]
)
@pytest.mark.parametrize(
    ("wrap", "kind"), [(jax.checkpoint, AxisType.Auto), (jax.jit, AxisType.Explicit)]
)
def test_nan_is_blamed_on_the_first_operation_and_device(body, wrap, kind):
    with jax.set_mesh(mesh_of((4,), ("d",), kind)):
        mapped = jax.shard_map(body, in_specs=P("d"), out_specs=P("d"))
        checked = now(jax.jit(wrap(mapped)), errors=ft.ChexifyChecks.nan)
        given = lambda *x: jax.device_put(np.array(x, np.float32), P("d"))
        checked(given(1, 2, 3, 4))
        with pytest.raises(checkify.JaxRuntimeError) as caught:
            checked(given(1, 2, -3, 4))
    assert str(caught.value) == (
        "nan generated by primitive: log.\n"
        "First on device cpu:2 (replica 2 of axis 'd')"
    )


def test_nan_born_outside_a_map_names_no_device():
    mapped = jax.pmap(spreads, "d")
    with pytest.raises(checkify.JaxRuntimeError, match=r"log.\nFirst .*replica 1 of"):
        now(mapped, errors=ft.ChexifyChecks.float)(np.array([1, -1, 1, 1.0]))
    with pytest.raises(checkify.JaxRuntimeError, match=r"sqrt.$"):
        now(lambda x: mapped(jnp.sqrt(x)), errors=ft.ChexifyChecks.nan)(-np.ones(4))
