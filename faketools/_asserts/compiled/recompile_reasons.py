"""Says what changed between two compilations of one function."""

import re
from collections.abc import Iterator, Sequence
from typing import cast

from jax.core import ShapedArray
from jax.experimental.layout import Layout
from jax.tree_util import PyTreeDef

from faketools._asserts.placement.sharding_text import (
    layout_text,
    mesh_text,
    place_text,
    sharding_text,
    spec_text,
)
from faketools._jax.compiled.compile_events import Argument, Compilation, own_change
from faketools._jax.compiled.traced_functions import Function
from faketools._util.first_difference import Difference, equal, first_difference
from faketools._util.text import array_name, brief, device_names, dtype_name

_NEW_FUNCTION = (
    "a new function object was made each time; make it, and jit it, only once"
)
_NO_CHANGE = (
    "no argument changed; JAX's caches were cleared, or bypassed by AOT options"
)


def changes(new: Compilation, earlier: Sequence[Compilation]) -> list[str]:
    """Returns how `new` differs from the most similar of the `earlier` ones."""
    if new.arguments is None:
        return ["compiled again"]
    same = [old for old in earlier if same_function(old, new)]
    nearest = min(reversed(same or earlier), key=lambda old: _distance(old, new))
    found = _call_changes(nearest, new) or list(_surrounding_changes(nearest, new))
    return (found or [_NO_CHANGE]) if same else [_NEW_FUNCTION, *found]


def same_function(old: Compilation, new: Compilation) -> bool:
    # Python has one plain weak reference to an object, which is kept here.
    a, b = old.function, new.function
    return a is not None and b is not None and a.reference is b.reference


def _distance(old: Compilation, new: Compilation) -> tuple[int, int]:
    return len(_call_changes(old, new)), len(list(_surrounding_changes(old, new)))


def _equal(a: object, b: object) -> bool:
    return type(a) is type(b) and equal(a, b)


def _call_changes(old: Compilation, new: Compilation) -> list[str]:
    found: list[str] = []
    if old.function and new.function:
        found += _static_changes(old.function.statics, new.function.statics)
        found += _structure_changes(old.function.structures, new.function.structures)
        found += _keyword_changes(old.function, new.function)
    before, after = old.arguments or {}, new.arguments or {}
    for name in after:
        if name in before:
            found += _argument_changes(name, before[name], after[name])
    return found


def _changed(what: str, old: object, new: object) -> str:
    return f"{what} changed: {old} -> {new}"


def _changed_at(what: str, found: Difference) -> str:
    return f"{what} changed{' at ' if found.path else ': '}{found.text(' -> ')}"


def _told_apart(old: object, new: object) -> tuple[str, str]:
    if brief(old) != brief(new):
        return brief(old), brief(new)
    found = first_difference(old, new)
    right = "another object that looks the same" if found.by_identity else found.right
    return f"{found.path} {found.left}".strip(), right


def _value_change(what: str, old: object, new: object) -> str | None:
    if _equal(old, new):
        return None
    if type(new).__name__.endswith("Jaxpr"):  # The body of a scan, cond or the like.
        return (
            "its body was traced again: for other inputs, or as a new function object"
        )
    found = first_difference(old, new)
    if found.by_identity and not found.path and not callable(new):
        return (
            f"{what} changed: a new {type(new).__name__}, which is equal only to itself"
        )
    return _changed_at(what, found)


def _static_changes(old: dict[str, object], new: dict[str, object]) -> Iterator[str]:
    for name in {**old, **new}:
        what = f"static value {name}"
        if name not in old or name not in new:
            values = (brief(d[name]) if name in d else "not passed" for d in (old, new))
            yield _changed(what, *values)
        elif change := _value_change(what, old[name], new[name]):
            yield change


def _structure_changes(
    old: dict[str, PyTreeDef], new: dict[str, PyTreeDef]
) -> Iterator[str]:
    for name in {**old, **new}:
        if name not in old or name not in new:
            yield f"{name} is {'now' if name in new else 'no longer'} passed"
        elif not _equal(old[name], new[name]):
            yield _structure_change(name, old[name], new[name])


def _keyword_changes(old: Function, new: Function) -> Iterator[str]:
    for name in {**new.statics, **new.structures}:
        was_passed = name in old.statics or name in old.structures
        if was_passed and (name in old.keywords) != (name in new.keywords):
            how = "keyword" if name in new.keywords else "position"
            yield f"{name} is now passed by {how}"


