"""Dataclasses that are pytrees and, by default, mappings.

A class is changed in place and never rebuilt, so `super()`, generics, metaclasses
and `__init_subclass__` behave as they do in any dataclass.
"""

import abc
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar, cast, dataclass_transform, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Format, get_annotations

from faketools._errors import ConstructorError
from faketools._helpers.dataclass_pytree import fields_of, register, stored
from faketools._util.arguments import check_booleans
from faketools._util.signatures import signature_of

_Class = TypeVar("_Class", bound=type)
_Attributes = Mapping[str, object] | None


class Replaceable:
    """Shows type checkers the methods that `dataclass` adds to every class.

    Example:
        >>> @faketools.dataclass(frozen=True)
        ... class State(faketools.Replaceable):
        ...     step: int
        >>> State(step=0).replace(step=1)  # A State, to mypy and pyright too.
        State(step=1)
    """

    __module__ = "faketools"

    __slots__ = ()

    def replace(self, /, **changes: object) -> Self:
        """Constructs a copy with some fields changed; `__post_init__` runs again."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def to_tuple(self) -> tuple[Any, ...]:
        """Returns the fields' values, in the order of their definition."""
        cls: type = type(self)
        return tuple(getattr(self, name) for name in fields_of(cls))

    @classmethod
    def from_tuple(cls, args: Iterable[object]) -> Self:
        """Constructs an instance from values in the order of `to_tuple`.

        Last values that have defaults can be left out. A tuple with more values
        than there are fields also gives each `InitVar`, where it is declared.
        """
        values, fields = tuple(args), fields_of(cast(type, cls))
        names = list(fields)
        if len(values) > len(names):
            known = {*names, *signature_of(cls.__init__).parameters}
            names = [name for name in cls.__dataclass_fields__ if name in known]  # type: ignore[attr-defined]
        if len(values) > len(names):
            raise ConstructorError(
                f"{cls.__name__}.from_tuple got {len(values)} values for {names}."
            )
        given = zip(names, values, strict=False)
        return cls(**{k: v for k, v in given if k not in fields or fields[k].init})


