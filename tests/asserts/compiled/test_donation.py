import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import faketools as ft

donating = functools.partial(jax.jit, donate_argnums=0)


def add_one(tree):
    return jax.tree.map(lambda leaf: leaf + 1, tree)


@pytest.fixture
def state():
    return {"mu": jnp.ones(256, jnp.bfloat16), "nu": jnp.ones(256, jnp.bfloat16)}


@pytest.fixture
def lost(failure):
    """Returns the message on which both assertions on donation agree to fail."""

    def message(step, *args):
        other = failure(ft.assert_layout_preserved, step, *args)
        text = failure(ft.assert_donated, step, *args, argnums=0)
        names = [
            [line.split()[0] for line in each.splitlines() if line.startswith("  ")]
            for each in (text, other)
        ]
        assert names[0] == names[1]
        return text

    return message


def test_donated_state_passes_and_is_not_deleted(state):
    step = donating(add_one)
    for function in step, step.lower(state).compile():
        for argnums in 0, -1, [0], (np.int64(0), 0):
            ft.assert_donated(function, state, argnums=argnums)
    ft.assert_donated(step, jax.eval_shape(lambda: state), argnums=0)
    assert not state["mu"].is_deleted()


def test_forgotten(state, failure):
    step = donating(lambda a, b: (add_one(a), add_one(b)))
    other = {"w": jnp.ones((32, 32)), "b": jnp.ones(32)}
    ft.assert_donated(step, state, other, argnums=0)
    assert failure(ft.assert_donated, step, state, other, argnums=(0, 1)) == (
        "assert_donated: 2 of 4 leaves are not reused, which costs 4.1 KiB on each "
        "device\n"
        "  b['w']  f32[32,32]  4.0 KiB  is not donated\n"
        "  b['b']  f32[32]     128 B    is not donated\n"
        "Name the argument in jax.jit's donate_argnums."
    )


def test_unused(lost):
    old, new = jnp.zeros(64), jnp.ones(64)
    assert "is donated but never read" in lost(donating(lambda a, b: 2 * b), old, new)
    kept = donating(lambda a, b: 2 * b, keep_unused=True)
    ft.assert_donated(kept, old, new, argnums=0)


@pytest.mark.parametrize("name", ["mu", "nu"])
@pytest.mark.parametrize("change", [jnp.float32, lambda x: x[:128]])
def test_the_leaf_that_changed_is_named(state, lost, name, change):
    text = lost(donating(lambda s: {**add_one(s), name: change(s[name])}), state)
    assert "1 of 2 leaves" in text
    assert f"s['{name}']  bf16[256]  512 B  returns as " in text


def test_a_changed_leaf_among_results_of_another_structure(state, lost):
    step = donating(lambda s: (s["mu"].sum(), [jnp.float32(s["mu"]), s["nu"] * 2]))
    assert "s['mu']  bf16[256]  512 B  returns as f32[256]" in lost(step, state)


@pytest.fixture(params=[ft.fake_devices, ft.fake_mesh])
def any_line(request):
    with request.param(4):
        yield jax.sharding.Mesh(jax.devices(), "d")


def test_on_a_mesh(any_line, put, lost, failure):
    line = any_line
    state = {"a": put(line, P("d")), "b": put(line, P("d"))}
    ft.assert_donated(donating(add_one), state, argnums=0)
    text = failure(ft.assert_donated, jax.jit(add_one), state, argnums=0)
    assert "costs 64 B on each device" in text
    assert "shares its buffer" in lost(donating(add_one), [state["a"]] * 2)
    places = {"a": jax.NamedSharding(line, P()), "b": state["b"].sharding}
    text = lost(donating(add_one, out_shardings=places), state)
    assert "tree['a']  f32[8,4]  32 B  goes in P('d') on mesh(d=4), returns P()" in text


def aligned(size):
    """Returns zeros that a CPU takes over without a copy."""
    memory = np.zeros(size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size]


@pytest.mark.parametrize(
    "pair",
    [
        lambda x: (x, x),
        lambda x: (x, jnp.copy(x)),
        lambda x: (x, jax.device_put(x, jax.devices()[0])),
        lambda _: (jax.random.key(0),) * 2,
        lambda _: (aligned(64),) * 2,
        lambda _: tuple(map(jax.device_put, [aligned(64)] * 2)),
    ],
)
def test_shared_buffers_fail_if_the_real_call_does(pair):
    a, b = pair(jnp.arange(64.0) + 1)
    step = donating(lambda a, b: (a[None].reshape(a.shape), b), keep_unused=True)
    try:
        ft.assert_donated(step, a, b, argnums=0)
        verdict = "runs"
    except AssertionError as error:
        verdict = str(error)
    assert not any(isinstance(x, jax.Array) and x.is_deleted() for x in (a, b))
    try:
        jax.block_until_ready(step(a, b))
        assert verdict == "runs"
    except (jax.errors.JaxRuntimeError, ValueError):
        assert "shares its buffer with b" in verdict


def test_copies_on_a_mesh_that_share_their_first_buffer(line, lost):
    # No real call here: one that fails on some of its devices hangs the backend.
    x, whole = jnp.arange(4.0) + 1, jax.NamedSharding(line, P())
    state = [jax.device_put(x, whole), jax.device_put(x, whole)]
    assert "shares its buffer" in lost(donating(add_one), state)


