"""More pmap programs, with the conventions of `pmap_basics.py`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from replicas.cases.pmap_basics import (
    PAIRS,
    TRIPLES,
    UNEVEN,
    calls_made,
    floats,
    ints,
    ring,
    run,
    uneven_sum,
    with_cotangent,
)


def case_documented_examples():
    def f(x):
        grouped = lax.psum(x, "i", axis_index_groups=[[0, 1], [2, 3]])
        return grouped, lax.ppermute(x + 1, "i", [(0, 1), (1, 2), (2, 3)])

    return run(f, jnp.arange(4))


def case_every_dtype_moves():
    def f(x):
        return (
            lax.ppermute(x, "i", [(0, 2), (3, 0)]),
            lax.all_gather(x, "i", axis_index_groups=PAIRS),
            lax.all_to_all(x, "i", 0, 0),
        )

    dtypes = "bool", "uint8", "complex64", "float8_e4m3fn"
    return run(f, [(ints(4, 4) % 3).astype(dtype) for dtype in dtypes])


def case_every_dtype_reduces():
    def f(x, z):
        return [
            (lax.psum((x, z), "i", **groups), lax.pmax(x, "i", **groups))
            for groups in ({}, {"axis_index_groups": UNEVEN})
        ]

    small = ints(4, 3) % 3
    dtypes = "bool", "int4", "uint8", "float8_e4m3fn", "bfloat16", "float16"
    return run(f, [small.astype(dtype) for dtype in dtypes], small * (1 + 2j))


def case_narrow_floats_round_as_on_devices():
    def f(x):
        return lax.psum(x, "i"), lax.psum(x, "i", axis_index_groups=[[0, 1, 2, 3]])

    x = [jnp.array([2048, 1, 1, 1], "float16"), jnp.array([256, 1, 1, 1], "bfloat16")]
    return jax.tree.map(lambda total: total.astype(int), run(f, x))


def case_keys_move():
    def f(key):
        return (
            lax.ppermute(key, "i", [(0, 1)]),
            lax.all_gather(key, "i", tiled=True, axis_index_groups=PAIRS),
            lax.cond(lax.axis_index("i") > 1, lambda: key[0], lambda: key[1]),
        )

    return run(f, jax.random.split(jax.random.key(0), (4, 2)))


def case_rbg_keys_in_loops_and_samplers():
    def f(key):
        def step(key, _):
            key, used = jax.random.split(key)
            return key, jax.random.normal(used)

        return lax.scan(step, key, length=2)[1], jax.random.gamma(key, 2.0)

    return run(f, jax.random.split(jax.random.key(3, impl="unsafe_rbg"), 3))


def case_psum_scatter_groups():
    def f(x):
        tiled = lax.psum_scatter(
            x, "i", scatter_dimension=1, tiled=True, axis_index_groups=TRIPLES
        )
        return tiled, lax.psum_scatter(x, "i", axis_index_groups=TRIPLES)

    return run(f, floats(6, 3, 6))


def case_grad_of_uneven_groups_and_partial_permutation():
    def f(x):
        moved = lax.ppermute(x, "i", [(0, 3), (1, 0)])
        return uneven_sum(moved * lax.psum(x**2, "i", axis_index_groups=UNEVEN))

    x = floats(4, 2)
    return run(jax.grad(f), x), jax.grad(lambda x: uneven_sum(run(f, x)))(x)


def case_empty_values_and_results():
    x = jnp.zeros((4, 0))
    return run(lambda x: (lax.psum(x, "i"), 1, 2.5), x), run(lambda x: None, x)


def case_while_guarded_by_cond_ends():
    """For a value that is not positive, the loop would never end."""

    def f(x):
        double = lambda: lax.while_loop(lambda v: v < 100, lambda v: 2 * v, x)
        return lax.cond(x > 0, double, lambda: x)

    return run(f, np.array([3, 0, -1, 70]))


def case_nested_loops_of_different_lengths_with_callbacks():
    def f(record, x):
        def outer(v):
            def inner(i, _):
                jax.debug.callback(record, 100 * x + 10 * v + i)

            lax.fori_loop(0, v, inner, None)
            return v - 1

        return lax.while_loop(lambda v: v > 0, outer, x)

    return calls_made(f, np.array([2, 0, 3, 1]))


def case_pure_callback_only_in_branch_taken():
    def f(record, x):
        def host(x):
            record(x)
            return x

        return lax.cond(x > 1, lambda: jax.pure_callback(host, x, x), lambda: x)

    return calls_made(f, jnp.arange(4))


def case_pure_callback_of_shared_value():
    def f(record, _, shared):
        return jax.pure_callback(lambda x: record(x) or x, shared, shared)

    return calls_made(f, ints(3), ints(2), in_axes=(0, None))


def case_ordered_io_callback():
    def f(record, x):
        io_callback(record, None, x, ordered=True)
        return x

    return calls_made(f, ints(4))


def case_callback_in_while_under_jvp_outside():
    calls = []

    def f(x):
        def turn(v):
            jax.debug.callback(lambda v: calls.append(float(v)), v)
            return 2 * v

        return lax.while_loop(lambda v: v < 4, turn, x)

    x = jnp.array([1.0, 3.0])
    out = jax.block_until_ready(jax.jvp(jax.pmap(f), (x,), (x,)))
    jax.effects_barrier()
    return out, sorted(calls)


def case_collective_under_mapped_predicate_that_agrees():
    def f(step, x):
        synced = lax.cond(step % 2 == 0, lambda: lax.pmean(x, "i"), lambda: x)
        return lax.fori_loop(
            0, step, lambda _, v: lax.ppermute(v, "i", ring(4)), synced
        )

    return [run(f, np.full(4, step), floats(4, 2)) for step in (1, 2)]


def case_groups_take_different_branches():
    def f(x):
        total = lambda: lax.psum(x, "i", axis_index_groups=PAIRS)
        return lax.cond(lax.axis_index("i") % 3 == 0, total, lambda: -x)

    return run(f, ints(4))


def case_scan_reversed_with_shared_and_mapped_rows():
    def f(x, rows):
        def step(carry, row):
            count, total = carry
            return (count + 1, total + row[0] * row[1]), (count, lax.psum(total, "i"))

        return lax.scan(step, (0, 0), (x, rows), reverse=True, unroll=2)

    return run(f, ints(4, 3), ints(3, seed=1), in_axes=(0, None))


def case_custom_vmap_rule_stays_unused():
    double = jax.custom_batching.custom_vmap(lambda x: 2 * x)
    double.def_vmap(lambda size, batched, x: (100 * x, batched[0]))
    return run(double, floats(4))


def case_custom_jvp_with_collective_in_rule():
    f = jax.custom_jvp(jnp.sin)
    f.defjvps(lambda t, _, x: lax.ppermute(t, "i", ring(4)) * x)
    g, x = jax.pmap(f, "i"), floats(4)
    return jax.jvp(g, (x,), (floats(4, seed=1),)), jax.grad(lambda x: uneven_sum(g(x)))(
        x
    )


def case_relu_and_stopped_pmax_under_grad_outside():
    def f(x):
        return jax.nn.relu(x - lax.pmax(lax.stop_gradient(x), "i") / 2)

    return jax.grad(lambda x: uneven_sum(run(f, x)))(floats(4, 2))


def case_unmapped_output_shares_its_cotangent():
    clip = with_cotangent(lambda g: jnp.clip(g, -0.3, 0.3))
    f = jax.pmap(lambda x: clip(lax.psum(x, "i")), "i", out_axes=None)
    return jax.grad(lambda x: uneven_sum(f(x)))(floats(4, 3))


def case_remat_and_scan_around_pmap():
    f = jax.pmap(lambda x: jnp.sin(x) * lax.psum(x, "i"), "i")

    def loss(x):
        return uneven_sum(
            lax.scan(lambda c, _: (jax.checkpoint(f)(c), None), x, length=2)[0]
        )

    return jax.grad(loss)(floats(4) / 4)


def case_linear_solve_with_collectives():
    def solve(b):
        matvec = lambda v: 3 * v + lax.pmean(v, "i")
        inverse = lambda _, b: (b - lax.pmean(b, "i") / 4) / 3
        return lax.custom_linear_solve(matvec, b, inverse, symmetric=True)

    return jax.value_and_grad(lambda b: uneven_sum(run(solve, b) ** 2))(floats(4))


def case_linear_algebra_and_platform_dependent_code():
    def f(a):
        own = lax.platform_dependent(a, tpu=jnp.sin, default=jnp.abs)
        return jnp.linalg.solve(a @ a.T + 9 * jnp.eye(2), own[0])

    return run(f, floats(3, 2, 2))


def case_collective_over_outer_vmap_axis():
    f = jax.pmap(lambda x: (lax.psum(x, ("i", "j")), lax.axis_index("j") + x), "i")
    return jax.vmap(f, axis_name="j")(ints(3, 4))


def case_reference_written_in_branch_and_loop():
    def f(x):
        total = jax.new_ref(0.0)

        def add(*_):
            total[...] += x

        lax.cond(x > 0, add, lambda: None)
        lax.fori_loop(0, 2, add, None)
        return jax.freeze(total)

    return run(f, np.array([1, -2, 3], np.float32))


def case_body_sees_a_manual_mesh():
    def f(x):
        mesh = jax.sharding.get_abstract_mesh()
        return lax.with_sharding_constraint(x, jax.P()), len(mesh.manual_axes)

    return run(f, floats(4))


def case_weak_output_and_python_scalar_argument():
    out = run(lambda x, s: (x, s), jnp.full(4, 1.5), 2.0, in_axes=(0, None))
    return [leaf * jnp.ones((), "float16") for leaf in out]


def case_lower_and_compile():
    f, x = jax.pmap(lambda x, y: lax.psum(x, "i") - y, "i"), floats(4, 2)
    abstract = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return f.lower(x, y=x).compile()(x, y=x), f.lower(abstract, x).compile()(x, x)


def case_eval_shape():
    return jax.eval_shape(
        lambda x: run(lambda x: lax.all_gather(x, "i"), x), ints(4, 2)
    ).shape


def case_trace_once_freezes_closure():
    scale = [1]
    f = jax.pmap(lambda x: x * scale[0])
    first = f(ints(4))
    scale[0] = 2
    return first, f(ints(4))


def case_rejects_sizes_that_differ():
    return run(jnp.add, floats(4), floats(8))


def case_rejects_second_argument_of_rank_zero():
    return run(jnp.add, floats(4), jnp.float32(1))


def case_rejects_no_replicas():
    return run(jnp.sin, floats(4)[:0])


def case_rejects_out_axes_out_of_range():
    return run(jnp.sin, floats(4), out_axes=1)


def case_rejects_out_axes_that_are_no_prefix():
    return run(lambda x: (x, x), floats(4), out_axes=(0, 0, 0))


def case_rejects_string_result():
    return run(lambda x: "done", floats(4))


def case_rejects_unknown_backend():
    return run(jnp.sin, floats(4), backend="abacus")


def case_rejects_too_few_devices():
    return run(jnp.sin, floats(4), devices=jax.devices()[:1])


def case_rejects_argument_committed_to_one_device():
    return run(jnp.sin, jax.device_put(floats(4), jax.devices()[0]))


def case_rejects_overlapping_groups():
    return run(lambda x: lax.pmax(x, "i", axis_index_groups=[[0, 1], [1, 2]]), ints(4))


def case_rejects_groups_with_too_many_replicas():
    return run(lambda x: lax.psum(x, "i", axis_index_groups=TRIPLES), ints(4))


def case_rejects_all_gather_in_uneven_groups():
    return run(lambda x: lax.all_gather(x, "i", axis_index_groups=UNEVEN), ints(4))


def case_rejects_ppermute_out_of_range():
    return run(lambda x: lax.ppermute(x, "i", [(0, 5)]), ints(4))


def case_checkpoint_policy_around_pmap():
    def body(x, w):
        kept = checkpoint_name(jnp.exp(x * w), "kept")
        return jnp.tanh(3 * kept) * lax.pmean(jnp.sin(x), "i")

    def saved_and_gradients(policy):
        mapped = jax.pmap(body, "i", in_axes=(0, None))
        y, pull_back = jax.vjp(jax.checkpoint(mapped, policy=policy), x, x[0])
        return len(jax.tree.leaves(pull_back)), pull_back(y)

    x, policies = floats(4, 3), jax.checkpoint_policies
    named = policies.save_only_these_names("kept")
    return [saved_and_gradients(each) for each in (named, policies.nothing_saveable)]


def case_values_gathered_in_groups_meet_other_values():
    def f(x, shared):
        halves, odd_even, mixed = (
            lax.all_gather(x, "i", axis_index_groups=groups)
            for groups in ([[0, 1], [2, 3]], [[0, 2], [1, 3]], PAIRS)
        )
        carried = lax.scan(lambda c, y: (c + halves * y, c), mixed, odd_even)
        again = lax.psum(mixed * shared, "i", axis_index_groups=[[0, 1], [2, 3]])
        first = lax.cond(halves.sum() > 0, lambda: mixed, lambda: odd_even + x)
        return halves @ x, halves * odd_even * mixed, carried, again, first

    return run(f, floats(4, 3), floats(3), in_axes=(0, None))


def case_shifts_in_both_directions():
    pairs = ring(4, -1), ring(4, 2), ring(4)[:3], ring(4, -1)[1:], ring(4, 2)[2:], []
    return run(lambda x: [lax.ppermute(x, "i", perm) for perm in pairs], ints(4, 2))


def case_rejects_pmax_of_complex():
    return run(lambda x: lax.pmax(x, "i"), floats(4) * 1j)


def case_rejects_grad_of_pmax_outside():
    return jax.grad(lambda x: run(lambda x: lax.pmax(x, "i"), x).sum())(floats(4))


def case_rejects_jvp_of_custom_vjp_outside():
    x = floats(4)
    return jax.jvp(jax.pmap(with_cotangent(jnp.sin)), (x,), (x,))


def case_rejects_other_mesh():
    with jax.set_mesh(jax.make_mesh((1,), ("j",))):
        return run(jnp.sin, np.ones(4))


def case_rejects_traced_branch():
    return run(lambda x: x if x > 0 else -x, floats(4))


def case_rejects_nan_when_debugging():
    with jax.debug_nans():
        return run(jnp.log, np.array([1, -1], np.float32))


def case_branch_not_taken_never_sees_bad_input():
    """LAPACK's SVD does not return if an entry is infinite."""

    def f(matrix):
        return lax.cond(
            jnp.isfinite(matrix).all(),
            lambda: jnp.linalg.svd(matrix)[1],
            lambda: jnp.zeros(3),
        )

    return run(f, floats(2, 3, 3).at[0, 0, 0].set(jnp.inf))


