"""A user's program, for type checkers. Each `type: ignore` marks a required error."""

# pyright: reportUnnecessaryTypeIgnoreComment=true

import dataclasses
from typing import Generic, TypeVar, assert_type

import jax.numpy as jnp
import numpy as np

import faketools

T = TypeVar("T")


@faketools.dataclass(frozen=True)
class State(faketools.Replaceable):
    step: int = 0
    name: str = dataclasses.field(default="a", metadata={"static": True})


@faketools.dataclass(frozen=True)
class Child(State):
    params: faketools.ArrayTree


@faketools.dataclass
class Box(Generic[T]):
    item: T


@faketools.dataclass(mappable_dataclass=False, kw_only=False)
class Point:
    x: int


child = Child(params={"w": [jnp.ones(2), np.ones(2)], "rate": 0.1, "n": (1, True)})
assert_type(child.replace(step=1), Child)
assert_type(Child.from_tuple(child.to_tuple()), Child)
assert_type(Box(item="a").item, str)
assert_type(Point(1).x, int)

shape: faketools.Shape = (1, 2)
dtype: faketools.ArrayDType = jnp.float32
number: faketools.Numeric = 1.0
old = faketools.warn_deprecated_function(Point, "Box")
assert_type(old(x=1), Point)


class Test(faketools.TestCase):
    @faketools.variants(with_jit=True)
    def test_it(self) -> None:
        self.variant(abs)(1)


def mistakes() -> faketools.Array:
    State(step="one")  # type: ignore[arg-type]
    State(steps=1)  # type: ignore[call-arg]
    Child()  # type: ignore[call-arg]
    Child(params=object())  # type: ignore[arg-type]
    child.step = 2  # type: ignore[misc]
    old(y=1)  # type: ignore[call-arg]
    return 1.0  # type: ignore[return-value]