def _structure_change(name: str, old: PyTreeDef, new: PyTreeDef) -> str:
    """Describes the first node at which two unequal tree structures differ."""
    (old_type, old_data), (new_type, new_data) = (
        tree.node_data() or (type(None), None) for tree in (old, new)
    )
    if old_type is new_type and len(old.children()) == len(new.children()):
        if _equal(old_data, new_data):
            for a, b in zip(old.children(), new.children(), strict=True):
                if not _equal(a, b):
                    return _structure_change(name, a, b)
        elif old_type is not dict:
            what = f"static value in {name} (a field of {new_type.__name__})"
            found = first_difference(old, new)
            if re.fullmatch(r"\.\w+", found.path) and not found.by_identity:
                found = found._replace(path="")
            return _changed_at(what, found)
    texts = _node_text(old), _node_text(new)
    if texts[0] == texts[1]:
        return (
            f"{name}: tree structure changed: {first_difference(old, new).text(' -> ')}"
        )
    return _changed(f"{name}: tree structure", *texts)


def _node_text(tree: PyTreeDef) -> str:
    if (node := tree.node_data()) is None:
        return "an array"
    kind, data = node
    if kind is dict:
        return f"dict with keys {brief(data)}"
    return (
        "None" if kind is type(None) else f"{kind.__name__} of {len(tree.children())}"
    )


def _argument_changes(name: str, old: Argument, new: Argument) -> Iterator[str]:
    a, b = old.aval, new.aval
    if not (isinstance(a, ShapedArray) and isinstance(b, ShapedArray)):
        if a != b:
            yield _changed(f"{name}: type", a, b)
        return
    if a.shape != b.shape:
        yield _changed(
            f"{name}: shape", *(array_name(x.dtype, x.shape) for x in (a, b))
        )
    if a.dtype != b.dtype:
        yield _changed(f"{name}: dtype", dtype_name(a.dtype), dtype_name(b.dtype))
    if a.weak_type != b.weak_type:
        words = (
            "weak (from a Python number)" if x.weak_type else "strong" for x in (a, b)
        )
        yield _changed(f"{name}: weak type", *words)
    # The shortest description that tells the two apart.
    for describe in _placement, _placement_with_devices, _sharding_in_type:
        if describe(old) != describe(new):
            yield _changed(f"{name}: sharding", describe(old), describe(new))
            break
    if old.layout != new.layout:
        layouts = _layout_or_default(old.layout), _layout_or_default(new.layout)
        yield _changed(f"{name}: layout", *layouts)
    if old.donated != new.donated:
        yield f"{name} is {'now' if new.donated else 'no longer'} donated"


def _placement(argument: Argument) -> str:
    sharding = argument.sharding
    return "uncommitted" if sharding is None else sharding_text(sharding)


def _placement_with_devices(argument: Argument) -> str:
    return "" if argument.sharding is None else place_text(argument.sharding)


def _sharding_in_type(argument: Argument) -> str:
    """Jit's `in_shardings` hide where an array came from, but its type does not."""
    sharding = cast(ShapedArray, argument.aval).sharding
    mesh, spec = sharding.mesh, sharding.spec
    if mesh.empty:
        return "on no mesh"
    return f"{spec_text(spec) + ' ' if mesh.explicit_axes else ''}on {mesh_text(mesh)}"


def _layout_or_default(layout: object) -> str:
    if layout is None:
        return "default"
    return layout_text(layout) if isinstance(layout, Layout) else str(layout)


def _surrounding_changes(old: Compilation, new: Compilation) -> Iterator[str]:
    """Yields changes of JAX's settings, and of the devices and options of the program.

    Changed arguments cause some of these too, so they are shown only if there are none.
    """
    if old.function and new.function:
        before, after = old.function.settings, new.function.settings
        for name in after:
            if name in before and before[name] != after[name]:
                values = before[name], after[name]
                yield own_change(name, *values) or _changed(
                    f"JAX's {name}", *_told_apart(*values)
                )
        if before and (added := [name for name in after if name not in before]):
            yield (
                f"JAX gained the setting {added[0]}, which empties its caches; import "
                "what adds it, such as Pallas or jax.extend, before the first call"
            )
    if old.devices != new.devices:
        yield _changed("devices", device_names(old.devices), device_names(new.devices))
    for a, b in zip(old.out_shardings, new.out_shardings, strict=False):
        if a != b:
            yield _changed(
                "out_shardings", *(sharding_text(s) if s else "none" for s in (a, b))
            )
    if old.compiler_options != new.compiler_options:
        yield _changed(
            "compiler options",
            *_told_apart(*(dict(c.compiler_options) for c in (old, new))),
        )