def case_batching_rule_of_a_library_stays_unused():
    reverse = Primitive("reverse")
    reverse.def_impl(jnp.flip)
    reverse.def_abstract_eval(lambda x: x)
    mlir.register_lowering(reverse, mlir.lower_fun(jnp.flip, multiple_results=False))
    batching.defvectorized(reverse)  # Wrong: it would reverse the batch too.
    return run(reverse.bind, ints(2, 3))


def case_compile_time_eval():
    def f(x):
        with jax.ensure_compile_time_eval():
            size = int(jax.nn.relu(jnp.arange(3)).sum())
            total = lax.psum(x, "i")
        return jnp.full(size, total)

    return run(f, ints(2))


def case_tokens():
    return run(lambda x: (lax.after_all(lax.create_token()), x)[1], ints(2))


def case_key_reuse_check_passes():
    def f(key):
        first, second = jax.random.split(key)
        return jax.random.bits(first), second

    with jax.debug_key_reuse(True):
        bits, keys = run(f, jax.random.split(jax.random.key(0)))
        return bits, run(jax.random.bits, keys)


def case_rejects_reused_key():
    with jax.debug_key_reuse(True):
        keys = jax.random.split(jax.random.key(0))
        return run(lambda key: jax.random.bits(key) + jax.random.bits(key), keys)


def case_grad_outside_with_donation():
    return jax.grad(lambda x: run(lambda x: x * x, x, donate_argnums=0).sum())(
        floats(2, 3)
    )


def case_rejects_axis_name_that_is_no_string():
    return jax.pmap(abs, axis_name=1)(ints(2))


def case_rejects_empty_all_gather():
    return run(lambda x: lax.all_gather(x, "i", tiled=True), jnp.zeros((2, 0)))


def case_rejects_empty_psum_scatter():
    return run(lambda x: lax.psum_scatter(x, "i", tiled=True), jnp.zeros((2, 0)))
