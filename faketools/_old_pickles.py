"""Loads pickles made before release 0.2.0, which name private modules that have moved.

Later pickles of public objects name only `faketools`, so these tables never grow.
"""

import ast
import importlib
import importlib.abc
import inspect
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = __name__.partition(".")[0]

# With all the modules beneath them. The package itself answers for what was public.
_GONE = tuple(
    f"{_PACKAGE}.{module}."
    for module in """
        _asserts.axes _asserts.backends _asserts.chexify _asserts.collectives
        _asserts.communication _asserts.compiles _asserts.control _asserts.core
        _asserts.devices _asserts.dimensions _asserts.dtypes _asserts.gradients
        _asserts.layouts _asserts.pending _asserts.portable _asserts.replicas
        _asserts.scalars _asserts.shapes _asserts.shardings _asserts.traces
        _asserts.trees _asserts.values _dataclass _dataclass_tree _deprecation
        _executables _fakes _hosts.errors _hosts.executor _jax.backends _jax.colocated
        _jax.executables _jax.patches _jax.persistent_cache _jax.private _pods
        _replicas.errors _replicas.mesh _replicate _switch _test_case _variant _variants
    """.split()  # noqa: SIM905
)
# What pickles of public objects hold besides, and still need: the class of
# `ChexifyChecks`, and the globals of functions that cloudpickle has sent by value.
_PRIVATE_PARTS = {
    "_asserts.chexify": "_asserts.compare.traced.chexify",
    "_dataclass": "_helpers.dataclass",
    "_dataclass_tree": "_helpers.dataclass_pytree",
    "_deprecation": "_helpers.deprecation",
    "_jax.patches.checks.host_sync": "_asserts.compiled.syncs.watch",
}


class _Gone:
    """Stands for any other private name. It can be unpickled, but not called."""

    def __new__(cls, *args: object) -> "_Gone":
        return super().__new__(cls)

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(
            f"This was pickled with an earlier faketools, whose private "
            f"{type(self).__name__} is gone. Make the object again."
        )


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        is_gone = f"{name}.".startswith(_GONE)
        return ModuleSpec(name, self, is_package=True) if is_gone else None

    def exec_module(self, module: ModuleType) -> None:
        new = _PRIVATE_PARTS.get(module.__name__.removeprefix(f"{_PACKAGE}."))

        def look_up(name: str) -> object:
            if name in sys.modules[_PACKAGE].__all__:
                return getattr(sys.modules[_PACKAGE], name)
            if name.startswith("__"):
                raise AttributeError(name)
            gone = type(name, (_Gone,), {})
            if new is None:
                return gone
            return getattr(importlib.import_module(f"{_PACKAGE}.{new}"), name, gone)

        vars(module)["__getattr__"] = look_up


def install() -> None:
    sys.meta_path.append(_Importer())


def fake_made_anew(name: str, activate: Callable[[], object]) -> object | None:
    """Repeats the public call that made an old fake. None if there was no such call.

    Its name is that call, less some arguments, which its code had in a closure.
    """
    function = name.partition("(")[0]
    if function not in sys.modules[_PACKAGE].__all__:
        return None
    call = ast.parse(name, mode="eval").body
    assert isinstance(call, ast.Call)
    keywords = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    keywords.update(_closed_over_arguments(inspect.unwrap(activate)))
    make = getattr(sys.modules[_PACKAGE], function)
    made: object = make(*map(ast.literal_eval, call.args), **keywords)
    return made


def _closed_over_arguments(function: Any) -> Iterator[tuple[str, object]]:
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        name, value = function.__code__.co_freevars[index], cell.cell_contents
        if name in ("read_as", "share_across_devices"):
            yield name, value
        elif name == "seconds":
            yield "timeout", None if value == float("inf") else value
        elif name == "mode":
            yield from vars(value).items()
        elif name == "parts":
            for part, switch in zip(value, ("pmap", "jit"), strict=True):
                yield f"enable_{switch}_patching", "False" not in repr(part)
