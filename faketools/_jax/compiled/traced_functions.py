"""Describes the parts of a jitted or pmapped call that are not arrays."""

import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Callable, Sequence

import jax
from jax.tree_util import PyTreeDef

from faketools._jax.compiled import fake_programs
from faketools._jax.compiled.jit_caches import Trace
from faketools._jax.compiled.pmapped import Pmapped, pmapped_from
from faketools._jax.names import private
from faketools._util.signatures import signature_of


@dataclasses.dataclass
class Function:
    """A Python function, and the parts of a call to it that are not arrays."""

    name: str
    code: object
    reference: Callable[[], object]
    """Returns the function object, or None once that is gone."""
    statics: dict[str, object]
    structures: dict[str, PyTreeDef]
    settings: dict[str, object]
    keywords: Sequence[str] = ()
    """The arguments that were passed by keyword."""
    definition: str = ""
    leaf_names: list[str] | None = None
    """These two are given for pmap, which hides both from the jit inside it."""


def _settings(context: object) -> dict[str, object]:
    names = private.trace_context_names()
    values = context if isinstance(context, tuple) else ()
    settings: dict[str, object] = {}
    for i, (name, value) in enumerate(zip(names, values, strict=False)):
        # Everything from `jax.make_user_context` has the same name.
        earlier = names[:i].count(name)
        settings[f"{name} {earlier + 1}" if earlier else name] = value
    return settings


def function_of(trace: Trace) -> Function:
    fun, context, static_argnums, signature = trace
    settings = _settings(context)
    if getattr(fun, "_apply_primitive", False):
        closure = inspect.getclosurevars(fun).nonlocals
        primitive = closure["prim"]
        return Function(
            primitive.name,
            primitive,
            weakref.ref(primitive),
            closure["params"],
            {},
            settings,
        )
    if pmapped := _pmapped(fun):
        return _pmapped_function(pmapped, settings)

    by_position = len(signature.static_args) - len(signature.static_arg_names)
    count = (
        by_position
        + len(signature.dynamic_arg_treedefs)
        - len(signature.dynamic_arg_names)
    )
    static = {i % count for i in static_argnums if -count <= i < count}
    static_names, dynamic_names = _parameter_names(fun, count, static)
    static_names += signature.static_arg_names
    dynamic_names += signature.dynamic_arg_names
    return Function(
        private.fun_name(fun),
        _code(fun),
        weakref.ref(fun),
        dict(zip(static_names, signature.static_args, strict=True)),
        dict(zip(dynamic_names, signature.dynamic_arg_treedefs, strict=True)),
        settings,
        (*signature.static_arg_names, *signature.dynamic_arg_names),
    )


def _code(fun: object) -> object:
    """What the functions made by one `def`, `lambda` or `partial` have in common."""
    return getattr(getattr(fun, "func", fun), "__code__", None)


def _pmapped(fun: Callable[..., object]) -> Pmapped | None:
    """Returns what pmap wrapped and its arguments' structure, if `fun` is pmap's."""
    inner = inspect.unwrap(fun)
    if not inspect.isfunction(inner):
        return None
    if inner.__module__ == "jax._src.pmap":
        closure = inspect.getclosurevars(inner).nonlocals
        statics = closure.get("dyn_argnums"), closure.get("fixed_args", ())
        return pmapped_from(closure["in_tree"], closure["fun"], *statics)
    return fake_programs.pmapped_by(inner)


def _pmapped_function(pmapped: Pmapped, settings: dict[str, object]) -> Function:
    fun, statics, tree = pmapped
    positional, keywords = tree.children()
    count = len(positional.children()) + len(statics)
    static_names, names = _parameter_names(fun, count, {i for i, _ in statics})
    _, keyword_names = keywords.node_data() or (dict, [])
    names += keyword_names
    structures = dict(
        zip(names, [*positional.children(), *keywords.children()], strict=True)
    )
    leaf_names = [
        name + jax.tree_util.keystr(path)
        for name, part in structures.items()
        for path, _ in jax.tree.leaves_with_path(part.unflatten(range(part.num_leaves)))
    ]
    return Function(
        private.fun_name(fun),
        _code(fun),
        weakref.ref(fun),
        {name: x.val for name, (_, x) in zip(static_names, statics, strict=True)},
        structures,
        settings,
        keyword_names,
        private.fun_sourceinfo(fun),
        leaf_names,
    )


def _parameter_names(
    fun: Callable[..., object], count: int, static: set[int]
) -> tuple[list[str], list[str]]:
    """Names the static and the other ones of `count` positional arguments."""
    names: list[str] = []
    rest = "args"
    with contextlib.suppress(TypeError, ValueError):
        parameters = signature_of(fun).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), rest)
    names += (f"{rest}[{i}]" for i in range(count - len(names)))
    return (
        [names[i] for i in range(count) if i in static],
        [names[i] for i in range(count) if i not in static],
    )
