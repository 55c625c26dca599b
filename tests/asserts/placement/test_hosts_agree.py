"""`assert_hosts_agree`, and `assert_shards_differ` across hosts, on real processes."""

import argparse
import collections
import dataclasses
import functools
import pathlib
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import faketools as ft
from faketools._asserts.placement import hosts_agree
from faketools._asserts.placement.digests import Summary, array_digest


@dataclasses.dataclass
class Config:
    rate: float = 0.1
    tags: frozenset = frozenset("abcdefgh")
    folder: pathlib.Path = pathlib.Path("/data")


def verdict(check, *args):
    try:
        check(*args)
    except AssertionError as error:
        return f"{type(error).__name__}: {error}"
    return "passed"


def verdicts_on_one_host():
    index = jax.process_index()
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (3, 2)), ("hosts", "local"))

    def spanning(spec, local):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_process_local_data(sharding, np.array(local, "f"))

    agree = functools.partial(verdict, ft.assert_hosts_agree)
    differ = functools.partial(verdict, ft.assert_shards_differ)
    own = spanning(P("hosts"), [index, 1])
    same = {
        "config": Config(),
        "key": jax.random.key(0),
        "w": np.ones(3, "f") if index else jnp.ones(3),
        "copies": spanning(P("local"), [1, np.nan]),
        "own": own,
        "set": {"a", "b", "c", "d"},
        "activation": jax.nn.relu,
    }
    odd = {
        **same,
        "config": Config(rate=0.2 if index == 0 else 0.1),
        "w": np.full(3, index == 2, "f"),
        "copies": spanning(P("local"), [1, index == 1]),
        **({"extra": 1} if index == 1 else {}),
    }
    with ft.fake_jit(), jax.set_mesh(mesh), jax.transfer_guard("disallow"):
        guarded = agree(same)
    return {
        "same": agree(same),
        "guarded": guarded,
        "odd": agree(odd),
        "nothing shared": agree([own, jax.nn.relu]),
        "closure": agree(scaled(2)),
        "empty": agree({}),
        "lock": agree([threading.Lock() if index == 1 else 0]),
        "own batch": differ(own, "hosts"),
        "same batch": differ(spanning(P("hosts"), [index % 2, 1]), "hosts"),
        "same rows": differ(spanning(P("hosts"), [[index % 2, 1]]), 0),
    }


def test_on_three_hosts():
    found, *others = ft.run_on_hosts(verdicts_on_one_host, hosts=3, devices_per_host=2)
    assert others == [found, found]
    assert found["same"] == found["guarded"] == found["own batch"] == "passed"
    headline, *rows = (" ".join(row.split()) for row in found["odd"].splitlines())
    assert headline.endswith("assert_hosts_agree: 4 leaves differ between 3 hosts")
    assert rows[0] == "['config'].rate host 0 differs from hosts 1, 2: 0.2 vs 0.1"
    assert rows[1].startswith(
        "['w'] host 2 differs from hosts 0, 1: f32[3] with digest"
    )
    assert rows[2] == "['extra'] host 1 differs from hosts 0, 2: 1 vs absent"
    assert rows[3].startswith("['copies'] host 1 differs from hosts 0, 2: digest")
    assert rows[3].endswith("in their copy of [1:2] of f32[2]")
    assert found["nothing shared"].startswith("MisuseError: assert_hosts_agree: no two")
    assert found["closure"] == "passed"
    assert "no leaves" in found["empty"]
    assert "on host 1: cannot be looked into" in found["lock"]
    assert "shards 0, 2 are equal" in found["same batch"]
    assert "shards 0, 2 are equal" in found["same rows"]


def models_on_one_host():
    import equinox as eqx
    import optax
    from flax import nnx

    def state(seed, rate):
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.relu)
        return {
            "nnx": model,
            "split": nnx.split(model)[0],
            "optimizer": nnx.Optimizer(model, optax.sgd(rate), wrt=nnx.Param),
            "eqx": eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0)),
        }

    index = jax.process_index()
    cases = state(0, 0.5), state(index, 0.5), state(0, 0.5 + index)
    return [verdict(ft.assert_hosts_agree, case) for case in cases]


@pytest.mark.slow
def test_models_and_optimizers():
    pytest.importorskip("flax.nnx")
    pytest.importorskip("equinox")
    same, seed, rate = ft.run_on_hosts(models_on_one_host)[0]
    assert same == "passed"
    assert "1 leaf differs" in seed
    assert "kernel" in seed
    assert "['optimizer']" in rate
    assert "-1.5 vs -0.5" in rate


def test_one_host_is_refused(devices):
    with pytest.raises(ft.MisuseError, match="only one host.*run_on_hosts"):
        ft.assert_hosts_agree(jnp.ones(2))


def scaled(factor):
    return lambda x: x * factor


@jax.tree_util.register_pytree_node_class
class Labelled:
    def __init__(self, label):
        self.label = label

    def tree_flatten(self):
        return [1], self.label

    tree_unflatten = classmethod(lambda cls, label, _: cls(label))


def cyclic(value):
    space = argparse.Namespace(value=value)
    space.itself = space
    return space


def seeded(value, seed):
    object.__setattr__(value, "seed", seed)
    return value


def subclass(base, **attributes):
    return type("Own", (base,), {"__module__": __name__, **attributes})


