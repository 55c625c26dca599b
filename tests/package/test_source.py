"""Rules for the source that no linter holds."""

import ast
import collections

from support import ROOT

SOURCES = sorted((ROOT / "faketools").rglob("*.py"))


def test_few_annotations_are_a_bare_any():
    annotations = [
        ast.unparse(annotation)
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        for field in ("annotation", "returns")
        if (annotation := getattr(node, field, None))
    ]
    assert annotations.count("Any") <= len(annotations) / 10


def test_no_folder_is_crowded():
    modules = (path.parent for path in SOURCES if path.name != "__init__.py")
    assert {f: n for f, n in collections.Counter(modules).items() if n > 15} == {}
