"""Under fake_mesh an assertion gives the verdict of real devices, or refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding

import faketools as ft

VALUE = np.arange(64, dtype=np.float32).reshape(8, 8)


def grid():
    return Mesh(np.reshape(jax.devices(), (4, 2)), ("a", "b"))


def on(*spec, value=VALUE):
    return jax.device_put(value, NamedSharding(grid(), P(*spec)))


def drifted(by):
    """Each device along "a" holds its own copy, and the last one's is off `by`."""
    return jax.jit(
        jax.shard_map(
            lambda x: x + by * (lax.axis_index("a") == 3),
            mesh=grid(),
            in_specs=P(),
            out_specs=P(),
            check_vma=False,
        )
    )(on())


def by_columns(x):
    return jax.device_put(x, Format(Layout((1, 0)), x.sharding))


def in_one_compilation(step):
    x, jitted = on("a", "b"), jax.jit(lambda x: step(x))
    with ft.assert_max_compiles(1):
        jitted(jitted(jitted(x)))


def in_one_trace(*arguments):
    ft.clear_trace_counter()
    step = jax.jit(ft.assert_max_traces(lambda x: x + 1, n=1))
    for each in arguments:
        step(each)


def without_sync(use):
    x = on("a")
    with ft.assert_no_host_sync():
        use(x + 1)


def donated(step):
    ft.assert_donated(jax.jit(step, donate_argnums=0), on("a", "b"), argnums=0)


def unsplit(x):
    return lax.with_sharding_constraint(x, NamedSharding(grid(), P()))


def restricted(**backends):
    with ft.restrict_backends(**backends):
        jax.jit(lambda x: x + 1)(on("a"))


def lowered_sum():
    return jax.jit(jnp.sum).lower(on("a"))


def lowered_square():
    return jax.jit(jnp.dot).lower(on("a"), on())


# Each has a call that passes on real devices, and one that fails there.
ANSWERED = {
    "values": lambda bad: ft.assert_trees_all_close(on("a", "b") + bad, VALUE),
    "values_of_each_copy": lambda bad: ft.assert_trees_all_equal(drifted(bad), VALUE),
    "finite_copies": lambda bad: ft.assert_tree_all_finite(
        drifted(np.inf if bad else 0)
    ),
    "replicas": lambda bad: ft.assert_replicas_equal(drifted(bad) * 2),
    "shards": lambda bad: ft.assert_shards_differ(on(None if bad else "a") + 1, "a"),
    "sharding": lambda bad: ft.assert_tree_sharding(on("a", "b").sum(bad), P("b")),
    "partitioned": lambda bad: ft.assert_tree_is_partitioned(
        on("a").sum(1 - bad), axes="a"
    ),
    "sharded": lambda bad: ft.assert_tree_is_sharded(
        on("a"), devices=jax.devices()[bad:]
    ),
    "on_device": lambda bad: ft.assert_tree_is_on_device(
        jax.device_put(VALUE, jax.devices()[2 + bad]), device=jax.devices()[2]
    ),
    "on_host": lambda bad: ft.assert_tree_is_on_host(on("a") if bad else VALUE),
    "available": lambda bad: ft.assert_devices_available(8 + bad, "cpu"),
    "layout": lambda bad: ft.assert_layout(
        by_columns(on("a")), Layout((0, 1) if bad else (1, 0))
    ),
    "compiles": lambda bad: in_one_compilation(jnp.transpose if bad else jnp.sin),
    "traces": lambda bad: in_one_trace(on("a"), on("b", value=VALUE[: 8 - 2 * bad])),
    "host_sync": lambda bad: without_sync(np.asarray if bad else jnp.sin),
    "backends": lambda bad: restricted(forbidden=["cpu" if bad else "gpu"]),
    "lowers": lambda bad: ft.assert_lowers_for(
        jnp.linalg.eigvals if bad else jnp.sum, on("a"), platforms="tpu"
    ),
    "unreplicate": lambda bad: ft.assert_trees_all_equal(
        ft.unreplicate(ft.replicate(VALUE)), VALUE + bad
    ),
    "donated": lambda bad: donated(unsplit if bad else jnp.sin),
    "layout_preserved": lambda bad: ft.assert_layout_preserved(
        jax.jit(jnp.sin, donate_argnums=0), by_columns(on("a")) if bad else on("a")
    ),
    "matmul_dtype": lambda bad: ft.assert_matmul_dtype(
        lowered_square(), "bfloat16" if bad else "float32"
    ),
    "collectives": lambda bad: ft.assert_collectives(
        lowered_sum().compile(), all_reduce=1 - bad
    ),
    "memory": lambda bad: ft.assert_max_memory(lowered_sum(), 32 if bad else 200),
}
REFUSED = {
    "portable": lambda: ft.assert_executable_portable(jax.jit(jnp.sum), on("a")),
    "reload": lambda: ft.reload_executable(lowered_sum().compile(), jax.devices()),
}


def verdict(check, *args):
    try:
        check(*args)
    except ft.MisuseError as error:
        return f"refused: {error}"
    except (AssertionError, ft.RestrictedBackendError):
        return "failed"
    return "passed"


@pytest.mark.parametrize("name", ANSWERED)
def test_gives_the_verdict_of_real_devices(name):
    for fake in ft.fake_devices, ft.fake_mesh:
        with fake(8):
            verdicts = [verdict(ANSWERED[name], bad) for bad in (0, 1)]
            assert verdicts == ["passed", "failed"]


@pytest.mark.parametrize("name", REFUSED)
def test_refuses_and_names_the_fake_to_use(name):
    with ft.fake_mesh(8), pytest.raises(ValueError, match="fake_devices"):
        REFUSED[name]()