def test_two_leaves_of_the_state_share_a_buffer(lost):
    zeros = jnp.zeros(8)
    text = lost(donating(add_one), {"mu": zeros, "nu": zeros})
    assert "tree['nu']  f32[8]  32 B  shares its buffer with tree['mu']" in text


def test_parameters_are_found_among_tokens_statics_and_unused_arguments(failure):
    constant = np.arange(4.0, dtype="f")

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=(2, 3))
    def step(n, unused, lost, kept, ref):
        jax.debug.print("{}", n, ordered=True)
        ref[...] += 1
        return lost.sum(), add_one(kept), constant

    kept = {"empty": jnp.ones(0), "count": 0, "w": jnp.ones(5)}
    args = 1, jnp.ones(2), jnp.ones(3), kept, jax.new_ref(jnp.ones(7))
    ft.assert_donated(step, *args, argnums=(3, 4))
    ft.assert_donated(functools.partial(step, *args[:3]), *args[3:], argnums=0)
    assert "no result is left" in failure(ft.assert_donated, step, *args, argnums=2)
    with pytest.raises(ft.MisuseError, match="argument 0 is static"):
        ft.assert_donated(step, *args, argnums=0)


def test_pmap(four_devices, failure):
    x = jax.pmap(add_one)(np.ones((4, 8), "f"))
    ft.assert_donated(jax.pmap(add_one, donate_argnums=0), x, argnums=0)
    assert "32 B  is not" in failure(ft.assert_donated, jax.pmap(add_one), x, argnums=0)


def test_a_wrapper_that_passes_on_other_arrays_is_refused():
    class Copying:
        __call__ = step = staticmethod(donating(add_one))

        def lower(self, x):
            return self.step.lower(jnp.copy(x))

    with pytest.raises(ft.MisuseError, match=r"args\[0\] does not reach jax.jit"):
        ft.assert_donated(Copying(), jnp.ones(2), argnums=0)


@pytest.mark.parametrize("argnums", [1, -2, (), None, "0", True, 0.0, [0, "a"]])
def test_bad_argnums(argnums):
    with pytest.raises(ft.MisuseError, match="argnums must be"):
        ft.assert_donated(donating(add_one), np.ones(2), argnums=argnums)


def test_options_apply_and_jaxs_warning_is_hidden_only_meanwhile(state):
    step = donating(lambda s: s["mu"].sum() + s["nu"].sum())
    with pytest.raises(KeyError, match="mine"):
        ft.assert_donated(
            step, state, argnums=0, custom_message="mine", exception_type=KeyError
        )
    assert not any("donated" in str(each[1]) for each in warnings.filters)


@pytest.mark.parametrize("fake", [ft.fake_devices, ft.fake_mesh])
def test_a_leaf_that_is_copied_to_the_mesh_first(fake, lost):
    step = donating(lambda w, x: w + x)
    with fake(4):
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), P("d"))
        w, x = jnp.ones(8), jax.device_put(np.ones(8, "f"), rows)
        assert "only that copy is donated" in lost(step, w, x)
        ft.assert_donated(step, jax.device_put(w, rows), x, argnums=0)


def test_a_weak_type_that_changes_is_not_preserved(failure):
    step = donating(lambda total, x: total + x)
    text = failure(ft.assert_layout_preserved, step, jnp.asarray(0.0), jnp.float32(1))
    assert "loses a weak type" in text


@pytest.mark.parametrize("fake", [ft.fake_devices, ft.fake_mesh])
@pytest.mark.parametrize("how", ["assembled", "put again", "put twice"])
def test_leaves_that_share_their_shards(fake, how, failure):
    with fake(4):
        whole = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), P())
        source = jnp.arange(8.0)
        mu = jax.device_put(source, whole)
        if how == "assembled":
            shards = [shard.data for shard in mu.addressable_shards]
            nu = jax.make_array_from_single_device_arrays(mu.shape, whole, shards)
        else:
            nu = jax.device_put(mu if how == "put again" else source, whole)
        text = failure(ft.assert_donated, donating(add_one), [mu, nu], argnums=0)
        assert "shares its buffer" in text


@pytest.mark.fake_mesh(4)
def test_unreduced_gradients_are_judged_in_their_own_shape(lost, failure):
    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "m"))):
        w = jnp.ones((8, 8), out_sharding=P("d", "m"))
        w = jax.reshard(w, P(None, "m", reduced={"d"}))
        x = jnp.ones((4, 8), out_sharding=P("d"))
        gradient = jax.grad(lambda w, x: jnp.sin(x @ w).sum())
        total = jax.jit(gradient)(w, x)
        accumulate = donating(lambda total, w, x: total + gradient(w, x))
        ft.assert_donated(accumulate, total, w, x, argnums=0)
        ft.assert_layout_preserved(accumulate, total, w, x)

        text = lost(donating(lambda total: jax.reshard(total, P("d", "m"))), total)
        assert "128 B  goes in P(None, 'm', unreduced={'d'})" in text
        text = failure(ft.assert_max_memory, accumulate, total, w, x, limit=1)
        assert "P(None, 'm', reduced={'d'})" in text