class _MappingMethods:
    """What `mappable_dataclass` copies into a class."""

    def __getitem__(self, key: str) -> object:
        cls: type = type(self)
        if key not in fields_of(cls):
            raise KeyError(key)
        return stored(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(_items(self))

    def __len__(self) -> int:
        return len(_items(self))

    def __contains__(self, key: object) -> bool:
        return key in _items(self)

    def keys(self) -> Iterable[str]:
        return _items(self).keys()

    def values(self) -> Iterable[object]:
        return _items(self).values()

    def items(self) -> Iterable[tuple[str, object]]:
        return _items(self).items()

    def get(self, key: str, default: object = None) -> object:
        return _items(self).get(key, default)

    __reversed__ = None


def _methods_of(source: type) -> dict[str, object]:
    return {
        name: member
        for name, member in vars(source).items()
        if isinstance(member, types.FunctionType | classmethod)
        or name == "__reversed__"
    }


_COMMON_METHODS = _methods_of(Replaceable)
_MAPPING_METHODS = _methods_of(_MappingMethods)


@overload
def dataclass(
    cls: _Class,
    *,
    init: bool = True,
    repr: bool = True,
    eq: bool = True,
    order: bool = False,
    unsafe_hash: bool = False,
    frozen: bool = False,
    kw_only: bool = False,
    mappable_dataclass: bool = True,
) -> _Class: ...
@overload
def dataclass(
    cls: None = None,
    *,
    init: bool = True,
    repr: bool = True,
    eq: bool = True,
    order: bool = False,
    unsafe_hash: bool = False,
    frozen: bool = False,
    kw_only: bool = False,
    mappable_dataclass: bool = True,
) -> Callable[[_Class], _Class]: ...
@dataclass_transform(kw_only_default=True, field_specifiers=(dataclasses.field,))
def dataclass(
    cls: type | None = None,
    *,
    init: bool = True,
    repr: bool = True,
    eq: bool = True,
    order: bool = False,
    unsafe_hash: bool = False,
    frozen: bool = False,
    kw_only: bool = False,
    mappable_dataclass: bool = True,
) -> type | Callable[[type], type]:
    """Makes a dataclass that is a pytree, with `replace`, `to_tuple` and `from_tuple`.

    A field with `metadata={"static": True}` is part of the tree's structure and not
    a leaf. JAX rebuilds an instance without running `__post_init__`.

    Args:
        cls: The class. Leave it out to get a decorator.
        init: Add `__init__`, as in `dataclasses`.
        repr: Add `__repr__`.
        eq: Add `__eq__`.
        order: Add `__lt__` and the other comparisons.
        unsafe_hash: Add `__hash__` even if instances can change.
        frozen: Refuse assignments to fields.
        kw_only: Make all fields keyword-only.
        mappable_dataclass: Also make it a `Mapping` from field names to values, whose
            constructor takes what `dict` takes and so no positional fields.

    Returns:
        The same class, or a decorator.

    Raises:
        TypeError: `cls` is not a class, or an option is not a boolean.
        ValueError: A field is called `replace`, `to_tuple` or `from_tuple`.

    Example:
        >>> @faketools.dataclass
        ... class Point:
        ...     x: float
        ...     y: float
        >>> jax.tree.map(lambda v: 2 * v, Point(x=1, y=2))
        Point(x=2, y=4)
    """
    options = {
        "init": init,
        "repr": repr,
        "eq": eq,
        "order": order,
        "unsafe_hash": unsafe_hash,
        "frozen": frozen,
        "kw_only": kw_only,
    }
    check_booleans("dataclass", **options, mappable_dataclass=mappable_dataclass)

    def decorate(cls: type) -> type:
        if not isinstance(cls, type):
            raise TypeError(f"dataclass can only decorate a class, got {cls!r}.")
        _make_dataclass(cls, options)
        if reserved := sorted(fields_of(cls).keys() & _COMMON_METHODS.keys()):
            raise ValueError(
                f"{cls.__name__} cannot have the fields {reserved}: those names are "
                "disallowed because `dataclass` adds methods with them. Rename them."
            )
        _add_methods(cls, _COMMON_METHODS)
        if not hasattr(cls, "__setstate__"):
            _add_methods(cls, {"__setstate__": _set_state})
        if mappable_dataclass:
            _make_mappable(cls)
        return register_dataclass_type_with_jax_tree_util(cls)

    return decorate if cls is None else decorate(cls)


def mappable_dataclass(cls: _Class) -> _Class:
    """Makes a dataclass a `Mapping` from its field names to their values.

    Its constructor then takes what `dict` takes: keywords, a mapping, or pairs.
    Libraries such as dm-tree need that to rebuild it.

    Args:
        cls: A class made by `dataclasses.dataclass`.

    Returns:
        The same class.

    Raises:
        ValueError: `cls` is not a dataclass.

    Example:
        >>> import dataclasses
        >>> @faketools.mappable_dataclass
        ... @dataclasses.dataclass
        ... class Size:
        ...     rows: int
        >>> dict(Size({"rows": 3}))
        {'rows': 3}
    """
    _check_is_dataclass("mappable_dataclass", cls)
    _make_mappable(cls)
    return cls


def register_dataclass_type_with_jax_tree_util(data_class: _Class) -> _Class:
    """Makes an existing dataclass a pytree, as `dataclass` does, and returns it.

    A class that is already a pytree node keeps the rules that it has.

    Args:
        data_class: A class made by `dataclasses.dataclass`.

    Returns:
        The same class.

    Raises:
        ValueError: `data_class` is not a dataclass.

    Example:
        >>> import dataclasses
        >>> Pair = dataclasses.make_dataclass("Pair", ["a", "b"])
        >>> _ = faketools.register_dataclass_type_with_jax_tree_util(Pair)
        >>> jax.tree.leaves(Pair(1, 2))
        [1, 2]
    """
    _check_is_dataclass("register_dataclass_type_with_jax_tree_util", data_class)
    _Registration(data_class, register).keep("__faketools_pytree__")
    return data_class


class _Registration:
    """Enters a class in a registry, here and wherever it is unpickled.

    cloudpickle sends a class of `__main__` by value, without running its decorator.
    Kept as an attribute of the class, this object goes along and registers it again.
    """

    def __init__(self, cls: type, enter: Callable[[type], object]) -> None:
        self._cls, self._enter = cls, enter
        enter(cls)

    def keep(self, name: str) -> None:
        setattr(self._cls, name, self)

    def __reduce__(self) -> tuple[object, ...]:
        return _Registration, (self._cls, self._enter)


def _check_is_dataclass(function: str, cls: object) -> None:
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        raise ValueError(
            f"{function}: expected a dataclass, got {cls!r}. As a decorator it goes "
            "above @dataclasses.dataclass."
        )


def _make_dataclass(cls: type, options: dict[str, bool]) -> None:
    annotations = get_annotations(cls, format=Format.FORWARDREF)
    for name in annotations.keys() & _MAPPING_METHODS.keys():
        # A field called `values` must not take an inherited method for its default.
        if getattr(cls, name, None) is _MAPPING_METHODS[name]:
            setattr(cls, name, dataclasses.field())
    declared = {
        name: copy.copy(value)
        for name, value in vars(cls).items()
        if isinstance(value, dataclasses.Field)
    }
    try:
        dataclasses.dataclass(cls, **options)
    except TypeError as error:
        if "non-default argument" not in str(error):
            raise
    else:
        return
    # A required field can follow a default only as a keyword.
    for name, field in declared.items():
        setattr(cls, name, field)
    dataclasses.dataclass(cls, **{**options, "kw_only": True})


def _add_methods(cls: type, methods: Mapping[str, object]) -> None:
    """Adds each method that neither `cls` nor a dataclass above it defines."""
    dataclass_bases = [c for c in cls.__mro__ if "__dataclass_fields__" in vars(c)]
    for name, method in methods.items():
        found = [vars(c)[name] for c in (cls, *dataclass_bases) if name in vars(c)]
        # The methods that chex adds to a base know only that base.
        if all(
            str(getattr(each, "__module__", "")).startswith("chex.") for each in found
        ):
            setattr(cls, name, method)
    abc.update_abstractmethods(cls)


def _set_state(
    instance: object, state: _Attributes | tuple[_Attributes, _Attributes]
) -> None:
    """Does what pickle would do without it. Code written for chex calls it."""
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(instance).update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(instance, name, value)


def _make_mappable(cls: Any) -> None:
    _add_methods(cls, _MAPPING_METHODS)
    if not hasattr(cls, "__array__"):
        cls.__array__ = _as_one_object
    if not hasattr(cls, "__class_getitem__"):
        cls.__class_getitem__ = classmethod(types.GenericAlias)
    cls.__init__ = _taking_what_dict_takes(cls.__init__, cls)
    _Registration(cls, _register_mapping).keep("__faketools_mapping__")


def _as_one_object(
    instance: object, dtype: object = None, copy: bool | None = None
) -> NDArray[np.object_]:
    """As NumPy takes a dict. It would see only the keys, and find instances equal."""
    array = np.empty((), object)
    array.fill(instance)
    return array


def _register_mapping(cls: type) -> None:
    Mapping.register(cls)


def _taking_what_dict_takes(
    init: Callable[..., None], cls: type
) -> Callable[..., None]:
    _, *parameters = signature_of(init).parameters.values()
    accepted = {each.name for each in parameters}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    # They are among the mapping's items, so `cls(instance)` passes them.
    computed = {name for name, f in fields_of(cls).items() if not f.init} - accepted

    @functools.wraps(init)
    def __init__(self: object, /, *args: object, **kwargs: object) -> None:
        if args:
            kwargs = _as_keywords(cls, args, kwargs)
        if not accepted.issuperset(kwargs):
            kwargs = {k: v for k, v in kwargs.items() if k not in computed}
            if not takes_any and (unknown := sorted(kwargs.keys() - accepted)):
                raise ConstructorError(
                    f"{cls.__name__}() got unexpected kwargs {unknown}. It takes "
                    f"{[each.name for each in parameters]}."
                )
        init(self, **kwargs)

    return __init__


def _as_keywords(
    cls: type, args: tuple[object, ...], kwargs: dict[str, object]
) -> dict[str, object]:
    first = args[0]
    if len(args) == 1 and not kwargs and isinstance(first, Iterable):
        if isinstance(first, Mapping):
            # Not `dict(first)`: a field called `keys` would hide the method.
            return {key: first[key] for key in first}
        pairs = [None] if hasattr(first, "shape") else list(first)
        if all(_is_named_value(pair) for pair in pairs):
            return dict(pairs)  # type: ignore[arg-type]
    raise ConstructorError(
        f"{cls.__name__} is a mappable dataclass, which doesn't support positional "
        "args. Pass its fields by name or as one mapping, or define it with "
        "mappable_dataclass=False."
    )


def _is_named_value(pair: object) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and type(pair[0]) is str


def _items(instance: object) -> dict[str, object]:
    cls: type = type(instance)
    values = stored(instance)
    return {name: values[name] for name in fields_of(cls) if name in values}
