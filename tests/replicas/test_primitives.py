"""Every primitive that holds a program or names an axis runs on every engine."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replicas.cases.primitives import BODIES
from replicas.oracle import assert_same, outcome
from support import run_code

import faketools
from faketools._jax import jaxprs

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).uniform(-1, 1, (4, 4)).astype(np.float32)


def by_pmap(body, *_):
    return jax.pmap(body, "i")


def by_shard_map(body, check_vma, unreduced):
    if unreduced:
        return of_parts(body, jax.sharding.UnreducedKind[unreduced])
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    on_block = lambda x: jax.tree.map(lambda y: y[None], body(x[0]))
    specs = {"in_specs": jax.P("i"), "out_specs": jax.P("i")}
    return jax.jit(jax.shard_map(on_block, mesh=mesh, check_vma=check_vma, **specs))


def of_parts(body, kind):
    mesh, parts = (
        jax.make_mesh((4,), ("i",)),
        jax.P(unreduced={"i"}, unreduced_kind=kind),
    )
    make = jax.shard_map(lambda x: x[0], mesh=mesh, out_specs=parts, check_vma=False)
    use = jax.shard_map(body, mesh=mesh, out_specs=jax.P())

    split = jax.NamedSharding(mesh, jax.P("i"))
    return jax.jit(lambda x: use(make(jax.device_put(x, split))))


@contextlib.contextmanager
def lockstep():
    with faketools.fake_devices(4), faketools.lockstep():
        yield


ENGINES = {
    "compiled": (faketools.fake_pmap, by_pmap),
    "uncompiled": (lambda: faketools.fake_pmap(jit_result=False), by_pmap),
    "lockstep": (lockstep, by_shard_map),
    "mesh": (lambda: faketools.fake_mesh(4), by_shard_map),
}


def with_gradient(mapped):
    def loss(x):
        results = mapped(x)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)), results

    return jax.grad(loss, has_aux=True)


def program(name, map_with, *, real=False):
    body = BODIES[name]
    mapped = map_with(body.same_as if real else body, body.check_vma, body.unreduced)
    return with_gradient(mapped) if body.grad else mapped


@functools.cache
def real_outcome(name, flags=()):
    with faketools.fake_devices(4):
        result = outcome(lambda: program(name, by_shard_map, real=True)(X))
    if isinstance(result, Exception):
        raise result
    return result


def check(name, engine, flags=()):
    fake, map_with = ENGINES[engine]
    real = real_outcome(name, flags)
    with fake():
        assert_same(outcome(lambda: program(name, map_with)(X)), real, tolerance=1e-4)


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        (name, engine)
        for name, body in BODIES.items()
        for engine, (_, map_with) in ENGINES.items()
        if map_with is by_shard_map or not body.check_vma  # pmap has no such types.
    ],
)
def test_primitive(name, engine):
    check(name, engine)


UPGRADES = {
    "jax_custom_jvp3": "custom_jvp",
    "jax_custom_vjp3": "custom_vjp",
    "jax_remat3": "checkpoint",
    "jax_scan3": "reversed_scan",
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("flag", [f for f in UPGRADES if f in jax.config.values])
def test_upgrade_flag(flag, engine):
    with jax._src.config.config_states[flag](True):
        check(UPGRADES[flag], engine, (flag,))


LIST_PRIMITIVES = """
    import gc, importlib, inspect, pathlib, re
    import jax
    from jax._src import core
    from jax._src.interpreters import mlir
    from jax._src.lax import parallel

    root = pathlib.Path(jax.__file__).parent
    for folder in "_src", "_src/lax", "_src/lax/control_flow", "_src/state":
        for path in sorted((root / folder).glob("*.py")):
            if re.search(r"^\\w+_p\\b.* = ", path.read_text(), re.MULTILINE):
                parts = path.relative_to(root).with_suffix("").parts
                importlib.import_module(".".join(["jax", *parts]))

    def parameters(primitive):
        tables = mlir._lowerings, *mlir._platform_specific_lowerings.values()
        rules = [table[primitive].rule for table in tables if primitive in table]
        rules += [primitive.abstract_eval, primitive.impl]
        cells = getattr(primitive.abstract_eval, "__closure__", None) or ()
        rules += filter(inspect.isfunction, (cell.cell_contents for cell in cells))
        return {name for rule in rules for name in inspect.signature(rule).parameters}

    telling = re.compile(r".*jaxpr.*|branches|call|callee|_prim|axis_name")
    for each in gc.get_objects():
        if isinstance(each, core.Primitive):
            is_collective = any(each is value for value in vars(parallel).values())
            if is_collective or any(map(telling.fullmatch, parameters(each))):
                print(each.name)
"""
WITHOUT_A_BODY = {
    # Only GPUs run these.
    "cudnn_fusion",
    "dot_product_attention_bwd",
    "dot_product_attention_fwd",
    # `evaluated_jaxpr` binds this, but some versions inline it at once.
    "eval_jaxpr",
    # This never runs: the gradient of `high_level_primitive` makes and transposes it.
    "call_hi_primitive_linearized",
}


def test_every_primitive_of_this_jax_has_a_body():
    listed = set(run_code(LIST_PRIMITIVES).stdout.split())
    assert {"scan", "psum", "ragged_all_to_all", "custom_vjp_call"} <= listed
    covered = set()
    with faketools.fake_devices(4):
        for name, body in BODIES.items():
            for function in (
                by_shard_map(body, body.check_vma, body.unreduced),
                program(name, by_shard_map),
            ):
                jaxpr = jax.make_jaxpr(function)(X)
                covered |= {each.primitive.name for each in jaxprs.equations(jaxpr)}
    assert sorted(listed - covered - WITHOUT_A_BODY) == []
