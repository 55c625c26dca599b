"""Loads pickles made with release 0.1.0, which name private modules that have moved.

Later pickles name only `faketools`, so this table never grows.
"""

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = __name__.partition(".")[0]

# These defined something public, which the package itself now answers for.
_GONE = {
    f"{_PACKAGE}.{module}"
    for module in """
        _asserts.axes _asserts.backends _asserts.chexify _asserts.collectives
        _asserts.communication _asserts.compiles _asserts.control _asserts.core
        _asserts.devices _asserts.dimensions _asserts.dtypes _asserts.gradients
        _asserts.layouts _asserts.portable _asserts.replicas _asserts.scalars
        _asserts.shapes _asserts.shardings _asserts.traces _asserts.trees
        _asserts.values _dataclass _dataclass_tree _deprecation _executables
        _fakes.cache _fakes.colocated _hosts.errors _jax.executables _replicas.errors
        _replicate _test_case _variant _variants
    """.split()  # noqa: SIM905
}
# What pickles of public objects hold besides: the class of `ChexifyChecks`, and the
# methods of a dataclass that cloudpickle has sent by value.
_PRIVATE_PARTS = {
    "_asserts.chexify": "_asserts.compare.traced.chexify",
    "_dataclass": "_helpers.dataclass",
    "_dataclass_tree": "_helpers.dataclass_pytree",
}


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _GONE else None

    def exec_module(self, module: ModuleType) -> None:
        new = _PRIVATE_PARTS.get(module.__name__.removeprefix(f"{_PACKAGE}."))

        def look_up(name: str) -> object:
            if name in sys.modules[_PACKAGE].__all__:
                return getattr(sys.modules[_PACKAGE], name)
            if new is None or name.startswith("__"):
                raise AttributeError(name)
            return getattr(importlib.import_module(f"{_PACKAGE}.{new}"), name)

        vars(module)["__getattr__"] = look_up


def install() -> None:
    sys.meta_path.append(_Importer())
