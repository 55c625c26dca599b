"""What only `lockstep` can do. `test_differential.py` holds it to real JAX."""

import pickle
import re
import signal
import subprocess
import sys
import threading
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, shard_map

import faketools
from faketools import CollectiveMismatchError

X = np.arange(4, dtype=np.float32)


@pytest.fixture(autouse=True)
def in_lockstep():
    with faketools.lockstep():
        yield
        assert not [t for t in threading.enumerate() if "replica" in t.name]
        assert run(lambda v: lax.psum(v, "i")).tolist() == [6] * 4


def run(f, x=X):
    return jax.pmap(f, "i")(x)


def on_mesh(f, out_specs=None, **options):
    with faketools.fake_devices(4):
        mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
        spec = jax.P(("a", "b"))
        out_specs = spec if out_specs is None else out_specs
        return shard_map(f, mesh=mesh, in_specs=spec, out_specs=out_specs, **options)(X)


def test_python_sees_this_replicas_value():
    seen = []

    def f(v):
        seen.append(
            (
                float(v),
                int(v),
                v.item(),
                v[None].tolist(),
                np.asarray(v),
                f"{v:.1f}",
                str(v),
            )
        )
        while v < 2:
            v += 1.5
        return v

    assert run(f).tolist() == [3, 2.5, 2, 3]
    assert seen == [(i, i, i, [i], i, f"{i}.0", f"{i}.0") for i in range(4)]


def test_order_is_fixed_even_with_groups():
    order = []

    def f(v):
        order.append(f"a{int(v)}")
        lax.psum(v, "i", axis_index_groups=[[3, 0], [1, 2]])
        order.append(f"b{int(v)}")

    run(f)
    assert order == ["a0", "a1", "a2", "a3", "b0", "b1", "b2", "b3"]


def test_grad_through_a_python_branch():
    f = lambda v: lax.psum(v**3 if v > 1 else v, "i")
    assert run(jax.grad(f)).tolist() == [4, 4, 48, 108]
    assert jax.grad(lambda x: run(f, x).sum())(X).tolist() == [4, 4, 48, 108]


def test_a_value_under_grad_is_shown_and_one_without_can_be_saved():
    shown, saved = [], []
    run(jax.grad(lambda v: shown.append(str(v)) or v))
    assert "primal=3.0" in shown[3]
    run(lambda v: saved.append(pickle.dumps(v)))
    assert pickle.loads(saved[3]) == 3


def gradient_of_replicated_weight(loss):
    return on_mesh(lambda v: jax.grad(loss)(jnp.ones(2), v[0])[:1])


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, v: (w * v if v > 1 else w * w * v).sum(),
        lambda w, v: w[int(v > 1)] * v,
        lambda w, v: lax.pmean(w[0] * v.item(), ("a", "b")),
        lambda w, v: w[0] * v if v > 1 else v,
    ],
)
def test_gradients_of_different_values_are_not_summed(loss):
    with pytest.raises(CollectiveMismatchError, match=r"(?s)for the gradient.*pcast"):
        gradient_of_replicated_weight(loss)


def test_gradients_of_one_value_are_summed_across_branches():
    same = lambda w, v: 2 * w[0] * v**2 if v > 1 else 2 * w[0] * v
    assert gradient_of_replicated_weight(same).tolist() == [28] * 4

    def cast_first(w, v):
        w = lax.pcast(w, ("a", "b"), to="varying")
        return w[0] * v if v > 1 else w[0] * w[0] * v

    assert gradient_of_replicated_weight(cast_first).tolist() == [7] * 4


def test_one_replica_may_solve_alone_under_grad_outside():
    f = lambda v: jnp.linalg.solve(v[None, None], jnp.ones(1))[0] if v == 2 else v
    assert jax.grad(lambda x: run(f, x).sum())(X).tolist() == [1, 1, -0.25, 1]


