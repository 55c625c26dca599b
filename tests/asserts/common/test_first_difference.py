"""The two sides of a message never read the same."""

import collections
import dataclasses
import functools

import jax
import numpy as np
import pytest

from faketools._util.first_difference import first_difference

NAMES = [f"option{i}" for i in range(30)]
Config = dataclasses.make_dataclass("Config", NAMES, frozen=True)
Pair = collections.namedtuple("Pair", "left right")
IDENTITY = "two objects that differ only by identity: "


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: object
    config: object = dataclasses.field(metadata={"static": True})


class Plain:
    def __init__(self, value):
        self.value, self.itself = value, self


def config(**changes):
    return Config(**dict.fromkeys(NAMES, 0) | changes)


def scaled(factor):
    return lambda x: x * factor


def structures(*trees):
    return tuple(map(jax.tree.structure, trees))


@pytest.mark.parametrize(
    ("a", "b", "text"),
    [
        (1, 2, "1 vs 2"),
        (1, 1.0, "1 vs 1.0"),
        (config(), config(option15="x"), ".option15: 0 vs 'x'"),
        ({"a": [1, Pair(1, 2)]}, {"a": [1, Pair(1, 3)]}, "['a'][1].right: 2 vs 3"),
        ((1,), (1, 2), "[1]: absent vs 2"),
        ([("tx", 1)], [("tx", 2)], "['tx']: 1 vs 2"),
        (Plain(1), Plain(2), ".value: 1 vs 2"),
        (Plain(1), Plain(1), IDENTITY + "a Plain"),
        ([Plain(1), 1], [Plain(1), 2], "[1]: 1 vs 2"),
        (scaled(2), scaled(3), ".<closure>.factor: 2 vs 3"),
        ([scaled(2)], [scaled(2)], f"[0]: {IDENTITY}scaled.<locals>.<lambda>"),
        (jax.nn.relu, jax.nn.relu6, "relu vs relu6"),
        (functools.partial(max, 1), functools.partial(max, 2), ".args[0]: 1 vs 2"),
        (functools.partial(max), functools.partial(max), IDENTITY + "partial(max)"),
        (type("A", (), {})(), type("A", (), {})(), IDENTITY + "the class A"),
        ([np.ones(2)], [np.zeros(2)], "[0]: f64[2] [1.0, 1.0] vs f64[2] [0.0, 0.0]"),
        (*structures({"a": [1]}, {"a": (1,)}), "['a']: list of 1 vs tuple of 1"),
        (*structures({"a": 1}, {"a": 1, "b": 1}), "['b']: absent vs a leaf"),
        (*structures([None], [1]), "[0]: None vs a leaf"),
        (
            *structures(*({"a": Layer(1, config(option9=n))} for n in (1, 2))),
            "['a'].config.option9: 1 vs 2",
        ),
    ],
)
def test_text(a, b, text):
    assert first_difference(a, b).text() == text


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("x" * 500 + "a" + "x" * 500, "x" * 500 + "b" + "x" * 500),
        (frozenset(range(100)), frozenset(range(101))),
        (lambda x: x + 1, lambda x: x + 2),
        (np.arange(5000), np.where(np.arange(5000) == 2500, 0, np.arange(5000))),
        (collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_sides_that_look_alike_are_told_apart_briefly(a, b):
    found = first_difference(a, b)
    assert found.left != found.right
    assert len(found.text()) < 300


def test_new_optimizer_in_a_graph():
    nnx, optax = pytest.importorskip("flax.nnx"), pytest.importorskip("optax")
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

    def graph(rate):
        return nnx.graphdef(nnx.Optimizer(model, optax.sgd(rate), wrt=nnx.Param))

    same = first_difference(graph(0.1), graph(0.1))
    assert same.by_identity
    assert "['tx']" in same.path
    assert first_difference(graph(0.1), graph(0.5)).text().endswith("-0.1 vs -0.5")
