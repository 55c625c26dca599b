import abc
import copy
import dataclasses
import functools
import pickle
from collections.abc import Mapping
from dataclasses import InitVar, field
from typing import ClassVar, Generic, TypeVar

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import run_code

import faketools
from faketools import dataclass

T = TypeVar("T")


@pytest.fixture(params=[True, False], ids=["mappable", "plain"])
def decorate(request):
    return functools.partial(dataclass, mappable_dataclass=request.param)


def rebuilt(tree):
    return jax.tree.map(lambda leaf: leaf, tree)


@dataclass(frozen=True)
class Layer:
    w: float
    b: float = 0.0
    name: str = field(default="dense", metadata={"static": True})


def test_leaves_are_sorted_by_name_and_have_attribute_paths():
    leaves = jax.tree.leaves_with_path({"top": Layer(w=1.0, b=2.0)})
    paths = [(jax.tree_util.keystr(path), leaf) for path, leaf in leaves]
    assert paths == [("['top'].b", 2.0), ("['top'].w", 1.0)]


def test_transformations():
    layer = Layer(w=2.0, b=1.0)
    assert jax.grad(lambda p: p.w**2 + p.b)(layer) == Layer(w=4.0, b=1.0)
    batched = Layer(w=np.arange(3.0), b=1.0)
    sums = jax.vmap(lambda p: p.w + p.b, in_axes=(Layer(w=0, b=None),))(batched)
    np.testing.assert_array_equal(sums, [1, 2, 3])
    step = lambda p, _: (p.replace(w=p.w + 1), None)
    assert jax.lax.scan(step, layer, length=3)[0] == Layer(w=5.0, b=1.0)


def test_a_static_field_is_structure():
    traced = []
    f = jax.jit(lambda layer: traced.append(layer.name) or layer)
    for w, name in [(1.0, "a"), (2.0, "a"), (3.0, "b")]:
        assert f(Layer(w=w, name=name)) == Layer(w=w, name=name)
    assert traced == ["a", "b"]


@pytest.mark.parametrize("frozen", [False, True])
def test_post_init_runs_once_and_what_it_derived_survives(decorate, frozen):
    @decorate(frozen=frozen)
    class C:
        x: float
        size: int = field(init=False, metadata={"static": True})

        def __post_init__(self):
            derived = {"x": 2 * self.x, "y": self.x + 10, "label": "c", "size": 3}
            vars(self).update(derived)

    c = C(x=1.0)
    for same in (rebuilt(c), jax.jit(lambda c: c)(c), copy.deepcopy(c)):
        assert same == c
        assert vars(same) == {"x": 2.0, "y": 11.0, "label": "c", "size": 3}
    assert jax.tree.map(jnp.add, c, C(x=2.0)).y == 23
    assert jax.jit(lambda c: jnp.zeros(c.size))(c).shape == (3,)


@pytest.mark.parametrize("placeholder", ["label", float, np.dtype(int), object()])
def test_any_leaf_keeps_the_structure(placeholder):
    @dataclass
    class C:
        x: float

        def __post_init__(self):
            self.y, self.label = self.x + 1, "c"

    c = C(x=1.0)
    labels = jax.tree.map(lambda _: placeholder, c)
    assert jax.tree.structure(labels) == jax.tree.structure(c)
    assert vars(jax.tree.map(lambda _, v: v, labels, c)) == vars(c)


def test_a_cached_property_is_no_part_of_the_tree_or_the_mapping():
    @dataclass(frozen=True)
    class C:
        x: float

        @functools.cached_property
        def square(self):
            return self.x**2

    c = C(x=3.0)
    before = jax.tree.structure(c)
    assert c.square == 9
    assert (jax.tree.structure(c), list(c)) == (before, ["x"])
    assert jax.tree.map(lambda v: v + 1, c).square == 16


def test_a_derived_attribute_in_a_slot_survives(decorate):
    class Base:
        __slots__ = ("double",)

    @decorate
    class C(Base):
        x: int

        def __post_init__(self):
            self.double = 2 * self.x

    assert jax.tree.map(lambda v: v + 1, C(x=5)).double == 11