@dataclasses.dataclass
class Uncompared:
    seed: int = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pair:
    first: int = 0
    second: int = 1


def module_with(seed):
    module = types.ModuleType("settings")
    module.__file__ = __file__
    return seeded(module, seed)


def with_default(seed):
    with_default.__defaults__ = (seed,)
    return with_default


HOLDERS = [
    Config,
    Pair,
    lambda: Labelled("a"),
    collections.OrderedDict,
    lambda: subclass(dict)(rate=0.1),
    lambda: subclass(dict, __slots__=("seed",))(),
    lambda: subclass(collections.namedtuple("Point", "x"))(1),
    lambda: np.ones(2).view(subclass(np.ndarray)),
    lambda: scaled(2),
    *map(subclass, (list, tuple, set, str, float, collections.UserDict)),
]


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda i: [1, 1.0][i], ""),
        (lambda i: [1, True][i], ""),
        (lambda i: [[], ()][i], ""),
        (lambda i: [None, 0][i], ""),
        (lambda i: f"{'a' * 500}{i}{'a' * 500}", ""),
        (lambda i: {*range(50), 50 + i}, ""),
        (lambda i: np.zeros([(2, 3), (3, 2)][i]), ""),
        (lambda i: np.zeros(2, ["f4", "i4"][i]), ""),
        (lambda i: np.array(["a", i], object), ".tolist()[1]"),
        (lambda i: np.float32(i), ""),
        (lambda i: jax.random.key(i), ""),
        (lambda i: jnp.array(i, jnp.bfloat16), ""),
        (lambda i: [jnp.float32, jnp.bfloat16][i], ""),
        (lambda i: [jax.nn.relu, jax.nn.gelu][i], ""),
        (lambda i: [lambda x: x + 1, lambda x: x - 1][i], ""),
        (lambda i: scaled(i), ".<closure>.factor"),
        (lambda i: jax.jit(scaled(i)), ".__wrapped__.<closure>.factor"),
        (lambda i: functools.partial(max, i), None),
        (lambda i: P(["a", "b"][i]), None),
        (lambda i: jax.tree_util.Partial(scaled(i)), None),
        (lambda i: Config(folder=pathlib.Path(str(i))), None),
        (lambda i: Labelled([None, "a"][i]), ".<static>"),
        (lambda i: np.ma.array([1, 2], mask=[0, i]), ".mask"),
        (cyclic, ".value"),
        *((lambda i, new=new: seeded(new(), i), ".seed") for new in HOLDERS),
        (lambda i: Labelled(seeded(Config(), i)), ".<static>.seed"),
        (Uncompared, ".seed"),
        (lambda i: subclass(object, seed=i), ".seed"),
        (lambda i: subclass(object, seed=i)(), ".seed"),
        (module_with, ".seed"),
        (with_default, ".__defaults__[0][0]"),
        (lambda i: [lambda x: x in (1, 2), lambda x: x in (1, 3)][i], ""),
        (lambda i: Config(collections.OrderedDict.fromkeys(["ab", "ba"][i])), None),
    ],
)
def test_values_that_differ(make, path):
    a, again, b = (Summary(make(i)) for i in (0, 0, 1))
    assert a.root == again.root
    assert not a.unreadable
    rows = hosts_agree._differences(a.nodes | b.nodes, "", {0: a.root, 1: b.root})
    ((found, text),) = rows
    assert path in (found, None)
    left, right = text.removeprefix("host 1 differs from host 0: ").split(" vs ")
    assert left != right


def test_what_cannot_be_read_is_refused_inside_an_object_too():
    ((path, _, problem),) = Summary(Config(x for x in "ab")).unreadable
    assert path == ".rate" and problem.startswith("cannot be looked into")
    assert not Summary(Config(threading.Lock())).unreadable


def test_a_librarys_cache_is_no_difference():
    frozen = pytest.importorskip("flax.core").FrozenDict
    hashed = frozen(a=1)
    hash(hashed)
    assert Summary(hashed).root == Summary(frozen(a=1)).root


def test_a_local_array_counts_by_its_value(line, put):
    value = np.arange(32, dtype="f").reshape(8, 4)
    forms = value, np.asfortranarray(value), put(line, P(None, "d")), put(line, P())
    assert len({Summary(form).root for form in forms}) == 1


def test_unreadable_leaves(line, put):
    gone = put(line, P())
    gone.delete()
    spec = {"in_specs": P("d"), "out_specs": P(), "check_vma": False}
    torn = jax.jit(jax.shard_map(lambda x: x, mesh=line, **spec))(np.arange(4.0))
    tree = [gone, torn, jax.ShapeDtypeStruct((), "f")]
    traced = []
    jax.eval_shape(lambda x: traced.extend(Summary(x).unreadable), 1.0)
    assert "is traced" in traced[0][-1]
    problems = [problem for *_, problem in Summary(tree).unreadable]
    assert [text[:13] for text in problems] == [
        "was deleted, ",
        "has no single",
        "has no values",
    ]


def test_the_padding_of_a_long_double_is_not_compared():
    clean, dirty = (np.full(32, byte, np.uint8).view(np.longdouble) for byte in (0, 7))
    for values in clean, dirty:
        np.add(np.zeros_like(values), 1, out=values)
    assert array_digest(clean) == array_digest(dirty)
    assert array_digest(clean) != array_digest(np.nextafter(clean, 2))
