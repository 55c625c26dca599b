"""Lets a host import the project's modules from the files the parent got them from.

`sys.path` is not enough: pytest's importlib mode loads test modules that no path
leads to, under names that may belong to another package.
"""

import ast
import importlib.machinery
import importlib.util
import os
import sys
from types import CodeType, ModuleType
from typing import NamedTuple

from faketools._replace_chex import chex_is_replaced, replace_chex
from faketools._util.frames import is_installed


class Source(NamedTuple):
    file: str | None
    package_path: list[str] | None
    explains_asserts: bool = False


class Imports(NamedTuple):
    path: list[str]
    sources: dict[str, Source]
    replaces_chex: bool


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def current_imports() -> Imports:
    """Describes the modules that are neither installed nor part of Python."""
    # Plain attribute access would wake lazily loaded modules.
    namespaces = {
        name: object.__getattribute__(module, "__dict__")
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), ModuleType) and name != "__main__"
    }
    sources = {}
    for name, namespace in namespaces.items():
        file = namespace.get("__file__")
        if (
            isinstance(file, str)
            and file.endswith(".py")
            and not is_installed(file)
            and namespace.get("__name__") == name
            and os.path.isfile(file)
        ):
            path = list(namespace["__path__"]) if "__path__" in namespace else None
            sources[name] = Source(file, path, "@pytest_ar" in namespace)
    for name in list(sources):
        while name := name.rpartition(".")[0]:
            namespace = namespaces.get(name, {})
            if not namespace.get("__file__"):
                sources[name] = Source(None, list(namespace.get("__path__", ())))
    return Imports(search_path(), sources, chex_is_replaced())


class Finder:
    """The host's side: first on `sys.meta_path`."""

    def __init__(self) -> None:
        self._sources: dict[str, Source] = {}

    def follow(self, imports: Imports) -> None:
        self._sources = imports.sources
        sys.path[:] = dict.fromkeys([*imports.path, *sys.path])
        importlib.invalidate_caches()
        if imports.replaces_chex and not chex_is_replaced():
            replace_chex()

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        source = self._sources.get(name)
        if source is None:
            return None
        if source.file is None:
            spec = importlib.machinery.ModuleSpec(name, None)
            spec.submodule_search_locations = source.package_path
            return spec
        plain = importlib.machinery.SourceFileLoader
        loader = _ExplainingLoader if source.explains_asserts else plain
        return importlib.util.spec_from_file_location(
            name,
            source.file,
            loader=loader(name, source.file),
            submodule_search_locations=source.package_path,
        )


class _ExplainingLoader(importlib.machinery.SourceFileLoader):
    """Compiles a test module as pytest did, so that a failed `assert` shows values."""

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        rewriter = importlib.import_module("_pytest.assertion.rewrite")
        if hasattr(rewriter, "rewrite_asserts"):
            rewriter.rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)