def test_super_and_subclass_hooks(decorate):
    subclasses = []

    @decorate
    class Base:
        x: int

        def __init_subclass__(cls):
            subclasses.append(cls)

        def __post_init__(self):
            self.x += 1

    @decorate
    class Child(Base):
        y: int

        def __post_init__(self):
            super().__post_init__()
            self.y += self.x

    assert rebuilt(Child(x=1, y=1)).to_tuple() == (2, 3)
    assert subclasses == [Child]


def test_init_var_and_class_var(decorate):
    @decorate
    class C:
        kind: ClassVar[str] = "c"
        scale: InitVar[float]
        x: float

        def __post_init__(self, scale):
            self.x *= scale

    c = C(x=2.0, scale=3.0)
    assert jax.jit(lambda c: c)(c).to_tuple() == (6.0,)
    assert c.replace(scale=2.0).x == 12
    assert C.from_tuple((3.0, 2.0)) == c


def test_generics(decorate):
    @decorate
    class Box(Generic[T]):
        x: T

    assert jax.jit(lambda box: Box[int](x=box.x + 1))(Box[int](x=1)) == Box(x=2)
    assert jax.tree.structure(Box[int](x=1)) == jax.tree.structure(Box(x=1))


def test_a_required_field_after_an_inherited_default(decorate):
    @decorate(frozen=True, order=True)
    class Base:
        a: int = 1

    @decorate(frozen=True, order=True)
    class Child(Base):
        b: int
        c: list = field(default_factory=list, repr=False)
        d: int = field(default=4, metadata={"static": True})

    child = Child(b=2)
    assert (child.to_tuple(), jax.tree.leaves(child)) == ((1, 2, [], 4), [1, 2])
    assert Child.from_tuple((5, 6)) == Child(a=5, b=6) > child
    assert repr(child).endswith("Child(a=1, b=2, d=4)")
    with pytest.raises(TypeError, match="'b'"):
        Child()


def test_tuples(decorate):
    @decorate
    class C:
        b: int
        computed: int = field(init=False, default=7)
        a: int = 0

    @decorate
    class D(C):
        pass

    assert C(b=1, a=2).to_tuple() == (1, 7, 2)
    assert D.from_tuple(iter([1, 7, 2])) == D(b=1, a=2)
    with pytest.raises(ValueError, match="got 4 values"):
        C.from_tuple((1, 2, 3, 4))


def test_positional_arguments_and_patterns():
    @dataclass(mappable_dataclass=False)
    class Point:
        x: int
        y: int

    assert not isinstance(Point(1, 2), Mapping)
    match Point(1, 2), Layer(w=3), Layer(w=4):
        case Point(x, y), Layer(w), {"w": by_key}:
            assert (x, y, w, by_key) == (1, 2, 3, 4)
        case _:
            pytest.fail("no match")


def test_mapping():
    layer = Layer(w=1.0)
    items = {"w": 1.0, "b": 0.0, "name": "dense"}
    assert isinstance(layer, Mapping)
    assert {**layer} == dict(layer.items()) == items
    assert list(layer.values()) == list(items.values())
    assert (len(layer), "w" in layer, "v" in layer) == (3, True, False)
    assert (layer.get("w"), layer.get("v", 5)) == (1.0, 5)
    with pytest.raises(KeyError):
        layer["replace"]
    for source in (layer, items, iter(items.items())):
        assert Layer(source) == layer


@pytest.mark.parametrize("error", [TypeError, ValueError])
@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((1.0,), {}, "positional"),
        ((1.0, 2.0), {}, "positional"),
        ((np.ones((2, 2)),), {}, "positional"),
        ((["ab"],), {}, "positional"),
        (({"w": 1},), {"b": 2}, "positional"),
        ((), {"w": 1, "v": 2}, r"unexpected kwargs \['v'\]"),
    ],
)
def test_wrong_calls_of_a_mappable_constructor(error, args, kwargs, message):
    with pytest.raises(error, match=message):
        Layer(*args, **kwargs)


def test_a_mapping_with_a_computed_field_rebuilds_from_its_items():
    @dataclass
    class C:
        x: int
        y: int = field(init=False)

        def __post_init__(self):
            self.y = self.x + 1

    assert C(C(x=1).items()).to_tuple() == (1, 2)


