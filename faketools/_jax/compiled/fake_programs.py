"""Tells the programs that a fake has rewritten from those that real devices run."""

import re
from collections.abc import Callable
from types import CodeType

from faketools._jax.compiled.pmapped import Pmapped

SCOPE = "faketools_fake_pmap"
"""The named scope of all operations that stand for those of several replicas."""

_IN_SCOPE = re.compile(rf'[/("]{SCOPE}[/)"]')
_ATTRIBUTE = "_faketools_pmapped"
_outermost_code: set[CodeType] = set()


def mark_as_pmap(function: Callable[..., object], pmapped: Pmapped) -> None:
    """Notes that `function` is what a fake gives to jit in place of pmap's own."""
    _outermost_code.add(function.__code__)
    setattr(function, _ATTRIBUTE, pmapped)


def pmapped_by(function: object) -> Pmapped | None:
    return getattr(function, _ATTRIBUTE, None)


def is_fake(text: str, definition: str) -> bool:
    """Takes a program's text, and the `name at file:line` of its outermost function."""
    return bool(_IN_SCOPE.search(text)) or any(
        definition.endswith(f"{code.co_filename}:{code.co_firstlineno}")
        for code in _outermost_code
    )
