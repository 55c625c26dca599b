"""Reads the signature of a user's function without evaluating its annotations."""

import inspect
import sys
from collections.abc import Callable

# From Python 3.14 an annotation is evaluated when it is read, and may name something
# that exists only for type checkers, or not yet.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _LAZILY = {"annotation_format": Format.FORWARDREF}
else:
    _LAZILY: dict[str, None] = {}


def signature_of(
    function: Callable[..., object], *, follow_wrapped: bool = True
) -> inspect.Signature:
    return inspect.signature(function, follow_wrapped=follow_wrapped, **_LAZILY)