def test_fields_named_like_mapping_methods():
    @dataclass
    class Base:
        keys: int

    @dataclass
    class Child(Base):
        values: int
        items: int = 3

    child = Child(keys=1, values=2)
    assert rebuilt(child).to_tuple() == Child(child).to_tuple() == (1, 2, 3)
    with pytest.raises(TypeError, match="'values'"):
        Child(keys=1)


def test_own_methods_are_kept_and_inherited():
    @dataclass(init=False)
    class Base(faketools.Replaceable, abc.ABC):
        x: int

        def __init__(self, half=0, x=0):
            self.x = x + 2 * half

        def replace(self, **changes):
            return "own"

        def __len__(self):
            return 9

    @dataclass
    class Child(Base, Mapping):
        pass

    assert Base(half=2).x == 4
    assert (Child(x=1).replace(), len(Child(x=1)), Child(x=1)["x"]) == ("own", 9, 1)


def test_options_reach_dataclasses():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Layer(w=1).w = 2
    assert hash(Layer(w=1)) == hash(Layer(w=1))

    @dataclass(eq=False, repr=False, kw_only=True, mappable_dataclass=False)
    class C:
        x: int

    assert C(x=1) != C(x=1) and "x=" not in repr(C(x=1))
    with pytest.raises(TypeError, match="positional"):
        C(1)


def with_field(name, *bases):
    return type("C", bases, {"__annotations__": {name: int}})


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: dataclass(with_field("replace")), ValueError, r"\['replace'\]"),
        (lambda: dataclass(with_field("to_tuple")), ValueError, "disallowed"),
        (lambda: dataclass(with_field("x", Layer)), TypeError, "frozen"),
        (lambda: dataclass(len), TypeError, "only decorate a class"),
        (lambda: dataclass(frozen="no"), TypeError, "True or False"),
        (lambda: faketools.mappable_dataclass(int), ValueError, "expected a dataclass"),
        (
            lambda: faketools.register_dataclass_type_with_jax_tree_util(Layer(w=1)),
            ValueError,
            "expected a dataclass",
        ),
    ],
)
def test_misuse_is_refused(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


@pytest.mark.parametrize("slots", [False, True])
def test_the_parts_work_on_a_standard_dataclass(slots):
    @faketools.mappable_dataclass
    @dataclasses.dataclass(slots=slots, frozen=True)
    class C:
        x: int
        mode: str = field(metadata={"static": True})
        unset: int = field(init=False, compare=False, repr=False)

    c = C({"x": 1, "mode": "a"})
    assert jax.tree.leaves(c) == [c]
    for _ in range(2):
        assert faketools.register_dataclass_type_with_jax_tree_util(C) is C
    assert dict(jax.tree.map(lambda v: v + 1, c)) == {"x": 2, "mode": "a"}


def test_a_class_with_no_fields():
    empty = dataclass(type("Empty", (), {}))()
    assert (jax.tree.leaves(empty), rebuilt(empty), len(empty)) == ([], empty, 0)


def test_pickling_in_this_process():
    layer = Layer(w=1.0, name="a")
    for value in (layer, jax.tree.structure(layer)):
        assert pickle.loads(pickle.dumps(value)) == value


def test_a_class_pickled_by_value_works_in_another_process(tmp_path):
    @dataclass(frozen=True)
    class Local:
        x: float
        mode: str = field(default="a", metadata={"static": True})

    file = tmp_path / "pickled"
    file.write_bytes(cloudpickle.dumps((jax.tree.structure(Local(x=0)), Local(x=1))))
    run_code(
        """
        import collections.abc, pickle, sys, jax

        structure, value = pickle.load(open(sys.argv[1], "rb"))
        assert jax.tree.flatten(value) == ([1], structure)
        assert isinstance(value, collections.abc.Mapping)
        assert dict(structure.unflatten([2]).replace(mode="b")) == {"x": 2, "mode": "b"}
        """,
        file,
    )


def test_numpy_compares_more_than_the_keys():
    @faketools.dataclass
    class Point:
        x: float
        y: float

    a, b = Point(x=1, y=2), Point(x=1, y=3)
    np.testing.assert_array_equal(a, a.replace())
    assert not np.array_equal(a, b)
    with pytest.raises(AssertionError):
        np.testing.assert_array_equal([a, a], [a, b])
    assert np.array([a, b], object).tolist() == [a, b]