def test_a_reference_is_refused():
    mesh = jax.make_mesh((1,), ("a",))
    f = shard_map(lambda r: r[...], mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    with pytest.raises(NotImplementedError, match=r"jax\.Ref"):
        f(jax.new_ref(X))


def test_custom_derivative_may_branch_under_grad_outside():
    f = jax.custom_jvp(lambda v: v if v > 1 else -v)
    f.defjvps(lambda t, _, v: 10 * t if v > 1 else t)
    assert jax.grad(lambda x: run(f, x).sum())(X).tolist() == [1, 1, 10, 10]


@pytest.mark.parametrize(
    ("f", "wanted"),
    [
        (lambda v: lax.psum(float(v), "i"), [6] * 4),
        (lambda v: lax.psum(int(v), "i"), [6] * 4),
        (lambda v: lax.psum(bool(v > 1), "i"), [2] * 4),
        (lambda v: lax.psum(1 if v > 2 else 0, "i"), [1] * 4),
        (lambda v: lax.psum(v if v > 1 else 0.0, "i"), [5] * 4),
        (lambda v: lax.pmean(np.asarray(v), "i"), [1.5] * 4),
        (lambda v: lax.pmax(v.item(), "i"), [3] * 4),
        (
            lambda v: lax.psum(float(v), "i", axis_index_groups=[[0], [1, 2, 3]]),
            [0, 6, 6, 6],
        ),
        (
            lambda v: lax.psum(1, "i") if v == 2 else lax.axis_size("i") + 1,
            [5, 5, 4, 5],
        ),
    ],
)
def test_a_value_that_left_jax_is_still_per_replica(f, wanted):
    assert run(f).tolist() == wanted


def test_a_value_that_left_jax_cannot_pass_for_invariant():
    assert on_mesh(lambda v: jnp.full(1, lax.psum(v.item(), "b"))).tolist() == [
        1,
        1,
        5,
        5,
    ]
    with pytest.raises(ValueError, match="differs between replicas"):
        on_mesh(lambda v: jnp.full(1, v.item()), out_specs=jax.P())


def test_a_skipped_collective_is_named_with_its_lines():
    def step(v):
        v = lax.pmax(v, "i") - v
        if v == 1:
            return v
        return lax.psum(jnp.full(64, v), "i")[0]

    with pytest.raises(CollectiveMismatchError) as raised:
        run(step)
    file, line = r"\S*test_lockstep.py", step.__code__.co_firstlineno
    assert re.match(
        "replicas disagree on collective 2 over axis 'i'\n"
        rf"  replicas 0, 1, 3  psum f32\[64\]  {file}:{line + 4} in \S*step\n"
        rf"  replica 2         returned      {file}:{line + 3} in \S*step\n"
        "On real devices this would hang",
        str(raised.value),
    )


@pytest.mark.parametrize(
    ("odd_call", "shown"),
    [
        (lambda v: lax.pmax(v, "i"), r"pmax f32\[\]"),
        (lambda v: lax.psum(v[None], "i"), r"psum f32\[1\]"),
        (lambda v: lax.psum(v.astype(int), "i"), r"psum i32\[\]"),
        (
            lambda v: lax.psum(v, "i", axis_index_groups=[[0, 1], [2, 3]]),
            "psum .*groups",
        ),
    ],
)
def test_another_call_is_a_mismatch(odd_call, shown):
    with pytest.raises(CollectiveMismatchError, match=f"replica 3 +{shown}"):
        run(lambda v: odd_call(v) if v == 3 else lax.psum(v, "i"))


def test_a_mismatch_does_not_wait_for_other_groups():
    def f(v):
        while v > 0:
            lax.psum(v, "i", axis_index_groups=[[0, 1], [2, 3]])

    with pytest.raises(CollectiveMismatchError, match="replica 0 +returned"):
        run(f)


def test_rows_that_never_meet_may_differ():
    f = lambda v: lax.psum(v, "b") if lax.axis_index("a") else lax.pmin(v, "b")
    assert on_mesh(f).tolist() == [0, 0, 5, 5]
    with pytest.raises(CollectiveMismatchError, match=r"replica \(a=1, b=0\) +psum"):
        on_mesh(lambda v: lax.psum(v, "a") if lax.axis_index("a") else lax.pmin(v, "a"))


def test_a_cycle_of_waits_is_a_mismatch():
    def f(v):
        return lax.psum(v, "a" if lax.axis_index("a") == lax.axis_index("b") else "b")

    with pytest.raises(CollectiveMismatchError, match="over axis 'b'"):
        on_mesh(f)


def test_outputs_must_agree():
    with pytest.raises(
        CollectiveMismatchError, match=r"(?s)\['y'\].*replica 3 +returned f32\[1\]"
    ):
        run(lambda v: {"x": v, "y": v[None] if v == 3 else v})
    with pytest.raises(CollectiveMismatchError, match="structure of the output"):
        run(lambda v: [v] if v else v)


def test_an_exception_keeps_its_type_and_frame_and_names_the_replica():
    cleaned = []

    def f(v):
        try:
            return lax.psum(v, "i") if v < 3 else {}["missing"]
        finally:
            cleaned.append(int(v))

    with pytest.raises(KeyError) as raised:
        run(f)
    assert "replica 3 of 4" in raised.value.__notes__
    frame, _ = list(traceback.walk_tb(raised.value.__traceback__))[-1]
    assert jnp.sum(frame.f_locals["v"] * X) == 18  # As a debugger would, afterwards.
    assert sorted(cleaned) == [0, 1, 2, 3]
    with pytest.raises(ZeroDivisionError, match="replica 2 of 4, at a=1, b=0"):
        on_mesh(lambda v: v + 1 / (v.item() - 2))


def test_first_nan_is_found_with_its_replica_and_line():
    def f(v):
        v = jnp.sqrt(1.5 - v)
        return lax.psum(v, "i")

    with (
        jax.debug_nans(),
        pytest.raises(FloatingPointError, match="replica 2 of 4") as raised,
    ):
        run(f)
    assert "jnp.sqrt" in traceback.extract_tb(raised.value.__traceback__)[-1].line


def test_value_assertions_need_no_wrapper():
    def f(v):
        faketools.assert_tree_all_finite(1 / (v - 1))

    with pytest.raises(AssertionError, match="replica 1 of 4"):
        run(f)


def test_ctrl_c_ends_a_replica_that_is_busy():
    def f(v):
        if v == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while True:
                pass
        return lax.psum(v, "i")

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("Only the main thread gets signals.")
    with pytest.raises(KeyboardInterrupt):
        run(f)


def test_settings_of_the_calling_thread_carry_over():
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        assert (
            run(lambda v: lax.psum(v * jnp.ones(()), "i"), np.ones(2)).dtype
            == "float64"
        )
        with pytest.raises(ValueError, match="rank"):
            run(lambda v: jnp.ones(2) + jnp.ones((2, 2)))


def test_many_replicas_and_the_limit():
    assert run(lambda v: lax.psum(v, "i"), np.ones(256)).tolist() == [256] * 256
    with pytest.raises(ValueError, match="at most 2048 replicas"):
        run(abs, np.ones(2049))


SCRIPT = """
import threading, jax, numpy as np, faketools

def step(v):
    doubled = 2 * v
    if jax.lax.axis_index("i") == 2:
        breakpoint()
    return jax.lax.psum(doubled, "i")

with faketools.lockstep():
    for attempt in range(2):
        try:
            print("result", jax.pmap(step, "i")(np.arange(4.0)))
        except BaseException as error:
            print("left with", type(error).__name__, threading.active_count())
"""


def talk_to_pdb(tmp_path, *arguments, typed):
    return subprocess.run(
        [sys.executable, *arguments],
        input=typed,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    ).stdout


def test_pdb_stops_in_one_replica_quits_and_continues(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    output = talk_to_pdb(tmp_path, "train.py", typed="quit\np float(doubled)\nc\n")
    assert re.search(
        r"(?s)left with BdbQuit 1\n.*\(Pdb\) 4.0\n.*result \[12. 12.", output
    )
    assert output.count("train.py(") == 2


@pytest.mark.slow
def test_pytest_pdb_lands_in_the_replica(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import jax, numpy as np, pytest\n"
        "def step(v):\n"
        "    assert v != 2\n"
        "@pytest.mark.lockstep\n"
        "def test_step():\n"
        "    jax.pmap(step)(np.arange(4.0))\n"
    )
    output = talk_to_pdb(
        tmp_path, "-m", "pytest", "--pdb", typed="p float(v) * 21\nc\n"
    )
    assert "(Pdb) 42.0" in output


def test_each_replica_may_use_a_shared_key_once():
    draw = jax.pmap(lambda _, key: jax.random.bits(key), in_axes=(0, None))
    with jax.debug_key_reuse(True):
        first, second = draw(np.ones(2), jax.random.key(0))
    assert first == second


def test_gradient_of_shared_values_sorted_by_each_replicas_keys():
    """Real shard_map is no oracle here: on JAX 0.10 it uses one replica's order."""
    keys = np.array([[0, 1, 2], [2, 0, 1]], np.float32)

    def weighted(keys, values):
        return lax.sort_key_val(keys[0], values)[1] * jnp.array([1.0, 10, 100])

    with faketools.fake_devices(2):
        mesh, rows = jax.sharding.Mesh(jax.devices(), "i"), jax.P("i")
        f = shard_map(weighted, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)
        gradient = jax.grad(lambda values: f(keys, values).sum())(X[:3])
    assert gradient.tolist() == [1 + 100, 10 + 1, 100 + 10]
