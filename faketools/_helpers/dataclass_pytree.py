"""How a dataclass is taken apart and rebuilt as a pytree.

Rebuilding never runs `__init__` or `__post_init__`, since JAX fills trees with
placeholders and tracers. So whatever those stored travels in the tree.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import types
from collections.abc import Iterable
from typing import NamedTuple, cast

import jax
import numpy as np

# An attribute that is not a field and holds one of these is static: jit could not
# take it as a leaf.
_LABELS = (str, bytes, enum.Enum, np.dtype, type)
# Names the attributes that got a label from `tree.map`, and so must stay leaves.
_MAPPED = "__faketools_mapped__"
# `C[int](...)` sets `__orig_class__` on the instance.
_BOOKKEEPING = {_MAPPED, "__orig_class__"}

# The names of the children, and the static attributes with their values.
_Structure = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]


class _Roles(NamedTuple):
    """What each stored attribute is. Sorted, which gives chex's order of leaves."""

    children: tuple[str, ...]
    static: tuple[str, ...]
    derived: tuple[str, ...]


def register(cls: type) -> None:
    """Makes `cls` a pytree node, unless it is one already."""
    with contextlib.suppress(ValueError):
        jax.tree_util.register_pytree_with_keys(
            cls, _flatten_with_keys, functools.partial(_unflatten, cls), _flatten
        )


def stored(instance: object) -> dict[str, object]:
    """Returns the attributes that `instance` itself holds. Do not change them."""
    attributes = getattr(instance, "__dict__", {})
    cls: type = type(instance)
    if slots := _slots(cls):
        filled = (name for name in slots if hasattr(instance, name))
        return attributes | {name: getattr(instance, name) for name in filled}
    return attributes


@functools.cache
def fields_of(cls: type) -> dict[str, dataclasses.Field[object]]:
    return {field.name: field for field in dataclasses.fields(cls)}


@functools.cache
def _slots(cls: type) -> tuple[str, ...]:
    return tuple(
        name
        for name, member in inspect.getmembers_static(cls)
        if isinstance(member, types.MemberDescriptorType)
        and "__slots__" in vars(member.__objclass__)
    )


@functools.cache
def _roles(cls: type, names: tuple[str, ...]) -> _Roles:
    fields = fields_of(cls)
    static = {name for name in fields if fields[name].metadata.get("static")}
    derived = {
        name
        for name in names
        if name not in fields and name not in _BOOKKEEPING and not _is_cache(cls, name)
    }
    return _Roles(
        children=tuple(sorted((fields.keys() - static).intersection(names) | derived)),
        static=tuple(sorted(static.intersection(names))),
        derived=tuple(sorted(derived)),
    )


def _is_cache(cls: type, name: str) -> bool:
    """Whether `name` is kept by `functools.cached_property` or its like."""
    if name in _slots(cls):
        return False
    attribute = inspect.getattr_static(cls, name, None)
    return hasattr(type(attribute), "__get__") and not inspect.isfunction(attribute)


def _flatten(instance: object) -> tuple[list[object], _Structure]:
    values = stored(instance)
    cls: type = type(instance)
    children, static, derived = _roles(cls, tuple(values))
    if derived:
        mapped = cast(tuple[str, ...], values.get(_MAPPED, ()))
        labels = [name for name in _labels(values, derived) if name not in mapped]
        children = tuple(name for name in children if name not in labels)
        static = (*static, *labels)
    constants = tuple([(name, values[name]) for name in static]) if static else ()
    return [values[name] for name in children], (children, constants)


def _flatten_with_keys(
    instance: object,
) -> tuple[list[tuple[jax.tree_util.GetAttrKey, object]], _Structure]:
    children, structure = _flatten(instance)
    keys = map(jax.tree_util.GetAttrKey, structure[0])
    return list(zip(keys, children, strict=True)), structure


def _unflatten(cls: type, structure: _Structure, children: Iterable[object]) -> object:
    names, constants = structure
    values = dict(zip(names, children, strict=True))
    derived = _roles(cls, names).derived
    if derived and (mapped := _labels(values, derived)):
        values[_MAPPED] = mapped
    values.update(constants)
    instance: object = cls.__new__(cls)  # type: ignore[call-overload]
    for name in _slots(cls):
        if name in values:
            object.__setattr__(instance, name, values.pop(name))
    if values:
        vars(instance).update({n: values[n] for n in _in_order(cls, tuple(values))})
    return instance


@functools.cache
def _in_order(cls: type, names: tuple[str, ...]) -> tuple[str, ...]:
    """The fields come first and as they are defined, as `__init__` sets them."""
    fields = fields_of(cls)
    return *(n for n in fields if n in names), *(n for n in names if n not in fields)


def _labels(values: dict[str, object], names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if isinstance(values[name], _LABELS))
